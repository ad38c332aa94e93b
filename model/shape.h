/* shape.h: the sizes of a model: enough to divide it among workers without its files. */
#pragma once

#include "kernels/layout.h"
#include "model/matrix_role.h"
#include "model/share.h"

/* Zeros for a dense model. A shared expert's gate and up take mlp_tile_bytes. */
struct moe_shape {
    uint32_t expert_count; /* Of each layer that has any. */
    uint32_t top_k;
    uint32_t expert_size;
    uint32_t shared_size;
    uint32_t router_bytes;
    uint32_t hidden_tile_bytes; /* Of such a layer's attention output and shared down matrices. */
    uint32_t down_tile_bytes;   /* Of one routed expert's down matrix. */
    uint32_t expansion_tile_bytes; /* Of its gate and up; 0 where that too is mlp_tile_bytes. */
    uint32_t pooled;               /* 1 if a pool has the routed experts, so that no share does. */
    uint32_t layer_word_count;
    uint32_t layer_bits[MODEL_MAX_LAYERS / 32]; /* Set for the layers that have experts. */
};

/* Zeros without latent attention. With it, attention_tile_bytes is of the queries alone. */
struct latent_shape {
    uint32_t kv_rank;
    uint32_t plain_dim;
    uint32_t rope_dim;
    uint32_t down_bytes; /* Of the matrices that every rank has whole. */
    uint32_t head_bytes; /* Of one head's key and value matrices. */
};

/* Plain data, which the registry keeps. Bytes are packed ones. A tile is TILE_ROWS rows of weights,
 * with their biases. Where layers differ in their layouts, each size is the mean. */
struct model_shape {
    uint32_t layer_count; /* 0 where the shape is not known. */
    uint32_t head_count;
    uint32_t kv_head_count;
    uint32_t head_dim;
    uint32_t hidden_size;
    uint32_t mlp_size;
    uint32_t vocab_size;
    uint32_t attention_tile_bytes; /* Of a layer's query, key or value matrix. */
    uint32_t hidden_tile_bytes;    /* Of its attention output and down matrices together. */
    uint32_t mlp_tile_bytes;       /* Of its gate and up matrices together. */
    uint32_t layer_norm_bytes;     /* Of all its norms. */
    uint32_t final_norm_bytes;
    uint32_t output_tile_bytes;
    uint32_t embedding_tile_bytes; /* 0 where it is tied to the output head. */
    uint32_t position_tile_bytes;  /* 0 where positions are not learnt. */
    uint32_t position_count;
    uint32_t kv_type; /* An enum kv_type. */
    struct moe_shape moe;
    struct latent_shape latent;
};

/* Gives each matrix's layout. It may be asked about one that the model lacks. */
struct shape_layouts {
    enum layout (*of)(const void *context, enum matrix_role role, uint32_t layer);
    const void *context;
};

/* The matrices alone, as Llama has them: gated, untied, and with no biases. */
struct model_shape model_shape_of_layouts(const struct model_description *model,
                                          struct shape_layouts layouts);
struct model_shape model_shape_of_matrices(const struct model_description *model,
                                           enum layout layout);

/* What the replicas of a version with a pool have. It still knows the sizes of the experts. */
struct model_shape model_shape_without_experts(const struct model_shape *shape);

/* STATUS_INVALID unless the functions here can take it. For what a record has said. */
enum status model_shape_check(const struct model_shape *shape, struct error *err);

struct model_share model_shape_whole(const struct model_shape *shape);

struct range model_shape_kv_heads(const struct model_shape *shape, const struct model_share *share);

static inline bool model_shape_has_experts(const struct model_shape *shape, uint32_t layer)
{
    return (shape->moe.layer_bits[layer / 32] >> layer % 32 & 1U) != 0;
}

/* How many of those layers have experts. */
uint32_t model_shape_expert_layers(const struct model_shape *shape, struct range layers);

/* The routed experts of all layers, and the bytes of one of them. */
uint32_t model_shape_expert_total(const struct model_shape *shape);
uint64_t model_shape_expert_bytes(const struct model_shape *shape);

/* What a share reads of its layers to decode one token; and its part of the output head. */
uint64_t model_shape_read_bytes(const struct model_shape *shape, const struct model_share *share);
uint64_t model_shape_output_bytes(const struct model_shape *shape, const struct model_share *share);

uint64_t model_shape_weight_bytes(const struct model_shape *shape, const struct model_share *share);

/* What one KV block takes of the rank with that share. */
uint64_t model_shape_block_bytes(const struct model_shape *shape, const struct model_share *share);

/* What all ranks send each other, in all, to decode one token. One share for each rank.
 * What goes to a pool and back is not in it. */
uint64_t model_shape_wire_bytes(const struct model_shape *shape, struct group_layout layout,
                                const struct model_share *shares);
