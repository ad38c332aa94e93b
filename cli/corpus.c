/* corpus.c: reads a text file and tokenizes it. */
#include "cli/corpus.h"

#include <string.h>

#include "base/unicode_file.h"
#include "cli/streams.h"

static void unify_line_ends(struct bytes *text)
{
    size_t kept = 0;
    for (size_t i = 0; i < text->size; i++) {
        char byte = text->data[i];
        if (byte != '\r' || text->data[i + 1] != '\n')
            text->data[kept++] = byte == '\r' ? '\n' : byte;
    }
    text->size = kept;
}

static enum status encode_text(const struct tokenizer *tokenizer, struct corpus_source source,
                               struct bytes *text, struct token_ids *ids, struct error *err)
{
    /* UTF-16 with no byte order mark is often valid UTF-8, and would get a meaningless score. */
    const char *nul = memchr(text->data, '\0', text->size);
    if (nul != NULL)
        return error_set(
            err, STATUS_INVALID,
            "it has a NUL byte at offset %td, so it is not plain text; save it as UTF-8",
            nul - text->data);
    unify_line_ends(text);
    if (source.drops_last_line_end && text->size > 0 && text->data[text->size - 1] == '\n')
        text->size--;
    return tokenizer_encode(tokenizer, text->data, text->size, &(struct encode_options){0}, ids,
                            err);
}

static enum status read_tokens(const struct tokenizer *tokenizer, struct corpus_source source,
                               struct token_ids *ids, struct error *err)
{
    struct bytes text;
    bool piped = strcmp(source.file, "-") == 0;
    TRY(piped ? read_text_argument(source.file, TOKENIZER_MAX_TEXT_BYTES, &text, err)
              : unicode_file_read(source.file, TOKENIZER_MAX_TEXT_BYTES, &text, err));
    enum status status = encode_text(tokenizer, source, &text, ids, err);
    bytes_free(&text);
    if (status != STATUS_OK)
        error_prefix(err, "%s", piped ? "standard input" : source.file);
    return status;
}

static enum status find_opening(const struct tokenizer *tokenizer, struct token_ids *opening,
                                struct error *err)
{
    const struct encode_options options = {.add_special = true};
    TRY(tokenizer_encode(tokenizer, "a", 1, &options, opening, err));
    size_t count = 0;
    while (count + 1 < opening->count && tokenizer_is_special(tokenizer, opening->data[count]))
        count++;
    opening->count = count;
    return STATUS_OK;
}

static enum status check_ids(const struct token_ids *ids, uint32_t vocab_size, struct error *err)
{
    for (size_t i = 0; i < ids->count; i++)
        if (ids->data[i] >= vocab_size)
            return error_set(err, STATUS_INVALID,
                             "the tokenizer gives the id %u, but the model has only %u tokens",
                             ids->data[i], vocab_size);
    return STATUS_OK;
}

enum status corpus_read(struct corpus *corpus, struct corpus_source source,
                        const struct tokenizer *tokenizer, uint32_t vocab_size, struct error *err)
{
    TRY(find_opening(tokenizer, &corpus->opening, err));
    TRY(read_tokens(tokenizer, source, &corpus->text, err));
    TRY(check_ids(&corpus->opening, vocab_size, err));
    return check_ids(&corpus->text, vocab_size, err);
}

void corpus_free(struct corpus *corpus)
{
    token_ids_free(&corpus->opening);
    token_ids_free(&corpus->text);
}
