/* block_pool.h: counts who holds each KV block, and keeps full ones that nobody holds as a cache.
 * It knows blocks by number: the forward pass owns their memory.
 *
 * A block is used (it has references), cached (published, with none) or free. A used block is
 * never evicted. Cached blocks are evicted in the order of their release, so a holder that pins a
 * chain from its root and releases it from its leaf makes every leaf go before its parent. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "kvstore/block_id.h"
#include "kvstore/prefix_index.h"

struct block_pool; /* Opaque; one thread at a time. Only creation allocates. */

struct block_counts {
    uint32_t used;
    uint32_t cached;
    uint32_t free;
};

/* block_count is nonzero. The caller releases *out with block_pool_destroy(). */
enum status block_pool_create(uint32_t block_count, struct block_pool **out, struct error *err);
void block_pool_destroy(struct block_pool *pool); /* NULL is fine. */

/* A block to write, with one reference; or NO_BLOCK if all are used. Pages cost nothing until they
 * are written, so it takes a freed block first, then the lowest never used, and only then evicts.
 */
uint32_t block_pool_allocate(struct block_pool *pool);

/* Looks up a published block and takes a reference to it, as one step; or NO_BLOCK. */
uint32_t block_pool_pin(struct block_pool *pool, const struct block_id *id);

/* Makes an allocated block, now full, immutable and visible. Returns the block that the caller
 * holds from now on: if the id was there already, the reference moves to that copy. */
uint32_t block_pool_publish(struct block_pool *pool, uint32_t block, const struct block_id *id);

void block_pool_release(struct block_pool *pool, uint32_t block);

struct block_counts block_pool_counts(const struct block_pool *pool);
