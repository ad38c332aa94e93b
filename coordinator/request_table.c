/* request_table.c: slots on a free list. A handle is a serial number above a slot's index. */
#include "coordinator/request_table.h"

#include <assert.h>
#include <stdlib.h>

enum {
    INDEX_BITS = 20,
    MAX_SLOTS = 1 << INDEX_BITS,
    FIRST_SLOTS = 64,
};

static bool grow(struct request_table *table)
{
    if (table->slot_count == MAX_SLOTS)
        return false;
    uint32_t count = table->slot_count == 0 ? FIRST_SLOTS : table->slot_count * 2;
    struct request_slot *slots = realloc(table->slots, count * sizeof *slots);
    if (slots == NULL)
        return false;
    for (uint32_t i = table->slot_count; i < count; i++)
        slots[i] = (struct request_slot){.next_free = i + 1};
    table->slots = slots;
    table->slot_count = count;
    return true;
}

bool request_table_add(struct request_table *table, struct request *request, uint64_t *handle)
{
    if (table->first_free == table->slot_count && !grow(table))
        return false;
    uint32_t index = table->first_free;
    table->first_free = table->slots[index].next_free;
    table->request_count++;
    table->serial++;
    *handle = table->serial << INDEX_BITS | index;
    table->slots[index] = (struct request_slot){.request = request, .handle = *handle};
    return true;
}

struct request *request_table_find(const struct request_table *table, uint64_t handle)
{
    uint32_t index = handle % MAX_SLOTS;
    if (index >= table->slot_count || table->slots[index].handle != handle)
        return NULL;
    return table->slots[index].request;
}

void request_table_remove(struct request_table *table, uint64_t handle)
{
    assert(request_table_find(table, handle) != NULL);
    uint32_t index = handle % MAX_SLOTS;
    table->slots[index] = (struct request_slot){.next_free = table->first_free};
    table->first_free = index;
    table->request_count--;
}

void request_table_free(struct request_table *table)
{
    free(table->slots);
    *table = (struct request_table){0};
}
