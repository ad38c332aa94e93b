/* vocabulary.h: maps token strings to ids and back. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "text/span.h"
#include "text/token_ids.h"

enum {
    VOCABULARY_MAX_IDS = 1 << 22,
    VOCABULARY_MAX_TOKEN_BYTES = 1 << 14,
    VOCABULARY_MAX_BYTES = 1 << 30
};

/* Starts as {0}. Ids may have gaps. Any number of threads may read it. */
struct vocabulary {
    uint32_t id_limit; /* One more than the highest id. */
    uint32_t token_count;
    size_t longest_bytes;

    struct bytes strings;
    struct vocabulary_entry *entries; /* By id. */
    uint32_t entry_capacity;
    uint32_t *slots; /* A hash table of ids. */
    uint32_t slot_count;
};

/* Copies the token. Fails with STATUS_INVALID if it or its id is taken, or past a limit. */
enum status vocabulary_add(struct vocabulary *vocabulary, struct span token, uint32_t id,
                           struct error *err);
void vocabulary_free(struct vocabulary *vocabulary);

uint32_t vocabulary_find(const struct vocabulary *vocabulary,
                         struct span token); /* Or TOKEN_NONE */
bool vocabulary_has_id(const struct vocabulary *vocabulary, uint32_t id);

/* Empty for an unused id. Valid until the next vocabulary_add(). */
struct span vocabulary_token(const struct vocabulary *vocabulary, uint32_t id);
