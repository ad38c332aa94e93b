/* coded_weights.cuh: how the slices of coded_tile.cuh become tensor-core fragments.
 *
 *   weight = level x scale + offset, rounded once to F16
 *
 * The level of an integer is its code minus a zero point, and is exact. The scale and the offset
 * are a group's times a subgroup's, each rounded to F16. Kernels are compiled for each kind of
 * code, and learn the rest of a layout from its Coding. */
#pragma once

#include "base/macros.h"
#include "kernels/cuda/coded_tile.cuh"

/* Every layout with these codes has the features SURE, and some have those of POSSIBLE. */
template <Codes KIND, uint32_t CODE_BITS, uint32_t SURE, uint32_t POSSIBLE> struct CodedWeights {
    static constexpr bool CODED = true;
    static constexpr Form FORM = Form::F16;
    static constexpr Codes CODES = KIND;
    static constexpr uint32_t BITS = CODE_BITS;
    static constexpr uint32_t LOAD_BLOCKS = SLICE_BLOCKS;
    static constexpr uint32_t SURE_FEATURES = SURE, FEATURES = SURE | POSSIBLE;

    static constexpr uint32_t GROUP_PLANES = FEATURES & (MINS | WIDE_SCALES) ? 2 : 1;
    static constexpr uint32_t SUBGROUP_PLANES = !(FEATURES & (SUB_SCALES | ZERO_POINTS)) ? 0
                                                : FEATURES & MINS && !shares_byte(BITS)  ? 2
                                                                                         : 1;

    /* In shared memory, a slice's codes are followed by a copy of its factors for each t. */
    static constexpr uint32_t CODE_BYTES = slice_code_bytes(BITS);
    static constexpr uint32_t GROUP_BYTES = 4 * GROUP_PLANES * GROUP_PLANE_BYTES;
    static constexpr uint32_t FACTOR_BYTES =
        GROUP_BYTES + 4 * SUBGROUP_PLANES * SUBGROUP_PLANE_BYTES;
    static constexpr uint32_t BLOCK_BYTES = (CODE_BYTES + FACTOR_BYTES) / SLICE_BLOCKS;

    static DEVICE_INLINE bool has(const Coding &coding, Feature feature)
    {
        return (SURE & feature) != 0 || (POSSIBLE & feature & coding.features) != 0;
    }
};

constexpr uint32_t ANY_SCALES = WIDE_SCALES | ROW_SCALES;

using Int2Weights = CodedWeights<Codes::INTEGERS, 2, SUB_SCALES | MINS, 0>;
using Int3Weights = CodedWeights<Codes::INTEGERS, 3, SUB_SCALES, 0>;
using Int4Weights =
    CodedWeights<Codes::INTEGERS, 4, 0, SUB_SCALES | MINS | ZERO_POINTS | ANY_SCALES>;
using Int5Weights = CodedWeights<Codes::INTEGERS, 5, 0, SUB_SCALES | MINS>;
using Int6Weights = CodedWeights<Codes::INTEGERS, 6, SUB_SCALES, 0>;
using Int8Weights = CodedWeights<Codes::INTEGERS, 8, ROW_SCALES, ZERO_POINTS | WIDE_SCALES>;
using CodebookWeights = CodedWeights<Codes::INDICES, 4, 0, SUB_SCALES | ANY_SCALES>;
using GroupedFp8Weights = CodedWeights<Codes::FP8, 8, ROW_SCALES, WIDE_SCALES>;

/* What one lane holds of one or both halves of a slice. A plane that the layout lacks is zeros. */
template <Codes KIND, uint32_t BITS, uint32_t SURE, uint32_t POSSIBLE, uint32_t HALVES>
struct PackedWeights<CodedWeights<KIND, BITS, SURE, POSSIBLE>, HALVES> {
    uint32_t words[HALVES][BITS];
    uint32_t groups[2][HALVES];
    uint32_t subgroups[2]; /* Two bytes for each half. */
};

template <typename Weights, bool STREAMING>
DEVICE_INLINE void load_codes(uint32_t *words, const char *slice, uint32_t half)
{
    constexpr uint32_t BITS = Weights::BITS;
    const auto at = [&](uint32_t word) {
        return slice + code_word_offset(BITS, half, lane_index(), word);
    };
    UNROLL
    for (uint32_t word = 0; word + 4 <= BITS; word += 4)
        load_words<STREAMING, uint4>(words + word, at(word));
    if constexpr ((BITS & 2) != 0)
        load_words<STREAMING, uint2>(words + (BITS & ~3U), at(BITS & ~3U));
    if constexpr ((BITS & 1) != 0)
        load_words<STREAMING, uint32_t>(words + BITS - 1, at(BITS - 1));
}

template <typename Weights>
DEVICE_INLINE PackedWeights<Weights, TILE_HALVES> stream_slice(const Coding &coding,
                                                               const char *tile, uint32_t slice)
{
    PackedWeights<Weights, TILE_HALVES> packed = {};
    UNROLL
    for (uint32_t half = 0; half < TILE_HALVES; half++)
        load_codes<Weights, true>(packed.words[half], tile + slice * Weights::CODE_BYTES, half);
    const uint32_t column = slice * SLICE_COLUMNS + lane_index() % 4 * LANE_COLUMNS;
    const uint32_t g = lane_index() / 4;
    const char *group = tile + (entry_offset(coding.groups, column) + g * 8);
    load_words<true, uint2>(packed.groups[0], group);
    if (Weights::GROUP_PLANES == 2 && coding.groups.entry_bytes > GROUP_PLANE_BYTES)
        load_words<true, uint2>(packed.groups[1], group + GROUP_PLANE_BYTES);
    const char *subgroup = tile + (entry_offset(coding.subgroups, column) + g * 4);
    if (Weights::has(coding, SUB_SCALES) || Weights::has(coding, ZERO_POINTS))
        load_words<true, uint32_t>(&packed.subgroups[0], subgroup);
    if (Weights::SUBGROUP_PLANES == 2 && coding.subgroups.entry_bytes > SUBGROUP_PLANE_BYTES)
        load_words<true, uint32_t>(&packed.subgroups[1], subgroup + SUBGROUP_PLANE_BYTES);
    return packed;
}

/* From shared memory, where vector v of t's entries is vector 4v + t, to share out the banks. */
template <typename Weights, uint32_t HALVES>
DEVICE_INLINE PackedWeights<Weights, HALVES> load_slice(const char *slice, uint32_t first_half)
{
    PackedWeights<Weights, HALVES> packed = {};
    UNROLL
    for (uint32_t half = 0; half < HALVES; half++)
        load_codes<Weights, false>(packed.words[half], slice, first_half + half);
    const auto factors_at = [&](uint32_t offset) {
        return slice + Weights::CODE_BYTES + (offset / 16 * 4 + lane_index() % 4) * 16 +
               offset % 16;
    };
    const uint32_t pair = lane_index() / 4 * TILE_HALVES + first_half;
    UNROLL
    for (uint32_t plane = 0; plane < Weights::GROUP_PLANES; plane++) {
        const char *scales = factors_at(pair * 4) + 4 * plane * GROUP_PLANE_BYTES;
        if constexpr (HALVES == 2)
            load_words<false, uint2>(packed.groups[plane], scales);
        else
            load_words<false, uint32_t>(packed.groups[plane], scales);
    }
    UNROLL
    for (int plane = 0; plane < (int)Weights::SUBGROUP_PLANES; plane++) {
        const char *bytes =
            factors_at(pair * 2) + Weights::GROUP_BYTES + 4 * plane * SUBGROUP_PLANE_BYTES;
        packed.subgroups[plane] = HALVES == 2 ? *(const uint32_t *)bytes : *(const uint16_t *)bytes;
    }
    return packed;
}

constexpr uint32_t BOTH_SIDES = 0x00010001;

/* In the F16 pair 2^(10 - position), the fraction's bit at that position counts 1. */
DEVICE_INLINE constexpr uint32_t unit_at(uint32_t position)
{
    return F16_PAIR_1024 - (position << 10) * BOTH_SIDES;
}

/* A pair of codes that is made of spare bits. */
template <uint32_t BITS> DEVICE_INLINE uint32_t gather_spare(const uint32_t *words, uint32_t pair)
{
    uint32_t gathered = unit_at(0);
    UNROLL
    for (uint32_t bit = 0, done = 0; bit < BITS; bit++) {
        if (bit < done)
            continue;
        const CodePiece piece = code_piece(BITS, pair, bit);
        const uint32_t mask = (((1U << piece.count) - 1) << bit) * BOTH_SIDES;
        gathered =
            lop3<LOP3_AND_OR>(words[piece.first / 32] >> (piece.first % 32 - bit), mask, gathered);
        done += piece.count;
    }
    return gathered;
}

/* Looks up four indices, from that bit of `word` on, and gives two pairs of levels. */
DEVICE_INLINE void look_up(const Coding &coding, uint32_t word, uint32_t shift, uint32_t *levels)
{
    const uint32_t indices = (word & 0x77777777) >> shift;
    const uint32_t choices = lop3<LOP3_AND_OR>(word >> 1, 0x44444444, 0x32103210) >> shift;
    uint32_t bytes[2];
    UNROLL
    for (uint32_t i = 0; i < 2; i++) {
        const uint32_t *table = coding.codebook[i];
        bytes[i] = byte_permute(byte_permute(table[0], table[1], indices),
                                byte_permute(table[2], table[3], indices), choices);
    }
    levels[0] = byte_permute(bytes[0], bytes[1], 0x5140);
    levels[1] = byte_permute(bytes[0], bytes[1], 0x7362);
}

/* Works out a slice's factors once, for all its steps. They are pairs, of rows g and g + 8. */
template <Codes KIND, uint32_t BITS, uint32_t SURE, uint32_t POSSIBLE, uint32_t HALVES>
struct Decoder<CodedWeights<KIND, BITS, SURE, POSSIBLE>, HALVES> {
    using Weights = CodedWeights<KIND, BITS, SURE, POSSIBLE>;
    static constexpr uint32_t FIELDS = 16 / BITS;
    static constexpr uint32_t FRACTION_FIELDS = 10 / BITS; /* These need no shift between them. */

    PackedWeights<Weights, HALVES> packed;
    uint32_t scales[HALVES], offsets[HALVES];
    uint32_t zeros[HALVES][FRACTION_FIELDS]; /* Each plus its field's unit_at(). */

    /* A half's two bytes, each plus 1024. */
    static DEVICE_INLINE uint32_t widen_bytes(uint32_t word, uint32_t half)
    {
        return byte_permute(word, F16_PAIR_1024, half == 0 ? 0x5150 : 0x5352);
    }

    DEVICE_INLINE void apply_subgroup(uint32_t half)
    {
        constexpr bool SHARED = shares_byte(BITS);
        constexpr uint32_t BIAS = F16_PAIR_1024 + (SHARED ? 0 : SUB_SCALE_BIAS) * BOTH_SIDES;
        const uint32_t *words = packed.subgroups;
        const uint32_t sub_scales = SHARED ? words[0] & 0x0f0f0f0f : words[0];
        const uint32_t sub_mins = SHARED ? words[0] >> 4 & 0x0f0f0f0f : words[1];
        scales[half] = mul_f16x2(scales[half], sub_f16x2(widen_bytes(sub_scales, half), BIAS));
        if constexpr ((Weights::FEATURES & MINS) != 0)
            offsets[half] =
                mul_f16x2(offsets[half], sub_f16x2(widen_bytes(sub_mins, half), F16_PAIR_1024));
    }

    DEVICE_INLINE void find_zeros(const Coding &coding, uint32_t half)
    {
        UNROLL
        for (uint32_t field = 0; field < FRACTION_FIELDS; field++) {
            const uint32_t position = field * BITS;
            zeros[half][field] = unit_at(position) + (coding.zero << position) * BOTH_SIDES;
            if (!Weights::has(coding, ZERO_POINTS))
                continue;
            const uint32_t own = widen_bytes(packed.subgroups[0], half);
            /* 1024 - 2^(10 - position), whose fraction counts halves. */
            const uint32_t excess = F16_PAIR_1024 - (2048 >> position) * BOTH_SIDES;
            zeros[half][field] = field == 0 ? own : sub_f16x2(own, excess);
        }
    }

    DEVICE_INLINE void start(const PackedWeights<Weights, HALVES> &slice, const Coding &coding)
    {
        packed = slice;
        UNROLL
        for (uint32_t half = 0; half < HALVES; half++) {
            const uint32_t first = slice.groups[0][half], second = slice.groups[1][half];
            scales[half] = first;
            if (Weights::has(coding, WIDE_SCALES))
                scales[half] = pack_f16(bit_cast<float>(byte_permute(second, first, 0x5410)),
                                        bit_cast<float>(byte_permute(second, first, 0x7632)));
            offsets[half] = Weights::has(coding, MINS) ? second : 0;
            if (Weights::has(coding, SUB_SCALES))
                apply_subgroup(half);
            if constexpr (KIND == Codes::INTEGERS)
                find_zeros(coding, half);
        }
    }

    static DEVICE_INLINE uint32_t for_row(uint32_t factors, uint32_t pair)
    {
        return byte_permute(factors, 0, pair % 2 == 0 ? 0x1010 : 0x3232);
    }

    DEVICE_INLINE uint32_t integer_levels(uint32_t half, uint32_t pair) const
    {
        const uint32_t *words = packed.words[half];
        const bool whole = pair < FIELDS * BITS;
        const uint32_t field = whole ? pair % FIELDS % FRACTION_FIELDS : 0;
        uint32_t biased;
        if (BITS == 8)
            biased = byte_permute(words[pair / 2], F16_PAIR_1024, pair % 2 ? 0x5351 : 0x5250);
        else if (whole)
            biased = lop3<LOP3_AND_OR>(words[pair / FIELDS] >> (pair % FIELDS - field) * BITS,
                                       (((1U << BITS) - 1) << field * BITS) * BOTH_SIDES,
                                       unit_at(field * BITS));
        else
            biased = gather_spare<BITS>(words, pair);
        const uint32_t zero = zeros[half][field];
        return sub_f16x2(biased, Weights::FEATURES & ZERO_POINTS ? for_row(zero, pair) : zero);
    }

    DEVICE_INLINE WeightFragment<Form::F16> fragment(const Coding &coding, uint32_t half,
                                                     uint32_t step) const
    {
        WeightFragment<Form::F16> weights;
        uint32_t *levels = weights.planes[0];
        UNROLL
        for (uint32_t i = 0, pair = 4 * step; i < 4; i++, pair++) {
            if constexpr (KIND == Codes::INTEGERS)
                levels[i] = integer_levels(half, pair);
            else if constexpr (KIND == Codes::FP8)
                levels[i] = Fp8Weights::widen(packed.words[half][pair / 2] << (i % 2 ? 0 : 8));
            else if (i % 2 == 0)
                look_up(coding, packed.words[half][step], 8 * i, levels + i);
            const uint32_t scale = for_row(scales[half], i);
            levels[i] = Weights::FEATURES & MINS
                            ? fma_f16x2(levels[i], scale, for_row(offsets[half], i))
                            : mul_f16x2(levels[i], scale);
        }
        return weights;
    }
};
