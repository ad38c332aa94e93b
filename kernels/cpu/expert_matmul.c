/* expert_matmul.c: the matmuls of all of a layer's active experts, as one job for the threads.
 *
 * Each row of input is prepared once, however many routes it has. A task is one tile of one expert
 * against a chunk of that expert's routes, whose inputs a thread gathers when it reaches the chunk.
 * Where matrices need different inputs, as with column orders, it prepares them itself instead.
 */
#include <assert.h>
#include <string.h>

#include "base/macros.h"
#include "base/spin.h"
#include "kernels/cpu/cpu_experts.h"

enum {
    CHUNK_ROUTES = 96, /* A chunk's sums stay in the first-level cache. */
    CHUNK_GRAIN = 12,  /* A multiple of every kernel's group of tokens. */
    CHUNK_SUMS = CHUNK_ROUTES * TILE_ROWS,
    PREPARE_VALUES = 8192, /* Fewer are not worth another thread's time. */
    HEAD_BYTES = 2048,     /* Of a matrix: what a kernel does not fetch ahead by itself. */
};

struct chunk {
    uint32_t expert;
    uint32_t first; /* In the sorted order. */
    uint32_t count;
};

struct route_groups {
    uint32_t chunk_count;
    uint32_t *places;     /* In the sorted order: each route's index, */
    uint32_t *token_rows; /* and its token's row. */
    struct chunk chunks[];
};

struct expert_job {
    const struct cpu_backend *cpu;
    const struct expert_matmul_op *op;
    const struct route_groups *groups;
    enum expert_matrix first_matrix;
    const struct matmul_kernel *kernel; /* Of the first matrix. */
    bool shares_inputs;                 /* Every matrix takes what that kernel prepares. */
    uint32_t block_count, tile_count, prepare_rows;
    uint32_t gathered[THREAD_POOL_MAX_THREADS]; /* Each thread's chunk, plus 1. */
};

static size_t most_chunks(uint32_t routes, uint32_t experts)
{
    return (size_t)experts + routes / CHUNK_ROUTES;
}

size_t cpu_route_groups_bytes(const struct backend_limits *limits)
{
    return sizeof(struct route_groups) +
           most_chunks(limits->routes, limits->experts) * sizeof(struct chunk) +
           2 * sizeof(uint32_t) * limits->routes;
}

struct scratch_size cpu_experts_scratch(const struct backend_limits *limits)
{
    if (limits->routes == 0)
        return (struct scratch_size){0};
    const size_t row_bytes = DIV_UP((size_t)limits->columns, BLOCK_COLUMNS) * MAX_INPUT_BLOCK_BYTES;
    return (struct scratch_size){
        .shared_bytes = MAX_OF(limits->rows, limits->routes) * row_bytes,
        .thread_bytes = 2 * sizeof(float) * CHUNK_SUMS + (2 * CHUNK_ROUTES + 1) * row_bytes,
    };
}

static void add_chunks(struct route_groups *groups, uint32_t expert, uint32_t first, uint32_t count)
{
    const uint32_t even = ROUND_UP(DIV_UP(count, DIV_UP(count, CHUNK_ROUTES)), CHUNK_GRAIN);
    for (uint32_t done = 0; done < count; done += even)
        groups->chunks[groups->chunk_count++] =
            (struct chunk){expert, first + done, MIN_OF(even, count - done)};
}

void cpu_group_routes(struct backend *backend, struct buffer *buffer, uint32_t count,
                      uint32_t expert_count)
{
    const struct cpu_backend *cpu = cpu_of(backend);
    assert(count <= cpu->limits.routes && expert_count <= cpu->limits.experts &&
           expert_count <= MAX_EXPERTS);
    const struct expert_route *routes = backend_cpu_bytes(buffer, 0, count * sizeof *routes);
    struct route_groups *groups = (struct route_groups *)cpu->route_groups->data;
    groups->chunk_count = 0;
    groups->places = (uint32_t *)(groups->chunks + most_chunks(count, expert_count));
    groups->token_rows = groups->places + count;

    uint32_t next[MAX_EXPERTS] = {0}; /* Each expert's count, and then its next slot. */
    for (uint32_t i = 0; i < count; i++) {
        assert(routes[i].expert < expert_count);
        next[routes[i].expert]++;
    }
    for (uint32_t expert = 0, first = 0; expert < expert_count; expert++) {
        const uint32_t own = next[expert];
        if (own > 0)
            add_chunks(groups, expert, first, own);
        next[expert] = first;
        first += own;
    }
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t slot = next[routes[i].expert]++;
        groups->places[slot] = i;
        groups->token_rows[slot] = routes[i].row;
    }
}

static char *prepared_row(const struct expert_job *job, size_t row)
{
    assert(row < job->op->in_rows);
    return job->cpu->shared_scratch->data + row * job->block_count * job->kernel->input_block_bytes;
}

static void prepare_rows(void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct expert_job *job = context;
    const uint32_t end = MIN_OF((task + 1) * job->prepare_rows, job->op->in_rows);
    for (uint32_t row = task * job->prepare_rows; row < end; row++)
        job->kernel->prepare(cpu_row(job->op->in, row), job->block_count, prepared_row(job, row),
                             job->kernel->input_block_bytes);
}

static const struct matrix *matrix_of(const struct expert_job *job, const struct chunk *chunk,
                                      enum expert_matrix which)
{
    return &job->op->experts[chunk->expert].matrices[which];
}

static const uint32_t *input_rows_of(const struct expert_job *job, const struct chunk *chunk)
{
    return (job->op->expanding ? job->groups->token_rows : job->groups->places) + chunk->first;
}

/* These two write a chunk's inputs as multiply() takes them: by block, and then by token. */
static void gather_chunk(const struct expert_job *job, const struct chunk *chunk, char *out)
{
    const size_t bytes = job->kernel->input_block_bytes;
    for (size_t token = 0; token < chunk->count; token++) {
        const char *from = prepared_row(job, input_rows_of(job, chunk)[token]);
        for (size_t block = 0; block < job->block_count; block++)
            memcpy(out + (block * chunk->count + token) * bytes, from + block * bytes, bytes);
    }
}

static void prepare_chunk(const struct expert_job *job, const struct chunk *chunk,
                          enum expert_matrix which, float *room, char *out)
{
    const struct matrix *weights = matrix_of(job, chunk, which);
    const struct matmul_kernel *kernel = cpu_matmul_kernel(job->cpu->kernels, weights->layout);
    const size_t bytes = kernel->input_block_bytes;
    for (size_t token = 0; token < chunk->count; token++)
        cpu_prepare_input(kernel, weights, cpu_row(job->op->in, input_rows_of(job, chunk)[token]),
                          room, out + token * bytes, chunk->count * bytes);
}

/* Gives the inputs of the chunk's first matrix, and those of its second. */
static void find_inputs(struct expert_job *job, uint32_t index, uint32_t thread, float *room,
                        char *inputs[2])
{
    const struct chunk *chunk = &job->groups->chunks[index];
    if (job->shares_inputs && chunk->count == 1) {
        inputs[0] = inputs[1] = prepared_row(job, input_rows_of(job, chunk)[0]);
        return;
    }
    const size_t row_bytes = (size_t)job->block_count * MAX_INPUT_BLOCK_BYTES;
    inputs[0] = (char *)room + row_bytes;
    inputs[1] = inputs[0] + (job->shares_inputs ? 0 : chunk->count * row_bytes);
    if (job->gathered[thread] == index + 1)
        return;
    job->gathered[thread] = index + 1;
    if (job->shares_inputs) {
        gather_chunk(job, chunk, inputs[0]);
        return;
    }
    prepare_chunk(job, chunk, job->first_matrix, room, inputs[0]);
    if (job->op->expanding)
        prepare_chunk(job, chunk, EXPERT_UP, room, inputs[1]);
}

/* `column` is one of the result's, and so a row of the whole matrix. */
static const char *tile_at(const struct matrix *weights, uint32_t column)
{
    const uint32_t row = column - weights->first_row;
    assert(weights->buffer != NULL && row < weights->rows);
    return weights->buffer->data + layout_matrix_bytes(weights->layout, row, weights->columns);
}

static void fetch_head(const struct expert_job *job, const struct chunk *chunk,
                       enum expert_matrix which)
{
    const char *head = tile_at(matrix_of(job, chunk, which), job->op->columns.begin);
    for (size_t offset = 0; offset < HEAD_BYTES; offset += CACHE_LINE_BYTES)
        __builtin_prefetch(head + offset);
}

/* A kernel fetches what follows its tile, but after a last tile comes another expert's first. */
static void multiply(const struct expert_job *job, uint32_t index, enum expert_matrix which,
                     uint32_t column, const void *inputs, float *sums)
{
    const struct chunk *chunk = &job->groups->chunks[index];
    const struct matrix *weights = matrix_of(job, chunk, which);
    const struct matmul_kernel *kernel = cpu_matmul_kernel(job->cpu->kernels, weights->layout);
    if (column + TILE_ROWS == job->op->columns.end && index + 1 < job->groups->chunk_count)
        fetch_head(job, chunk + 1, which);
    kernel->multiply(weights->layout, tile_at(weights, column), job->block_count, inputs,
                     chunk->count, sums);
}

static void compute_tile(void *context, uint32_t task, uint32_t thread)
{
    struct expert_job *job = context;
    const struct expert_matmul_op *op = job->op;
    const uint32_t index = task / job->tile_count;
    const uint32_t column = op->columns.begin + task % job->tile_count * TILE_ROWS;
    const struct chunk *chunk = &job->groups->chunks[index];
    float *sums = cpu_thread_scratch(job->cpu, thread);
    float *factors = sums + CHUNK_SUMS;
    char *inputs[2];
    find_inputs(job, index, thread, factors + CHUNK_SUMS, inputs);
    multiply(job, index, job->first_matrix, column, inputs[0], sums);
    if (op->expanding)
        multiply(job, index, EXPERT_UP, column, inputs[1], factors);
    job->cpu->kernels->finish(&(struct finish_args){
        .sums = sums,
        .factors = op->expanding ? factors : NULL,
        .activation = op->expanding ? op->activation : ACTIVATION_NONE,
        .tokens = chunk->count,
        .out = cpu_row(op->out, 0) + column,
        .out_stride = op->out.stride,
        .out_rows = job->groups->places + chunk->first,
    });
}

static bool can_share_inputs(const struct expert_job *job, const struct matrix *first)
{
    bool shares = first->buffer->column_order == NULL;
    for (uint32_t i = 0; i < job->groups->chunk_count && shares; i++) {
        const struct chunk *chunk = &job->groups->chunks[i];
        shares = cpu_same_inputs(job->cpu, first, matrix_of(job, chunk, job->first_matrix)) &&
                 (!job->op->expanding ||
                  cpu_same_inputs(job->cpu, first, matrix_of(job, chunk, EXPERT_UP)));
    }
    return shares;
}

void cpu_expert_matmul(struct backend *backend, const struct expert_matmul_op *op)
{
    const struct cpu_backend *cpu = cpu_of(backend);
    struct expert_job job = {
        .cpu = cpu,
        .op = op,
        .groups = (const struct route_groups *)cpu->route_groups->data,
        .first_matrix = op->expanding ? EXPERT_GATE : EXPERT_DOWN,
        .tile_count = (op->columns.end - op->columns.begin) / TILE_ROWS,
    };
    if (job.groups->chunk_count == 0)
        return;
    const struct matrix *first = matrix_of(&job, job.groups->chunks, job.first_matrix);
    assert(first->buffer != NULL && first->columns <= cpu->limits.columns);
    assert(op->in_rows <= MAX_OF(cpu->limits.rows, cpu->limits.routes));
    job.kernel = cpu_matmul_kernel(cpu->kernels, first->layout);
    job.shares_inputs = can_share_inputs(&job, first);
    job.block_count = DIV_UP(first->columns, BLOCK_COLUMNS);
    job.prepare_rows = DIV_UP(PREPARE_VALUES, first->columns);
    if (job.shares_inputs)
        thread_pool_run(cpu->pool, DIV_UP(op->in_rows, job.prepare_rows), prepare_rows, &job);
    thread_pool_run(cpu->pool, job.groups->chunk_count * job.tile_count, compute_tile, &job);
}
