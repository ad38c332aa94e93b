/* encode.c: takes a text through a tokenizer: added tokens, the normaliser, normalised added
 * tokens, the pre-tokeniser, then BPE on each word. */
#include <string.h>

#include "base/utf8.h"
#include "text/tokenizer_parts.h"

/* One call of tokenizer_encode(). */
struct encoder {
    const struct tokenizer *tokenizer;
    bool parse_special;
    struct token_ids *ids;
    size_t max_count; /* For ids->count, which may not have started at 0. */
    struct pipeline_scratch normalizer;
    struct pipeline_scratch pre_tokenizer;
    struct bpe_scratch bpe;
};

static enum status check_count(const struct encoder *encoder, struct error *err)
{
    if (encoder->ids->count > encoder->max_count)
        return error_set(err, STATUS_OUT_OF_RANGE, "the text has too many tokens");
    return STATUS_OK;
}

static enum status add_ids(struct encoder *encoder, const uint32_t *ids, size_t count,
                           struct error *err)
{
    if (!token_ids_append(encoder->ids, ids, count))
        return error_no_memory(err);
    return check_count(encoder, err);
}

/* Writes the ids of the index's tokens in the piece, and gives the text between them to rest. */
static enum status cut_added_tokens(struct encoder *encoder, const struct added_index *index,
                                    struct piece piece, piece_sink *rest, struct error *err)
{
    struct added_search search = {.text = piece.text, .parse_special = encoder->parse_special};
    for (;;) {
        size_t done = search.end;
        added_index_next(index, &search);
        if (search.start > done)
            TRY(rest(encoder, piece_slice(piece, done, search.start), err));
        if (search.id == TOKEN_NONE)
            return STATUS_OK;
        TRY(add_ids(encoder, &search.id, 1, err));
    }
}

static enum status encode_word(void *context, struct piece word, struct error *err)
{
    struct encoder *encoder = context;
    TRY(bpe_encode(&encoder->tokenizer->bpe, word.text, encoder->max_count, &encoder->bpe,
                   encoder->ids, err));
    return check_count(encoder, err);
}

static enum status split_into_words(void *context, struct piece piece, struct error *err)
{
    struct encoder *encoder = context;
    return pipeline_run(&encoder->tokenizer->pre_tokenizer, piece, &encoder->pre_tokenizer,
                        encode_word, encoder, err);
}

static enum status encode_normalized(void *context, struct piece piece, struct error *err)
{
    struct encoder *encoder = context;
    return cut_added_tokens(encoder, &encoder->tokenizer->added.normalized, piece, split_into_words,
                            err);
}

static enum status normalize(void *context, struct piece piece, struct error *err)
{
    struct encoder *encoder = context;
    return pipeline_run(&encoder->tokenizer->normalizer, piece, &encoder->normalizer,
                        encode_normalized, encoder, err);
}

static enum status encode_text(struct encoder *encoder, struct span text, bool add_special,
                               struct error *err)
{
    const struct tokenizer *tokenizer = encoder->tokenizer;
    if (add_special)
        TRY(add_ids(encoder, tokenizer->prefix.data, tokenizer->prefix.count, err));
    TRY(cut_added_tokens(encoder, &tokenizer->added.raw, (struct piece){text, true}, normalize,
                         err));
    if (add_special)
        TRY(add_ids(encoder, tokenizer->suffix.data, tokenizer->suffix.count, err));
    return STATUS_OK;
}

/* The ids from `start` begin with the prefix. */
static void drop_repeated_prefix(const struct token_ids *prefix, struct token_ids *ids,
                                 size_t start)
{
    size_t count = prefix->count;
    if (count == 0 || ids->count - start < 2 * count)
        return;
    uint32_t *first = ids->data + start;
    if (memcmp(first, first + count, count * sizeof *first) != 0)
        return;
    ids->count -= count;
    memmove(first, first + count, (ids->count - start) * sizeof *first);
}

enum status tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t size,
                             const struct encode_options *options, struct token_ids *ids,
                             struct error *err)
{
    if (size > TOKENIZER_MAX_TEXT_BYTES)
        return error_set(err, STATUS_OUT_OF_RANGE, "the text has %zu bytes; shorten it to %d", size,
                         TOKENIZER_MAX_TEXT_BYTES);
    size_t bad = 0;
    if (!utf8_validate(text, size, &bad))
        return error_set(err, STATUS_INVALID,
                         "the text is not valid UTF-8: byte 0x%02X at offset %zu; convert it",
                         (uint8_t)text[bad], bad);

    size_t old_count = ids->count;
    bool limited = options->max_tokens > 0 && options->max_tokens < SIZE_MAX - old_count;
    struct encoder encoder = {.tokenizer = tokenizer,
                              .parse_special = options->parse_special,
                              .ids = ids,
                              .max_count = limited ? old_count + options->max_tokens : SIZE_MAX};
    enum status status =
        encode_text(&encoder, (struct span){size > 0 ? text : "", size}, options->add_special, err);
    pipeline_scratch_free(&encoder.normalizer);
    pipeline_scratch_free(&encoder.pre_tokenizer);
    bpe_scratch_free(&encoder.bpe);
    if (status != STATUS_OK)
        ids->count = old_count;
    else if (options->add_special && options->prefix_once)
        drop_repeated_prefix(&tokenizer->prefix, ids, old_count);
    if (status == STATUS_OUT_OF_RANGE)
        error_record(err, status, "the text has more than %zu tokens; shorten it",
                     options->max_tokens);
    return status;
}
