/* buffer.h: what a buffer is on a GPU. */
#pragma once

#include <sys/queue.h>

#include "kernels/backend.h"

/* The CPU's backend defines struct buffer, so this one has a name of its own. */
struct cuda_buffer {
    char *address;
    size_t bytes;
    char *readable; /* A pinned copy on the host, for read(); or NULL. */

    /* For weights alone, under their uploader's lock. */
    struct packed_matrix source;
    const uint32_t *places; /* As cuda_column_places() gives them. They follow the tiles. */
    uint64_t order_hash;    /* 0 without a column order. */
    struct slab *slab;
    uint32_t holders;
    LIST_ENTRY(cuda_buffer) link;
};

static inline struct cuda_buffer *cuda_buffer_of(const struct buffer *buffer)
{
    return (struct cuda_buffer *)buffer;
}
