/* prefix_index.c: a chained hash table with one entry for each block. */
#include "kvstore/prefix_index.h"

#include <assert.h>
#include <stdlib.h>

struct entry {
    struct block_id id;
    struct entry *next;
    bool present;
};

struct bucket {
    struct entry *first;
};

struct prefix_index {
    uint32_t block_count; /* There are as many buckets. */
    struct entry *entries;
    struct bucket *buckets;
};

struct prefix_index *prefix_index_create(uint32_t block_count)
{
    struct prefix_index *index = calloc(1, sizeof *index);
    if (index == NULL)
        return NULL;
    index->block_count = block_count;
    index->entries = calloc(block_count, sizeof *index->entries);
    index->buckets = calloc(block_count, sizeof *index->buckets);
    if (index->entries == NULL || index->buckets == NULL) {
        prefix_index_destroy(index);
        return NULL;
    }
    return index;
}

void prefix_index_destroy(struct prefix_index *index)
{
    if (index == NULL)
        return;
    free(index->entries);
    free(index->buckets);
    free(index);
}

static struct bucket *bucket_of(const struct prefix_index *index, const struct block_id *id)
{
    uint32_t bits; /* An id is a hash already. */
    memcpy(&bits, id->bytes, sizeof bits);
    return &index->buckets[((uint64_t)bits * index->block_count) >> 32];
}

uint32_t prefix_index_find(const struct prefix_index *index, const struct block_id *id)
{
    for (const struct entry *entry = bucket_of(index, id)->first; entry; entry = entry->next)
        if (block_id_equal(&entry->id, id))
            return (uint32_t)(entry - index->entries);
    return NO_BLOCK;
}

bool prefix_index_contains(const struct prefix_index *index, uint32_t block)
{
    return index->entries[block].present;
}

void prefix_index_insert(struct prefix_index *index, uint32_t block, const struct block_id *id)
{
    assert(!prefix_index_contains(index, block));
    struct bucket *bucket = bucket_of(index, id);
    index->entries[block] = (struct entry){.id = *id, .next = bucket->first, .present = true};
    bucket->first = &index->entries[block];
}

void prefix_index_remove(struct prefix_index *index, uint32_t block)
{
    struct entry *entry = &index->entries[block];
    assert(entry->present);
    struct entry **link = &bucket_of(index, &entry->id)->first;
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    entry->present = false;
}
