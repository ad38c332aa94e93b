/* kv_write.cu: finishes a batch's queries and keys, and stores its keys and values; and mixes
 * the heads that meet a quantised cache.
 *
 * A warp takes one head of one row. The arithmetic is the CPU's, step for step. */
#include "base/macros.h"
#include "kernels/cuda/attention_tasks.cuh"
#include "kernels/cuda/kv_rounding.cuh"

namespace
{

constexpr uint32_t BLOCK_WARPS = 4;
constexpr uint32_t LANE_ELEMENTS = MAX_HEAD_DIM / WARP_LANES;

struct head_norm {
    const float *weight;
    const float *bias;
    uint32_t kind;
    float epsilon;
};

struct kv_write_arguments {
    kv_cache cache;
    const cuda_span *spans;
    const uint32_t *row_spans;
    const uint32_t *blocks;
    float *query;
    const float *key;
    const float *value;
    const float *rotation;
    head_norm query_norm, key_norm;
    uint32_t query_stride, key_stride, value_stride;
    uint32_t head_dim;
    uint32_t kv_head_count;
    uint32_t first_query_head, query_head_count;
    uint32_t unused;
};

/* Element lane + 32 i of `count` floats, or zero. */
template <uint32_t COUNT>
DEVICE_INLINE void load_elements(float (&out)[COUNT], const float *in, uint32_t count)
{
    UNROLL
    for (uint32_t i = 0; i < COUNT; i++) {
        const uint32_t element = lane_index() + i * WARP_LANES;
        out[i] = element < count ? in[element] : 0.0F;
    }
}

/* The head's mean, and the factor that then gives it unit variance. */
DEVICE_INLINE float2 measure_head(const head_norm &norm, const float *head, uint32_t head_dim)
{
    float elements[LANE_ELEMENTS];
    load_elements(elements, head, head_dim);
    float mean = 0.0F;
    if (norm.kind == NORM_LAYER) {
        UNROLL
        for (float element : elements)
            mean += element;
        mean = fold_lanes(mean) / (float)head_dim;
    }
    float squares = 0.0F;
    UNROLL
    for (uint32_t i = 0; i < LANE_ELEMENTS; i++)
        if (lane_index() + i * WARP_LANES < head_dim)
            squares = fmaf(elements[i] - mean, elements[i] - mean, squares);
    return make_float2(mean, 1.0F / sqrtf(fold_lanes(squares) / (float)head_dim + norm.epsilon));
}

/* A head as its two halves, since rotation pairs their elements. The first may be one longer. */
struct head_halves {
    float low[LANE_ELEMENTS / 2], high[LANE_ELEMENTS / 2];
};

DEVICE_INLINE head_halves load_halves(const float *head, uint32_t head_dim)
{
    head_halves halves;
    load_elements(halves.low, head, DIV_UP(head_dim, 2));
    load_elements(halves.high, head + DIV_UP(head_dim, 2), head_dim / 2);
    return halves;
}

/* Calls visit(element, value) for this lane's part of the head. */
template <typename Visit>
DEVICE_INLINE void visit_halves(head_halves &halves, uint32_t head_dim, Visit visit)
{
    UNROLL
    for (uint32_t i = 0; i < LANE_ELEMENTS / 2; i++) {
        const uint32_t element = lane_index() + i * WARP_LANES;
        if (element < DIV_UP(head_dim, 2))
            visit(element, halves.low[i]);
        if (element < head_dim / 2)
            visit(element + DIV_UP(head_dim, 2), halves.high[i]);
    }
}

DEVICE_INLINE head_halves position_head(const kv_write_arguments &args, const head_norm &norm,
                                        const float *head, uint32_t row)
{
    const uint32_t head_dim = args.head_dim;
    head_halves halves = load_halves(head, head_dim);
    if (norm.kind != NORM_NONE) {
        const float2 measures = measure_head(norm, head, head_dim);
        visit_halves(halves, head_dim, [&](uint32_t element, float &value) {
            value = (value - measures.x) * measures.y * norm.weight[element];
            if (norm.bias != nullptr)
                value += norm.bias[element];
        });
    }
    if (args.rotation != nullptr) {
        const head_halves turn = load_halves(args.rotation + (size_t)row * head_dim, head_dim);
        UNROLL
        for (uint32_t i = 0; i < LANE_ELEMENTS / 2; i++) {
            const float x = halves.low[i], y = halves.high[i];
            halves.low[i] = x * turn.low[i] - y * turn.high[i];
            halves.high[i] = y * turn.low[i] + x * turn.high[i];
        }
    }
    return halves;
}

DEVICE_INLINE void finish_query(const kv_write_arguments &args, uint32_t row, uint32_t head)
{
    float *query = args.query + (size_t)row * args.query_stride + head * args.head_dim;
    head_halves halves = position_head(args, args.query_norm, query, row);
    warp_barrier(); /* Other lanes read these elements for the norm. */
    visit_halves(halves, args.head_dim,
                 [&](uint32_t element, float value) { query[element] = value; });
}

/* The key passes through shared memory, since groups do not follow its halves. */
DEVICE_INLINE void store_quantised(const kv_write_arguments &args, head_halves &key,
                                   const float *value, char *stored, uint32_t slot)
{
    float *whole = shared_memory<float>() + warp_index() * MAX_HEAD_DIM;
    const bool has_nan = store_groups(args.cache, stored + args.cache.head_bytes / 2, slot, value,
                                      args.head_dim, GROUPS_VALUE);
    visit_halves(key, args.head_dim,
                 [&](uint32_t element, float each) { whole[element] = has_nan ? NAN : each; });
    warp_barrier();
    store_groups(args.cache, stored, slot, whole, args.head_dim, GROUPS_KEY);
}

DEVICE_INLINE void store_head(const kv_write_arguments &args, uint32_t row, uint32_t head)
{
    const uint32_t head_dim = args.head_dim;
    const cuda_span span = args.spans[args.row_spans[row]];
    const uint32_t position = span.first_position + (row - span.first_row);
    const uint32_t block = args.blocks[span.first_block + position / KV_BLOCK_TOKENS];
    const uint32_t slot = position % KV_BLOCK_TOKENS;
    uint16_t *stored = (uint16_t *)cached_head(args.cache, block, head);

    const float *value_row = args.value + (size_t)row * args.value_stride + head * head_dim;
    float values[LANE_ELEMENTS];
    load_elements(values, value_row, head_dim);
    head_halves key = position_head(
        args, args.key_norm, args.key + (size_t)row * args.key_stride + head * head_dim, row);
    if (args.cache.group_bytes != 0) {
        store_quantised(args, key, value_row, (char *)stored, slot);
        return;
    }
    bool has_nan = false;
    UNROLL
    for (float value : values)
        has_nan |= value != value;
    has_nan = warp_ballot(has_nan) != 0;

    visit_halves(key, head_dim, [&](uint32_t element, float value) {
        stored[key_index(element, slot)] = cached_half(args.cache, has_nan ? NAN : value);
    });
    UNROLL
    for (uint32_t i = 0; i < LANE_ELEMENTS; i++)
        if (i * WARP_LANES < head_dim)
            stored[value_index(head_dim, lane_index() + i * WARP_LANES, slot)] =
                cached_half(args.cache, has_nan ? 0 : values[i]);
}

__global__ void __launch_bounds__(BLOCK_WARPS *WARP_LANES) kv_write(const kv_write_arguments args)
{
    const uint32_t row = blockIdx.x;
    const uint32_t index = blockIdx.y * BLOCK_WARPS + warp_index();
    if (index < args.kv_head_count)
        store_head(args, row, args.cache.first_head + index);
    else if (index - args.kv_head_count < args.query_head_count)
        finish_query(args, row, args.first_query_head + index - args.kv_head_count);
}

struct mix_arguments {
    const float *from; /* Both at the first head. */
    float *to;
    uint32_t from_stride, to_stride;
    uint32_t head_dim, head_count;
};

/* A warp takes one group of one head. */
__global__ void __launch_bounds__(BLOCK_WARPS *WARP_LANES) mix_heads(const mix_arguments args)
{
    const uint32_t groups = DIV_UP(args.head_dim, KV_GROUP_ELEMENTS);
    const uint32_t index = blockIdx.y * BLOCK_WARPS + warp_index();
    if (index >= args.head_count * groups)
        return;
    const uint32_t element = index % groups * KV_GROUP_ELEMENTS + lane_index();
    const uint32_t head = index / groups * args.head_dim;
    const float value = mixed_element(args.from + (size_t)blockIdx.x * args.from_stride + head,
                                      element, args.head_dim);
    if (element < args.head_dim)
        args.to[(size_t)blockIdx.x * args.to_stride + head + element] = value;
}

const float *floats_or_null(const buffer *vector)
{
    return vector != nullptr ? (const float *)cuda_address(vector) : nullptr;
}

head_norm head_norm_of(const struct norm &norm)
{
    if (norm.kind == NORM_NONE)
        return {nullptr, nullptr, NORM_NONE, 0.0F};
    return {floats_or_null(norm.weight), floats_or_null(norm.bias), (uint32_t)norm.kind,
            norm.epsilon};
}

} // namespace

void launch_mix(cuda_queue *queue, const attention_op *op, activations from, uint32_t rows)
{
    if (!kv_is_quantised(op->kv.type))
        return;
    const uint32_t head_dim = op->kv.head_dim, first = op->query_heads.begin * head_dim;
    const mix_arguments args = {floats_or_null(from.buffer) + first,
                                (float *)cuda_address(op->out.buffer) + first,
                                from.stride,
                                op->out.stride,
                                head_dim,
                                op->query_heads.end - op->query_heads.begin};
    const uint32_t warps = args.head_count * DIV_UP(head_dim, KV_GROUP_ELEMENTS);
    launch(queue, "mix_heads", mix_heads, dim3(rows, DIV_UP(warps, BLOCK_WARPS)),
           BLOCK_WARPS * WARP_LANES, 0, args);
}

void cuda_kv_write(cuda_queue *queue, const kv_write_op *op, const cuda_batch *batch)
{
    const bool queries_change = op->query_norm.kind != NORM_NONE || op->rotation != nullptr;
    const uint32_t query_heads = queries_change ? op->query_heads.end - op->query_heads.begin : 0;
    const uint32_t kv_heads = op->kv.heads.end - op->kv.heads.begin;
    if (batch->rows == 0 || kv_heads + query_heads == 0)
        return;
    kv_write_arguments args = {};
    args.cache = kv_cache_of(op->kv);
    args.spans = batch->spans;
    args.row_spans = batch->row_spans;
    args.blocks = batch->blocks;
    args.query = (float *)cuda_address(op->query.buffer);
    args.key = floats_or_null(op->key.buffer);
    args.value = floats_or_null(op->value.buffer);
    args.rotation = floats_or_null(op->rotation);
    args.query_norm = head_norm_of(op->query_norm);
    args.key_norm = head_norm_of(op->key_norm);
    args.query_stride = op->query.stride;
    args.key_stride = op->key.stride;
    args.value_stride = op->value.stride;
    args.head_dim = op->kv.head_dim;
    args.kv_head_count = kv_heads;
    args.first_query_head = op->query_heads.begin;
    args.query_head_count = query_heads;
    launch(queue, "kv_write", kv_write,
           dim3(batch->rows, DIV_UP(kv_heads + query_heads, BLOCK_WARPS)), BLOCK_WARPS * WARP_LANES,
           kv_is_quantised(op->kv.type) ? BLOCK_WARPS * MAX_HEAD_DIM * sizeof(float) : 0, args);
}
