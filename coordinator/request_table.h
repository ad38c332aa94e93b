/* request_table.h: finds a request by its handle in constant time. A handle is never reused, so a
 * late token cannot reach the request that took its slot. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct request;

struct request_slot {
    struct request *request; /* NULL if free. */
    uint64_t handle;
    uint32_t next_free;
};

/* Starts as {0}. To visit the requests, walk slots up to slot_count; removing meanwhile is fine. */
struct request_table {
    struct request_slot *slots;
    uint32_t slot_count;
    uint32_t request_count;
    uint32_t first_free; /* slot_count if none is. */
    uint64_t serial;
};

/* False when memory runs out, or beyond 2^20 requests. A handle is never 0. */
bool request_table_add(struct request_table *table, struct request *request, uint64_t *handle);
struct request *request_table_find(const struct request_table *table, uint64_t handle);
void request_table_remove(struct request_table *table, uint64_t handle); /* It must be there. */
void request_table_free(struct request_table *table);
