/* description.h: a model's shape and options: all that the forward pass knows of its family. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/expert_ops.h"

enum {
    MODEL_MAX_LAYERS = 256
};

enum rope_kind {
    ROPE_NONE,
    ROPE_PLAIN,
    ROPE_LINEAR,
    ROPE_LLAMA3,
    ROPE_YARN
};

/* Fields are named after config.json's, with every default already filled in. */
struct rope_description {
    enum rope_kind kind;
    double theta;
    double factor;                            /* Linear, Llama 3, YaRN. */
    uint32_t original_context;                /* Llama 3, YaRN. */
    double low_freq_factor, high_freq_factor; /* Llama 3. */
    double beta_fast, beta_slow;              /* YaRN. */
    double attention_factor;                  /* YaRN: multiplies the cosines and sines. */
    bool truncate;                            /* YaRN: round the ramp's ends outward. */
    bool has_divisors; /* How GGUF gives Llama 3's scaling: one for each pair's frequency. */
    float divisors[MAX_HEAD_DIM / 2];
};

/* Layers whose MLP is a mixture of experts. Zeros for a dense model. */
struct moe_description {
    struct gating gating;
    uint32_t expert_size; /* Of each expert's gated MLP. */
    uint32_t shared_size; /* Of the MLP that every token also takes in those layers; may be 0. */
    bool layers[MODEL_MAX_LAYERS];
};

/* Multi-head latent attention. Zeros for other models. With it there is one KV head, and head_dim
 * is the size of a head's value. All but rope_dim are multiples of 32, as head_dim then is. */
struct latent_description {
    uint32_t kv_rank;    /* The size of a token's latent. */
    uint32_t query_rank; /* 0 where queries come straight from the hidden state. */
    uint32_t plain_dim;  /* Of a head's query and key: the part that is not rotated, */
    uint32_t rope_dim;   /* and the part that is. */
};

struct model_description {
    uint32_t vocab_size;
    uint32_t max_context;
    uint32_t layer_count;
    uint32_t hidden_size;
    uint32_t mlp_size; /* Of a dense layer; of an expert, if the model has none. */
    uint32_t head_count;
    uint32_t kv_head_count; /* Divides head_count. */
    uint32_t head_dim;      /* At most MAX_HEAD_DIM; even with RoPE. */
    enum norm_kind norm;
    float norm_epsilon;
    enum activation activation;
    struct rope_description rope;
    float attention_scales[MODEL_MAX_LAYERS]; /* Usually 1 / sqrt(head_dim). */
    uint32_t windows[MODEL_MAX_LAYERS];       /* Sliding window; 0 for full attention. */
    float embedding_scale;                    /* 0 for none. */
    struct moe_description moe;
    struct latent_description latent;
    enum kv_type kv_type; /* The operator's choice, not the checkpoint's. */
};

/* Of the MLP that every token takes in that layer; 0 if it has only routed experts. */
static inline uint32_t model_layer_mlp_size(const struct model_description *model, uint32_t layer)
{
    return model->moe.layers[layer] ? model->moe.shared_size : model->mlp_size;
}
