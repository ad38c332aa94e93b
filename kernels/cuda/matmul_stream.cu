/* matmul_stream.cu: the matmul of a few tokens with quantised weights.
 *
 * One block stays on each SM, and takes one tile after another. Each of its warps has one part of
 * the tile's columns, which it loads straight into registers. A register is asked for again as
 * soon as it has been used, so loads stay in flight from one tile to the next. */
#include "kernels/cuda/matmul_inputs.cuh"

namespace
{

constexpr uint32_t THREADS = MAX_PARTS * WARP_LANES;
constexpr uint32_t SUMS_STRIDE = TILE_ROWS + 4;
static_assert(THREADS == PREPARE_THREADS, "a block prepares its own inputs");
static_assert(THREADS >= MAX_STREAM_TOKENS * TILE_ROWS, "each output has a thread to finish it");

/* Shared memory. The vectors of a token that the block prepares follow it. */
template <uint32_t GROUPS> struct alignas(128) Space {
    float sums[MAX_PARTS][GROUPS * GROUP_TOKENS * SUMS_STRIDE];
    PrepareSpace prepare;
    float input_scale;
};

struct StreamArguments {
    Product product;
    RawInputs raw; /* For a kernel that prepares its own inputs. */
    uint32_t tile_count;
    uint32_t side_count; /* 2 when gated: a tile of the gate, then the same tile of the factors. */
};

/* The runs that a warp has in flight: as many as its 128 registers allow. */
template <typename Weights, uint32_t GROUPS>
constexpr uint32_t RUNS = Weights::BITS <= 4 && GROUPS == 1 ? 2 : 1;

template <typename Weights> struct Run {
    PackedWeights<Weights, TILE_HALVES> loads[RUN_BLOCKS / Weights::LOAD_BLOCKS];
};

/* Some consecutive blocks. Those from `count` on, which may be negative, are read as zeros. */
struct Blocks {
    const char *address; /* Of the first; or in a coded layout, of its tile. */
    int count;
    uint32_t first; /* In a coded layout. */
};

template <typename Weights> DEVICE_INLINE Blocks skip_blocks(Blocks blocks, uint32_t count)
{
    if constexpr (Weights::CODED)
        return {blocks.address, blocks.count - (int)count, blocks.first + count};
    else
        return {blocks.address + count * Weights::BLOCK_BYTES, blocks.count - (int)count, 0};
}

template <typename Weights>
DEVICE_INLINE Run<Weights> load_run(const Coding &coding, Blocks blocks, uint32_t index)
{
    Run<Weights> run = {};
    UNROLL
    for (uint32_t i = 0; i < RUN_BLOCKS / Weights::LOAD_BLOCKS; i++) {
        const uint32_t block = index * RUN_BLOCKS + i * Weights::LOAD_BLOCKS;
        if ((int)block >= blocks.count)
            continue;
        if constexpr (Weights::CODED)
            run.loads[i] = stream_slice<Weights>(
                coding, blocks.address, blocks.first / SLICE_BLOCKS + block / SLICE_BLOCKS);
        else
            run.loads[i] = load_packed<Weights, TILE_HALVES, true>(
                blocks.address + block * Weights::BLOCK_BYTES, 0);
    }
    return run;
}

/* Lanes beyond the last token repeat it, and their sums are dropped. */
template <typename Weights, uint32_t GROUPS>
DEVICE_INLINE void multiply_run(float (&sums)[GROUPS][TILE_HALVES][4], const Run<Weights> &run,
                                const Coding &coding, const uint4 *vectors, uint32_t tokens,
                                uint32_t first_block)
{
    static_assert(PLANES<Weights::FORM> == 1, "inputs are loaded as one plane");
    InputFragment<Weights::FORM> inputs[RUN_BLOCKS][GROUPS];
    UNROLL
    for (uint32_t i = 0; i < RUN_BLOCKS * GROUPS; i++) {
        const uint32_t block = i / GROUPS, group = i % GROUPS;
        const uint32_t token = min(group * GROUP_TOKENS + lane_index() / 4, tokens - 1);
        const InputPlace place = input_place<Weights>(block);
        inputs[block][group].planes[0] =
            vectors[((first_block + place.block) * tokens + token) * TOKEN_VECTORS + place.vector];
    }
    constexpr uint32_t LOAD_STEPS = Weights::LOAD_BLOCKS * BLOCK_STEPS;
    Decoder<Weights, TILE_HALVES> decoder;
    UNROLL
    for (uint32_t i = 0; i < RUN_BLOCKS * BLOCK_STEPS; i++) {
        const uint32_t block = i / BLOCK_STEPS, step = i % BLOCK_STEPS;
        if (i % LOAD_STEPS == 0)
            decoder.start(run.loads[i / LOAD_STEPS], coding);
        UNROLL
        for (uint32_t half = 0; half < TILE_HALVES; half++) {
            const auto weights = decoder.fragment(coding, half, i % LOAD_STEPS);
            UNROLL
            for (uint32_t group = 0; group < GROUPS; group++)
                multiply_step(sums[group][half], weights, inputs[block][group], step);
        }
    }
}

template <typename Weights>
DEVICE_INLINE const char *tile_of(const Product &product, uint32_t unit, uint32_t side)
{
    const Target &source = product.targets[side == 0 ? target_index(product, unit) : 1];
    return tile_address<Weights>(product, source.weights,
                                 unit - target_of(product, unit).first_unit);
}

/* This warp's part of a tile, which is empty past the last tile or the last column. */
template <typename Weights>
DEVICE_INLINE Blocks part_of(const StreamArguments &arguments, uint32_t unit, uint32_t side)
{
    const Product &product = arguments.product;
    const uint32_t first = warp_index() * product.part_blocks;
    if (unit >= arguments.tile_count || first >= product.block_count)
        return {};
    Blocks part = skip_blocks<Weights>({tile_of<Weights>(product, unit, side), 0, 0}, first);
    part.count = (int)min(product.part_blocks, product.block_count - first);
    return part;
}

/* Multiplies `part`, which starts at `block` of its tile. Its first runs are in `runs`, where those
 * of `next` are left. */
template <typename Weights, uint32_t GROUPS>
DEVICE_INLINE void multiply_part(Run<Weights> (&runs)[RUNS<Weights, GROUPS>], const Coding &coding,
                                 Blocks part, Blocks next, const uint4 *vectors, uint32_t tokens,
                                 uint32_t block, float *table)
{
    constexpr int ROUND_BLOCKS = RUNS<Weights, GROUPS> * RUN_BLOCKS;
    float sums[GROUPS][TILE_HALVES][4] = {};
    NO_UNROLL
    for (int left = part.count; left > 0; left -= ROUND_BLOCKS) {
        part = skip_blocks<Weights>({part.address, left, part.first}, ROUND_BLOCKS);
        const Blocks ahead = part.count > 0 ? part : next;
        UNROLL
        for (uint32_t i = 0; i < RUNS<Weights, GROUPS>; i++) {
            if (left > (int)(i * RUN_BLOCKS))
                multiply_run(sums, runs[i], coding, vectors, tokens, block);
            runs[i] = load_run<Weights>(coding, ahead, i);
            block += RUN_BLOCKS;
        }
    }
    __syncthreads(); /* The last tile's sums have been read. */
    UNROLL
    for (uint32_t i = 0; i < GROUPS * TILE_HALVES; i++) {
        const uint32_t group = i / TILE_HALVES, half = i % TILE_HALVES;
        spread_sums(table + group * GROUP_TOKENS * SUMS_STRIDE + half * HALF_ROWS, SUMS_STRIDE,
                    sums[group][half]);
    }
    __syncthreads();
}

/* Warp t finishes token t, and each lane one row. A gate's value is returned, for the next side. */
template <uint32_t GROUPS>
DEVICE_INLINE float finish_side(const StreamArguments &arguments, const Space<GROUPS> *space,
                                uint32_t unit, uint32_t side, float scale, float gate)
{
    const Product &product = arguments.product;
    const Target &target = target_of(product, unit);
    const uint32_t row = (unit - target.first_unit) * TILE_ROWS + lane_index();
    float *out = target.out + (size_t)warp_index() * target.out_stride + row;
    const float old = product.store != STORE_SET ? *out : 0.0F;
    const float bias = bias_of(side == 0 ? target : product.targets[1], row);
    float sum = 0.0F;
    UNROLL
    for (uint32_t part = 0; part < MAX_PARTS; part++)
        sum += space->sums[part][warp_index() * SUMS_STRIDE + lane_index()];
    const float value = side == 0 ? finish(sum, scale, bias, product.activation)
                                  : gate * finish(sum, scale, bias, ACTIVATION_NONE);
    if (side + 1 == arguments.side_count)
        *out = stored(product.store, old, value, row < target.real_rows);
    return value;
}

/* In a coded layout, a kernel that PREPARES also takes prepared inputs, which saves a kernel. */
template <typename Weights, uint32_t GROUPS, bool PREPARES>
__global__ void __launch_bounds__(THREADS, 1)
    stream(const __grid_constant__ StreamArguments arguments)
{
    const Product &product = arguments.product;
    Space<GROUPS> *space = shared_memory<Space<GROUPS>>();
    Blocks part = part_of<Weights>(arguments, blockIdx.x, 0);
    Run<Weights> runs[RUNS<Weights, GROUPS>];
    UNROLL
    for (uint32_t i = 0; i < RUNS<Weights, GROUPS>; i++)
        runs[i] = load_run<Weights>(product.coding, part, i);

    /* While the first weights are on their way. */
    Inputs inputs = product.inputs;
    const bool prepares = PREPARES && (!Weights::CODED || arguments.raw.values != nullptr);
    if (prepares) {
        inputs = {(uint4 *)(space + 1), &space->input_scale};
        prepare_row<Weights::FORM, Weights::CODED>(arguments.raw, 0, 0, 1, inputs, &space->prepare);
        __syncthreads();
    }
    const uint32_t tokens = prepares ? 1 : product.tokens;

    float gate = 0.0F;
    for (uint32_t unit = blockIdx.x, side = 0; unit < arguments.tile_count;) {
        const uint32_t next_side = side + 1 < arguments.side_count ? side + 1 : 0;
        const uint32_t next_unit = next_side == 0 ? unit + gridDim.x : unit;
        const Blocks next = part_of<Weights>(arguments, next_unit, next_side);
        multiply_part<Weights, GROUPS>(runs, product.coding, part, next, inputs.vectors, tokens,
                                       warp_index() * product.part_blocks,
                                       space->sums[warp_index()]);
        if (warp_index() < tokens) {
            const float *row_scales =
                row_scales_of<Weights>(product, tile_of<Weights>(product, unit, side));
            const float scale = inputs.scales[warp_index()] * row_scale(row_scales, lane_index());
            gate = finish_side(arguments, space, unit, side, scale, gate);
        }
        part = next;
        unit = next_unit;
        side = next_side;
    }
}

size_t own_input_bytes(const Product &product)
{
    return (size_t)ROUND_UP(product.block_count, RUN_BLOCKS) * TOKEN_VECTORS * sizeof(uint4);
}

template <typename Weights, uint32_t GROUPS, bool PREPARES>
void launch_groups(struct cuda_queue *queue, const StreamArguments &arguments)
{
    const size_t input_bytes =
        arguments.raw.values != nullptr ? own_input_bytes(arguments.product) : 0;
    /* As few blocks as take the same number of turns, so that all of them end together. */
    const uint32_t turns = DIV_UP(arguments.tile_count, queue->sm_count);
    launch(queue, "matmul_stream", stream<Weights, GROUPS, PREPARES>,
           DIV_UP(arguments.tile_count, turns), THREADS,
           (uint32_t)(sizeof(Space<GROUPS>) + input_bytes), arguments);
}

} // namespace

/* Every block repeats the work, which for one token costs less than a launch. */
bool stream_can_prepare(const Product &product)
{
    return product.tokens == 1 &&
           sizeof(Space<1>) + own_input_bytes(product) <= CUDA_MAX_SHARED_BYTES;
}

void launch_stream(struct cuda_queue *queue, enum layout layout, Product product,
                   const RawInputs *raw)
{
    const uint32_t tile_count = number_units(&product, 1);
    const StreamArguments arguments = {product, raw != nullptr ? *raw : RawInputs{}, tile_count,
                                       product.gated ? 2U : 1U};
    with_layout(layout, [&](auto weights) {
        using Weights = decltype(weights);
        assert(product.tokens <= STREAM_TOKENS<Weights>);
        if constexpr (HAS_PARTS<Weights>) {
            if (raw != nullptr)
                launch_groups<Weights, 1, true>(queue, arguments);
            else if (product.tokens <= GROUP_TOKENS)
                launch_groups<Weights, 1, Weights::CODED>(queue, arguments);
            else if constexpr (STREAM_TOKENS<Weights> > GROUP_TOKENS)
                launch_groups<Weights, 2, false>(queue, arguments);
        }
    });
}
