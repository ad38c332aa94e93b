/* attention_cache.cuh: how a KV head lies in a block, for the kernels that write and read it.
 *
 * It is as kv_format.h says, but for the order of each 16 elements of a 16-bit value. A stored
 * value is always finite, and within F16's range, because a query that may not see it still
 * multiplies it by zero. A token whose value has a NaN gets a NaN key instead, which only its
 * viewers meet. */
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/operations.h"

constexpr uint32_t LINE_HALVES = 32;
constexpr uint32_t LINE_BYTES = LINE_HALVES * sizeof(uint16_t);
static_assert(KV_BLOCK_TOKENS == LINE_HALVES, "a line of keys is one element of every slot");

struct kv_cache {
    char *base; /* Of the layer's first head, in block 0. */
    uint64_t block_stride_bytes;
    uint32_t head_bytes;
    uint32_t first_head;
    uint32_t type;        /* An enum kv_type. */
    uint32_t group_bytes; /* 0 for a type of 16 bits. */
};

inline kv_cache kv_cache_of(const kv_layer &kv)
{
    return {(char *)cuda_address(kv.buffer) + kv.offset_bytes,
            kv.block_stride_bytes,
            (uint32_t)kv_head_bytes(kv.type, kv.head_dim),
            kv.heads.begin,
            (uint32_t)kv.type,
            kv_is_quantised(kv.type) ? (uint32_t)kv_group_bytes(kv.type) : 0};
}

DEVICE_INLINE char *cached_head(const kv_cache &cache, uint32_t block, uint32_t head)
{
    return cache.base + (uint64_t)(head - cache.first_head) * cache.head_bytes +
           block * cache.block_stride_bytes;
}

DEVICE_INLINE uint32_t key_index(uint32_t element, uint32_t slot)
{
    return element * LINE_HALVES + slot;
}

/* Each 16 elements are shuffled so that the two pairs which a lane receives from two neighbouring
 * products are four consecutive outputs. */
DEVICE_INLINE uint32_t shuffled_element(uint32_t element)
{
    return (element & ~14U) | (element & 2) << 2 | (element & 12) >> 1;
}

DEVICE_INLINE uint32_t value_index(uint32_t head_dim, uint32_t element, uint32_t slot)
{
    const uint32_t column = shuffled_element(element % LINE_HALVES);
    return (head_dim + element / LINE_HALVES * KV_BLOCK_TOKENS + slot) * LINE_HALVES + column;
}

/* NaN stays NaN, here and below. */
DEVICE_INLINE float saturated(float value, float largest)
{
    return -max_or_nan(-max_or_nan(value, -largest), -largest);
}

DEVICE_INLINE uint32_t pack_f16_saturated(float low, float high)
{
    constexpr float largest = 65504.0F;
    return pack_f16(saturated(low, largest), saturated(high, largest));
}

/* As the cache keeps 16 bits: F16, but in a BF16 cache. */
DEVICE_INLINE uint16_t cached_half(const kv_cache &cache, float value)
{
    constexpr float largest_in_both = 65280.0F;
    return (uint16_t)(cache.type == KV_BF16 ? pack_bf16(saturated(value, largest_in_both), 0)
                                            : pack_f16_saturated(value, 0));
}
