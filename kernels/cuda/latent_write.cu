/* latent_write.cu: rotates a batch's queries and keys, and stores its latents and keys.
 *
 * A warp takes one row's latent and key, or one of its heads. The arithmetic is the CPU's. As in
 * attention_cache.cuh, a stored latent is finite: one that has a NaN gets a NaN key instead. */
#include <assert.h>

#include "base/macros.h"
#include "kernels/cuda/kv_rounding.cuh"
#include "kernels/latent_ops.h"

namespace
{

constexpr uint32_t BLOCK_WARPS = 8;
constexpr uint32_t LANE_COLUMNS = MAX_LATENT_RANK / WARP_LANES;
static_assert(MAX_LATENT_ROPE_DIM <= 2 * WARP_LANES, "a lane turns one pair");

struct write_arguments {
    kv_cache cache;
    const cuda_span *spans;
    const uint32_t *row_spans;
    const uint32_t *blocks;
    float *query;
    const float *key, *latent, *rotation, *norm_weight;
    uint32_t query_stride, key_stride, latent_stride;
    uint32_t rank, rope_dim;
    uint32_t first_head, head_count;
    float epsilon;
};

/* This lane's pair, which the head must have. */
DEVICE_INLINE float2 turned_pair(const write_arguments &args, const float *head, size_t row)
{
    const uint32_t low = lane_index(), high = low + args.rope_dim / 2;
    const float *rotation = args.rotation + row * args.rope_dim;
    return make_float2(head[low] * rotation[low] - head[high] * rotation[high],
                       head[high] * rotation[low] + head[low] * rotation[high]);
}

DEVICE_INLINE void turn_query(const write_arguments &args, size_t row, uint32_t head)
{
    if (lane_index() >= args.rope_dim / 2)
        return;
    float *query = args.query + row * args.query_stride + head * args.rope_dim;
    const float2 pair = turned_pair(args, query, row);
    query[lane_index()] = pair.x;
    query[lane_index() + args.rope_dim / 2] = pair.y;
}

/* Gives column lane + 32 i, or zero past the rank; and whether any of all is NaN. */
DEVICE_INLINE bool normalise_latent(const write_arguments &args, size_t row,
                                    float (&values)[LANE_COLUMNS])
{
    float squares = 0.0F;
    UNROLL
    for (uint32_t i = 0; i < LANE_COLUMNS; i++) {
        const uint32_t column = lane_index() + i * WARP_LANES;
        values[i] = column < args.rank ? args.latent[row * args.latent_stride + column] : 0.0F;
        squares = fmaf(values[i], values[i], squares);
    }
    squares = fold_lanes(squares);
    const float factor = 1.0F / sqrtf(squares / (float)args.rank + args.epsilon);
    bool has_nan = false;
    UNROLL
    for (uint32_t i = 0; i < LANE_COLUMNS; i++) {
        const uint32_t column = lane_index() + i * WARP_LANES;
        if (column < args.rank)
            values[i] = values[i] * factor * args.norm_weight[column];
        has_nan |= values[i] != values[i];
    }
    return warp_ballot(has_nan) != 0;
}

/* Returns whether a group had a value that is not finite. */
DEVICE_INLINE bool store_latent_groups(const write_arguments &args, char *stored, uint32_t slot,
                                       const float (&values)[LANE_COLUMNS])
{
    float *latent = shared_memory<float>() + lane_index();
    UNROLL
    for (uint32_t i = 0; i < LANE_COLUMNS; i++)
        latent[i * WARP_LANES] = values[i];
    return store_groups(args.cache, stored, slot, shared_memory<float>(), args.rank, GROUPS_LATENT);
}

DEVICE_INLINE void store_token(const write_arguments &args, uint32_t row)
{
    const cuda_span span = args.spans[args.row_spans[row]];
    const uint32_t position = span.first_position + (row - span.first_row);
    const uint32_t block = args.blocks[span.first_block + position / KV_BLOCK_TOKENS];
    const uint32_t slot = position % KV_BLOCK_TOKENS;
    char *stored = cached_head(args.cache, block, 0);
    const auto store = [&](uint32_t column, float value) {
        ((uint16_t *)stored)[key_index(column + lane_index(), slot)] =
            cached_half(args.cache, value);
    };
    float values[LANE_COLUMNS];
    bool has_nan = normalise_latent(args, row, values);
    if (args.cache.group_bytes != 0) {
        has_nan = store_latent_groups(args, stored, slot, values);
        stored += args.rank / KV_GROUP_ELEMENTS * args.cache.group_bytes;
    } else {
        UNROLL
        for (uint32_t i = 0; i < LANE_COLUMNS; i++)
            if (i * WARP_LANES < args.rank)
                store(i * WARP_LANES, has_nan ? 0.0F : values[i]);
        stored += args.rank * LINE_BYTES;
    }
    if (lane_index() >= args.rope_dim / 2)
        return;
    const float2 pair = turned_pair(args, args.key + (size_t)row * args.key_stride, row);
    store(0, has_nan ? NAN : pair.x);
    store(args.rope_dim / 2, pair.y);
}

__global__ void __launch_bounds__(BLOCK_WARPS *WARP_LANES) latent_write(const write_arguments args)
{
    const uint32_t index = blockIdx.y * BLOCK_WARPS + warp_index();
    if (index == 0)
        store_token(args, blockIdx.x);
    else if (index <= args.head_count)
        turn_query(args, blockIdx.x, args.first_head + index - 1);
}

} // namespace

void cuda_latent_write(cuda_queue *queue, const latent_write_op *op, const cuda_batch *batch)
{
    assert(op->kv.rank <= MAX_LATENT_RANK && op->kv.rope_dim <= MAX_LATENT_ROPE_DIM);
    assert(op->norm.kind == NORM_RMS && op->norm.bias == nullptr);
    write_arguments args = {};
    const latent_layer &kv = op->kv;
    args.cache =
        kv_cache_of({kv.buffer, kv.offset_bytes, kv.block_stride_bytes, {0, 1}, kv.rank, kv.type});
    args.spans = batch->spans;
    args.row_spans = batch->row_spans;
    args.blocks = batch->blocks;
    args.query = (float *)cuda_address(op->query_rope.buffer);
    args.key = (const float *)cuda_address(op->key_rope.buffer);
    args.latent = (const float *)cuda_address(op->latent.buffer);
    args.rotation = (const float *)cuda_address(op->rotation);
    args.norm_weight = (const float *)cuda_address(op->norm.weight);
    args.query_stride = op->query_rope.stride;
    args.key_stride = op->key_rope.stride;
    args.latent_stride = op->latent.stride;
    args.rank = op->kv.rank;
    args.rope_dim = op->kv.rope_dim;
    args.first_head = op->query_heads.begin;
    args.head_count = op->query_heads.end - op->query_heads.begin;
    args.epsilon = op->norm.epsilon;
    launch(queue, "latent_write", latent_write,
           dim3(batch->rows, DIV_UP(1 + args.head_count, BLOCK_WARPS)), BLOCK_WARPS * WARP_LANES,
           kv_is_quantised(kv.type) ? MAX_LATENT_RANK * sizeof(float) : 0, args);
}
