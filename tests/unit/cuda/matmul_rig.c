/* matmul_rig.c: builds, runs and checks the matmuls of matmul_rig.h. */
#include "cuda/matmul_rig.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "base/random.h"
#include "engine/seeded.h"
#include "kernels/check/trial.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/operations.h"
#include "support/suite.h"

enum {
    MAX_HELD = 1024
};

static const float norm_epsilon = 1e-5F;

static struct {
    struct backend *backend;
    uint64_t random;
    void *memory[MAX_HELD];
    struct buffer *buffers[MAX_HELD];
    uint32_t memory_count, buffer_count;
} held;

int matmul_rig_sample_count(void)
{
    return is_full_run() ? LAYOUT_SAMPLE_COUNT : BLOCK_LAYOUT_COUNT;
}

void matmul_rig_start(void)
{
    struct error err;
    memset(&held, 0, sizeof held);
    held.random = 1;
    assert_ok(backend_create_cuda(0, &held.backend, &err), err);
    const struct backend_limits limits = {.rows = 256, .columns = 256, .query_heads = 1};
    assert_ok(held.backend->ops->reserve(held.backend, &limits, &err), err);
}

void matmul_rig_stop(void)
{
    for (uint32_t i = 0; i < held.buffer_count; i++)
        held.backend->ops->release(held.backend, held.buffers[i]);
    backend_destroy(held.backend);
    for (uint32_t i = 0; i < held.memory_count; i++)
        free(held.memory[i]);
}

struct backend *matmul_rig_backend(void)
{
    return held.backend;
}

static void *filled(size_t bytes, int byte)
{
    void *memory = aligned_alloc(MATRIX_ALIGNMENT, ROUND_UP(bytes, MATRIX_ALIGNMENT));
    ck_assert(memory != NULL && held.memory_count < MAX_HELD);
    held.memory[held.memory_count++] = memory;
    return memset(memory, byte, bytes);
}

static struct buffer *hold(struct buffer *buffer)
{
    ck_assert_uint_lt(held.buffer_count, MAX_HELD);
    return held.buffers[held.buffer_count++] = buffer;
}

struct buffer *matmul_rig_upload(const void *host, size_t bytes)
{
    struct error err;
    struct buffer *buffer = NULL;
    assert_ok(held.backend->ops->allocate(held.backend, bytes, &buffer, &err), err);
    held.backend->ops->write(held.backend, buffer, 0, host, bytes);
    return hold(buffer);
}

const float *matmul_rig_download(struct buffer *buffer, size_t count)
{
    struct error err;
    struct backend *backend = held.backend;
    const float *values = backend->ops->read(backend, buffer, 0, count * sizeof(float));
    assert_ok(backend->ops->wait(backend, backend->ops->fence(backend), &err), err);
    return values;
}

struct host_rows matmul_rig_random_rows(uint32_t rows, uint32_t columns)
{
    const uint32_t stride = ROUND_UP(columns, BLOCK_COLUMNS);
    const struct host_rows result = {filled(sizeof(float) * rows * stride, 0), stride};
    for (uint32_t row = 0; row < rows; row++)
        for (uint32_t column = 0; column < columns; column++)
            host_row(result, row)[column] = random_signed(&held.random);
    return result;
}

struct packed_matrix matmul_rig_pack(enum layout layout, const float *values, uint32_t rows,
                                     uint32_t columns)
{
    char *data = filled(layout_matrix_bytes(layout, rows, columns), 0);
    for (uint32_t row = 0; row < rows; row += TILE_ROWS)
        ck_assert(layout_pack_tile(layout, values + (size_t)row * columns,
                                   MIN_OF(rows - row, (uint32_t)TILE_ROWS), columns,
                                   data + row / TILE_ROWS * layout_tile_bytes(layout, columns)));
    return (struct packed_matrix){layout, rows, columns, data, 0, NULL};
}

const uint32_t *matmul_rig_order(uint32_t columns, uint64_t seed)
{
    if (seed == 0)
        return NULL;
    uint32_t *order = filled(columns * sizeof *order, 0);
    trial_draw_order(seed, columns, order);
    return order;
}

struct matrix matmul_rig_share(const struct packed_matrix *matrix)
{
    struct error err;
    struct matrix shared;
    assert_ok(held.backend->ops->share_matrix(held.backend, matrix, &shared, &err), err);
    hold(shared.buffer);
    return shared;
}

static struct buffer *random_vector(uint32_t count, const float **values)
{
    const struct host_rows vector = matmul_rig_random_rows(1, count);
    *values = vector.values;
    return matmul_rig_upload(vector.values, vector.stride * sizeof(float));
}

void matmul_rig_set_weights(struct matmul_rig *rig, uint32_t output, struct packed_matrix weights)
{
    weights.column_order = matmul_rig_order(weights.columns, rig->shape.orders[output]);
    rig->weights[output] = weights;
    rig->op.outputs[output].weights = matmul_rig_share(&weights);
}

static void add_output(struct matmul_rig *rig, uint32_t index)
{
    const struct matmul_shape *shape = &rig->shape;
    const uint32_t rows = shape->rows[index];
    float *values = matmul_rig_random_rows(1, rows * shape->columns).values;
    /* Sums of about 1 fall where the activations bend. */
    for (size_t i = 0; i < (size_t)rows * shape->columns; i++)
        values[i] *= 4.0F / sqrtf((float)shape->columns);
    matmul_rig_set_weights(rig, index,
                           matmul_rig_pack(shape->layouts[index], values, rows, shape->columns));
    rig->before.outputs[index] = matmul_rig_random_rows(shape->tokens + 1, rows);
    if (shape->biased)
        rig->op.outputs[index].bias = random_vector(rows, &rig->biases[index]);
}

struct matmul_rig *matmul_rig_create(struct matmul_shape shape)
{
    struct matmul_rig *rig = filled(sizeof *rig, 0);
    rig->shape = shape;
    rig->inputs = matmul_rig_random_rows(shape.tokens, shape.columns);
    rig->op = (struct matmul_op){
        .norm = {.kind = shape.norm, .epsilon = norm_epsilon},
        .activation = shape.activation,
        .gated = shape.gated,
        .accumulate = shape.accumulate,
    };
    if (shape.norm != NORM_NONE)
        rig->op.norm.weight = random_vector(shape.columns, &rig->norm_weight);
    if (shape.norm == NORM_LAYER)
        rig->op.norm.bias = random_vector(shape.columns, &rig->norm_bias);
    while (rig->op.output_count < MATMUL_MAX_OUTPUTS && shape.rows[rig->op.output_count] > 0)
        add_output(rig, rig->op.output_count++);
    return rig;
}

/* Notes launches on their way to the backend. */
struct watched_queue {
    struct cuda_queue queue;
    struct matmul_rig *rig;
};

static void watch_launch(struct cuda_queue *queue, const struct cuda_launch *launch)
{
    struct matmul_rig *rig = ((struct watched_queue *)queue)->rig;
    bool known = strcmp(launch->name, "matmul_prepare") == 0;
    for (uint32_t i = 0; i < rig->kernel_count; i++)
        known = known || rig->kernels[i] == launch->kernel;
    ck_assert_uint_lt(rig->kernel_count, MATMUL_RIG_MAX_KERNELS);
    if (!known)
        rig->kernels[rig->kernel_count++] = launch->kernel;
    rig->launch_count++;
    struct cuda_queue *real = cuda_backend_queue(held.backend);
    real->launch(real, launch);
}

static struct activations upload_rows(struct host_rows rows, uint32_t first, uint32_t count)
{
    return (struct activations){
        matmul_rig_upload(host_row(rows, first), sizeof(float) * count * rows.stride), rows.stride};
}

static struct host_rows collect(const struct matmul_rig *rig, uint32_t output, struct range tokens)
{
    const struct host_rows before = rig->before.outputs[output];
    const size_t row_bytes = before.stride * sizeof(float);
    const size_t count = tokens.end - tokens.begin;
    const float *values =
        matmul_rig_download(rig->op.outputs[output].out.buffer, (count + 1) * before.stride);
    ck_assert_mem_eq(values + count * before.stride, host_row(before, tokens.end), row_bytes);
    const struct host_rows result = {filled(rig->shape.tokens * row_bytes, 0), before.stride};
    memcpy(result.values, before.values, rig->shape.tokens * row_bytes);
    memcpy(host_row(result, tokens.begin), values, count * row_bytes);
    return result;
}

struct matmul_results matmul_rig_run(struct matmul_rig *rig, struct matmul_run run)
{
    struct matmul_op *op = &rig->op;
    if (run.tokens.end == 0)
        run.tokens.end = rig->shape.tokens;
    if (run.columns.end == 0)
        run.columns.end = UINT32_MAX;
    op->rows = run.tokens.end - run.tokens.begin;
    op->in = upload_rows(rig->inputs, run.tokens.begin, op->rows);
    for (uint32_t i = 0; i < op->output_count; i++) {
        const uint32_t rows = rig->shape.rows[i];
        op->outputs[i].columns =
            (struct range){MIN_OF(run.columns.begin, rows), MIN_OF(run.columns.end, rows)};
        op->outputs[i].out = upload_rows(rig->before.outputs[i], run.tokens.begin, op->rows + 1);
    }
    const size_t scratch_bytes = cuda_matmul_scratch_bytes(
        &(struct backend_limits){.rows = op->rows, .columns = rig->shape.columns});
    struct buffer *scratch = matmul_rig_upload(filled(scratch_bytes, 0xff), scratch_bytes);
    struct watched_queue watched = {{watch_launch, MAX_OF(run.sm_count, 1)}, rig};
    rig->launch_count = 0;
    cuda_matmul(&watched.queue, op, cuda_address(scratch));

    struct matmul_results results = {0};
    for (uint32_t i = 0; i < (op->gated ? 1 : op->output_count); i++)
        results.outputs[i] = collect(rig, i, run.tokens);
    return results;
}

static void normalize(const struct matmul_rig *rig, uint32_t token, double *out)
{
    const uint32_t count = rig->shape.columns;
    const float *row = host_row(rig->inputs, token);
    double mean = 0;
    double variance = 0;
    for (uint32_t i = 0; i < count && rig->shape.norm == NORM_LAYER; i++)
        mean += (double)row[i] / count;
    for (uint32_t i = 0; i < count; i++)
        variance += (row[i] - mean) * (row[i] - mean) / count;
    for (uint32_t i = 0; i < count; i++) {
        out[i] = row[i];
        if (rig->norm_weight != NULL)
            out[i] = (row[i] - mean) / sqrt(variance + norm_epsilon) * rig->norm_weight[i];
        if (rig->norm_bias != NULL)
            out[i] += rig->norm_bias[i];
    }
}

static double product(const struct matmul_rig *rig, uint32_t output, uint32_t row,
                      const double *inputs, float *weights)
{
    layout_unpack_row(&rig->weights[output], row, weights);
    double sum = rig->biases[output] != NULL ? rig->biases[output][row] : 0;
    for (uint32_t i = 0; i < rig->shape.columns; i++)
        sum += weights[i] * inputs[i];
    return sum;
}

static double activate(enum activation activation, double x)
{
    if (activation == ACTIVATION_SILU)
        return x / (1 + exp(-x));
    if (activation == ACTIVATION_GELU_TANH)
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    return x;
}

double matmul_rig_error(const struct matmul_rig *rig, const struct matmul_results *results,
                        uint32_t output, uint32_t token)
{
    const struct matmul_shape *shape = &rig->shape;
    double *inputs = calloc(shape->columns, sizeof *inputs);
    float *weights = calloc(shape->columns, sizeof *weights);
    ck_assert(inputs != NULL && weights != NULL);
    normalize(rig, token, inputs);
    double errors = 0;
    double sizes = 0;
    for (uint32_t row = 0; row < shape->rows[output]; row++) {
        double wanted = activate(shape->activation, product(rig, output, row, inputs, weights));
        if (shape->gated)
            wanted *= product(rig, 1, row, inputs, weights);
        if (shape->accumulate)
            wanted += host_row(rig->before.outputs[output], token)[row];
        const double error = host_row(results->outputs[output], token)[row] - wanted;
        errors += error * error;
        sizes += wanted * wanted;
    }
    free(inputs);
    free(weights);
    return sqrt(errors / sizes);
}
