/* weight_group.c: moves groups in and out of tiles, and gives their values. */
#include "kernels/weight_group.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/codebooks.h"
#include "kernels/fp8.h"
#include "kernels/layout_form.h"

/* Where a group lies. */
struct group_place {
    struct layout_form form;
    size_t header;       /* Offsets in the tile, */
    size_t blocks;       /* as is this. */
    uint32_t half;       /* Of its block, for a group of 16 columns; otherwise 0. */
    uint32_t code_count; /* Those that are not beyond the last column. */
};

static struct group_place place_of(enum layout layout, uint32_t columns, uint32_t index)
{
    const struct layout_form form = layout_form_of(layout);
    const uint32_t per_span = form.group_columns == HALF_COLUMNS ? 2 : 1;
    const size_t header = (size_t)(index / per_span) * form_span_bytes(form);
    assert(!layout_is_float(layout) && index * form.group_columns < columns);
    return (struct group_place){form, header, header + form_header_bytes(form), index % per_span,
                                MIN_OF(form.group_columns, columns - index * form.group_columns)};
}

float weight_group_stored_scale(enum layout scale_type, float scale)
{
    if (scale_type == LAYOUT_F16)
        return f16_to_float(f16_from_float(scale));
    return scale_type == LAYOUT_BF16 ? bf16_to_float(bf16_from_float(scale)) : scale;
}

static bool store_scale(enum layout type, float scale, uint32_t row, void *scales)
{
    if (type == LAYOUT_F32)
        ((float *)scales)[row] = scale;
    else
        ((uint16_t *)scales)[row] =
            type == LAYOUT_F16 ? f16_from_float(scale) : bf16_from_float(scale);
    return type == LAYOUT_F16 ? fabsf(scale) <= F16_MAX : isfinite(scale * FP8_MAX);
}

static float load_scale(enum layout type, uint32_t row, const void *scales)
{
    if (type == LAYOUT_F32)
        return ((const float *)scales)[row];
    const uint16_t bits = ((const uint16_t *)scales)[row];
    return type == LAYOUT_F16 ? f16_to_float(bits) : bf16_to_float(bits);
}

/* Of a row's nth byte of sub[]. */
static size_t sub_offset(struct layout_form form, uint32_t row, uint32_t n)
{
    return form_subs_offset(form) + n / 2 * ROW_PAIR_BYTES + row * 2 + n % 2;
}

static uint32_t sub_count(struct layout_form form)
{
    return form.sub_columns != 0 ? form.group_columns / form.sub_columns : 0;
}

static bool store_header(const struct group_place *place, const struct weight_group *group,
                         uint32_t row, uint8_t *header)
{
    const struct layout_form form = place->form;
    bool valid = store_scale(form.scale_type, group->scale, row,
                             header + place->half * form_scale_bytes(form));
    if (form.has_min)
        valid &= store_scale(LAYOUT_F16, group->min_scale, row, header + form_mins_offset(form));
    if (form.has_zeros)
        memset(header + form_zeros_offset(form) + row * 2 + place->half, group->zero,
               form.group_columns == HALF_COLUMNS ? 1 : 2);
    for (uint32_t i = 0; i < sub_count(form); i++) {
        const uint8_t sub_scale = (uint8_t)group->sub_scales[i];
        if (!form.has_min) {
            header[sub_offset(form, row, i)] = sub_scale;
        } else if (form.sub_columns == HALF_COLUMNS) {
            header[sub_offset(form, row, i)] = (uint8_t)(sub_scale | group->sub_mins[i] << 4);
        } else {
            header[sub_offset(form, row, 2 * i)] = sub_scale;
            header[sub_offset(form, row, 2 * i + 1)] = group->sub_mins[i];
        }
    }
    return valid;
}

static void load_header(const struct group_place *place, const uint8_t *header, uint32_t row,
                        struct weight_group *out)
{
    const struct layout_form form = place->form;
    out->scale = load_scale(form.scale_type, row, header + place->half * form_scale_bytes(form));
    out->min_scale =
        form.has_min ? load_scale(LAYOUT_F16, row, header + form_mins_offset(form)) : 0.0F;
    out->zero = form.has_zeros ? header[form_zeros_offset(form) + row * 2 + place->half]
                               : (uint8_t)form.bias;
    for (uint32_t i = 0; i < sub_count(form); i++) {
        if (!form.has_min) {
            out->sub_scales[i] = (int8_t)header[sub_offset(form, row, i)];
            out->sub_mins[i] = 0;
        } else if (form.sub_columns == HALF_COLUMNS) {
            out->sub_scales[i] = (int8_t)(header[sub_offset(form, row, i)] & 15);
            out->sub_mins[i] = header[sub_offset(form, row, i)] >> 4;
        } else {
            out->sub_scales[i] = (int8_t)header[sub_offset(form, row, 2 * i)];
            out->sub_mins[i] = header[sub_offset(form, row, 2 * i + 1)];
        }
    }
}

static uint32_t plane_mask(uint32_t bits)
{
    return ((1U << bits) - 1) * 0x01010101U;
}

/* Replaces the low `bits` of a step's four codes. `plane` is the row's first word. */
static void store_step(uint32_t *plane, uint32_t bits, uint32_t step, uint32_t codes)
{
    uint32_t *word = plane + step * bits / 8 * TILE_ROWS;
    const uint32_t shift = step * bits % 8;
    *word = (*word & ~(plane_mask(bits) << shift)) | (codes & plane_mask(bits)) << shift;
}

static uint32_t load_step(const uint32_t *plane, uint32_t bits, uint32_t step)
{
    return plane[step * bits / 8 * TILE_ROWS] >> step * bits % 8 & plane_mask(bits);
}

/* `codes` has `steps` times four, which are the block's from the step `first` on. */
static void store_planes(struct layout_form form, const uint8_t *codes, uint32_t first,
                         uint32_t steps, uint32_t *plane)
{
    for (size_t i = 0; i < steps; i++) {
        uint16_t pairs[2];
        memcpy(&pairs[0], codes + (form.paired ? 2 * i : 4 * i), 2);
        memcpy(&pairs[1], codes + (form.paired ? 2 * i + HALF_COLUMNS : 4 * i + 2), 2);
        const uint32_t word = pairs[0] | (uint32_t)pairs[1] << 16;
        store_step(plane, form.low_bits, first + i, word);
        if (form.high_bits != 0)
            store_step(plane + form.low_bits * TILE_ROWS, form.high_bits, first + i,
                       word >> form.low_bits);
    }
}

static void load_planes(struct layout_form form, const uint32_t *plane, uint32_t first,
                        uint32_t steps, uint8_t *codes)
{
    for (size_t i = 0; i < steps; i++) {
        uint32_t word = load_step(plane, form.low_bits, first + i);
        if (form.high_bits != 0)
            word |= load_step(plane + form.low_bits * TILE_ROWS, form.high_bits, first + i)
                    << form.low_bits;
        const uint16_t pairs[2] = {(uint16_t)word, (uint16_t)(word >> 16)};
        memcpy(codes + (form.paired ? 2 * i : 4 * i), &pairs[0], 2);
        memcpy(codes + (form.paired ? 2 * i + HALF_COLUMNS : 4 * i + 2), &pairs[1], 2);
    }
}

static size_t fp8_offset(uint32_t row, uint32_t column)
{
    return column / 2 * ROW_PAIR_BYTES + row * 2 + column % 2;
}

static bool store_fp8(const uint8_t *codes, uint32_t row, uint8_t *block)
{
    bool valid = true;
    for (uint32_t k = 0; k < BLOCK_COLUMNS; k++) {
        block[fp8_offset(row, k)] = codes[k];
        valid &= !fp8_is_nan(codes[k]);
    }
    return valid;
}

bool weight_group_store(enum layout layout, const struct weight_group *group, void *tile,
                        uint32_t columns, uint32_t row, uint32_t index)
{
    const struct group_place place = place_of(layout, columns, index);
    const uint32_t steps = MIN_OF(place.form.group_columns, (uint32_t)BLOCK_COLUMNS) / 4;
    bool valid = store_header(&place, group, row, (uint8_t *)tile + place.header);
    uint8_t *block = (uint8_t *)tile + place.blocks;
    for (uint32_t first = 0; first < place.code_count; first += BLOCK_COLUMNS) {
        const uint8_t *codes = group->codes + first;
        uint8_t padded[BLOCK_COLUMNS];
        if (place.code_count - first < BLOCK_COLUMNS) {
            memset(padded, (int)place.form.bias, sizeof padded);
            codes = memcpy(padded, codes, place.code_count - first);
        }
        if (layout_kind(layout) == LAYOUT_FP8)
            valid &= store_fp8(codes, row, block);
        else
            store_planes(place.form, codes, place.half * steps, steps, (uint32_t *)block + row);
        block += form_block_bytes(place.form);
    }
    return valid;
}

void weight_group_load(enum layout layout, const void *tile, uint32_t columns, uint32_t row,
                       uint32_t index, struct weight_group *out)
{
    const struct group_place place = place_of(layout, columns, index);
    const uint32_t steps = MIN_OF(place.form.group_columns, (uint32_t)BLOCK_COLUMNS) / 4;
    load_header(&place, (const uint8_t *)tile + place.header, row, out);
    const uint8_t *block = (const uint8_t *)tile + place.blocks;
    for (uint32_t first = 0; first < place.code_count; first += BLOCK_COLUMNS) {
        if (layout_kind(layout) == LAYOUT_FP8)
            for (uint32_t k = 0; k < BLOCK_COLUMNS; k++)
                out->codes[first + k] = block[fp8_offset(row, k)];
        else
            load_planes(place.form, (const uint32_t *)block + row, place.half * steps, steps,
                        out->codes + first);
        block += form_block_bytes(place.form);
    }
}

const float *weight_group_codebook(enum layout layout)
{
    static const float iq4[CODEBOOK_SIZE] = {IQ4_LEVELS};
    static const float nf4[CODEBOOK_SIZE] = {NF4_LEVELS};
    static const float fp4[CODEBOOK_SIZE] = {FP4_LEVELS};
    const enum layout kind = layout_kind(layout);
    if (kind == LAYOUT_IQ4_NL || kind == LAYOUT_IQ4_XS)
        return iq4;
    if (kind == LAYOUT_NF4)
        return nf4;
    return kind == LAYOUT_FP4 ? fp4 : NULL;
}

void weight_group_values(enum layout layout, const struct weight_group *group, uint32_t count,
                         float *out)
{
    const struct layout_form form = layout_form_of(layout);
    const float *codebook = weight_group_codebook(layout);
    const int zero = form.has_zeros ? group->zero : (int)form.bias;
    const uint32_t width = form.sub_columns != 0 ? form.sub_columns : form.group_columns;
    for (uint32_t first = 0, sub = 0; first < count; first += width, sub++) {
        const uint32_t end = MIN_OF(first + width, count);
        const float scale =
            form.sub_columns != 0 ? group->scale * (float)group->sub_scales[sub] : group->scale;
        if (layout_kind(layout) == LAYOUT_FP8)
            for (uint32_t k = first; k < end; k++)
                out[k] = scale * fp8_to_float(group->codes[k]);
        else if (codebook != NULL)
            for (uint32_t k = first; k < end; k++)
                out[k] = scale * codebook[group->codes[k]];
        else
            for (uint32_t k = first; k < end; k++)
                out[k] = scale * (float)(group->codes[k] - zero);
        if (!form.has_min)
            continue;
        const float offset = form.sub_columns != 0
                                 ? -(group->min_scale * (float)group->sub_mins[sub])
                                 : group->min_scale;
        for (uint32_t k = first; k < end; k++)
            out[k] += offset;
    }
}
