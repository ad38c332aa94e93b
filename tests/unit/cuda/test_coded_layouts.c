/* test_coded_layouts.c: the layouts of kernels/cuda/coded_tile.cuh, with any parameters and any
 * factors. With SHOAL_TEST_FULL, the suites `matmul`, `rows` and `experts` take them too. */
#include <math.h>

#include "base/macros.h"
#include "base/random.h"
#include "cuda/matmul_asserts.h"
#include "engine/seeded.h"
#include "kernels/cuda/operations.h"
#include "kernels/fp8.h"
#include "kernels/layout_form.h"
#include "kernels/weight_group.h"
#include "support/suite.h"

enum {
    MAX_VARIANTS = 5 * 3 * 2,
    ROWS = 33,
    COLUMNS = 270, /* Its last group, slice and block are all short. */
};

/* The kind with each choice of parameters that it allows. */
static uint32_t list_variants(enum layout kind, enum layout *out)
{
    const bool integer = kind == LAYOUT_INT4 || kind == LAYOUT_INT8;
    uint32_t count = 0;
    out[0] = kind;
    for (uint32_t i = 0; i < MAX_VARIANTS && layout_has_parameters(kind); i++) {
        const struct layout_parameters chosen = {16U << i % 5, (enum layout)(i % 3), i % 2};
        if (integer || (chosen.group_columns > 16 && !chosen.zeros))
            out[count++] = layout_with(kind, chosen);
    }
    return MAX_OF(count, 1U);
}

/* Unlike rounding, this gives negative scales, and sub-scales and zeros of their whole range. */
static void draw_group(enum layout layout, uint64_t *random, struct weight_group *group)
{
    const struct layout_form form = layout_form_of(layout);
    const uint32_t sub_range = layout == LAYOUT_Q2_K ? 16 : layout == LAYOUT_Q6_K ? 256 : 64;
    group->scale = random_signed(random) / 64;
    group->min_scale = random_signed(random) / 16;
    group->zero = (uint8_t)random_next(random);
    for (size_t i = 0; i < COUNT_OF(group->sub_scales); i++) {
        group->sub_scales[i] =
            (int8_t)(random_below(random, sub_range) - (form.has_min ? 0 : sub_range / 2));
        group->sub_mins[i] = (uint8_t)random_below(random, sub_range);
    }
    for (uint32_t k = 0; k < form.group_columns; k++) {
        const uint8_t code = (uint8_t)random_below(random, 1U << (form.low_bits + form.high_bits));
        group->codes[k] = layout_kind(layout) == LAYOUT_FP8 && fp8_is_nan(code) ? 0 : code;
    }
}

static struct packed_matrix draw_matrix(enum layout layout)
{
    static const float zeros[ROWS * COLUMNS];
    const struct packed_matrix matrix = matmul_rig_pack(layout, zeros, ROWS, COLUMNS);
    uint64_t random = layout;
    for (uint32_t row = 0; row < ROWS; row++) {
        char *tile = (char *)matrix.data + row / TILE_ROWS * layout_tile_bytes(layout, COLUMNS);
        for (uint32_t i = 0; i < DIV_UP(COLUMNS, layout_group_columns(layout)); i++) {
            struct weight_group group;
            draw_group(layout, &random, &group);
            ck_assert(weight_group_store(layout, &group, tile, COLUMNS, row % TILE_ROWS, i));
        }
    }
    return matrix;
}

static void assert_embeds_exactly(const struct packed_matrix *table)
{
    static const uint32_t ids[] = {0, 9, 18, 31, 32};
    const struct host_rows wanted = matmul_rig_random_rows(COUNT_OF(ids), COLUMNS);
    const size_t count = COUNT_OF(ids) * wanted.stride;
    struct buffer *out = matmul_rig_upload(wanted.values, count * sizeof(float));
    struct backend *backend = matmul_rig_backend();
    backend->ops->embed(backend, &(struct embed_op){matmul_rig_share(table), ids, COUNT_OF(ids),
                                                    .out = {out, wanted.stride}});
    const float *got = matmul_rig_download(out, count);
    for (uint32_t i = 0; i < COUNT_OF(ids); i++)
        layout_unpack_row(table, ids[i], host_row(wanted, i));
    ck_assert_msg(memcmp((const char *)got, (const char *)wanted.values, count * sizeof *got) == 0,
                  "the layout %#x differs", table->layout);
}

/* Only a kind's last variant is multiplied, unless with SHOAL_TEST_FULL. */
START_TEST(any_factors_are_embedded_exactly_and_multiplied_accurately)
{
    const struct matmul_run runs[] = {{.tokens = {16, 17}}, {.tokens = {3, 12}}};
    enum layout variants[MAX_VARIANTS];
    const uint32_t count = list_variants((enum layout)_i, variants);
    for (uint32_t i = 0; i < count; i++) {
        const struct packed_matrix matrix = draw_matrix(variants[i]);
        assert_embeds_exactly(&matrix);
        if (i + 1 < count && !is_full_run())
            continue;
        struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
            .tokens = 17, .columns = COLUMNS, .layouts = {variants[i]}, .rows = {ROWS}});
        matmul_rig_set_weights(rig, 0, matrix);
        /* Far from their zero points, weights are so alike that inputs of both signs cancel. */
        for (uint32_t at = 0; at < rig->shape.tokens * rig->inputs.stride; at++)
            rig->inputs.values[at] = fabsf(rig->inputs.values[at]);
        assert_runs_agree(rig, runs, COUNT_OF(runs));
    }
}
END_TEST

static int exponent_of_row(uint32_t row)
{
    return ((int)(row % 13) - 6) * 12;
}

/* The same codes, under scales that are multiplied by a power of two for each row. */
static struct packed_matrix scale_rows(const struct packed_matrix *from)
{
    const enum layout layout = from->layout;
    const struct packed_matrix matrix = draw_matrix(layout);
    for (uint32_t row = 0; row < ROWS; row++) {
        const size_t offset = row / TILE_ROWS * layout_tile_bytes(layout, COLUMNS);
        for (uint32_t i = 0; i < DIV_UP(COLUMNS, layout_group_columns(layout)); i++) {
            struct weight_group group;
            weight_group_load(layout, (const char *)from->data + offset, COLUMNS, row % TILE_ROWS,
                              i, &group);
            group.scale = ldexpf(group.scale, exponent_of_row(row));
            ck_assert(weight_group_store(layout, &group, (char *)matrix.data + offset, COLUMNS,
                                         row % TILE_ROWS, i));
        }
    }
    return matrix;
}

START_TEST(rows_far_outside_the_range_of_f16_lose_no_bit)
{
    static const enum layout kinds[] = {LAYOUT_INT4, LAYOUT_INT8, LAYOUT_FP8, LAYOUT_NF4};
    const enum layout scale_type = _i % 2 ? LAYOUT_BF16 : LAYOUT_F32;
    const enum layout layout =
        layout_with(kinds[_i], (struct layout_parameters){64, scale_type, false});
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 17, .columns = COLUMNS, .layouts = {layout}, .rows = {ROWS}});
    const struct matmul_results wanted = matmul_rig_run(rig, (struct matmul_run){0});
    for (uint32_t token = 0; token < rig->shape.tokens; token++)
        for (uint32_t row = 0; row < ROWS; row++)
            host_row(wanted.outputs[0], token)[row] *= ldexpf(1, exponent_of_row(row));
    matmul_rig_set_weights(rig, 0, scale_rows(&rig->weights[0]));
    assert_embeds_exactly(&rig->weights[0]);
    for (struct range tokens = {0, 1}; tokens.end <= rig->shape.tokens; tokens.end += 16) {
        const struct matmul_results got =
            matmul_rig_run(rig, (struct matmul_run){.tokens = tokens});
        assert_same(&wanted, &got, tokens);
    }
}
END_TEST

START_TEST(weights_take_at_most_a_fiftieth_more_than_in_a_pack)
{
    static const uint32_t widths[] = {576, 768, 1600, 4096, 18944};
    for (int kind = 0; kind < LAYOUT_COUNT; kind++) {
        enum layout variants[MAX_VARIANTS];
        const uint32_t count = list_variants((enum layout)kind, variants);
        for (size_t i = 0; i < count * COUNT_OF(widths); i++) {
            const enum layout layout = variants[i % count];
            const size_t packed_bytes = layout_tile_bytes(layout, widths[i / count]);
            ck_assert_uint_le(cuda_tile_bytes(layout, widths[i / count]),
                              packed_bytes + packed_bytes / 50);
        }
    }
}
END_TEST

SUITE(coded_layouts)
{
    tcase_add_checked_fixture(tests, matmul_rig_start, matmul_rig_stop);
    tcase_add_loop_test(tests, any_factors_are_embedded_exactly_and_multiplied_accurately,
                        LAYOUT_FP8, LAYOUT_COUNT);
    tcase_add_loop_test(tests, rows_far_outside_the_range_of_f16_lose_no_bit, 0, 4);
    tcase_add_test(tests, weights_take_at_most_a_fiftieth_more_than_in_a_pack);
}
