/* test_kv_rounding.c: what each KV type keeps of a head, and how large its blocks are. */
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/half.h"
#include "kernels/kv_rounding.h"
#include "support/suite.h"

enum {
    SIZE = 64,
    HEADS = 200
};

static double dot(const float *a, const float *b, uint32_t size)
{
    double sum = 0;
    for (uint32_t i = 0; i < size; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

START_TEST(mixing_keeps_products_and_undoes_itself_at_every_size)
{
    uint64_t random = 1;
    for (uint32_t size = 1; size <= 2 * SIZE; size++) {
        float heads[2][2 * SIZE + 1], mixed[2][2 * SIZE + 1];
        for (size_t i = 0; i <= size; i++) {
            mixed[0][i] = heads[0][i] = random_signed(&random);
            mixed[1][i] = heads[1][i] = random_signed(&random);
        }
        kv_mix(mixed[0], size);
        kv_mix(mixed[1], size);
        ck_assert_double_eq_tol(dot(mixed[0], mixed[1], size), dot(heads[0], heads[1], size), 1e-5);
        kv_mix(mixed[0], size);
        double worst = 0;
        for (size_t i = 0; i <= size; i++)
            worst = fmax(worst, fabsf(mixed[0][i] - heads[0][i]));
        ck_assert_double_le(worst, 1e-6);
    }
}
END_TEST

/* Each head has one element 20 times the size of the rest. Unmixed, q4_0 would lose all the others
 * of its group, which is an error of 0.16; and q8_0 would have 0.012. */
START_TEST(an_outlier_does_not_drown_its_group_and_the_error_is_at_right_angles)
{
    static const double bounds[KV_TYPE_COUNT] = {4e-4, 3e-3, 4e-3, 0.07};
    uint64_t random = 2;
    double errors = 0, squares = 0, along = 0;
    for (int h = 0; h < HEADS; h++) {
        float head[SIZE], error[SIZE];
        for (size_t i = 0; i < SIZE; i++)
            error[i] = head[i] = random_signed(&random) + (i == (size_t)h % SIZE ? 20.0F : 0.0F);
        kv_round_trip(_i, error, SIZE);
        for (size_t i = 0; i < SIZE; i++)
            error[i] -= head[i];
        errors += dot(error, error, SIZE);
        squares += dot(head, head, SIZE);
        along += dot(error, head, SIZE);
    }
    ck_assert_double_le(sqrt(errors / squares), bounds[_i]);
    ck_assert_double_le(fabs(along / squares), 4e-4);
}
END_TEST

START_TEST(groups_of_extreme_values_stay_within_f16_or_are_nan)
{
    const float peaks[] = {0, 1e-40F, 0x1p-17F, 1e-3F, 65504, -3e38F, INFINITY, NAN};
    uint64_t random = 3;
    for (size_t p = 0; p < 20 * COUNT_OF(peaks); p++) {
        const float peak = peaks[p % COUNT_OF(peaks)];
        float values[KV_GROUP_ELEMENTS];
        for (size_t i = 0; i < KV_GROUP_ELEMENTS; i++)
            values[i] = i == 5 ? peak : isfinite(peak) ? peak * random_signed(&random) : 1;
        struct kv_levels group;
        kv_quantise(_i, values, &group);
        const float scale = f16_to_float(group.scale), kept = (float)group.levels[5] * scale;
        ck_assert_int_eq(isnan(scale) != 0, !isfinite(peak));
        if (!isfinite(peak))
            continue;
        const float wanted = fmaxf(fminf(peak, KV_LARGEST), -KV_LARGEST);
        ck_assert_float_le(fabsf(kept - wanted), 0.2F * fabsf(wanted) + 1e-30F);
        ck_assert_float_le(fabsf(scale) * (_i == KV_Q8 ? 127 : 8), F16_MAX);
    }
}
END_TEST

START_TEST(types_have_their_names_and_sizes)
{
    static const size_t bits_of_32[KV_TYPE_COUNT] = {512, 512, 272, 144};
    enum kv_type type = KV_F16;
    ck_assert(kv_type_parse("Q4_0", &type) && type == KV_Q4);
    ck_assert(!kv_type_parse("q4", &type) && !kv_type_parse("", &type));
    for (type = 0; type < KV_TYPE_COUNT; type++) {
        const size_t group_bytes = bits_of_32[type] / 8 * KV_BLOCK_TOKENS;
        ck_assert_uint_eq(kv_head_bytes(type, 128), 8 * group_bytes);
        ck_assert_uint_eq(kv_latent_bytes(type, 512, 64), 16 * group_bytes + 4096);
    }
}
END_TEST

START_TEST(clearing_a_block_of_latents_keeps_the_earlier_slots)
{
    enum {
        LAYERS = 2,
        RANK = 64,
        ROPE_DIM = 6,
        KEPT = 11
    };
    const size_t layer_bytes = kv_latent_bytes(_i, RANK, ROPE_DIM);
    uint8_t block[LAYERS * (RANK + ROPE_DIM) * KV_LINE_BYTES];
    memset(block, 0xff, sizeof block);
    kv_clear_slots(block, LAYERS * layer_bytes, (struct kv_format){_i, 0, RANK, ROPE_DIM}, KEPT);
    size_t wrong = 0;
    for (size_t i = 0; i < LAYERS * layer_bytes; i++) {
        const size_t at = i % layer_bytes;
        const bool is_level = kv_is_quantised(_i) && at < kv_key_bytes(_i, RANK) &&
                              at % kv_group_bytes(_i) >= KV_LINE_BYTES;
        const size_t slot = (is_level ? at : at / 2) % KV_BLOCK_TOKENS;
        wrong += block[i] != (slot < KEPT ? 0xff : 0);
    }
    ck_assert_uint_eq(wrong, 0);
}
END_TEST

SUITE(kv_rounding)
{
    tcase_add_test(tests, mixing_keeps_products_and_undoes_itself_at_every_size);
    tcase_add_loop_test(tests, an_outlier_does_not_drown_its_group_and_the_error_is_at_right_angles,
                        0, KV_TYPE_COUNT);
    tcase_add_loop_test(tests, groups_of_extreme_values_stay_within_f16_or_are_nan, KV_Q8,
                        KV_TYPE_COUNT);
    tcase_add_test(tests, types_have_their_names_and_sizes);
    tcase_add_loop_test(tests, clearing_a_block_of_latents_keeps_the_earlier_slots, 0,
                        KV_TYPE_COUNT);
}
