/* prefix_index.h: finds a block's number from its id. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kvstore/block_id.h"

#define NO_BLOCK UINT32_MAX

struct prefix_index; /* Opaque; one thread at a time. Only creation allocates. */

/* For the blocks below block_count. NULL when memory runs out. */
struct prefix_index *prefix_index_create(uint32_t block_count);
void prefix_index_destroy(struct prefix_index *index); /* NULL is fine. */

uint32_t prefix_index_find(const struct prefix_index *index, const struct block_id *id);
bool prefix_index_contains(const struct prefix_index *index, uint32_t block);

/* Neither the block nor the id is in the index yet. */
void prefix_index_insert(struct prefix_index *index, uint32_t block, const struct block_id *id);
void prefix_index_remove(struct prefix_index *index, uint32_t block);
