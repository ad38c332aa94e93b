/* matmul_tiled.cu: the matmul of any number of tokens, through a ring of stages in shared memory.
 *
 * A block multiplies some tiles by some tokens, over all the columns. Large shapes serve prefill.
 * Small ones have a deep ring, and stream float weights for decoding.
 *
 * For a mixture of experts, a block takes its tokens and its weights from a task instead. */
#include "kernels/cuda/expert_groups.cuh"
#include "kernels/cuda/matmul_tiled_copy.cuh"
#include "kernels/cuda/matmul_tiled_finish.cuh"

namespace
{

constexpr uint32_t BAND_UNITS = 16; /* Blocks that run together cover a square, to share L2. */

/* The experts' part of the arguments: all zeros for a plain matmul. */
struct Grouping {
    const ExpertTask *tasks; /* One for each unit of tokens. */
    const uint32_t *routes;  /* Of each token. */
    const char *const *addresses;
    size_t skipped_bytes;
    uint32_t expert_count;
    uint32_t first_slot; /* That of token 0. */
};

struct TiledArguments {
    Product product;
    Grouping grouping;
    uint32_t row_units;
    uint32_t token_units;
};

/* The task is cut to the slots that this launch has, which may leave nothing. */
DEVICE_INLINE void take_task(const TiledArguments &arguments, uint32_t index, Place &place)
{
    const Grouping &grouping = arguments.grouping;
    const ExpertTask task = grouping.tasks[index];
    const uint32_t first = grouping.first_slot;
    place.first_token = max(task.first_slot, first) - first;
    place.end_token = min(max(task.end_slot, first) - first, arguments.product.tokens);
    place.out_rows = grouping.routes;
    if (place.first_token >= place.end_token)
        return;
    const char *const *addresses = grouping.addresses + task.expert;
    place.weights = addresses[0] + grouping.skipped_bytes;
    if (arguments.product.gated)
        place.factors = addresses[grouping.expert_count] + grouping.skipped_bytes;
}

DEVICE_INLINE Place place_of_block(const TiledArguments &arguments, uint32_t tiles, uint32_t tokens)
{
    const uint32_t band_blocks = BAND_UNITS * arguments.row_units;
    const uint32_t band_start = blockIdx.x / band_blocks * BAND_UNITS;
    const uint32_t band_units = min(BAND_UNITS, arguments.token_units - band_start);
    const uint32_t index = blockIdx.x % band_blocks;
    const uint32_t unit = index / band_units;
    const uint32_t token_unit = band_start + index % band_units;
    const Product &product = arguments.product;
    const Target &target = target_of(product, unit);
    Place place = {
        &target,
        (unit - target.first_unit) * (tiles >> product.gated),
        token_unit * tokens,
        product.tokens,
        target.weights,
        product.targets[1].weights,
        nullptr,
    };
    if (arguments.grouping.tasks != nullptr)
        take_task(arguments, token_unit, place);
    return place;
}

template <typename Shape>
DEVICE_INLINE InputFragment<Shape::FORM> load_inputs(const char *stage, uint32_t block,
                                                     uint32_t group)
{
    const InputPlace place = input_place<typename Shape::Weights>(block);
    const uint4 *vectors = (const uint4 *)(stage + Shape::TILES * Shape::STRIP_BYTES) +
                           first_token_of_warp<Shape>() * TOKEN_VECTORS +
                           (lane_index() / 4 * TOKEN_VECTORS + place.vector);
    InputFragment<Shape::FORM> inputs;
    UNROLL
    for (uint32_t plane = 0; plane < PLANES<Shape::FORM>; plane++)
        inputs.planes[plane] =
            vectors[(place.block * PLANES<Shape::FORM> + plane) * Shape::TOKENS * TOKEN_VECTORS +
                    group * WARP_LANES];
    return inputs;
}

/* What a warp needs to start on a block, or on a slice. It is loaded one of those early. */
template <typename Shape> struct Operands {
    static constexpr uint32_t LOAD_HALVES = MIN_OF(Shape::HALVES, TILE_HALVES);
    PackedWeights<typename Shape::Weights, LOAD_HALVES> weights[Shape::HALVES / LOAD_HALVES];
    InputFragment<Shape::FORM> first_inputs;
};

template <typename Shape>
DEVICE_INLINE Operands<Shape> load_operands(const char *stage, uint32_t block)
{
    using Weights = typename Shape::Weights;
    constexpr uint32_t LOAD_HALVES = Operands<Shape>::LOAD_HALVES;
    const uint32_t half = first_half_of_warp<Shape>();
    const char *first =
        stage + half / TILE_HALVES * Shape::STRIP_BYTES + block * Weights::BLOCK_BYTES;
    Operands<Shape> operands;
    const uint32_t first_half = LOAD_HALVES == 1 ? half % TILE_HALVES : 0;
    UNROLL
    for (uint32_t i = 0; i < Shape::HALVES / LOAD_HALVES; i++, first += Shape::STRIP_BYTES) {
        if constexpr (Weights::CODED)
            operands.weights[i] = load_slice<Weights, LOAD_HALVES>(first, first_half);
        else
            operands.weights[i] = load_packed<Weights, LOAD_HALVES, false>(first, first_half);
    }
    operands.first_inputs = load_inputs<Shape>(stage, block, 0);
    return operands;
}

template <typename Shape>
DEVICE_INLINE void
multiply_block(Sums<Shape> &sums,
               const WeightFragment<Shape::FORM> (&weights)[BLOCK_STEPS * Shape::HALVES],
               const InputFragment<Shape::FORM> (&inputs)[Shape::GROUPS])
{
    UNROLL
    for (uint32_t i = 0; i < BLOCK_STEPS * Shape::HALVES; i++) {
        const uint32_t step = i / Shape::HALVES, half = i % Shape::HALVES;
        UNROLL
        for (uint32_t group = 0; group < Shape::GROUPS; group++)
            multiply_step(sums.at[group][half], weights[i], inputs[group], step);
    }
}

/* Takes the operands of the stage's first block, and leaves those of the next stage's. */
template <typename Shape>
DEVICE_INLINE void multiply_stage(Sums<Shape> &sums, Operands<Shape> &operands,
                                  const Coding &coding, const char *stage, const char *next_stage)
{
    constexpr uint32_t LOAD_HALVES = Operands<Shape>::LOAD_HALVES;
    constexpr uint32_t LOAD_BLOCKS = Shape::Weights::LOAD_BLOCKS;
    Decoder<typename Shape::Weights, LOAD_HALVES> decoders[Shape::HALVES / LOAD_HALVES];
    UNROLL
    for (uint32_t block = 0; block < Shape::STAGE_BLOCKS; block++) {
        const bool starts = block % LOAD_BLOCKS == 0, ends = (block + 1) % LOAD_BLOCKS == 0;
        UNROLL
        for (uint32_t i = 0; i < Shape::HALVES / LOAD_HALVES; i++)
            if (starts)
                decoders[i].start(operands.weights[i], coding);
        WeightFragment<Shape::FORM> weights[BLOCK_STEPS * Shape::HALVES];
        UNROLL
        for (uint32_t i = 0; i < BLOCK_STEPS * Shape::HALVES; i++) {
            const uint32_t step = block % LOAD_BLOCKS * BLOCK_STEPS + i / Shape::HALVES;
            const uint32_t half = i % Shape::HALVES;
            weights[i] = decoders[half / LOAD_HALVES].fragment(coding, half % LOAD_HALVES, step);
        }
        InputFragment<Shape::FORM> inputs[Shape::GROUPS] = {operands.first_inputs};
        UNROLL
        for (uint32_t group = 1; group < Shape::GROUPS; group++)
            inputs[group] = load_inputs<Shape>(stage, block, group);
        if (!ends)
            operands.first_inputs = load_inputs<Shape>(stage, block + 1, 0);
        else if (block + 1 < Shape::STAGE_BLOCKS)
            operands = load_operands<Shape>(stage, block + 1);
        else
            operands = load_operands<Shape>(next_stage, 0);
        multiply_block(sums, weights, inputs);
    }
}

template <typename Shape> DEVICE_INLINE void add_sums(Sums<Shape> &total, const Sums<Shape> &part)
{
    UNROLL
    for (uint32_t i = 0; i < Shape::GROUPS * Shape::HALVES * 4; i++) {
        const uint32_t group = i / 4 / Shape::HALVES, half = i / 4 % Shape::HALVES;
        total.at[group][half][i % 4] += part.at[group][half][i % 4];
    }
}

/* While a stage is multiplied, the next has already arrived, so that a warp has its first operands
 * in registers when it leaves the barrier. The one before it is being refilled. */
template <typename Shape>
DEVICE_INLINE Sums<Shape> multiply_columns(const Product &product, const Place &place, char *ring)
{
    Copier<Shape> copier(product, place);
    NO_UNROLL
    for (uint32_t i = 0; i + 1 < Shape::STAGES; i++)
        copier.copy_next(ring + i * Shape::STAGE_BYTES);
    async_wait<Shape::STAGES - 2>();
    __syncthreads();
    Operands<Shape> operands = load_operands<Shape>(ring, 0);

    uint32_t spent = Shape::SHARED_BYTES - Shape::STAGE_BYTES, current = 0;
    const auto multiply_part = [&](uint32_t blocks) {
        Sums<Shape> sums = {};
        NO_UNROLL
        for (uint32_t done = 0; done < blocks; done += Shape::STAGE_BLOCKS) {
            const uint32_t end = current + Shape::STAGE_BYTES;
            const uint32_t next = end < Shape::SHARED_BYTES ? end : 0;
            async_wait<Shape::STAGES - 3>();
            __syncthreads();
            copier.copy_next(ring + spent);
            multiply_stage(sums, operands, product.coding, ring + current, ring + next);
            spent = current;
            current = next;
        }
        return sums;
    };
    const uint32_t blocks = ROUND_UP(product.block_count, RUN_BLOCKS);
    if constexpr (!HAS_PARTS<typename Shape::Weights>) {
        return multiply_part(blocks);
    } else {
        Sums<Shape> total = {};
        NO_UNROLL
        for (uint32_t first = 0; first < blocks; first += product.part_blocks)
            add_sums(total, multiply_part(min(product.part_blocks, blocks - first)));
        return total;
    }
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::THREADS, 1)
    tiled(const __grid_constant__ TiledArguments arguments)
{
    const Place place = place_of_block(arguments, Shape::TILES, Shape::TOKENS);
    if (place.first_token >= place.end_token)
        return;
    const Sums<Shape> sums =
        multiply_columns<Shape>(arguments.product, place, shared_memory<char>());
    async_wait<0>();
    finish_block(arguments.product, place, sums, shared_memory<float>());
}

struct Kernel {
    void (*function)(TiledArguments);
    uint32_t tiles, tokens, threads, shared_bytes;
};

/* The largest shape first. */
struct Choice {
    const Kernel *first, *end;
};

template <typename... Shapes> Choice choice_of()
{
    static constexpr Kernel kernels[] = {
        {tiled<Shapes>, Shapes::TILES, Shapes::TOKENS, Shapes::THREADS, Shapes::SHARED_BYTES}...};
    return {kernels, kernels + sizeof...(Shapes)};
}

template <typename W> Choice plain_choice()
{
    if constexpr (W::CODED)
        return choice_of<Large<W>, Small<W>>();
    else if constexpr (STREAM_TOKENS<W> == MAX_STREAM_TOKENS)
        return choice_of<Large<W>, Medium<W>, Small<W>>();
    else if constexpr (HAS_PARTS<W>)
        return choice_of<Large<W>, Medium<W>, Small<W>, Narrow<W>>();
    else if constexpr (W::BITS == 16)
        return choice_of<Huge<W>, Medium<W>, Small<W>, Narrow<W>>();
    else
        return choice_of<Medium<W>, Small<W>, Narrow<W>>();
}

template <typename W> Choice experts_choice()
{
    if constexpr (W::CODED)
        return choice_of<Large<W>, Small<W>, Sparse<W>>();
    else if constexpr (HAS_PARTS<W>)
        return choice_of<Large<W>, Medium<W>, Small<W>, Sparse<W>>();
    else if constexpr (W::BITS == 16)
        return choice_of<Huge<W>, Medium<W>, Small<W>>();
    else
        return choice_of<Medium<W>, Small<W>>();
}

} // namespace

/* Takes the first shape for which an expert's mean count of routes overflows the next one. */
void launch_grouped(struct cuda_queue *queue, enum layout layout, Product product,
                    const ExpertProduct &grouped)
{
    const struct cuda_groups *groups = grouped.experts->groups;
    const uint32_t experts = grouped.experts->present_count;
    Choice choice = {};
    with_layout(layout, [&](auto weights) { choice = experts_choice<decltype(weights)>(); });
    const Kernel *kernel = choice.first;
    while (kernel + 1 < choice.end && DIV_UP(groups->count, experts) <= kernel[1].tokens)
        kernel++;
    const Grouping grouping = {
        tasks_of(groups, kernel->tokens),
        tables_of(groups).routes + grouped.first_slot,
        grouped.addresses,
        grouped.skipped_bytes,
        groups->expert_count,
        grouped.first_slot,
    };
    const uint32_t row_units = number_units(&product, kernel->tiles >> product.gated);
    const uint32_t tasks = most_tasks(groups->count, experts, kernel->tokens);
    assert((uint64_t)row_units * tasks <= INT32_MAX);
    launch(queue, "expert_matmul", kernel->function, row_units * tasks, kernel->threads,
           kernel->shared_bytes, TiledArguments{product, grouping, row_units, tasks});
}

/* Takes the first shape that the tokens fill more than half of, and that gives most SMs a block; or
 * else the last one that can do the work. */
void launch_tiled(struct cuda_queue *queue, enum layout layout, Product product)
{
    Choice choice = {};
    with_layout(layout, [&](auto weights) { choice = plain_choice<decltype(weights)>(); });
    if (product.gated && choice.end[-1].tiles == 1)
        choice.end--;
    for (const Kernel *kernel = choice.first;; kernel++) {
        const uint32_t row_units = number_units(&product, kernel->tiles >> product.gated);
        const uint32_t token_units = DIV_UP(product.tokens, kernel->tokens);
        const uint64_t blocks = (uint64_t)row_units * token_units;
        const bool suits = 2 * product.tokens > kernel->tokens && 3 * blocks >= 2 * queue->sm_count;
        if (!suits && kernel + 1 < choice.end)
            continue;
        assert(blocks <= INT32_MAX);
        return launch(queue, "matmul_tiled", kernel->function, (uint32_t)blocks, kernel->threads,
                      kernel->shared_bytes, TiledArguments{product, {}, row_units, token_units});
    }
}
