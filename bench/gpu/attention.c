/* attention.c: times paged attention with the heads of Llama 3 8B. flash_attention.py reads the
 * shapes from this table. */
#include <math.h>
#include <stdio.h>

#include "base/macros.h"
#include "base/random.h"
#include "bench.h"
#include "kernels/half.h"

enum {
    MAX_STREAMS = 64
};

/* Each stream attends its last `queries` positions: all of them, or one. */
struct attention_shape {
    enum check_size size;
    uint32_t streams, queries, context;
    uint32_t heads, kv_heads, head_dim;
};

static const struct attention_shape shapes[] = {
    {CHECK_SMALL, 1, 40, 40, 4, 1, 32},       {CHECK_SMALL, 2, 1, 64, 4, 1, 32},
    {CHECK_LARGE, 1, 2048, 2048, 32, 8, 128}, {CHECK_LARGE, 1, 8192, 8192, 32, 8, 128},
    {CHECK_LARGE, 1, 1, 8192, 32, 8, 128},    {CHECK_LARGE, 32, 1, 2048, 32, 8, 128},
    {CHECK_LARGE, 64, 1, 512, 32, 8, 128},
};

/* Each copy of the cache is a layer of the same blocks. */
struct attending {
    struct backend *backend;
    struct attention_op op;
    size_t layer_bytes;
    uint32_t copy_count;
    struct batch_span spans[MAX_STREAMS];
};

static enum status queue_attention(void *context, uint32_t copy, struct error *err)
{
    (void)err;
    struct attending *work = context;
    work->op.kv.offset_bytes = copy * work->layer_bytes;
    work->backend->ops->attention(work->backend, &work->op);
    return STATUS_OK;
}

/* Any finite F16 values make a cache, whatever its order. Every block gets the same ones. */
static enum status fill_cache(struct trial *trial, const struct kv_layer *kv, uint32_t block_count)
{
    uint16_t *block = trial_host(trial, kv->block_stride_bytes, 1);
    TRY(trial->status);
    for (size_t i = 0; i < kv->block_stride_bytes / sizeof *block; i++)
        block[i] = f16_from_float(sqrtf(3) * random_signed(&trial->run->random));
    for (size_t i = 0; i < block_count; i++)
        trial->run->backend->ops->write(trial->run->backend, kv->buffer, i * kv->block_stride_bytes,
                                        block, kv->block_stride_bytes);
    return STATUS_OK;
}

static enum status set_up(struct gpu_bench *bench, struct trial *trial,
                          const struct attention_shape *shape, struct attending *work)
{
    const uint32_t rows = shape->streams * shape->queries, columns = shape->heads * shape->head_dim;
    const uint32_t stream_blocks = DIV_UP(shape->context, KV_BLOCK_TOKENS);
    const uint32_t block_count = shape->streams * stream_blocks;
    work->layer_bytes = shape->kv_heads * kv_head_bytes(KV_F16, shape->head_dim);
    work->copy_count = copies_to_rotate(bench, block_count * work->layer_bytes);
    const size_t block_bytes = work->copy_count * work->layer_bytes;
    trial_reserve(
        trial, &(struct backend_limits){rows, columns, shape->heads, .batch_blocks = block_count});
    const struct trial_rows query = trial_rows(trial, rows, columns);
    work->op = (struct attention_op){
        .query = query.device,
        .out = {trial_buffer(trial, sizeof(float) * rows * columns), columns},
        .query_heads = {0, shape->heads},
        .group_size = shape->heads / shape->kv_heads,
        .scale = 1 / sqrtf((float)shape->head_dim),
        .kv = {trial_buffer(trial, block_count * block_bytes),
               0,
               block_bytes,
               {0, shape->kv_heads},
               shape->head_dim,
               KV_F16},
    };
    uint32_t *blocks = trial_host(trial, block_count, sizeof *blocks);
    TRY(trial->status);
    for (size_t i = 0; i < (size_t)rows * columns; i++)
        query.host[i] = sqrtf(3) * random_signed(&trial->run->random);
    trial_upload(trial, &query);
    for (uint32_t i = 0; i < block_count; i++)
        blocks[i] = i;
    for (uint32_t i = 0; i < shape->streams; i++)
        work->spans[i] =
            (struct batch_span){i * shape->queries, shape->queries, shape->context - shape->queries,
                                blocks + i * stream_blocks};
    work->backend->ops->set_batch(work->backend, work->spans, shape->streams);
    return fill_cache(trial, &work->op.kv, block_count);
}

static enum status measure(struct gpu_bench *bench, struct trial *trial,
                           const struct attention_shape *shape)
{
    struct attending work = {.backend = bench->run.backend};
    TRY(set_up(bench, trial, shape, &work));
    double microseconds = 0;
    TRY(time_work(bench, (struct timed_work){queue_attention, &work, work.copy_count},
                  &microseconds, trial->err));
    const double bytes =
        (double)work.layer_bytes / KV_BLOCK_TOKENS * shape->streams * shape->context;
    const double pairs =
        (shape->context - (shape->queries - 1) / 2.0) * shape->queries * shape->streams;
    printf("%-10s %7u %7u %7u %5u %8u %4u %10.2f %8.1f %8.1f\n", "attention", shape->streams,
           shape->queries, shape->context, shape->heads, shape->kv_heads, shape->head_dim,
           microseconds, 1e-3 * bytes / microseconds,
           4e-6 * pairs * shape->heads * shape->head_dim / microseconds);
    return STATUS_OK;
}

enum status bench_attention(struct gpu_bench *bench, struct error *err)
{
    printf("\n%-10s %7s %7s %7s %5s %8s %4s %10s %8s %8s\n", "", "streams", "queries", "context",
           "heads", "KV heads", "size", "us", "GB/s", "TFLOP/s");
    for (const struct attention_shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        if (shape->size != bench->run.size)
            continue;
        struct trial trial = {.run = &bench->run, .err = err};
        const enum status status = measure(bench, &trial, shape);
        trial_close(&trial);
        if (status != STATUS_OK)
            return error_prefix(err, "attention of %u x %u queries over %u positions",
                                shape->streams, shape->queries, shape->context);
    }
    return STATUS_OK;
}
