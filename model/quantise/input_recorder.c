/* input_recorder.c: gives a CPU backend a copy of its table of operations, with four replaced. */
#include "model/quantise/input_recorder.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/expert_ops.h"
#include "model/quantise/lane_kernels.h"

enum {
    CHUNK_ROWS = 64,
    ROW_GAP = 16, /* Keeps the rows of a chunk out of each other's cache sets. */
};

struct recorder {
    struct backend_ops ops;
    const struct backend_ops *cpu;
    const struct input_taps *taps;
    const struct lane_kernels *kernels;
    struct thread_pool *pool;
    struct buffer *normed;
    const struct expert_route *routes; /* Of the last group_routes(). */
    uint32_t route_count;

    struct input_tap *tap; /* Whose inputs the chunk holds. */
    uint32_t chunk_rows;
    float chunk[];
};

static struct recorder *recorder_of(const struct backend *backend)
{
    return CONTAINER_OF(backend->ops, struct recorder, ops);
}

static size_t chunk_stride(const struct recorder *recorder)
{
    return (size_t)recorder->tap->moments.columns + ROW_GAP;
}

static void add_chunk_task(void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct recorder *recorder = context;
    recorder->kernels->add_products(
        &recorder->tap->moments, task * MOMENTS_MIN_SPAN,
        (struct input_rows){recorder->chunk, chunk_stride(recorder), recorder->chunk_rows});
}

static void add_chunk(struct recorder *recorder)
{
    if (recorder->chunk_rows == 0)
        return;
    thread_pool_run(recorder->pool, recorder->tap->moments.columns / MOMENTS_MIN_SPAN,
                    add_chunk_task, recorder);
    recorder->tap->row_count += recorder->chunk_rows;
    recorder->chunk_rows = 0;
}

static void add_row(struct recorder *recorder, struct activations in, size_t row)
{
    const size_t bytes = recorder->tap->moments.columns * sizeof(float);
    float *out = recorder->chunk + recorder->chunk_rows * chunk_stride(recorder);
    memcpy(out, backend_cpu_bytes(in.buffer, row * in.stride * sizeof(float), bytes), bytes);
    if (++recorder->chunk_rows == CHUNK_ROWS)
        add_chunk(recorder);
}

static struct input_tap *tap_of(const struct recorder *recorder, const struct matrix *matrix)
{
    return input_taps_find(recorder->taps, backend_cpu_bytes(matrix->buffer, 0, 0));
}

static void matmul(struct backend *backend, const struct matmul_op *op)
{
    struct recorder *recorder = recorder_of(backend);
    const struct matrix *weights = &op->outputs[0].weights;
    recorder->tap = tap_of(recorder, weights);
    if (recorder->tap != NULL) {
        struct activations in = op->in;
        if (op->norm.kind != NORM_NONE) {
            in = (struct activations){recorder->normed, recorder->tap->moments.columns};
            recorder->cpu->normalise(
                backend, &(struct normalise_op){op->in, in, op->rows, weights->columns, op->norm});
        }
        for (uint32_t row = 0; row < op->rows; row++)
            add_row(recorder, in, row);
        add_chunk(recorder);
    }
    if (recorder->tap != input_taps_at(recorder->taps, (struct matrix_place){.role = ROLE_OUTPUT}))
        recorder->cpu->matmul(backend, op);
}

static void group_routes(struct backend *backend, struct buffer *routes, uint32_t count,
                         uint32_t expert_count)
{
    struct recorder *recorder = recorder_of(backend);
    recorder->routes = backend_cpu_bytes(routes, 0, count * sizeof *recorder->routes);
    recorder->route_count = count;
    recorder->cpu->group_routes(backend, routes, count, expert_count);
}

static void expert_matmul(struct backend *backend, const struct expert_matmul_op *op)
{
    struct recorder *recorder = recorder_of(backend);
    struct input_tap *first =
        tap_of(recorder, &op->experts[0].matrices[op->expanding ? EXPERT_GATE : EXPERT_DOWN]);
    for (uint32_t expert = 0; expert < recorder->taps->expert_count; expert++) {
        recorder->tap = first + expert;
        for (uint32_t i = 0; i < recorder->route_count; i++)
            if (recorder->routes[i].expert == expert)
                add_row(recorder, op->in, op->expanding ? recorder->routes[i].row : i);
        add_chunk(recorder);
    }
    recorder->cpu->expert_matmul(backend, op);
}

static void destroy(struct backend *backend)
{
    struct recorder *recorder = recorder_of(backend);
    backend->ops = recorder->cpu;
    backend->ops->release(backend, recorder->normed);
    free(recorder);
    backend_destroy(backend);
}

enum status input_recorder_create(const struct input_taps *taps, struct thread_pool *pool,
                                  uint32_t max_rows, struct backend **out, struct error *err)
{
    struct backend *backend = NULL;
    TRY(backend_create_cpu(isa_best(), thread_pool_size(pool), &backend, err));
    const size_t row_bytes = ((size_t)taps->most_columns + ROW_GAP) * sizeof(float);
    struct recorder *recorder = malloc(sizeof *recorder + CHUNK_ROWS * row_bytes);
    if (recorder == NULL) {
        backend_destroy(backend);
        return error_no_memory(err);
    }
    *recorder =
        (struct recorder){*backend->ops, backend->ops, taps, lane_kernels_best(), .pool = pool};
    recorder->ops.matmul = matmul;
    recorder->ops.group_routes = group_routes;
    recorder->ops.expert_matmul = expert_matmul;
    recorder->ops.destroy = destroy;
    backend->ops = &recorder->ops;
    const enum status status =
        backend->ops->allocate(backend, max_rows * row_bytes, &recorder->normed, err);
    if (status != STATUS_OK) {
        backend_destroy(backend);
        return status;
    }
    *out = backend;
    return STATUS_OK;
}
