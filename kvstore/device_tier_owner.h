/* device_tier_owner.h: how an engine makes its device tier, and withdraws its memory from it.
 * For the thread that drives the backend. */
#pragma once

#include "kvstore/block_pool.h"
#include "kvstore/device_tier.h"

/* On a GPU, reads and writes each pass through pinned memory, in batches within both limits. */
enum {
    DEVICE_TIER_BATCH_BYTES = 8 << 20, /* Or one block, if that is larger. */
    DEVICE_TIER_BATCH_BLOCKS = 64,
};

/* The backend and kv's buffer are borrowed until device_tier_close(). kv is the first layer. */
enum status device_tier_create(struct backend *backend, const struct kv_layer *kv,
                               struct kv_format format, uint32_t block_count,
                               struct device_tier **out, struct error *err);

/* Blocks whose parts lie on several devices. `copy` is as a backend's copy_blocks(), with no
 * buffer. */
struct spread_blocks {
    size_t block_bytes;
    struct kv_format format;
    enum status (*copy)(void *context, const struct block_copy *copy, struct error *err);
    void *context;
};

/* Likewise, in batches as on a GPU, through the backend's staging memory. */
enum status device_tier_create_spread(struct backend *backend, const struct spread_blocks *blocks,
                                      uint32_t block_count, struct device_tier **out,
                                      struct error *err);

struct block_pool *
device_tier_pool(const struct device_tier *tier); /* It lasts as the tier does. */

/* Empties the tier for good, and waits for the copies under way. NULL, or again, is fine. */
void device_tier_close(struct device_tier *tier);
