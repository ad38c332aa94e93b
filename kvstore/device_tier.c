/* device_tier.c: copies blocks between callers' memory and an engine's, on the callers' threads.
 *
 * The pool gives out only blocks that no queued step writes, and only room that none touches. So a
 * copy needs no order with the steps, and nothing of the engine's thread. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/macros.h"
#include "kvstore/block_pool_transfers.h"
#include "kvstore/device_tier_owner.h"

/* One for each direction, so that writing behind does not hold up a request that waits. */
struct staging {
    pthread_mutex_t lock;
    char *bytes;
};

struct device_tier {
    atomic_uint holders;
    struct block_pool *pool;
    struct backend *backend;
    struct spread_blocks blocks;
    struct buffer *buffer; /* If they are all on the backend. */
    bool staged;           /* A CPU copies straight to and from the caller's memory. */
    uint32_t batch_blocks;
    struct staging reads, writes;
};

size_t device_tier_block_bytes(const struct device_tier *tier)
{
    return tier->blocks.block_bytes;
}

static size_t batch_bytes(const struct device_tier *tier)
{
    return tier->batch_blocks * device_tier_block_bytes(tier);
}

static enum status open_staging(struct device_tier *tier, struct staging *staging,
                                struct error *err)
{
    void *bytes = NULL;
    TRY(tier->backend->ops->allocate_staging(tier->backend, batch_bytes(tier), &bytes, err));
    staging->bytes = bytes;
    return STATUS_OK;
}

static void close_staging(struct device_tier *tier, struct staging *staging)
{
    pthread_mutex_lock(&staging->lock);
    if (staging->bytes != NULL)
        tier->backend->ops->release_staging(tier->backend, staging->bytes, batch_bytes(tier));
    staging->bytes = NULL;
    pthread_mutex_unlock(&staging->lock);
}

static enum status set_up(struct device_tier *tier, uint32_t block_count, struct error *err)
{
    TRY(block_pool_create(block_count, &tier->pool, err));
    if (!tier->staged)
        return STATUS_OK;
    const size_t fitting = MAX_OF(DEVICE_TIER_BATCH_BYTES / device_tier_block_bytes(tier), 1);
    tier->batch_blocks = (uint32_t)MIN_OF(fitting, DEVICE_TIER_BATCH_BLOCKS);
    TRY(open_staging(tier, &tier->reads, err));
    TRY(open_staging(tier, &tier->writes, err));
    /* The zeroing of the buffer is queued too, and must not follow a write. */
    struct backend *backend = tier->backend;
    return backend->ops->wait(backend, backend->ops->fence(backend), err);
}

static enum status create(struct backend *backend, const struct spread_blocks *blocks,
                          struct buffer *buffer, uint32_t block_count, struct device_tier **out,
                          struct error *err)
{
    struct device_tier *tier = calloc(1, sizeof *tier);
    if (tier == NULL)
        return error_no_memory(err);
    atomic_init(&tier->holders, 1);
    pthread_mutex_init(&tier->reads.lock, NULL);
    pthread_mutex_init(&tier->writes.lock, NULL);
    tier->backend = backend;
    tier->blocks = *blocks;
    tier->buffer = buffer;
    tier->staged = buffer == NULL || backend->device.kind != DEVICE_CPU;
    tier->batch_blocks = 1;
    const enum status status = set_up(tier, block_count, err);
    if (status != STATUS_OK) {
        device_tier_close(tier);
        device_tier_release(tier);
        return status;
    }
    *out = tier;
    return STATUS_OK;
}

static enum status copy_on_backend(void *context, const struct block_copy *copy, struct error *err)
{
    struct backend *backend = context;
    return backend->ops->copy_blocks(backend, copy, err);
}

enum status device_tier_create(struct backend *backend, const struct kv_layer *kv,
                               struct kv_format format, uint32_t block_count,
                               struct device_tier **out, struct error *err)
{
    const struct spread_blocks blocks = {kv->block_stride_bytes, format, copy_on_backend, backend};
    return create(backend, &blocks, kv->buffer, block_count, out, err);
}

enum status device_tier_create_spread(struct backend *backend, const struct spread_blocks *blocks,
                                      uint32_t block_count, struct device_tier **out,
                                      struct error *err)
{
    return create(backend, blocks, NULL, block_count, out, err);
}

struct block_pool *device_tier_pool(const struct device_tier *tier)
{
    return tier->pool;
}

void device_tier_close(struct device_tier *tier)
{
    if (tier == NULL || tier->pool == NULL)
        return;
    block_pool_close(tier->pool);
    close_staging(tier, &tier->reads);
    close_staging(tier, &tier->writes);
}

struct device_tier *device_tier_retain(struct device_tier *tier)
{
    atomic_fetch_add(&tier->holders, 1);
    return tier;
}

void device_tier_release(struct device_tier *tier)
{
    if (tier == NULL || atomic_fetch_sub(&tier->holders, 1) > 1)
        return;
    block_pool_destroy(tier->pool);
    pthread_mutex_destroy(&tier->reads.lock);
    pthread_mutex_destroy(&tier->writes.lock);
    free(tier);
}

/* Transfers. */

/* A device's failure is for its engine to report. */
static bool copy_blocks(const struct device_tier *tier, const uint32_t *blocks, uint32_t count,
                        void *host, bool to_host)
{
    const struct block_copy copy = {
        tier->buffer, device_tier_block_bytes(tier), blocks, count, host, to_host};
    struct error err;
    return count == 0 || tier->blocks.copy(tier->blocks.context, &copy, &err) == STATUS_OK;
}

static uint32_t read_batch(const struct device_tier *tier, const struct block_id *ids,
                           void *const *bytes, uint32_t count)
{
    const size_t block_bytes = device_tier_block_bytes(tier);
    uint32_t blocks[DEVICE_TIER_BATCH_BLOCKS];
    uint32_t token_counts[DEVICE_TIER_BATCH_BLOCKS];
    count = block_pool_begin_read(tier->pool, ids, count, blocks, token_counts);
    const bool copied =
        copy_blocks(tier, blocks, count, tier->staged ? tier->reads.bytes : bytes[0], true);
    block_pool_end_read(tier->pool, blocks, count);
    if (!copied)
        return 0;
    for (uint32_t i = 0; i < count; i++) {
        if (tier->staged)
            memcpy(bytes[i], tier->reads.bytes + i * block_bytes, block_bytes);
        if (token_counts[i] < KV_BLOCK_TOKENS)
            kv_clear_slots(bytes[i], block_bytes, tier->blocks.format, token_counts[i]);
    }
    return count;
}

static uint32_t write_batch(const struct device_tier *tier, const struct block_info *infos,
                            const void *const *bytes, uint32_t count)
{
    const size_t block_bytes = device_tier_block_bytes(tier);
    uint32_t blocks[DEVICE_TIER_BATCH_BLOCKS];
    count = block_pool_begin_write(tier->pool, infos, count, blocks);
    uint32_t new_blocks[DEVICE_TIER_BATCH_BLOCKS];
    uint32_t new_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (blocks[i] == NO_BLOCK)
            continue;
        if (tier->staged)
            memcpy(tier->writes.bytes + new_count * block_bytes, bytes[i], block_bytes);
        new_blocks[new_count++] = blocks[i];
    }
    const bool filled = copy_blocks(tier, new_blocks, new_count,
                                    tier->staged ? tier->writes.bytes : (void *)bytes[0], false);
    return block_pool_end_write(tier->pool, infos, blocks, count, filled);
}

static void lock_staging(const struct device_tier *tier, struct staging *staging)
{
    if (tier->staged)
        pthread_mutex_lock(&staging->lock);
}

static void unlock_staging(const struct device_tier *tier, struct staging *staging)
{
    if (tier->staged)
        pthread_mutex_unlock(&staging->lock);
}

uint32_t device_tier_read(struct device_tier *tier, const struct block_id *ids, void *const *bytes,
                          uint32_t count)
{
    uint32_t done = 0;
    for (uint32_t taken = 1; taken > 0 && done < count; done += taken) {
        lock_staging(tier, &tier->reads);
        taken =
            read_batch(tier, ids + done, bytes + done, MIN_OF(count - done, tier->batch_blocks));
        unlock_staging(tier, &tier->reads);
    }
    return done;
}

uint32_t device_tier_write(struct device_tier *tier, const struct block_info *infos,
                           const void *const *bytes, uint32_t count)
{
    uint32_t done = 0;
    for (uint32_t taken = 1; taken > 0 && done < count; done += taken) {
        lock_staging(tier, &tier->writes);
        taken =
            write_batch(tier, infos + done, bytes + done, MIN_OF(count - done, tier->batch_blocks));
        unlock_staging(tier, &tier->writes);
    }
    return done;
}

/* Bookkeeping, which is the pool's. */

void device_tier_observe(struct device_tier *tier, device_observer *observer, void *context)
{
    block_pool_observe(tier->pool, observer, context);
}

struct device_tier_counts device_tier_counts(struct device_tier *tier)
{
    return block_pool_tier_counts(tier->pool);
}

bool device_tier_claim(struct device_tier *tier, const struct block_id *id, enum block_claim claim)
{
    return block_pool_claim(tier->pool, id, claim);
}

void device_tier_unclaim(struct device_tier *tier, const struct block_id *id,
                         enum block_claim claim)
{
    block_pool_unclaim(tier->pool, id, claim);
}

uint32_t device_tier_flush(struct device_tier *tier)
{
    return block_pool_flush(tier->pool);
}
