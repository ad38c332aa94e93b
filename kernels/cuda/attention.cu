/* attention.cu: paged flash attention on tensor cores.
 *
 * A query's keys form splits, and a split tiles, all aligned to position 0. Each split has a
 * running softmax of its own, and splits merge in ascending order: as a task goes, or from records
 * in a second kernel. Wide and narrow tasks run the same code on it, so the bits are the same. */
#include <assert.h>

#include "kernels/cuda/attention_rows.cuh"
#include "kernels/cuda/attention_widen.cuh"

namespace
{

/* For each query head: the records of a million tokens of context, at 128 elements a head. */
constexpr size_t HEAD_SCRATCH_BYTES = 2 * MIB;
constexpr size_t MAX_RECORDS = 1 << 24; /* Sums over a warp must not overflow. */
constexpr size_t SCRATCH_ALIGNMENT = 256;

/* Of sm_90 and sm_100. Where fewer blocks fit, the others wait their turn. */
constexpr uint32_t SM_SHARED_BYTES = 228 << 10, BLOCK_RESERVED_BYTES = 1 << 10;

constexpr uint32_t MERGE_THREADS = 128;
constexpr uint32_t MERGE_BATCH = 16; /* Loads in flight. */

/* Keeps copies of the next STAGES - 1 tiles in flight, and the number of the block after them. */
template <typename Shape> struct tile_stream {
    const attention_arguments &args;
    const uint32_t *blocks;
    const char *chunk; /* This thread's first, of the task's head in block 0. */
    range keys;
    uint32_t next_tile, next_block;
    uint32_t stage; /* The one that the next copy fills. */

    DEVICE_INLINE uint32_t block_of(uint32_t tile) const
    {
        return blocks[min(tile, (keys.end - 1) / TILE_KEYS)];
    }

    DEVICE_INLINE char *lines() const
    {
        return shared_memory<char>() + stage * Shape::STAGE_BYTES;
    }

    DEVICE_INLINE staged_groups groups() const
    {
        return {lines(), shared_memory<char>() + Shape::SHARED_BYTES + stage * Shape::SCALE_BYTES,
                Shape::GROUPS, 2 * Shape::GROUPS};
    }

    DEVICE_INLINE void copy(uint32_t block)
    {
        if (next_tile * TILE_KEYS < keys.end) {
            const char *from = chunk + block * args.cache.block_stride_bytes;
            if (args.cache.group_bytes == 0)
                copy_tile<Shape>(lines(), from, args.head_dim, next_tile, keys);
            else
                copy_groups<Shape::THREADS, false>(args.cache, groups(),
                                                   from - threadIdx.x * CHUNK_BYTES,
                                                   DIV_UP(args.head_dim, KV_GROUP_ELEMENTS));
        }
        async_commit();
        next_tile++;
        stage = stage + 1 == Shape::STAGES ? 0 : stage + 1;
    }

    DEVICE_INLINE tile_stream(const attention_arguments &args, const attention_task &task,
                              range keys)
        : args(args), blocks(args.blocks + task.span.first_block),
          chunk(cached_head(args.cache, 0, task.kv_head) + threadIdx.x * CHUNK_BYTES), keys(keys),
          next_tile(keys.begin / TILE_KEYS), stage(0)
    {
        const uint32_t lane_block = block_of(next_tile + lane_index());
        __syncthreads(); /* Whatever used the stages before is done. */
        NO_UNROLL
        for (uint32_t i = 0; i + 1 < Shape::STAGES; i++)
            copy(shuffle(lane_block, i));
        next_block = shuffle(lane_block, Shape::STAGES - 1);
    }

    /* The oldest tile, valid until the next call. */
    DEVICE_INLINE const char *take()
    {
        async_wait<Shape::STAGES - 2>();
        __syncthreads();
        copy(next_block);
        next_block = block_of(next_tile);
        if (args.cache.type != KV_F16) {
            const uint32_t first_key = (next_tile - Shape::STAGES) * TILE_KEYS;
            widen_stage<Shape::THREADS, false>(args.cache, groups(), 2 * Shape::DIM,
                                               {keys.begin - first_key, keys.end - first_key});
        }
        return lines();
    }
};

template <typename Shape>
DEVICE_INLINE void run_task(const attention_arguments &args, const attention_task &task)
{
    const range keys = task_keys(args, task, task.queries);
    if (keys.begin >= keys.end)
        return;
    tile_stream<Shape> stream(args, task, keys);

    const uint32_t warp = shuffle(warp_index(), 0); /* Shows the compiler that lanes agree. */
    const uint32_t first_query =
        min(task.queries.begin + warp * Shape::WARP_QUERIES, task.queries.end);
    const range warp_queries = {first_query,
                                min(first_query + Shape::WARP_QUERIES, task.queries.end)};
    const uint32_t count = warp_queries.end - warp_queries.begin;
    const lane_query mine = lane_query_of(args, task, warp_queries);
    const range tiles = units_of<TILE_KEYS>(task_keys(args, task, warp_queries));
    const range unmasked =
        unmasked_tiles(args, shuffle(mine.position, 0), shuffle(mine.position, WARP_LANES - 1));
    char *queries =
        shared_memory<char>() + Shape::STAGES * Shape::STAGE_BYTES + warp * Shape::WARP_QUERY_BYTES;
    warp_state<Shape> state;
    load_queries(args, mine, count, queries, state);
    softmax_sum total = {NO_CEILING, 0.0F};

    constexpr uint32_t SPLIT_TILES = SPLIT_KEYS / TILE_KEYS;
    for (uint32_t tile = keys.begin / TILE_KEYS; tile * TILE_KEYS < keys.end;) {
        const uint32_t begin = tile;
        start_split(state, queries);
        do {
            const char *stage = stream.take();
            if (tile >= tiles.begin && tile < tiles.end)
                attend_to_tile(state, queries, stage, tile,
                               tile < unmasked.begin || tile >= unmasked.end, args.window);
        } while (++tile % SPLIT_TILES != 0 && tile * TILE_KEYS < keys.end);
        if (tile <= tiles.begin || begin >= tiles.end)
            continue;
        const bool first = begin <= tiles.begin, last = tile >= tiles.end;
        if (task.first_record != NO_RECORD)
            save_records(args, state, mine.destination, count);
        else if (args.head_dim % 4 == 0)
            merge_into_output<Shape, true>(args, state, total, mine.destination, count, first,
                                           last);
        else
            merge_into_output<Shape, false>(args, state, total, mine.destination, count, first,
                                            last);
    }
}

/* A block runs one wide task. How many narrow ones there are depends on positions, so their
 * blocks take turns until none is left. */
template <typename Shape>
__global__ void __launch_bounds__(Shape::THREADS, Shape::MIN_BLOCKS)
    attend(const __grid_constant__ attention_arguments args)
{
    task_cursor cursor = {};
    attention_task task;
    for (uint32_t index = blockIdx.x;
         find_task<Shape::WIDE, Shape::QUERIES>(args, index, cursor, task); index += gridDim.x) {
        run_task<Shape>(args, task);
        if (Shape::WIDE)
            break;
    }
}

/* Merges four elements of `count` consecutive records. */
DEVICE_INLINE float4 merge_four(const attention_arguments &args, uint32_t first_record,
                                uint32_t count, uint32_t element)
{
    softmax_sum total = {NO_CEILING, 0.0F};
    float4 values = make_float4(0, 0, 0, 0);
    for (uint32_t done = 0; done < count; done += MERGE_BATCH) {
        softmax_sum sums[MERGE_BATCH];
        float4 parts[MERGE_BATCH];
        UNROLL
        for (uint32_t i = 0; i < MERGE_BATCH; i++) {
            const size_t record = first_record + min(done + i, count - 1);
            sums[i] = load_streaming(args.record_sums + record);
            parts[i] =
                load_streaming((const float4 *)(args.record_values +
                                                record * record_floats(args.head_dim) + element));
        }
        UNROLL
        for (uint32_t i = 0; i < MERGE_BATCH; i++)
            if (done + i < count)
                values = merged(merge_split(total, sums[i]), values, parts[i]);
    }
    return scaled(values, 1.0F / total.weight);
}

/* A thread finishes four elements of a row whose span has records. */
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_records(const __grid_constant__ attention_arguments args)
{
    const uint32_t row = blockIdx.x, column = (blockIdx.y * MERGE_THREADS + threadIdx.x) * 4;
    const uint32_t head = column / record_floats(args.head_dim);
    const uint32_t element = column % record_floats(args.head_dim);
    const uint32_t span_index = args.row_spans[row];
    const cuda_span span = args.spans[span_index];
    if (head >= args.head_count || is_wide(args, span))
        return;
    const uint32_t first_record = args.first_records[span_index];
    if (first_record == NO_RECORD)
        return;
    const uint32_t token = row - span.first_row, position = span.first_position + token;
    const range seen = units_of<SPLIT_KEYS>(visible_keys(args, position, position));
    const float4 values = merge_four(
        args, record_index(args, first_record, span_splits(args, span), token, head, seen.begin),
        seen.end - seen.begin, element);
    store_four<false>(args.out + row * args.out_stride + (args.first_head + head) * args.head_dim,
                      element, args.head_dim, values);
}

template <uint32_t DIM>
void launch_attention(cuda_queue *queue, const attention_arguments &args, const cuda_batch &batch)
{
    using wide = attention_shape<DIM, true>;
    using narrow = attention_shape<DIM, false>;
    const task_census census = count_tasks(args, batch, wide::QUERIES);
    const uint32_t scale_bytes = args.cache.group_bytes != 0 ? wide::STAGES * wide::SCALE_BYTES : 0;
    if (census.wide_tasks != 0)
        launch(queue, "attention_wide", attend<wide>, census.wide_tasks, wide::THREADS,
               wide::SHARED_BYTES + scale_bytes, args);
    if (!census.any_narrow)
        return;
    const uint32_t resident =
        SM_SHARED_BYTES / (narrow::SHARED_BYTES + scale_bytes + BLOCK_RESERVED_BYTES);
    launch(queue, "attention_narrow", attend<narrow>, queue->sm_count * resident, narrow::THREADS,
           narrow::SHARED_BYTES + scale_bytes, args);
    launch_attention_merge(queue, args, batch.rows);
}

size_t first_records_bytes(uint32_t span_count)
{
    return ROUND_UP(span_count * sizeof(uint32_t), SCRATCH_ALIGNMENT);
}

void divide_scratch(attention_arguments &args, char *scratch, size_t scratch_bytes)
{
    const size_t header_bytes = first_records_bytes(args.span_count);
    assert(scratch_bytes >= header_bytes);
    const size_t value_bytes = record_floats(args.head_dim) * sizeof(float);
    const size_t capacity =
        MIN_OF((scratch_bytes - header_bytes) / (value_bytes + sizeof(softmax_sum)), MAX_RECORDS);
    args.record_capacity = (uint32_t)capacity;
    args.first_records = (uint32_t *)scratch;
    args.record_values = (float *)(scratch + header_bytes);
    args.record_sums = (softmax_sum *)(scratch + header_bytes + capacity * value_bytes);
}

} // namespace

size_t cuda_attention_scratch_bytes(const backend_limits *limits)
{
    return first_records_bytes(limits->rows) + limits->query_heads * HEAD_SCRATCH_BYTES;
}

void launch_attention_merge(cuda_queue *queue, const attention_arguments &args, uint32_t rows)
{
    const uint32_t fours = args.head_count * record_floats(args.head_dim) / 4;
    launch(queue, "attention_merge", merge_records, dim3(rows, DIV_UP(fours, MERGE_THREADS)),
           MERGE_THREADS, 0, args);
}

attention_arguments attention_arguments_of(const attention_op *op, const cuda_batch *batch,
                                           void *scratch, size_t scratch_bytes)
{
    assert((uint64_t)batch->rows * MAX_OF(op->query.stride, op->out.stride) <= UINT32_MAX);
    attention_arguments args = {};
    args.cache = kv_cache_of(op->kv);
    args.spans = batch->spans;
    args.row_spans = batch->row_spans;
    args.blocks = batch->blocks;
    const activations query = kv_is_quantised(op->kv.type) ? op->out : op->query;
    args.query = (const float *)cuda_address(query.buffer);
    args.out = (float *)cuda_address(op->out.buffer);
    args.span_count = batch->span_count;
    args.query_stride = query.stride;
    args.out_stride = op->out.stride;
    args.head_dim = op->kv.head_dim;
    args.first_head = op->query_heads.begin;
    args.head_count = op->query_heads.end - op->query_heads.begin;
    args.first_kv_head = op->query_heads.begin / op->group_size;
    args.kv_head_count = DIV_UP(op->query_heads.end, op->group_size) - args.first_kv_head;
    args.group_size = op->group_size;
    args.window = op->window != 0 ? MIN_OF(op->window, (uint32_t)INT32_MAX) : INT32_MAX;
    args.scale = op->scale * EXP_LOG2_E;
    divide_scratch(args, (char *)scratch, scratch_bytes);
    return args;
}

void cuda_attention(cuda_queue *queue, const attention_op *op, const cuda_batch *batch,
                    void *scratch, size_t scratch_bytes)
{
    if (batch->rows == 0 || op->query_heads.begin == op->query_heads.end)
        return;
    assert(op->kv.head_dim <= MAX_HEAD_DIM);
    const attention_arguments args = attention_arguments_of(op, batch, scratch, scratch_bytes);
    launch_mix(queue, op, op->query, batch->rows);
    if (args.head_dim <= 32)
        launch_attention<32>(queue, args, *batch);
    else if (args.head_dim <= 64)
        launch_attention<64>(queue, args, *batch);
    else if (args.head_dim <= 128)
        launch_attention<128>(queue, args, *batch);
    else
        launch_attention<256>(queue, args, *batch);
    launch_mix(queue, op, op->out, batch->rows);
}
