/* latent_attention.cu: flash attention over latents, with attention.cu's tasks, splits and softmax.
 *
 * A band of 16 queries has too many values for one warp, so four share it. Each takes a quarter of
 * the columns: it sums their part of the scores, and after an exchange their values. A tile of
 * latents is copied once, and serves as both keys and values. */
#include <assert.h>

#include "kernels/cuda/attention_rows.cuh"
#include "kernels/cuda/attention_widen.cuh"
#include "kernels/latent_ops.h"

namespace
{

/* Of one warp, as attention_shape. Its last held step is of the rotated part. */
struct quarter_shape {
    static constexpr uint32_t DIM = 128;
    static constexpr uint32_t BANDS = 1;
    static constexpr uint32_t STEPS = DIM / 16;
    static constexpr uint32_t HELD_STEPS = STEPS + 1;
};

using quarter_state = warp_state<quarter_shape>;
using quarter_scores = tile_scores<quarter_shape>;

constexpr uint32_t QUARTERS = 4; /* This fixes the order of the sums. */
constexpr uint32_t BLOCK_BANDS = 2;
constexpr uint32_t QUERIES = BLOCK_BANDS * MMA_ROWS;
constexpr uint32_t THREADS = BLOCK_BANDS * QUARTERS * WARP_LANES;
constexpr uint32_t STAGE_BYTES = (MAX_LATENT_RANK + MAX_LATENT_ROPE_DIM) * LINE_BYTES;
static_assert(QUARTERS * quarter_shape::DIM == MAX_LATENT_RANK, "every column has a warp");
static_assert(QUARTERS * 16 == MAX_LATENT_ROPE_DIM, "every rotated column has a warp");

struct shared_space {
    char stages[2][STAGE_BYTES];
    float4 partial_scores[BLOCK_BANDS][QUARTERS][TILE_KEYS / 8][WARP_LANES];
    char scales[2][MAX_LATENT_RANK / KV_GROUP_ELEMENTS * LINE_BYTES];
};
static_assert(sizeof(shared_space) <= CUDA_MAX_SHARED_BYTES, "the smallest device has too little");

struct latent_arguments {
    attention_arguments common; /* head_dim is the rank. */
    const float *query_rope;
    uint32_t rope_stride, rope_dim;
    uint32_t wide;
    uint32_t unused;
};

/* A warp's place in its block. */
struct warp_role {
    uint32_t band, quarter;
    uint32_t first_column;
    uint32_t steps; /* That the rank leaves it. */
};

DEVICE_INLINE staged_groups groups_of_tile(const latent_arguments &args, uint32_t tile)
{
    shared_space *shared = shared_memory<shared_space>();
    const uint32_t count = args.common.head_dim / KV_GROUP_ELEMENTS;
    return {shared->stages[tile % 2], shared->scales[tile % 2], count, count};
}

/* Lines are shuffled as values are, and padded with zeros to a whole step. */
DEVICE_INLINE void copy_latents(const latent_arguments &args, uint32_t block, uint32_t tile)
{
    constexpr uint32_t PASS_LINES = THREADS / LINE_CHUNKS;
    const kv_cache &cache = args.common.cache;
    const staged_groups groups = groups_of_tile(args, tile);
    const uint32_t line = threadIdx.x / LINE_CHUNKS;
    const char *from = cached_head(cache, block, 0);
    char *to = groups.lines + chunk_offset(shuffled_element(line), threadIdx.x % LINE_CHUNKS);
    uint32_t columns = args.common.head_dim + args.rope_dim;
    if (cache.group_bytes != 0) {
        copy_groups<THREADS, true>(cache, groups, from, groups.count);
        from += groups.count * cache.group_bytes;
        to += args.common.head_dim * LINE_BYTES;
        columns = args.rope_dim;
    }
    from += threadIdx.x * CHUNK_BYTES;
    UNROLL
    for (uint32_t first = 0; first < STAGE_BYTES / LINE_BYTES; first += PASS_LINES)
        if (first + line < ROUND_UP(columns, 16))
            async_copy_or_zero(to + first * LINE_BYTES, from + first * LINE_BYTES,
                               first + line < columns);
    async_commit();
}

DEVICE_INLINE void hold_four(uint32_t (&fragment)[4], uint32_t row, float4 four, float scale)
{
    four = scaled(four, scale);
    fragment[row] = pack_f16_saturated(four.x, four.y);
    fragment[row + 2] = pack_f16_saturated(four.z, four.w);
}

/* With shuffled lines, a lane's part of a step is four consecutive elements of a query. */
DEVICE_INLINE void hold_queries(const latent_arguments &args, const attention_task &task,
                                range queries, const warp_role &role, quarter_state &state)
{
    const attention_arguments &common = args.common;
    const uint32_t element = lane_index() % 4 * 4;
    UNROLL
    for (uint32_t row = 0; row < 2; row++) {
        const uint32_t query = queries.begin + query_of_row(row);
        const bool exists = query < queries.end;
        const size_t batch_row = task.span.first_row + (exists ? query / task.heads : 0);
        const uint32_t head = task.first_head + query % task.heads;
        const float *plain =
            common.query + batch_row * common.query_stride + head * common.head_dim;
        const float *rope = args.query_rope + batch_row * args.rope_stride + head * args.rope_dim;
        UNROLL
        for (uint32_t step = 0; step < quarter_shape::STEPS; step++)
            hold_four(state.held_queries[step][0], row,
                      load_four<true>(plain, role.first_column + step * 16 + element,
                                      exists ? common.head_dim : 0),
                      common.scale);
        hold_four(state.held_queries[quarter_shape::STEPS][0], row,
                  load_four<false>(rope, role.quarter * 16 + element, exists ? args.rope_dim : 0),
                  common.scale);
    }
}

DEVICE_INLINE void score_quarter(const latent_arguments &args, const warp_role &role,
                                 const quarter_state &state, const char *stage)
{
    quarter_scores scores = {};
    UNROLL
    for (uint32_t step = 0; step < quarter_shape::STEPS; step++)
        if (step < role.steps)
            score_step<quarter_shape>(scores, state.held_queries[step],
                                      stage + role.first_column * LINE_BYTES, state.corner, step);
    if (role.quarter * 16 < args.rope_dim)
        score_step<quarter_shape>(scores, state.held_queries[quarter_shape::STEPS],
                                  stage + args.common.head_dim * LINE_BYTES, state.corner,
                                  role.quarter);
    auto &partial = shared_memory<shared_space>()->partial_scores[role.band][role.quarter];
    UNROLL
    for (uint32_t group = 0; group < TILE_KEYS / 8; group++) {
        const float(&four)[4] = scores[0][group];
        partial[group][lane_index()] = make_float4(four[0], four[1], four[2], four[3]);
    }
}

/* Each warp of the band adds the quarters in the same order, and so has the same weights. */
DEVICE_INLINE void sum_quarters(quarter_scores &scores, uint32_t band)
{
    const auto &partial = shared_memory<shared_space>()->partial_scores[band];
    UNROLL
    for (uint32_t quarter = 0; quarter < QUARTERS; quarter++) {
        UNROLL
        for (uint32_t group = 0; group < TILE_KEYS / 8; group++) {
            const float4 part = partial[quarter][group][lane_index()];
            float(&four)[4] = scores[0][group];
            four[0] += part.x;
            four[1] += part.y;
            four[2] += part.z;
            four[3] += part.w;
        }
    }
}

/* For this lane's pair among the eight slots from `first` on: keeps those below `slots`. */
DEVICE_INLINE uint32_t pair_mask(uint32_t first, uint32_t slots)
{
    const uint32_t slot = first + lane_index() % 4 * 2;
    return (slot < slots ? 0x0000ffffU : 0) | (slot + 1 < slots ? 0xffff0000U : 0);
}

/* Past the first `slots` the tile may hold anything, which becomes zeros. */
DEVICE_INLINE void add_latents(const warp_role &role, quarter_scores &scores, quarter_state &state,
                               const char *stage, uint32_t slots)
{
    UNROLL
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t weights[1][4];
        weigh_keys<quarter_shape>(weights, scores, state, half);
        const uint32_t low = pair_mask(half * 16, slots), high = pair_mask(half * 16 + 8, slots);
        UNROLL
        for (uint32_t step = 0; step < quarter_shape::STEPS; step++) {
            if (step >= role.steps)
                continue;
            uint32_t value[4];
            ldmatrix_x4(value, square_at(stage, state.corner, role.first_column + step * 16, half));
            mma_f16(state.values[0][2 * step], weights[0], value[0] & low, value[2] & high);
            mma_f16(state.values[0][2 * step + 1], weights[0], value[1] & low, value[3] & high);
        }
    }
}

DEVICE_INLINE warp_role role_of_warp(uint32_t rank)
{
    const uint32_t warp = shuffle(warp_index(), 0); /* Shows the compiler that lanes agree. */
    const uint32_t first_column = warp % QUARTERS * quarter_shape::DIM;
    return {warp / QUARTERS, warp % QUARTERS, first_column, (rank - min(first_column, rank)) / 16};
}

DEVICE_INLINE void run_task(const latent_arguments &args, const attention_task &task)
{
    const attention_arguments &common = args.common;
    const range keys = task_keys(common, task, task.queries);
    if (keys.begin >= keys.end)
        return;
    const range all_tiles = units_of<TILE_KEYS>(keys);
    const uint32_t *blocks = common.blocks + task.span.first_block;
    auto &stages = shared_memory<shared_space>()->stages;
    __syncthreads(); /* Whatever used the stages before is done. */
    copy_latents(args, blocks[all_tiles.begin], all_tiles.begin);
    uint32_t next_block = blocks[min(all_tiles.begin + 1, all_tiles.end - 1)];

    const warp_role role = role_of_warp(common.head_dim);
    const uint32_t first_query = min(task.queries.begin + role.band * MMA_ROWS, task.queries.end);
    const range queries = {first_query, min(first_query + MMA_ROWS, task.queries.end)};
    const uint32_t count = queries.end - queries.begin;
    const lane_query mine = lane_query_of(common, task, queries);
    const range seen = task_keys(common, task, queries);
    const uint32_t end_tile = seen.begin < seen.end ? DIV_UP(seen.end, TILE_KEYS) : 0;
    quarter_state state;
    state.corner = lane_corner();
    state.position = mine.position;
    hold_queries(args, task, queries, role, state);
    softmax_sum total = {NO_CEILING, 0.0F};

    for (uint32_t tile = all_tiles.begin; tile < all_tiles.end;) {
        const uint32_t begin = tile;
        clear_sums(state);
        do {
            async_wait<0>();
            __syncthreads();
            if (tile + 1 < all_tiles.end)
                copy_latents(args, next_block, tile + 1);
            next_block = blocks[min(tile + 2, all_tiles.end - 1)];
            if (common.cache.type != KV_F16)
                widen_stage<THREADS, true>(common.cache, groups_of_tile(args, tile),
                                           ROUND_UP(common.head_dim + args.rope_dim, 16),
                                           {0, TILE_KEYS});
            if (tile < end_tile)
                score_quarter(args, role, state, stages[tile % 2]);
            __syncthreads();
            if (tile >= end_tile)
                continue;
            quarter_scores scores = {};
            sum_quarters(scores, role.band);
            mask_scores<quarter_shape>(scores, state, tile, common.window);
            raise_ceilings<quarter_shape>(scores, state);
            add_latents(role, scores, state, stages[tile % 2], seen.end - tile * TILE_KEYS);
        } while (++tile % (SPLIT_KEYS / TILE_KEYS) != 0 && tile < all_tiles.end);
        if (begin >= end_tile)
            continue;
        if (task.first_record != NO_RECORD)
            save_records(common, state, mine.destination, count, role.first_column);
        else
            merge_into_output<quarter_shape, true>(common, state, total, mine.destination, count,
                                                   begin == 0, tile >= end_tile, role.first_column);
    }
}

/* As attention.cu's attend(). Wide and narrow tasks differ only in how they are found. */
__global__ void __launch_bounds__(THREADS)
    attend_latents(const __grid_constant__ latent_arguments args)
{
    task_cursor cursor = {};
    attention_task task;
    for (uint32_t index = blockIdx.x;
         args.wide ? find_task<true, QUERIES>(args.common, index, cursor, task)
                   : find_task<false, QUERIES>(args.common, index, cursor, task);
         index += gridDim.x)
        run_task(args, task);
}

} // namespace

void cuda_latent_attention(cuda_queue *queue, const latent_attention_op *op,
                           const cuda_batch *batch, void *scratch, size_t scratch_bytes)
{
    if (batch->rows == 0 || range_is_empty(op->query_heads))
        return;
    assert(op->kv.rank <= MAX_LATENT_RANK && op->kv.rope_dim <= MAX_LATENT_ROPE_DIM);
    const attention_op plain = latent_as_attention(op);
    latent_arguments args = {};
    args.common = attention_arguments_of(&plain, batch, scratch, scratch_bytes);
    args.query_rope = (const float *)cuda_address(op->query_rope.buffer);
    args.rope_stride = op->query_rope.stride;
    args.rope_dim = op->kv.rope_dim;
    const task_census census = count_tasks(args.common, *batch, QUERIES);
    launch_mix(queue, &plain, op->query, batch->rows);
    if (census.any_narrow) {
        launch(queue, "latent_narrow", attend_latents, queue->sm_count, THREADS,
               sizeof(shared_space), args);
        launch_attention_merge(queue, args.common, batch->rows);
    }
    args.wide = 1;
    if (census.wide_tasks != 0)
        launch(queue, "latent_wide", attend_latents, census.wide_tasks, THREADS,
               sizeof(shared_space), args);
    launch_mix(queue, &plain, op->out, batch->rows);
}
