/* loaded_model.h: a model with the backend and the engine that run it. */
#pragma once

#include "base/sha256.h"
#include "engine/engine.h"
#include "worker/worker.h"

/* Plain data, fixed once the model is loaded. */
struct model_facts {
    char fingerprint[SHA256_HEX_BYTES];
    const char *numerics_class; /* Static. */
    uint32_t max_context;
    uint32_t vocab_size;
    uint32_t max_batch;
    uint32_t kv_blocks;
    uint64_t weight_bytes;
};

struct loaded_model {
    struct model *model;
    struct backend *backend;
    struct engine *engine;
    struct model_facts facts;
};

/* Blocks, perhaps for minutes, and logs what it chose. *loaded starts zeroed, and needs
 * loaded_model_close() even after a failure. */
enum status loaded_model_open(struct loaded_model *loaded, const struct worker_options *options,
                              const atomic_bool *cancel, struct error *err);
void loaded_model_close(struct loaded_model *loaded);
