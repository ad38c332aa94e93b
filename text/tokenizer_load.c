/* tokenizer_load.c: loads a tokenizer from a model's folder or its GGUF file.
 *
 * Nearly all of tokenizer.json is model.vocab and model.merges, and a tree of them would take
 * several times the memory of the finished tokenizer. They are read in place; Jansson gets the
 * rest. */
#include <stdlib.h>

#include "base/file.h"
#include "base/gguf_path.h"
#include "base/log.h"
#include "base/unicode_file.h"
#include "base/utf8.h"
#include "text/gguf_tokenizer.h"
#include "text/json_readers.h"

#define MAX_TOKENIZER_BYTES (256 * MIB)
#define MAX_CONFIG_BYTES (64 * MIB)

/* A member of the model. The cursor's offset and end are 0 if it is absent. */
struct table {
    struct json_cursor cursor;
    size_t end;
};

/* In one pass, since passing over a table is a good part of the whole load. */
static enum status walk_model(struct json_cursor *model, struct bytes *key, struct table *vocab,
                              struct table *merges)
{
    TRY(json_cursor_expect(model, '{'));
    if (json_cursor_take(model, '}'))
        return STATUS_OK;
    do {
        key->size = 0;
        TRY(json_cursor_string(model, key));
        TRY(json_cursor_expect(model, ':'));
        struct json_cursor value = *model;
        TRY(json_cursor_skip(model));
        if (vocab->end == 0 && span_equal(span_of_bytes(key), span_of_string("vocab")))
            *vocab = (struct table){value, model->offset};
        if (merges->end == 0 && span_equal(span_of_bytes(key), span_of_string("merges")))
            *merges = (struct table){value, model->offset};
    } while (json_cursor_take(model, ','));
    return json_cursor_expect(model, '}');
}

static enum status find_tables(struct span text, struct table *vocab, struct table *merges,
                               struct error *err)
{
    size_t bad = 0;
    if (!utf8_validate(text.data, text.size, &bad))
        return error_set(err, STATUS_INVALID, "not valid UTF-8 at offset %zu; fetch it again", bad);
    struct json_cursor model = {.text = text, .err = err};
    bool found = false;
    TRY(json_cursor_find(&model, "model", &found));
    if (!found)
        return error_set(err, STATUS_INVALID, "\"model\" is missing");
    struct bytes key = {0};
    enum status status = walk_model(&model, &key, vocab, merges);
    bytes_free(&key);
    return status;
}

/* Appends text[*done, table's end), with null for the table. Its line breaks stay, so that
 * Jansson's line numbers are the file's. */
static enum status append_without(struct span text, const struct table *table, size_t *done,
                                  struct bytes *out, struct error *err)
{
    if (table->end == 0)
        return STATUS_OK;
    TRY(span_append(out, span_slice(text, *done, table->cursor.offset), err));
    TRY(span_append(out, span_of_string("null"), err));
    for (size_t i = table->cursor.offset; i < table->end; i++)
        if (text.data[i] == '\n')
            TRY(span_append(out, span_of_string("\n"), err));
    *done = table->end;
    return STATUS_OK;
}

static enum status parse_without_tables(const char *path, struct span text,
                                        const struct table *vocab, const struct table *merges,
                                        json_t **root, struct error *err)
{
    bool vocab_first = vocab->end < merges->end;
    struct bytes rest = {0};
    size_t done = 0;
    enum status status = append_without(text, vocab_first ? vocab : merges, &done, &rest, err);
    if (status == STATUS_OK)
        status = append_without(text, vocab_first ? merges : vocab, &done, &rest, err);
    if (status == STATUS_OK)
        status = span_append(&rest, span_slice(text, done, text.size), err);
    if (status == STATUS_OK)
        status = json_parse(path, rest.data, rest.size, root, err);
    bytes_free(&rest);
    return status;
}

static enum status read_parts(struct tokenizer *tokenizer, const json_t *root,
                              const struct table *vocab, const struct table *merges,
                              struct error *err)
{
    if (json_read_bpe(&tokenizer->bpe, json_member(root, "model"), vocab->cursor, merges->cursor,
                      err) != STATUS_OK)
        return error_prefix(err, "model");
    TRY(json_read_stages(tokenizer, root, err));
    return json_read_added_tokens(tokenizer, root, err);
}

static enum status read_document(struct tokenizer *tokenizer, const char *path, struct span text,
                                 struct error *err)
{
    struct table vocab = {0};
    struct table merges = {0};
    if (find_tables(text, &vocab, &merges, err) != STATUS_OK)
        return error_prefix(err, "%s", path);
    json_t *root = NULL;
    TRY(parse_without_tables(path, text, &vocab, &merges, &root, err));
    enum status status = read_parts(tokenizer, root, &vocab, &merges, err);
    json_decref(root);
    return status == STATUS_OK ? STATUS_OK : error_prefix(err, "%s", path);
}

static enum status read_tokenizer_file(struct tokenizer *tokenizer, const char *folder,
                                       const char *path, struct error *err)
{
    struct bytes text = {0};
    enum status status = unicode_file_read(path, MAX_TOKENIZER_BYTES, &text, err);
    if (status == STATUS_NOT_FOUND)
        return error_set(err, status,
                         "%s has no tokenizer.json; transformers writes one from other tokenizer "
                         "files with AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)",
                         folder);
    TRY(status);
    status = read_document(tokenizer, path, span_of_bytes(&text), err);
    bytes_free(&text);
    return status;
}

/* The config has one template, or a list of named ones. */
static struct span configured_template(const json_t *config)
{
    const json_t *templates = json_member(config, "chat_template");
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *item = json_array_get(templates, i);
        if (span_equal(span_of_json(json_member(item, "name")), span_of_string("default")))
            return span_of_json(json_member(item, "template"));
    }
    return span_of_json(templates);
}

/* Text can be served without a template, so one that cannot be read costs only a warning. */
static enum status read_chat_template(struct tokenizer *tokenizer, const char *folder,
                                      const json_t *config, struct error *err)
{
    struct path path;
    TRY(path_join(&path, folder, "chat_template.jinja", err));
    enum status status =
        unicode_file_read(path.text, MAX_CONFIG_BYTES, &tokenizer->chat_template, err);
    if (status == STATUS_NOT_FOUND)
        return span_append(&tokenizer->chat_template, configured_template(config), err);
    if (status != STATUS_OK)
        log_warn("ignoring the chat template: %s", err->message);
    return STATUS_OK;
}

static enum status read_config_file(struct tokenizer *tokenizer, const char *folder,
                                    struct error *err)
{
    struct path path;
    TRY(path_join(&path, folder, "tokenizer_config.json", err));
    json_t *config = NULL;
    enum status status = json_read_file(path.text, MAX_CONFIG_BYTES, &config, err);
    if (status != STATUS_NOT_FOUND)
        TRY(status);
    status = json_read_config_tokens(tokenizer, config, err);
    if (status == STATUS_OK)
        status = read_chat_template(tokenizer, folder, config, err);
    json_decref(config);
    return status == STATUS_OK ? STATUS_OK : error_prefix(err, "%s", path.text);
}

static enum status load_folder(struct tokenizer *tokenizer, const char *folder, struct error *err)
{
    struct path path;
    TRY(path_join(&path, folder, "tokenizer.json", err));
    TRY(read_tokenizer_file(tokenizer, folder, path.text, err));
    TRY(read_config_file(tokenizer, folder, err));
    if (tokenizer_finish(tokenizer, err) != STATUS_OK)
        return error_prefix(err, "%s", path.text);
    return STATUS_OK;
}

/* `shoal quantize` embeds the JSON files of a tokenizer that GGUF's keys cannot describe. Other
 * writers embed them too, but then nothing says that they belong to the token ids in use. */
static enum status read_gguf(struct tokenizer *tokenizer, const struct gguf *file,
                             struct error *err)
{
    const char *document = NULL;
    const char *config_text = "{}";
    if (gguf_find(file, "shoal.format_version") != NULL)
        TRY(gguf_get_string(file, "tokenizer.huggingface.json", &document, err));
    if (document == NULL)
        return gguf_read_tokenizer(tokenizer, file, err);
    TRY(gguf_get_string(file, "shoal.tokenizer_config", &config_text, err));
    TRY(read_document(tokenizer, file->path, span_of_string(document), err));
    json_t *config = NULL;
    TRY(json_parse(file->path, config_text, strlen(config_text), &config, err));
    enum status status = json_read_config_tokens(tokenizer, config, err);
    json_decref(config);
    return status == STATUS_OK ? STATUS_OK : error_prefix(err, "%s", file->path);
}

static enum status load_gguf(struct tokenizer *tokenizer, const char *model, struct error *err)
{
    struct path path;
    struct gguf *file = NULL;
    const char *chat_template = "";
    TRY(gguf_first_part(model, &path, err));
    TRY(gguf_open(path.text, &file, err));
    enum status status = read_gguf(tokenizer, file, err);
    if (status == STATUS_OK)
        status = gguf_get_string(file, "tokenizer.chat_template", &chat_template, err);
    if (status == STATUS_OK)
        status = span_append(&tokenizer->chat_template, span_of_string(chat_template), err);
    gguf_close(file);
    if (status == STATUS_OK && tokenizer_finish(tokenizer, err) != STATUS_OK)
        return error_prefix(err, "%s", path.text);
    return status;
}

enum status tokenizer_load(const char *model, struct tokenizer **out, struct error *err)
{
    struct tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (tokenizer == NULL)
        return error_no_memory(err);
    enum status status = gguf_path_is_model(model) ? load_gguf(tokenizer, model, err)
                                                   : load_folder(tokenizer, model, err);
    if (status != STATUS_OK) {
        tokenizer_destroy(tokenizer);
        return status;
    }
    *out = tokenizer;
    return STATUS_OK;
}
