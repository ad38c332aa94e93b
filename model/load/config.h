/* config.h: what a model says of itself, read without touching its weights. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "model/description.h"
#include "model/load/quantised/settings.h"
#include "model/matrix_role.h"

enum {
    MODEL_MAX_END_TOKENS = 32
};

/* What a request gets for each parameter that it leaves out, as transformers would choose. */
struct sampling_defaults {
    float temperature;        /* 0, which is greedy, unless the model sets do_sample. */
    uint32_t top_k;           /* 0 for no limit. */
    float top_p;              /* 1 for no limit. */
    float min_p;              /* 0 for no limit. */
    float repetition_penalty; /* 1 for none. */
};

/* Plain data: copy it freely. */
struct model_config {
    const char *family; /* Static; config.json's model_type, such as "llama". */
    struct model_description description;
    enum layout stored_layout; /* As config.json has it; only the checkpoint can be sure. */
    struct quant_settings quantisation;
    uint32_t predictor_layers; /* Stored after the last layer, and never run. */
    float logit_divisor;       /* Packed into the final norm; 0 for none. */
    bool interleaved_rope;     /* The checkpoint rotates adjacent pairs; the pack never does. */
    bool tied_embeddings;
    bool qkv_bias, attention_out_bias, mlp_bias;
    uint32_t end_tokens[MODEL_MAX_END_TOKENS]; /* Each below the vocabulary size. */
    uint32_t end_token_count;                  /* May be 0. */
    struct sampling_defaults sampling;
    bool is_gguf; /* It has GGUF's tensor names. */
    /* For GGUF or with a quantisation, each matrix's enum layout; LAYOUT_COUNT for stored_layout.
     */
    uint16_t matrix_layouts[MODEL_MAX_LAYERS][MATRIX_ROLE_COUNT];
};

/* Reads config.json and any generation_config.json or quantize_config.json; or, where `folder`
 * stands for a GGUF model, the headers of its files. Fails with STATUS_UNSUPPORTED for a model that
 * the forward pass cannot run. Any thread may call it. */
enum status model_config_read(const char *folder, struct model_config *out, struct error *err);

/* The same, from a file of any name that holds what config.json would. */
enum status model_config_read_file(const char *path, struct model_config *out, struct error *err);
