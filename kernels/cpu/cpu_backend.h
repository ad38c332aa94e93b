/* cpu_backend.h: the CPU backend's state, shared by the files that hold its operations. */
#pragma once

#include "base/thread_pool.h"
#include "kernels/backend.h"
#include "kernels/cpu/kernels.h"

struct buffer {
    char *data;
    size_t bytes;
    bool owned;
    const uint32_t *column_order; /* Of a matrix, as in packed_matrix. */
};

struct cpu_backend {
    struct backend base;
    const struct cpu_kernels *kernels;
    struct thread_pool *pool;
    struct backend_limits limits;
    const struct batch_span *spans;
    uint32_t span_count;

    /* Operations never overlap, so they all use these two. */
    struct buffer *shared_scratch;
    struct buffer *thread_scratch;
    size_t thread_scratch_bytes; /* For each thread. */

    struct buffer *route_groups; /* What group_routes() leaves for expert_matmul(). */
};

/* Scratch memory that an operation needs. */
struct scratch_size {
    size_t shared_bytes;
    size_t thread_bytes;
};

/* As backend_create_cpu(), with any table of kernels. */
enum status cpu_backend_create(const struct cpu_kernels *kernels, const char *name,
                               uint32_t thread_count, struct backend **out, struct error *err);

/* Whether inputs that were prepared for one matrix serve the other. */
bool cpu_same_inputs(const struct cpu_backend *cpu, const struct matrix *a, const struct matrix *b);
/* Prepares one token for a matrix. `room` is for a row of floats, which a column order needs. */
void cpu_prepare_input(const struct matmul_kernel *kernel, const struct matrix *weights,
                       const float *input, float *room, void *out, size_t stride_bytes);

struct scratch_size cpu_matmul_scratch(const struct backend_limits *limits);
void cpu_matmul(struct backend *backend, const struct matmul_op *op);

void cpu_kv_write(struct backend *backend, const struct kv_write_op *op);
void cpu_latent_write(struct backend *backend, const struct latent_write_op *op);

struct scratch_size cpu_attention_scratch(const struct backend_limits *limits,
                                          uint32_t thread_count);
void cpu_attention(struct backend *backend, const struct attention_op *op);
void cpu_latent_attention(struct backend *backend, const struct latent_attention_op *op);
void cpu_head_matmul(struct backend *backend, const struct head_matmul_op *op);

void cpu_sample(struct backend *backend, const struct sample_op *op);

static inline struct cpu_backend *cpu_of(struct backend *backend)
{
    return (struct cpu_backend *)backend;
}

static inline void *cpu_thread_scratch(const struct cpu_backend *cpu, uint32_t thread)
{
    return cpu->thread_scratch->data + thread * cpu->thread_scratch_bytes;
}

/* The floats of an optional vector, from an index on. */
static inline const float *cpu_vector(const struct buffer *buffer, size_t index)
{
    return buffer != NULL ? (const float *)buffer->data + index : NULL;
}

static inline float *cpu_row(struct activations activations, size_t row)
{
    return (float *)activations.buffer->data + row * activations.stride;
}

static inline uint32_t cpu_known_token(const struct buffer *fed, uint32_t token)
{
    return token & TOKEN_FED ? ((const struct sample_result *)fed->data)[token - TOKEN_FED].token
                             : token;
}

static inline struct norm_args cpu_norm_args(const struct norm *norm, uint32_t count)
{
    return (struct norm_args){norm->kind, norm->epsilon, cpu_vector(norm->weight, 0),
                              cpu_vector(norm->bias, 0), count};
}

/* One head of one block, as kv_format.h lays it out: both of attention's products run over panels.
 */
static inline char *cpu_kv_head(const struct kv_layer *kv, uint32_t block, uint32_t head)
{
    return kv->buffer->data + kv->offset_bytes + block * kv->block_stride_bytes +
           (head - kv->heads.begin) * kv_head_bytes(kv->type, kv->head_dim);
}
