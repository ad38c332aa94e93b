/* vector_avx512.h: the operations of vector_avx2.h, for AVX-512. Included by simd.h. */
#pragma once

#include "kernels/cpu/simd/vector_x86.h"

typedef float vfloat __attribute__((vector_size(64)));

enum {
    LANES = 16,
    PREFETCH_BYTES = 4096,
    SUM_REGISTERS = 24,
    SHORT_SUMS = 0,
    SIGNED_BYTES = 0,
    Q8_INPUT_BLOCK_BYTES = sizeof(struct input_block)
};

INLINE __m256 upper_half(vfloat x)
{
    return (__m256)_mm512_extracti64x4_epi64((__m512i)x, 1);
}

INLINE vfloat vector_of(float x)
{
    return _mm512_set1_ps(x);
}

INLINE vfloat vector_load(const float *from)
{
    return _mm512_loadu_ps(from);
}

INLINE void vector_store(float *to, vfloat x)
{
    _mm512_storeu_ps(to, x);
}

INLINE vfloat vector_load_f16(const uint16_t *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE vfloat vector_load_bf16(const uint16_t *from)
{
    return (vfloat)_mm512_slli_epi32(
        _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)), 16);
}

INLINE vfloat vector_load_widened(const int8_t *from)
{
    return (vfloat)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
}

INLINE vfloat vector_look_up_bytes(byte_table table, vfloat indices)
{
    return (vfloat)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)indices);
}

struct float_table {
    vfloat values;
};

INLINE struct float_table float_table_of(const float *values)
{
    return (struct float_table){vector_load(values)};
}

INLINE void vectors_look_up(const struct float_table *table, vfloat indices, vfloat out[4])
{
    UNROLL
    for (size_t i = 0; i < 4; i++)
        out[i] = _mm512_permutexvar_ps((__m512i)indices >> 8 * i, table->values);
}

INLINE vfloat vector_load_levels(const int8_t *from)
{
    return __builtin_convertvector(
        (__v16si)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)), vfloat);
}

INLINE void vector_store_f16(uint16_t *to, vfloat x)
{
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat vector_fma(vfloat a, vfloat b, vfloat addend)
{
    return _mm512_fmadd_ps(a, b, addend);
}

INLINE void vector_accumulate(vfloat *sum, vfloat a, vfloat b)
{
    *sum = vector_fma(a, b, *sum);
}

INLINE vfloat vector_at_most(vfloat x, vfloat limit)
{
    return _mm512_min_ps(limit, x);
}

INLINE vfloat vector_at_least(vfloat x, vfloat limit)
{
    return _mm512_max_ps(limit, x);
}

INLINE vfloat vector_max_bits(vfloat a, vfloat b)
{
    return (vfloat)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

INLINE vfloat vector_round(vfloat x)
{
    return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

INLINE bool vector_any_reaches(vfloat x, vfloat threshold)
{
    return _mm512_cmp_ps_mask(x, threshold, _CMP_GE_OQ) != 0;
}

INLINE float vector_fold_sum(vfloat x)
{
    return fold_sum_8(_mm512_castps512_ps256(x) + upper_half(x));
}

INLINE float vector_fold_max(vfloat x)
{
    return fold_max_8(_mm256_max_ps(_mm512_castps512_ps256(x), upper_half(x)));
}

INLINE uint32_t vector_fold_max_bits(vfloat x)
{
    return fold_max_bits_8(
        _mm256_max_epu32((__m256i)_mm512_castps512_ps256(x), (__m256i)upper_half(x)));
}

INLINE void vectors_store_bytes(int8_t *to, const vfloat *x)
{
    _mm_storeu_si128((__m128i *)to, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x[0])));
    _mm_storeu_si128((__m128i *)(to + LANES), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x[1])));
}
