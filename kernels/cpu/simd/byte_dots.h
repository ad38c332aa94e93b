/* byte_dots.h: what the ISAs share that add four products of bytes in one instruction. */
#pragma once

#include "kernels/cpu/simd/tile_reader.h"

/* Such an instruction mixes both halves of a paired block, so their sub-scales are multiplied into
 * the levels, which still fit a byte. Q3_K's do so only as 128 minus that, so its scale changes
 * sign.
 */
INLINE vbits scaled_step_codes(enum layout kind, const char *block, size_t step, size_t v,
                               const struct block_factors *factors)
{
    const vbits codes = step_codes(kind, block, step, v);
    if (!layout_kind_forms[kind].paired)
        return codes;
    typedef uint16_t vshorts __attribute__((vector_size(sizeof(vfloat))));
    const vshorts scales = (vshorts)factors->half_scales, products = (vshorts)codes * scales;
    return (vbits)(kind == LAYOUT_Q2_K ? products : (scales * 4 + 128) * 0x0101 - products);
}

INLINE struct block_factors scaled_factors_of(enum layout kind, const struct tile_reader *reader,
                                              size_t v)
{
    struct block_factors factors = factors_of(kind, reader, v);
    if (kind == LAYOUT_Q3_K)
        factors.scale = -factors.scale;
    return factors;
}

/* The dot products that a block takes. */
INLINE size_t dot_parts(enum layout kind)
{
    return kind == LAYOUT_Q6_K ? 2 : 1;
}

/* A block's whole dot product. It is below 2^24, so floats keep it exact. */
INLINE vfloat joined_dots(enum layout kind, vbits first, vbits last,
                          const struct block_factors *factors)
{
    if (dot_parts(kind) == 1)
        return floats_of(last);
    return vector_fma(floats_of(first), floats_of(signed_low(factors->half_scales)),
                      floats_of(last) * floats_of(signed_high(factors->half_scales)));
}

INLINE size_t byte_input_bytes(enum layout kind)
{
    return levels_offset(kind) + BLOCK_COLUMNS;
}
