/* probes_avx512.c: the probes with AVX-512 and VNNI. */
#include "probes.h"

#include <immintrin.h>

#define VECTOR_BYTES 64
#include "read.inc"

static uint64_t fp32_peak(uint64_t rounds)
{
    __m512 input = _mm512_set1_ps(0.5F);
    __m512 sums[CHAINS] = {0};
    for (uint64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            OPAQUE(input);
            sums[i] = _mm512_fmadd_ps(input, input, sums[i]);
            OPAQUE(sums[i]);
        }
    }
    return rounds * CHAINS * 16 * 2;
}

static uint64_t int8_peak(uint64_t rounds)
{
    __m512i input = _mm512_set1_epi8(3);
    __m512i sums[CHAINS] = {0};
    for (uint64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            OPAQUE(input);
            sums[i] = _mm512_dpbusd_epi32(sums[i], input, input);
            OPAQUE(sums[i]);
        }
    }
    return rounds * CHAINS * 64 * 2;
}

const struct probes probes_avx512 = {"vpdpbusd", read_span, fp32_peak, int8_peak};
