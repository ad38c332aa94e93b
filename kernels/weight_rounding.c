/* weight_rounding.c: the plainest rounding into each layout, which serves Q8, Q4, FP8, and
 * generated weights. */
#include <math.h>

#include "base/macros.h"
#include "kernels/codebooks.h"
#include "kernels/fp8.h"
#include "kernels/layout_form.h"
#include "kernels/weight_group.h"

enum {
    MAX_SUBS = MAX_GROUP_COLUMNS / MIN_GROUP_COLUMNS
};

/* The reciprocal of a scale, or 0 where F16 would store the scale as 0 anyway. */
static float inverse_scale(float scale)
{
    return fabsf(scale) > 0x1p-100F ? 1.0F / scale : 0.0F;
}

/* The first value of the largest size. */
static float extreme_of(const float *values, uint32_t count)
{
    uint32_t largest_bits = 0;
    for (uint32_t k = 0; k < count; k++)
        largest_bits = MAX_OF(largest_bits, float_bits(values[k]) & 0x7fffffffU);
    while ((float_bits(*values) & 0x7fffffffU) != largest_bits)
        values++;
    return *values;
}

static void round_q8(const float *values, struct weight_group *out)
{
    out->scale = fabsf(extreme_of(values, BLOCK_COLUMNS)) / 127.0F;
    const float inverse = inverse_scale(out->scale);
    for (size_t k = 0; k < BLOCK_COLUMNS; k++) {
        /* Adding just under a half, then truncating, rounds halves away from zero. */
        const float scaled = values[k] * inverse;
        out->codes[k] = (uint8_t)((int)(scaled + copysignf(0x1.fffffep-2F, scaled)) + 128);
    }
}

/* The extreme takes the level -8, which has no opposite. */
static void round_q4(const float *values, struct weight_group *out)
{
    out->scale = extreme_of(values, BLOCK_COLUMNS) / -8.0F;
    const float inverse = inverse_scale(out->scale);
    for (size_t k = 0; k < BLOCK_COLUMNS; k++)
        out->codes[k] = (uint8_t)MIN_OF((int)(values[k] * inverse + 8.5F), 15);
}

static void round_fp8(const float *values, uint32_t count, struct weight_group *out)
{
    out->scale = fabsf(extreme_of(values, count)) / FP8_MAX;
    const float inverse = inverse_scale(out->scale);
    for (size_t k = 0; k < count; k++)
        out->codes[k] = fp8_from_float(values[k] * inverse);
}

static int nearest_in(float value, int lowest, int highest)
{
    const float bounded = MIN_OF(MAX_OF(value, (float)lowest), (float)highest);
    return (int)(bounded - (float)lowest + 0.5F) + lowest;
}

static uint8_t nearest_entry(const float *codebook, float level)
{
    uint8_t best = 0;
    for (uint8_t code = 1; code < (uint8_t)CODEBOOK_SIZE; code++)
        if (fabsf(codebook[code] - level) < fabsf(codebook[best] - level))
            best = code;
    return best;
}

static int top_code(struct layout_form form)
{
    return (1 << (form.low_bits + form.high_bits)) - 1;
}

/* The step between levels that covers the values, and how far below zero they reach. */
static float step_for(enum layout layout, const float *values, uint32_t count, float *depth)
{
    const struct layout_form form = layout_form_of(layout);
    const float *codebook = weight_group_codebook(layout);
    float lowest = 0.0F, highest = 0.0F;
    for (uint32_t k = 0; k < count; k++) {
        lowest = MIN_OF(lowest, values[k]);
        highest = MAX_OF(highest, values[k]);
    }
    *depth = -lowest;
    if (form.has_min || form.has_zeros)
        return highest / (float)top_code(form) - lowest / (float)top_code(form);
    return extreme_of(values, count) /
           (codebook != NULL ? extreme_of(codebook, CODEBOOK_SIZE) : -(float)form.bias);
}

/* Rounds factors to multiples of an F16 scale, which it returns; unrounded if it is too large. */
static float share_scale(float *factors, uint32_t count, int highest, int8_t *multiples)
{
    const float scale = fabsf(extreme_of(factors, count)) / (float)highest;
    const float stored = weight_group_stored_scale(LAYOUT_F16, scale);
    for (uint32_t i = 0; i < count; i++) {
        multiples[i] = (int8_t)nearest_in(factors[i] * inverse_scale(stored), -highest, highest);
        factors[i] = stored * (float)multiples[i];
    }
    return scale;
}

static int highest_sub_scale(enum layout kind)
{
    if (kind == LAYOUT_Q2_K)
        return 15;
    if (kind == LAYOUT_Q4_K || kind == LAYOUT_Q5_K)
        return 63;
    return kind == LAYOUT_Q6_K ? 127 : 31;
}

static void round_range(enum layout layout, const float *values, struct weight_group *out)
{
    const struct layout_form form = layout_form_of(layout);
    const uint32_t width = form.sub_columns != 0 ? form.sub_columns : form.group_columns;
    const uint32_t count = form.group_columns / width;
    float steps[MAX_SUBS] = {0}, depths[MAX_SUBS] = {0};
    for (uint32_t i = 0; i < count; i++)
        steps[i] = step_for(layout, values + i * width, width, &depths[i]);
    if (form.sub_columns != 0) {
        const int highest = highest_sub_scale(layout);
        out->scale = share_scale(steps, count, highest, out->sub_scales);
        out->min_scale = share_scale(depths, count, highest, (int8_t *)out->sub_mins);
    } else {
        out->scale = steps[0];
        out->min_scale = -depths[0];
        steps[0] = weight_group_stored_scale(form.scale_type, steps[0]);
    }
    out->zero = (uint8_t)(form.has_zeros
                              ? nearest_in(depths[0] * inverse_scale(steps[0]), 0, top_code(form))
                              : (int)form.bias);
    const float *codebook = weight_group_codebook(layout);
    for (uint32_t i = 0, k = 0; i < count; i++) {
        const float inverse = inverse_scale(steps[i]);
        const float start = form.has_min ? depths[i] * inverse : (float)out->zero;
        for (; k < (i + 1) * width; k++) {
            const float level = values[k] * inverse + start;
            out->codes[k] = codebook != NULL ? nearest_entry(codebook, level)
                                             : (uint8_t)nearest_in(level, 0, top_code(form));
        }
    }
}

void weight_group_round(enum layout layout, const float *values, struct weight_group *out)
{
    if (layout == LAYOUT_Q8)
        round_q8(values, out);
    else if (layout == LAYOUT_Q4)
        round_q4(values, out);
    else if (layout_kind(layout) == LAYOUT_FP8)
        round_fp8(values, layout_group_columns(layout), out);
    else
        round_range(layout, values, out);
}
