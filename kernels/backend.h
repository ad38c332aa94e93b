/* backend.h: the device that the forward pass runs on.
 *
 * One thread at a time drives a backend. Operations form one queue and take effect in order; a
 * device may run them later than the call, so results and failures come from wait(). Arguments
 * are read during the call, except the host memory given to write(), which must last until a later
 * fence has been waited for, and to set_batch(), which must last until the operations on that batch
 * have been called. Callers validate shapes; backends assert. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/device.h"
#include "kernels/isa.h"
#include "kernels/kv_format.h"
#include "kernels/layout.h"
#include "kernels/sampling.h"

enum {
    MAX_HEAD_DIM = 256,
    MATMUL_MAX_OUTPUTS = 3,
};

struct backend;
struct buffer; /* Opaque device memory. */

struct range {
    uint32_t begin;
    uint32_t end;
};

static inline bool range_is_empty(struct range range)
{
    return range.begin == range.end;
}

/* Rows of floats, one per token. stride is a multiple of 32, and columns past the last real one
 * hold zeros. */
struct activations {
    struct buffer *buffer;
    uint32_t stride;
};

/* As a packed_matrix. Operations number its rows as in the whole matrix. */
struct matrix {
    struct buffer *buffer;
    enum layout layout;
    uint32_t rows;
    uint32_t columns;
    uint32_t first_row;
};

/* Consecutive tokens of one sequence, which lie in consecutive rows of a batch. */
struct batch_span {
    uint32_t first_row;
    uint32_t row_count;
    uint32_t first_position;
    const uint32_t *blocks; /* The KV block of each 32 positions, up to the span's last. */
};

enum norm_kind {
    NORM_NONE,
    NORM_RMS,
    NORM_LAYER
};

/* Vectors of weights and biases, here and below, are floats. A bias may be NULL. */
struct norm {
    enum norm_kind kind;
    float epsilon;
    struct buffer *weight;
    struct buffer *bias;
};

enum activation {
    ACTIVATION_NONE,
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH
};

/* out[first_out_row + i] (+)= table[ids[i]]. ids is host memory. */
struct embed_op {
    struct matrix table;
    const uint32_t *ids;
    uint32_t rows;
    struct activations out;
    bool accumulate;
    struct buffer *fed; /* The sample_results that ids with TOKEN_FED name; or NULL. */
    uint32_t first_out_row;
    float scale; /* Multiplies the table's values, unless it is 0. */
};

struct matmul_output {
    struct matrix weights;
    struct buffer *bias;  /* For the rows that `weights` holds. */
    struct range columns; /* The weight rows to compute, rounded outward to whole tiles. */
    struct activations out;
};

/* For each output: out (+)= activation(weights * norm(in) + bias). When gated, there are two
 * outputs, and the first receives activation(first product) * second product. */
struct matmul_op {
    struct activations in;
    uint32_t rows;
    struct norm norm;
    struct matmul_output outputs[MATMUL_MAX_OUTPUTS];
    uint32_t output_count;
    enum activation activation;
    bool gated;
    bool accumulate;
};

/* out = norm(in), over the first `columns`. */
struct normalise_op {
    struct activations in, out;
    uint32_t rows;
    uint32_t columns;
    struct norm norm;
};

/* The keys and values of a range of KV heads, for one layer. */
struct kv_layer {
    struct buffer *buffer;
    size_t offset_bytes; /* Of this layer in block 0. */
    size_t block_stride_bytes;
    struct range heads;
    uint32_t head_dim;
    enum kv_type type;
};

/* Normalises and rotates each head of query (in place) and key, then stores key and value in the
 * batch's KV blocks. rotation holds, for each row, head_dim / 2 cosines and then as many sines;
 * it pairs element i with element i + head_dim / 2, and is NULL for a model without RoPE. */
struct kv_write_op {
    struct activations query, key, value;
    struct range query_heads;
    struct norm query_norm, key_norm;
    struct buffer *rotation;
    struct kv_layer kv;
};

/* Causal attention of the batch's rows over their KV blocks. */
struct attention_op {
    struct activations query, out;
    struct range query_heads;
    uint32_t group_size; /* Query heads per KV head. */
    uint32_t window;     /* A token sees this many positions, its own included; 0 for all. */
    float scale;
    struct kv_layer kv;
};

/* Picks a token from each row of logits, which it leaves as they are. Every device gives the same
 * bits for the same logits. */
struct sample_op {
    struct activations logits;
    uint32_t rows;
    uint32_t vocab_size;
    struct buffer *requests; /* A sample_row for each row, and the words that they point into. */
    struct buffer *fed;      /* As in embed_op; never `results`. */
    struct buffer *results;  /* A sample_result for each row. */
};

/* In kernels/expert_ops.h and kernels/latent_ops.h. */
struct route_op;
struct expert_matmul_op;
struct combine_op;
struct head_matmul_op;
struct latent_write_op;
struct latent_attention_op;

/* The most that any operation will ask for. */
struct backend_limits {
    uint32_t rows;
    uint32_t columns;
    uint32_t query_heads;
    uint32_t sample_rows;
    uint32_t vocab_size;
    /* The blocks that a batch's spans name, in all. A step that names more is slower, once. */
    uint32_t batch_blocks;
    uint32_t experts;        /* Of a layer. */
    uint32_t routes;         /* Tokens times the experts of each. */
    uint32_t latent_columns; /* A latent with its rotated key. */
};

/* Whole KV blocks on their way between a buffer and the host, where they lie end to end. Their
 * bytes make sense to a backend of the same numerics class alone. */
struct block_copy {
    struct buffer *buffer;
    size_t block_bytes;
    const uint32_t *blocks;
    uint32_t block_count;
    void *host; /* For a GPU, within memory from allocate_staging(). */
    bool to_host;
};

struct device_memory {
    uint64_t total_bytes;
    uint64_t free_bytes;
};

struct backend_ops {
    void (*destroy)(struct backend *);
    /* Sizes the backend's own scratch memory, so that operations never allocate. */
    enum status (*reserve)(struct backend *, const struct backend_limits *, struct error *);
    /* What reserve() takes of a GPU for these limits. Any thread. A CPU has no such function. */
    uint64_t (*reserved_bytes)(const struct backend_limits *);

    /* Zeroed memory. On a CPU, pages cost nothing until they are first written. */
    enum status (*allocate)(struct backend *, size_t bytes, struct buffer **out, struct error *);
    /* A read-only buffer with the host's bytes, which must outlive it: a CPU does not copy. */
    enum status (*share)(struct backend *, const void *host, size_t bytes, struct buffer **out,
                         struct error *);
    /* The same for weights, which a device keeps once however often they are shared, and in an
     * order of its own. Any thread may call this, and drop_matrix() for what it has not computed
     * with; it need not be the one that drives the backend. */
    enum status (*share_matrix)(struct backend *, const struct packed_matrix *, struct matrix *out,
                                struct error *);
    void (*drop_matrix)(struct backend *, struct buffer *);
    /* Sets aside what read() needs for this buffer, which otherwise its first call does. */
    enum status (*prepare_reads)(struct backend *, struct buffer *, struct error *);
    void (*release)(struct backend *, struct buffer *); /* NULL is fine. */
    void (*write)(struct backend *, struct buffer *, size_t offset, const void *host, size_t bytes);
    /* The bytes as the host sees them: valid once a later fence has been waited for with success,
     * and until they are written again. */
    const void *(*read)(struct backend *, struct buffer *, size_t offset, size_t bytes);

    /* Names the rows that later kv_write() and attention() calls work on. */
    void (*set_batch)(struct backend *, const struct batch_span *spans, uint32_t span_count);
    void (*embed)(struct backend *, const struct embed_op *);
    void (*matmul)(struct backend *, const struct matmul_op *);
    void (*kv_write)(struct backend *, const struct kv_write_op *);
    void (*attention)(struct backend *, const struct attention_op *);
    /* to[i] = from[rows[i]]. rows is host memory; if it ascends, to may be from. NULL copies. */
    void (*gather_rows)(struct backend *, struct activations from, const uint32_t *rows,
                        uint32_t count, struct activations to);
    void (*sample)(struct backend *, const struct sample_op *);

    void (*normalise)(struct backend *, const struct normalise_op *);
    void (*route)(struct backend *, const struct route_op *);
    /* Sorts the first `count` routes of the buffer by expert, for later expert_matmul() calls. */
    void (*group_routes)(struct backend *, struct buffer *routes, uint32_t count,
                         uint32_t expert_count);
    void (*expert_matmul)(struct backend *, const struct expert_matmul_op *);
    void (*combine)(struct backend *, const struct combine_op *);

    void (*head_matmul)(struct backend *, const struct head_matmul_op *);
    void (*latent_write)(struct backend *, const struct latent_write_op *);
    void (*latent_attention)(struct backend *, const struct latent_attention_op *);

    uint64_t (*fence)(struct backend *); /* Marks everything queued so far. */
    enum status (*wait)(struct backend *, uint64_t fence, struct error *);

    /* Host memory that the device copies at full speed. */
    enum status (*allocate_staging)(struct backend *, size_t bytes, void **out, struct error *);
    void (*release_staging)(struct backend *, void *staging, size_t bytes); /* NULL is fine. */
    /* Any thread. It runs beside the operations, in no order with them, and returns when it is
     * done. No operation that is unfinished meanwhile may write its blocks, or read those that it
     * writes. */
    enum status (*copy_blocks)(struct backend *, const struct block_copy *, struct error *);

    /* Any thread may call these two. */
    enum status (*memory)(struct backend *, struct device_memory *out, struct error *);
    /* STATUS_UNAVAILABLE, with the cause, once the device has failed. That is for good: every
     * wait() then fails too, and only a new process can use the device again. */
    enum status (*check)(struct backend *, struct error *);
};

struct backend {
    const struct backend_ops *ops;
    struct device_spec device;  /* The CPU, or one GPU. */
    const char *numerics_class; /* Equal classes give equal bits; such as "cpu-1". */
    char description[96];       /* For people; such as "cpu (avx2, 2 threads)". */
    bool asynchronous;          /* It computes while the caller goes on, so steps can overlap. */
};

/* The higher of each limit. */
struct backend_limits backend_limits_union(const struct backend_limits *a,
                                           const struct backend_limits *b);

/* Fails if this CPU lacks the ISA. Release it with backend_destroy(), after its buffers. */
enum status backend_create_cpu(enum isa isa, uint32_t thread_count, struct backend **out,
                               struct error *err);
/* Where those bytes of a CPU backend's buffer lie, to be read or written between operations. */
void *backend_cpu_bytes(struct buffer *buffer, size_t offset, size_t bytes);
/* Fails, saying what is missing, unless this build and this host can use that GPU. */
enum status backend_create_cuda(uint32_t gpu_index, struct backend **out, struct error *err);
void backend_destroy(struct backend *backend); /* NULL is fine. */
