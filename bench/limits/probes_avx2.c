/* probes_avx2.c: the probes with AVX2 and FMA. */
#include "probes.h"

#include <immintrin.h>

#define VECTOR_BYTES 32
#include "read.inc"

static uint64_t fp32_peak(uint64_t rounds)
{
    __m256 input = _mm256_set1_ps(0.5F);
    __m256 sums[CHAINS] = {0};
    for (uint64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            OPAQUE(input);
            sums[i] = _mm256_fmadd_ps(input, input, sums[i]);
            OPAQUE(sums[i]);
        }
    }
    return rounds * CHAINS * 8 * 2;
}

/* Sums stay in 16 bits. A real kernel must also widen them, so this is an upper bound. */
static uint64_t int8_peak(uint64_t rounds)
{
    __m256i input = _mm256_set1_epi8(3);
    __m256i sums[CHAINS] = {0};
    for (uint64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            OPAQUE(input);
            sums[i] = _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(input, input));
            OPAQUE(sums[i]);
        }
    }
    return rounds * CHAINS * 32 * 2;
}

const struct probes probes_avx2 = {"vpmaddubsw", read_span, fp32_peak, int8_peak};
