/* bytes.c: doubles the capacity, so appending is linear overall. */
#include "base/bytes.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

bool bytes_reserve(struct bytes *bytes, size_t extra)
{
    if (extra > SIZE_MAX / 4 - bytes->size)
        return false;
    size_t needed = bytes->size + extra + 1;
    if (needed <= bytes->capacity)
        return true;
    size_t capacity = MAX_OF(needed, bytes->capacity * 2);
    char *data = realloc(bytes->data, capacity);
    if (data == NULL)
        return false;
    bytes->data = data;
    bytes->capacity = capacity;
    return true;
}

bool bytes_append(struct bytes *bytes, const void *data, size_t size)
{
    if (!bytes_reserve(bytes, size))
        return false;
    if (size > 0)
        memcpy(bytes->data + bytes->size, data, size);
    bytes->size += size;
    bytes->data[bytes->size] = '\0';
    return true;
}

void bytes_free(struct bytes *bytes)
{
    free(bytes->data);
    *bytes = (struct bytes){0};
}
