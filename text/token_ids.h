/* token_ids.h: a growing list of token ids. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TOKEN_NONE UINT32_MAX

/* Starts as {0}. */
struct token_ids {
    uint32_t *data;
    size_t count;
    size_t capacity;
};

/* False, with nothing changed, when memory runs out. */
bool token_ids_append(struct token_ids *ids, const uint32_t *data, size_t count);

void token_ids_free(struct token_ids *ids); /* Leaves it empty and usable. */
