/* test_kv_write.c: the GPU's KV write gives the CPU's bits. */
#include <stdlib.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/backend.h"
#include "support/suite.h"

enum {
    ROWS = 6,
    HEADS = 4,
    BLOCKS = 3,
    BUFFER_BYTES = 256 << 10,
};

enum {
    QUERY,
    KEY,
    VALUE,
    ROTATION,
    WEIGHT,
    BIAS,
    CACHE,
    BUFFER_COUNT
};

static const struct write_case {
    uint32_t head_dim;
    enum norm_kind norm;
    bool rotated;
    float magnitude;
    enum kv_type type;
} cases[] = {
    {2, NORM_NONE, true, 1, KV_F16},      {7, NORM_LAYER, false, 1, KV_F16},
    {12, NORM_NONE, false, 2e5F, KV_F16}, {40, NORM_RMS, true, 1, KV_F16},
    {64, NORM_NONE, true, 1e-5F, KV_F16}, {128, NORM_RMS, true, 30, KV_F16},
    {255, NORM_RMS, false, 1, KV_F16},    {256, NORM_LAYER, true, 1, KV_F16},
    {40, NORM_RMS, true, 1, KV_BF16},     {7, NORM_LAYER, false, 1, KV_Q8},
    {64, NORM_NONE, true, 2e5F, KV_Q8},   {128, NORM_NONE, true, 1e-5F, KV_Q8},
    {12, NORM_NONE, true, 2e5F, KV_Q4},   {64, NORM_NONE, true, 1e-5F, KV_Q4},
    {255, NORM_RMS, false, 1, KV_Q4},
};

struct written {
    uint32_t query[BUFFER_BYTES / 4];
    uint16_t cache[BUFFER_BYTES / 2];
};

static struct kv_write_op op_of(const struct write_case *c, struct buffer *const *buffers)
{
    const uint32_t stride = ROUND_UP(HEADS * c->head_dim, BLOCK_COLUMNS);
    return (struct kv_write_op){
        .query = {buffers[QUERY], stride},
        .key = {buffers[KEY], stride},
        .value = {buffers[VALUE], stride},
        .query_heads = {1, 3},
        .query_norm = {c->norm, 1e-5F, buffers[WEIGHT],
                       c->norm == NORM_LAYER ? buffers[BIAS] : NULL},
        .key_norm = {c->norm, 1e-3F, buffers[BIAS], NULL},
        .rotation = c->rotated ? buffers[ROTATION] : NULL,
        .kv = {buffers[CACHE],
               0,
               2 * kv_head_bytes(c->type, c->head_dim),
               {1, 3},
               c->head_dim,
               c->type},
    };
}

/* Destroys the backend. The caller frees the result. */
static struct written *write_on(struct backend *backend, const struct write_case *c)
{
    const struct backend_ops *ops = backend->ops;
    struct error err;
    const struct backend_limits limits = {ROWS, HEADS * c->head_dim, HEADS, .batch_blocks = BLOCKS};
    assert_ok(ops->reserve(backend, &limits, &err), err);
    struct buffer *buffers[BUFFER_COUNT];
    static float inputs[CACHE][ROWS * HEADS * MAX_HEAD_DIM];
    uint64_t seed = 1;
    for (size_t b = 0; b < BUFFER_COUNT; b++)
        assert_ok(ops->allocate(backend, BUFFER_BYTES, &buffers[b], &err), err);
    for (size_t b = 0; b < CACHE; b++) {
        for (size_t i = 0; i < COUNT_OF(inputs[b]); i++)
            inputs[b][i] = random_signed(&seed) * (b <= VALUE ? c->magnitude : 1.0F);
        ops->write(backend, buffers[b], 0, inputs[b], sizeof inputs[b]);
    }
    const struct batch_span spans[] = {{0, 5, 30, (const uint32_t[]){2, 0}},
                                       {5, 1, 7, (const uint32_t[]){1}}};
    const struct kv_write_op op = op_of(c, buffers);
    ops->set_batch(backend, spans, COUNT_OF(spans));
    ops->kv_write(backend, &op);
    const void *query = ops->read(backend, buffers[QUERY], 0, BUFFER_BYTES);
    const void *cache = ops->read(backend, buffers[CACHE], 0, BUFFER_BYTES);
    assert_ok(ops->wait(backend, ops->fence(backend), &err), err);
    struct written *written = malloc(sizeof *written);
    memcpy(written->query, query, BUFFER_BYTES);
    memcpy(written->cache, cache, BUFFER_BYTES);
    for (size_t b = 0; b < BUFFER_COUNT; b++)
        ops->release(backend, buffers[b]);
    backend_destroy(backend);
    return written;
}

/* The caches differ only in the order of each 16 elements of a 16-bit value. */
static size_t cpu_index(size_t index, const struct write_case *c)
{
    static const uint8_t elements[] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const bool is_key =
        2 * index % kv_head_bytes(c->type, c->head_dim) < kv_key_bytes(c->type, c->head_dim);
    return is_key || kv_is_quantised(c->type) ? index : index / 16 * 16 + elements[index % 16];
}

START_TEST(queries_keys_and_values_have_the_bits_of_the_cpu)
{
    struct backend *cpu, *gpu;
    struct error err;
    assert_ok(backend_create_cpu(ISA_SCALAR, 1, &cpu, &err), err);
    assert_ok(backend_create_cuda(0, &gpu, &err), err);
    struct written *wanted = write_on(cpu, &cases[_i]), *got = write_on(gpu, &cases[_i]);
    ck_assert(memcmp(got->query, wanted->query, sizeof got->query) == 0);
    size_t stored = 0;
    for (size_t i = 0; i < COUNT_OF(got->cache); i++) {
        const uint16_t half = wanted->cache[cpu_index(i, &cases[_i])];
        if (got->cache[i] != half)
            ck_abort_msg("half %zu of the cache is %#x, not %#x", i, got->cache[i], half);
        stored += half != 0;
    }
    ck_assert_uint_gt(stored, (size_t)ROWS * (kv_is_quantised(cases[_i].type) ? 1 : 3) *
                                  cases[_i].head_dim);
    free(wanted);
    free(got);
}
END_TEST

SUITE(kv_write)
{
    tcase_add_loop_test(tests, queries_keys_and_values_have_the_bits_of_the_cpu, 0,
                        COUNT_OF(cases));
}
