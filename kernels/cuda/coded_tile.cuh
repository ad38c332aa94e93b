/* coded_tile.cuh: the one form in which every layout but the first six lies on the device.
 *
 * A tile is cut into slices of 64 columns. Lane 4g + t has columns 16t to 16t + 15 of rows g and
 * g + 8 of each half, so it needs just one set of factors for each of its rows, in any layout. A
 * tile is four arrays, of which a layout may lack the last two:
 *
 *   codes       [slice][half][the lanes' words, in loads of 16, 8 and 4 bytes]
 *   groups      16-bit scale[row], and perhaps second[row]: the F16 offset that sub-mins multiply,
 *               or the low bits of an F32 scale
 *   subgroups   byte[row], and perhaps sub_min[row]. The byte is a zero point, or a sub-scale plus
 *               128, or with 2-bit codes a sub-scale below a sub-min, in four bits each
 *   row scales  a float power of two for each row, by which its groups' scales were divided;
 *               for FP8, times FP8_F16_FACTOR
 *
 * In groups and subgroups, rows lie as [g][half][row g, row g + 8]. */
#pragma once

#include "kernels/cuda/weights.cuh"

constexpr uint32_t SLICE_BLOCKS = 2;
constexpr uint32_t SLICE_COLUMNS = SLICE_BLOCKS * BLOCK_COLUMNS;
constexpr uint32_t SLICE_PAIRS = SLICE_BLOCKS * LANE_ELEMENTS / 2; /* Of one lane and one half. */
constexpr uint32_t LANE_COLUMNS = SLICE_COLUMNS / 4;
constexpr uint32_t GROUP_PLANE_BYTES = TILE_ROWS * 2;
constexpr uint32_t SUBGROUP_PLANE_BYTES = TILE_ROWS;
constexpr uint32_t SUB_SCALE_BIAS = 128;

enum class Codes : uint32_t {
    INTEGERS,
    INDICES, /* Into a codebook. */
    FP8
};

/* What a layout has besides codes and F16 scales. */
enum Feature : uint32_t {
    WIDE_SCALES = 1, /* BF16 or F32, in place of F16. */
    MINS = 2,
    SUB_SCALES = 4, /* With MINS, sub-mins too. */
    ZERO_POINTS = 8,
    ROW_SCALES = 16,
};

/* Where a tile keeps the factors of its groups, or of its subgroups. */
struct FactorArray {
    uint32_t offset;
    uint32_t column_shift; /* An entry serves 2 to this power of columns. */
    uint32_t entry_bytes;  /* Of no, one or two planes. */
};

/* All that kernels are told of a layout at run time. It is the same for every thread. */
struct Coding {
    FactorArray groups, subgroups;
    uint32_t row_scales_offset;
    uint32_t tile_bytes;
    Codes codes;
    uint32_t bits; /* Of a code. */
    uint32_t features;
    uint32_t zero;           /* Without ZERO_POINTS. */
    uint32_t codebook[2][4]; /* The low bytes of 16 F16 levels, and their high bytes. */
};

inline bool is_coded(enum layout layout)
{
    return layout > LAYOUT_FP8;
}

Coding coding_of(enum layout layout, uint32_t columns); /* Zeros unless it is coded. */

/* As cuda_arrange_tiles(). */
void arrange_coded_tiles(struct cuda_queue *queue, enum layout layout, uint32_t tile_count,
                         uint32_t columns, const void *packed, void *out);

__host__ DEVICE_INLINE constexpr uint32_t slice_code_bytes(uint32_t bits)
{
    return TILE_ROWS * SLICE_COLUMNS * bits / 8;
}

/* Whether a sub-scale and its sub-min do. */
__host__ DEVICE_INLINE constexpr bool shares_byte(uint32_t bits)
{
    return bits == 2;
}

DEVICE_INLINE uint32_t entry_offset(const FactorArray &array, uint32_t column)
{
    return array.offset + (column >> array.column_shift) * array.entry_bytes;
}

/* A row's index in a plane of factors. */
DEVICE_INLINE uint32_t factor_index(uint32_t row)
{
    return row % 8 * 4 + row / 8;
}

/* Which eight of its columns a lane takes for the slice's first or second block of mma. Half of the
 * lanes swap them, so that the inputs that they load together lie in different banks. */
DEVICE_INLINE uint32_t lane_octet(uint32_t lane, uint32_t block)
{
    return block ^ (lane / 2 % 2);
}

/* Of one of a lane's `bits` words of one half, in a slice. */
DEVICE_INLINE uint32_t code_word_offset(uint32_t bits, uint32_t half, uint32_t lane, uint32_t word)
{
    const uint32_t load_words = word < (bits & ~3U) ? 4 : word < (bits & ~1U) ? 2 : 1;
    const uint32_t first = word / load_words * load_words;
    return ((half * bits + first) * WARP_LANES + lane * load_words + word - first) * 4;
}

/* Consecutive bits among those words. */
struct CodePiece {
    uint32_t first, count;
};

/* Where the first code of a pair lies, from that bit of it on. Pairs are numbered as the registers
 * of mma's A operand, step after step. The second code lies 16 bits higher, so that one mask takes
 * both. The last pairs are made of the bits that whole codes leave over at the top of each 16. */
DEVICE_INLINE CodePiece code_piece(uint32_t bits, uint32_t pair, uint32_t bit)
{
    const uint32_t fields = 16 / bits, spare = 16 % bits;
    if (spare == 0 || pair < fields * bits)
        return {pair / fields * 32 + pair % fields * bits + bit, bits - bit};
    const uint32_t index = (pair - fields * bits) * bits + bit;
    return {index / spare * 32 + fields * bits + index % spare,
            min(spare - index % spare, bits - bit)};
}

/* Calls visit(bit, piece) for the pieces of any code. Elements are numbered as in row_of(). Indices
 * into a codebook simply lie in order, as byte_permute() takes them. */
template <typename Visit>
DEVICE_INLINE void for_each_piece(const Coding &coding, uint32_t element, Visit visit)
{
    if (coding.codes == Codes::INDICES)
        return visit(0, CodePiece{element * coding.bits, coding.bits});
    for (uint32_t bit = 0; bit < coding.bits;) {
        const CodePiece piece = code_piece(coding.bits, element / 2, bit);
        visit(bit, CodePiece{piece.first + element % 2 * 16, piece.count});
        bit += piece.count;
    }
}
