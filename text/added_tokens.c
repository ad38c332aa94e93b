/* added_tokens.c: narrows a sorted list byte by byte, so the number of tokens hardly matters. */
#include "text/added_tokens.h"

#include <stdlib.h>

struct added_entry {
    struct bytes spelling;
    struct added_token token;
};

const struct added_token *added_tokens_get(const struct added_tokens *added, uint32_t id)
{
    return vocabulary_has_id(&added->spellings, id) ? &added->by_id[id] : NULL;
}

enum status added_tokens_put(struct added_tokens *added, struct span spelling,
                             struct added_token token, struct error *err)
{
    if (spelling.size > ADDED_TOKEN_MAX_BYTES)
        return error_set(err, STATUS_INVALID, "added token %u has %zu bytes; the limit is %d",
                         token.id, spelling.size, ADDED_TOKEN_MAX_BYTES);
    uint32_t known_id = vocabulary_find(&added->spellings, spelling);
    if (known_id != TOKEN_NONE)
        token.id = known_id;
    else
        TRY(vocabulary_add(&added->spellings, spelling, token.id, err));

    if (token.id >= added->capacity) {
        uint32_t capacity = 2 * token.id + 1;
        struct added_token *by_id = reallocarray(added->by_id, capacity, sizeof *by_id);
        if (by_id == NULL)
            return error_no_memory(err);
        added->by_id = by_id;
        added->capacity = capacity;
    }
    added->by_id[token.id] = token;
    return STATUS_OK;
}

/* Of two tokens that normalise alike, the special one, then the lower id, comes first and wins. */
static int compare_entries(const void *left, const void *right)
{
    const struct added_entry *a = left;
    const struct added_entry *b = right;
    int order = memcmp(span_of_bytes(&a->spelling).data, span_of_bytes(&b->spelling).data,
                       MIN_OF(a->spelling.size, b->spelling.size));
    if (order != 0)
        return order;
    if (a->spelling.size != b->spelling.size)
        return a->spelling.size < b->spelling.size ? -1 : 1;
    if (a->token.special != b->token.special)
        return a->token.special ? -1 : 1;
    return a->token.id < b->token.id ? -1 : 1;
}

static enum status index_token(struct added_tokens *added, const struct added_token *token,
                               const struct pipeline *normalizer, struct pipeline_scratch *scratch,
                               struct error *err)
{
    struct added_index *index = token->normalized ? &added->normalized : &added->raw;
    struct span spelling = vocabulary_token(&added->spellings, token->id);
    struct added_entry *entry = &index->entries[index->count++];
    entry->token = *token;
    if (token->normalized)
        TRY(pipeline_rewrite(normalizer, spelling, scratch, &entry->spelling, err));
    else
        TRY(span_append(&entry->spelling, spelling, err));
    if (entry->spelling.size > 0)
        index->first_bytes[(uint8_t)entry->spelling.data[0]] = true;
    return STATUS_OK;
}

enum status added_tokens_finish(struct added_tokens *added, const struct pipeline *normalizer,
                                struct error *err)
{
    added->raw.entries = calloc(added->spellings.token_count + 1, sizeof(struct added_entry));
    added->normalized.entries =
        calloc(added->spellings.token_count + 1, sizeof(struct added_entry));
    if (added->raw.entries == NULL || added->normalized.entries == NULL)
        return error_no_memory(err);

    struct pipeline_scratch scratch = {0};
    enum status status = STATUS_OK;
    for (uint32_t id = 0; status == STATUS_OK && id < added->spellings.id_limit; id++) {
        const struct added_token *token = added_tokens_get(added, id);
        if (token != NULL)
            status = index_token(added, token, normalizer, &scratch, err);
    }
    pipeline_scratch_free(&scratch);
    qsort(added->raw.entries, added->raw.count, sizeof(struct added_entry), compare_entries);
    qsort(added->normalized.entries, added->normalized.count, sizeof(struct added_entry),
          compare_entries);
    return status;
}

static void free_index(struct added_index *index)
{
    for (size_t i = 0; i < index->count; i++)
        bytes_free(&index->entries[i].spelling);
    free(index->entries);
}

void added_tokens_free(struct added_tokens *added)
{
    vocabulary_free(&added->spellings);
    free(added->by_id);
    free_index(&added->raw);
    free_index(&added->normalized);
}

/* Among entries[low, high), which agree before depth: the first whose next byte is at least byte.
 */
static size_t lower_bound(const struct added_entry *entries, size_t low, size_t high, size_t depth,
                          unsigned byte)
{
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const struct bytes *spelling = &entries[middle].spelling;
        if (spelling->size <= depth || (uint8_t)spelling->data[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const struct added_entry *longest_prefix(const struct added_index *index, struct span text)
{
    const struct added_entry *longest = NULL;
    size_t low = 0;
    size_t high = index->count;
    for (size_t depth = 0; depth < text.size && low < high; depth++) {
        unsigned byte = (uint8_t)text.data[depth];
        low = lower_bound(index->entries, low, high, depth, byte);
        high = lower_bound(index->entries, low, high, depth, byte + 1);
        if (low < high && index->entries[low].spelling.size == depth + 1)
            longest = &index->entries[low];
    }
    return longest;
}

/* Makes the spelling at text[start, end) the search's result, unless the token's flags forbid. */
static bool accept(struct added_search *search, const struct added_token *token, size_t start,
                   size_t end)
{
    struct span text = search->text;
    struct span after = span_slice(text, end, text.size);
    if (token->special && !search->parse_special)
        return false;
    if (token->single_word &&
        (unicode_ends_with_word(span_slice(text, 0, start)) || unicode_starts_with_word(after)))
        return false;

    /* The token before may have swallowed this one, if it is white space. */
    size_t taken = search->end;
    if (token->strip_left)
        start =
            start <= taken ? taken : start - unicode_trailing_space(span_slice(text, taken, start));
    if (token->strip_right)
        end = end <= taken ? taken : end + unicode_leading_space(after);
    if (start >= end)
        return false;
    search->id = token->id;
    search->start = start;
    search->end = end;
    return true;
}

void added_index_next(const struct added_index *index, struct added_search *search)
{
    struct span text = search->text;
    for (size_t start = search->resume; start < text.size;) {
        const struct added_entry *entry = NULL;
        if (index->first_bytes[(uint8_t)text.data[start]])
            entry = longest_prefix(index, span_slice(text, start, text.size));
        search->resume = start + (entry != NULL ? entry->spelling.size : 1);
        if (entry != NULL && accept(search, &entry->token, start, search->resume))
            return;
        start = search->resume;
    }
    search->id = TOKEN_NONE;
    search->start = search->end = text.size;
}
