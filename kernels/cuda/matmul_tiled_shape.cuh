/* matmul_tiled_shape.cuh: how the tiled matmul divides its work among blocks and warps. */
#pragma once

#include "kernels/cuda/matmul.cuh"

constexpr uint32_t MAX_STAGES = 8;

/* A block has TILES x TOKENS, and each warp HALVES x GROUPS. */
template <typename BlockWeights, uint32_t BLOCK_TILES, uint32_t BLOCK_TOKENS, uint32_t WARP_HALVES,
          uint32_t WARP_GROUPS, uint32_t MIN_STAGES>
struct TiledShape {
    using Weights = BlockWeights;
    static constexpr Form FORM = Weights::FORM;
    static constexpr uint32_t TILES = BLOCK_TILES, TOKENS = BLOCK_TOKENS;
    static constexpr uint32_t HALVES = WARP_HALVES, GROUPS = WARP_GROUPS;
    static constexpr uint32_t ROW_WARPS = TILES * TILE_HALVES / HALVES;
    static constexpr uint32_t WARP_TOKENS = GROUPS * GROUP_TOKENS;
    static constexpr uint32_t THREADS = ROW_WARPS * (TOKENS / WARP_TOKENS) * WARP_LANES;

    /* A stage is weights[tile][block], then inputs[block][plane][token]. */
    static constexpr uint32_t PLANE_BYTES = TOKENS * TOKEN_VECTORS * 16;
    static constexpr uint32_t BLOCK_BYTES =
        TILES * Weights::BLOCK_BYTES + PLANES<FORM> * PLANE_BYTES;
    static constexpr uint32_t FITTING_BLOCKS = CUDA_MAX_SHARED_BYTES / BLOCK_BYTES;
    static constexpr uint32_t STAGE_BLOCKS = FITTING_BLOCKS >= 4 * MIN_STAGES   ? 4
                                             : FITTING_BLOCKS >= 2 * MIN_STAGES ? 2
                                                                                : 1;
    static constexpr uint32_t STAGES = MIN_OF(FITTING_BLOCKS / STAGE_BLOCKS, MAX_STAGES);
    static constexpr uint32_t STRIP_BYTES = STAGE_BLOCKS * Weights::BLOCK_BYTES;
    static constexpr uint32_t STAGE_BYTES = STAGE_BLOCKS * BLOCK_BYTES;
    static constexpr uint32_t SHARED_BYTES = STAGES * STAGE_BYTES;

    /* At the end the ring holds a table of sums, for PASS_TOKENS at a time. */
    static constexpr uint32_t SUMS_STRIDE = TILES * TILE_ROWS + 4;
    static constexpr uint32_t PASS_TOKENS =
        TOKENS * SUMS_STRIDE * sizeof(float) <= SHARED_BYTES ? TOKENS : TOKENS / 2;

    static_assert(STAGES >= MIN_STAGES && RUN_BLOCKS % STAGE_BLOCKS == 0, "the ring is too short");
    static_assert(STAGE_BLOCKS % Weights::LOAD_BLOCKS == 0, "a stage holds whole slices");
    static_assert(PASS_TOKENS * SUMS_STRIDE * sizeof(float) <= SHARED_BYTES, "the sums overflow");
    static_assert(PASS_TOKENS % WARP_TOKENS == 0, "a warp's sums leave in one pass");
};

template <typename Weights> using Sparse = TiledShape<Weights, 2, 8, 1, 1, Weights::CODED ? 7 : 8>;
template <typename Weights> using Narrow = TiledShape<Weights, 1, 16, 1, 1, 7>;
template <typename Weights> using Small = TiledShape<Weights, 2, 32, 1, 4, 7>;
template <typename Weights> using Medium = TiledShape<Weights, 4, 64, 2, 8, 4>;
template <typename Weights> using Large = TiledShape<Weights, 4, 128, 2, 8, Weights::CODED ? 3 : 4>;
template <typename Weights> using Huge = TiledShape<Weights, 8, 128, 4, 8, 4>;

/* What a block computes. When gated, the second half of its strips are the first half's factors. */
struct Place {
    const Target *target;
    uint32_t first_tile;
    uint32_t first_token, end_token;
    const char *weights, *factors; /* Where the target's first tile is, and that of its factors. */
    const uint32_t *out_rows;      /* Of each token; or nullptr, for the token's own number. */
};

template <typename Shape> struct Sums {
    float at[Shape::GROUPS][Shape::HALVES][4];
};

template <typename Shape> DEVICE_INLINE uint32_t first_half_of_warp()
{
    return warp_index() % Shape::ROW_WARPS * Shape::HALVES;
}

template <typename Shape> DEVICE_INLINE uint32_t first_token_of_warp()
{
    return warp_index() / Shape::ROW_WARPS * Shape::WARP_TOKENS;
}
