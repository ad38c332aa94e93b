/* vector_x86.h: folds of eight lanes, which AVX2 and AVX-512 share. */
#pragma once

#ifdef SIMD_EMULATION_HEADER /* Tests run AVX-512 code on CPUs that lack it. */
#include SIMD_EMULATION_HEADER
#else
#include <immintrin.h>
#endif

INLINE float fold_sum_8(__m256 x)
{
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return _mm_cvtss_f32(half + _mm_movehdup_ps(half));
}

INLINE float fold_max_8(__m256 x)
{
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ps(half, _mm_movehdup_ps(half)));
}

INLINE uint32_t fold_max_bits_8(__m256i x)
{
    __m128i half = _mm_max_epu32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    half = _mm_max_epu32(half, _mm_shuffle_epi32(half, 0x4e));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epu32(half, _mm_shuffle_epi32(half, 0xb1)));
}
