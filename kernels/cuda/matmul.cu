/* matmul.cu: turns a matmul into launches: one that prepares the inputs, unless the streaming
 * kernel does that itself, and one for all the outputs of each layout and column order. The
 * experts' matmul and the norm alone are made of the same pieces. */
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
    prepare_row<FORM, false>(arguments.raw, row, blockIdx.x, gridDim.x, arguments.inputs,
                             shared_memory<PrepareSpace>());
}

struct ReorderArguments {
    PrepareArguments plain;
    const uint32_t *const *expert_places; /* Unless nullptr, these replace raw.places, */
    const uint32_t *experts;              /* by the expert of each token. */
    size_t staged_vectors;                /* All of a token's, or none if they do not fit. */
};

struct alignas(16) ReorderSpace {
    PrepareSpace prepare; /* The staged vectors follow it. */
};

/* For weights with a column order. Inputs are scattered in shared memory, where that is cheap. */
template <Form FORM>
__global__ void __launch_bounds__(PREPARE_THREADS) reorder(const ReorderArguments arguments)
{
    const PrepareArguments &plain = arguments.plain;
    const uint32_t token = blockIdx.x, tokens = gridDim.x;
    RawInputs raw = plain.raw;
    if (arguments.expert_places != nullptr)
        raw.places = arguments.expert_places[arguments.experts[token]];
    ReorderSpace *space = shared_memory<ReorderSpace>();
    const bool staged = arguments.staged_vectors != 0;
    const Inputs own = {(uint4 *)(space + 1), plain.inputs.scales + token};
    prepare_row<FORM, true>(raw, plain.rows != nullptr ? plain.rows[token] : token,
                            staged ? 0 : token, staged ? 1 : tokens,
                            staged ? Inputs(own) : Inputs(plain.inputs), &space->prepare);
    __syncthreads();
    for (size_t i = threadIdx.x; i < arguments.staged_vectors; i += PREPARE_THREADS)
        plain.inputs
            .vectors[(i / TOKEN_VECTORS * tokens + token) * TOKEN_VECTORS + i % TOKEN_VECTORS] =
            own.vectors[i];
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
        nullptr,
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
            skipped_rows / TILE_ROWS * cuda_tile_bytes(weights.layout, weights.columns),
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
    uint32_t prepared_output; /* Whose column order they have. */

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

const struct matrix &weights_of(const Planner *planner, uint32_t output)
{
    return planner->op->outputs[output].weights;
}

bool orders_agree(const Planner *planner, uint32_t output, uint32_t other)
{
    if (planner->experts != nullptr)
        return output == other || !planner->experts->orders_differ;
    return cuda_orders_agree(weights_of(planner, output).buffer, weights_of(planner, other).buffer);
}

bool share_a_launch(const Planner *planner, uint32_t output, uint32_t other)
{
    return weights_of(planner, output).layout == weights_of(planner, other).layout &&
           orders_agree(planner, output, other);
}

template <Form FORM>
void queue_reorder(const Planner *planner, uint32_t output, const PrepareArguments &plain)
{
    const size_t bytes = token_bytes(plain.raw.columns, PLANES<FORM>);
    const size_t staged_bytes = sizeof(ReorderSpace) + bytes <= CUDA_MAX_SHARED_BYTES ? bytes : 0;
    ReorderArguments arguments = {plain, nullptr, nullptr, staged_bytes / sizeof(uint4)};
    if (planner->experts != nullptr) {
        const struct cuda_groups *groups = planner->experts->groups;
        arguments.expert_places = planner->experts->places + output * groups->expert_count;
        arguments.experts = tables_of(groups).experts + planner->first_slot;
    }
    launch(planner->queue, "matmul_prepare", reorder<FORM>, planner->op->rows, PREPARE_THREADS,
           (uint32_t)(sizeof(ReorderSpace) + staged_bytes), arguments);
}

template <Form FORM> void prepare_inputs(Planner *planner, uint32_t output)
{
    if (planner->prepared && planner->prepared_form == FORM &&
        orders_agree(planner, output, planner->prepared_output))
        return;
    const PrepareArguments arguments = {planner->raw, planner->blank.inputs, planner->raw_rows};
    const struct cuda_experts *experts = planner->experts;
    if (experts != nullptr ? experts->places != nullptr : planner->raw.places != nullptr)
        queue_reorder<FORM>(planner, output, arguments);
    else
        launch(planner->queue, "matmul_prepare", prepare<FORM>, planner->op->rows, PREPARE_THREADS,
               sizeof(PrepareSpace), arguments);
    planner->prepared = true;
    planner->prepared_form = FORM;
    planner->prepared_output = output;
}

void queue_expert_product(Planner *planner, uint32_t output, Product product)
{
    const struct cuda_experts *experts = planner->experts;
    const struct matrix &example = weights_of(planner, output);
    const ExpertProduct grouped = {
        experts, experts->addresses + output * experts->groups->expert_count, planner->first_slot,
        (size_t)(product.targets[0].weights - (const char *)cuda_address(example.buffer))};
    for (Target &target : product.targets)
        target.weights = nullptr; /* One expert's address would tie a graph to that expert. */
    with_layout(example.layout,
                [&](auto weights) { prepare_inputs<decltype(weights)::FORM>(planner, output); });
    launch_grouped(planner->queue, example.layout, product, grouped);
}

/* The product's targets have the layout and the column order of that output. */
void queue_product(Planner *planner, uint32_t output, Product product)
{
    if (number_units(&product, 1) == 0)
        return;
    const struct matrix &matrix = weights_of(planner, output);
    product.coding = coding_of(matrix.layout, matrix.columns);
    if (planner->experts != nullptr)
        return queue_expert_product(planner, output, product);
    planner->raw.places = cuda_column_places(matrix.buffer);
    with_layout(matrix.layout, [&](auto weights) {
        using Weights = decltype(weights);
        const bool streams = product.tokens <= STREAM_TOKENS<Weights>;
        if (streams && stream_can_prepare(product) &&
            (Weights::CODED || planner->raw.places == nullptr))
            return launch_stream(planner->queue, matrix.layout, product, &planner->raw);
        prepare_inputs<Weights::FORM>(planner, output);
        if (streams)
            launch_stream(planner->queue, matrix.layout, product, nullptr);
        else
            launch_tiled(planner->queue, matrix.layout, product);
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
    if (share_a_launch(planner, 0, 1)) {
        product.targets[1] = target_for(factors);
        product.gated = true;
        return queue_product(planner, 0, product);
    }
    /* A kernel knows one layout and one order, so the gate waits in the output for its factors. */
    assert(!planner->op->accumulate);
    queue_product(planner, 0, product);
    product.targets[0] = target_for(factors);
    product.activation = ACTIVATION_NONE;
    product.store = STORE_MULTIPLY;
    queue_product(planner, 1, product);
}

void queue_outputs(Planner *planner)
{
    const struct matmul_op *op = planner->op;
    bool queued[MATMUL_MAX_OUTPUTS] = {};
    for (uint32_t first = 0; first < op->output_count; first++) {
        Product product = planner->blank;
        for (uint32_t i = first; i < op->output_count; i++) {
            if (queued[i] || !share_a_launch(planner, first, i))
                continue;
            product.targets[i] = target_for(op->outputs[i]);
            queued[i] = true;
        }
        queue_product(planner, first, product);
    }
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
    queue_outputs(&planner);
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
            queue_outputs(&planner);
    }
}

void cuda_normalise(struct cuda_queue *queue, const struct normalise_op *op)
{
    const NormaliseArguments arguments = {raw_inputs(op->in, op->columns, op->norm),
                                          (float *)cuda_address(op->out.buffer), op->out.stride};
    launch(queue, "normalise", normalise, op->rows, PREPARE_THREADS, sizeof(PrepareSpace),
           arguments);
}
