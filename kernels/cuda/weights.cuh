/* weights.cuh: how the first six layouts lie on the device, and become tensor-core fragments.
 *
 * Tiles and blocks are those of layout.h, but a block is ordered by the lane that multiplies it.
 * It has two halves of 16 rows. Of each, lane 4g + t holds 16 elements: rows g and g + 8, columns
 * 8t to 8t + 7. They are the A operands of two steps of mma, whose B operands are then the same
 * eight columns of one token. So both operands are plain 16-byte loads, consecutive across lanes.
 *
 *   scales  [g][half][row g, row g + 8], where the layout has them
 *   words   [word / 4][lane][word % 4], where a lane's words are those of half 0, then of half 1
 *
 * The other layouts share the form of coded_tile.cuh. */
#pragma once

#include <assert.h>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/fp8.h"

constexpr uint32_t HALF_ROWS = 16;
constexpr uint32_t TILE_HALVES = TILE_ROWS / HALF_ROWS;
constexpr uint32_t BLOCK_STEPS = 2;
constexpr uint32_t STEP_ELEMENTS = 8; /* Of one lane. */
constexpr uint32_t LANE_ELEMENTS = BLOCK_STEPS * STEP_ELEMENTS;

/* Elements are numbered as mma's A operand numbers them, one step after the other. */
DEVICE_INLINE uint32_t row_of(uint32_t half, uint32_t lane, uint32_t element)
{
    return half * HALF_ROWS + element / 2 % 2 * 8 + lane / 4;
}

DEVICE_INLINE uint32_t column_of(uint32_t lane, uint32_t element)
{
    return lane % 4 * 8 + element / 4 * 2 + element % 2;
}

DEVICE_INLINE float power_of_two(int exponent)
{
    return bit_cast<float>((uint32_t)(exponent + 127) << 23);
}

/* The 16-bit numbers that the tensor cores multiply. */
enum class Form {
    F16,
    BF16,
    BF16_PAIR /* A value rounded to BF16, and in a second plane what that left over. */
};

template <Form FORM> constexpr uint32_t PLANES = FORM == Form::BF16_PAIR ? 2 : 1;

/* Sixteen rows by sixteen columns. */
template <Form FORM> struct WeightFragment {
    uint32_t planes[PLANES<FORM>][4];
};

DEVICE_INLINE uint32_t bf16_remainders(float low, float high, uint32_t rounded)
{
    const float2 kept = unpack_bf16(rounded);
    return pack_bf16(low - kept.x, high - kept.y);
}

template <uint32_t ELEMENT_BITS, uint32_t SCALES_BYTES, Form PRODUCT_FORM> struct WeightsBase {
    static constexpr bool CODED = false;
    static constexpr uint32_t BITS = ELEMENT_BITS;
    static constexpr uint32_t LOAD_BLOCKS = 1; /* Those of one PackedWeights. */
    static constexpr uint32_t SCALE_BYTES = SCALES_BYTES;
    static constexpr uint32_t BLOCK_BYTES = SCALE_BYTES + TILE_ROWS * BLOCK_COLUMNS * BITS / 8;
    static constexpr uint32_t HALF_WORDS = LANE_ELEMENTS * BITS / 32;
    static constexpr uint32_t SCALE_WORDS = SCALE_BYTES / BLOCK_SCALE_BYTES; /* Of two rows. */
    static constexpr Form FORM = PRODUCT_FORM;

    /* The factors of rows g and g + 8 that decode() takes. */
    static DEVICE_INLINE uint32_t scale_pair(const uint32_t *words)
    {
        return words[0];
    }

    /* Where an element starts, among the words that one lane has of one half. */
    static DEVICE_INLINE uint32_t device_bit(uint32_t element)
    {
        return element * BITS;
    }
};

/* Each layout adds: host_bit(), where a weight starts after the scales in layout.h's order;
 * value(), its exact value; and decode(), which turns a lane's words into one step's fragment. */
struct F32Weights : WeightsBase<32, 0, Form::BF16_PAIR> {
    static DEVICE_INLINE uint32_t host_bit(uint32_t row, uint32_t column)
    {
        return (column * TILE_ROWS + row) * BITS;
    }

    static DEVICE_INLINE float value(uint32_t bits, float)
    {
        return bit_cast<float>(bits);
    }

    static DEVICE_INLINE WeightFragment<FORM> decode(const uint32_t *words, uint32_t, uint32_t step)
    {
        WeightFragment<FORM> fragment;
        UNROLL
        for (uint32_t i = 0; i < 4; i++) {
            const float low = bit_cast<float>(words[8 * step + 2 * i]);
            const float high = bit_cast<float>(words[8 * step + 2 * i + 1]);
            fragment.planes[0][i] = pack_bf16(low, high);
            fragment.planes[1][i] = bf16_remainders(low, high, fragment.planes[0][i]);
        }
        return fragment;
    }
};

template <Form FORM> struct HalfWeights : WeightsBase<16, 0, FORM> {
    static DEVICE_INLINE WeightFragment<FORM> decode(const uint32_t *words, uint32_t, uint32_t step)
    {
        return {{{words[4 * step], words[4 * step + 1], words[4 * step + 2], words[4 * step + 3]}}};
    }
};

struct F16Weights : HalfWeights<Form::F16> {
    static DEVICE_INLINE uint32_t host_bit(uint32_t row, uint32_t column)
    {
        return (column * TILE_ROWS + row) * BITS;
    }

    static DEVICE_INLINE float value(uint32_t bits, float)
    {
        return unpack_f16(bits).x;
    }
};

struct Bf16Weights : HalfWeights<Form::BF16> {
    static DEVICE_INLINE uint32_t host_bit(uint32_t row, uint32_t column)
    {
        return ((column / 2 * TILE_ROWS + row) * 2 + column % 2) * BITS;
    }

    static DEVICE_INLINE float value(uint32_t bits, float)
    {
        return unpack_bf16(bits).x;
    }
};

/* An integer below 1024, put in the fraction of this F16, is added to 1024. */
constexpr uint32_t F16_PAIR_1024 = 0x64006400;
constexpr uint32_t LOP3_AND_OR = (LOP3_A & LOP3_B) | LOP3_C;

/* Multiplies four pairs of levels, which alternate between rows g and g + 8, by their scales. */
DEVICE_INLINE WeightFragment<Form::F16> scale_levels(const uint32_t (&levels)[4], uint32_t scales)
{
    const uint32_t upper = byte_permute(scales, 0, 0x1010);
    const uint32_t lower = byte_permute(scales, 0, 0x3232);
    return {{{mul_f16x2(levels[0], upper), mul_f16x2(levels[1], lower), mul_f16x2(levels[2], upper),
              mul_f16x2(levels[3], lower)}}};
}

struct Q8Weights : WeightsBase<8, BLOCK_SCALE_BYTES, Form::F16> {
    static DEVICE_INLINE uint32_t host_bit(uint32_t row, uint32_t column)
    {
        return ((column / 4 * TILE_ROWS + row) * 4 + column % 4) * BITS;
    }

    static DEVICE_INLINE float value(uint32_t bits, float scale)
    {
        return scale * (float)((int)bits - 128);
    }

    static DEVICE_INLINE WeightFragment<FORM> decode(const uint32_t *words, uint32_t scales,
                                                     uint32_t step)
    {
        uint32_t levels[4];
        UNROLL
        for (uint32_t i = 0; i < 4; i++) {
            const uint32_t biased =
                byte_permute(words[2 * step + i / 2], F16_PAIR_1024, i % 2 ? 0x5352 : 0x5150);
            levels[i] = sub_f16x2(biased, F16_PAIR_1024 + 0x00800080);
        }
        return scale_levels(levels, scales);
    }
};

struct Q4Weights : WeightsBase<4, BLOCK_SCALE_BYTES, Form::F16> {
    static DEVICE_INLINE uint32_t host_bit(uint32_t row, uint32_t column)
    {
        return ((column / 8 * TILE_ROWS + row) * 4 + column % 4) * 8 + (column & 4);
    }

    /* The two elements of a pair lie 16 bits apart, so that one mask takes both. */
    static DEVICE_INLINE uint32_t device_bit(uint32_t element)
    {
        return element / 8 * 32 + element % 2 * 16 + element % 8 / 2 * BITS;
    }

    static DEVICE_INLINE float value(uint32_t bits, float scale)
    {
        return scale * (float)((int)bits - 8);
    }

    static DEVICE_INLINE WeightFragment<FORM> decode(const uint32_t *words, uint32_t scales,
                                                     uint32_t step)
    {
        constexpr uint32_t SIXTEENTHS = 0x2c002c00, MINUS_72 = 0xd480d480;
        uint32_t levels[4];
        UNROLL
        for (uint32_t i = 0; i < 2; i++) {
            const uint32_t word = words[step] >> (8 * i);
            const uint32_t low = lop3<LOP3_AND_OR>(word, 0x000f000f, F16_PAIR_1024);
            const uint32_t high = lop3<LOP3_AND_OR>(word, 0x00f000f0, F16_PAIR_1024);
            levels[2 * i] = sub_f16x2(low, F16_PAIR_1024 + 0x00080008);
            /* (1024 + 16 n) / 16 - 72 = n - 8, which saves a shift. */
            levels[2 * i + 1] = fma_f16x2(high, SIXTEENTHS, MINUS_72);
        }
        return scale_levels(levels, scales);
    }
};

struct Fp8Weights : WeightsBase<8, FP8_SCALE_BYTES, Form::F16> {
    static DEVICE_INLINE uint32_t host_bit(uint32_t row, uint32_t column)
    {
        return ((column / 2 * TILE_ROWS + row) * 2 + column % 2) * BITS;
    }

    /* The two elements of a pair lie 16 bits apart, so that one mask takes both. */
    static DEVICE_INLINE uint32_t device_bit(uint32_t element)
    {
        return element / 4 * 32 + element % 2 * 16 + element % 4 / 2 * BITS;
    }

    /* Bytes 1 and 3 of a word as F16, which divides them by FP8_F16_FACTOR. */
    static DEVICE_INLINE uint32_t widen(uint32_t word)
    {
        return (word & 0x80008000U) | (word >> 1 & 0x3f803f80U);
    }

    static DEVICE_INLINE float value(uint32_t bits, float scale)
    {
        return scale * (unpack_f16(widen(bits << 8)).x * FP8_F16_FACTOR);
    }

    static DEVICE_INLINE uint32_t scale_pair(const uint32_t *words)
    {
        return pack_f16(bit_cast<float>(words[0]) * FP8_F16_FACTOR,
                        bit_cast<float>(words[1]) * FP8_F16_FACTOR);
    }

    static DEVICE_INLINE WeightFragment<FORM> decode(const uint32_t *words, uint32_t scales,
                                                     uint32_t step)
    {
        const uint32_t first = words[2 * step], second = words[2 * step + 1];
        const uint32_t levels[4] = {widen(first << 8), widen(first), widen(second << 8),
                                    widen(second)};
        return scale_levels(levels, scales);
    }
};

/* These two give byte offsets in a block. */
template <typename Weights> DEVICE_INLINE uint32_t word_offset(uint32_t lane, uint32_t word)
{
    return Weights::SCALE_BYTES + (word / 4 * WARP_LANES + lane) * 16 + word % 4 * 4;
}

template <typename Weights> DEVICE_INLINE uint32_t scales_offset(uint32_t lane, uint32_t half)
{
    return (lane / 4 * TILE_HALVES + half) * Weights::SCALE_WORDS * 4;
}

/* What one lane holds of one or both halves of a block, still packed. */
template <typename Weights, uint32_t HALVES> struct PackedWeights {
    uint32_t words[HALVES * Weights::HALF_WORDS];
    uint32_t scales[HALVES * (Weights::SCALE_WORDS > 1 ? Weights::SCALE_WORDS : 1)];
};

template <bool STREAMING, typename T>
DEVICE_INLINE void load_words(uint32_t *words, const char *address)
{
    T loaded;
    if constexpr (STREAMING)
        loaded = load_streaming((const T *)address);
    else
        loaded = *(const T *)address;
    memcpy(words, &loaded, sizeof loaded);
}

/* The block is in global memory when STREAMING, and otherwise in shared memory. */
template <typename Weights, uint32_t HALVES, bool STREAMING>
DEVICE_INLINE PackedWeights<Weights, HALVES> load_packed(const char *block, uint32_t first_half)
{
    constexpr uint32_t WORDS = HALVES * Weights::HALF_WORDS;
    PackedWeights<Weights, HALVES> packed = {};
    const char *first =
        block + word_offset<Weights>(lane_index(), first_half * Weights::HALF_WORDS);
    if constexpr (WORDS == 2) {
        load_words<STREAMING, uint2>(packed.words, first);
    } else {
        static_assert(WORDS % 4 == 0, "a lane's words must fill its loads");
        UNROLL
        for (uint32_t i = 0; i < WORDS / 4; i++)
            load_words<STREAMING, uint4>(packed.words + 4 * i, first + i * WARP_LANES * 16);
    }
    const char *scales = block + scales_offset<Weights>(lane_index(), first_half);
    if constexpr (HALVES * Weights::SCALE_WORDS == 4)
        load_words<STREAMING, uint4>(packed.scales, scales);
    else if constexpr (HALVES * Weights::SCALE_WORDS == 2)
        load_words<STREAMING, uint2>(packed.scales, scales);
    else if constexpr (HALVES * Weights::SCALE_WORDS == 1)
        load_words<STREAMING, uint32_t>(packed.scales, scales);
    return packed;
}

template <typename Weights, uint32_t HALVES>
DEVICE_INLINE WeightFragment<Weights::FORM> decode(const PackedWeights<Weights, HALVES> &packed,
                                                   uint32_t half, uint32_t step)
{
    return Weights::decode(packed.words + half * Weights::HALF_WORDS,
                           Weights::scale_pair(packed.scales + half * Weights::SCALE_WORDS), step);
}

struct Coding;

/* Gives the fragments of one PackedWeights after another. */
template <typename Weights, uint32_t HALVES> struct Decoder {
    PackedWeights<Weights, HALVES> packed;

    DEVICE_INLINE void start(const PackedWeights<Weights, HALVES> &block, const Coding &)
    {
        packed = block;
    }

    DEVICE_INLINE WeightFragment<Weights::FORM> fragment(const Coding &, uint32_t half,
                                                         uint32_t step) const
    {
        return decode(packed, half, step);
    }
};
