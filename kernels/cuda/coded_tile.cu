/* coded_tile.cu: turns a pack's tiles into those of coded_tile.cuh. It runs once for each weight,
 * so one pair of kernels serves every layout. */
#include "kernels/cuda/coded_tile.cuh"

#include "base/macros.h"

extern "C" {
#include "kernels/codebooks.h"
#include "kernels/layout_form.h"
#include "kernels/weight_group.h"
}

namespace
{

constexpr uint32_t CODES_THREADS = TILE_HALVES * WARP_LANES;
constexpr uint32_t FACTORS_WARPS = 8;

/* A row's largest scale is brought between 2 to this power and the next. Then no level of 8 bits
 * makes it overflow F16, and scales a million times smaller keep all of F16's precision. */
constexpr int SCALE_EXPONENT = 6;

/* What layout_form.h says of a layout, as the device needs it. */
struct PackForm {
    uint32_t tile_bytes, block_count;
    uint32_t span_blocks, span_bytes, header_bytes;
    uint32_t low_bits, paired, scale_type;
    uint32_t second_offset; /* In a header: of the mins, or of the zeros. */
    uint32_t subs_offset;
};

struct ArrangeArguments {
    const char *packed;
    char *out;
    PackForm form;
    Coding coding;
};

PackForm pack_form_of(enum layout layout, uint32_t columns)
{
    const struct layout_form form = layout_form_of(layout);
    return {
        (uint32_t)layout_tile_bytes(layout, columns),
        DIV_UP(columns, BLOCK_COLUMNS),
        form_span_blocks(form),
        form_span_bytes(form),
        form_header_bytes(form),
        form.low_bits,
        form.paired,
        (uint32_t)form.scale_type,
        form.has_zeros ? form_zeros_offset(form) : form_mins_offset(form),
        form_subs_offset(form),
    };
}

DEVICE_INLINE const uint8_t *header_of(const ArrangeArguments &arguments, uint32_t block)
{
    const PackForm &form = arguments.form;
    return (const uint8_t *)arguments.packed + (size_t)blockIdx.x * form.tile_bytes +
           block / form.span_blocks * form.span_bytes;
}

DEVICE_INLINE uint32_t read_plane(const uint8_t *plane, uint32_t bits, uint32_t row, uint32_t place)
{
    const uint32_t bit = place / 4 * bits;
    return plane[(bit / 8 * TILE_ROWS + row) * 4 + place % 4] >> bit % 8 & ((1U << bits) - 1);
}

DEVICE_INLINE uint32_t read_code(const ArrangeArguments &arguments, const uint8_t *block,
                                 uint32_t row, uint32_t column)
{
    const PackForm &form = arguments.form;
    if (arguments.coding.codes == Codes::FP8)
        return block[Fp8Weights::host_bit(row, column) / 8];
    const uint32_t place =
        form.paired ? column % HALF_COLUMNS / 2 * 4 + column / HALF_COLUMNS * 2 + column % 2
                    : column;
    const uint32_t low = read_plane(block, form.low_bits, row, place);
    const uint32_t high_bits = arguments.coding.bits - form.low_bits;
    if (high_bits == 0)
        return low;
    return low | read_plane(block + form.low_bits * PLANE_WORD_BYTES, high_bits, row, place)
                     << form.low_bits;
}

/* A block for each slice, and a warp for each half of it. Shared memory is words[word][thread]. */
__global__ void __launch_bounds__(CODES_THREADS)
    arrange_codes(const __grid_constant__ ArrangeArguments arguments)
{
    const PackForm &form = arguments.form;
    const Coding &coding = arguments.coding;
    const uint32_t half = warp_index(), lane = lane_index(), bits = coding.bits;
    uint32_t *words = shared_memory<uint32_t>() + threadIdx.x;
    for (uint32_t word = 0; word < bits; word++)
        words[word * CODES_THREADS] = 0;

    const uint32_t block = blockIdx.y * SLICE_BLOCKS + lane % 4 / 2;
    const uint8_t *packed = header_of(arguments, block) + form.header_bytes +
                            block % form.span_blocks * bits * PLANE_WORD_BYTES;
    NO_UNROLL
    for (uint32_t element = 0; element < 2 * SLICE_PAIRS; element++) {
        const uint32_t row = row_of(half, lane, element);
        const uint32_t column = lane % 2 * LANE_COLUMNS +
                                lane_octet(lane, element / LANE_ELEMENTS) * 8 +
                                column_of(0, element % LANE_ELEMENTS);
        const uint32_t code =
            block < form.block_count ? read_code(arguments, packed, row, column) : coding.zero;
        for_each_piece(coding, element, [&](uint32_t bit, CodePiece piece) {
            words[piece.first / 32 * CODES_THREADS] |= (code >> bit & ((1U << piece.count) - 1))
                                                       << piece.first % 32;
        });
    }
    char *slice = arguments.out + (size_t)blockIdx.x * coding.tile_bytes +
                  blockIdx.y * slice_code_bytes(bits);
    for (uint32_t word = 0; word < bits; word++)
        *(uint32_t *)(slice + code_word_offset(bits, half, lane, word)) =
            words[word * CODES_THREADS];
}

/* This and the next two take the row of this lane. */
DEVICE_INLINE float read_scale(const ArrangeArguments &arguments, uint32_t column)
{
    const uint8_t *header = header_of(arguments, column / BLOCK_COLUMNS);
    const uint32_t index = column % BLOCK_COLUMNS / HALF_COLUMNS * TILE_ROWS + lane_index();
    if (arguments.form.scale_type == LAYOUT_F32)
        return ((const float *)header)[index];
    const uint32_t bits = ((const uint16_t *)header)[index];
    return (arguments.form.scale_type == LAYOUT_F16 ? unpack_f16(bits) : unpack_bf16(bits)).x;
}

DEVICE_INLINE void read_group(const ArrangeArguments &arguments, uint32_t column, float inverse,
                              uint16_t (&planes)[2])
{
    const uint32_t features = arguments.coding.features;
    const float scale = read_scale(arguments, column) * inverse;
    const uint32_t bits = bit_cast<uint32_t>(scale);
    planes[0] = (uint16_t)(features & WIDE_SCALES ? bits >> 16 : pack_f16(scale, 0.0F));
    planes[1] = (uint16_t)bits;
    if (features & MINS) {
        const uint8_t *mins =
            header_of(arguments, column / BLOCK_COLUMNS) + arguments.form.second_offset;
        planes[1] = ((const uint16_t *)mins)[lane_index()] ^ (features & SUB_SCALES ? 0x8000 : 0);
    }
}

DEVICE_INLINE void read_subgroup(const ArrangeArguments &arguments, uint32_t column,
                                 uint8_t (&planes)[2])
{
    const Coding &coding = arguments.coding;
    const uint8_t *row = header_of(arguments, column / BLOCK_COLUMNS) + lane_index() * 2;
    if (coding.features & ZERO_POINTS) {
        planes[0] = row[arguments.form.second_offset + column / HALF_COLUMNS % 2];
        return;
    }
    const uint32_t plane_count = coding.subgroups.entry_bytes / SUBGROUP_PLANE_BYTES;
    const uint32_t index =
        (column % MAX_GROUP_COLUMNS >> coding.subgroups.column_shift) * plane_count;
    const uint8_t *bytes = row + arguments.form.subs_offset + index / 2 * ROW_PAIR_BYTES;
    planes[0] = (uint8_t)(bytes[index % 2] + (shares_byte(coding.bits) ? 0 : SUB_SCALE_BIAS));
    planes[1] = bytes[1];
}

/* Warps take turns at the entries. Those beyond the pack's blocks are zeros. */
template <typename Factor, typename Read>
DEVICE_INLINE void fill_array(const ArrangeArguments &arguments, const FactorArray &array,
                              Read read)
{
    char *tile = arguments.out + (size_t)blockIdx.x * arguments.coding.tile_bytes;
    const uint32_t packed_columns = arguments.form.block_count * BLOCK_COLUMNS;
    NO_UNROLL
    for (uint32_t column = warp_index() << array.column_shift;
         column < ROUND_UP(packed_columns, SLICE_COLUMNS);
         column += FACTORS_WARPS << array.column_shift) {
        Factor planes[2] = {};
        if (column < packed_columns)
            read(column, planes);
        Factor *entry = (Factor *)(tile + entry_offset(array, column)) + factor_index(lane_index());
        entry[0] = planes[0];
        if (array.entry_bytes > TILE_ROWS * sizeof(Factor))
            entry[TILE_ROWS] = planes[1];
    }
}

/* Of this lane's row scale. F16 scales are only ever raised, since lowering may round them. */
DEVICE_INLINE int find_row_exponent(const ArrangeArguments &arguments)
{
    uint32_t *shared = shared_memory<uint32_t>() + lane_index();
    const uint32_t shift = arguments.coding.groups.column_shift;
    uint32_t largest = 0;
    NO_UNROLL
    for (uint32_t column = warp_index() << shift;
         column < arguments.form.block_count * BLOCK_COLUMNS; column += FACTORS_WARPS << shift)
        largest = max(largest, bit_cast<uint32_t>(fabsf(read_scale(arguments, column))));
    shared[warp_index() * WARP_LANES] = largest;
    __syncthreads();
    for (uint32_t warp = 0; warp < FACTORS_WARPS; warp++)
        largest = max(largest, shared[warp * WARP_LANES]);
    const int exponent = max((int)(largest >> 23) - 127 - SCALE_EXPONENT, -126);
    return arguments.coding.features & WIDE_SCALES ? exponent : min(exponent, 0);
}

/* A block for each tile, and a lane for each row. */
__global__ void __launch_bounds__(FACTORS_WARPS *WARP_LANES)
    arrange_factors(const __grid_constant__ ArrangeArguments arguments)
{
    const Coding &coding = arguments.coding;
    const int exponent = coding.features & ROW_SCALES ? find_row_exponent(arguments) : 0;
    char *tile = arguments.out + (size_t)blockIdx.x * coding.tile_bytes;
    const float level_factor = coding.codes == Codes::FP8 ? FP8_F16_FACTOR : 1.0F;
    if (coding.features & ROW_SCALES && warp_index() == 0)
        ((float *)(tile + coding.row_scales_offset))[lane_index()] =
            power_of_two(exponent) * level_factor;
    fill_array<uint16_t>(arguments, coding.groups, [&](uint32_t column, uint16_t(&planes)[2]) {
        read_group(arguments, column, power_of_two(-exponent), planes);
    });
    if (coding.subgroups.entry_bytes != 0)
        fill_array<uint8_t>(arguments, coding.subgroups, [&](uint32_t column, uint8_t(&planes)[2]) {
            read_subgroup(arguments, column, planes);
        });
}

uint32_t features_of(const struct layout_form &form)
{
    return (form.scale_type != LAYOUT_F16) * WIDE_SCALES | form.has_min * MINS |
           (form.sub_columns != 0) * SUB_SCALES | form.has_zeros * ZERO_POINTS |
           form.has_parameters * ROW_SCALES;
}

/* Puts an array at the end of the tile. */
FactorArray add_array(Coding *coding, uint32_t columns, uint32_t entry_columns,
                      uint32_t entry_bytes)
{
    const FactorArray array = {coding->tile_bytes, (uint32_t)__builtin_ctz(entry_columns),
                               entry_bytes};
    coding->tile_bytes += DIV_UP(ROUND_UP(columns, SLICE_COLUMNS), entry_columns) * entry_bytes;
    return array;
}

void set_codebook(Coding *coding, const float *levels)
{
    coding->codes = Codes::INDICES;
    for (uint32_t i = 0; i < CODEBOOK_SIZE; i++) {
        const uint32_t level = f16_from_float(levels[i]);
        coding->codebook[0][i / 4] |= (level & 0xff) << i % 4 * 8;
        coding->codebook[1][i / 4] |= level >> 8 << i % 4 * 8;
    }
}

} // namespace

Coding coding_of(enum layout layout, uint32_t columns)
{
    Coding coding = {};
    if (!is_coded(layout))
        return coding;
    const struct layout_form form = layout_form_of(layout);
    coding.codes = layout_kind(layout) == LAYOUT_FP8 ? Codes::FP8 : Codes::INTEGERS;
    if (weight_group_codebook(layout) != NULL)
        set_codebook(&coding, weight_group_codebook(layout));
    coding.bits = form.low_bits + form.high_bits;
    coding.features = features_of(form);
    coding.zero = form.bias;

    const bool has_subs = form.sub_columns != 0;
    const uint32_t group_planes = form.has_min || form.scale_type == LAYOUT_F32 ? 2 : 1;
    const uint32_t subgroup_planes =
        (has_subs || form.has_zeros) + (has_subs && form.has_min && !shares_byte(coding.bits));
    coding.tile_bytes = DIV_UP(columns, SLICE_COLUMNS) * slice_code_bytes(coding.bits);
    coding.groups =
        add_array(&coding, columns, form.group_columns, group_planes * GROUP_PLANE_BYTES);
    coding.subgroups = add_array(&coding, columns, has_subs ? form.sub_columns : form.group_columns,
                                 subgroup_planes * SUBGROUP_PLANE_BYTES);
    coding.row_scales_offset = coding.tile_bytes;
    coding.tile_bytes += form.has_parameters * TILE_ROWS * (uint32_t)sizeof(float);
    return coding;
}

void arrange_coded_tiles(struct cuda_queue *queue, enum layout layout, uint32_t tile_count,
                         uint32_t columns, const void *packed, void *out)
{
    const ArrangeArguments arguments = {(const char *)packed, (char *)out,
                                        pack_form_of(layout, columns), coding_of(layout, columns)};
    launch(queue, "arrange_codes", arrange_codes, dim3(tile_count, DIV_UP(columns, SLICE_COLUMNS)),
           CODES_THREADS, slice_code_bytes(arguments.coding.bits), arguments);
    launch(queue, "arrange_factors", arrange_factors, tile_count, FACTORS_WARPS * WARP_LANES,
           FACTORS_WARPS * WARP_LANES * sizeof(uint32_t), arguments);
}
