/* matmul_scalar.c: the specification of a CPU's matmuls, in plain loops. */
#include "kernels/cpu/matmul_scalar.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/cpu/input_block.h"
#include "kernels/exp_constants.h"
#include "kernels/layout_form.h"
#include "kernels/weight_group.h"

/* One row of one block, whose weights are scale * level + offset. */
struct block_terms {
    int16_t levels[BLOCK_COLUMNS];
    float scale;
    uint32_t offset_count; /* None, one, or one for each half. */
    float offsets[2];
};

void scalar_prepare_float(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    for (size_t b = 0; b < block_count; b++)
        memcpy((char *)out + b * stride_bytes, input + b * BLOCK_COLUMNS, MAX_INPUT_BLOCK_BYTES);
}

void scalar_prepare_integer(const float *input, uint32_t block_count, void *out,
                            size_t stride_bytes)
{
    for (size_t b = 0; b < block_count; b++, input += BLOCK_COLUMNS) {
        uint32_t largest_bits = 0;
        for (int k = 0; k < BLOCK_COLUMNS; k++)
            largest_bits = MAX_OF(largest_bits, float_bits(fabsf(input[k])));
        struct input_scale scale = input_scale_for(largest_bits);
        struct input_block *block = (struct input_block *)((char *)out + b * stride_bytes);
        *block = (struct input_block){.scale = scale.scale};
        for (int k = 0; k < BLOCK_COLUMNS && !isnan(scale.scale); k++)
            block->levels[k] =
                (int8_t)((input[k] * scale.inverse + ROUNDING_SHIFT) - ROUNDING_SHIFT);
    }
}

static uint32_t span_columns(enum layout layout)
{
    return form_span_blocks(layout_form_of(layout)) * BLOCK_COLUMNS;
}

void scalar_multiply_float(enum layout layout, const void *tile, uint32_t block_count,
                           const void *inputs, uint32_t tokens, float *sums)
{
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    const uint32_t columns = block_count * BLOCK_COLUMNS, width = span_columns(layout);
    for (uint32_t first = 0; first < columns; first += width) {
        const uint32_t count = MIN_OF(columns - first, width);
        for (uint32_t row = 0; row < TILE_ROWS; row++) {
            float weights[MAX_GROUP_COLUMNS];
            layout_unpack_columns(layout, tile, row, first, count, weights);
            const float *input = (const float *)inputs + (size_t)first * tokens;
            for (uint32_t block = 0; block < count; block += BLOCK_COLUMNS) {
                for (size_t t = 0; t < tokens; t++, input += BLOCK_COLUMNS) {
                    float *sum = &sums[t * TILE_ROWS + row];
                    for (size_t k = 0; k < BLOCK_COLUMNS; k++)
                        *sum = fmaf(weights[block + k], input[k], *sum);
                }
            }
        }
    }
}

/* A block's sub-scale joins its scale, and those of its halves join their levels. */
static void terms_of(enum layout layout, const struct weight_group *group, size_t block,
                     struct block_terms *out)
{
    const struct layout_form form = layout_form_of(layout);
    const float *codebook = weight_group_codebook(layout);
    const uint8_t *codes = group->codes + block * BLOCK_COLUMNS;
    const bool has_zero = form.has_parameters; /* INT4 or INT8, whose zero becomes an offset. */
    const int bias = has_zero ? 0 : (int)form.bias;
    for (size_t k = 0; k < BLOCK_COLUMNS; k++) {
        int level = codebook != NULL ? (int)codebook[codes[k]] : codes[k] - bias;
        if (form.sub_columns == HALF_COLUMNS)
            level *= group->sub_scales[2 * block + k / HALF_COLUMNS];
        out->levels[k] = (int16_t)level;
    }
    out->scale = group->scale;
    if (form.sub_columns == BLOCK_COLUMNS)
        out->scale *= (float)group->sub_scales[block];

    out->offset_count = form.has_min || has_zero;
    if (has_zero) {
        out->offsets[0] = -group->scale * (float)group->zero;
    } else if (form.has_min && form.sub_columns == 0) {
        out->offsets[0] = group->min_scale;
    } else if (form.has_min) {
        out->offset_count = BLOCK_COLUMNS / form.sub_columns;
        for (size_t i = 0; i < out->offset_count; i++)
            out->offsets[i] =
                -group->min_scale * (float)group->sub_mins[block * out->offset_count + i];
    }
}

static float add_block(enum layout layout, const struct block_terms *terms,
                       const struct input_block *input, float sum)
{
    for (uint32_t i = 0, k = 0; i < terms->offset_count; i++) {
        int32_t total = 0;
        for (; k < (i + 1) * BLOCK_COLUMNS / terms->offset_count; k++)
            total += input->levels[k];
        sum = fmaf((float)total * input->scale, terms->offsets[i], sum);
    }
    int32_t dot = 0;
    for (int k = 0; k < BLOCK_COLUMNS; k++)
        dot += terms->levels[k] * input->levels[k];
    if (multiplies_scales_first(layout_kind(layout)))
        return fmaf((float)dot, input->scale * terms->scale, sum);
    return fmaf((float)dot * input->scale, terms->scale, sum);
}

void scalar_multiply_integer(enum layout layout, const void *tile, uint32_t block_count,
                             const void *inputs, uint32_t tokens, float *sums)
{
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    const uint32_t group_blocks = span_columns(layout) / BLOCK_COLUMNS;
    for (uint32_t first = 0; first < block_count; first += group_blocks) {
        for (uint32_t row = 0; row < TILE_ROWS; row++) {
            struct weight_group group;
            weight_group_load(layout, tile, block_count * BLOCK_COLUMNS, row, first / group_blocks,
                              &group);
            for (size_t b = first; b < MIN_OF(first + group_blocks, block_count); b++) {
                struct block_terms terms;
                terms_of(layout, &group, b - first, &terms);
                const struct input_block *input = (const struct input_block *)inputs + b * tokens;
                for (size_t t = 0; t < tokens; t++)
                    sums[t * TILE_ROWS + row] =
                        add_block(layout, &terms, &input[t], sums[t * TILE_ROWS + row]);
            }
        }
    }
}
