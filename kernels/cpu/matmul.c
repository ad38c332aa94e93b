/* matmul.c: shares a matmul among threads. The inputs are prepared once; then each task is one
 * tile of weights against one chunk of tokens. */
#include <assert.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/cpu/cpu_backend.h"

enum {
    CHUNK_TOKENS = 96, /* A chunk's sums stay in the first-level cache. */
    CHUNK_GRAIN = 12,  /* A multiple of every kernel's group of tokens. */
    PREPARE_TOKENS = 4,
    CHUNK_SUMS = CHUNK_TOKENS * TILE_ROWS,
};

/* Every token's inputs, as one matrix takes them. */
struct prepared {
    const struct matrix *weights;
    const struct matmul_kernel *kernel;
    char *inputs;
};

struct matmul_job {
    const struct cpu_backend *cpu;
    const struct matmul_op *op;
    struct prepared prepared[2]; /* The second is for a gated product that needs its own. */
    uint32_t prepared_count;
    uint32_t block_count;
    uint32_t chunk_tokens;
    struct range outputs; /* Those that this job computes. */
    uint32_t tile_count;  /* Of all those outputs. */
};

struct chunk {
    uint32_t first_token;
    uint32_t tokens;
};

struct scratch_size cpu_matmul_scratch(const struct backend_limits *limits)
{
    const size_t block_count = DIV_UP((size_t)limits->columns, BLOCK_COLUMNS);
    return (struct scratch_size){
        .shared_bytes = 2 * block_count * limits->rows * MAX_INPUT_BLOCK_BYTES,
        .thread_bytes = 2 * MAX_OF((size_t)CHUNK_SUMS, block_count * BLOCK_COLUMNS) * sizeof(float),
    };
}

bool cpu_same_inputs(const struct cpu_backend *cpu, const struct matrix *a, const struct matrix *b)
{
    if (cpu_matmul_kernel(cpu->kernels, a->layout)->prepare !=
        cpu_matmul_kernel(cpu->kernels, b->layout)->prepare)
        return false;
    /* A quantiser usually gives the matrices of one input the same order. */
    const uint32_t *first = a->buffer->column_order, *second = b->buffer->column_order;
    return first == second || (first != NULL && second != NULL &&
                               memcmp(first, second, a->columns * sizeof *first) == 0);
}

void cpu_prepare_input(const struct matmul_kernel *kernel, const struct matrix *weights,
                       const float *input, float *room, void *out, size_t stride_bytes)
{
    const uint32_t *order = weights->buffer->column_order;
    const uint32_t columns = weights->columns, block_count = DIV_UP(columns, BLOCK_COLUMNS);
    if (order != NULL) {
        for (uint32_t k = 0; k < columns; k++)
            room[k] = input[order[k]];
        memset(room + columns, 0, (block_count * BLOCK_COLUMNS - columns) * sizeof(float));
        input = room;
    }
    kernel->prepare(input, block_count, out, stride_bytes);
}

static struct chunk chunk_at(const struct matmul_job *job, uint32_t index)
{
    const uint32_t first_token = index * job->chunk_tokens;
    return (struct chunk){first_token, MIN_OF(job->chunk_tokens, job->op->rows - first_token)};
}

static char *inputs_from(const struct matmul_job *job, const struct prepared *prepared,
                         size_t token)
{
    return prepared->inputs + token * job->block_count * prepared->kernel->input_block_bytes;
}

static void prepare_tokens(void *context, uint32_t task, uint32_t thread)
{
    const struct matmul_job *job = context;
    const struct matmul_op *op = job->op;
    const struct norm_args norm = cpu_norm_args(&op->norm, op->outputs[0].weights.columns);
    float *normalized = cpu_thread_scratch(job->cpu, thread);
    const uint32_t end = MIN_OF((task + 1) * PREPARE_TOKENS, op->rows);
    for (uint32_t token = task * PREPARE_TOKENS; token < end; token++) {
        const float *input = cpu_row(op->in, token);
        if (norm.kind != NORM_NONE) {
            job->cpu->kernels->normalize(&norm, input, normalized);
            input = normalized;
        }
        const struct chunk chunk = chunk_at(job, token / job->chunk_tokens);
        for (uint32_t i = 0; i < job->prepared_count; i++) {
            const struct prepared *prepared = &job->prepared[i];
            const size_t bytes = prepared->kernel->input_block_bytes;
            cpu_prepare_input(prepared->kernel, prepared->weights, input,
                              normalized + job->block_count * BLOCK_COLUMNS,
                              inputs_from(job, prepared, chunk.first_token) +
                                  (token - chunk.first_token) * bytes,
                              chunk.tokens * bytes);
        }
    }
}

static uint32_t tile_count_of(const struct matmul_output *output)
{
    if (output->columns.begin == output->columns.end)
        return 0;
    return DIV_UP(output->columns.end, TILE_ROWS) - output->columns.begin / TILE_ROWS;
}

/* Where a tile of the whole matrix is among those that are held. */
static size_t held_tile(const struct matrix *weights, size_t tile)
{
    const size_t index = tile - weights->first_row / TILE_ROWS;
    assert(index < DIV_UP(weights->rows, TILE_ROWS));
    return index;
}

static const float *bias_of(const struct matmul_output *output, size_t tile)
{
    return cpu_vector(output->bias, held_tile(&output->weights, tile) * TILE_ROWS);
}

static void multiply(const struct matmul_job *job, uint32_t output, size_t tile,
                     const struct chunk *chunk, float *sums)
{
    const struct matrix *weights = &job->op->outputs[output].weights;
    const size_t tile_bytes = layout_tile_bytes(weights->layout, weights->columns);
    const struct prepared *prepared = &job->prepared[MIN_OF(output, job->prepared_count - 1)];
    cpu_matmul_kernel(job->cpu->kernels, weights->layout)
        ->multiply(weights->layout, weights->buffer->data + held_tile(weights, tile) * tile_bytes,
                   job->block_count, inputs_from(job, prepared, chunk->first_token), chunk->tokens,
                   sums);
}

static void compute_tile(void *context, uint32_t task, uint32_t thread)
{
    const struct matmul_job *job = context;
    const struct matmul_op *op = job->op;
    const struct chunk chunk = chunk_at(job, task / job->tile_count);
    uint32_t index = job->outputs.begin;
    size_t tile = task % job->tile_count;
    for (; tile >= tile_count_of(&op->outputs[index]); index++)
        tile -= tile_count_of(&op->outputs[index]);
    const struct matmul_output *output = &op->outputs[index];
    tile += output->columns.begin / TILE_ROWS;

    float *sums = cpu_thread_scratch(job->cpu, thread);
    struct finish_args args = {
        .sums = sums,
        .bias = bias_of(output, tile),
        .activation = op->activation,
        .accumulate = op->accumulate,
        .tokens = chunk.tokens,
        .out = cpu_row(output->out, chunk.first_token) + tile * TILE_ROWS,
        .out_stride = output->out.stride,
    };
    multiply(job, index, tile, &chunk, sums);
    if (op->gated) {
        multiply(job, 1, tile, &chunk, sums + CHUNK_SUMS);
        args.factors = sums + CHUNK_SUMS;
        args.factor_bias = bias_of(&op->outputs[1], tile);
    }
    job->cpu->kernels->finish(&args);
}

static void add_prepared(struct matmul_job *job, uint32_t output)
{
    const struct matrix *weights = &job->op->outputs[output].weights;
    job->prepared[job->prepared_count] = (struct prepared){
        weights, cpu_matmul_kernel(job->cpu->kernels, weights->layout),
        job->prepared_count == 0 ? job->cpu->shared_scratch->data
                                 : inputs_from(job, job->prepared, job->op->rows)};
    job->prepared_count++;
}

static bool takes_prepared(const struct matmul_job *job, uint32_t output)
{
    return cpu_same_inputs(job->cpu, job->prepared->weights, &job->op->outputs[output].weights);
}

void cpu_matmul(struct backend *backend, const struct matmul_op *op)
{
    const struct cpu_backend *cpu = cpu_of(backend);
    const uint32_t columns = op->outputs[0].weights.columns;
    assert(op->rows >= 1 && op->rows <= cpu->limits.rows && columns <= cpu->limits.columns);

    uint32_t even_chunk_tokens = DIV_UP(op->rows, DIV_UP(op->rows, CHUNK_TOKENS));
    struct matmul_job job = {
        .cpu = cpu,
        .op = op,
        .block_count = DIV_UP(columns, BLOCK_COLUMNS),
        .chunk_tokens = ROUND_UP(even_chunk_tokens, CHUNK_GRAIN),
    };
    const uint32_t output_count = op->gated ? 1 : op->output_count;

    /* Neighbouring outputs whose layouts take the same inputs are computed together. */
    while (job.outputs.end < output_count) {
        job.outputs.begin = job.outputs.end;
        job.tile_count = tile_count_of(&op->outputs[job.outputs.end++]);
        if (job.tile_count == 0)
            continue;
        job.prepared_count = 0;
        add_prepared(&job, job.outputs.begin);
        if (op->gated && !takes_prepared(&job, 1))
            add_prepared(&job, 1);
        for (; job.outputs.end < output_count; job.outputs.end++) {
            const uint32_t tiles = tile_count_of(&op->outputs[job.outputs.end]);
            if (tiles > 0 && !takes_prepared(&job, job.outputs.end))
                break;
            job.tile_count += tiles;
        }
        thread_pool_run(cpu->pool, DIV_UP(op->rows, PREPARE_TOKENS), prepare_tokens, &job);
        thread_pool_run(cpu->pool, DIV_UP(op->rows, job.chunk_tokens) * job.tile_count,
                        compute_tile, &job);
    }
}
