/* trial.h: what the operation checks share: memory that lasts for one case, and comparisons. */
#pragma once

#include "kernels/check/operation_checks.h"

enum {
    TRIAL_MAX_ITEMS = 48,
    /* A large matrix repeats its first tiles, so that its reference is quick. The period is prime,
     * which no stride of a kernel is. */
    TRIAL_DISTINCT_TILES = 17,
    TRIAL_DISTINCT_ROWS = TRIAL_DISTINCT_TILES * TILE_ROWS,
};

/* The most that rounding to each type changes a value, relative to it. */
#define F32_ROUNDING 0x1p-24
#define F16_ROUNDING 0x1p-11
#define BF16_ROUNDING 0x1p-8

/* Starts as {run, err}. A failure to allocate gives NULL, as does every later attempt, and stays in
 * `status`: test that once, before using any of the memory. */
struct trial {
    struct check_run *run;
    struct error *err;
    enum status status;
    void *host[TRIAL_MAX_ITEMS];
    struct buffer *buffers[TRIAL_MAX_ITEMS];
    uint32_t host_count, buffer_count;
};

/* Rows of floats on the device, with a host copy to fill them from. A poisoned row follows them. */
struct trial_rows {
    struct activations device;
    float *host;
    uint32_t count;
};

struct trial_matrix {
    struct matrix device;
    struct packed_matrix host;
};

struct trial_norm {
    struct norm device;
    const float *weight, *bias;
};

struct expected {
    double value; /* NaN demands a NaN. */
    double tolerance;
};

/* A sum that a check asks for in several places and batches. */
struct trial_cell {
    struct expected expected;
    float first; /* The device's first answer, if `answered`. */
    bool answered;
};

/* Whether the run takes a case of its size. `rotation` numbers those that turns share, from 1. */
static inline bool trial_takes(const struct check_run *run, uint32_t rotation,
                               uint32_t rotation_count)
{
    return run->turn == 0 || rotation == 1 + run->turn % rotation_count;
}

enum layout trial_later_layout(enum layout layout, uint32_t count); /* For cases that mix them. */

void trial_close(struct trial *trial); /* Frees all that the trial gave out. */

void trial_reserve(struct trial *trial, const struct backend_limits *limits);
void *trial_host(struct trial *trial, size_t count, size_t item_bytes); /* Zeroed. */
struct buffer *trial_buffer(struct trial *trial, size_t bytes);
struct trial_rows trial_rows(struct trial *trial, uint32_t count, uint32_t columns); /* Poisoned. */

/* Random values within 0.5 of center, padded to whole tiles, with TRIAL_DISTINCT_ROWS as period. */
struct buffer *trial_vector(struct trial *trial, uint32_t count, float center, const float **host);
struct trial_matrix trial_matrix(struct trial *trial, enum layout layout, uint32_t rows,
                                 uint32_t columns);
struct trial_matrix trial_ordered_matrix(struct trial *trial, enum layout layout, uint32_t rows,
                                         uint32_t columns, uint64_t order_seed); /* 0 for none. */
void trial_draw_order(uint64_t seed, uint32_t columns, uint32_t *order);
struct trial_norm trial_norm(struct trial *trial, enum norm_kind kind, uint32_t count);

static inline float *trial_row(const struct trial_rows *rows, uint32_t row)
{
    return rows->host + (size_t)row * rows->device.stride;
}

void trial_poison(const struct trial_rows *rows); /* The host copy. */
void trial_upload(struct trial *trial, const struct trial_rows *rows);
enum status trial_wait(struct trial *trial);

/* Waits, and adds the first `count` rows to the run's digest. *out lasts until the next call. */
enum status trial_download(struct trial *trial, const struct trial_rows *rows, uint32_t count,
                           const float **out);

void reference_normalize(const struct trial_norm *norm, uint32_t count, double *values);
/* The tolerance is that of a GPU's product with weights of that layout. */
struct expected reference_dot(const float *weights, const double *input, uint32_t count,
                              enum layout layout);
struct expected reference_activate(enum activation activation, struct expected x);
struct expected reference_multiply(struct expected a, struct expected b);

/* row and column serve the message. `source` completes "but ... gives". */
enum status trial_expect_near(struct trial *trial, uint32_t row, uint32_t column, float got,
                              struct expected expected);
enum status trial_expect_bits(struct trial *trial, uint32_t row, struct range columns,
                              const float *got, const float *expected, const char *source);
/* Near what is expected, and with the bits of the first answer. */
enum status trial_expect_cell(struct trial *trial, uint32_t row, uint32_t column, float got,
                              struct trial_cell *cell);

/* Outside those columns of the first `count` rows, `got` must still equal the host copy. */
enum status trial_expect_untouched(struct trial *trial, const struct trial_rows *rows,
                                   const float *got, uint32_t count, struct range columns);
