/* matmul_inputs.cuh: normalises a token's activations, and rounds them for the tensor cores. */
#pragma once

#include "kernels/cuda/matmul.cuh"

/* A sum over a row is this many chains, each over every 512th run of four columns. They are folded
 * by halves within each warp, and then across the warps. */
constexpr uint32_t PREPARE_THREADS = 512;
constexpr uint32_t PREPARE_WARPS = PREPARE_THREADS / WARP_LANES;

/* Shared memory, with a place for each reduction so that one barrier is enough for each. */
struct PrepareSpace {
    float sums[PREPARE_WARPS];
    float squares[PREPARE_WARPS];
    uint32_t largest[PREPARE_WARPS];
};

template <typename T, typename Combine>
DEVICE_INLINE T reduce_block(T value, T (&space)[PREPARE_WARPS], Combine combine)
{
    UNROLL
    for (uint32_t distance = WARP_LANES / 2; distance >= 1; distance /= 2)
        value = combine(value, shuffle_xor(value, distance));
    if (lane_index() == 0)
        space[warp_index()] = value;
    __syncthreads();
    value = space[lane_index() % PREPARE_WARPS];
    UNROLL
    for (uint32_t distance = PREPARE_WARPS / 2; distance >= 1; distance /= 2)
        value = combine(value, shuffle_xor(value, distance));
    return value;
}

/* (x - mean) * factor * weight + bias. A part that is not known yet is left out. */
struct RowNorm {
    float mean;
    float factor;
    const float *weight;
    const float *bias;
};

/* Calls visit(column, quad) for this thread's share of the row, normalised and padded with zeros
 * to whole runs. Loads come in batches, or a lone block would wait for each in turn. */
template <typename Visit>
DEVICE_INLINE void visit_row(const float *row, uint32_t columns, const RowNorm &norm, Visit visit)
{
    constexpr uint32_t BATCH = 2, SPAN = 4 * PREPARE_THREADS;
    const uint32_t padded = ROUND_UP(columns, RUN_COLUMNS);
    NO_UNROLL
    for (uint32_t first = 4 * threadIdx.x; first < padded; first += BATCH * SPAN) {
        Quad values[BATCH] = {}, weights[BATCH] = {}, biases[BATCH] = {};
        UNROLL
        for (uint32_t i = 0, column = first; i < BATCH; i++, column += SPAN) {
            if (column < columns)
                values[i] = load_quad(row + column);
            if (column < columns && norm.weight != nullptr)
                weights[i] = load_quad(norm.weight + column);
            if (column < columns && norm.bias != nullptr)
                biases[i] = load_quad(norm.bias + column);
        }
        UNROLL
        for (uint32_t i = 0, column = first; i < BATCH; i++, column += SPAN) {
            UNROLL
            for (uint32_t j = 0; j < 4; j++) {
                float value = values[i].at[j] - norm.mean;
                if (norm.weight != nullptr)
                    value = fmaf(value * norm.factor, weights[i].at[j], biases[i].at[j]);
                values[i].at[j] = column + j < columns ? value : 0.0F;
            }
            if (column < padded)
                visit(column, values[i]);
        }
    }
}

DEVICE_INLINE RowNorm measure_row(const RawInputs &raw, const float *row, PrepareSpace *space)
{
    const auto add = [](float a, float b) { return a + b; };
    RowNorm norm = {};
    if (raw.norm_kind == NORM_NONE)
        return norm;
    if (raw.norm_kind == NORM_LAYER) {
        float sum = 0.0F;
        visit_row(row, raw.columns, norm, [&](uint32_t, const Quad &quad) {
            sum += (quad.at[0] + quad.at[1]) + (quad.at[2] + quad.at[3]);
        });
        norm.mean = reduce_block(sum, space->sums, add) / (float)raw.columns;
    }
    float squares = 0.0F;
    visit_row(row, raw.columns, norm, [&](uint32_t, const Quad &quad) {
        for (float value : quad.at)
            squares = fmaf(value, value, squares);
    });
    const float variance = reduce_block(squares, space->squares, add) / (float)raw.columns;
    return {norm.mean, 1.0F / sqrtf(variance + raw.epsilon), raw.norm_weight, raw.norm_bias};
}

/* Dividing the row by 2 to this power leaves its largest value between 2^14 and 2^15, whatever
 * its size. An infinity or a NaN stays one. */
DEVICE_INLINE int f16_exponent(const float *row, uint32_t columns, const RowNorm &norm,
                               PrepareSpace *space)
{
    uint32_t largest = 0;
    visit_row(row, columns, norm, [&](uint32_t, const Quad &quad) {
        for (float value : quad.at)
            largest = max(largest, bit_cast<uint32_t>(value) & 0x7fffffffU);
    });
    largest =
        reduce_block(largest, space->largest, [](uint32_t a, uint32_t b) { return max(a, b); });
    return max((int)(largest >> 23) - 127 - 14, -126);
}

/* Puts four rounded inputs of one plane in the places of their columns. */
DEVICE_INLINE void scatter_inputs(uint2 *plane, size_t block_pairs, uint4 places, uint2 rounded)
{
    const uint32_t columns[4] = {places.x, places.y, places.z, places.w};
    UNROLL
    for (uint32_t i = 0; i < 4; i++) {
        uint16_t *block = (uint16_t *)(plane + columns[i] / BLOCK_COLUMNS * block_pairs);
        block[columns[i] % BLOCK_COLUMNS] =
            (uint16_t)((i < 2 ? rounded.x : rounded.y) >> i % 2 * 16);
    }
}

/* Called by all PREPARE_THREADS of a block, to make that row one token of `tokens`. Unless
 * REORDERS, raw.places is ignored. */
template <Form FORM, bool REORDERS>
DEVICE_INLINE void prepare_row(const RawInputs &raw, uint32_t raw_row, uint32_t token,
                               uint32_t tokens, const Inputs &inputs, PrepareSpace *space)
{
    const float *row = raw.values + (size_t)raw_row * raw.stride;
    const RowNorm norm = measure_row(raw, row, space);
    const int exponent = FORM == Form::F16 ? f16_exponent(row, raw.columns, norm, space) : 0;
    if (threadIdx.x == 0)
        inputs.scales[token] = power_of_two(exponent);

    const float inverse = power_of_two(-exponent);
    const size_t plane_pairs = (size_t)tokens * TOKEN_VECTORS * 2;
    uint2 *first = (uint2 *)(inputs.vectors + (size_t)token * TOKEN_VECTORS);
    visit_row(row, raw.columns, norm, [&](uint32_t column, const Quad &quad) {
        const auto store = [&](uint2 *plane, uint2 numbers) {
            if (REORDERS && raw.places != nullptr)
                scatter_inputs(plane, PLANES<FORM> * plane_pairs,
                               *(const uint4 *)(raw.places + column), numbers);
            else
                plane[column / BLOCK_COLUMNS * PLANES<FORM> * plane_pairs +
                      column % BLOCK_COLUMNS / 4] = numbers;
        };
        const float *x = quad.at;
        const uint2 rounded = FORM == Form::F16
                                  ? make_uint2(pack_f16(x[0] * inverse, x[1] * inverse),
                                               pack_f16(x[2] * inverse, x[3] * inverse))
                                  : make_uint2(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]));
        store(first, rounded);
        if constexpr (FORM == Form::BF16_PAIR)
            store(first + plane_pairs, make_uint2(bf16_remainders(x[0], x[1], rounded.x),
                                                  bf16_remainders(x[2], x[3], rounded.y)));
    });
}
