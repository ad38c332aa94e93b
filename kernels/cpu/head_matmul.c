/* head_matmul.c: a small matmul for each head. A task is one head and one chunk of tokens. */
#include <assert.h>

#include "base/macros.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/latent_ops.h"

enum {
    CHUNK_TOKENS = 48
};

struct head_job {
    const struct cpu_backend *cpu;
    const struct head_matmul_op *op;
    uint32_t chunk_count;
};

struct workspace {
    float sums[CHUNK_TOKENS * TILE_ROWS];
    float inputs[CHUNK_TOKENS * MAX_LATENT_RANK];
};

static void multiply_head(void *context, uint32_t task, uint32_t thread)
{
    const struct head_job *job = context;
    const struct head_matmul_op *op = job->op;
    const struct matrix *weights = &op->weights;
    const struct matmul_kernel *kernel = cpu_matmul_kernel(job->cpu->kernels, weights->layout);
    const size_t head = op->heads.begin + task / job->chunk_count;
    const uint32_t first_token = task % job->chunk_count * CHUNK_TOKENS;
    const uint32_t tokens = MIN_OF(op->rows - first_token, (uint32_t)CHUNK_TOKENS);
    const uint32_t block_count = weights->columns / BLOCK_COLUMNS;
    const size_t tile_bytes = layout_tile_bytes(weights->layout, weights->columns);
    struct workspace *space = cpu_thread_scratch(job->cpu, thread);
    for (size_t t = 0; t < tokens; t++)
        kernel->prepare(cpu_row(op->in, first_token + t) + head * weights->columns, block_count,
                        (char *)space->inputs + t * kernel->input_block_bytes,
                        tokens * kernel->input_block_bytes);
    for (size_t row = head * op->head_rows; row < (head + 1) * op->head_rows; row += TILE_ROWS) {
        assert(row - weights->first_row < weights->rows);
        kernel->multiply(weights->layout,
                         weights->buffer->data +
                             (row - weights->first_row) / TILE_ROWS * tile_bytes,
                         block_count, space->inputs, tokens, space->sums);
        job->cpu->kernels->finish(&(struct finish_args){
            .sums = space->sums,
            .tokens = tokens,
            .out = cpu_row(op->out, first_token) + row,
            .out_stride = op->out.stride,
        });
    }
}

void cpu_head_matmul(struct backend *backend, const struct head_matmul_op *op)
{
    struct head_job job = {cpu_of(backend), op, DIV_UP(op->rows, CHUNK_TOKENS)};
    assert(!layout_is_integer(op->weights.layout) && op->weights.columns <= MAX_LATENT_RANK);
    /* Attention's is larger. */
    assert(sizeof(struct workspace) <= job.cpu->thread_scratch_bytes);
    thread_pool_run(job.cpu->pool, (op->heads.end - op->heads.begin) * job.chunk_count,
                    multiply_head, &job);
}
