/* vocabulary.c: keeps all strings in one buffer, behind an open-addressed table of ids. */
#include "text/vocabulary.h"

#include <stdlib.h>
#include <xxhash.h>

struct vocabulary_entry {
    uint32_t offset;
    uint16_t size;
    bool used;
};

bool vocabulary_has_id(const struct vocabulary *vocabulary, uint32_t id)
{
    return id < vocabulary->id_limit && vocabulary->entries[id].used;
}

struct span vocabulary_token(const struct vocabulary *vocabulary, uint32_t id)
{
    if (!vocabulary_has_id(vocabulary, id))
        return span_of_string("");
    const struct vocabulary_entry *entry = &vocabulary->entries[id];
    return (struct span){vocabulary->strings.data + entry->offset, entry->size};
}

/* The slot that holds the token, or the empty one where it belongs. */
static uint32_t *find_slot(const struct vocabulary *vocabulary, struct span token)
{
    uint32_t mask = vocabulary->slot_count - 1;
    for (uint32_t i = (uint32_t)XXH3_64bits(token.data, token.size);; i++) {
        uint32_t *slot = &vocabulary->slots[i & mask];
        if (*slot == TOKEN_NONE || span_equal(vocabulary_token(vocabulary, *slot), token))
            return slot;
    }
}

uint32_t vocabulary_find(const struct vocabulary *vocabulary, struct span token)
{
    if (vocabulary->token_count == 0 || token.size > vocabulary->longest_bytes)
        return TOKEN_NONE;
    return *find_slot(vocabulary, token);
}

/* Keeps the table at most half full after one more token. */
static bool reserve_slot(struct vocabulary *vocabulary)
{
    if (vocabulary->token_count < vocabulary->slot_count / 2)
        return true;
    uint32_t slot_count = MAX_OF(64, 2 * vocabulary->slot_count);
    uint32_t *slots = malloc(slot_count * sizeof *slots);
    if (slots == NULL)
        return false;
    memset(slots, 0xFF, slot_count * sizeof *slots);
    free(vocabulary->slots);
    vocabulary->slots = slots;
    vocabulary->slot_count = slot_count;
    for (uint32_t id = 0; id < vocabulary->id_limit; id++)
        if (vocabulary_has_id(vocabulary, id))
            *find_slot(vocabulary, vocabulary_token(vocabulary, id)) = id;
    return true;
}

static bool reserve_entry(struct vocabulary *vocabulary, uint32_t id)
{
    if (id >= vocabulary->entry_capacity) {
        uint32_t capacity = MAX_OF(id + 1, 2 * vocabulary->entry_capacity);
        void *entries = reallocarray(vocabulary->entries, capacity, sizeof *vocabulary->entries);
        if (entries == NULL)
            return false;
        vocabulary->entries = entries;
        vocabulary->entry_capacity = capacity;
    }
    while (vocabulary->id_limit <= id)
        vocabulary->entries[vocabulary->id_limit++] = (struct vocabulary_entry){0};
    return true;
}

enum status vocabulary_add(struct vocabulary *vocabulary, struct span token, uint32_t id,
                           struct error *err)
{
    if (id >= VOCABULARY_MAX_IDS)
        return error_set(err, STATUS_INVALID, "token \"%.*s\" has id %u; the limit is %d",
                         SPAN_QUOTED(token), id, VOCABULARY_MAX_IDS - 1);
    if (token.size > VOCABULARY_MAX_TOKEN_BYTES)
        return error_set(err, STATUS_INVALID, "token %u has %zu bytes; the limit is %d", id,
                         token.size, VOCABULARY_MAX_TOKEN_BYTES);
    if (vocabulary->strings.size > VOCABULARY_MAX_BYTES)
        return error_set(err, STATUS_INVALID, "the tokens take more than %d bytes",
                         VOCABULARY_MAX_BYTES);
    if (vocabulary_has_id(vocabulary, id))
        return error_set(err, STATUS_INVALID, "two tokens have id %u", id);
    if (!reserve_slot(vocabulary))
        return error_no_memory(err);
    uint32_t *slot = find_slot(vocabulary, token);
    if (*slot != TOKEN_NONE)
        return error_set(err, STATUS_INVALID, "token \"%.*s\" is listed twice", SPAN_QUOTED(token));

    uint32_t offset = (uint32_t)vocabulary->strings.size;
    if (!reserve_entry(vocabulary, id) ||
        !bytes_append(&vocabulary->strings, token.data, token.size))
        return error_no_memory(err);
    vocabulary->entries[id] = (struct vocabulary_entry){offset, (uint16_t)token.size, true};
    *slot = id;
    vocabulary->token_count++;
    vocabulary->longest_bytes = MAX_OF(vocabulary->longest_bytes, token.size);
    return STATUS_OK;
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    bytes_free(&vocabulary->strings);
    free(vocabulary->entries);
    free(vocabulary->slots);
    *vocabulary = (struct vocabulary){0};
}
