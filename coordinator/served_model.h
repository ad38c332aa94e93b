/* served_model.h: all that a coordinator knows of a model. It never sees the weights. */
#pragma once

#include <stdint.h>

#include "model/load/config.h"
#include "text/tokenizer.h"

enum {
    LABEL_BYTES = 128 /* Of a worker id, fingerprint or numerics class, with its NUL. */
};

/* From a worker's hello. */
struct worker_facts {
    char id[LABEL_BYTES];
    char fingerprint[LABEL_BYTES];
    char numerics_class[LABEL_BYTES];
    uint32_t max_context;
    uint32_t vocab_size;
    uint32_t max_batch;
    uint32_t kv_blocks;
    uint64_t weight_bytes;
};

/* As a worker last reported it. */
struct worker_load {
    uint32_t running_requests;
    uint32_t waiting_requests;
    uint32_t kv_blocks_used;
    uint32_t kv_blocks_cached;
    uint64_t generated_tokens;
    uint64_t preemptions;
};

/* Owns nothing. */
struct served_model {
    const char *name;
    const struct tokenizer *tokenizer;
    const struct model_config *config;
    struct worker_facts worker;
    struct worker_load load;
};
