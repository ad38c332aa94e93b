/* vector_neon.h: the operations of vector_avx2.h, for NEON. Included by simd.h. */
#pragma once

#include <arm_neon.h>

typedef float vfloat __attribute__((vector_size(16)));

enum {
    LANES = 4,
    PREFETCH_BYTES = 2048,
    SUM_REGISTERS = 24,
    SHORT_SUMS = 0,
    SIGNED_BYTES = 1,
    Q8_INPUT_BLOCK_BYTES = sizeof(struct input_block)
};

INLINE vfloat vector_of(float x)
{
    return vdupq_n_f32(x);
}

INLINE vfloat vector_load(const float *from)
{
    return vld1q_f32(from);
}

INLINE void vector_store(float *to, vfloat x)
{
    vst1q_f32(to, x);
}

INLINE vfloat vector_load_f16(const uint16_t *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE vfloat vector_load_bf16(const uint16_t *from)
{
    return (vfloat)vshll_n_u16(vld1_u16(from), 16);
}

INLINE vfloat vector_load_widened(const int8_t *from)
{
    return (vfloat)vmovl_s8(vld1_s8(from));
}

INLINE vfloat vector_look_up_bytes(byte_table table, vfloat indices)
{
    return (vfloat)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)indices);
}

struct float_table {
    uint8x16x4_t bytes;
};

INLINE struct float_table float_table_of(const float *values)
{
    return (struct float_table){vld1q_u8_x4((const uint8_t *)values)};
}

INLINE void vectors_look_up(const struct float_table *table, vfloat indices, vfloat out[4])
{
    UNROLL
    for (size_t i = 0; i < 4; i++) {
        const uint32x4_t bytes = ((uint32x4_t)indices >> 8 * i & 15) * 0x04040404U + 0x03020100U;
        out[i] = (vfloat)vqtbl4q_u8(table->bytes, (uint8x16_t)bytes);
    }
}

INLINE vfloat vector_load_levels(const int8_t *from)
{
    int32_t word;
    memcpy(&word, from, sizeof word);
    /* Each level becomes the top byte of its lane, and then a number with 24 binary places. */
    const uint8x16_t places = {16, 16, 16, 0, 16, 16, 16, 1, 16, 16, 16, 2, 16, 16, 16, 3};
    return vcvtq_n_f32_s32((int32x4_t)vqtbl1q_s8((int8x16_t)vdupq_n_s32(word), places), 24);
}

INLINE void vector_store_f16(uint16_t *to, vfloat x)
{
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

INLINE vfloat vector_fma(vfloat a, vfloat b, vfloat addend)
{
    return vfmaq_f32(addend, a, b);
}

INLINE void vector_accumulate(vfloat *sum, vfloat a, vfloat b)
{
    *sum = vector_fma(a, b, *sum);
}

INLINE vfloat vector_at_most(vfloat x, vfloat limit)
{
    return vminq_f32(limit, x);
}

INLINE vfloat vector_at_least(vfloat x, vfloat limit)
{
    return vmaxq_f32(limit, x);
}

INLINE vfloat vector_max_bits(vfloat a, vfloat b)
{
    return (vfloat)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b);
}

INLINE vfloat vector_round(vfloat x)
{
    return vrndnq_f32(x);
}

INLINE bool vector_any_reaches(vfloat x, vfloat threshold)
{
    return vmaxvq_u32(vcgeq_f32(x, threshold)) != 0;
}

INLINE float vector_fold_sum(vfloat x)
{
    float32x2_t half = vget_low_f32(x) + vget_high_f32(x);
    return half[0] + half[1];
}

INLINE float vector_fold_max(vfloat x)
{
    return vmaxvq_f32(x);
}

INLINE uint32_t vector_fold_max_bits(vfloat x)
{
    return vmaxvq_u32((uint32x4_t)x);
}

INLINE void vectors_store_bytes(int8_t *to, const vfloat *x)
{
    UNROLL
    for (size_t v = 0; v < 8; v += 2) {
        int16x8_t words =
            vcombine_s16(vmovn_s32(vcvtq_s32_f32(x[v])), vmovn_s32(vcvtq_s32_f32(x[v + 1])));
        vst1_s8(to + v * LANES, vmovn_s16(words));
    }
}
