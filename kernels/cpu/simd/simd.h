/* simd.h: what the SIMD kernels share. The *_simd.c files are compiled once for each ISA, against
 * that ISA's vector_*.h; KERNEL() keeps their symbols apart. */
#pragma once

#include <string.h>

#include "kernels/cpu/input_block.h"
#include "kernels/cpu/kernels.h"
#include "kernels/exp_constants.h"

/* Inlined and unrolled with constant arguments, arrays of vectors become registers. */
#ifndef SIMD_UNSPECIALISED
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#else /* For builds that test, where the copies would take minutes to compile. */
#define INLINE static inline
#define UNROLL
#endif

/* What vector_look_up_bytes() picks from. */
typedef int8_t byte_table __attribute__((vector_size(16)));

#include SIMD_HEADER

#define KERNEL_JOIN(name, isa) name##_##isa
#define KERNEL_EXPAND(name, isa) KERNEL_JOIN(name, isa)
#define KERNEL(name) KERNEL_EXPAND(name, SIMD_NAME)

enum {
    BLOCK_VECTORS = 32 / LANES,
    CACHE_LINE_BYTES = 64,
};

/* The operators + - * / work on vfloat, lane by lane; a cast to vbits keeps the bits. */
typedef uint32_t vbits __attribute__((vector_size(sizeof(vfloat))));

INLINE void prefetch_weights(const void *block, size_t bytes)
{
    UNROLL
    for (size_t offset = 0; offset < bytes; offset += CACHE_LINE_BYTES)
        __builtin_prefetch((const char *)block + PREFETCH_BYTES + offset);
}

INLINE int32_t load_word(const void *bytes)
{
    int32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Finishes a lane sum. */
INLINE float fold_lanes(vfloat *lanes)
{
    UNROLL
    for (int half = BLOCK_VECTORS / 2; half >= 1; half /= 2) {
        UNROLL
        for (int i = 0; i < half; i++)
            lanes[i] += lanes[half + i];
    }
    return vector_fold_sum(lanes[0]);
}

/* As exact_expf(), in place, on up to BLOCK_VECTORS vectors. They take each step together, because
 * one vector's long chain of steps would leave the CPU idle. */
INLINE void vectors_exp(vfloat *x, size_t count)
{
    vfloat shifted[BLOCK_VECTORS], rest[BLOCK_VECTORS], sum[BLOCK_VECTORS];
    UNROLL
    for (size_t v = 0; v < count; v++) {
        const vfloat bounded = vector_at_most(x[v], vector_of(EXP_HIGHEST));
        shifted[v] = vector_fma(bounded, vector_of(EXP_LOG2_E), vector_of(ROUNDING_SHIFT));
        const vfloat power = shifted[v] - vector_of(ROUNDING_SHIFT);
        rest[v] = vector_fma(power, vector_of(-EXP_LN2_LOW),
                             vector_fma(power, vector_of(-EXP_LN2_HIGH), bounded));
        sum[v] = vector_of(exp_terms[0]);
    }
    UNROLL
    for (int i = 1; i < EXP_TERM_COUNT; i++) {
        UNROLL
        for (size_t v = 0; v < count; v++)
            sum[v] = vector_fma(sum[v], rest[v], vector_of(exp_terms[i]));
    }
    UNROLL
    for (size_t v = 0; v < count; v++) {
        const vbits scale = ((vbits)shifted[v] << 23) + float_bits(1.0F);
        x[v] = (vfloat)((vbits)(sum[v] * (vfloat)scale) & ~(vbits)(x[v] < vector_of(EXP_LOWEST)));
    }
}

/* Quantises one block into levels that are still floats; see input_block.h. */
INLINE void quantize_block(const float *input, float weight_offset, vfloat *levels, float *scale,
                           float *correction)
{
    vfloat largest = vector_of(0.0F);
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        levels[v] = vector_load(input + v * LANES);
        largest = vector_max_bits(largest, (vfloat)((vbits)levels[v] & 0x7fffffffU));
    }
    struct input_scale chosen = input_scale_for(vector_fold_max_bits(largest));
    vfloat sum = vector_of(0.0F);
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        levels[v] = vector_round(levels[v] * vector_of(chosen.inverse));
        sum += levels[v];
    }
    *scale = chosen.scale;
    *correction = -weight_offset * vector_fold_sum(sum) * chosen.scale;
}

INLINE void prepare_input_blocks(const float *input, uint32_t block_count, void *out,
                                 size_t stride_bytes, float weight_offset)
{
    for (size_t b = 0; b < block_count; b++) {
        struct input_block *block = (struct input_block *)((char *)out + b * stride_bytes);
        vfloat levels[BLOCK_VECTORS];
        quantize_block(input + b * BLOCK_COLUMNS, weight_offset, levels, &block->scale,
                       &block->correction);
        vectors_store_bytes(block->levels, levels);
    }
}

void KERNEL(panel_f16)(const struct panel_args *args);
void KERNEL(transpose_f16)(const uint16_t *in, uint16_t *out);
extern const struct kv_kernels KERNEL(kv_kernels);
