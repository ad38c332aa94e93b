/* model.h: opens a model folder as packed weights, mapped read-only from the pack cache. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/layout.h"
#include "model/load/config.h"
#include "model/quantise/recipe.h"
#include "model/weights.h"

enum {
    MODEL_FINGERPRINT_BYTES = 32
};

/* {0} is a valid set of options. */
struct model_options {
    bool quantise; /* Convert matrices by `quant`; otherwise each keeps its checkpoint's type. */
    struct quantisation quant;
    const char *cache_dir;      /* NULL for $XDG_CACHE_HOME/shoal or ~/.cache/shoal. */
    uint64_t cache_limit_bytes; /* For all packs together; 0 for a quarter of the file system. */
    uint32_t thread_count;      /* For packing; 0 for one. */
    const atomic_bool *cancel;  /* May be NULL. Once true, opening ends with STATUS_CANCELLED. */
    const struct model_share *share; /* The part to pack and map; NULL for the whole model. */
    enum kv_type kv_type;            /* Goes into the description, and changes no weight. */
    bool without_experts;            /* Leaves the routed experts out of that part. */
};

/* Read-only once open, and then usable from any thread. */
struct model {
    struct model_config config;
    struct model_weights weights;
    uint64_t packed_bytes;       /* Of the share. */
    uint64_t whole_packed_bytes; /* What the whole model would take. */
    /* Equal for equal config, tokenizer, weight files, quantisation and KV type, wherever they lie
     * and whichever share is open. */
    uint8_t fingerprint[MODEL_FINGERPRINT_BYTES];
    struct pack *pack;              /* Private, */
    struct expert_weights *experts; /* as is the array that the layers point into. */
};

/* Takes milliseconds when the pack is cached. Otherwise it blocks, showing progress, while it
 * builds the pack or waits for another process to. The caller releases *out with model_close(). */
enum status model_open(const char *folder, const struct model_options *options, struct model **out,
                       struct error *err);
void model_close(struct model *model); /* NULL is fine. Unmaps the weights. */

/* Poll this; it costs one atomic load. It fails with STATUS_CORRUPT once the background checksum
 * has found the weights damaged. The pack has then been removed, so opening again rebuilds it. */
enum status model_check(const struct model *model, struct error *err);

/* As model_check(), but first checksums whatever the background has not reached. */
enum status model_verify(const struct model *model, struct error *err);
