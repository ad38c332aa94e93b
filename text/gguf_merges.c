/* gguf_merges.c: turns a GGUF file's list of merges, or its scores, into ranked merges. */
#include "text/gguf_merges.h"

#include <math.h>
#include <stdlib.h>

#include "base/log.h"

/* A file gives each token one type, though an added token may also take part in merges. */
static enum status admit(struct tokenizer *tokenizer, struct span token, bool *known,
                         struct error *err)
{
    struct vocabulary *vocabulary = &tokenizer->bpe.vocabulary;
    if (vocabulary_find(vocabulary, token) != TOKEN_NONE)
        return STATUS_OK;
    uint32_t id = vocabulary_find(&tokenizer->added.spellings, token);
    *known = *known && id != TOKEN_NONE;
    return id != TOKEN_NONE ? vocabulary_add(vocabulary, token, id, err) : STATUS_OK;
}

static enum status add_listed(struct tokenizer *tokenizer, struct span line, size_t index,
                              struct bytes *buffer, struct error *err)
{
    const char *space = line.size > 2 ? memchr(line.data + 1, ' ', line.size - 2) : NULL;
    if (space == NULL)
        return error_set(err, STATUS_CORRUPT, "merge %zu is not two tokens with a space between",
                         index);
    size_t left_size = (size_t)(space - line.data);
    struct span left = span_slice(line, 0, left_size);
    struct span right = span_slice(line, left_size + 1, line.size);
    buffer->size = 0;
    TRY(span_append(buffer, left, err));
    TRY(span_append(buffer, right, err));
    struct span pair = span_of_bytes(buffer);
    bool known = true;
    TRY(admit(tokenizer, left, &known, err));
    TRY(admit(tokenizer, right, &known, err));
    TRY(admit(tokenizer, pair, &known, err));
    return known ? bpe_add_merge(&tokenizer->bpe, pair, left_size, err) : STATUS_OK;
}

enum status gguf_add_listed_merges(struct tokenizer *tokenizer, const struct gguf_value *merges,
                                   struct error *err)
{
    struct bytes buffer = {0};
    enum status status = STATUS_OK;
    const uint8_t *cursor = merges->data;
    for (size_t i = 0; status == STATUS_OK && i < merges->count; i++) {
        struct gguf_string line = gguf_next_string(&cursor);
        status = add_listed(tokenizer, (struct span){line.data, line.size}, i, &buffer, err);
    }
    bytes_free(&buffer);
    if (status == STATUS_OK && tokenizer->bpe.merge_count < merges->count)
        log_warn("ignoring %zu merges of tokens that the GGUF file lacks",
                 merges->count - tokenizer->bpe.merge_count);
    return status;
}

struct scored_token {
    float score;
    uint32_t id;
};

static int best_first(const void *left, const void *right)
{
    const struct scored_token *a = left;
    const struct scored_token *b = right;
    if (a->score != b->score)
        return a->score > b->score ? -1 : 1;
    return a->id < b->id ? -1 : 1;
}

/* *tied says that a merge of this score has been added. */
static enum status add_cuts(struct bpe *bpe, struct span token, bool *tied, struct error *err)
{
    for (size_t cut = utf8_char_size(token.data[0]); cut < token.size;
         cut += utf8_char_size(token.data[cut])) {
        if (vocabulary_find(&bpe->vocabulary, span_slice(token, 0, cut)) == TOKEN_NONE ||
            vocabulary_find(&bpe->vocabulary, span_slice(token, cut, token.size)) == TOKEN_NONE)
            continue;
        TRY(bpe_add_merge(bpe, token, cut, err));
        if (*tied)
            bpe_tie_last_merge(bpe);
        *tied = true;
    }
    return STATUS_OK;
}

/* A byte's token, such as <0x0A>, is no text that merges could spell. */
static bool is_byte_token(struct span token)
{
    return token.size == strlen("<0x00>") && span_starts_with(token, span_of_string("<0x"));
}

static enum status add_by_score(struct bpe *bpe, const struct gguf_value *scores,
                                struct scored_token *tokens, struct error *err)
{
    size_t count = 0;
    for (uint32_t id = 0; id < bpe->vocabulary.id_limit; id++) {
        struct span token = vocabulary_token(&bpe->vocabulary, id);
        float score = (float)gguf_number_at(scores, id);
        if (isnan(score))
            return error_set(err, STATUS_CORRUPT, "the score of token %u is not a number", id);
        if (token.size > SCORED_TOKEN_MAX_BYTES)
            return error_set(err, STATUS_INVALID, "token %u has %zu bytes; the limit is %d", id,
                             token.size, SCORED_TOKEN_MAX_BYTES);
        if (token.size > 1 && !is_byte_token(token))
            tokens[count++] = (struct scored_token){score, id};
    }
    qsort(tokens, count, sizeof *tokens, best_first);
    bool tied = false;
    for (size_t i = 0; i < count; i++) {
        tied = tied && tokens[i].score == tokens[i - 1].score;
        TRY(add_cuts(bpe, vocabulary_token(&bpe->vocabulary, tokens[i].id), &tied, err));
    }
    return STATUS_OK;
}

enum status gguf_add_scored_merges(struct tokenizer *tokenizer, const struct gguf_value *scores,
                                   struct error *err)
{
    struct scored_token *tokens = calloc(tokenizer->bpe.vocabulary.id_limit + 1, sizeof *tokens);
    if (tokens == NULL)
        return error_no_memory(err);
    enum status status = add_by_score(&tokenizer->bpe, scores, tokens, err);
    free(tokens);
    return status;
}
