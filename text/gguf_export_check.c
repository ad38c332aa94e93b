/* gguf_export_check.c: loads the keys back, and compares the two tokenizers. */
#include "text/gguf_export_check.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"
#include "text/gguf_tokenizer.h"

#define HEADER_NAME "the new header"

/* They try case, both spellings of an accent, a ligature, white space, digits and other scripts. */
static const char *const awkward_texts[] = {
    "Caf\xC3\xA9 cafe\xCC\x81 \xEF\xAC\x81n, it's WE'LL",
    "  two  spaces\t\r\n\n                    3.14159 1000000 ",
    " one \xE4\xB8\xAD\xE6\x96\x87 \xF0\x9F\x90\x9F\x01",
};

struct comparison {
    const struct tokenizer *tokenizers[2];
    struct token_ids ids[2];
    struct bytes text;
    struct export_difference *difference;
    struct error *err;
};

static bool differs(const struct comparison *comparison)
{
    return comparison->difference->text[0] != '\0';
}

static void note(struct export_difference *difference, const char *what, struct span quoted)
{
    snprintf(difference->text, sizeof difference->text, quoted.size > 0 ? "%s '%.*s'" : "%s%.*s",
             what, SPAN_QUOTED(quoted));
}

static enum status compare_ids(struct comparison *comparison, struct span text,
                               struct encode_options options)
{
    struct token_ids *ids = comparison->ids;
    for (size_t i = 0; i < COUNT_OF(comparison->ids); i++) {
        ids[i].count = 0;
        TRY(tokenizer_encode(comparison->tokenizers[i], text.data, text.size, &options, &ids[i],
                             comparison->err));
    }
    if (ids[0].count != ids[1].count ||
        (ids[0].count > 0 &&
         memcmp(ids[0].data, ids[1].data, ids[0].count * sizeof(uint32_t)) != 0))
        note(comparison->difference, "how it encodes", text);
    return STATUS_OK;
}

/* An added token may swallow spaces, need a whole word, or change what follows it. */
static enum status compare_added(struct comparison *comparison, struct span token)
{
    static const char *const between[] = {"", "a ", " b", "c"};
    comparison->text.size = 0;
    for (size_t i = 0; i < COUNT_OF(between); i++) {
        TRY(span_append(&comparison->text, span_of_string(between[i]), comparison->err));
        TRY(span_append(&comparison->text, token, comparison->err));
    }
    TRY(compare_ids(comparison, span_of_bytes(&comparison->text),
                    (struct encode_options){.parse_special = true}));
    if (differs(comparison))
        note(comparison->difference, "how it treats the text around", token);
    return STATUS_OK;
}

static enum status compare_token(struct comparison *comparison, uint32_t id)
{
    const struct tokenizer *original = comparison->tokenizers[0], *copy = comparison->tokenizers[1];
    struct span text, copied_text;
    text.data = tokenizer_token_bytes(original, id, &text.size);
    copied_text.data = tokenizer_token_bytes(copy, id, &copied_text.size);
    if (!span_equal(text, copied_text) ||
        tokenizer_is_special(original, id) != tokenizer_is_special(copy, id)) {
        snprintf(comparison->difference->text, sizeof comparison->difference->text, "token %u", id);
        return STATUS_OK;
    }
    if (added_tokens_get(&original->added, id) != NULL)
        return compare_added(comparison, vocabulary_token(&original->added.spellings, id));
    if (!utf8_validate(text.data, text.size, NULL))
        return STATUS_OK;
    return compare_ids(comparison, text, (struct encode_options){0});
}

static size_t step_count(const struct tokenizer *tokenizer)
{
    return tokenizer->normalizer.step_count + tokenizer->pre_tokenizer.step_count;
}

static enum status compare(struct comparison *comparison)
{
    const struct tokenizer *original = comparison->tokenizers[0], *copy = comparison->tokenizers[1];
    const struct span none = span_of_string("");
    if (step_count(original) != step_count(copy))
        note(comparison->difference, "a step of its normalizer or pre_tokenizer", none);
    if (original->decoder.leading_spaces != copy->decoder.leading_spaces)
        note(comparison->difference, "a step of its decoder", none);
    if (original->prefix.count != copy->prefix.count ||
        original->suffix.count != copy->suffix.count)
        note(comparison->difference, "some tokens that it puts around a text", none);
    for (size_t i = 0; !differs(comparison) && i < COUNT_OF(awkward_texts); i++)
        TRY(compare_ids(comparison, span_of_string(awkward_texts[i]),
                        (struct encode_options){.add_special = true}));
    for (uint32_t id = 0; !differs(comparison) && id < tokenizer_vocab_size(original); id++)
        TRY(compare_token(comparison, id));
    return STATUS_OK;
}

static enum status read_back(const struct gguf_writer *writer, struct gguf **out, struct error *err)
{
    const int fd = memfd_create("gguf-header", MFD_CLOEXEC);
    if (fd < 0)
        return error_errno(err, errno, "cannot check " HEADER_NAME);
    struct bytes header = {0};
    enum status status = gguf_writer_finish(writer, &header, err);
    if (status == STATUS_OK)
        status = file_write_fd(fd, HEADER_NAME, header.data, header.size, err);
    if (status == STATUS_OK)
        status = gguf_read(fd, HEADER_NAME, header.size, out, err);
    bytes_free(&header);
    close(fd);
    return status;
}

enum status gguf_export_check(const struct tokenizer *original, const struct gguf_writer *writer,
                              struct export_difference *out, struct error *err)
{
    out->text[0] = '\0';
    struct gguf *file = NULL;
    TRY(read_back(writer, &file, err));
    struct tokenizer *copy = calloc(1, sizeof *copy);
    struct comparison comparison = {.tokenizers = {original, copy}, .difference = out, .err = err};
    enum status status = copy != NULL ? gguf_read_tokenizer(copy, file, err) : error_no_memory(err);
    if (status == STATUS_OK)
        status = tokenizer_finish(copy, err);
    if (status == STATUS_OK) {
        status = compare(&comparison);
    } else if (status != STATUS_EXHAUSTED) {
        note(out, "what reading them back reports:", span_of_string(err->message));
        status = STATUS_OK;
    }
    token_ids_free(&comparison.ids[0]);
    token_ids_free(&comparison.ids[1]);
    bytes_free(&comparison.text);
    tokenizer_destroy(copy);
    gguf_close(file);
    return status;
}
