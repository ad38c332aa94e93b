/* matmul_tiled_copy.cuh: fills the tiled matmul's stages with weights and inputs. */
#pragma once

#include "kernels/cuda/matmul_tiled_shape.cuh"

/* This many threads copy each tile's strip of a stage. */
template <typename Shape> constexpr uint32_t STRIP_THREADS = Shape::THREADS / Shape::TILES;

/* One thread's share of a strip, in a layout whose blocks are copied as they lie. */
template <typename Shape, bool CODED = Shape::Weights::CODED> struct StripCopier {
    const char *weights;

    DEVICE_INLINE StripCopier(const Coding &, const char *tile)
        : weights(tile + threadIdx.x % STRIP_THREADS<Shape> * 16)
    {
    }

    DEVICE_INLINE void copy_next(char *strip, int blocks_left)
    {
        const uint32_t start = threadIdx.x % STRIP_THREADS<Shape> * 16;
        char *to = strip + start;
        UNROLL
        for (uint32_t offset = 0; offset < Shape::STRIP_BYTES;
             offset += STRIP_THREADS<Shape> * 16) {
            const int block = (int)((start + offset) / Shape::Weights::BLOCK_BYTES);
            if (start + offset < Shape::STRIP_BYTES)
                async_copy_or_zero(to + offset, weights + offset, block < blocks_left);
        }
        weights += Shape::STRIP_BYTES;
    }
};

/* In a coded layout a thread also copies one vector of each slice's factors, to where load_slice()
 * expects it whatever the size of a group. */
template <typename Shape> struct StripCopier<Shape, true> {
    using Weights = typename Shape::Weights;
    static_assert(Weights::FACTOR_BYTES <= STRIP_THREADS<Shape> * 16, "a vector for each thread");

    const char *tile;
    FactorArray factors; /* Its offset is that of this thread's vector in the first entry. */
    bool has_factors;
    uint32_t slice;

    DEVICE_INLINE StripCopier(const Coding &coding, const char *address) : tile(address), slice(0)
    {
        const uint32_t start = threadIdx.x % STRIP_THREADS<Shape> * 16;
        const bool of_group = start < Weights::GROUP_BYTES;
        const uint32_t in_entry = (of_group ? start : start - Weights::GROUP_BYTES) / 64 * 16;
        factors = of_group ? coding.groups : coding.subgroups;
        has_factors = in_entry < factors.entry_bytes;
        factors.offset += in_entry;
    }

    DEVICE_INLINE void copy_next(char *strip, int blocks_left)
    {
        constexpr uint32_t CODE_BYTES = Weights::CODE_BYTES;
        const uint32_t start = threadIdx.x % STRIP_THREADS<Shape> * 16;
        UNROLL
        for (uint32_t block = 0; block < Shape::STAGE_BLOCKS; block += SLICE_BLOCKS, slice++) {
            const bool real = (int)block < blocks_left;
            char *to = strip + block * Weights::BLOCK_BYTES + start;
            const char *codes = tile + (slice * CODE_BYTES + start);
            UNROLL
            for (uint32_t offset = 0; offset < CODE_BYTES; offset += STRIP_THREADS<Shape> * 16)
                if (start + offset < CODE_BYTES)
                    async_copy_or_zero(to + offset, codes + offset, real);
            const uint32_t column = slice * SLICE_COLUMNS + threadIdx.x % 4 * LANE_COLUMNS;
            if (start < Weights::FACTOR_BYTES)
                async_copy_or_zero(to + CODE_BYTES, tile + entry_offset(factors, column),
                                   real && has_factors);
        }
    }
};

/* Strips past the target's end repeat its last tile, and their sums are dropped. */
template <typename Shape>
DEVICE_INLINE const char *tile_of_strip(const Product &product, const Place &place)
{
    const uint32_t strip = threadIdx.x / STRIP_THREADS<Shape>;
    const bool factors = product.gated && 2 * strip >= Shape::TILES;
    const uint32_t tile = place.first_tile + strip - (factors ? Shape::TILES / 2 : 0);
    return tile_address<typename Shape::Weights>(product, factors ? place.factors : place.weights,
                                                 min(tile, place.target->tile_count - 1));
}

/* One thread's share of the copies, for one stage after another. */
template <typename Shape> struct Copier {
    static constexpr uint32_t PLANE_VECTORS = Shape::TOKENS * TOKEN_VECTORS;
    static constexpr uint32_t STAGE_PLANES = Shape::STAGE_BLOCKS * PLANES<Shape::FORM>;

    StripCopier<Shape> weights;
    const uint4 *inputs;
    uint32_t plane_stride; /* In vectors. */
    int tokens_left;       /* From this thread's first token on. */
    int blocks_left;

    DEVICE_INLINE Copier(const Product &product, const Place &place)
        : weights(product.coding, tile_of_strip<Shape>(product, place))
    {
        const uint32_t vector = place.first_token * TOKEN_VECTORS + threadIdx.x % PLANE_VECTORS;
        plane_stride = product.tokens * TOKEN_VECTORS;
        inputs = product.inputs.vectors + threadIdx.x / PLANE_VECTORS * plane_stride + vector;
        tokens_left = (int)place.end_token - (int)(vector / TOKEN_VECTORS);
        blocks_left = (int)product.block_count;
    }

    DEVICE_INLINE void copy_inputs(char *stage) const
    {
        static_assert(STAGE_PLANES * PLANE_VECTORS % Shape::THREADS == 0, "threads copy alike");
        uint4 *to = (uint4 *)(stage + Shape::TILES * Shape::STRIP_BYTES) + threadIdx.x;
        UNROLL
        for (uint32_t index = 0; index < STAGE_PLANES * PLANE_VECTORS; index += Shape::THREADS) {
            const uint32_t plane = index / PLANE_VECTORS, vector = index % PLANE_VECTORS;
            const int block = (int)((plane + threadIdx.x / PLANE_VECTORS) / PLANES<Shape::FORM>);
            async_copy_or_zero(to + index, inputs + plane * plane_stride + vector,
                               block < blocks_left && (int)(vector / TOKEN_VECTORS) < tokens_left);
        }
    }

    /* Columns and tokens past the end become zeros, so that the main loop needs no branch. */
    DEVICE_INLINE void copy_next(char *stage)
    {
        weights.copy_next(stage + threadIdx.x / STRIP_THREADS<Shape> * Shape::STRIP_BYTES,
                          blocks_left);
        copy_inputs(stage);
        async_commit();
        inputs += STAGE_PLANES * plane_stride;
        blocks_left -= (int)Shape::STAGE_BLOCKS;
    }
};
