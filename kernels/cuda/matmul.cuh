/* matmul.cuh: the arguments and the arithmetic that the two matmul kernels share.
 *
 * Both give an output the same bits, because both compute it like this. The blocks of a row are
 * padded with zeros to whole runs, and cut into parts. A part's sum starts at zero, and takes
 * multiply_step() for each step of each block, in ascending order. The parts are added to zero in
 * ascending order, and finish() is applied. */
#pragma once

#include "base/macros.h"
#include "kernels/cuda/exact_math.cuh"
#include "kernels/cuda/layouts.cuh"

constexpr uint32_t RUN_COLUMNS = CUDA_RUN_COLUMNS;
constexpr uint32_t RUN_BLOCKS = RUN_COLUMNS / BLOCK_COLUMNS;
constexpr uint32_t MAX_PARTS = 16;
constexpr uint32_t GROUP_TOKENS = 8;  /* The columns of mma's B operand. */
constexpr uint32_t TOKEN_VECTORS = 4; /* The 16-byte vectors in one token's plane of a block. */
constexpr uint32_t MAX_STREAM_TOKENS = 2 * GROUP_TOKENS;

/* A row of floats is one part: its chain of mma outruns memory, and a second set of sums would
 * halve the tile that a warp holds in prefill. Quantised rows arrive too fast for one chain. */
template <typename Weights> constexpr bool HAS_PARTS = Weights::BITS < 16;

/* The most tokens that the streaming kernel takes. Float scales leave registers for one group. */
template <typename Weights>
constexpr uint32_t STREAM_TOKENS = HAS_PARTS<Weights> ? MAX_STREAM_TOKENS : 0;
template <> inline constexpr uint32_t STREAM_TOKENS<Fp8Weights> = GROUP_TOKENS;

/* Activations before prepare_row(). */
struct RawInputs {
    const float *values;
    const float *norm_weight;
    const float *norm_bias;
    const uint32_t *places; /* As cuda_column_places() gives them. */
    uint32_t stride;
    uint32_t columns;
    uint32_t norm_kind;
    float epsilon;
};

/* And after it. A token's inputs are its vectors' numbers times its scale. */
struct Inputs {
    uint4 *vectors; /* [block][plane][token][TOKEN_VECTORS], in whole runs. */
    float *scales;
};

/* The chosen tiles of one matrix. Pointers and counts start at the first of them. */
struct Target {
    const char *weights;
    const float *bias;
    float *out;
    uint32_t out_stride;
    uint32_t tile_count;
    uint32_t real_rows;  /* Those after these are padding. */
    uint32_t first_unit; /* A kernel shares out its targets' tiles in units of its own size. */
};

enum Store : uint32_t {
    STORE_SET,
    STORE_ADD,
    STORE_MULTIPLY
};

/* One launch: targets of one layout. When gated, targets[1] holds the factors of targets[0]. */
struct Product {
    Target targets[MATMUL_MAX_OUTPUTS];
    Inputs inputs;
    uint32_t tokens;
    uint32_t block_count;
    uint32_t part_blocks; /* Whole runs. */
    uint32_t activation;
    uint32_t gated;
    uint32_t store;
    Coding coding;
};

/* Numbers the targets' units of `unit_tiles` tiles, and returns how many there are. */
inline uint32_t number_units(Product *product, uint32_t unit_tiles)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < MATMUL_MAX_OUTPUTS; i++) {
        product->targets[i].first_unit = count;
        if (i == 0 || !product->gated)
            count += DIV_UP(product->targets[i].tile_count, unit_tiles);
    }
    return count;
}

/* Any layout, and any number of tokens. */
void launch_tiled(struct cuda_queue *queue, enum layout layout, Product product);

/* A product whose tokens are consecutive slots of sorted routes, each for its own expert. */
struct ExpertProduct {
    const struct cuda_experts *experts;
    const char *const *addresses; /* Of the first target's matrices. Its factors' follow. */
    uint32_t first_slot;
    size_t skipped_bytes; /* Of each matrix, before the target's first tile. */
};

/* The targets' own `weights` are not used. Each result has the bits of launch_tiled()'s. */
void launch_grouped(struct cuda_queue *queue, enum layout layout, Product product,
                    const ExpertProduct &grouped);

/* Up to the layout's STREAM_TOKENS. Given `raw`, which stream_can_prepare() must allow, the kernel
 * prepares its own inputs. Only that of a coded layout follows raw->places. */
void launch_stream(struct cuda_queue *queue, enum layout layout, Product product,
                   const RawInputs *raw);
bool stream_can_prepare(const Product &product);

DEVICE_INLINE size_t target_index(const Product &product, uint32_t unit)
{
    static_assert(MATMUL_MAX_OUTPUTS == 3, "there are two boundaries");
    return (size_t)(unit >= product.targets[1].first_unit) +
           (unit >= product.targets[2].first_unit);
}

DEVICE_INLINE const Target &target_of(const Product &product, uint32_t unit)
{
    return product.targets[target_index(product, unit)];
}

template <typename Weights>
DEVICE_INLINE const char *tile_address(const Product &product, const char *weights, uint32_t tile)
{
    if constexpr (Weights::CODED)
        return weights + (size_t)tile * product.coding.tile_bytes;
    else
        return weights + (size_t)tile * product.block_count * Weights::BLOCK_BYTES;
}

/* What multiplies the sums of each row of a tile; or nullptr, for 1. */
template <typename Weights>
DEVICE_INLINE const float *row_scales_of(const Product &product, const char *tile)
{
    if constexpr (Weights::CODED) {
        if (Weights::has(product.coding, ROW_SCALES))
            return (const float *)(tile + product.coding.row_scales_offset);
    }
    return nullptr;
}

DEVICE_INLINE float row_scale(const float *row_scales, uint32_t row)
{
    return row_scales != nullptr ? row_scales[row % TILE_ROWS] : 1.0F;
}

/* Which vector of a token's inputs this lane multiplies as that block. */
struct InputPlace {
    uint32_t block, vector;
};

template <typename Weights> DEVICE_INLINE InputPlace input_place(uint32_t block)
{
    const uint32_t t = lane_index() % 4;
    if constexpr (Weights::CODED)
        return {block / SLICE_BLOCKS * SLICE_BLOCKS + t / 2,
                t % 2 * 2 + lane_octet(t, block % SLICE_BLOCKS)};
    else
        return {block, t};
}

struct Quad {
    float at[4];
};

DEVICE_INLINE Quad load_quad(const float *address)
{
    return bit_cast<Quad>(*(const float4 *)address);
}

DEVICE_INLINE void store_quad(float *address, const Quad &quad)
{
    *(float4 *)address = bit_cast<float4>(quad);
}

/* Eight tokens by the 32 columns of a block. */
template <Form FORM> struct InputFragment {
    uint4 planes[PLANES<FORM>];
};

template <Form FORM>
DEVICE_INLINE void multiply_step(float (&sums)[4], const WeightFragment<FORM> &weights,
                                 const InputFragment<FORM> &inputs, uint32_t step)
{
    const auto multiply = [&](uint32_t weight_plane, uint32_t input_plane) {
        const uint4 &vector = inputs.planes[input_plane];
        const uint32_t b0 = step == 0 ? vector.x : vector.z, b1 = step == 0 ? vector.y : vector.w;
        if constexpr (FORM == Form::F16)
            mma_f16(sums, weights.planes[weight_plane], b0, b1);
        else
            mma_bf16(sums, weights.planes[weight_plane], b0, b1);
    };
    if constexpr (FORM == Form::BF16_PAIR) {
        multiply(1, 0);
        multiply(0, 1);
    }
    multiply(0, 0);
}

/* Writes a warp's sums for one half and one group to a table of [token][row]. With a stride of 4
 * modulo 16, each store takes every bank once. */
DEVICE_INLINE void spread_sums(float *table, uint32_t stride, const float (&sums)[4])
{
    float *mine = table + lane_index() % 4 * 2 * stride + lane_index() / 4;
    mine[0] = sums[0];
    mine[stride] = sums[1];
    mine[8] = sums[2];
    mine[stride + 8] = sums[3];
}

/* Adding -0 changes nothing, not even a zero's sign. */
DEVICE_INLINE float bias_of(const Target &target, uint32_t row)
{
    return target.bias != nullptr ? target.bias[row] : -0.0F;
}

DEVICE_INLINE float finish(float sum, float input_scale, float bias, uint32_t activation)
{
    const float x = fmaf(sum, input_scale, bias);
    if (activation == ACTIVATION_NONE)
        return x;
    const float exponent =
        activation == ACTIVATION_SILU ? -x : x * fmaf(x * x, GELU_CUBIC, GELU_LINEAR);
    return x / (1.0F + device_expf(exponent));
}

/* What an output becomes. Padding is zero, even in the row of a token that holds a NaN. */
DEVICE_INLINE float stored(uint32_t store, float old, float value, bool real)
{
    const float result = store == STORE_ADD ? old + value : old * value;
    return !real ? 0.0F : store == STORE_SET ? value : result;
}
