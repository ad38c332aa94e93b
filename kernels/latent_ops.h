/* latent_ops.h: a backend's operations for multi-head latent attention, in its absorbed form.
 *
 * The cache holds one latent and one rotated key for each token, which all heads share. A head's
 * query is first taken into the latent's space, and what it attends to is taken out of it. */
#pragma once

#include "kernels/backend.h"

enum {
    MAX_LATENT_RANK = 512,
    MAX_LATENT_ROPE_DIM = 64,
};

/* Each head multiplies its own weights.columns columns of `in` by its own head_rows rows. */
struct head_matmul_op {
    struct activations in, out;
    uint32_t rows;
    struct matrix weights; /* F32, F16 or BF16. */
    uint32_t head_rows;    /* This and weights.columns: multiples of 32, to MAX_LATENT_RANK. */
    struct range heads;
};

/* The latents and rotated keys of one layer. */
struct latent_layer {
    struct buffer *buffer;
    size_t offset_bytes; /* Of this layer in block 0. */
    size_t block_stride_bytes;
    uint32_t rank;     /* A multiple of 32. */
    uint32_t rope_dim; /* Even, and not 0. */
    enum kv_type type;
};

/* Rotates each head of query_rope in place, and key_rope; normalises the latent; and stores the
 * last two in the batch's KV blocks. rotation is as in kv_write_op, for heads of rope_dim. */
struct latent_write_op {
    struct activations query_rope, key_rope, latent;
    struct range query_heads;
    struct norm norm; /* NORM_RMS, without a bias. */
    struct buffer *rotation;
    struct latent_layer kv;
};

/* Causal attention of the batch's rows. A score is query * latent + query_rope * key, and the
 * values are the latents. query and out have kv.rank columns for each head, and may be the same. */
struct latent_attention_op {
    struct activations query, query_rope, out;
    struct range query_heads;
    float scale;
    struct latent_layer kv;
};

/* For backends: all but the rotated parts, as attention over one KV head of the latent's size. */
static inline struct attention_op latent_as_attention(const struct latent_attention_op *op)
{
    const struct latent_layer *kv = &op->kv;
    const struct attention_op whole = {
        op->query,
        op->out,
        op->query_heads,
        op->query_heads.end,
        0,
        op->scale,
        {kv->buffer, kv->offset_bytes, kv->block_stride_bytes, {0, 1}, kv->rank, kv->type},
    };
    return whole;
}
