#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/half.h"
#include "kernels/weight_group.h"
#include "rig.h"
#include "support/suite.h"

enum {
    ROWS = 45,
    COLUMNS = 77,
    TOKENS = 203
};

static float source[ROWS][COLUMNS];

static struct matrix make_matrix(enum layout layout)
{
    uint64_t random = layout;
    for (int r = 0; r < ROWS; r++)
        for (int c = 0; c < COLUMNS; c++)
            source[r][c] = random_signed(&random);
    struct buffer *buffer = rig_buffer(layout_matrix_bytes(layout, ROWS, COLUMNS));
    for (uint32_t r = 0; r < ROWS; r += TILE_ROWS)
        ck_assert(layout_pack_tile(layout, source[r], MIN_OF(ROWS - r, (uint32_t)TILE_ROWS),
                                   COLUMNS,
                                   buffer->data + layout_matrix_bytes(layout, r, COLUMNS)));
    return (struct matrix){buffer, layout, ROWS, COLUMNS, 0};
}

static void unpack(struct matrix matrix, uint32_t row, float *out)
{
    layout_unpack_row(
        &(struct packed_matrix){matrix.layout, ROWS, COLUMNS, matrix.buffer->data, 0, NULL}, row,
        out);
}

START_TEST(packing_errs_by_no_more_than_the_layout_must)
{
    /* Half a step for values below 1. Without a min the top level is a whole step
     * short, sub-scales are rounded too, and a codebook has its widest gap. */
    static const double bounds[LAYOUT_COUNT] = {0,
                                                0x1p-12,
                                                0x1p-9,
                                                0.5 / 127 + 0x1p-11,
                                                1.0 / 8 + 0x1p-11,
                                                16.0 / 448 + 0x1p-22,
                                                1.0 / 15 + 0x1p-10,
                                                1.0 / 16 + 0x1p-11,
                                                1.0 / 31 + 0x1p-10,
                                                1.0 / 3 + 0x1p-10,
                                                1.0 / 4 + 1.0 / 62,
                                                1.0 / 15 + 0x1p-10,
                                                1.0 / 31 + 0x1p-10,
                                                1.0 / 32 + 1.0 / 254,
                                                14.0 / 127 + 0x1p-11,
                                                14.0 / 127 + 1.0 / 62,
                                                1.0 / 8 + 0x1p-22,
                                                1.0 / 128 + 0x1p-22,
                                                0.152,
                                                1.0 / 6 + 0x1p-22};
    rig_start(1, (struct backend_limits){.rows = 1, .columns = COLUMNS, .query_heads = 1});
    const struct matrix matrix = make_matrix((enum layout)_i);
    double worst = 0;
    for (uint32_t r = 0; r < ROWS; r++) {
        float row[COLUMNS];
        unpack(matrix, r, row);
        for (int c = 0; c < COLUMNS; c++)
            worst = fmax(worst, fabsf(row[c] - source[r][c]));
    }
    ck_assert_double_le(worst, bounds[_i]);
    rig_stop();
}
END_TEST

START_TEST(packing_refuses_what_it_cannot_hold)
{
    _Alignas(MATRIX_ALIGNMENT) static char tile[TILE_ROWS * BLOCK_COLUMNS * sizeof(float)];
    const enum layout layout = (enum layout)_i;
    ck_assert(!layout_pack_tile(layout, (const float[]){1, NAN}, 1, 2, tile));
    ck_assert(!layout_pack_tile(layout, (const float[]){-INFINITY, 1}, 1, 2, tile));
    ck_assert(layout_pack_tile(layout, (const float[]){1e-44F, 0}, 1, 2, tile));
    ck_assert_int_eq(layout_pack_tile(layout, (const float[]){1e9F, 1}, 1, 2, tile),
                     layout == LAYOUT_F32 || layout == LAYOUT_BF16 ||
                         layout_has_parameters(layout));
}
END_TEST

static float e4m3_by_definition(uint8_t byte)
{
    const int exponent = byte >> 3 & 15, fraction = byte & 7;
    const float size =
        exponent == 0 ? ldexpf((float)fraction, -9) : ldexpf((float)(8 + fraction), exponent - 10);
    return byte & 128 ? -size : size;
}

START_TEST(fp8_keeps_every_byte_and_scale)
{
    enum {
        COUNT = 7,
        BLOCKS = DIV_UP(COLUMNS, BLOCK_COLUMNS)
    };
    _Alignas(MATRIX_ALIGNMENT) static char tile[BLOCKS * TILE_ROWS * BLOCK_COLUMNS * 2];
    float expected[TILE_ROWS][BLOCKS * BLOCK_COLUMNS] = {{0}};
    for (uint32_t i = 0, byte = 0; i < COUNT * BLOCKS; i++) {
        const uint32_t row = i / BLOCKS, first = i % BLOCKS * BLOCK_COLUMNS;
        struct weight_group group = {.scale = 0.001F / (float)(i + 1)};
        for (uint32_t k = 0; k < BLOCK_COLUMNS && first + k < COLUMNS; k++, byte++) {
            group.codes[k] = byte % 128 == 127 ? 0 : (uint8_t)byte;
            expected[row][first + k] = e4m3_by_definition(group.codes[k]) * group.scale;
        }
        ck_assert(weight_group_store(LAYOUT_FP8, &group, tile, COLUMNS, row, i % BLOCKS));
    }
    const struct packed_matrix padded = {LAYOUT_FP8, TILE_ROWS, BLOCKS * BLOCK_COLUMNS,
                                         tile,       0,         NULL};
    for (uint32_t r = 0; r < padded.rows; r++) {
        float row[BLOCKS * BLOCK_COLUMNS];
        layout_unpack_row(&padded, r, row);
        for (uint32_t c = 0; c < padded.columns; c++)
            ck_assert(row[c] == expected[r][c]);
    }
    const struct weight_group refused[] = {
        {.scale = 1, .codes = {1, 0xff}}, {.scale = NAN}, {.scale = 1e37F}};
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        ck_assert(!weight_group_store(LAYOUT_FP8, &refused[i], tile, 2, 0, 0));
}
END_TEST

/* The error as a share of what the layout's rounding of inputs and sums allows. */
static double worst_error(const struct matmul_output *output, struct activations in)
{
    double worst = 0;
    for (uint32_t r = 0; r < ROWS; r++) {
        float weights[COLUMNS];
        unpack(output->weights, r, weights);
        for (uint32_t t = 0; t < TOKENS; t++) {
            double exact = cpu_vector(output->bias, 0)[r];
            double size = 1;
            for (int c = 0; c < COLUMNS; c++) {
                exact += (double)weights[c] * cpu_row(in, t)[c];
                size += fabsf(weights[c]);
            }
            double allowed =
                size * (layout_is_integer(output->weights.layout) ? 0.5 / 127 : 0x1p-21);
            double error = fabs(cpu_row(output->out, t)[r] - exact) / allowed;
            worst = isnan(error) ? INFINITY : fmax(worst, error);
        }
    }
    return worst;
}

START_TEST(outputs_of_mixed_layouts_match_double_precision)
{
    struct backend *backend =
        rig_start(3, (struct backend_limits){.rows = TOKENS, .columns = COLUMNS, .query_heads = 1});
    struct matmul_op op = {.in = rig_random_rows(TOKENS, COLUMNS, 1),
                           .rows = TOKENS,
                           .output_count = MATMUL_MAX_OUTPUTS};
    for (int o = 0; o < MATMUL_MAX_OUTPUTS; o++)
        op.outputs[o] =
            (struct matmul_output){make_matrix(layout_sample((_i + o) % LAYOUT_SAMPLE_COUNT)),
                                   rig_random_rows(1, ROWS, 1).buffer,
                                   {0, ROWS},
                                   rig_random_rows(TOKENS, ROWS, 1)};
    backend->ops->matmul(backend, &op);
    for (int o = 0; o < MATMUL_MAX_OUTPUTS; o++)
        ck_assert_double_le(worst_error(&op.outputs[o], op.in), 1.0);
    rig_stop();
}
END_TEST

START_TEST(a_non_finite_input_spoils_its_own_token_only)
{
    struct backend *backend =
        rig_start(1, (struct backend_limits){.rows = 3, .columns = COLUMNS, .query_heads = 1});
    const struct matmul_op op = {
        .in = rig_random_rows(3, COLUMNS, 1),
        .rows = 3,
        .outputs = {{make_matrix(layout_sample(_i)), NULL, {0, ROWS}, rig_random_rows(3, ROWS, 1)}},
        .output_count = 1,
    };
    cpu_row(op.in, 1)[40] = NAN;
    backend->ops->matmul(backend, &op);
    for (uint32_t t = 0; t < 3; t++)
        for (uint32_t r = 0; r < ROWS; r++)
            ck_assert_int_eq(isnan(cpu_row(op.outputs[0].out, t)[r]) != 0, t == 1);
    rig_stop();
}
END_TEST

SUITE(matmul)
{
    tcase_add_loop_test(tests, packing_errs_by_no_more_than_the_layout_must, 0, LAYOUT_COUNT);
    tcase_add_loop_test(tests, packing_refuses_what_it_cannot_hold, 0, LAYOUT_COUNT);
    tcase_add_test(tests, fp8_keeps_every_byte_and_scale);
    tcase_add_loop_test(tests, outputs_of_mixed_layouts_match_double_precision, 0,
                        LAYOUT_SAMPLE_COUNT);
    tcase_add_loop_test(tests, a_non_finite_input_spoils_its_own_token_only, 0,
                        LAYOUT_SAMPLE_COUNT);
}
