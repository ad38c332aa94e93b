/* attention_rig.c: runs the KV write and attention on batches made of pieces of two sequences. */
#include "cuda/attention_rig.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/operations.h"
#include "kernels/half.h"
#include "support/suite.h"

/* Blocks are numbered from here, so that an offset of 32 bits would overflow. */
enum {
    FIRST_BLOCK = 1 << 24
};

static const float untouched = -12345.0F;

/* A batch, with the buffers that last until it has run. */
struct rig_batch {
    struct attention_rig *rig;
    const struct piece *pieces;
    struct cuda_span spans[RIG_MAX_ROWS];
    struct cuda_batch batch;
    struct buffer *buffers[8];
    uint32_t buffer_count;
};

/* Passes launches on, as a device of another size. */
struct sized_queue {
    struct cuda_queue queue;
    struct cuda_queue *device;
};

static void pass_launch(struct cuda_queue *queue, const struct cuda_launch *launch)
{
    struct cuda_queue *device = CONTAINER_OF(queue, struct sized_queue, queue)->device;
    device->launch(device, launch);
}

static void finish(struct backend *backend)
{
    struct error err;
    assert_ok(backend->ops->wait(backend, backend->ops->fence(backend), &err), err);
}

static struct buffer *upload(struct rig_batch *run, const void *host, size_t bytes)
{
    struct backend *backend = run->rig->backend;
    struct buffer **buffer = &run->buffers[run->buffer_count++];
    struct error err;
    assert_ok(backend->ops->allocate(backend, bytes, buffer, &err), err);
    backend->ops->write(backend, *buffer, 0, host, bytes);
    finish(backend);
    return *buffer;
}

static void open_batch(struct rig_batch *run, struct attention_rig *rig, const struct piece *pieces)
{
    *run = (struct rig_batch){.rig = rig, .pieces = pieces, .batch.host_spans = run->spans};
    struct cuda_batch *batch = &run->batch;
    uint32_t row_spans[RIG_MAX_ROWS], blocks[RIG_MAX_ROWS];
    for (const struct piece *piece = pieces; piece->count != 0; piece++) {
        ck_assert_uint_le(batch->rows + piece->count, RIG_MAX_ROWS);
        run->spans[batch->span_count] = (struct cuda_span){batch->rows, piece->count, piece->first,
                                                           piece->sequence * rig->sequence_blocks};
        for (uint32_t i = 0; i < piece->count; i++)
            row_spans[batch->rows++] = batch->span_count;
        batch->span_count++;
    }
    /* The sequences' blocks alternate, and run backwards. */
    const uint32_t block_count = RIG_SEQUENCES * rig->sequence_blocks;
    for (uint32_t i = 0; i < block_count; i++)
        blocks[i] = FIRST_BLOCK + block_count - 1 -
                    (i % rig->sequence_blocks * RIG_SEQUENCES + i / rig->sequence_blocks);
    batch->spans = cuda_address(upload(run, run->spans, batch->span_count * sizeof *run->spans));
    batch->row_spans = cuda_address(upload(run, row_spans, batch->rows * sizeof *row_spans));
    batch->blocks = cuda_address(upload(run, blocks, block_count * sizeof *blocks));
}

static void close_batch(struct rig_batch *run)
{
    struct backend *backend = run->rig->backend;
    finish(backend);
    for (uint32_t i = 0; i < run->buffer_count; i++)
        backend->ops->release(backend, run->buffers[i]);
}

/* The batch's rows of a table, or, of NULL, untouched ones. */
static struct activations upload_rows(struct rig_batch *run, float *table)
{
    const struct attention_rig *rig = run->rig;
    const size_t count = (size_t)run->batch.rows * rig->stride;
    float *rows = malloc(count * sizeof *rows), *next = rows;
    for (const struct piece *piece = run->pieces; piece->count != 0; piece++)
        for (size_t i = 0; i < (size_t)piece->count * rig->stride; i++)
            *next++ = table != NULL
                          ? attention_rig_row(rig, table, piece->sequence, piece->first)[i]
                          : untouched;
    const struct activations uploaded = {upload(run, rows, count * sizeof *rows), rig->stride};
    free(rows);
    return uploaded;
}

/* The shard's heads, as the second of two layers. */
static struct kv_layer layer_of(struct attention_rig *rig)
{
    const uint32_t group_size = rig->shape.group_size;
    return (struct kv_layer){(struct buffer *)&rig->shifted_cache,
                             rig->block_bytes / 2,
                             rig->block_bytes,
                             {rig->heads.begin / group_size, DIV_UP(rig->heads.end, group_size)},
                             rig->shape.head_dim,
                             rig->type};
}

static size_t cache_bytes(const struct attention_rig *rig)
{
    return rig->block_bytes * RIG_SEQUENCES * rig->sequence_blocks;
}

float *attention_rig_table(const struct attention_rig *rig)
{
    return calloc((size_t)RIG_SEQUENCES * rig->shape.length * rig->stride, sizeof(float));
}

float *attention_rig_row(const struct attention_rig *rig, float *table, uint32_t sequence,
                         uint32_t position)
{
    return table + ((size_t)sequence * rig->shape.length + position) * rig->stride;
}

/* Its values fit F16, so that the cache adds no error. */
static float *random_table(const struct attention_rig *rig, uint64_t seed, float magnitude)
{
    float *table = attention_rig_table(rig);
    for (size_t i = 0; i < (size_t)RIG_SEQUENCES * rig->shape.length * rig->stride; i++)
        table[i] = f16_to_float(f16_from_float(magnitude * random_signed(&seed)));
    return table;
}

void attention_rig_open(struct attention_rig *rig, struct attention_shape shape)
{
    *rig = (struct attention_rig){
        .shape = shape,
        .stride = ROUND_UP(shape.heads * shape.head_dim, BLOCK_COLUMNS),
        .heads = {0, shape.heads},
        .sm_count = 1,
        .scratch_bytes = 512 * KIB,
        .block_bytes = 2 * kv_head_bytes(KV_F16, shape.head_dim) * (shape.heads / shape.group_size),
        .sequence_blocks = DIV_UP(shape.length, KV_BLOCK_TOKENS),
    };
    rig->queries = random_table(rig, 1, 3.0F);
    rig->keys = random_table(rig, 2, 2.0F);
    rig->values = random_table(rig, 3, 1.0F);
    struct error err;
    assert_ok(backend_create_cuda(0, &rig->backend, &err), err);
    assert_ok(rig->backend->ops->allocate(rig->backend, cache_bytes(rig), &rig->cache, &err), err);
    rig->shifted_cache.address = (char *)cuda_address(rig->cache) - FIRST_BLOCK * rig->block_bytes;
    attention_rig_poison(rig, 0xffff);
}

void attention_rig_close(struct attention_rig *rig)
{
    rig->backend->ops->release(rig->backend, rig->cache);
    backend_destroy(rig->backend);
    free(rig->queries);
    free(rig->keys);
    free(rig->values);
}

void attention_rig_poison(struct attention_rig *rig, uint16_t half)
{
    uint16_t *halves = malloc(cache_bytes(rig));
    for (size_t i = 0; i < cache_bytes(rig) / sizeof half; i++)
        halves[i] = half;
    rig->backend->ops->write(rig->backend, rig->cache, 0, halves, cache_bytes(rig));
    finish(rig->backend);
    free(halves);
}

void attention_rig_store(struct attention_rig *rig, const struct piece *pieces)
{
    struct rig_batch run;
    open_batch(&run, rig, pieces);
    struct kv_write_op op = {.query_heads = rig->heads, .kv = layer_of(rig)};
    op.query = upload_rows(&run, rig->queries);
    op.key = upload_rows(&run, rig->keys);
    op.value = upload_rows(&run, rig->values);
    cuda_kv_write(cuda_backend_queue(rig->backend), &op, &run.batch);
    close_batch(&run);
}

static void keep_results(const struct rig_batch *run, const float *rows, float *results)
{
    const struct attention_rig *rig = run->rig;
    uint32_t stray_writes = 0;
    for (const struct piece *piece = run->pieces; piece->count != 0; piece++) {
        float *kept = attention_rig_row(rig, results, piece->sequence, piece->first);
        for (size_t i = 0; i < (size_t)piece->count * rig->stride; i++, rows++) {
            const size_t head = i % rig->stride / rig->shape.head_dim;
            if (head >= rig->heads.begin && head < rig->heads.end)
                kept[i] = *rows;
            else
                stray_writes += *rows != untouched;
        }
    }
    ck_assert_uint_eq(stray_writes, 0);
}

void attention_rig_attend(struct attention_rig *rig, const struct piece *pieces, float *results)
{
    struct rig_batch run;
    open_batch(&run, rig, pieces);
    struct attention_op op = {
        .query_heads = rig->heads,
        .group_size = rig->shape.group_size,
        .window = rig->shape.window,
        .scale = 1.0F / sqrtf((float)rig->shape.head_dim),
        .kv = layer_of(rig),
    };
    op.query = upload_rows(&run, rig->queries);
    op.out = upload_rows(&run, NULL);
    void *poison = malloc(rig->scratch_bytes);
    memset(poison, 0xfe, rig->scratch_bytes);
    void *scratch = cuda_address(upload(&run, poison, rig->scratch_bytes));
    free(poison);

    struct sized_queue sized = {{pass_launch, rig->sm_count}, cuda_backend_queue(rig->backend)};
    cuda_attention(&sized.queue, &op, &run.batch, scratch, rig->scratch_bytes);
    const float *rows = rig->backend->ops->read(rig->backend, op.out.buffer, 0,
                                                sizeof(float) * run.batch.rows * rig->stride);
    finish(rig->backend);
    keep_results(&run, rows, results);
    close_batch(&run);
}
