/* kv_write.c: finishes a batch's queries and keys, and stores its keys and values, or latents. */
#include <string.h>

#include "base/macros.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/kv_rounding.h"
#include "kernels/latent_ops.h"

enum {
    TASK_ROWS = 8
};

struct kv_write_job {
    const struct cpu_backend *cpu;
    const struct kv_write_op *op;            /* One of these */
    const struct latent_write_op *latent_op; /* two is NULL. */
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

/* 32 values. Beside quantised latents, rotated keys are F16. */
static void round_halves(const struct cpu_kernels *kernels, enum kv_type type, const float *in,
                         uint16_t *out)
{
    if (type != KV_BF16) {
        kernels->to_f16(in, KV_GROUP_ELEMENTS, out);
        return;
    }
    for (size_t i = 0; i < KV_GROUP_ELEMENTS; i++)
        out[i] = kv_round_bf16(in[i]);
}

static void store_key_halves(const struct cpu_kernels *kernels, enum kv_type type, const float *key,
                             uint32_t size, uint16_t *slot)
{
    _Alignas(MATRIX_ALIGNMENT) uint16_t halves[MAX_LATENT_RANK];
    for (size_t i = 0; i < size; i += KV_GROUP_ELEMENTS)
        round_halves(kernels, type, key + i, halves + i);
    for (size_t i = 0; i < size; i++)
        slot[i * KV_BLOCK_TOKENS] = halves[i];
}

static void store_groups(enum kv_type type, bool is_value, float *head, uint32_t size, char *group,
                         uint32_t slot)
{
    const size_t step = kv_level_index(is_value, 1, 0);
    kv_mix(head, size);
    for (uint32_t i = size; i % KV_GROUP_ELEMENTS != 0; i++)
        head[i] = 0.0F; /* Whatever a norm has left there must not set the scale. */
    for (size_t first = 0; first < size;
         first += KV_GROUP_ELEMENTS, group += kv_group_bytes(type)) {
        struct kv_levels rounded;
        kv_quantise(type, head + first, &rounded);
        ((uint16_t *)group)[slot] = rounded.scale;
        uint8_t *to = (uint8_t *)group + KV_LINE_BYTES + kv_level_index(is_value, 0, slot);
        for (size_t i = 0; i < KV_HALF_ELEMENTS; i++, to += step) {
            const int8_t low = rounded.levels[i], high = rounded.levels[KV_HALF_ELEMENTS + i];
            if (type == KV_Q4) {
                *to = (uint8_t)((low + KV_Q4_OFFSET) | (high + KV_Q4_OFFSET) << 4);
            } else {
                to[0] = (uint8_t)low;
                to[KV_HALF_LEVELS] = (uint8_t)high;
            }
        }
    }
}

/* In these two, the head is padded as by load_head(), and may be changed. */
static void store_key(const struct cpu_kernels *kernels, enum kv_type type, float *key,
                      uint32_t size, char *keys, uint32_t slot)
{
    if (kv_is_quantised(type))
        store_groups(type, false, key, size, keys, slot);
    else
        store_key_halves(kernels, type, key, size, (uint16_t *)keys + slot);
}

static void store_value(const struct cpu_kernels *kernels, enum kv_type type, float *value,
                        uint32_t size, char *values, uint32_t slot)
{
    if (kv_is_quantised(type)) {
        store_groups(type, true, value, size, values, slot);
        return;
    }
    for (size_t i = 0; i < size; i += KV_GROUP_ELEMENTS)
        round_halves(kernels, type, value + i,
                     (uint16_t *)values + i * KV_BLOCK_TOKENS + (size_t)slot * KV_GROUP_ELEMENTS);
}

static void write_row(const struct kv_write_job *job, uint32_t row, uint32_t block, uint32_t slot)
{
    const struct kv_write_op *op = job->op;
    const struct cpu_kernels *kernels = job->cpu->kernels;
    const uint32_t head_dim = op->kv.head_dim;
    _Alignas(MATRIX_ALIGNMENT) float head[MAX_HEAD_DIM];

    for (uint32_t h = op->kv.heads.begin; h < op->kv.heads.end; h++) {
        char *stored = cpu_kv_head(&op->kv, block, h);
        load_head(cpu_row(op->key, row), h, head_dim, head);
        position_head(job, &op->key_norm, row, head);
        store_key(kernels, op->kv.type, head, head_dim, stored, slot);

        load_head(cpu_row(op->value, row), h, head_dim, head);
        store_value(kernels, op->kv.type, head, head_dim,
                    stored + kv_key_bytes(op->kv.type, head_dim), slot);
    }
    for (uint32_t h = op->query_heads.begin; h < op->query_heads.end; h++) {
        float *query = cpu_row(op->query, row);
        load_head(query, h, head_dim, head);
        position_head(job, &op->query_norm, row, head);
        memcpy(query + (size_t)h * head_dim, head, head_dim * sizeof(float));
    }
}

static void write_latent(const struct kv_write_job *job, uint32_t row, uint32_t block,
                         uint32_t slot)
{
    const struct latent_write_op *op = job->latent_op;
    const struct cpu_kernels *kernels = job->cpu->kernels;
    const struct latent_layer *kv = &op->kv;
    const struct norm_args norm = cpu_norm_args(&op->norm, kv->rank);
    const float *rotation = cpu_vector(op->rotation, (size_t)row * kv->rope_dim);
    _Alignas(MATRIX_ALIGNMENT) float key[MAX_LATENT_RANK + MAX_LATENT_ROPE_DIM];

    kernels->normalize(&norm, cpu_row(op->latent, row), key);
    load_head(cpu_row(op->key_rope, row), 0, kv->rope_dim, key + kv->rank);
    kernels->rotate(key + kv->rank, rotation, kv->rope_dim / 2);
    char *stored = kv->buffer->data + kv->offset_bytes + block * kv->block_stride_bytes;
    store_key(kernels, kv->type, key, kv->rank, stored, slot);
    store_key_halves(kernels, kv->type, key + kv->rank, kv->rope_dim,
                     (uint16_t *)(stored + kv_key_bytes(kv->type, kv->rank)) + slot);
    for (size_t h = op->query_heads.begin; h < op->query_heads.end; h++)
        kernels->rotate(cpu_row(op->query_rope, row) + h * kv->rope_dim, rotation,
                        kv->rope_dim / 2);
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
        const uint32_t block = span->blocks[position / KV_BLOCK_TOKENS];
        if (job->op != NULL)
            write_row(job, row, block, position % KV_BLOCK_TOKENS);
        else
            write_latent(job, row, block, position % KV_BLOCK_TOKENS);
    }
}

static void write_batch(struct kv_write_job job)
{
    const struct batch_span *last = &job.cpu->spans[job.cpu->span_count - 1];
    job.rows = last->first_row + last->row_count;
    thread_pool_run(job.cpu->pool, DIV_UP(job.rows, TASK_ROWS), write_rows, &job);
}

void cpu_kv_write(struct backend *backend, const struct kv_write_op *op)
{
    write_batch((struct kv_write_job){cpu_of(backend), .op = op});
}

void cpu_latent_write(struct backend *backend, const struct latent_write_op *op)
{
    write_batch((struct kv_write_job){cpu_of(backend), .latent_op = op});
}
