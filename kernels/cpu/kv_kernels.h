/* kv_kernels.h: attention's products with the KV types other than F16, one table for each ISA. As
 * in kernels.h, the scalar table is the specification. */
#pragma once

#include "kernels/cpu/kernels.h"

enum {
    KV_TURNED_BYTES = KV_LINE_BYTES + KV_GROUP_LEVELS
};

struct kv_kernels {
    void (*panel_bf16)(const struct panel_args *args);
    /* The panel is a group of keys, and depth at most 32. sum = fma(level, in[row][element], sum),
     * from 0; then out[row][slot] = fma(sum, the slot's scale, out[row][slot]). */
    void (*score_group)(enum kv_type type, const struct panel_args *args);
    /* The panel is a group of values, and a row of `in` has all 32 slots. For `depth` slots from
     * the first on, out[row][element] = fma(level, in[row][slot] * scale, out[row][element]). */
    void (*weigh_group)(enum kv_type type, const struct panel_args *args, uint32_t first_slot);
    /* Makes a group of keys one of KV_Q8 values, which takes KV_TURNED_BYTES. */
    void (*turn_group)(enum kv_type type, const void *keys, void *values);
};

extern const struct kv_kernels kv_kernels_scalar;
