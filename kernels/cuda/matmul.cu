/* matmul.cu: turns a matmul into launches: one that prepares the inputs, unless the streaming
 * kernel does that itself, and one for all the outputs of each layout. The experts' matmul
 * and the norm alone are made of the same pieces. */
#include "kernels/cuda/expert_groups.cuh"
#include "kernels/cuda/matmul_inputs.cuh"

namespace
{

/* Scratch for every route at the widest row and in two planes would be mostly unused. */
constexpr uint32_t MAX_EXPERT_TURNS = 8;

struct PrepareArguments {
    RawInputs raw;
    Inputs inputs;
    const uint32_t *rows; /* Each token's row of `raw`; or nullptr, for its own number. */
};

template <Form FORM>
__global__ void __launch_bounds__(PREPARE_THREADS) prepare(const PrepareArguments arguments)
{
    const uint32_t row = arguments.rows != nullptr ? arguments.rows[blockIdx.x] : blockIdx.x;
    prepare_row<FORM>(arguments.raw, row, blockIdx.x, gridDim.x, arguments.inputs,
                      shared_memory<PrepareSpace>());
}

struct NormaliseArguments {
    RawInputs raw;
    float *out;
    size_t out_stride;
};

__global__ void __launch_bounds__(PREPARE_THREADS) normalise(const NormaliseArguments arguments)
{
    const RawInputs &raw = arguments.raw;
    const float *row = raw.values + (size_t)blockIdx.x * raw.stride;
    float *out = arguments.out + blockIdx.x * arguments.out_stride;
    visit_row(row, raw.columns, measure_row(raw, row, shared_memory<PrepareSpace>()),
              [&](uint32_t column, const Quad &quad) {
                  if (column < ROUND_UP(raw.columns, BLOCK_COLUMNS))
                      store_quad(out + column, quad);
              });
}

/* Scratch holds the tokens' scales, and then their vectors. */
size_t scales_bytes(uint32_t tokens)
{
    return ROUND_UP(tokens * sizeof(float), 256);
}

size_t token_bytes(uint32_t columns, uint32_t planes)
{
    return sizeof(uint4) * DIV_UP(columns, RUN_COLUMNS) * RUN_BLOCKS * planes * TOKEN_VECTORS;
}

const float *floats_of(const struct buffer *buffer, size_t first)
{
    return buffer != nullptr ? (const float *)cuda_address(buffer) + first : nullptr;
}

RawInputs raw_inputs(struct activations in, uint32_t columns, const struct norm &norm)
{
    const bool normed = norm.kind != NORM_NONE;
    return {
        floats_of(in.buffer, 0),
        normed ? floats_of(norm.weight, 0) : nullptr,
        normed ? floats_of(norm.bias, 0) : nullptr,
        in.stride,
        columns,
        (uint32_t)norm.kind,
        norm.epsilon,
    };
}

Target target_for(const struct matmul_output &output)
{
    const struct matrix &weights = output.weights;
    if (output.columns.begin == output.columns.end)
        return {};
    const uint32_t first_tile = output.columns.begin / TILE_ROWS;
    const uint32_t first_row = first_tile * TILE_ROWS;
    const uint32_t skipped_rows = first_row - weights.first_row;
    assert(skipped_rows < weights.rows);
    return {
        (const char *)cuda_address(weights.buffer) +
            skipped_rows / TILE_ROWS * layout_tile_bytes(weights.layout, weights.columns),
        floats_of(output.bias, skipped_rows),
        (float *)cuda_address(output.out.buffer) + first_row,
        output.out.stride,
        DIV_UP(output.columns.end, TILE_ROWS) - first_tile,
        weights.rows - skipped_rows,
        0,
    };
}

/* Queues one operation's products, and remembers which inputs the scratch holds. */
struct Planner {
    struct cuda_queue *queue;
    const struct matmul_op *op;
    RawInputs raw;
    Product blank; /* All but the targets. */
    bool prepared;
    Form prepared_form;

    /* For experts alone, whose tokens are the slots from `first_slot` on. */
    const struct cuda_experts *experts;
    const uint32_t *raw_rows;
    uint32_t first_slot;
};

Planner planner_for(struct cuda_queue *queue, const struct matmul_op *op, void *scratch)
{
    const uint32_t columns = op->outputs[0].weights.columns;
    Planner planner = {};
    planner.queue = queue;
    planner.op = op;
    planner.raw = raw_inputs(op->in, columns, op->norm);
    Product &blank = planner.blank;
    blank.inputs = {(uint4 *)((char *)scratch + scales_bytes(op->rows)), (float *)scratch};
    blank.tokens = op->rows;
    blank.block_count = DIV_UP(columns, BLOCK_COLUMNS);
    blank.part_blocks = DIV_UP(blank.block_count, MAX_PARTS * RUN_BLOCKS) * RUN_BLOCKS;
    blank.activation = op->activation;
    blank.store = op->accumulate ? STORE_ADD : STORE_SET;
    return planner;
}

template <Form FORM> void prepare_inputs(Planner *planner)
{
    if (planner->prepared && planner->prepared_form == FORM)
        return;
    launch(planner->queue, "matmul_prepare", prepare<FORM>, planner->op->rows, PREPARE_THREADS,
           sizeof(PrepareSpace),
           PrepareArguments{planner->raw, planner->blank.inputs, planner->raw_rows});
    planner->prepared = true;
    planner->prepared_form = FORM;
}

void queue_expert_product(Planner *planner, enum layout layout, Product product)
{
    const struct cuda_experts *experts = planner->experts;
    const uint32_t side = product.store == STORE_MULTIPLY; /* Factors, launched apart. */
    const char *example = (const char *)cuda_address(experts->matrices[side].buffer);
    const ExpertProduct grouped = {
        experts, experts->addresses + side * experts->groups->expert_count, planner->first_slot,
        (size_t)(product.targets[0].weights - example)};
    for (Target &target : product.targets)
        target.weights = nullptr; /* One expert's address would tie a graph to that expert. */
    with_layout(layout, [&](auto weights) { prepare_inputs<decltype(weights)::FORM>(planner); });
    launch_grouped(planner->queue, layout, product, grouped);
}

void queue_product(Planner *planner, enum layout layout, Product product)
{
    if (number_units(&product, 1) == 0)
        return;
    if (planner->experts != nullptr)
        return queue_expert_product(planner, layout, product);
    with_layout(layout, [&](auto weights) {
        using Weights = decltype(weights);
        const bool streams = product.tokens <= STREAM_TOKENS<Weights>;
        if (streams && stream_can_prepare(product))
            return launch_stream(planner->queue, layout, product, &planner->raw);
        prepare_inputs<Weights::FORM>(planner);
        if (streams)
            launch_stream(planner->queue, layout, product, nullptr);
        else
            launch_tiled(planner->queue, layout, product);
    });
}

void queue_gated(Planner *planner)
{
    const struct matmul_output &gate = planner->op->outputs[0];
    struct matmul_output factors = planner->op->outputs[1];
    factors.columns = gate.columns;
    factors.out = gate.out;
    Product product = planner->blank;
    product.targets[0] = target_for(gate);
    if (factors.weights.layout == gate.weights.layout) {
        product.targets[1] = target_for(factors);
        product.gated = true;
        return queue_product(planner, gate.weights.layout, product);
    }
    /* A kernel knows one layout, so the gate waits in the output for its factors. */
    assert(!planner->op->accumulate);
    queue_product(planner, gate.weights.layout, product);
    product.targets[0] = target_for(factors);
    product.activation = ACTIVATION_NONE;
    product.store = STORE_MULTIPLY;
    queue_product(planner, factors.weights.layout, product);
}

void queue_layout(Planner *planner, enum layout layout)
{
    Product product = planner->blank;
    for (uint32_t i = 0; i < planner->op->output_count; i++)
        if (planner->op->outputs[i].weights.layout == layout)
            product.targets[i] = target_for(planner->op->outputs[i]);
    queue_product(planner, layout, product);
}

/* How many routes' inputs the scratch holds at once. */
uint32_t turn_slots(const struct matmul_op &op, uint32_t count, size_t scratch_bytes)
{
    uint32_t planes = 1;
    for (uint32_t i = 0; i < op.output_count; i++)
        with_layout(op.outputs[i].weights.layout, [&](auto weights) {
            planes = MAX_OF(planes, PLANES<decltype(weights)::FORM>);
        });
    const size_t bytes = token_bytes(op.outputs[0].weights.columns, planes);
    uint32_t slots = count;
    for (uint32_t turns = 2; scales_bytes(slots) + slots * bytes > scratch_bytes; turns++) {
        assert(turns <= MAX_EXPERT_TURNS);
        slots = DIV_UP(count, turns);
    }
    return slots;
}

} // namespace

size_t cuda_matmul_scratch_bytes(const struct backend_limits *limits)
{
    const uint32_t tokens = MAX_OF(limits->rows, DIV_UP(limits->routes, MAX_EXPERT_TURNS));
    return scales_bytes(tokens) + tokens * token_bytes(limits->columns, PLANES<Form::BF16_PAIR>);
}

void cuda_matmul(struct cuda_queue *queue, const struct matmul_op *op, void *scratch)
{
    assert(op->rows >= 1 && op->output_count >= 1 && op->output_count <= MATMUL_MAX_OUTPUTS);
    for (uint32_t i = 0; i < op->output_count; i++)
        assert(op->outputs[i].out.buffer != op->in.buffer);
    Planner planner = planner_for(queue, op, scratch);
    if (op->gated)
        return queue_gated(&planner);
    for (int layout = 0; layout < LAYOUT_DEVICE_COUNT; layout++)
        queue_layout(&planner, (enum layout)layout);
}

void cuda_expert_matmul(struct cuda_queue *queue, const struct expert_matmul_op *op,
                        const struct cuda_experts *experts, void *scratch, size_t scratch_bytes)
{
    assert(op->out.buffer != op->in.buffer);
    struct matmul_op turn = {};
    turn.in = op->in;
    turn.gated = op->expanding;
    turn.activation = op->expanding ? op->activation : ACTIVATION_NONE;
    turn.output_count = op->expanding ? 2 : 1;
    for (uint32_t i = 0; i < turn.output_count; i++)
        turn.outputs[i] = {experts->matrices[i], nullptr, op->columns, op->out};

    const GroupTables tables = tables_of(experts->groups);
    const uint32_t count = experts->groups->count, slots = turn_slots(turn, count, scratch_bytes);
    for (uint32_t first = 0; first < count; first += slots) {
        turn.rows = MIN_OF(slots, count - first);
        Planner planner = planner_for(queue, &turn, scratch);
        planner.experts = experts;
        planner.raw_rows = (op->expanding ? tables.rows : tables.routes) + first;
        planner.first_slot = first;
        if (op->expanding)
            queue_gated(&planner);
        else
            queue_layout(&planner, experts->matrices->layout);
    }
}

void cuda_normalise(struct cuda_queue *queue, const struct normalise_op *op)
{
    const NormaliseArguments arguments = {raw_inputs(op->in, op->columns, op->norm),
                                          (float *)cuda_address(op->out.buffer), op->out.stride};
    launch(queue, "normalise", normalise, op->rows, PREPARE_THREADS, sizeof(PrepareSpace),
           arguments);
}
