/* description.h: a model's shape and options: all that the forward pass knows of its family. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/backend.h"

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
};

struct model_description {
    uint32_t vocab_size;
    uint32_t max_context;
    uint32_t layer_count;
    uint32_t hidden_size;
    uint32_t mlp_size;
    uint32_t head_count;
    uint32_t kv_head_count; /* Divides head_count. */
    uint32_t head_dim;      /* At most MAX_HEAD_DIM; even with RoPE. */
    enum norm_kind norm;
    float norm_epsilon;
    enum activation activation;
    struct rope_description rope;
    float attention_scales[MODEL_MAX_LAYERS]; /* Usually 1 / sqrt(head_dim). */
    uint32_t windows[MODEL_MAX_LAYERS];       /* Sliding window; 0 for full attention. */
};
