/* model_facts.h: what coordinators need to know of a loaded replica. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/sha256.h"

/* Plain data, fixed while it serves. */
struct model_facts {
    char fingerprint[SHA256_HEX_BYTES];
    const char *numerics_class; /* The backend's. */
    uint32_t max_context;
    uint32_t vocab_size;
    uint32_t max_batch;
    uint32_t kv_blocks;
    uint64_t weight_bytes; /* This and the next are what this worker holds of it. */
    uint64_t kv_memory_bytes;
    uint64_t model_weight_bytes;
    bool paged; /* The weights do not fit beside the KV, so steps read them from disk. */
};
