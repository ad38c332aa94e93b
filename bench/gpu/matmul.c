/* matmul.c: times the matmuls of a Llama 3 8B layer, and for BF16 the same products in cuBLAS.
 *
 * Ours read and write F32, as in the forward pass; cuBLAS is given BF16, and writes it. */
#include <math.h>
#include <stdio.h>

#include "base/macros.h"
#include "base/random.h"
#include "bench.h"
#include "kernels/cuda/operations.h"
#include "kernels/half.h"

#define CUBLAS_TOLERANCE 0.02 /* Of all outputs together. Rounding them to BF16 takes 0.002. */

struct matmul_shape {
    enum check_size size;
    const char *name;
    uint32_t rows, columns;
    uint32_t tokens[6]; /* The most first, then 0. */
};

static const struct matmul_shape shapes[] = {
    {CHECK_SMALL, "toy", 64, 96, {20, 1}},
    {CHECK_LARGE, "qkv", 6144, 4096, {2048, 512, 32, 8, 1}},
    {CHECK_LARGE, "out", 4096, 4096, {2048, 512, 32, 8, 1}},
    {CHECK_LARGE, "gate+up", 28672, 4096, {2048, 512, 32, 8, 1}},
    {CHECK_LARGE, "down", 4096, 14336, {2048, 512, 32, 8, 1}},
};

static const enum layout layouts[] = {LAYOUT_BF16, LAYOUT_Q8,   LAYOUT_Q4,
                                      LAYOUT_Q4_K, LAYOUT_Q6_K, LAYOUT_NF4};

/* Copy i of the weights is a taller matrix, from its tile i on. */
struct contest {
    struct gpu_bench *bench;
    struct trial trial;
    const struct matmul_shape *shape;
    enum layout layout;
    uint32_t copy_count, tokens;
    struct packed_matrix tall;
    struct matrix copies[MAX_COPIES];
    struct trial_rows in, out;
    struct buffer *plain_weights, *plain_in, *plain_out; /* For cuBLAS, if it takes part. */
};

static enum status share_copies(struct contest *contest)
{
    struct backend *backend = contest->bench->run.backend;
    struct packed_matrix copy = contest->tall;
    copy.rows = contest->shape->rows;
    for (uint32_t i = 0; i < contest->copy_count; i++) {
        TRY(backend->ops->share_matrix(backend, &copy, &contest->copies[i], contest->trial.err));
        copy.data = (const char *)copy.data + layout_tile_bytes(copy.layout, copy.columns);
    }
    return STATUS_OK;
}

static void to_bf16(const float *values, size_t count, uint16_t *out)
{
    for (size_t i = 0; i < count; i++)
        out[i] = bf16_from_float(values[i]);
}

static size_t plain_bytes(const struct contest *contest)
{
    return sizeof(uint16_t) * contest->shape->rows * contest->shape->columns;
}

static enum status set_up_cublas(struct contest *contest)
{
    struct trial *trial = &contest->trial;
    struct backend *backend = trial->run->backend;
    const size_t columns = contest->shape->columns, tokens = contest->shape->tokens[0];
    uint16_t *weights = trial_host(trial, contest->tall.rows, columns * sizeof *weights);
    uint16_t *in = trial_host(trial, tokens, columns * sizeof *in);
    float *row = trial_host(trial, columns, sizeof *row);
    contest->plain_weights = trial_buffer(trial, contest->copy_count * plain_bytes(contest));
    contest->plain_in = trial_buffer(trial, tokens * columns * sizeof *in);
    contest->plain_out = trial_buffer(trial, tokens * contest->shape->rows * sizeof *in);
    TRY(trial->status);
    for (uint32_t i = 0; i < contest->tall.rows; i++) {
        layout_unpack_row(&contest->tall, i, row);
        to_bf16(row, columns, weights + i * columns);
    }
    for (size_t i = 0; i < contest->copy_count; i++)
        backend->ops->write(backend, contest->plain_weights, i * plain_bytes(contest),
                            weights + i * TILE_ROWS * columns, plain_bytes(contest));
    to_bf16(contest->in.host, tokens * columns, in);
    backend->ops->write(backend, contest->plain_in, 0, in, tokens * columns * sizeof *in);
    return STATUS_OK;
}

static enum status set_up(struct contest *contest)
{
    struct trial *trial = &contest->trial;
    const struct matmul_shape *shape = contest->shape;
    contest->copy_count = copies_to_rotate(
        contest->bench, layout_matrix_bytes(contest->layout, shape->rows, shape->columns));
    trial_reserve(trial,
                  &(struct backend_limits){.rows = shape->tokens[0], .columns = shape->columns});
    const uint32_t tall_rows = shape->rows + contest->copy_count * TILE_ROWS;
    contest->tall = trial_matrix(trial, contest->layout, tall_rows, shape->columns).host;
    contest->in = trial_rows(trial, shape->tokens[0], shape->columns);
    contest->out = trial_rows(trial, shape->tokens[0], shape->rows);
    TRY(trial->status);
    for (size_t i = 0; i < (size_t)shape->tokens[0] * shape->columns; i++)
        contest->in.host[i] = random_signed(&trial->run->random);
    trial_upload(trial, &contest->in);
    TRY(share_copies(contest));
    if (contest->bench->cublas == NULL || contest->layout != LAYOUT_BF16)
        return STATUS_OK;
    return set_up_cublas(contest);
}

static enum status queue_ours(void *context, uint32_t copy, struct error *err)
{
    (void)err;
    const struct contest *contest = context;
    const struct matmul_op op = {
        .in = contest->in.device,
        .rows = contest->tokens,
        .outputs = {{contest->copies[copy], NULL, {0, contest->shape->rows}, contest->out.device}},
        .output_count = 1,
    };
    contest->bench->run.backend->ops->matmul(contest->bench->run.backend, &op);
    return STATUS_OK;
}

static enum status queue_cublas(void *context, uint32_t copy, struct error *err)
{
    const struct contest *contest = context;
    const struct cublas_product product = {
        (char *)cuda_address(contest->plain_weights) + copy * plain_bytes(contest),
        cuda_address(contest->plain_in),
        cuda_address(contest->plain_out),
        contest->tokens,
        contest->shape->rows,
        contest->shape->columns,
    };
    return cublas_multiply(contest->bench->cublas, &product, err);
}

/* Both timings ended on the last copy. A race between different products would mean nothing. */
static enum status compare_outputs(struct contest *contest)
{
    struct backend *backend = contest->bench->run.backend;
    const size_t count = (size_t)contest->tokens * contest->shape->rows;
    const float *ours =
        backend->ops->read(backend, contest->out.device.buffer, 0, count * sizeof *ours);
    const uint16_t *theirs =
        backend->ops->read(backend, contest->plain_out, 0, count * sizeof *theirs);
    TRY(trial_wait(&contest->trial));
    double errors = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        const double expected = bf16_to_float(theirs[i]);
        errors += (ours[i] - expected) * (ours[i] - expected);
        squares += expected * expected;
    }
    if (sqrt(errors / squares) <= CUBLAS_TOLERANCE)
        return STATUS_OK;
    return error_set(contest->trial.err, STATUS_INTERNAL,
                     "the result differs from cuBLAS's by %.2g of its size",
                     sqrt(errors / squares));
}

static enum status time_batch(struct contest *contest)
{
    const struct matmul_shape *shape = contest->shape;
    struct timed_work work = {queue_ours, contest, contest->copy_count};
    double ours = 0, theirs = 0;
    TRY(time_work(contest->bench, work, &ours, contest->trial.err));
    if (contest->plain_weights != NULL) {
        work.queue = queue_cublas;
        TRY(time_work(contest->bench, work, &theirs, contest->trial.err));
        TRY(compare_outputs(contest));
    }
    const double bytes = (double)layout_matrix_bytes(contest->layout, shape->rows, shape->columns);
    printf("%-10s %-8s %-5s %6u %6u %7u %10.2f %8.1f %8.1f", "matmul", shape->name,
           layout_name(contest->layout), contest->tokens, shape->rows, shape->columns, ours,
           1e-3 * bytes / ours, 2e-6 * contest->tokens * shape->rows * shape->columns / ours);
    if (contest->plain_weights != NULL)
        printf(" %10.2f %6.2f", theirs, theirs / ours);
    putchar('\n');
    return STATUS_OK;
}

static enum status run_contest(struct contest *contest)
{
    enum status status = set_up(contest);
    for (const uint32_t *tokens = contest->shape->tokens; *tokens > 0 && status == STATUS_OK;) {
        contest->tokens = *tokens++;
        status = time_batch(contest);
    }
    struct backend *backend = contest->bench->run.backend;
    for (uint32_t i = 0; i < contest->copy_count; i++)
        backend->ops->release(backend, contest->copies[i].buffer);
    trial_close(&contest->trial);
    return status;
}

enum status bench_matmul(struct gpu_bench *bench, struct error *err)
{
    printf("\n%-10s %-8s %-5s %6s %6s %7s %10s %8s %8s %10s %6s\n", "", "", "type", "tokens",
           "rows", "columns", "us", "GB/s", "TFLOP/s", "cuBLAS us", "share");
    for (size_t i = 0; i < COUNT_OF(layouts) * COUNT_OF(shapes); i++) {
        struct contest contest = {bench,
                                  {.run = &bench->run, .err = err},
                                  &shapes[i % COUNT_OF(shapes)],
                                  .layout = layouts[i / COUNT_OF(shapes)]};
        if (contest.shape->size == bench->run.size && run_contest(&contest) != STATUS_OK)
            return error_prefix(err, "matmul %s at %s, with %u tokens", contest.shape->name,
                                layout_name(contest.layout), contest.tokens);
    }
    return STATUS_OK;
}
