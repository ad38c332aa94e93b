/* trial.c: random operands on the host and the device, and comparisons that say where they fail. */
#include "kernels/check/trial.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/half.h"
#include "kernels/layout_form.h"

enum {
    POISON_BYTE = 0xff /* A NaN, in every floating-point type. */
};

/* Roundings are independent, so their sum stays within a few times the root of the summed squares
 * of the products. Four times the worst rounding of each is over nine standard deviations. */
#define DEVIATIONS 4.0
#define ACTIVATION_MAX_SLOPE 1.13

struct layout_text layout_text(enum layout layout)
{
    const struct layout_form form = layout_form_of(layout);
    struct layout_text out;
    (void)snprintf(out.text, sizeof out.text,
                   layout == layout_kind(layout) ? "%s" : "%s (groups of %u, %s scales%s)",
                   layout_name(layout), form.group_columns, layout_name(form.scale_type),
                   form.has_zeros ? ", zeros" : "");
    return out;
}

enum layout trial_later_layout(enum layout layout, uint32_t count)
{
    return count == 0 ? layout : layout_sample((layout_kind(layout) + count) % LAYOUT_SAMPLE_COUNT);
}

void trial_close(struct trial *trial)
{
    struct backend *backend = trial->run->backend;
    struct error ignored; /* The case has its verdict; a write may still be reading host memory. */
    (void)backend->ops->wait(backend, backend->ops->fence(backend), &ignored);
    for (uint32_t i = 0; i < trial->buffer_count; i++)
        backend->ops->release(backend, trial->buffers[i]);
    for (uint32_t i = 0; i < trial->host_count; i++)
        free(trial->host[i]);
}

void *trial_host(struct trial *trial, size_t count, size_t item_bytes)
{
    assert(trial->host_count < TRIAL_MAX_ITEMS);
    if (trial->status != STATUS_OK)
        return NULL;
    const size_t bytes = ROUND_UP(count * item_bytes, MATRIX_ALIGNMENT);
    void *memory = aligned_alloc(MATRIX_ALIGNMENT, bytes);
    if (memory == NULL) {
        trial->status = error_no_memory(trial->err);
        return NULL;
    }
    trial->host[trial->host_count++] = memory;
    return memset(memory, 0, bytes);
}

void trial_reserve(struct trial *trial, const struct backend_limits *limits)
{
    struct backend *backend = trial->run->backend;
    if (trial->status == STATUS_OK)
        trial->status = backend->ops->reserve(backend, limits, trial->err);
}

static struct buffer **next_buffer(struct trial *trial)
{
    assert(trial->buffer_count < TRIAL_MAX_ITEMS);
    return &trial->buffers[trial->buffer_count++];
}

struct buffer *trial_buffer(struct trial *trial, size_t bytes)
{
    struct backend *backend = trial->run->backend;
    struct buffer **buffer = next_buffer(trial);
    if (trial->status == STATUS_OK)
        trial->status = backend->ops->allocate(backend, bytes, buffer, trial->err);
    return *buffer;
}

static size_t rows_bytes(const struct trial_rows *rows)
{
    return ((size_t)rows->count + 1) * rows->device.stride * sizeof(float);
}

struct trial_rows trial_rows(struct trial *trial, uint32_t count, uint32_t columns)
{
    struct trial_rows rows = {.device.stride = ROUND_UP(columns, TILE_ROWS), .count = count};
    rows.device.buffer = trial_buffer(trial, rows_bytes(&rows));
    rows.host = trial_host(trial, rows_bytes(&rows), 1);
    if (rows.host != NULL)
        trial_poison(&rows);
    return rows;
}

struct buffer *trial_vector(struct trial *trial, uint32_t count, float center, const float **host)
{
    struct backend *backend = trial->run->backend;
    const size_t padded = ROUND_UP(count, TILE_ROWS);
    float *values = trial_host(trial, padded, sizeof *values);
    *host = values;
    if (values == NULL)
        return NULL;
    for (uint32_t i = 0; i < count; i++)
        values[i] = i < TRIAL_DISTINCT_ROWS ? center + 0.5F * random_signed(&trial->run->random)
                                            : values[i - TRIAL_DISTINCT_ROWS];
    struct buffer **buffer = next_buffer(trial);
    trial->status =
        backend->ops->share(backend, values, padded * sizeof *values, buffer, trial->err);
    return *buffer;
}

/* Each block of a row has a size of its own, so that taking a neighbour's scale shows. */
static void draw_weights(uint64_t *random, uint32_t rows, uint32_t columns, float *out)
{
    float amplitude = 0;
    for (size_t i = 0; i < (size_t)rows * columns; i++) {
        if (i % columns % BLOCK_COLUMNS == 0)
            amplitude = (2.0F + random_signed(random)) / sqrtf((float)columns);
        out[i] = amplitude * random_signed(random);
    }
}

void trial_draw_order(uint64_t seed, uint32_t columns, uint32_t *order)
{
    for (uint32_t k = 0; k < columns; k++)
        order[k] = k;
    for (uint32_t left = columns; left > 1; left--) {
        const uint32_t chosen = random_below(&seed, left);
        const uint32_t input = order[chosen];
        order[chosen] = order[left - 1];
        order[left - 1] = input;
    }
}

struct trial_matrix trial_matrix(struct trial *trial, enum layout layout, uint32_t rows,
                                 uint32_t columns)
{
    return trial_ordered_matrix(trial, layout, rows, columns, 0);
}

struct trial_matrix trial_ordered_matrix(struct trial *trial, enum layout layout, uint32_t rows,
                                         uint32_t columns, uint64_t order_seed)
{
    uint32_t *order = order_seed != 0 ? trial_host(trial, columns, sizeof *order) : NULL;
    if (order != NULL)
        trial_draw_order(order_seed, columns, order);
    const size_t tile_bytes = layout_tile_bytes(layout, columns);
    char *data = trial_host(trial, DIV_UP(rows, TILE_ROWS), tile_bytes);
    float *values = trial_host(trial, (size_t)TILE_ROWS * columns, sizeof *values);
    struct trial_matrix matrix = {{NULL, layout, rows, columns, 0},
                                  {layout, rows, columns, data, 0, order}};
    if (trial->status != STATUS_OK)
        return matrix;
    assert(rows <= TRIAL_DISTINCT_ROWS || rows % TILE_ROWS == 0);
    for (uint32_t first = 0; first < rows; first += TILE_ROWS, data += tile_bytes) {
        const uint32_t count = MIN_OF(rows - first, (uint32_t)TILE_ROWS);
        if (first >= TRIAL_DISTINCT_ROWS) {
            memcpy(data, data - TRIAL_DISTINCT_TILES * tile_bytes, tile_bytes);
            continue;
        }
        draw_weights(&trial->run->random, count, columns, values);
        layout_pack_tile(layout, values, count, columns, data);
    }
    struct backend *backend = trial->run->backend;
    trial->status = backend->ops->share_matrix(backend, &matrix.host, &matrix.device, trial->err);
    *next_buffer(trial) = matrix.device.buffer;
    return matrix;
}

struct trial_norm trial_norm(struct trial *trial, enum norm_kind kind, uint32_t count)
{
    /* Large enough that leaving it out shows. */
    struct trial_norm norm = {.device = {.kind = kind, .epsilon = 0.01F}};
    if (kind != NORM_NONE)
        norm.device.weight = trial_vector(trial, count, 1.0F, &norm.weight);
    if (kind == NORM_LAYER)
        norm.device.bias = trial_vector(trial, count, 0.0F, &norm.bias);
    return norm;
}

void trial_poison(const struct trial_rows *rows)
{
    memset(rows->host, POISON_BYTE, rows_bytes(rows));
}

void trial_upload(struct trial *trial, const struct trial_rows *rows)
{
    struct backend *backend = trial->run->backend;
    backend->ops->write(backend, rows->device.buffer, 0, rows->host, rows_bytes(rows));
}

enum status trial_wait(struct trial *trial)
{
    struct backend *backend = trial->run->backend;
    return backend->ops->wait(backend, backend->ops->fence(backend), trial->err);
}

/* NaNs differ in their payloads from one instruction to another, and nothing depends on those. */
static uint32_t canonical_bits(float value)
{
    return isnan(value) ? UINT32_MAX : float_bits(value);
}

enum status trial_download(struct trial *trial, const struct trial_rows *rows, uint32_t count,
                           const float **out)
{
    struct check_run *run = trial->run;
    const float *values =
        run->backend->ops->read(run->backend, rows->device.buffer, 0, rows_bytes(rows));
    TRY(trial_wait(trial));
    for (size_t i = 0; i < (size_t)count * rows->device.stride; i++)
        run->digest = random_mix(run->digest + canonical_bits(values[i]));
    *out = values;
    return STATUS_OK;
}

void reference_normalize(const struct trial_norm *norm, uint32_t count, double *values)
{
    if (norm->device.kind == NORM_NONE)
        return;
    double mean = 0, variance = 0;
    for (uint32_t i = 0; i < count && norm->device.kind == NORM_LAYER; i++)
        mean += values[i] / count;
    for (uint32_t i = 0; i < count; i++)
        variance += (values[i] - mean) * (values[i] - mean) / count;
    const double scale = 1 / sqrt(variance + norm->device.epsilon);
    for (uint32_t i = 0; i < count; i++)
        values[i] =
            (values[i] - mean) * scale * norm->weight[i] + (norm->bias != NULL ? norm->bias[i] : 0);
}

/* Tensor cores take rounded inputs, and rounded weights unless those are 16-bit already. F32 is
 * held to the precision of F16. Scales are rounded too unless they are F16 and alone, as are the
 * levels of NF4 and FP4. */
static double product_rounding(enum layout layout)
{
    if (layout == LAYOUT_BF16)
        return BF16_ROUNDING;
    if (layout_is_float(layout))
        return layout == LAYOUT_F16 ? F16_ROUNDING : sqrt(2) * F16_ROUNDING;
    const struct layout_form form = layout_form_of(layout);
    const bool rounds_scales = form.scale_type != LAYOUT_F16 || form.sub_columns != 0;
    const bool rounds_levels =
        layout_kind(layout) == LAYOUT_NF4 || layout_kind(layout) == LAYOUT_FP4;
    return sqrt(2 + rounds_scales + rounds_levels) * F16_ROUNDING;
}

static double largest_of_block(const float *weights, uint32_t first, uint32_t count)
{
    double largest = 0;
    for (uint32_t i = first; i < MIN_OF(first + BLOCK_COLUMNS, count); i++)
        largest = fmax(largest, fabsf(weights[i]));
    return largest;
}

struct expected reference_dot(const float *weights, const double *input, uint32_t count,
                              enum layout layout)
{
    /* A weight that is the difference of two rounded numbers errs as its block's largest does. */
    const struct layout_form form = layout_form_of(layout);
    const bool subtracts = form.has_min && form.sub_columns != 0;
    double sum = 0, squares = 0, largest = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (subtracts && i % BLOCK_COLUMNS == 0)
            largest = largest_of_block(weights, i, count);
        const double size = (subtracts ? largest : weights[i]) * input[i];
        sum += weights[i] * input[i];
        squares += size * size;
    }
    /* Tensor cores add by truncating, once for 8 columns or more, and those errors do not cancel.
     */
    const double addition = count / 8.0 * 2 * F32_ROUNDING;
    return (struct expected){sum,
                             DEVIATIONS * (product_rounding(layout) + addition) * sqrt(squares)};
}

static double activate(enum activation activation, double x)
{
    if (activation == ACTIVATION_SILU)
        return x / (1 + exp(-x));
    return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

struct expected reference_activate(enum activation activation, struct expected x)
{
    return (struct expected){activate(activation, x.value), x.tolerance * ACTIVATION_MAX_SLOPE};
}

struct expected reference_multiply(struct expected a, struct expected b)
{
    return (struct expected){a.value * b.value, a.tolerance * (fabs(b.value) + b.tolerance) +
                                                    b.tolerance * fabs(a.value)};
}

static const char *remark_on(float got)
{
    return float_bits(got) == UINT32_MAX ? " (the poison: unwritten, or read from unwritten memory)"
                                         : "";
}

enum status trial_expect_near(struct trial *trial, uint32_t row, uint32_t column, float got,
                              struct expected expected)
{
    const double error = fabs(got - expected.value);
    if (isnan(expected.value) ? !isnan(got) : !(error <= expected.tolerance))
        return error_set(trial->err, STATUS_INTERNAL,
                         "row %u, column %u is %.9g%s, but the reference gives %.9g within %.2g",
                         row, column, got, remark_on(got), expected.value, expected.tolerance);
    if (error > 0)
        trial->run->worst_share = fmax(trial->run->worst_share, error / expected.tolerance);
    return STATUS_OK;
}

enum status trial_expect_bits(struct trial *trial, uint32_t row, struct range columns,
                              const float *got, const float *expected, const char *source)
{
    for (uint32_t i = 0; i < columns.end - columns.begin; i++)
        if (canonical_bits(got[i]) != canonical_bits(expected[i]))
            return error_set(trial->err, STATUS_INTERNAL,
                             "row %u, column %u is %.9g%s, but %s gives %.9g", row,
                             columns.begin + i, got[i], remark_on(got[i]), source, expected[i]);
    return STATUS_OK;
}

enum status trial_expect_cell(struct trial *trial, uint32_t row, uint32_t column, float got,
                              struct trial_cell *cell)
{
    if (cell->answered && got == cell->first)
        return STATUS_OK;
    TRY(trial_expect_near(trial, row, column, got, cell->expected));
    if (cell->answered)
        return trial_expect_bits(trial, row, (struct range){column, column + 1}, &got, &cell->first,
                                 "the same sum in another place or batch");
    cell->first = got;
    cell->answered = true;
    return STATUS_OK;
}

enum status trial_expect_untouched(struct trial *trial, const struct trial_rows *rows,
                                   const float *got, uint32_t count, struct range columns)
{
    const uint32_t stride = rows->device.stride;
    for (uint32_t row = 0; row <= rows->count; row++, got += stride) {
        const float *before = trial_row(rows, row);
        for (uint32_t column = 0; column < stride; column++) {
            const bool inside = row < count && column >= columns.begin && column < columns.end;
            if (!inside && float_bits(got[column]) != float_bits(before[column]))
                return error_set(trial->err, STATUS_INTERNAL,
                                 "row %u, column %u is no part of the result, but became %.9g", row,
                                 column, got[column]);
        }
    }
    return STATUS_OK;
}
