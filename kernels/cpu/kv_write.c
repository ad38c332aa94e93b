/* kv_write.c: finishes a batch's queries and keys, and stores its keys and values. */
#include <string.h>

#include "base/macros.h"
#include "kernels/cpu/cpu_backend.h"

enum {
    TASK_ROWS = 8
};

struct kv_write_job {
    const struct cpu_backend *cpu;
    const struct kv_write_op *op;
    uint32_t rows;
};

/* Copies a head out of its row, padded as the kernels want it. */
static void load_head(const float *row, uint32_t head, uint32_t head_dim, float *out)
{
    memcpy(out, row + (size_t)head * head_dim, head_dim * sizeof(float));
    for (uint32_t i = head_dim; i % PANEL_COLUMNS != 0; i++)
        out[i] = 0.0F;
}

static void position_head(const struct kv_write_job *job, const struct norm *norm, uint32_t row,
                          float *head)
{
    const uint32_t head_dim = job->op->kv.head_dim;
    if (norm->kind != NORM_NONE) {
        const struct norm_args args = cpu_norm_args(norm, head_dim);
        job->cpu->kernels->normalize(&args, head, head);
    }
    if (job->op->rotation != NULL)
        job->cpu->kernels->rotate(head, cpu_vector(job->op->rotation, (size_t)row * head_dim),
                                  head_dim / 2);
}

static void write_row(const struct kv_write_job *job, uint32_t row, uint32_t block, uint32_t slot)
{
    const struct kv_write_op *op = job->op;
    const struct cpu_kernels *kernels = job->cpu->kernels;
    const uint32_t head_dim = op->kv.head_dim;
    _Alignas(MATRIX_ALIGNMENT) float head[MAX_HEAD_DIM];
    _Alignas(MATRIX_ALIGNMENT) uint16_t halves[MAX_HEAD_DIM];

    for (uint32_t h = op->kv.heads.begin; h < op->kv.heads.end; h++) {
        uint16_t *stored = cpu_kv_keys(&op->kv, block, h);
        load_head(cpu_row(op->key, row), h, head_dim, head);
        position_head(job, &op->key_norm, row, head);
        kernels->to_f16(head, ROUND_UP(head_dim, PANEL_COLUMNS), halves);
        for (size_t i = 0; i < head_dim; i++)
            stored[i * KV_BLOCK_TOKENS + slot] = halves[i];

        load_head(cpu_row(op->value, row), h, head_dim, head);
        for (size_t i = 0; i < head_dim; i += PANEL_COLUMNS)
            kernels->to_f16(head + i, PANEL_COLUMNS,
                            stored + cpu_kv_value_index(head_dim, i, slot));
    }
    for (uint32_t h = op->query_heads.begin; h < op->query_heads.end; h++) {
        float *query = cpu_row(op->query, row);
        load_head(query, h, head_dim, head);
        position_head(job, &op->query_norm, row, head);
        memcpy(query + (size_t)h * head_dim, head, head_dim * sizeof(float));
    }
}

static void write_rows(void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct kv_write_job *job = context;
    const struct batch_span *span = job->cpu->spans;
    for (uint32_t row = task * TASK_ROWS; row < MIN_OF((task + 1) * TASK_ROWS, job->rows); row++) {
        while (row >= span->first_row + span->row_count)
            span++;
        uint32_t position = span->first_position + (row - span->first_row);
        write_row(job, row, span->blocks[position / KV_BLOCK_TOKENS], position % KV_BLOCK_TOKENS);
    }
}

void cpu_kv_write(struct backend *backend, const struct kv_write_op *op)
{
    const struct cpu_backend *cpu = cpu_of(backend);
    const struct batch_span *last = &cpu->spans[cpu->span_count - 1];
    struct kv_write_job job = {cpu, op, last->first_row + last->row_count};
    thread_pool_run(cpu->pool, DIV_UP(job.rows, TASK_ROWS), write_rows, &job);
}
