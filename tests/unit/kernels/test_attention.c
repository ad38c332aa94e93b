#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/kv_rounding.h"
#include "rig.h"
#include "support/suite.h"

enum {
    TOKENS = 391,
    BLOCKS = DIV_UP(TOKENS, KV_BLOCK_TOKENS)
};

static const struct shape {
    uint32_t heads, kv_heads, head_dim, window;
    enum kv_type type;
} shapes[] = {
    {6, 2, 64, 0, KV_F16},   {2, 2, 7, 0, KV_F16},   {4, 1, 80, 130, KV_F16},
    {3, 3, 32, 1, KV_F16},   {50, 1, 4, 33, KV_F16}, {1, 1, 256, 128, KV_F16},
    {3, 1, 7, 130, KV_BF16}, {6, 2, 64, 0, KV_Q8},   {2, 2, 7, 33, KV_Q8},
    {4, 1, 80, 130, KV_Q4},  {50, 1, 4, 0, KV_Q4},
};

struct scene {
    struct backend *backend;
    struct shape shape;
    struct kv_write_op write;
    struct attention_op attend;
    uint32_t blocks[BLOCKS];
};

static void set_rows(struct scene *scene, struct batch_span *span, uint32_t first, uint32_t count)
{
    *span = (struct batch_span){0, count, first, scene->blocks};
    scene->backend->ops->set_batch(scene->backend, span, 1);
}

/* Unwritten KV slots hold NaN. */
static void start_scene(struct scene *scene, struct shape shape, uint32_t threads)
{
    scene->shape = shape;
    scene->backend = rig_start(
        threads, (struct backend_limits){.rows = TOKENS, .columns = 1, .query_heads = shape.heads});
    const size_t block_bytes = shape.kv_heads * kv_head_bytes(shape.type, shape.head_dim);
    const struct kv_layer kv = {rig_buffer(BLOCKS * block_bytes),
                                0,
                                block_bytes,
                                {0, shape.kv_heads},
                                shape.head_dim,
                                shape.type};
    memset(kv.buffer->data, 0xff, kv.buffer->bytes);
    for (uint32_t b = 0; b < BLOCKS; b++)
        scene->blocks[b] = b * 5 % BLOCKS;
    scene->write = (struct kv_write_op){
        .query = rig_random_rows(TOKENS, shape.heads * shape.head_dim, 3),
        .key = rig_random_rows(TOKENS, shape.kv_heads * shape.head_dim, 3),
        .value = rig_random_rows(TOKENS, shape.kv_heads * shape.head_dim, 1),
        .kv = kv,
    };
    scene->attend = (struct attention_op){
        .query = scene->write.query,
        .out = rig_random_rows(TOKENS, shape.heads * shape.head_dim, 0),
        .query_heads = {0, shape.heads},
        .group_size = shape.heads / shape.kv_heads,
        .window = shape.window,
        .scale = 1 / sqrtf((float)shape.head_dim),
        .kv = kv,
    };
}

static void prefill(struct scene *scene)
{
    struct batch_span span;
    set_rows(scene, &span, 0, TOKENS);
    scene->backend->ops->kv_write(scene->backend, &scene->write);
    scene->backend->ops->attention(scene->backend, &scene->attend);
}

/* After prefill, the inputs become what the cache has. */
static void round_inputs(struct scene *scene)
{
    const struct shape shape = scene->shape;
    for (size_t i = 0; i < (size_t)TOKENS * shape.kv_heads; i++) {
        const size_t token = i / shape.kv_heads, column = i % shape.kv_heads * shape.head_dim;
        kv_round_trip(shape.type, cpu_row(scene->write.key, token) + column, shape.head_dim);
        kv_round_trip(shape.type, cpu_row(scene->write.value, token) + column, shape.head_dim);
    }
}

static double stored(struct activations rows, uint32_t token, uint32_t column)
{
    return cpu_row(rows, token)[column];
}

static double error_of_head(const struct scene *scene, uint32_t token, uint32_t head)
{
    const uint32_t head_dim = scene->shape.head_dim;
    const uint32_t window = scene->shape.window;
    const uint32_t kv_column = head / scene->attend.group_size * head_dim;
    double values[MAX_HEAD_DIM] = {0};
    double total = 0;
    for (uint32_t key = 0; key <= token; key++) {
        if (window != 0 && token - key >= window)
            continue;
        double score = 0;
        for (uint32_t d = 0; d < head_dim; d++)
            score += cpu_row(scene->write.query, token)[head * head_dim + d] *
                     stored(scene->write.key, key, kv_column + d);
        double weight = exp(score * scene->attend.scale);
        total += weight;
        for (uint32_t d = 0; d < head_dim; d++)
            values[d] += weight * stored(scene->write.value, key, kv_column + d);
    }
    double worst = 0;
    for (uint32_t d = 0; d < head_dim; d++) {
        double error = cpu_row(scene->attend.out, token)[head * head_dim + d] - values[d] / total;
        worst = isnan(error) ? INFINITY : fmax(worst, fabs(error));
    }
    return worst;
}

START_TEST(attention_matches_the_textbook_form)
{
    struct scene scene;
    start_scene(&scene, shapes[_i], 2);
    prefill(&scene);
    round_inputs(&scene);
    double worst = 0;
    for (uint32_t token = 0; token < TOKENS; token++)
        worst = fmax(worst, error_of_head(&scene, token, token % scene.shape.heads));
    ck_assert_double_le(worst, 1e-5); /* Float rounding of scores that reach about 15. */
    rig_stop();
}
END_TEST

START_TEST(one_token_split_over_threads_gives_the_bits_of_prefill)
{
    struct scene scene;
    start_scene(&scene, shapes[_i], 3);
    prefill(&scene);
    const struct attention_op whole = scene.attend;
    const size_t row_bytes = sizeof(float) * scene.shape.heads * scene.shape.head_dim;
    scene.attend.query = rig_random_rows(1, whole.out.stride, 0);
    scene.attend.out = rig_random_rows(1, whole.out.stride, 0);
    for (uint32_t token = 0; token < TOKENS; token += 1 + token % 2 * 6) {
        struct batch_span span;
        set_rows(&scene, &span, token, 1);
        memcpy(cpu_row(scene.attend.query, 0), cpu_row(whole.query, token), row_bytes);
        scene.backend->ops->attention(scene.backend, &scene.attend);
        ck_assert_mem_eq(cpu_row(scene.attend.out, 0), cpu_row(whole.out, token), row_bytes);
    }
    rig_stop();
}
END_TEST

START_TEST(a_masked_nan_reaches_no_sum)
{
    enum {
        SPOILED = 141
    };
    struct scene scene;
    start_scene(&scene, shapes[_i], 1);
    cpu_row(scene.write.key, SPOILED)[0] = cpu_row(scene.write.value, SPOILED)[0] = NAN;
    prefill(&scene);
    const uint32_t window = scene.shape.window;
    for (uint32_t token = 0; token < TOKENS; token++) {
        bool sees_it = token >= SPOILED && (window == 0 || token - SPOILED < window);
        ck_assert_int_eq(isnan(cpu_row(scene.attend.out, token)[0]) != 0, sees_it);
    }
    rig_stop();
}
END_TEST

/* A cache whose every slot is written and then cleared equals one that was only written so far. */
START_TEST(clearing_a_block_leaves_exactly_the_earlier_slots)
{
    enum {
        KEPT = 11
    };
    struct scene scene;
    struct batch_span span;
    start_scene(&scene, shapes[_i], 1);
    const struct kv_layer *kv = &scene.write.kv;
    char *block = kv->buffer->data, *cleared = block + kv->block_stride_bytes;
    prefill(&scene);
    memcpy(cleared, block, kv->block_stride_bytes);
    kv_clear_slots(cleared, kv->block_stride_bytes,
                   (struct kv_format){kv->type, .head_dim = kv->head_dim}, KEPT);
    memset(block, 0, kv->block_stride_bytes);
    set_rows(&scene, &span, 0, KEPT);
    scene.backend->ops->kv_write(scene.backend, &scene.write);
    ck_assert(memcmp(block, cleared, kv->block_stride_bytes) == 0);
    rig_stop();
}
END_TEST

SUITE(attention)
{
    tcase_add_loop_test(tests, clearing_a_block_leaves_exactly_the_earlier_slots, 0,
                        COUNT_OF(shapes));
    tcase_add_loop_test(tests, attention_matches_the_textbook_form, 0, COUNT_OF(shapes));
    tcase_add_loop_test(tests, one_token_split_over_threads_gives_the_bits_of_prefill, 0,
                        COUNT_OF(shapes));
    tcase_add_loop_test(tests, a_masked_nan_reaches_no_sum, 0, COUNT_OF(shapes));
}
