/* lanes.h: a vector of floats, as wide as the instructions that this folder is compiled for.
 *
 * Lanes never meet and no product is fused with a sum, so the width changes no result. */
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#define LANE_COUNT 8
#define LANES_NAME(name) name##_avx2
#else
#define LANE_COUNT 4
#define LANES_NAME(name) name##_baseline
#endif

typedef float lanes __attribute__((vector_size(LANE_COUNT * sizeof(float))));
typedef int32_t lane_bits __attribute__((vector_size(LANE_COUNT * sizeof(float))));

#define LANES_INLINE static inline __attribute__((always_inline))

LANES_INLINE lanes lanes_of(float value)
{
    return value - (lanes){0};
}

LANES_INLINE lanes lanes_load(const float *values)
{
    lanes loaded;
    memcpy(&loaded, values, sizeof loaded);
    return loaded;
}

LANES_INLINE void lanes_store(float *out, lanes values)
{
    memcpy(out, &values, sizeof values);
}

/* `condition` is the result of a comparison. */
LANES_INLINE lanes lanes_if(lane_bits condition, lanes then, lanes otherwise)
{
    return (lanes)((condition & (lane_bits)then) | (~condition & (lane_bits)otherwise));
}

/* These two give b where a is NaN. */
LANES_INLINE lanes lanes_min(lanes a, lanes b)
{
#ifdef __AVX2__
    return _mm256_min_ps(a, b);
#else
    return lanes_if(a < b, a, b);
#endif
}

LANES_INLINE lanes lanes_max(lanes a, lanes b)
{
#ifdef __AVX2__
    return _mm256_max_ps(a, b);
#else
    return lanes_if(a > b, a, b);
#endif
}

LANES_INLINE lanes lanes_abs(lanes values)
{
    return (lanes)((lane_bits)values & INT32_MAX);
}

/* `sizes` are not negative. */
LANES_INLINE lanes lanes_with_sign(lanes sizes, lanes signs)
{
    return (lanes)((lane_bits)sizes | ((lane_bits)signs & INT32_MIN));
}

/* The nearest integer from `low` to `high`. */
LANES_INLINE lanes lanes_round_within(lanes values, lanes low, lanes high)
{
    return (lanes_min(lanes_max(values, low), high) + 0x1.8p23F) - 0x1.8p23F;
}

/* The nearest value of F16, were its range without end. */
LANES_INLINE lanes lanes_round_to_f16(lanes values)
{
    const lanes power = (lanes)((lane_bits)values & 0x7f800000);
    const lanes shift = lanes_max(power, lanes_of(0x1p-14F)) * 0x1.8p13F;
    return (values + shift) - shift;
}

/* 0 where the divisor is next to nothing. */
LANES_INLINE lanes lanes_ratio(lanes dividend, lanes divisor)
{
    const lane_bits usable = lanes_abs(divisor) > 0x1p-80F;
    return lanes_if(usable, dividend / lanes_if(usable, divisor, lanes_of(1)), lanes_of(0));
}
