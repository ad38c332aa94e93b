/* vector_avx2.h: vector operations for AVX2 with FMA and F16C. Included by simd.h. */
#pragma once

#include "kernels/cpu/simd/vector_x86.h"

typedef float vfloat __attribute__((vector_size(32)));

enum {
    LANES = 8,
    PREFETCH_BYTES = 2048, /* How far ahead weights are fetched. */
    SUM_REGISTERS = 12,    /* How many running sums fit in registers beside their operands. */
    Q8_INPUT_BLOCK_BYTES = sizeof(struct input_block) + BLOCK_COLUMNS, /* 16-bit levels. */
    SHORT_SUMS = 1,   /* Products of bytes are summed in two 16-bit halves of a lane. */
    SIGNED_BYTES = 0, /* Weights are multiplied as signed bytes. */
};

INLINE vfloat vector_of(float x)
{
    return _mm256_set1_ps(x);
}

INLINE vfloat vector_load(const float *from)
{
    return _mm256_loadu_ps(from);
}

INLINE void vector_store(float *to, vfloat x)
{
    _mm256_storeu_ps(to, x);
}

INLINE vfloat vector_load_f16(const uint16_t *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

INLINE vfloat vector_load_bf16(const uint16_t *from)
{
    return (vfloat)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)),
                                     16);
}

/* Two bytes for each lane, which become 16 bits each. Here and below, a vfloat may be just bits. */
INLINE vfloat vector_load_widened(const int8_t *from)
{
    return (vfloat)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
}

/* Each byte is an index below 16. */
INLINE vfloat vector_look_up_bytes(byte_table table, vfloat indices)
{
    return (vfloat)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table),
                                       (__m256i)indices);
}

/* Sixteen floats, as vectors_look_up() wants them: here, each of their four bytes apart. */
struct float_table {
    __m256i bytes[4];
};

INLINE struct float_table float_table_of(const float *values)
{
    uint8_t planes[4][16];
    for (size_t i = 0; i < sizeof planes; i++)
        planes[i % 4][i / 4] = ((const uint8_t *)values)[i];
    struct float_table table;
    for (size_t i = 0; i < 4; i++)
        table.bytes[i] = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)planes[i]));
    return table;
}

/* Each byte is an index below 16, and out[i] is for byte i of each lane. This takes half the time
 * of permuting floats. */
INLINE void vectors_look_up(const struct float_table *table, vfloat indices, vfloat out[4])
{
    const __m128i by_byte = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m256i sorted =
        _mm256_shuffle_epi8((__m256i)indices, _mm256_broadcastsi128_si256(by_byte));
    __m256i bytes[4];
    UNROLL
    for (size_t i = 0; i < 4; i++)
        bytes[i] = _mm256_shuffle_epi8(table->bytes[i], sorted);
    const __m256i low[2] = {_mm256_unpacklo_epi8(bytes[0], bytes[1]),
                            _mm256_unpackhi_epi8(bytes[0], bytes[1])};
    const __m256i high[2] = {_mm256_unpacklo_epi8(bytes[2], bytes[3]),
                             _mm256_unpackhi_epi8(bytes[2], bytes[3])};
    UNROLL
    for (size_t i = 0; i < 2; i++) {
        out[2 * i] = (vfloat)_mm256_unpacklo_epi16(low[i], high[i]);
        out[2 * i + 1] = (vfloat)_mm256_unpackhi_epi16(low[i], high[i]);
    }
}

INLINE vfloat vector_load_levels(const int8_t *from)
{
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
}

INLINE void vector_store_f16(uint16_t *to, vfloat x)
{
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat vector_fma(vfloat a, vfloat b, vfloat addend)
{
    return _mm256_fmadd_ps(a, b, addend);
}

/* *sum = fma(a, b, *sum). With all 16 registers in use, compilers spill unless told the exact
 * instruction. */
INLINE void vector_accumulate(vfloat *sum, vfloat a, vfloat b)
{
    __asm__ volatile("vfmadd231ps %1, %2, %0" : "+x"(*sum) : "x"(a), "x"(b));
}

/* In these two, a NaN in x stays. */
INLINE vfloat vector_at_most(vfloat x, vfloat limit)
{
    return _mm256_min_ps(limit, x);
}

INLINE vfloat vector_at_least(vfloat x, vfloat limit)
{
    return _mm256_max_ps(limit, x);
}

/* Compares bit patterns, so among magnitudes NaN is the largest. */
INLINE vfloat vector_max_bits(vfloat a, vfloat b)
{
    return (vfloat)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

INLINE vfloat vector_round(vfloat x)
{
    return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

INLINE bool vector_any_reaches(vfloat x, vfloat threshold)
{
    return _mm256_movemask_ps(_mm256_cmp_ps(x, threshold, _CMP_GE_OQ)) != 0;
}

/* Adds the upper half to the lower until one lane is left. */
INLINE float vector_fold_sum(vfloat x)
{
    return fold_sum_8(x);
}

INLINE float vector_fold_max(vfloat x)
{
    return fold_max_8(x);
}

INLINE uint32_t vector_fold_max_bits(vfloat x)
{
    return fold_max_bits_8((__m256i)x);
}

/* Stores 32 whole numbers from -127 to 127. */
INLINE void vectors_store_bytes(int8_t *to, const vfloat *x)
{
    __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
    __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((__m256i *)to,
                        _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
}
