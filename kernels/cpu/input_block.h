/* input_block.h: 32 inputs of an integer matmul, quantised to levels from -127 to 127. */
#pragma once

#include <math.h>
#include <stdint.h>

#include "kernels/half.h"
#include "kernels/layout.h"

struct input_block {
    float scale;
    /* -(the weights' stored offset) * (sum of levels) * scale. Every factor is short, so it is
     * exact, and fma(dot product with offset weights, scale, correction) rounds only once. */
    float correction;
    int8_t levels[BLOCK_COLUMNS]; /* value * inverse, rounded to nearest even. */
};

struct input_scale {
    float scale;
    float inverse;
};

/* From the bits of a block's largest magnitude. The scale is rounded up to 12 significant bits.
 * A block that is not finite, or nearly so, gets NaN, which then reaches the logits. */
static inline struct input_scale input_scale_for(uint32_t largest_bits)
{
    if (largest_bits < float_bits(0x1p-100F))
        return (struct input_scale){0.0F, 0.0F};
    if (largest_bits > float_bits(0x1p100F))
        return (struct input_scale){NAN, 0.0F};
    uint32_t bits = float_bits(float_from_bits(largest_bits) * (1.0F / 127));
    float scale = float_from_bits((bits + 0xfffU) & ~0xfffU);
    return (struct input_scale){scale, 1.0F / scale};
}

/* Whether a block adds dot product * (input scale * weight scale), and not (dot product * input
 * scale) * weight scale. Its chain of steps is then shorter, which gains up to a tenth on AVX2. The
 * others correct for their codes' bias as they multiply by the input scale. */
static inline __attribute__((always_inline)) bool multiplies_scales_first(enum layout kind)
{
    return kind == LAYOUT_Q4_1 || kind == LAYOUT_INT4 ||
           (kind >= LAYOUT_Q5_1 && kind <= LAYOUT_Q6_K);
}
