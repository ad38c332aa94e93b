/* attention_tile.cuh: a warp's queries against one tile of keys, which is one KV block.
 *
 * Shared memory holds lines of 64 bytes, as the cache does. Their 16-byte chunks are permuted so
 * that the same chunk of any eight neighbouring lines covers every bank. */
#pragma once

#include "kernels/cuda/attention_tasks.cuh"

constexpr uint32_t CHUNK_BYTES = 16;
constexpr uint32_t LINE_CHUNKS = LINE_BYTES / CHUNK_BYTES;
constexpr uint32_t MMA_ROWS = 16;

/* A kernel for heads of up to DIM_ elements. Only speed depends on it. */
template <uint32_t DIM_, bool WIDE_> struct attention_shape {
    static constexpr uint32_t DIM = DIM_;
    static constexpr bool WIDE = WIDE_;
    static constexpr uint32_t WARPS = WIDE ? 4 : 1;
    static constexpr uint32_t THREADS = WARPS * WARP_LANES;
    /* For each SM. Left to itself, the assembler spills to fit one more of the smallest. */
    static constexpr uint32_t MIN_BLOCKS = WIDE && DIM == 32 ? 3 : 1;
    /* A band is the 16 queries of one mma. Two share each load of keys, if registers allow. */
    static constexpr uint32_t BANDS = WIDE && DIM <= 128 ? 2 : 1;
    static constexpr uint32_t WARP_QUERIES = BANDS * MMA_ROWS;
    static constexpr uint32_t QUERIES = WARPS * WARP_QUERIES;
    /* A step is 16 elements of a head. As many steps of the queries as fit stay in registers. */
    static constexpr uint32_t STEPS = DIM / 16;
    static constexpr uint32_t HELD_STEPS = BANDS * DIM <= 128 ? STEPS : 6 / BANDS;
    static constexpr uint32_t STAGES = DIM <= 128 ? 3 : 2;
    static constexpr uint32_t STAGE_BYTES = 2 * DIM * LINE_BYTES;
    static constexpr uint32_t WARP_QUERY_BYTES = WARP_QUERIES * DIM * sizeof(uint16_t);
    static constexpr uint32_t SHARED_BYTES = STAGES * STAGE_BYTES + WARPS * WARP_QUERY_BYTES;
    /* A quantised cache adds the scales of each stage, after all else. */
    static constexpr uint32_t GROUPS = DIM / KV_GROUP_ELEMENTS;
    static constexpr uint32_t SCALE_BYTES = 2 * GROUPS * LINE_BYTES;
    static_assert(SHARED_BYTES + STAGES * SCALE_BYTES <= CUDA_MAX_SHARED_BYTES,
                  "the smallest device has too little");
};

/* A lane has a part of two queries in each band: its rows, lane / 4 and 8 more. */
template <typename Shape> struct warp_state {
    uint32_t held_queries[Shape::HELD_STEPS][Shape::BANDS][4];
    uint32_t corner;   /* lane_corner() */
    uint32_t position; /* In lane i, of the warp's query i. */
    /* Of the current split. Weights are summed as values are, by a product with ones. */
    float ceilings[2 * Shape::BANDS];
    float weights[Shape::BANDS][4];
    float values[Shape::BANDS][Shape::DIM / 8][4];
};

template <typename Shape> using tile_scores = float[Shape::BANDS][TILE_KEYS / 8][4];

/* The warp's query that is this lane's `row`. */
DEVICE_INLINE uint32_t query_of_row(uint32_t row)
{
    return row * 8 + lane_index() / 4;
}

DEVICE_INLINE uint32_t chunk_offset(uint32_t line, uint32_t chunk)
{
    return line * LINE_BYTES + (chunk ^ (line / 2 % LINE_CHUNKS)) * CHUNK_BYTES;
}

/* The shuffle keeps the compiler from working it out again for every tile. */
DEVICE_INLINE uint32_t lane_corner()
{
    return shuffle(chunk_offset(lane_index() % 16, lane_index() / 16), lane_index());
}

/* This lane's address for an ldmatrix of one half of 16 lines, from a multiple of 16 on. */
DEVICE_INLINE const char *square_at(const char *lines, uint32_t corner, uint32_t first_line,
                                    uint32_t half)
{
    return lines + (corner ^ half * 2 * CHUNK_BYTES) + first_line * LINE_BYTES;
}

/* Starts to copy a cached head, padded with zeros; `from` is this thread's chunk of its first
 * lines. Slots outside `keys` may hold anything: their values become zeros, and their scores are
 * masked. */
template <typename Shape>
DEVICE_INLINE void copy_tile(char *stage, const char *from, uint32_t head_dim, uint32_t tile,
                             range keys)
{
    constexpr uint32_t PASS_LINES = Shape::THREADS / LINE_CHUNKS;
    const uint32_t line = threadIdx.x / LINE_CHUNKS;
    char *to = stage + chunk_offset(line, threadIdx.x % LINE_CHUNKS);
    const auto copy_lines = [&](uint32_t first, uint32_t size, bool has_key, bool has_value) {
        const uint32_t key = tile * TILE_KEYS + first % TILE_KEYS + line;
        async_copy_or_zero(to + first * LINE_BYTES, from + first * LINE_BYTES, has_key);
        async_copy_or_zero(to + (Shape::DIM + first) * LINE_BYTES,
                           from + (size + first) * LINE_BYTES,
                           has_value && key - keys.begin < keys.end - keys.begin);
    };
    if (head_dim == Shape::DIM) { /* Every offset is then a constant. */
        UNROLL
        for (uint32_t first = 0; first < Shape::DIM; first += PASS_LINES)
            copy_lines(first, Shape::DIM, true, true);
    } else {
        NO_UNROLL
        for (uint32_t first = 0; first < Shape::DIM; first += PASS_LINES)
            copy_lines(first, head_dim, first + line < head_dim,
                       first - first % LINE_HALVES < head_dim);
    }
}

/* Queries lie as [element / 32][query][32]. */
template <typename Shape>
DEVICE_INLINE void load_query_step(uint32_t (&out)[Shape::BANDS][4], const char *queries,
                                   uint32_t corner, uint32_t step)
{
    UNROLL
    for (uint32_t band = 0; band < Shape::BANDS; band++)
        ldmatrix_x4(
            out[band],
            square_at(queries, corner, step / 2 * Shape::WARP_QUERIES + band * MMA_ROWS, step % 2));
}

template <typename Shape>
DEVICE_INLINE void score_step(tile_scores<Shape> &scores, const uint32_t (&query)[Shape::BANDS][4],
                              const char *keys, uint32_t corner, uint32_t step)
{
    UNROLL
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t key[4];
        ldmatrix_x4_transposed(key, square_at(keys, corner, step * 16, half));
        UNROLL
        for (uint32_t band = 0; band < Shape::BANDS; band++) {
            mma_f16(scores[band][2 * half], query[band], key[0], key[1]);
            mma_f16(scores[band][2 * half + 1], query[band], key[2], key[3]);
        }
    }
}

template <typename Shape>
DEVICE_INLINE void score_tile(tile_scores<Shape> &scores, const warp_state<Shape> &state,
                              const char *queries, const char *keys)
{
    UNROLL
    for (uint32_t step = 0; step < Shape::HELD_STEPS; step++)
        score_step<Shape>(scores, state.held_queries[step], keys, state.corner, step);
    UNROLL
    for (uint32_t step = Shape::HELD_STEPS; step < Shape::STEPS; step++) {
        uint32_t query[Shape::BANDS][4];
        load_query_step<Shape>(query, queries, state.corner, step);
        score_step<Shape>(scores, query, keys, state.corner, step);
    }
}

/* Score i of the eight that a lane has for one of its rows. */
template <typename Shape>
DEVICE_INLINE float &row_score(tile_scores<Shape> &scores, uint32_t row, uint32_t i)
{
    return scores[row / 2][i / 2][row % 2 * 2 + i % 2];
}

template <typename Shape>
DEVICE_INLINE void mask_scores(tile_scores<Shape> &scores, const warp_state<Shape> &state,
                               uint32_t tile, uint32_t window)
{
    const uint32_t first_key = tile * TILE_KEYS + lane_index() % 4 * 2;
    UNROLL
    for (uint32_t row = 0; row < 2 * Shape::BANDS; row++) {
        const uint32_t position = shuffle(state.position, query_of_row(row));
        UNROLL
        for (uint32_t i = 0; i < 8; i++) /* The distance to a later key wraps around. */
            if (position - first_key - (i / 2 * 8 + i % 2) >= window)
                row_score<Shape>(scores, row, i) = -INFINITY;
    }
}

/* A row whose ceiling stays is multiplied by one, so it does not matter that another's moved. */
template <typename Shape>
DEVICE_INLINE void raise_ceilings(tile_scores<Shape> &scores, warp_state<Shape> &state)
{
    float highest[2 * Shape::BANDS];
    bool passed = false;
    UNROLL
    for (uint32_t row = 0; row < 2 * Shape::BANDS; row++) {
        highest[row] = row_score<Shape>(scores, row, 0);
        UNROLL
        for (uint32_t i = 1; i < 8; i++)
            highest[row] = max_or_nan(highest[row], row_score<Shape>(scores, row, i));
        passed |= !(highest[row] <= state.ceilings[row]);
    }
    if (warp_ballot(passed) == 0)
        return;
    UNROLL
    for (uint32_t row = 0; row < 2 * Shape::BANDS; row++) {
        highest[row] = max_or_nan(highest[row], shuffle_xor(highest[row], 1));
        highest[row] = max_or_nan(highest[row], shuffle_xor(highest[row], 2));
        const float ceiling = raised_ceiling(state.ceilings[row], highest[row]);
        const float factor = ceiling_factor(state.ceilings[row], ceiling);
        state.ceilings[row] = ceiling;
        UNROLL
        for (uint32_t i = row % 2 * 2; i < row % 2 * 2 + 2; i++) {
            state.weights[row / 2][i] *= factor;
            UNROLL
            for (uint32_t group = 0; group < Shape::DIM / 8; group++)
                state.values[row / 2][group][i] *= factor;
        }
    }
}

/* Gives the weights of 16 of the tile's keys, and adds them to the sum of weights. */
template <typename Shape>
DEVICE_INLINE void weigh_keys(uint32_t (&weights)[Shape::BANDS][4], tile_scores<Shape> &scores,
                              warp_state<Shape> &state, uint32_t half)
{
    constexpr uint32_t two_ones = 0x3c003c00U;
    UNROLL
    for (uint32_t band = 0; band < Shape::BANDS; band++) {
        UNROLL
        for (uint32_t i = 0; i < 4; i++) {
            const uint32_t row = 2 * band + i % 2, first = 4 * half + i / 2 * 2;
            weights[band][i] =
                pack_f16(weight_of(row_score<Shape>(scores, row, first), state.ceilings[row]),
                         weight_of(row_score<Shape>(scores, row, first + 1), state.ceilings[row]));
        }
        mma_f16(state.weights[band], weights[band], two_ones, two_ones);
    }
}

/* Adds the values of 16 of the tile's keys. */
template <typename Shape>
DEVICE_INLINE void add_values(tile_scores<Shape> &scores, warp_state<Shape> &state,
                              const char *values, uint32_t half)
{
    uint32_t weights[Shape::BANDS][4];
    weigh_keys<Shape>(weights, scores, state, half);
    UNROLL
    for (uint32_t step = 0; step < Shape::STEPS; step++) {
        uint32_t value[4];
        ldmatrix_x4_transposed(
            value, square_at(values, state.corner, step / 2 * TILE_KEYS + half * 16, step % 2));
        UNROLL
        for (uint32_t band = 0; band < Shape::BANDS; band++) {
            mma_f16(state.values[band][2 * step], weights[band], value[0], value[1]);
            mma_f16(state.values[band][2 * step + 1], weights[band], value[2], value[3]);
        }
    }
}

template <typename Shape>
DEVICE_INLINE void attend_to_tile(warp_state<Shape> &state, const char *queries, const char *stage,
                                  uint32_t tile, bool masked, uint32_t window)
{
    tile_scores<Shape> scores = {};
    score_tile<Shape>(scores, state, queries, stage);
    if (masked)
        mask_scores<Shape>(scores, state, tile, window);
    raise_ceilings<Shape>(scores, state);
    UNROLL
    for (uint32_t half = 0; half < 2; half++)
        add_values<Shape>(scores, state, stage + Shape::DIM * LINE_BYTES, half);
}

template <typename Shape> DEVICE_INLINE void clear_sums(warp_state<Shape> &state)
{
    UNROLL
    for (uint32_t band = 0; band < Shape::BANDS; band++) {
        state.ceilings[2 * band] = state.ceilings[2 * band + 1] = NO_CEILING;
        UNROLL
        for (uint32_t i = 0; i < 4; i++) {
            state.weights[band][i] = 0.0F;
            UNROLL
            for (uint32_t group = 0; group < Shape::DIM / 8; group++)
                state.values[band][group][i] = 0.0F;
        }
    }
}

/* Loading the held queries anew leaves their registers free for the merge between splits. */
template <typename Shape>
DEVICE_INLINE void start_split(warp_state<Shape> &state, const char *queries)
{
    UNROLL
    for (uint32_t step = 0; step < Shape::HELD_STEPS; step++)
        load_query_step<Shape>(state.held_queries[step], queries, state.corner, step);
    clear_sums(state);
}
