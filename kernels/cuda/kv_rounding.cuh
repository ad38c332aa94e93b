/* kv_rounding.cuh: kernels/kv_rounding.c, step for step. A warp has a group, and a lane one of its
 * elements. */
#pragma once

#include "base/macros.h"
#include "kernels/cuda/attention_cache.cuh"
#include "kernels/kv_rounding.h"

static_assert(KV_GROUP_ELEMENTS == WARP_LANES, "a lane for each element");

enum group_kind {
    GROUPS_KEY,
    GROUPS_VALUE,
    GROUPS_LATENT
};

DEVICE_INLINE float fold_lanes(float sum)
{
    UNROLL
    for (uint32_t distance = WARP_LANES / 2; distance > 0; distance /= 2)
        sum += shuffle_xor(sum, distance);
    return sum;
}

/* This lane's element of the head after kv_mix(); zero past its end. */
DEVICE_INLINE float mixed_element(const float *head, uint32_t element, uint32_t size)
{
    float value = element < size ? head[element] : 0.0F, piece = 1.0F;
    UNROLL
    for (uint32_t distance = 1; distance < WARP_LANES; distance *= 2) {
        const float other = shuffle_xor(value, distance);
        if ((element | (2 * distance - 1)) < size) {
            value = other + (element & distance ? -value : value);
            piece *= 2.0F;
        }
    }
    return value * (1.0F / sqrtf(piece));
}

DEVICE_INLINE float peak_of_lanes(float value)
{
    const uint32_t bits = bit_cast<uint32_t>(value);
    uint32_t rank = bits << 1 | bits >> 31;
    UNROLL
    for (uint32_t distance = WARP_LANES / 2; distance > 0; distance /= 2)
        rank = max(rank, shuffle_xor(rank, distance));
    return bit_cast<float>(rank >> 1 | rank << 31);
}

struct lane_level {
    uint32_t scale; /* F16 */
    float level;
};

DEVICE_INLINE lane_level choose_q4(float value, float peak)
{
    float best_fit = 0.0F, best_dot = 0.0F, best = 0.0F;
    NO_UNROLL
    for (int i = 0; i < KV_Q4_REACHES; i++) {
        const float inverse = -(KV_Q4_FIRST_REACH + (float)i * KV_Q4_REACH_STEP) / peak;
        const float level =
            fminf(fmaxf(rintf(value * inverse), (float)-KV_Q4_OFFSET), (float)(KV_Q4_OFFSET - 1));
        const float along = fold_lanes(value * level);
        const float fit = along * along / fold_lanes(level * level);
        if (i == 0 || fit > best_fit) {
            best_fit = fit;
            best_dot = along;
            best = level;
        }
    }
    return {pack_f16(fold_lanes(value * value) / best_dot, 0), best};
}

DEVICE_INLINE lane_level quantise_lanes(uint32_t type, float value)
{
    float peak = peak_of_lanes(value);
    if (!(fabsf(peak) < INFINITY))
        return {KV_NAN_SCALE, 0.0F};
    if (fabsf(peak) < KV_SMALLEST)
        return {0, 0.0F};
    value = saturated(value, KV_LARGEST);
    peak = saturated(peak, KV_LARGEST);
    if (type == KV_Q4)
        return choose_q4(value, peak);
    const uint32_t scale = pack_f16(fabsf(peak) / INT8_MAX, 0);
    return {scale, saturated(rintf(value * (1.0F / unpack_f16(scale).x)), INT8_MAX)};
}

/* Mixes, quantises and stores one slot of a head's groups. Returns whether any had a value that is
 * not finite; such a group becomes zeros, unless it is of a key. */
DEVICE_INLINE bool store_groups(const kv_cache &cache, char *group, uint32_t slot,
                                const float *head, uint32_t size, group_kind kind)
{
    const uint32_t lane = lane_index(), element = lane % KV_HALF_ELEMENTS;
    const uint32_t place = LINE_BYTES + (kind == GROUPS_VALUE ? slot * KV_HALF_ELEMENTS + element
                                                              : key_index(element, slot));
    bool has_nan = false;
    NO_UNROLL
    for (uint32_t first = 0; first < size; first += WARP_LANES, group += cache.group_bytes) {
        const lane_level rounded =
            quantise_lanes(cache.type, mixed_element(head, first + lane, size));
        const bool is_nan = rounded.scale == KV_NAN_SCALE;
        has_nan |= is_nan;
        if (lane == 0)
            ((uint16_t *)group)[slot] =
                (uint16_t)(is_nan && kind != GROUPS_KEY ? 0 : rounded.scale);
        const int level = (int)rounded.level, partner = shuffle_xor(level, KV_HALF_ELEMENTS);
        if (cache.type == KV_Q8)
            group[place + lane / KV_HALF_ELEMENTS * KV_HALF_LEVELS] = (char)level;
        else if (lane < KV_HALF_ELEMENTS)
            group[place] = (char)((level + KV_Q4_OFFSET) | (partner + KV_Q4_OFFSET) << 4);
    }
    return has_nan;
}
