/* token_ids.c: doubles the list as it fills. */
#include "text/token_ids.h"

#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

bool token_ids_append(struct token_ids *ids, const uint32_t *data, size_t count)
{
    if (count == 0)
        return true;
    if (count > ids->capacity - ids->count) {
        size_t capacity = MAX_OF(ids->count + count, 2 * ids->capacity + 16);
        uint32_t *grown = reallocarray(ids->data, capacity, sizeof *grown);
        if (grown == NULL)
            return false;
        ids->data = grown;
        ids->capacity = capacity;
    }
    memcpy(ids->data + ids->count, data, count * sizeof *data);
    ids->count += count;
    return true;
}

void token_ids_free(struct token_ids *ids)
{
    free(ids->data);
    *ids = (struct token_ids){0};
}
