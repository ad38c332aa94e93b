/* layout.c: names and sizes of layouts; packs rows of floats into tiles, and reads them back. */
#include "kernels/layout.h"

#include <assert.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/macros.h"
#include "kernels/half.h"
#include "kernels/layout_form.h"
#include "kernels/weight_group.h"

static const char *const layout_names[LAYOUT_COUNT] = {
    "f32",  "f16",  "bf16", "q8_0", "q4_0",   "fp8",    "q4_1", "q5_0", "q5_1", "q2_k",
    "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "int4", "int8", "nf4",  "fp4"};

static const struct {
    enum layout kind;
    struct layout_parameters parameters;
} samples[LAYOUT_SAMPLE_COUNT - LAYOUT_COUNT] = {
    {LAYOUT_INT4, {128, LAYOUT_F16, true}},  {LAYOUT_INT4, {64, LAYOUT_BF16, false}},
    {LAYOUT_INT4, {16, LAYOUT_F16, true}},   {LAYOUT_INT8, {256, LAYOUT_BF16, false}},
    {LAYOUT_INT8, {64, LAYOUT_F32, true}},   {LAYOUT_INT8, {16, LAYOUT_F32, false}},
    {LAYOUT_FP8, {128, LAYOUT_BF16, false}}, {LAYOUT_NF4, {64, LAYOUT_F32, false}},
};

bool layout_has_parameters(enum layout layout)
{
    return layout_form_of(layout).has_parameters;
}

enum layout layout_with(enum layout kind, struct layout_parameters parameters)
{
    const uint32_t columns = parameters.group_columns;
    assert(kind < LAYOUT_COUNT && layout_has_parameters(kind));
    assert(layout_is_float(parameters.scale_type) && (columns & (columns - 1)) == 0);
    assert(columns >= MIN_GROUP_COLUMNS && columns <= MAX_GROUP_COLUMNS);
    assert(kind == LAYOUT_INT4 || kind == LAYOUT_INT8 ||
           (!parameters.zeros && columns >= BLOCK_COLUMNS));
    const uint32_t group =
        columns < BLOCK_COLUMNS ? LAYOUT_NARROW_GROUPS : __builtin_ctz(columns / BLOCK_COLUMNS);
    return (enum layout)(kind | group << LAYOUT_GROUP_SHIFT |
                         parameters.scale_type << LAYOUT_SCALE_SHIFT |
                         (uint32_t)parameters.zeros << LAYOUT_ZEROS_SHIFT);
}

enum layout layout_sample(uint32_t index)
{
    assert(index < LAYOUT_SAMPLE_COUNT);
    if (index < LAYOUT_COUNT)
        return (enum layout)index;
    index -= LAYOUT_COUNT;
    return layout_with(samples[index].kind, samples[index].parameters);
}

const char *layout_name(enum layout layout)
{
    return layout_names[layout_kind(layout)];
}

bool layout_parse(const char *name, enum layout *out)
{
    for (int layout = 0; layout < LAYOUT_COUNT; layout++) {
        if (strcasecmp(name, layout_names[layout]) == 0) {
            *out = (enum layout)layout;
            return true;
        }
    }
    return false;
}

bool layout_is_integer(enum layout layout)
{
    const enum layout kind = layout_kind(layout);
    return !layout_is_float(kind) && kind != LAYOUT_FP8 && kind != LAYOUT_NF4 &&
           kind != LAYOUT_FP4 && layout_group_columns(layout) >= BLOCK_COLUMNS;
}

uint32_t layout_group_columns(enum layout layout)
{
    return layout_form_of(layout).group_columns;
}

size_t layout_tile_bytes(enum layout layout, uint32_t columns)
{
    const struct layout_form form = layout_form_of(layout);
    const size_t blocks = DIV_UP((size_t)columns, BLOCK_COLUMNS);
    return DIV_UP(blocks, form_span_blocks(form)) * form_header_bytes(form) +
           blocks * form_block_bytes(form);
}

size_t layout_matrix_bytes(enum layout layout, uint32_t rows, uint32_t columns)
{
    return DIV_UP((size_t)rows, TILE_ROWS) * layout_tile_bytes(layout, columns);
}

/* In a whole tile of floats. */
static size_t float_index(enum layout layout, size_t row, size_t column)
{
    if (layout == LAYOUT_BF16)
        return (column / 2 * TILE_ROWS + row) * 2 + column % 2;
    return column * TILE_ROWS + row;
}

static bool pack_floats(enum layout layout, const float *values, float largest, uint32_t row,
                        uint32_t first, void *tile)
{
    if (layout == LAYOUT_F32) {
        for (size_t k = 0; k < BLOCK_COLUMNS; k++)
            ((float *)tile)[float_index(layout, row, first + k)] = values[k];
        return true;
    }
    if (layout == LAYOUT_F16) {
        for (size_t k = 0; k < BLOCK_COLUMNS; k++)
            ((uint16_t *)tile)[float_index(layout, row, first + k)] = f16_from_float(values[k]);
        return largest <= F16_MAX;
    }
    for (size_t k = 0; k < BLOCK_COLUMNS; k++)
        ((uint16_t *)tile)[float_index(layout, row, first + k)] = bf16_from_float(values[k]);
    return isfinite(bf16_to_float(bf16_from_float(largest)));
}

static float largest_size(const float *values, uint32_t count)
{
    uint32_t largest_bits = 0;
    for (const float *end = values + count; values < end; values += MIN_GROUP_COLUMNS)
        for (size_t k = 0; k < MIN_GROUP_COLUMNS; k++)
            largest_bits = MAX_OF(largest_bits, float_bits(values[k]) & 0x7fffffffU);
    return float_from_bits(largest_bits);
}

bool layout_pack_tile(enum layout layout, const float *rows, uint32_t row_count, uint32_t columns,
                      void *tile)
{
    assert(row_count >= 1 && row_count <= TILE_ROWS);
    const uint32_t width = layout_group_columns(layout);
    if (!layout_is_float(layout) || row_count < TILE_ROWS)
        memset(tile, 0, layout_tile_bytes(layout, columns));
    for (uint32_t first = 0; first < columns; first += width) {
        for (uint32_t row = 0; row < row_count; row++) {
            const float *values = rows + (size_t)row * columns + first;
            float padded[MAX_GROUP_COLUMNS];
            if (columns - first < width) {
                memset(padded, 0, width * sizeof(float));
                values = memcpy(padded, values, (columns - first) * sizeof(float));
            }
            const float largest = largest_size(values, width);
            if (!isfinite(largest))
                return false;
            if (layout_is_float(layout)) {
                if (!pack_floats(layout, values, largest, row, first, tile))
                    return false;
                continue;
            }
            struct weight_group group;
            weight_group_round(layout, values, &group);
            if (!weight_group_store(layout, &group, tile, columns, row, first / width))
                return false;
        }
    }
    return true;
}

static float float_at(enum layout layout, const void *tile, uint32_t row, uint32_t column)
{
    const size_t index = float_index(layout, row, column);
    if (layout == LAYOUT_F32)
        return ((const float *)tile)[index];
    const uint16_t bits = ((const uint16_t *)tile)[index];
    return layout == LAYOUT_F16 ? f16_to_float(bits) : bf16_to_float(bits);
}

void layout_unpack_columns(enum layout layout, const void *tile, uint32_t row, uint32_t first,
                           uint32_t count, float *out)
{
    if (layout_is_float(layout)) {
        for (uint32_t k = 0; k < count; k++)
            out[k] = float_at(layout, tile, row, first + k);
        return;
    }
    const uint32_t width = layout_group_columns(layout);
    for (uint32_t done = 0; done < count; done += width) {
        struct weight_group group;
        weight_group_load(layout, tile, first + count, row, (first + done) / width, &group);
        weight_group_values(layout, &group, MIN_OF(count - done, width), out + done);
    }
}

void layout_unpack_row(const struct packed_matrix *matrix, uint32_t row, float *out)
{
    row -= matrix->first_row;
    assert(row < matrix->rows);
    const char *tile = (const char *)matrix->data +
                       row / TILE_ROWS * layout_tile_bytes(matrix->layout, matrix->columns);
    for (uint32_t first = 0; first < matrix->columns; first += MAX_GROUP_COLUMNS) {
        float values[MAX_GROUP_COLUMNS];
        const uint32_t count = MIN_OF(matrix->columns - first, (uint32_t)MAX_GROUP_COLUMNS);
        layout_unpack_columns(matrix->layout, tile, row % TILE_ROWS, first, count, values);
        for (uint32_t k = 0; k < count; k++)
            out[matrix->column_order != NULL ? matrix->column_order[first + k] : first + k] =
                values[k];
    }
}
