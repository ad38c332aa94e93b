/* test_rounding.c: the search for scales, and error feedback. */
#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "model/quantise/rounding.h"
#include "support/suite.h"

enum {
    ROWS = 13,
    COLUMNS = 512,
    WEIGHTS = ROWS * COLUMNS,
    INPUT_ROWS = 400,
    SOURCES = 24, /* The inputs are mixtures of this few signals, and some noise. */
};

static const enum layout layouts[] = {LAYOUT_Q8,   LAYOUT_Q4,   LAYOUT_Q4_1,  LAYOUT_Q5_0,
                                      LAYOUT_Q5_1, LAYOUT_Q2_K, LAYOUT_Q3_K,  LAYOUT_Q4_K,
                                      LAYOUT_Q5_K, LAYOUT_Q6_K, LAYOUT_IQ4_NL};

static float weights[WEIGHTS], rounded[WEIGHTS], inputs[INPUT_ROWS * COLUMNS];
static _Alignas(MATRIX_ALIGNMENT) uint8_t tile[TILE_ROWS * COLUMNS * 2], other[sizeof tile];

static float bell(uint64_t *random)
{
    float sum = 0;
    for (int i = 0; i < 4; i++)
        sum += random_signed(random);
    return sum;
}

static void make_data(void)
{
    uint64_t random = 5;
    for (size_t i = 0; i < WEIGHTS; i++)
        weights[i] = 0.02F * bell(&random);
    static float mix[SOURCES][COLUMNS];
    for (size_t i = 0; i < (size_t)SOURCES * COLUMNS; i++)
        mix[i / COLUMNS][i % COLUMNS] = random_signed(&random) * (i % 16 == 3 ? 8.0F : 1.0F);
    for (size_t row = 0; row < INPUT_ROWS; row++) {
        float *input = inputs + row * COLUMNS;
        for (size_t k = 0; k < COLUMNS; k++)
            input[k] = 0.3F * random_signed(&random);
        for (size_t source = 0; source < SOURCES; source++) {
            const float signal = random_signed(&random);
            for (size_t k = 0; k < COLUMNS; k++)
                input[k] += signal * mix[source][k];
        }
    }
}

/* The caller frees its values. */
static struct input_moments measure(const struct lane_kernels *kernels, uint32_t span)
{
    const struct input_moments moments = {COLUMNS, span,
                                          calloc(moments_offset(span, COLUMNS), sizeof(float))};
    for (uint32_t first = 0; first < COLUMNS; first += MOMENTS_MIN_SPAN)
        kernels->add_products(&moments, first, (struct input_rows){inputs, COLUMNS, INPUT_ROWS});
    for (uint32_t first = 0; span > 1 && first < COLUMNS; first += span)
        kernels->factor(&moments, first, 1e-3F);
    return moments;
}

static struct rounding_job job_for(enum layout layout, const struct input_moments *moments)
{
    return (struct rounding_job){layout, weights, ROWS, COLUMNS, moments, tile};
}

static void unpack(enum layout layout, uint32_t columns)
{
    for (uint32_t row = 0; row < ROWS; row++)
        layout_unpack_columns(layout, tile, row, 0, columns, rounded + (size_t)row * columns);
}

static void round_all(enum layout layout, const struct input_moments *moments)
{
    const struct rounding_job job = job_for(layout, moments);
    ck_assert(rounding_pack_tile(&job));
    unpack(layout, COLUMNS);
}

static double weight_error(size_t first, size_t count)
{
    double errors = 0, squares = 0;
    for (size_t i = first; i < first + count; i++) {
        errors += ((double)weights[i] - rounded[i]) * ((double)weights[i] - rounded[i]);
        squares += (double)weights[i] * weights[i];
    }
    return errors / squares;
}

static double output_error(void)
{
    double errors = 0;
    for (size_t i = 0; i < (size_t)INPUT_ROWS * ROWS; i++) {
        const size_t row = i % ROWS * COLUMNS;
        double error = 0;
        for (size_t k = 0; k < COLUMNS; k++)
            error += (double)(weights[row + k] - rounded[row + k]) * inputs[i / ROWS * COLUMNS + k];
        errors += error * error;
    }
    return errors;
}

START_TEST(the_search_loses_less_than_rounding_by_range)
{
    const enum layout layout = layouts[_i];
    ck_assert(layout_pack_tile(layout, weights, ROWS, COLUMNS, tile));
    unpack(layout, COLUMNS);
    const double plain = weight_error(0, WEIGHTS);
    round_all(layout, NULL);
    ck_assert_double_lt(weight_error(0, WEIGHTS), 0.92 * plain);
}
END_TEST

START_TEST(importance_and_then_feedback_lower_the_error_of_the_outputs)
{
    const struct input_moments diagonal = measure(lane_kernels_best(), 1);
    const struct input_moments squares = measure(lane_kernels_best(), 128);
    round_all(layouts[_i], NULL);
    const double blind = output_error();
    round_all(layouts[_i], &diagonal);
    const double weighted = output_error();
    round_all(layouts[_i], &squares);
    ck_assert_double_lt(weighted, 0.9 * blind);
    ck_assert_double_lt(output_error(), 0.7 * weighted);
    free(diagonal.values);
    free(squares.values);
}
END_TEST

START_TEST(every_width_gives_the_same_bits_and_rows_do_not_meet)
{
    static const uint32_t spans[] = {1, MOMENTS_MIN_SPAN, MOMENTS_MAX_SPAN};
    const uint32_t span = spans[_i % COUNT_OF(spans)];
    const struct input_moments wide = measure(lane_kernels_best(), span);
    const struct input_moments narrow = measure(&lane_kernels_baseline, span);
    ck_assert_mem_eq(wide.values, narrow.values, moments_offset(span, COLUMNS) * sizeof(float));
    for (int known = 0; known < 2; known++) {
        round_all(layouts[_i], known ? &wide : NULL);
        struct rounding_job job = job_for(layouts[_i], known ? &narrow : NULL);
        job.tile = memset(other, 0, sizeof other);
        ck_assert(lane_kernels_baseline.round(&job));
        ck_assert_mem_eq(tile, other, layout_tile_bytes(layouts[_i], COLUMNS));

        job.rows += (size_t)5 * COLUMNS;
        job.row_count = 1;
        ck_assert(rounding_pack_tile(&job));
        float alone[COLUMNS];
        layout_unpack_columns(layouts[_i], other, 0, 0, COLUMNS, alone);
        ck_assert_mem_eq(alone, rounded + (size_t)5 * COLUMNS, sizeof alone);
    }
    free(wide.values);
    free(narrow.values);
}
END_TEST

START_TEST(awkward_rows_keep_their_values)
{
    for (size_t k = 0; k < COLUMNS; k++) {
        weights[k] = 0;
        weights[k + COLUMNS] = 0.75F;
        weights[k + (size_t)2 * COLUMNS] = -3;
        weights[k + (size_t)3 * COLUMNS] = fabsf(weights[k + (size_t)3 * COLUMNS]) + 1;
        weights[k + (size_t)4 * COLUMNS] *= k == 77 ? 1e5F : 1;
        weights[k + (size_t)5 * COLUMNS] *= 1e-3F;
        weights[k + (size_t)6 * COLUMNS] *= 1e5F;
        weights[k + (size_t)7 * COLUMNS] *= 1e-36F;
    }
    round_all(layouts[_i], NULL);
    for (size_t k = 0; k < COLUMNS; k++) {
        ck_assert_float_eq(rounded[k], 0);
        ck_assert_float_eq(rounded[k + (size_t)7 * COLUMNS], 0);
    }
    for (size_t row = 1; row < 7; row++)
        ck_assert_double_lt(weight_error(row * COLUMNS, COLUMNS), row < 5 ? 2e-3 : 0.1);

    const double blind = output_error();
    const struct input_moments moments = measure(lane_kernels_best(), 64);
    round_all(layouts[_i], &moments);
    ck_assert_double_lt(output_error(), blind);
    free(moments.values);
}
END_TEST

START_TEST(a_short_last_group_is_padded)
{
    struct rounding_job job = job_for(layouts[_i], NULL);
    job.columns = 300;
    ck_assert(rounding_pack_tile(&job));
    unpack(job.layout, job.columns);
    ck_assert_double_lt(weight_error(0, (size_t)ROWS * job.columns), 0.1);
}
END_TEST

START_TEST(weights_that_no_scale_reaches_are_refused)
{
    const struct rounding_job job = job_for(layouts[_i], NULL);
    const float bad[] = {NAN, -INFINITY, 3e38F, 1e9F};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        weights[WEIGHTS - 1] = bad[i];
        ck_assert(!rounding_pack_tile(&job));
    }
}
END_TEST

/* Workers with one fingerprint must have the same weights: if this changes, so must the version. */
START_TEST(the_bits_are_those_of_the_version)
{
    const struct input_moments moments = measure(lane_kernels_best(), 64);
    uint64_t digest = ROUNDING_VERSION;
    for (size_t i = 0; i < 2 * COUNT_OF(layouts); i++) {
        round_all(layouts[i / 2], i % 2 ? &moments : NULL);
        for (size_t at = 0; at < layout_tile_bytes(layouts[i / 2], COLUMNS); at++)
            digest = random_mix(digest + tile[at]);
    }
    ck_assert_uint_eq(digest, UINT64_C(5906654072163640308));
    free(moments.values);
}
END_TEST

SUITE(rounding)
{
    const int count = COUNT_OF(layouts);
    tcase_add_checked_fixture(tests, make_data, NULL);
    tcase_add_loop_test(tests, the_search_loses_less_than_rounding_by_range, 0, count);
    tcase_add_loop_test(tests, importance_and_then_feedback_lower_the_error_of_the_outputs, 0,
                        count);
    tcase_add_loop_test(tests, every_width_gives_the_same_bits_and_rows_do_not_meet, 0, count);
    tcase_add_loop_test(tests, awkward_rows_keep_their_values, 0, count);
    tcase_add_loop_test(tests, a_short_last_group_is_padded, 0, count);
    tcase_add_loop_test(tests, weights_that_no_scale_reaches_are_refused, 0, count);
    tcase_add_test(tests, the_bits_are_those_of_the_version);
}
