/* config.h: what a model says of itself, read without touching its weights. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "model/description.h"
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

/* FP8 matrices have one scale for each block of this size. */
struct fp8_block {
    uint32_t rows, columns; /* The columns are a multiple of 32. */
};

/* Plain data: copy it freely. */
struct model_config {
    const char *family; /* Static; config.json's model_type, such as "llama". */
    struct model_description description;
    enum layout stored_layout; /* As config.json has it; only the checkpoint can be sure. */
    /* Zeros, unless the layers' matrices are FP8. Tables and routers have stored_layout still. */
    struct fp8_block fp8_block;
    uint32_t predictor_layers; /* Stored after the last layer, and never run. */
    float logit_divisor;       /* Packed into the final norm; 0 for none. */
    bool interleaved_rope;     /* The checkpoint rotates adjacent pairs; the pack never does. */
    bool tied_embeddings;
    bool qkv_bias, attention_out_bias, mlp_bias;
    uint32_t end_tokens[MODEL_MAX_END_TOKENS]; /* Each below the vocabulary size. */
    uint32_t end_token_count;                  /* May be 0. */
    struct sampling_defaults sampling;
    /* A GGUF model has GGUF's tensor names, and here the enum layout of each matrix. */
    bool is_gguf;
    uint8_t matrix_layouts[MODEL_MAX_LAYERS][MATRIX_ROLE_COUNT];
};

/* Reads config.json and, if there is one, generation_config.json; or, where `folder` stands for a
 * GGUF model, the headers of its files. Fails with STATUS_UNSUPPORTED for a model that the forward
 * pass cannot run. Any thread may call it. */
enum status model_config_read(const char *folder, struct model_config *out, struct error *err);

/* The same, from a file of any name that holds what config.json would. */
enum status model_config_read_file(const char *path, struct model_config *out, struct error *err);
