/* test_weight_groups.c: tiles keep the groups that they are given, and matmuls follow a column
 * order. */
#include <string.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/half.h"
#include "kernels/layout_form.h"
#include "kernels/weight_group.h"
#include "rig.h"
#include "support/suite.h"

enum {
    COLUMNS = 2 * MAX_GROUP_COLUMNS + 45,
    TOKENS = 5,
};

/* Every field that the layout has takes any value that it can hold. */
static struct weight_group random_group(enum layout layout, uint64_t *random)
{
    const struct layout_form form = layout_form_of(layout);
    const uint32_t code_count = 1U << (form.low_bits + form.high_bits);
    struct weight_group group = {
        .scale = weight_group_stored_scale(form.scale_type, random_signed(random) / 64),
        .zero = (uint8_t)(form.has_zeros ? random_below(random, code_count) : form.bias),
    };
    if (form.has_min)
        group.min_scale = weight_group_stored_scale(LAYOUT_F16, random_signed(random) / 64);
    const int sub_count = layout == LAYOUT_Q2_K ? 16 : layout == LAYOUT_Q6_K ? 256 : 64;
    for (uint32_t i = 0; i * form.sub_columns < form.group_columns && form.sub_columns != 0; i++) {
        group.sub_scales[i] =
            (int8_t)((int)random_below(random, sub_count) - (form.has_min ? 0 : sub_count / 2));
        group.sub_mins[i] = (uint8_t)(form.has_min ? random_below(random, sub_count) : 0);
    }
    for (uint32_t k = 0; k < form.group_columns; k++) {
        const uint32_t code = random_below(random, code_count);
        group.codes[k] =
            (uint8_t)(layout_kind(layout) == LAYOUT_FP8 && code % 128 == 127 ? 0 : code);
    }
    return group;
}

static struct matrix random_matrix(enum layout layout, uint64_t random)
{
    struct buffer *tile = rig_buffer(layout_tile_bytes(layout, COLUMNS));
    for (uint32_t row = 0; row < TILE_ROWS; row++) {
        for (uint32_t i = 0; i < DIV_UP(COLUMNS, layout_group_columns(layout)); i++) {
            const struct weight_group group = random_group(layout, &random);
            ck_assert(weight_group_store(layout, &group, tile->data, COLUMNS, row, i));
        }
    }
    return (struct matrix){tile, layout, TILE_ROWS, COLUMNS, 0};
}

static struct backend *start(void)
{
    return rig_start(1,
                     (struct backend_limits){.rows = TOKENS, .columns = COLUMNS, .query_heads = 1});
}

START_TEST(a_tile_gives_back_every_field_of_its_groups)
{
    const enum layout layout = layout_sample(_i);
    const uint32_t width = layout_group_columns(layout);
    start();
    const struct matrix matrix = random_matrix(layout, _i);
    uint64_t random = _i;
    for (uint32_t row = 0; row < TILE_ROWS; row++) {
        for (uint32_t first = 0; first < COLUMNS; first += width) {
            const struct weight_group stored = random_group(layout, &random);
            struct weight_group loaded = {0};
            weight_group_load(layout, matrix.buffer->data, COLUMNS, row, first / width, &loaded);
            ck_assert(loaded.scale == stored.scale && loaded.min_scale == stored.min_scale &&
                      loaded.zero == stored.zero &&
                      memcmp(loaded.sub_scales, stored.sub_scales, sizeof stored.sub_scales) == 0 &&
                      memcmp(loaded.sub_mins, stored.sub_mins, sizeof stored.sub_mins) == 0 &&
                      memcmp(loaded.codes, stored.codes, MIN_OF(width, COLUMNS - first)) == 0);
        }
    }
    rig_stop();
}
END_TEST

static struct activations product_of(struct backend *backend, struct matrix weights,
                                     struct activations in)
{
    const struct matmul_op op = {
        .in = in,
        .rows = TOKENS,
        .outputs = {{weights, NULL, {0, TILE_ROWS}, rig_random_rows(TOKENS, TILE_ROWS, 1)}},
        .output_count = 1,
    };
    backend->ops->matmul(backend, &op);
    return op.outputs[0].out;
}

/* The first two matrices have orders of their own, and the third has none. */
START_TEST(a_column_order_multiplies_as_inputs_in_that_order_would)
{
    struct backend *backend = start();
    static uint32_t orders[MATMUL_MAX_OUTPUTS][COLUMNS];
    struct matmul_op op = {.in = rig_random_rows(TOKENS, COLUMNS, 1),
                           .rows = TOKENS,
                           .output_count = MATMUL_MAX_OUTPUTS};
    struct activations expected[MATMUL_MAX_OUTPUTS];
    for (uint32_t o = 0; o < MATMUL_MAX_OUTPUTS; o++) {
        const struct matrix weights = random_matrix(layout_sample(_i), o);
        const struct activations moved = rig_random_rows(TOKENS, COLUMNS, 1);
        for (uint32_t k = 0; k < COLUMNS; k++) {
            orders[o][k] = (k * (3 - o)) % COLUMNS;
            for (uint32_t t = 0; t < TOKENS; t++)
                cpu_row(moved, t)[k] = cpu_row(op.in, t)[orders[o][k]];
        }
        expected[o] = product_of(backend, weights, moved);
        weights.buffer->column_order = o < 2 ? orders[o] : NULL;
        op.outputs[o] = (struct matmul_output){
            weights, NULL, {0, TILE_ROWS}, rig_random_rows(TOKENS, TILE_ROWS, 1)};
    }
    backend->ops->matmul(backend, &op);
    for (uint32_t o = 0; o < MATMUL_MAX_OUTPUTS; o++)
        ck_assert_mem_eq(cpu_row(op.outputs[o].out, 0), cpu_row(expected[o], 0),
                         sizeof(float) * TOKENS * TILE_ROWS);

    op.gated = true;
    op.output_count = 2;
    backend->ops->matmul(backend, &op);
    for (size_t i = 0; i < (size_t)TOKENS * TILE_ROWS; i++)
        ck_assert(cpu_row(op.outputs[0].out, 0)[i] ==
                  cpu_row(expected[0], 0)[i] * cpu_row(expected[1], 0)[i]);
    rig_stop();
}
END_TEST

/* If this fails, results have changed: raise CPU_NUMERICS_CLASS, and record the new digest. */
START_TEST(every_layout_gives_the_bits_of_its_numerics_class)
{
    uint64_t digest = 0, random = 0;
    for (uint32_t i = LAYOUT_Q8; i < LAYOUT_SAMPLE_COUNT; i++) {
        struct backend *backend = start();
        const struct activations in = rig_random_rows(TOKENS, COLUMNS, 0);
        for (uint32_t k = 0; k < TOKENS * COLUMNS; k++)
            cpu_row(in, k / COLUMNS)[k % COLUMNS] = random_signed(&random);
        const float *sums = cpu_row(product_of(backend, random_matrix(layout_sample(i), i), in), 0);
        for (size_t k = 0; k < (size_t)TOKENS * TILE_ROWS; k++)
            digest = random_mix(digest + float_bits(sums[k]));
        rig_stop();
    }
    ck_assert_str_eq(CPU_NUMERICS_CLASS, "cpu-1");
    ck_assert_uint_eq(digest, 0xce6ae9446e04bf95U);
}
END_TEST

SUITE(weight_groups)
{
    tcase_add_loop_test(tests, a_tile_gives_back_every_field_of_its_groups, LAYOUT_Q8,
                        LAYOUT_SAMPLE_COUNT);
    tcase_add_loop_test(tests, a_column_order_multiplies_as_inputs_in_that_order_would,
                        LAYOUT_COUNT, LAYOUT_SAMPLE_COUNT);
    tcase_add_test(tests, every_layout_gives_the_bits_of_its_numerics_class);
}
