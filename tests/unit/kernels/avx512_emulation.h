/* avx512_emulation.h: the AVX-512 intrinsics that the kernels use, on AVX2. They are SIMDe's, but
 * for some conversions that it lacks, which are the AVX2 instruction on each half. */
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512.h>

#undef _mm512_cmp_ps_mask
#undef _mm512_cvtps_ph
#undef _mm512_extracti64x4_epi64
#undef _mm512_roundscale_ps
#undef _mm512_slli_epi32

union halves {
    __m512 floats;
    __m512i integers;
    __m256 float_halves[2];
    __m256i integer_halves[2];
};

static inline __m512 emulated_cvtph_ps(__m256i x)
{
    return (union halves){.float_halves = {_mm256_cvtph_ps(_mm256_castsi256_si128(x)),
                                           _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))}}
        .floats;
}

static inline __m512i emulated_cvtepu16_epi32(__m256i x)
{
    return (union halves){.integer_halves = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)),
                                             _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1))}}
        .integers;
}

static inline __m512i emulated_cvtps_epi32(__m512 x)
{
    const union halves in = {.floats = x};
    return (union halves){.integer_halves = {_mm256_cvtps_epi32(in.float_halves[0]),
                                             _mm256_cvtps_epi32(in.float_halves[1])}}
        .integers;
}

static inline __m512i emulated_cvtepi8_epi32(__m128i x)
{
    return (union halves){
        .integer_halves = {_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8))}}
        .integers;
}

#define FLOAT_HALF(x, half) ((union halves){.floats = (x)}.float_halves[half])
#define _mm512_cvtps_ph(x, rounding)                              \
    _mm256_set_m128i(_mm256_cvtps_ph(FLOAT_HALF(x, 1), rounding), \
                     _mm256_cvtps_ph(FLOAT_HALF(x, 0), rounding))
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_epi32 emulated_cvtps_epi32

#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_castps512_ps256 simde_mm512_castps512_ps256
#define _mm512_cmp_ps_mask simde_mm512_cmp_ps_mask
#define _mm512_cvtepi8_epi16 simde_mm512_cvtepi8_epi16
#define _mm512_cvtsepi32_epi8 simde_mm512_cvtsepi32_epi8
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_extracti64x4_epi64 simde_mm512_extracti64x4_epi64
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_loadu_ps simde_mm512_loadu_ps
#define _mm512_max_epu32 simde_mm512_max_epu32
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps
#define _mm512_permutexvar_ps simde_mm512_permutexvar_ps
#define _mm512_roundscale_ps simde_mm512_roundscale_ps
#define _mm512_set1_epi32 simde_mm512_set1_epi32
#define _mm512_set1_ps simde_mm512_set1_ps
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_slli_epi32 simde_mm512_slli_epi32
#define _mm512_storeu_ps simde_mm512_storeu_ps
