/* weights.cu: puts weights in the device's order, and reads rows of an embedding back out of it. */
#include "base/macros.h"
#include "kernels/codebooks.h"
#include "kernels/cuda/layouts.cuh"

extern "C" {
#include "kernels/weight_group.h"
}

namespace
{

constexpr uint32_t ARRANGE_THREADS = TILE_HALVES * WARP_LANES;
constexpr uint32_t EMBED_THREADS = 256;

template <typename Weights> DEVICE_INLINE uint32_t element_at(uint32_t word, uint32_t bit)
{
    return (word >> bit % 32) & (0xffffffffU >> (32 - Weights::BITS));
}

struct ArrangeArguments {
    const char *packed;
    char *out;
};

/* One block of threads for each block of weights, and a warp for each half of it. */
template <typename Weights>
__global__ void __launch_bounds__(ARRANGE_THREADS) arrange(const ArrangeArguments arguments)
{
    const char *packed = arguments.packed + (size_t)blockIdx.x * Weights::BLOCK_BYTES;
    char *out = arguments.out + (size_t)blockIdx.x * Weights::BLOCK_BYTES;
    const uint32_t half = warp_index(), lane = lane_index();
    const uint32_t *host_words = (const uint32_t *)(packed + Weights::SCALE_BYTES);

    uint32_t words[Weights::HALF_WORDS] = {};
    UNROLL
    for (uint32_t element = 0; element < LANE_ELEMENTS; element++) {
        const uint32_t from =
            Weights::host_bit(row_of(half, lane, element), column_of(lane, element));
        const uint32_t to = Weights::device_bit(element);
        words[to / 32] |= element_at<Weights>(host_words[from / 32], from) << to % 32;
    }
    UNROLL
    for (uint32_t i = 0; i < Weights::HALF_WORDS; i++)
        *(uint32_t *)(out + word_offset<Weights>(lane, half * Weights::HALF_WORDS + i)) = words[i];

    char *pair = out + scales_offset<Weights>(lane, half);
    if (Weights::SCALE_WORDS == 1 && lane % 4 == 0) {
        const uint16_t *scales = (const uint16_t *)packed + row_of(half, lane, 0);
        *(uint32_t *)pair = scales[0] | (uint32_t)scales[8] << 16;
    } else if (Weights::SCALE_WORDS == 2 && lane % 4 == 0) {
        const uint32_t *scales = (const uint32_t *)packed + row_of(half, lane, 0);
        *(uint2 *)pair = make_uint2(scales[0], scales[8]);
    }
}

/* The reverse of row_of() and column_of(). */
DEVICE_INLINE uint32_t element_of(uint32_t row, uint32_t column)
{
    return column % 8 / 2 * 4 + row / 8 % 2 * 2 + column % 2;
}

template <typename Weights>
DEVICE_INLINE float weight_at(const char *block, uint32_t row, uint32_t column)
{
    const uint32_t half = row / HALF_ROWS, lower = row / 8 % 2;
    const uint32_t lane = row % 8 * 4 + column / 8;
    const uint32_t bit = Weights::device_bit(element_of(row, column));
    const uint32_t offset = word_offset<Weights>(lane, half * Weights::HALF_WORDS + bit / 32);
    float scale = 1.0F;
    if constexpr (Weights::SCALE_WORDS != 0) {
        const uint32_t *pair = (const uint32_t *)(block + scales_offset<Weights>(lane, half));
        scale = Weights::SCALE_WORDS == 1 ? unpack_f16(*pair >> 16 * lower).x
                                          : bit_cast<float>(pair[lower]);
    }
    return Weights::value(element_at<Weights>(*(const uint32_t *)(block + offset), bit), scale);
}

struct EmbedArguments {
    const char *table;
    const uint32_t *ids;
    const sample_result *fed;
    float *out;
    uint32_t block_count;
    uint32_t columns;
    uint32_t stride;
    uint32_t accumulate;
    uint32_t first_row;
    float scale;
    Coding coding;
    float codebook[CODEBOOK_SIZE]; /* The Coding's is rounded. */
};

DEVICE_INLINE uint32_t code_at(const Coding &coding, const char *tile, uint32_t row,
                               uint32_t column)
{
    const uint32_t lane = row % 8 * 4 + column % SLICE_COLUMNS / LANE_COLUMNS;
    const uint32_t element =
        lane_octet(lane, column / 8 % 2) * LANE_ELEMENTS + element_of(row, column);
    const char *slice = tile + column / SLICE_COLUMNS * slice_code_bytes(coding.bits);
    uint32_t code = 0;
    for_each_piece(coding, element, [&](uint32_t bit, CodePiece piece) {
        const uint32_t word =
            *(const uint32_t *)(slice + code_word_offset(coding.bits, row / HALF_ROWS, lane,
                                                         piece.first / 32));
        code |= (word >> piece.first % 32 & ((1U << piece.count) - 1)) << bit;
    });
    return code;
}

/* With the arithmetic of weight_group_values(). */
DEVICE_INLINE float coded_weight_at(const EmbedArguments &arguments, const char *tile, uint32_t row,
                                    uint32_t column)
{
    const Coding &coding = arguments.coding;
    const uint16_t *group =
        (const uint16_t *)(tile + entry_offset(coding.groups, column)) + factor_index(row);
    const uint8_t *subgroup =
        (const uint8_t *)tile + entry_offset(coding.subgroups, column) + factor_index(row);
    const uint32_t second = coding.groups.entry_bytes > GROUP_PLANE_BYTES ? group[TILE_ROWS] : 0;
    float scale = coding.features & WIDE_SCALES ? bit_cast<float>((uint32_t)group[0] << 16 | second)
                                                : unpack_f16(group[0]).x;
    float offset = unpack_f16(second).x;
    if (coding.features & ROW_SCALES)
        scale *= ((const float *)(tile + coding.row_scales_offset))[row];
    if (coding.features & SUB_SCALES) {
        const bool shared = shares_byte(coding.bits);
        scale *= (float)(shared ? subgroup[0] & 15 : subgroup[0] - (int)SUB_SCALE_BIAS);
        if (coding.features & MINS)
            offset *= (float)(shared ? subgroup[0] >> 4 : subgroup[TILE_ROWS]);
    }
    const uint32_t code = code_at(coding, tile, row, column);
    if (coding.codes == Codes::FP8)
        return scale * unpack_f16(Fp8Weights::widen(code << 8)).x;
    if (coding.codes == Codes::INDICES)
        return scale * arguments.codebook[code];
    const uint32_t zero = coding.features & ZERO_POINTS ? subgroup[0] : coding.zero;
    const float weight = scale * (float)((int)code - (int)zero);
    return coding.features & MINS ? weight + offset : weight;
}

/* One kernel reads them all. */
struct AnyCodedWeights {
    static constexpr bool CODED = true;
};

template <typename Weights>
DEVICE_INLINE float table_at(const EmbedArguments &arguments, uint32_t id, uint32_t column)
{
    const size_t tile = id / TILE_ROWS;
    if constexpr (Weights::CODED) {
        return coded_weight_at(arguments, arguments.table + tile * arguments.coding.tile_bytes,
                               id % TILE_ROWS, column);
    } else {
        const size_t block = tile * arguments.block_count + column / BLOCK_COLUMNS;
        return weight_at<Weights>(arguments.table + block * Weights::BLOCK_BYTES, id % TILE_ROWS,
                                  column % BLOCK_COLUMNS);
    }
}

template <typename Weights>
__global__ void __launch_bounds__(EMBED_THREADS)
    embed(const __grid_constant__ EmbedArguments arguments)
{
    const uint32_t column = blockIdx.y * EMBED_THREADS + threadIdx.x;
    if (column >= arguments.stride)
        return;
    float *out = arguments.out + (size_t)blockIdx.x * arguments.stride + column;
    if (column >= arguments.columns) {
        *out = 0.0F;
        return;
    }
    const uint32_t given = arguments.ids[blockIdx.x];
    const uint32_t token = given & TOKEN_FED ? arguments.fed[given - TOKEN_FED].token : given;
    const float value =
        arguments.scale * table_at<Weights>(arguments, token - arguments.first_row, column);
    *out = arguments.accumulate ? *out + value : value;
}

} // namespace

size_t cuda_tile_bytes(enum layout layout, uint32_t columns)
{
    return is_coded(layout) ? coding_of(layout, columns).tile_bytes
                            : layout_tile_bytes(layout, columns);
}

void cuda_arrange_tiles(struct cuda_queue *queue, enum layout layout, uint32_t tile_count,
                        uint32_t columns, const void *packed, void *out)
{
    const size_t block_count = (size_t)tile_count * DIV_UP(columns, BLOCK_COLUMNS);
    assert(block_count <= INT32_MAX);
    if (block_count == 0)
        return;
    if (is_coded(layout))
        return arrange_coded_tiles(queue, layout, tile_count, columns, packed, out);
    with_block_layout(layout, [&](auto weights) {
        launch(queue, "arrange", arrange<decltype(weights)>, (uint32_t)block_count, ARRANGE_THREADS,
               0, ArrangeArguments{(const char *)packed, (char *)out});
    });
}

void cuda_embed(struct cuda_queue *queue, const struct embed_op *op, const uint32_t *device_ids)
{
    if (op->rows == 0)
        return;
    const enum layout layout = op->table.layout;
    assert(cuda_column_places(op->table.buffer) == NULL);
    EmbedArguments arguments = {
        (const char *)cuda_address(op->table.buffer),
        device_ids,
        op->fed != NULL ? (const sample_result *)cuda_address(op->fed) : nullptr,
        (float *)cuda_address(op->out.buffer) + (size_t)op->first_out_row * op->out.stride,
        DIV_UP(op->table.columns, BLOCK_COLUMNS),
        op->table.columns,
        op->out.stride,
        op->accumulate,
        op->table.first_row,
        op->scale != 0.0F ? op->scale : 1.0F,
        coding_of(layout, op->table.columns),
        {},
    };
    if (weight_group_codebook(layout) != NULL)
        memcpy(arguments.codebook, weight_group_codebook(layout), sizeof arguments.codebook);
    const dim3 grid(op->rows, DIV_UP(op->out.stride, EMBED_THREADS));
    if (is_coded(layout))
        return launch(queue, "embed", embed<AnyCodedWeights>, grid, EMBED_THREADS, 0, arguments);
    with_block_layout(layout, [&](auto weights) {
        launch(queue, "embed", embed<decltype(weights)>, grid, EMBED_THREADS, 0, arguments);
    });
}
