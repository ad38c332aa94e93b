/* attention_tasks.cuh: how a batch's attention divides into tasks, which blocks work out for
 * themselves from the spans on the device, so that a launch does not depend on any position.
 *
 * A task is some queries that share a KV head, numbered token by token, against a range of keys.
 * A span with many queries is wide: its tasks take all their keys. Any other is narrow: each split
 * of its keys is a task that saves records in scratch, while there is room. */
#pragma once

#include "base/macros.h"
#include "kernels/cuda/attention_cache.cuh"
#include "kernels/cuda/attention_softmax.cuh"

/* These two fix the order of the sums. */
constexpr uint32_t TILE_KEYS = KV_BLOCK_TOKENS;
constexpr uint32_t SPLIT_KEYS = 256;

constexpr uint32_t MAX_NARROW_QUERIES = 128;
constexpr uint32_t NO_RECORD = UINT32_MAX;

struct attention_arguments {
    kv_cache cache;
    const cuda_span *spans;
    const uint32_t *row_spans;
    const uint32_t *blocks;
    const float *query;
    float *out;
    /* Scratch. A record is one query's result for one split; a span's are [row][head][split]. */
    uint32_t *first_records; /* Of each narrow span, or NO_RECORD. */
    softmax_sum *record_sums;
    float *record_values;
    uint32_t record_capacity;
    uint32_t span_count;
    uint32_t query_stride, out_stride;
    uint32_t head_dim;
    uint32_t first_head, head_count;
    uint32_t first_kv_head, kv_head_count;
    uint32_t group_size;
    uint32_t window; /* Never 0. */
    float scale;     /* To powers of two. */
};

/* In attention.cu. The merge follows the narrow tasks. */
attention_arguments attention_arguments_of(const attention_op *op, const cuda_batch *batch,
                                           void *scratch, size_t scratch_bytes);
void launch_attention_merge(cuda_queue *queue, const attention_arguments &args, uint32_t rows);

/* In kv_write.cu. If the cache is quantised, op->out receives the mixed query heads of `from`:
 * first the queries, which tasks then read there, and in the end the results. */
void launch_mix(cuda_queue *queue, const attention_op *op, activations from, uint32_t rows);

/* The most queries that the span has for one KV head. */
__host__ DEVICE_INLINE uint32_t span_queries(const attention_arguments &args, const cuda_span &span)
{
    return span.row_count * MIN_OF(args.group_size, args.head_count);
}

__host__ DEVICE_INLINE bool is_wide(const attention_arguments &args, const cuda_span &span)
{
    return span.row_count > 1 && span_queries(args, span) > MAX_NARROW_QUERIES;
}

struct task_census {
    uint32_t wide_tasks;
    bool any_narrow;
};

inline task_census count_tasks(const attention_arguments &args, const cuda_batch &batch,
                               uint32_t wide_queries)
{
    task_census census = {0, false};
    for (uint32_t i = 0; i < batch.span_count; i++) {
        const cuda_span &span = batch.host_spans[i];
        if (is_wide(args, span))
            census.wide_tasks +=
                DIV_UP(span_queries(args, span), wide_queries) * args.kv_head_count;
        else
            census.any_narrow = true;
    }
    return census;
}

/* The keys that any token from `first` to `last` sees. */
DEVICE_INLINE range visible_keys(const attention_arguments &args, uint32_t first, uint32_t last)
{
    return {first >= args.window ? first + 1 - args.window : 0, last + 1};
}

/* The tiles or splits that hold some keys. */
template <uint32_t UNIT> DEVICE_INLINE range units_of(range keys)
{
    return {keys.begin / UNIT, DIV_UP(keys.end, UNIT)};
}

/* The tiles in which every query from the first position to the last sees every key. */
DEVICE_INLINE range unmasked_tiles(const attention_arguments &args, uint32_t first, uint32_t last)
{
    return {DIV_UP(visible_keys(args, last, last).begin, TILE_KEYS), (first + 1) / TILE_KEYS};
}

DEVICE_INLINE range span_splits(const attention_arguments &args, const cuda_span &span)
{
    return units_of<SPLIT_KEYS>(
        visible_keys(args, span.first_position, span.first_position + span.row_count - 1));
}

/* `head` counts from the shard's first. */
DEVICE_INLINE uint32_t record_index(const attention_arguments &args, uint32_t first_record,
                                    range splits, uint32_t token, uint32_t head, uint32_t split)
{
    return first_record + (token * args.head_count + head) * (splits.end - splits.begin) +
           (split - splits.begin);
}

struct attention_task {
    cuda_span span;
    uint32_t kv_head;
    uint32_t first_head, heads;
    range queries;
    uint32_t first_record; /* The span's, or NO_RECORD if the task takes every split. */
    uint32_t split;
};

/* The keys that some of the task's queries see, and that it is to take. May be empty. */
DEVICE_INLINE range task_keys(const attention_arguments &args, const attention_task &task,
                              range queries)
{
    if (queries.begin >= queries.end)
        return {0, 0};
    range keys = visible_keys(args, task.span.first_position + queries.begin / task.heads,
                              task.span.first_position + (queries.end - 1) / task.heads);
    if (task.first_record != NO_RECORD)
        keys = {max(keys.begin, task.split * SPLIT_KEYS),
                min(keys.end, (task.split + 1) * SPLIT_KEYS)};
    return keys;
}

/* A place in the list of spans, with what the spans before it take. */
struct task_cursor {
    uint32_t span, tasks, records;
};

DEVICE_INLINE uint32_t sum_through_lane(uint32_t value)
{
    UNROLL
    for (uint32_t distance = 1; distance < WARP_LANES; distance *= 2) {
        const uint32_t earlier = shuffle_up(value, distance);
        value += lane_index() >= distance ? earlier : 0;
    }
    return value;
}

/* The records that a narrow span would like: none if it has one split, or could never fit. */
DEVICE_INLINE uint32_t wanted_records(const attention_arguments &args, const cuda_span &span,
                                      uint32_t splits)
{
    const uint64_t records = (uint64_t)span.row_count * args.head_count * splits;
    return splits > 1 && records <= args.record_capacity ? (uint32_t)records : 0;
}

/* Fills in task number `index` of its span. Neighbours share keys, and the longest come first. */
template <uint32_t QUERIES>
DEVICE_INLINE void place_task(const attention_arguments &args, uint32_t index, attention_task &task)
{
    const uint32_t groups = DIV_UP(span_queries(args, task.span), QUERIES);
    const uint32_t rest = index / args.kv_head_count;
    task.kv_head = args.first_kv_head + index % args.kv_head_count;
    task.first_head = max(task.kv_head * args.group_size, args.first_head);
    task.heads = min((task.kv_head + 1) * args.group_size, args.first_head + args.head_count) -
                 task.first_head;
    const uint32_t first_query = (groups - 1 - rest % groups) * QUERIES;
    task.queries = {first_query, min(first_query + QUERIES, task.span.row_count * task.heads)};
    task.split = span_splits(args, task.span).begin + rest / groups;
}

/* Finds a task of the wide or the narrow spans, looking at 32 spans at a time from the cursor on;
 * false if there are fewer. The first task of a narrow span notes where the span's records are. */
template <bool WIDE, uint32_t QUERIES>
DEVICE_INLINE bool find_task(const attention_arguments &args, uint32_t index, task_cursor &cursor,
                             attention_task &task)
{
    for (; cursor.span < args.span_count; cursor.span += WARP_LANES) {
        const uint32_t mine = cursor.span + lane_index();
        const cuda_span span = args.spans[min(mine, args.span_count - 1)];
        const bool counts = mine < args.span_count && is_wide(args, span) == WIDE;
        uint32_t tasks =
            counts ? DIV_UP(span_queries(args, span), QUERIES) * args.kv_head_count : 0;
        uint32_t first_record = NO_RECORD, record_end = 0;
        if constexpr (!WIDE) {
            const range splits = span_splits(args, span);
            const uint32_t records =
                counts ? wanted_records(args, span, splits.end - splits.begin) : 0;
            record_end = cursor.records + sum_through_lane(records);
            if (records != 0 && record_end <= args.record_capacity) {
                first_record = record_end - records;
                tasks *= splits.end - splits.begin;
            }
        }
        const uint32_t task_end = cursor.tasks + sum_through_lane(tasks);
        const uint32_t owner = __popc(warp_ballot(task_end <= index));
        if (owner < WARP_LANES) {
            const uint32_t index_in_span = index - shuffle(task_end - tasks, owner);
            task.span = {shuffle(span.first_row, owner), shuffle(span.row_count, owner),
                         shuffle(span.first_position, owner), shuffle(span.first_block, owner)};
            task.first_record = WIDE ? NO_RECORD : shuffle(first_record, owner);
            place_task<QUERIES>(args, index_in_span, task);
            if (!WIDE && index_in_span == 0 && threadIdx.x == 0)
                args.first_records[cursor.span + owner] = task.first_record;
            return true;
        }
        cursor.tasks = shuffle(task_end, WARP_LANES - 1);
        cursor.records = min(shuffle(record_end, WARP_LANES - 1), args.record_capacity);
    }
    return false;
}
