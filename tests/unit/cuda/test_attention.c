/* test_attention.c: attention on the GPU is accurate, and a token's bits depend on nothing else. */
#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "base/random.h"
#include "cuda/attention_rig.h"
#include "cuda_sim/control.h"
#include "kernels/cuda/operations.h"
#include "kernels/half.h"
#include "support/suite.h"

/* Rounding a query and a weight to F16 each costs up to 2^-11, and values are below 1. */
static const double tolerance = 1.5e-3;

static struct attention_rig rig;
static float *expected; /* The results of start()'s one chunk. */

static void store_sequences(uint32_t count)
{
    for (uint32_t sequence = 0; sequence < count; sequence++)
        for (uint32_t first = 0; first < rig.shape.length; first += RIG_MAX_ROWS)
            attention_rig_store(
                &rig, PIECES({sequence, first, MIN_OF(rig.shape.length - first, RIG_MAX_ROWS)}));
}

static void open_rig(struct attention_shape shape)
{
    attention_rig_open(&rig, shape);
    expected = attention_rig_table(&rig);
}

/* Prefills sequence 0 from a position on. */
static void start_as(enum kv_type type, struct attention_shape shape, uint32_t first)
{
    open_rig(shape);
    rig.type = type;
    store_sequences(1);
    attention_rig_attend(&rig, PIECES({0, first, shape.length - first}), expected);
}

static void start(struct attention_shape shape, uint32_t first)
{
    start_as(KV_F16, shape, first);
}

static void stop(void)
{
    free(expected);
    attention_rig_close(&rig);
}

static void assert_same_bits(const struct piece *pieces)
{
    float *results = attention_rig_table(&rig);
    attention_rig_attend(&rig, pieces, results);
    const size_t begin = (size_t)rig.heads.begin * rig.shape.head_dim;
    const size_t end = (size_t)rig.heads.end * rig.shape.head_dim;
    for (; pieces->count != 0; pieces++)
        for (uint32_t at = pieces->first; at < pieces->first + pieces->count; at++) {
            const float *got = attention_rig_row(&rig, results, pieces->sequence, at);
            const float *wanted = attention_rig_row(&rig, expected, pieces->sequence, at);
            for (size_t i = begin; i < end; i++)
                if (float_bits(got[i]) != float_bits(wanted[i]) || !isfinite(got[i]))
                    ck_abort_msg("position %u, column %zu: %a, not %a", at, i, got[i], wanted[i]);
        }
    free(results);
}

static void reference_head(uint32_t position, uint32_t head, double *out)
{
    const size_t head_dim = rig.shape.head_dim, kv_column = head / rig.shape.group_size * head_dim;
    const float *query = attention_rig_row(&rig, rig.queries, 0, position) + head * head_dim;
    const uint32_t seen =
        rig.shape.window != 0 ? MIN_OF(rig.shape.window, position + 1) : position + 1;
    double sum = 0.0;
    memset(out, 0, head_dim * sizeof *out);
    for (uint32_t at = position + 1 - seen; at <= position; at++) {
        double score = 0.0;
        for (size_t i = 0; i < head_dim; i++)
            score += (double)query[i] * attention_rig_row(&rig, rig.keys, 0, at)[kv_column + i];
        const double weight = exp(score / sqrt((double)head_dim));
        sum += weight;
        for (size_t i = 0; i < head_dim; i++)
            out[i] += weight * attention_rig_row(&rig, rig.values, 0, at)[kv_column + i];
    }
    for (size_t i = 0; i < head_dim; i++)
        out[i] /= sum;
}

static void assert_accurate(uint32_t position)
{
    double wanted[MAX_HEAD_DIM];
    for (uint32_t head = 0; head < rig.shape.heads; head++) {
        const float *got =
            attention_rig_row(&rig, expected, 0, position) + (size_t)head * rig.shape.head_dim;
        reference_head(position, head, wanted);
        for (size_t i = 0; i < rig.shape.head_dim; i++)
            if (!(fabs(got[i] - wanted[i]) <= tolerance))
                ck_abort_msg("position %u, head %u, element %zu: %g, not %g", position, head, i,
                             got[i], wanted[i]);
    }
}

/* Every compiled size, full and padded, with sizes that no vector load fits. */
static const uint32_t head_dims[] = {1, 12, 31, 32, 42, 64, 80, 128, 131, 256};

START_TEST(every_head_size_is_accurate_and_decodes_as_it_prefills)
{
    start((struct attention_shape){head_dims[_i], 5, 5, .window = 70, .length = 270}, 243);
    for (uint32_t position = 243; position < 270; position += 2)
        assert_accurate(position);
    assert_same_bits(PIECES({0, 255, 1}, {0, 256, 1}, {0, 269, 1}));
    stop();
}
END_TEST

static const uint32_t windows[] = {0, 1, 32, 257, UINT32_MAX};

START_TEST(a_token_has_the_same_bits_in_any_chunk)
{
    start((struct attention_shape){16, 4, 2, windows[_i], .length = 560}, 480);
    for (uint32_t position = 480; position < 560; position += 3)
        assert_accurate(position);
    assert_same_bits(PIECES({0, 493, 66}));
    assert_same_bits(PIECES({0, 481, 3}, {0, 500, 21}));
    assert_same_bits(PIECES({0, 511, 1}, {0, 512, 1}, {0, 513, 1}, {0, 543, 1}, {0, 544, 1}));
    stop();
}
END_TEST

START_TEST(a_prompt_is_right_from_its_first_token)
{
    start((struct attention_shape){8, 1, 1, windows[_i], .length = 300}, 0);
    for (uint32_t position = 0; position < 300; position++)
        assert_accurate(position);
    assert_same_bits(PIECES({0, 0, 1}, {0, 1, 40}, {0, 100, 170}));
    stop();
}
END_TEST

START_TEST(a_ragged_batch_changes_no_token)
{
    open_rig((struct attention_shape){8, 3, 3, .window = 40, .length = 300});
    store_sequences(2);
    attention_rig_attend(&rig, PIECES({0, 150, 150}), expected);
    attention_rig_attend(&rig, PIECES({1, 150, 150}), expected);
    /* More spans than a warp looks at in one go, wide ones among them. */
    struct piece pieces[72] = {0};
    uint32_t next[RIG_SEQUENCES] = {150, 170};
    for (uint32_t i = 0; i + 1 < COUNT_OF(pieces); i++) {
        const uint32_t count = i == 5 || i == 40 ? 50 : i % 9 == 0 ? 7 : 1;
        pieces[i] = (struct piece){i % 2, next[i % 2], count};
        next[i % 2] += count;
    }
    assert_same_bits(pieces);
    rig.scratch_bytes = 4 * KIB; /* Runs out on the way. */
    assert_same_bits(pieces);
    stop();
}
END_TEST

START_TEST(splits_give_the_same_bits_in_turn_and_on_any_number_of_sms)
{
    /* More splits than the merge loads in one go. */
    const uint32_t length = 17 * 256 + 5;
    open_rig((struct attention_shape){6, 2, 2, .length = length});
    store_sequences(1);
    const struct piece *pieces = PIECES({0, length - 1, 1}, {0, 700, 2}, {0, 5, 1});
    attention_rig_attend(&rig, pieces, expected);
    assert_accurate(length - 1);
    rig.sm_count = 3;
    assert_same_bits(pieces);
    /* Room for no record, for the second span's alone, and for the first's alone. */
    static const size_t record_counts[] = {0, 12, 36};
    for (size_t i = 0; i < COUNT_OF(record_counts); i++) {
        rig.scratch_bytes = 256 + record_counts[i] * (8 + 2) * sizeof(float);
        assert_same_bits(pieces);
    }
    stop();
}
END_TEST

/* Three stages of copies, and two. */
START_TEST(the_order_of_threads_changes_nothing)
{
    start((struct attention_shape){_i == 0 ? 32 : 136, 4, 4, .length = 130}, 97);
    for (uint64_t seed = 1; seed <= 3; seed++) {
        sim_set_seed(seed);
        assert_same_bits(PIECES({0, 97, 33}, {0, 129, 1}));
    }
    stop();
}
END_TEST

static const struct {
    uint32_t heads, group_size;
    struct range shard;
} shards[] = {
    {6, 3, {3, 6}}, {6, 3, {2, 6}}, {14, 7, {9, 10}}, {142, 71, {5, 140}}, {130, 130, {1, 130}}};

START_TEST(a_shard_has_the_same_bits_as_the_whole)
{
    const uint32_t count = 140 / shards[_i].group_size + 2;
    start((struct attention_shape){4, shards[_i].heads, shards[_i].group_size, 33, .length = 270},
          270 - count);
    assert_accurate(269);
    rig.heads = shards[_i].shard;
    attention_rig_poison(&rig, 0xffff);
    store_sequences(1);
    assert_same_bits(PIECES({0, 270 - count, count}));
    assert_same_bits(PIECES({0, 269, 1}));
    stop();
}
END_TEST

static const uint16_t poisons[] = {0x7e00, 0x7c00, 0xfc00, 0xfbff, 0x8000};

START_TEST(slots_that_no_token_sees_may_hold_anything)
{
    start((struct attention_shape){12, 4, 4, .window = 50, .length = 300}, 230);
    attention_rig_poison(&rig, poisons[_i]);
    attention_rig_store(&rig, PIECES({0, 270 - 49, 50}));
    assert_same_bits(PIECES({0, 270, 1}));
    attention_rig_store(&rig, PIECES({0, 235 - 49, 50}));
    assert_same_bits(PIECES({0, 235, 36}));
    stop();
}
END_TEST

static uint32_t count_nans(float *results, uint32_t position)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < rig.stride; i++)
        count += isnan(attention_rig_row(&rig, results, 0, position)[i]) != 0;
    return count;
}

/* In a key, in a value, and in a query, which no other token sees. */
START_TEST(a_nan_reaches_just_the_tokens_that_see_it)
{
    start_as(_i / 3, (struct attention_shape){8, 4, 4, .window = 20, .length = 290}, 230);
    float *const tables[] = {rig.keys, rig.values, rig.queries};
    float *const spoiled = tables[_i % 3];
    const uint32_t end = spoiled == rig.queries ? 251 : 270;
    attention_rig_row(&rig, spoiled, 0, 250)[3] = NAN;
    store_sequences(1);
    const struct piece *batches[] = {PIECES({0, 230, 60}), PIECES({0, 230, 30}, {0, 260, 30})};
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        float *results = attention_rig_table(&rig);
        attention_rig_attend(&rig, batches[i], results);
        for (uint32_t at = 230; at < 290; at++) {
            if (at >= 250 && at < end)
                ck_assert_uint_eq(count_nans(results, at), spoiled == rig.queries ? 8 : 32);
            else
                ck_assert_mem_eq(attention_rig_row(&rig, results, 0, at),
                                 attention_rig_row(&rig, expected, 0, at),
                                 rig.stride * sizeof(float));
        }
        free(results);
    }
    stop();
}
END_TEST

START_TEST(an_infinite_value_does_not_reach_earlier_tokens)
{
    start_as(_i, (struct attention_shape){8, 4, 4, .length = 40}, 0);
    attention_rig_row(&rig, rig.values, 0, 39)[0] = INFINITY;
    attention_rig_row(&rig, rig.keys, 0, 39)[0] = -INFINITY;
    store_sequences(1);
    float *results = attention_rig_table(&rig);
    attention_rig_attend(&rig, PIECES({0, 0, 40}), results);
    ck_assert_mem_eq(results, expected, sizeof(float) * 39 * rig.stride);
    free(results);
    stop();
}
END_TEST

/* Each later key takes all the weight, by scores far beyond the range of any exp. */
START_TEST(huge_scores_pick_one_value)
{
    open_rig((struct attention_shape){4, 4, 4, .length = 300});
    for (uint32_t at = 0; at < 300; at++) {
        for (uint32_t i = 0; i < 16; i++)
            attention_rig_row(&rig, rig.queries, 0, at)[i] = i % 4 == 0 ? 6e4F : 0.0F;
        attention_rig_row(&rig, rig.keys, 0, at)[0] = 256.0F * ((float)at - 200.0F);
    }
    store_sequences(1);
    attention_rig_attend(&rig, PIECES({0, 190, 110}), expected);
    for (uint32_t at = 190; at < 300; at++) {
        const float *got = attention_rig_row(&rig, expected, 0, at);
        const float *value = attention_rig_row(&rig, rig.values, 0, at);
        ck_assert_float_eq_tol(got[0], value[0], 1e-6F);
    }
    assert_same_bits(PIECES({0, 195, 1}, {0, 256, 1}, {0, 298, 1}));
    stop();
}
END_TEST

/* Hashes launches instead of running them. */
struct hashing_queue {
    struct cuda_queue queue;
    uint64_t hash;
};

static void hash_launch(struct cuda_queue *queue, const struct cuda_launch *launch)
{
    uint64_t *hash = &CONTAINER_OF(queue, struct hashing_queue, queue)->hash;
    *hash = random_mix(*hash ^ (uintptr_t)launch->kernel);
    for (size_t i = 0; i < 3; i++)
        *hash = random_mix(*hash ^ launch->grid[i]);
    for (size_t i = 0; i < launch->argument_bytes; i++)
        *hash = random_mix(*hash ^ ((const uint8_t *)launch->argument)[i]);
}

static uint64_t hash_of_step(uint32_t span_count, uint32_t position)
{
    static char memory[4 * KIB];
    struct cuda_buffer buffer = {.address = memory};
    const struct activations rows = {(struct buffer *)&buffer, 512};
    const struct kv_layer kv = {rows.buffer, 0, kv_head_bytes(KV_F16, 128), {0, 1}, 128, KV_F16};
    const struct cuda_span spans[] = {{0, 1, position, 0}, {1, 1, position / 2, position}};
    const struct cuda_batch batch = {.host_spans = spans, span_count, span_count};
    struct hashing_queue hashing = {{hash_launch, 132}, 0};
    cuda_kv_write(&hashing.queue, &(struct kv_write_op){rows, rows, rows, {0, 4}, .kv = kv},
                  &batch);
    cuda_attention(&hashing.queue, &(struct attention_op){rows, rows, {0, 4}, 4, 0, 1.0F, kv},
                   &batch, memory, sizeof memory);
    return hashing.hash;
}

START_TEST(a_decoding_step_has_the_same_launches_at_any_position)
{
    ck_assert_uint_ne(hash_of_step(2, 0), hash_of_step(1, 0));
    for (uint32_t position = 1; position < 1000000; position *= 3)
        ck_assert_uint_eq(hash_of_step(2, position), hash_of_step(2, 0));
}
END_TEST

SUITE(attention)
{
    tcase_add_loop_test(tests, every_head_size_is_accurate_and_decodes_as_it_prefills, 0,
                        COUNT_OF(head_dims));
    tcase_add_loop_test(tests, a_token_has_the_same_bits_in_any_chunk, 0, COUNT_OF(windows));
    tcase_add_loop_test(tests, a_prompt_is_right_from_its_first_token, 0, COUNT_OF(windows));
    tcase_add_test(tests, a_ragged_batch_changes_no_token);
    tcase_add_test(tests, splits_give_the_same_bits_in_turn_and_on_any_number_of_sms);
    tcase_add_loop_test(tests, the_order_of_threads_changes_nothing, 0, 2);
    tcase_add_loop_test(tests, a_shard_has_the_same_bits_as_the_whole, 0, COUNT_OF(shards));
    tcase_add_loop_test(tests, slots_that_no_token_sees_may_hold_anything, 0, COUNT_OF(poisons));
    tcase_add_loop_test(tests, a_nan_reaches_just_the_tokens_that_see_it, 0, 3 * KV_TYPE_COUNT);
    tcase_add_loop_test(tests, an_infinite_value_does_not_reach_earlier_tokens, 0, KV_TYPE_COUNT);
    tcase_add_test(tests, huge_scores_pick_one_value);
    tcase_add_test(tests, a_decoding_step_has_the_same_launches_at_any_position);
}
