/* matmul_tiled_finish.cuh: turns a block's sums into outputs. They pass through shared memory,
 * where gates meet their factors, and from which rows leave in 16-byte stores. */
#pragma once

#include "kernels/cuda/matmul_tiled_shape.cuh"

template <typename Shape> DEVICE_INLINE void spread_warp(float *table, const Sums<Shape> &sums)
{
    float *mine = table + first_token_of_warp<Shape>() % Shape::PASS_TOKENS * Shape::SUMS_STRIDE +
                  first_half_of_warp<Shape>() * HALF_ROWS;
    UNROLL
    for (uint32_t i = 0; i < Shape::GROUPS * Shape::HALVES; i++) {
        const uint32_t group = i / Shape::HALVES, half = i % Shape::HALVES;
        spread_sums(mine + group * GROUP_TOKENS * Shape::SUMS_STRIDE + half * HALF_ROWS,
                    Shape::SUMS_STRIDE, sums.at[group][half]);
    }
}

/* One thread's share of the table: four neighbouring rows, of every `step`th token. What follows
 * from the shape is passed as values, so that the simulator compiles this code only once. */
struct Share {
    float *sums; /* Token 0's. */
    float *out;
    const uint32_t
        *out_rows; /* Each token's, counted from `out`; or nullptr if they are in order. */
    uint32_t row;
    uint32_t first_token;
    uint32_t step;
    uint32_t token_count;
    uint32_t sums_stride;
    uint32_t factors_offset; /* From a gate's sums to those of its factors. */
    bool scaled_inputs;
    const float *row_scales, *factor_row_scales;
};

DEVICE_INLINE float *out_of(const Target &target, const Share &share, uint32_t token)
{
    const size_t row = share.out_rows != nullptr ? share.out_rows[token] : token;
    return share.out + row * target.out_stride;
}

/* Turns sums into values, in place. This loop stays rolled, for the sake of the code's size. */
DEVICE_INLINE void finish_share(const Product &product, const Target &target, const Share &share,
                                const float *input_scales)
{
    Quad bias, factor_bias, scales, factor_scales;
    UNROLL
    for (uint32_t i = 0; i < 4; i++) {
        bias.at[i] = bias_of(target, share.row + i);
        factor_bias.at[i] = product.gated ? bias_of(product.targets[1], share.row + i) : 0.0F;
        scales.at[i] = row_scale(share.row_scales, share.row + i);
        factor_scales.at[i] = row_scale(share.factor_row_scales, share.row + i);
    }
    NO_UNROLL
    for (uint32_t token = share.first_token; token < share.token_count; token += share.step) {
        float *sums = share.sums + token * share.sums_stride;
        const float scale = share.scaled_inputs ? input_scales[token] : 1.0F;
        Quad values = load_quad(sums);
        UNROLL
        for (uint32_t i = 0; i < 4; i++)
            values.at[i] =
                finish(values.at[i], scale * scales.at[i], bias.at[i], product.activation);
        if (product.gated) {
            const Quad factors = load_quad(sums + share.factors_offset);
            UNROLL
            for (uint32_t i = 0; i < 4; i++)
                values.at[i] *= finish(factors.at[i], scale * factor_scales.at[i],
                                       factor_bias.at[i], ACTIVATION_NONE);
        }
        store_quad(sums, values);
    }
}

/* The old outputs are loaded in batches, or the thread would wait for each in turn. */
template <uint32_t BATCH>
DEVICE_INLINE void store_share(uint32_t store, const Target &target, const Share &share)
{
    NO_UNROLL
    for (uint32_t first = share.first_token; first < share.token_count;
         first += BATCH * share.step) {
        Quad old[BATCH] = {};
        UNROLL
        for (uint32_t i = 0, token = first; i < BATCH; i++, token += share.step)
            if (store != STORE_SET && token < share.token_count)
                old[i] = load_quad(out_of(target, share, token));
        UNROLL
        for (uint32_t i = 0, token = first; i < BATCH; i++, token += share.step) {
            if (token >= share.token_count)
                break;
            Quad values = load_quad(share.sums + token * share.sums_stride);
            UNROLL
            for (uint32_t j = 0; j < 4; j++)
                values.at[j] =
                    stored(store, old[i].at[j], values.at[j], share.row + j < target.real_rows);
            store_quad(out_of(target, share, token), values);
        }
    }
}

template <typename Shape>
DEVICE_INLINE void finish_pass(const Product &product, const Place &place, float *table,
                               uint32_t first_token)
{
    const Target &target = *place.target;
    const uint32_t quads = Shape::TILES * TILE_ROWS / 4 >> product.gated;
    const uint32_t offset = threadIdx.x % quads * 4;
    const uint32_t row = place.first_tile * TILE_ROWS + offset;
    if (row >= target.tile_count * TILE_ROWS || first_token >= place.end_token)
        return;
    const auto scales_of = [&](const char *weights) {
        using Weights = typename Shape::Weights;
        return row_scales_of<Weights>(product,
                                      tile_address<Weights>(product, weights, row / TILE_ROWS));
    };
    const bool scattered = place.out_rows != nullptr;
    const Share share = {
        table + offset,
        target.out + (scattered ? 0 : (size_t)first_token * target.out_stride) + row,
        scattered ? place.out_rows + first_token : nullptr,
        row,
        threadIdx.x / quads,
        Shape::THREADS / quads,
        min(place.end_token - first_token, uint32_t{Shape::PASS_TOKENS}),
        Shape::SUMS_STRIDE,
        Shape::TILES * TILE_ROWS / 2,
        Shape::FORM == Form::F16,
        scales_of(place.weights),
        product.gated ? scales_of(place.factors) : nullptr,
    };
    finish_share(product, target, share, product.inputs.scales + first_token);
    store_share<MIN_OF(Shape::HALVES * Shape::GROUPS, 4)>(product.store, target, share);
}

/* `table` is the ring, for whose copies every thread has waited. */
template <typename Shape>
DEVICE_INLINE void finish_block(const Product &product, const Place &place, const Sums<Shape> &sums,
                                float *table)
{
    NO_UNROLL
    for (uint32_t first = 0; first < Shape::TOKENS; first += Shape::PASS_TOKENS) {
        __syncthreads();
        if (first_token_of_warp<Shape>() - first < Shape::PASS_TOKENS)
            spread_warp(table, sums);
        __syncthreads();
        finish_pass<Shape>(product, place, table, place.first_token + first);
    }
}
