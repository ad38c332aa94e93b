/* half.h: conversions between float and the two 16-bit formats, in integer arithmetic. */
#pragma once

#include <stdint.h>
#include <string.h>

#define F16_MAX 65504.0F

static inline uint32_t float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float f16_to_float(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000U) << 16;
    uint32_t magnitude = half & 0x7fffU;
    if (magnitude >= 0x7c00U)
        return float_from_bits(sign | 0x7f800000U | (magnitude << 13));
    if (magnitude < 0x0400U)
        return float_from_bits(sign | float_bits((float)magnitude * 0x1p-24F));
    return float_from_bits(sign | ((magnitude << 13) + (112U << 23)));
}

/* Rounds to nearest even, and saturates at ±F16_MAX. NaN stays NaN. */
static inline uint16_t f16_from_float(float value)
{
    uint32_t sign = (float_bits(value) >> 16) & 0x8000U;
    uint32_t magnitude = float_bits(value) & 0x7fffffffU;
    if (magnitude > 0x7f800000U)
        return (uint16_t)(sign | 0x7e00U);
    if (magnitude >= float_bits(F16_MAX))
        return (uint16_t)(sign | 0x7bffU);
    if (magnitude < float_bits(0x1p-14F)) /* Adding 0.5 rounds to a multiple of 2^-24. */
        return (uint16_t)(sign | (float_bits(float_from_bits(magnitude) + 0.5F) & 0x7ffU));
    magnitude += 0xfffU + ((magnitude >> 13) & 1U);
    return (uint16_t)(sign | ((magnitude - (112U << 23)) >> 13));
}

static inline float bf16_to_float(uint16_t half)
{
    return float_from_bits((uint32_t)half << 16);
}

/* Rounds a finite value to nearest even. */
static inline uint16_t bf16_from_float(float value)
{
    uint32_t bits = float_bits(value);
    return (uint16_t)((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}
