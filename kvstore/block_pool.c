/* block_pool.c: reference counts, the free list and the eviction order. */
#include "kvstore/block_pool.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/queue.h>

struct block {
    uint32_t references;
    TAILQ_ENTRY(block) link; /* In freed or cached, while it has no references. */
};

TAILQ_HEAD(block_list, block);

struct block_pool {
    struct block *blocks;
    struct prefix_index *index;
    struct block_list freed;  /* The latest first: its pages are the warmest. */
    struct block_list cached; /* The next to evict first. */
    uint32_t first_untouched;
    struct block_counts counts;
};

enum status block_pool_create(uint32_t block_count, struct block_pool **out, struct error *err)
{
    assert(block_count > 0 && block_count < NO_BLOCK);
    struct block_pool *pool = calloc(1, sizeof *pool);
    if (pool == NULL)
        return error_no_memory(err);
    pool->blocks = calloc(block_count, sizeof *pool->blocks);
    pool->index = prefix_index_create(block_count);
    if (pool->blocks == NULL || pool->index == NULL) {
        block_pool_destroy(pool);
        return error_set(err, STATUS_EXHAUSTED,
                         "no memory to index %u KV blocks; lower the KV memory", block_count);
    }
    TAILQ_INIT(&pool->freed);
    TAILQ_INIT(&pool->cached);
    pool->counts.free = block_count;
    *out = pool;
    return STATUS_OK;
}

void block_pool_destroy(struct block_pool *pool)
{
    if (pool == NULL)
        return;
    prefix_index_destroy(pool->index);
    free(pool->blocks);
    free(pool);
}

static uint32_t take_first(struct block_pool *pool, struct block_list *list)
{
    struct block *first = TAILQ_FIRST(list);
    TAILQ_REMOVE(list, first, link);
    return (uint32_t)(first - pool->blocks);
}

uint32_t block_pool_allocate(struct block_pool *pool)
{
    uint32_t block;
    if (pool->counts.free > 0) {
        block =
            TAILQ_EMPTY(&pool->freed) ? pool->first_untouched++ : take_first(pool, &pool->freed);
        pool->counts.free--;
    } else if (pool->counts.cached > 0) {
        block = take_first(pool, &pool->cached);
        prefix_index_remove(pool->index, block);
        pool->counts.cached--;
    } else {
        return NO_BLOCK;
    }
    pool->blocks[block].references = 1;
    pool->counts.used++;
    return block;
}

uint32_t block_pool_pin(struct block_pool *pool, const struct block_id *id)
{
    uint32_t block = prefix_index_find(pool->index, id);
    if (block != NO_BLOCK && pool->blocks[block].references++ == 0) {
        TAILQ_REMOVE(&pool->cached, &pool->blocks[block], link);
        pool->counts.cached--;
        pool->counts.used++;
    }
    return block;
}

/* Two copies of a block have the same bits, so one can go. That also keeps every holder of a
 * published block a holder of its published parent, which the eviction order rests on. */
uint32_t block_pool_publish(struct block_pool *pool, uint32_t block, const struct block_id *id)
{
    assert(pool->blocks[block].references == 1 && !prefix_index_contains(pool->index, block));
    uint32_t earlier_copy = block_pool_pin(pool, id);
    if (earlier_copy != NO_BLOCK) {
        block_pool_release(pool, block);
        return earlier_copy;
    }
    prefix_index_insert(pool->index, block, id);
    return block;
}

void block_pool_release(struct block_pool *pool, uint32_t block)
{
    struct block *entry = &pool->blocks[block];
    assert(entry->references > 0);
    if (--entry->references > 0)
        return;
    pool->counts.used--;
    if (prefix_index_contains(pool->index, block)) {
        TAILQ_INSERT_TAIL(&pool->cached, entry, link);
        pool->counts.cached++;
    } else {
        TAILQ_INSERT_HEAD(&pool->freed, entry, link);
        pool->counts.free++;
    }
}

struct block_counts block_pool_counts(const struct block_pool *pool)
{
    return pool->counts;
}
