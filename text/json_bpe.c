/* json_bpe.c: reads the "model" of tokenizer.json. */
#include "text/json_readers.h"

static enum status check_supported(const json_t *model, struct error *err)
{
    const char *type = NULL;
    TRY(json_get_text(model, "type", "BPE", &type, err)); /* Early files leave it out. */
    if (strcmp(type, "BPE") != 0)
        return error_set(err, STATUS_UNSUPPORTED, "type \"%.100s\" is not supported; only BPE is",
                         type);

    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(affixes); i++)
        if (span_of_json(json_member(model, affixes[i])).size > 0)
            return error_set(err, STATUS_UNSUPPORTED, "\"%s\" is not supported", affixes[i]);
    double dropout = 0;
    TRY(json_get_real(model, "dropout", 0, &dropout, err));
    if (dropout != 0)
        return error_set(err, STATUS_UNSUPPORTED,
                         "\"dropout\" is not supported, since it makes ids random; set it to null");
    return STATUS_OK;
}

static enum status read_vocab(struct bpe *bpe, struct json_cursor *cursor, struct bytes *token)
{
    TRY(json_cursor_expect(cursor, '{'));
    if (json_cursor_take(cursor, '}'))
        return STATUS_OK;
    do {
        uint32_t id = 0;
        token->size = 0;
        TRY(json_cursor_string(cursor, token));
        TRY(json_cursor_expect(cursor, ':'));
        TRY(json_cursor_uint32(cursor, &id));
        TRY(vocabulary_add(&bpe->vocabulary, span_of_bytes(token), id, cursor->err));
    } while (json_cursor_take(cursor, ','));
    return json_cursor_expect(cursor, '}');
}

/* ["left", "right"], after its bracket. */
static enum status read_merge_pair(struct bpe *bpe, struct json_cursor *cursor, struct bytes *pair)
{
    TRY(json_cursor_string(cursor, pair));
    size_t left_size = pair->size;
    TRY(json_cursor_expect(cursor, ','));
    TRY(json_cursor_string(cursor, pair));
    TRY(json_cursor_expect(cursor, ']'));
    return bpe_add_merge(bpe, span_of_bytes(pair), left_size, cursor->err);
}

/* "left right", as older files have it. */
static enum status read_merge_line(struct bpe *bpe, struct json_cursor *cursor, struct bytes *pair)
{
    TRY(json_cursor_string(cursor, pair));
    if (span_starts_with(span_of_bytes(pair), span_of_string("#version")))
        return STATUS_OK;
    char *space = memchr(pair->data, ' ', pair->size);
    if (space == NULL || space != memrchr(pair->data, ' ', pair->size))
        return error_set(cursor->err, STATUS_INVALID,
                         "merge %u, \"%.*s\", is not two tokens with a space between",
                         bpe->merge_count, SPAN_QUOTED(*pair));
    size_t left_size = (size_t)(space - pair->data);
    memmove(space, space + 1, pair->size-- - left_size);
    return bpe_add_merge(bpe, span_of_bytes(pair), left_size, cursor->err);
}

static enum status read_merges(struct bpe *bpe, struct json_cursor *cursor, struct bytes *pair)
{
    TRY(json_cursor_expect(cursor, '['));
    if (json_cursor_take(cursor, ']'))
        return STATUS_OK;
    do {
        pair->size = 0;
        TRY(json_cursor_take(cursor, '[') ? read_merge_pair(bpe, cursor, pair)
                                          : read_merge_line(bpe, cursor, pair));
    } while (json_cursor_take(cursor, ','));
    return json_cursor_expect(cursor, ']');
}

static enum status read_options(struct bpe *bpe, const json_t *model, struct error *err)
{
    TRY(json_get_bool(model, "ignore_merges", false, &bpe->ignore_merges, err));
    TRY(json_get_bool(model, "byte_fallback", false, &bpe->byte_fallback, err));
    TRY(json_get_bool(model, "fuse_unk", false, &bpe->fuse_unknown, err));
    const char *unknown = NULL;
    TRY(json_get_text(model, "unk_token", NULL, &unknown, err));
    /* Byte-level files sometimes name one that they lack, and never need. */
    bpe->unknown_id =
        unknown != NULL ? vocabulary_find(&bpe->vocabulary, span_of_string(unknown)) : TOKEN_NONE;
    bpe->has_unknown = bpe->unknown_id != TOKEN_NONE;
    return STATUS_OK;
}

enum status json_read_bpe(struct bpe *bpe, const json_t *model, struct json_cursor vocab,
                          struct json_cursor merges, struct error *err)
{
    TRY(check_supported(model, err));
    if (vocab.offset == 0 || merges.offset == 0)
        return error_set(err, STATUS_INVALID, "\"%s\" is missing; only BPE models are supported",
                         vocab.offset == 0 ? "vocab" : "merges");
    struct bytes buffer = {0};
    enum status status = read_vocab(bpe, &vocab, &buffer);
    if (status == STATUS_OK)
        status = read_merges(bpe, &merges, &buffer);
    bytes_free(&buffer);
    return status == STATUS_OK ? read_options(bpe, model, err) : status;
}
