/* gguf_tokenizer.c: builds the stages that a GGUF file implies, and reads its tokens. */
#include "text/gguf_tokenizer.h"

#include <strings.h>

#include "base/log.h"
#include "text/gguf_merges.h"
#include "text/split_rules.h"

#define KEY(name) "tokenizer.ggml." name
#define SPACE_MARK "\xE2\x96\x81" /* U+2581 */

struct reader {
    struct tokenizer *tokenizer;
    const struct gguf *file;
    const struct gguf_value *tokens;
    const struct gguf_value *types; /* NULL if all are normal. */
    bool is_sentencepiece;
    bool adds_bos;
    int64_t bos_id, eos_id, unknown_id; /* -1 for none. */
    struct error *err;
};

static enum status name_file(const struct reader *reader, enum status status)
{
    return status == STATUS_OK ? STATUS_OK : error_prefix(reader->err, "%s", reader->file->path);
}

static enum status get_per_token(const struct reader *reader, const char *key, enum gguf_kind kind,
                                 const struct gguf_value **out)
{
    TRY(gguf_get_array(reader->file, key, kind, out, reader->err));
    if (*out != NULL && (*out)->count < reader->tokens->count)
        return error_set(reader->err, STATUS_CORRUPT, "%s: %s has %zu entries for %zu tokens",
                         reader->file->path, key, (*out)->count, reader->tokens->count);
    return STATUS_OK;
}

/* Converters copy ids such as -1 from a config, so one out of range leaves *id as it was. */
static enum status get_id(const struct reader *reader, const char *key, int64_t *id)
{
    int64_t stored = -1;
    TRY(gguf_get_integer(reader->file, key, INT64_MIN, INT64_MAX, &stored, reader->err));
    if (stored >= 0 && stored < (int64_t)reader->tokens->count)
        *id = stored;
    return STATUS_OK;
}

static enum status read_roles(struct reader *reader)
{
    bool has_defaults = reader->is_sentencepiece && reader->tokens->count > 2;
    reader->unknown_id = has_defaults ? 0 : -1;
    reader->bos_id = has_defaults ? 1 : -1;
    reader->eos_id = has_defaults ? 2 : -1;
    TRY(get_id(reader, KEY("unknown_token_id"), &reader->unknown_id));
    TRY(get_id(reader, KEY("bos_token_id"), &reader->bos_id));
    return get_id(reader, KEY("eos_token_id"), &reader->eos_id);
}

static bool is_enclosed(struct span token, const char *open, const char *close)
{
    return token.size > strlen(open) + strlen(close) &&
           span_starts_with(token, span_of_string(open)) &&
           span_equal(span_slice(token, token.size - strlen(close), token.size),
                      span_of_string(close));
}

/* Older converters left markers such as <|im_end|> and </s> as normal tokens. */
static int64_t type_of(const struct reader *reader, uint32_t id, struct span token)
{
    int64_t type = reader->types != NULL ? gguf_integer_at(reader->types, id) : GGUF_TOKEN_NORMAL;
    bool has_role = id == reader->bos_id || id == reader->eos_id;
    if (type == GGUF_TOKEN_NORMAL &&
        (is_enclosed(token, "<|", "|>") || (has_role && is_enclosed(token, "<", ">"))))
        return GGUF_TOKEN_CONTROL;
    return type;
}

/* A token that is left out keeps its id, which gives no text. */
static enum status add_token(struct reader *reader, uint32_t id, struct span token)
{
    struct tokenizer *tokenizer = reader->tokenizer;
    int64_t type = type_of(reader, id, token);
    if (type == GGUF_TOKEN_UNUSED || token.size == 0 ||
        !utf8_validate(token.data, token.size, NULL) ||
        tokenizer_find(tokenizer, token) != TOKEN_NONE)
        return STATUS_OK;
    bool special = type == GGUF_TOKEN_CONTROL || type == GGUF_TOKEN_UNKNOWN;
    if (special || type == GGUF_TOKEN_USER_DEFINED) {
        struct added_token added = {.id = id, .special = special};
        TRY(added_tokens_put(&tokenizer->added, token, added, reader->err));
        /* One spelled with the mark for a space is not in the raw text, but merges may form it. */
        if (special || !reader->is_sentencepiece || token.size > SCORED_TOKEN_MAX_BYTES)
            return STATUS_OK;
    }
    return vocabulary_add(&tokenizer->bpe.vocabulary, token, id, reader->err);
}

static enum status read_tokens(struct reader *reader)
{
    TRY(gguf_require(reader->file, KEY("tokens"), reader->err));
    TRY(gguf_get_array(reader->file, KEY("tokens"), GGUF_STRINGS, &reader->tokens, reader->err));
    TRY(get_per_token(reader, KEY("token_type"), GGUF_INTEGERS, &reader->types));
    if (reader->tokens->count > VOCABULARY_MAX_IDS)
        return error_set(reader->err, STATUS_INVALID, "%s has %zu tokens; the limit is %d",
                         reader->file->path, reader->tokens->count, VOCABULARY_MAX_IDS);
    TRY(read_roles(reader));
    const uint8_t *cursor = reader->tokens->data;
    for (uint32_t id = 0; id < reader->tokens->count; id++) {
        struct gguf_string token = gguf_next_string(&cursor);
        TRY(name_file(reader, add_token(reader, id, (struct span){token.data, token.size})));
    }
    return STATUS_OK;
}

static enum status add_composition(const struct reader *reader, bool composes)
{
    TRY(gguf_get_bool(reader->file, KEY("normalizer.nfc"), &composes, reader->err));
    struct step_spec step = {.kind = STEP_NORMAL_FORM, .form = UNICODE_NFC};
    return composes ? pipeline_add(&reader->tokenizer->normalizer, step, reader->err) : STATUS_OK;
}

static enum status add_replacement(struct pipeline *pipeline, const char *from, const char *to,
                                   struct error *err)
{
    struct step_spec step = {
        .kind = STEP_REPLACE, .pattern = span_of_string(from), .content = span_of_string(to)};
    return pipeline_add(pipeline, step, err);
}

static enum status add_space_prefix(const struct reader *reader)
{
    bool adds = true;
    const char *scheme = "always";
    TRY(gguf_get_bool(reader->file, KEY("add_space_prefix"), &adds, reader->err));
    TRY(gguf_get_string(reader->file, KEY("metaspace.prepend_scheme"), &scheme, reader->err));
    if (!adds || strcasecmp(scheme, "never") == 0)
        return STATUS_OK;
    reader->tokenizer->decoder.leading_spaces = 1;
    struct step_spec step = {
        .kind = strcasecmp(scheme, "first") == 0 ? STEP_ENSURE_FIRST_PREFIX : STEP_PREPEND,
        .content = span_of_string(SPACE_MARK),
    };
    return pipeline_add(&reader->tokenizer->normalizer, step, reader->err);
}

static enum status read_sentencepiece(struct reader *reader)
{
    struct tokenizer *tokenizer = reader->tokenizer;
    const struct gguf_value *scores = NULL;
    TRY(read_tokens(reader));
    TRY(gguf_require(reader->file, KEY("scores"), reader->err));
    TRY(get_per_token(reader, KEY("scores"), GGUF_NUMBERS, &scores));
    TRY(add_composition(reader, false));
    TRY(add_replacement(&tokenizer->normalizer, " ", SPACE_MARK, reader->err));
    TRY(add_space_prefix(reader));
    TRY(add_replacement(&tokenizer->decoder.rewrite, SPACE_MARK, " ", reader->err));
    tokenizer->bpe.byte_fallback = tokenizer->decoder.byte_fallback = true;
    tokenizer->bpe.has_unknown = tokenizer->bpe.fuse_unknown = reader->unknown_id >= 0;
    tokenizer->bpe.unknown_id = (uint32_t)reader->unknown_id;
    reader->adds_bos = true;
    return name_file(reader, gguf_add_scored_merges(tokenizer, scores, reader->err));
}

/* Files from before April 2024 name no rule. Two architectures have only ever had one. */
static enum status guess_rule_name(const struct reader *reader, const char **name)
{
    const char *architecture = "";
    TRY(gguf_get_string(reader->file, "general.architecture", &architecture, reader->err));
    *name = "default";
    if (strcasecmp(architecture, "gpt2") == 0)
        *name = "gpt-2";
    else if (strcasecmp(architecture, "qwen2") == 0)
        *name = "qwen2";
    log_warn("%s does not say how text is cut into words (" KEY(
                 "pre") "), so the rule '%s' is "
                        "used, which may lower quality; use a newer conversion",
             reader->file->path, *name);
    return STATUS_OK;
}

static enum status find_rule(const struct reader *reader, const struct split_rule **rule)
{
    const char *name = "";
    TRY(gguf_get_string(reader->file, KEY("pre"), &name, reader->err));
    if (name[0] == '\0')
        TRY(guess_rule_name(reader, &name));
    *rule = split_rule_named(name);
    if (*rule == NULL)
        return error_set(reader->err, STATUS_UNSUPPORTED,
                         "%s: the pre-tokenizer '%.*s' is not supported; use the model's "
                         "safetensors, whose tokenizer.json spells out the rule",
                         reader->file->path, SPAN_QUOTED(span_of_string(name)));
    return STATUS_OK;
}

static enum status read_byte_level(struct reader *reader)
{
    struct tokenizer *tokenizer = reader->tokenizer;
    const struct split_rule *rule = NULL;
    const struct gguf_value *merges = NULL;
    TRY(find_rule(reader, &rule));
    TRY(read_tokens(reader));
    TRY(gguf_require(reader->file, KEY("merges"), reader->err));
    TRY(gguf_get_array(reader->file, KEY("merges"), GGUF_STRINGS, &merges, reader->err));
    TRY(add_composition(reader, rule->composes));
    TRY(split_rule_add_steps(rule, &tokenizer->pre_tokenizer, reader->err));
    tokenizer->bpe.ignore_merges = rule->ignore_merges;
    tokenizer->decoder.byte_level = true;
    reader->adds_bos = rule->adds_bos;
    return name_file(reader, gguf_add_listed_merges(tokenizer, merges, reader->err));
}

static enum status add_around(const struct reader *reader, const char *key, bool adds, int64_t id,
                              struct token_ids *ids)
{
    adds = adds && id >= 0;
    TRY(gguf_get_bool(reader->file, key, &adds, reader->err));
    if (adds && id < 0)
        return error_set(reader->err, STATUS_CORRUPT, "%s: %s is true, but that token has no id",
                         reader->file->path, key);
    if (adds && !token_ids_append(ids, &(uint32_t){(uint32_t)id}, 1))
        return error_no_memory(reader->err);
    return STATUS_OK;
}

enum status gguf_read_tokenizer(struct tokenizer *tokenizer, const struct gguf *file,
                                struct error *err)
{
    const char *kind = "none";
    TRY(gguf_get_string(file, KEY("model"), &kind, err));
    if (strcasecmp(kind, "none") == 0 || strcasecmp(kind, "no_vocab") == 0)
        return error_set(err, STATUS_INVALID, "%s holds no tokenizer; give a whole model's file",
                         file->path);
    struct reader reader = {tokenizer, file, .is_sentencepiece = strcasecmp(kind, "llama") == 0,
                            .err = err};
    if (!reader.is_sentencepiece && strcasecmp(kind, "gpt2") != 0)
        return error_set(err, STATUS_UNSUPPORTED,
                         "%s: the tokenizer '%.*s' is not supported; only 'llama' (SentencePiece) "
                         "and 'gpt2' (byte-level BPE) are",
                         file->path, SPAN_QUOTED(span_of_string(kind)));
    TRY(reader.is_sentencepiece ? read_sentencepiece(&reader) : read_byte_level(&reader));
    tokenizer->eos_id = reader.eos_id < 0 ? TOKEN_NONE : (uint32_t)reader.eos_id;
    TRY(add_around(&reader, KEY("add_bos_token"), reader.adds_bos, reader.bos_id,
                   &tokenizer->prefix));
    return add_around(&reader, KEY("add_eos_token"), false, reader.eos_id, &tokenizer->suffix);
}
