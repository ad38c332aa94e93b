/* family.h: what sets one model family apart: its config.json keys and its tensor names. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/json.h"
#include "model/load/config.h"
#include "model/weights.h"

/* Limits on config.json, far above any published model. */
enum {
    CONFIG_MAX_VOCAB = 1 << 21,
    CONFIG_MAX_CONTEXT = 1 << 24,
    CONFIG_MAX_HIDDEN = 1 << 16,
    CONFIG_MAX_MLP = 1 << 18,
    CONFIG_MAX_HEADS = 1024,
};

/* Names come without ".weight" or ".bias"; NULL means that the family has no such tensor. */
struct tensor_names {
    const char *prefix; /* Before all but `output`, unless the base model was saved alone. */
    const char *layers; /* Then ".N." and a name from norms or linears. */
    const char *token_embedding, *position_embedding, *final_norm, *output;
    const char *norms[LAYER_NORM_COUNT];
    const char *linears[LAYER_LINEAR_COUNT];
    bool fused_qkv;               /* One tensor holds the query's, key's and value's outputs. */
    const char *optional_qkv;     /* Such a tensor, which any layer may have instead. */
    bool transposed;              /* Linears are stored as [inputs, outputs]. */
    const char *spare_endings[4]; /* Buffers that old exporters saved; ends with NULL. */
};

/* Of a layer with experts. All follow its block's name, and lists end early with NULL. Any family
 * may instead have its experts fused as transformers 5 holds them. */
struct expert_names {
    const char *blocks[2];                   /* As published, then as transformers 5 renames it. */
    const char *routers[2];                  /* Likewise. */
    const char *router_bias;                 /* A whole name. */
    const char *single[EXPERT_MATRIX_COUNT]; /* After "experts.N.". */
    const char *fused[2]; /* Whole names: every expert's gate and up, then their downs. */
    const char *shared;   /* Then a name from `single`. */
    /* For GGUF, whose block has no name. A name from `single` then comes first, and is followed by
     * this for a stack of every expert's, by `shared`, or by an expert's number. */
    const char *stacked_ending;
};

/* How transformers 5 holds every family's experts: [experts, gate then up, hidden], and the downs.
 */
extern const char *const standard_fused_experts[2];

/* Of latent attention. Without query_down, the query has its usual name. */
struct latent_names {
    const char *query_down, *query_norm, *query_up;
    const char *kv_down, *kv_norm, *kv_up;
    const char *key_up, *value_up; /* May stand for kv_up: its two halves, the keys' transposed. */
};

struct family {
    const char *model_type;
    const char *classes[2]; /* The "architectures" that generate text. */
    const struct tensor_names *names;
    const struct expert_names *expert_names; /* NULL where it has none. */
    const struct latent_names *latent_names; /* Likewise. */
    bool head_norms;                         /* Query and key heads are normalised. */
    bool fragile_output;       /* Integer layouts would ruin the output head, so it gets F16. */
    int32_t default_end_token; /* -1 for none. */
    /* Fills a zeroed config, but for its family, end tokens and sampling. */
    enum status (*read)(const json_t *json, struct model_config *config, struct error *err);
};

extern const struct family family_llama, family_mistral, family_qwen2, family_qwen3, family_gpt2;
extern const struct family family_mixtral, family_qwen3_moe, family_granite_moe, family_deepseek_v3;

/* STATUS_UNSUPPORTED, listing the known ones, if there is no such family. */
enum status family_find(const char *model_type, const struct family **out, struct error *err);

/* Getters for config.json. A size is from 1 to max; a positive value is above 0 even as a float. */
enum status config_get_size(const json_t *json, const char *key, uint32_t fallback, uint32_t max,
                            uint32_t *out, struct error *err);
enum status config_get_positive(const json_t *json, const char *key, double fallback, double *out,
                                struct error *err);
enum status config_get_activation(const json_t *json, const char *key, const char *fallback,
                                  enum activation *out, struct error *err);
/* "sliding_window", where null means none and absence means transformers' default. */
enum status config_get_window(const json_t *json, uint32_t *out, struct error *err);

/* What transformers assumes for absent keys, where Llama's relatives differ. */
struct llama_defaults {
    uint32_t vocab_size, mlp_size, max_context;
    uint32_t kv_head_count;                        /* 0 for one per query head. */
    uint32_t head_dim;                             /* 0 for hidden size / heads. */
    uint32_t layer_count, hidden_size, head_count; /* 0 for Llama's, */
    double norm_epsilon, rope_theta;               /* as for these. */
};

extern const struct tensor_names llama_tensor_names;

/* The keys that Llama shares with Mistral and Qwen, and those that Qwen2 shares with Qwen3. */
enum status llama_read_shape(const json_t *json, const struct llama_defaults *defaults,
                             struct model_config *config, struct error *err);
enum status qwen_read_windows(const json_t *json, struct model_description *model,
                              struct error *err);
