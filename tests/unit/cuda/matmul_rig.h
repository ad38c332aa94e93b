/* matmul_rig.h: random matmuls on the simulated GPU, and the same in double precision. */
#pragma once

#include "kernels/cuda/launch.h"

#include "kernels/backend.h"

enum {
    MATMUL_RIG_MAX_KERNELS = 16,
    BLOCK_LAYOUT_COUNT = LAYOUT_FP8 + 1, /* Those that are not coded come first. */
};

struct matmul_shape {
    uint32_t tokens;
    uint32_t columns;
    enum layout layouts[MATMUL_MAX_OUTPUTS];
    uint32_t rows[MATMUL_MAX_OUTPUTS];   /* 0 for no such output. */
    uint32_t orders[MATMUL_MAX_OUTPUTS]; /* Seeds for matmul_rig_order(). */
    enum norm_kind norm;
    enum activation activation;
    bool biased;
    bool gated;
    bool accumulate;
};

/* Rows of floats on the host. Their stride is a multiple of 32. */
struct host_rows {
    float *values;
    uint32_t stride;
};

struct matmul_results {
    struct host_rows outputs[MATMUL_MAX_OUTPUTS];
};

struct matmul_rig {
    struct matmul_shape shape;
    struct host_rows inputs; /* A test may change them between runs. */
    const float *norm_weight, *norm_bias, *biases[MATMUL_MAX_OUTPUTS];
    struct packed_matrix weights[MATMUL_MAX_OUTPUTS];
    struct matmul_results before; /* What the outputs hold before each run. */
    struct matmul_op op;

    const void *kernels[MATMUL_RIG_MAX_KERNELS]; /* Those launched so far, but for preparing. */
    uint32_t kernel_count;
    uint32_t launch_count; /* Of the last run, all included. */
};

/* Which tokens to compute as one batch, and which columns; none stands for all. */
struct matmul_run {
    struct range tokens;
    struct range columns;
    uint32_t sm_count;
};

/* Tests that take a layout_sample() each leave the coded layouts for SHOAL_TEST_FULL. */
int matmul_rig_sample_count(void);

/* A Check fixture. Stopping releases everything that the functions below have returned. */
void matmul_rig_start(void);
void matmul_rig_stop(void);

struct backend *matmul_rig_backend(void);
struct buffer *matmul_rig_upload(const void *host, size_t bytes);
const float *matmul_rig_download(struct buffer *buffer, size_t count);
/* Values in [-1, 1), and zeros in the padding. */
struct host_rows matmul_rig_random_rows(uint32_t rows, uint32_t columns);
struct packed_matrix matmul_rig_pack(enum layout layout, const float *values, uint32_t rows,
                                     uint32_t columns);
const uint32_t *matmul_rig_order(uint32_t columns, uint64_t seed); /* NULL for the seed 0. */
struct matrix matmul_rig_share(const struct packed_matrix *matrix);

struct matmul_rig *matmul_rig_create(struct matmul_shape shape);
void matmul_rig_set_weights(struct matmul_rig *rig, uint32_t output, struct packed_matrix weights);
/* Returns every token's outputs: `before`, where the run has not computed them. Scratch starts as
 * NaNs, and it fails the test if the row after the batch's last is written. */
struct matmul_results matmul_rig_run(struct matmul_rig *rig, struct matmul_run run);
/* The length of the error in one token's output, relative to the length of the right answer. */
double matmul_rig_error(const struct matmul_rig *rig, const struct matmul_results *results,
                        uint32_t output, uint32_t token);

static inline float *host_row(struct host_rows rows, uint32_t row)
{
    return rows.values + (size_t)row * rows.stride;
}
