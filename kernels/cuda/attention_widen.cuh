/* attention_widen.cuh: makes a tile of any KV type F16 in shared memory, so that one set of
 * products serves them all.
 *
 * A piece is 16 bytes of levels. It is copied into the first of the chunks that it will fill, and
 * one thread widens it there. So a quantised tile needs no more room, but for its scales. */
#pragma once

#include "kernels/cuda/attention_tile.cuh"

/* A group takes 32 lines, and one line of scales. Those of keys come first. */
struct staged_groups {
    char *lines, *scales;
    uint32_t key_count, count;
};

/* A piece fills one half of a line. With four bits it also fills the half of the elements 16 on. */
struct piece_place {
    uint32_t line, half;
};

/* With SHUFFLED, lines of keys are in the order of shuffled_element(). */
template <bool SHUFFLED>
DEVICE_INLINE piece_place place_of_piece(uint32_t group, uint32_t piece, bool is_value)
{
    const uint32_t first = group * KV_GROUP_ELEMENTS;
    if (is_value)
        return {first + piece % KV_BLOCK_TOKENS, piece / KV_BLOCK_TOKENS};
    return {first + (SHUFFLED ? shuffled_element(piece / 2) : piece / 2), piece % 2};
}

/* The pieces of a group are 2 to this power. */
DEVICE_INLINE uint32_t piece_bits(const kv_cache &cache)
{
    return cache.type == KV_Q8 ? 6 : 5;
}

/* Starts to copy a head that has stored_count groups of keys. The rest of the stage gets zeros. */
template <uint32_t THREADS, bool SHUFFLED>
DEVICE_INLINE void copy_groups(const kv_cache &cache, const staged_groups &stage, const char *head,
                               uint32_t stored_count)
{
    const auto copy = [&](char *to, uint32_t group, uint32_t chunk) {
        const bool is_value = group >= stage.key_count;
        const uint32_t own = is_value ? group - stage.key_count : group;
        const uint32_t stored = is_value ? stored_count + own : own;
        async_copy_or_zero(to, head + (stored * cache.group_bytes + chunk * CHUNK_BYTES),
                           own < stored_count);
    };
    NO_UNROLL
    for (uint32_t i = threadIdx.x; i < stage.count * LINE_CHUNKS; i += THREADS)
        copy(stage.scales + i * CHUNK_BYTES, i / LINE_CHUNKS, i % LINE_CHUNKS);
    const uint32_t bits = piece_bits(cache);
    NO_UNROLL
    for (uint32_t i = threadIdx.x; i < stage.count << bits; i += THREADS) {
        const uint32_t group = i >> bits, piece = i - (group << bits);
        const piece_place place = place_of_piece<SHUFFLED>(group, piece, group >= stage.key_count);
        copy(stage.lines + chunk_offset(place.line, 2 * place.half), group, LINE_CHUNKS + piece);
    }
}

/* Widens 16 unsigned bytes into one half of a line. Under the exponent of 1024, a byte is an F16;
 * `zero` is two such of the level 0. Values take the order of shuffled_element(). */
DEVICE_INLINE void widen_piece(char *lines, piece_place place, uint4 bytes, uint32_t zero,
                               const uint4 (&scales)[2], bool is_value)
{
    constexpr uint32_t exponents = 0x64646464U, low = 0x4140, high = 0x4342;
    const auto pair = [&](uint32_t word, uint32_t selector, uint32_t scale) {
        return mul_f16x2(sub_f16x2(byte_permute(word, exponents, selector), zero), scale);
    };
    const uint32_t second = is_value ? low : high, third = is_value ? high : low;
    *(uint4 *)(lines + chunk_offset(place.line, 2 * place.half)) = make_uint4(
        pair(bytes.x, low, scales[0].x), pair(is_value ? bytes.y : bytes.x, second, scales[0].y),
        pair(is_value ? bytes.z : bytes.y, low, scales[0].z),
        pair(is_value ? bytes.w : bytes.y, second, scales[0].w));
    *(uint4 *)(lines + chunk_offset(place.line, 2 * place.half + 1)) = make_uint4(
        pair(is_value ? bytes.x : bytes.z, third, scales[1].x),
        pair(is_value ? bytes.y : bytes.z, high, scales[1].y),
        pair(is_value ? bytes.z : bytes.w, third, scales[1].z), pair(bytes.w, high, scales[1].w));
}

DEVICE_INLINE uint4 nibbles(uint4 bytes, uint32_t shift)
{
    constexpr uint32_t mask = 0x0f0f0f0fU;
    return make_uint4(bytes.x >> shift & mask, bytes.y >> shift & mask, bytes.z >> shift & mask,
                      bytes.w >> shift & mask);
}

/* Values of slots outside `slots` become zeros. The range may wrap around. */
template <uint32_t THREADS, bool SHUFFLED>
DEVICE_INLINE void widen_groups(const kv_cache &cache, const staged_groups &stage, range slots)
{
    constexpr uint32_t signs = 0x80808080U, q8_zero = 0x64806480U, q4_zero = 0x64086408U;
    const uint32_t bits = piece_bits(cache);
    NO_UNROLL
    for (uint32_t i = threadIdx.x; i < stage.count << bits; i += THREADS) {
        const uint32_t group = i >> bits, slot = i % KV_BLOCK_TOKENS;
        const bool is_value = group >= stage.key_count;
        piece_place place = place_of_piece<SHUFFLED>(group, i - (group << bits), is_value);
        const char *line = stage.scales + group * LINE_BYTES;
        uint4 scales[2];
        if (is_value) {
            const bool wanted = slot - slots.begin < slots.end - slots.begin;
            const uint32_t twice = wanted ? ((const uint16_t *)line)[slot] * 0x10001U : 0;
            scales[0] = scales[1] = make_uint4(twice, twice, twice, twice);
        } else {
            scales[0] = ((const uint4 *)line)[2 * place.half];
            scales[1] = ((const uint4 *)line)[2 * place.half + 1];
        }
        const uint4 bytes =
            *(const uint4 *)(stage.lines + chunk_offset(place.line, 2 * place.half));
        if (cache.type == KV_Q8) {
            widen_piece(
                stage.lines, place,
                make_uint4(bytes.x ^ signs, bytes.y ^ signs, bytes.z ^ signs, bytes.w ^ signs),
                q8_zero, scales, is_value);
            continue;
        }
        widen_piece(stage.lines, place, nibbles(bytes, 0), q4_zero, scales, is_value);
        place = is_value ? piece_place{place.line, 1}
                         : piece_place{place.line + KV_HALF_ELEMENTS, place.half};
        widen_piece(stage.lines, place, nibbles(bytes, 4), q4_zero, scales, is_value);
    }
}

DEVICE_INLINE uint32_t f16_of_bf16(uint32_t pair)
{
    const float2 values = unpack_bf16(pair);
    return pack_f16(values.x, values.y);
}

/* For any type but F16, by the whole block, once it can see the stage's copies. */
template <uint32_t THREADS, bool SHUFFLED>
DEVICE_INLINE void widen_stage(const kv_cache &cache, const staged_groups &stage,
                               uint32_t line_count, range slots)
{
    if (cache.type == KV_BF16) {
        NO_UNROLL
        for (uint32_t i = threadIdx.x; i < line_count * LINE_CHUNKS; i += THREADS) {
            const uint4 pairs = ((const uint4 *)stage.lines)[i];
            ((uint4 *)stage.lines)[i] = make_uint4(f16_of_bf16(pairs.x), f16_of_bf16(pairs.y),
                                                   f16_of_bf16(pairs.z), f16_of_bf16(pairs.w));
        }
    } else {
        widen_groups<THREADS, SHUFFLED>(cache, stage, slots);
    }
    __syncthreads();
}
