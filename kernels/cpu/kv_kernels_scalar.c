/* kv_kernels_scalar.c: the specification of attention's products with BF16 and quantised KV. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/kv_kernels.h"
#include "kernels/half.h"

static int level_at(enum kv_type type, const void *group, size_t index)
{
    const uint8_t *bytes = (const uint8_t *)group + KV_LINE_BYTES;
    if (type == KV_Q8)
        return (int8_t)bytes[index];
    return (bytes[index % KV_HALF_LEVELS] >> index / KV_HALF_LEVELS * 4 & 15) - KV_Q4_OFFSET;
}

static float scale_at(const void *group, size_t slot)
{
    return f16_to_float(((const uint16_t *)group)[slot]);
}

static void add_line(const float *line, float factor, float *sums)
{
    for (size_t c = 0; c < PANEL_COLUMNS; c++)
        sums[c] = fmaf(line[c], factor, sums[c]);
}

static void clear_rows(const struct panel_args *args)
{
    for (size_t row = 0; row < args->rows && args->from_zero; row++)
        memset(args->out + row * args->out_stride, 0, PANEL_COLUMNS * sizeof(float));
}

static void panel_bf16(const struct panel_args *args)
{
    clear_rows(args);
    for (size_t i = 0; i < args->depth; i++) {
        float line[PANEL_COLUMNS];
        for (size_t c = 0; c < PANEL_COLUMNS; c++)
            line[c] = bf16_to_float(((const uint16_t *)args->panel)[i * PANEL_COLUMNS + c]);
        for (size_t row = 0; row < args->rows; row++)
            add_line(line, args->in[row * args->in_stride + i], args->out + row * args->out_stride);
    }
}

static void score_group(enum kv_type type, const struct panel_args *args)
{
    clear_rows(args);
    for (size_t slot = 0; slot < KV_BLOCK_TOKENS; slot++) {
        float key[KV_GROUP_ELEMENTS];
        for (size_t i = 0; i < args->depth; i++)
            key[i] = (float)level_at(type, args->panel, kv_level_index(false, i, slot));
        for (size_t row = 0; row < args->rows; row++) {
            float sum = 0.0F, *out = &args->out[row * args->out_stride + slot];
            for (size_t i = 0; i < args->depth; i++)
                sum = fmaf(key[i], args->in[row * args->in_stride + i], sum);
            *out = fmaf(sum, scale_at(args->panel, slot), *out);
        }
    }
}

static void weigh_group(enum kv_type type, const struct panel_args *args, uint32_t first_slot)
{
    clear_rows(args);
    for (size_t slot = first_slot; slot < first_slot + args->depth; slot++) {
        float value[KV_GROUP_ELEMENTS];
        for (size_t i = 0; i < KV_GROUP_ELEMENTS; i++)
            value[i] = (float)level_at(type, args->panel, kv_level_index(true, i, slot));
        for (size_t row = 0; row < args->rows; row++)
            add_line(value, args->in[row * args->in_stride + slot] * scale_at(args->panel, slot),
                     args->out + row * args->out_stride);
    }
}

static void turn_group(enum kv_type type, const void *keys, void *values)
{
    int8_t *levels = (int8_t *)values + KV_LINE_BYTES;
    memcpy(values, keys, KV_LINE_BYTES);
    for (size_t i = 0; i < KV_GROUP_ELEMENTS; i++)
        for (size_t slot = 0; slot < KV_BLOCK_TOKENS; slot++)
            levels[kv_level_index(true, i, slot)] =
                (int8_t)level_at(type, keys, kv_level_index(false, i, slot));
}

const struct kv_kernels kv_kernels_scalar = {panel_bf16, score_group, weigh_group, turn_group};
