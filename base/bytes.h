/* bytes.h: a growing string of bytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Starts as {0}. After any append, data[size] is a NUL that size does not count. */
struct bytes {
    char *data;
    size_t size;
    size_t capacity;
};

/* These return false, and change nothing, when memory runs out. */
bool bytes_reserve(struct bytes *bytes, size_t extra);
bool bytes_append(struct bytes *bytes, const void *data, size_t size);

void bytes_free(struct bytes *bytes); /* Leaves it empty and usable. */
