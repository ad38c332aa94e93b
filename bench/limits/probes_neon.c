/* probes_neon.c: the probes with NEON and its dot product. */
#include "probes.h"

#include <arm_neon.h>

#define VECTOR_BYTES 16
#include "read.inc"

static uint64_t fp32_peak(uint64_t rounds)
{
    float32x4_t input = vdupq_n_f32(0.5F);
    float32x4_t sums[CHAINS] = {0};
    for (uint64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            OPAQUE(input);
            sums[i] = vfmaq_f32(sums[i], input, input);
            OPAQUE(sums[i]);
        }
    }
    return rounds * CHAINS * 4 * 2;
}

static uint64_t int8_peak(uint64_t rounds)
{
    int8x16_t input = vdupq_n_s8(3);
    int32x4_t sums[CHAINS] = {0};
    for (uint64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            OPAQUE(input);
            sums[i] = vdotq_s32(sums[i], input, input);
            OPAQUE(sums[i]);
        }
    }
    return rounds * CHAINS * 16 * 2;
}

const struct probes probes_neon = {"sdot", read_span, fp32_peak, int8_peak};
