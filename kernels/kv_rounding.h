/* kv_rounding.h: how a token's keys and values become what the cache holds. Every CPU runs this
 * code, and a GPU takes the same steps.
 *
 * A few elements of a key are far larger than the rest, and would set its group's scale. So heads
 * are mixed before they are quantised. Attention mixes its queries too, which leaves the scores as
 * they were, and mixes its results back. */
#pragma once

#include "kernels/kv_format.h"

/* Mixed values saturate here, so that a level times its scale is within F16's range. */
#define KV_LARGEST 32768.0F
#define KV_SMALLEST 0x1p-17F /* A group with nothing as large becomes zeros. */

/* KV_Q4 tries its largest value at each of these distances below zero, before rounding. */
#define KV_Q4_FIRST_REACH 7.4F
#define KV_Q4_REACH_STEP 0.4F

enum {
    KV_Q4_REACHES = 4,
    KV_NAN_SCALE = 0x7e00
};

/* One token's part of a group. A value that is not finite makes the scale NaN. */
struct kv_levels {
    uint16_t scale;
    int8_t levels[KV_GROUP_ELEMENTS];
};

/* An orthonormal Hadamard transform of each 32 elements, in place, and of what is left in falling
 * powers of two. It is its own inverse. */
void kv_mix(float *head, uint32_t size);

void kv_quantise(enum kv_type type, const float *values, struct kv_levels *out); /* 32 values. */

uint16_t kv_round_bf16(float value); /* NaN stays NaN. */

/* Replaces a head by what attention takes it for, once it is stored. For checks. */
void kv_round_trip(enum kv_type type, float *head, uint32_t size);
