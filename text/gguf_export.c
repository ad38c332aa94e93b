/* gguf_export.c: writes the tokens, merges or scores, special ids and chat templates. */
#include "text/gguf_export.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/log.h"
#include "base/unicode_file.h"
#include "text/gguf_export_check.h"
#include "text/gguf_tokenizer.h"
#include "text/json_readers.h"
#include "text/split_rules.h"

#define KEY(name) "tokenizer.ggml." name
#define UNMERGED_SCORE (-1e9F)
/* No program knows this name, so llama.cpp refuses the file rather than cut words wrongly. */
#define UNKNOWN_RULE "unknown"

enum {
    MAX_NAMED_TEMPLATES = 64,
    TEMPLATE_NAME_BYTES = 64,
};

struct exporter {
    const struct tokenizer *tokenizer;
    const json_t *config; /* tokenizer_config.json, or NULL. */
    struct tokenizer_model_facts model;
    bool is_sentencepiece;
    struct gguf_writer *writer;
    struct error *err;
};

static struct span spelling_at(const struct tokenizer *tokenizer, uint32_t id)
{
    const struct vocabulary *added = &tokenizer->added.spellings;
    return vocabulary_token(vocabulary_has_id(added, id) ? added : &tokenizer->bpe.vocabulary, id);
}

static enum gguf_token_type type_at(const struct exporter *exporter, uint32_t id)
{
    const struct tokenizer *tokenizer = exporter->tokenizer;
    const struct added_token *added = added_tokens_get(&tokenizer->added, id);
    const struct span spelling = spelling_at(tokenizer, id);
    size_t decoded_size = 0;
    tokenizer_token_bytes(tokenizer, id, &decoded_size);
    if (spelling.size == 0)
        return GGUF_TOKEN_UNUSED;
    if (exporter->is_sentencepiece && decoded_size == 1 &&
        span_starts_with(spelling, span_of_string("<0x")))
        return GGUF_TOKEN_BYTE;
    if (added == NULL)
        return GGUF_TOKEN_NORMAL;
    if (!added->special)
        return GGUF_TOKEN_USER_DEFINED;
    const bool unknown = tokenizer->bpe.has_unknown && tokenizer->bpe.unknown_id == id;
    return unknown && exporter->is_sentencepiece ? GGUF_TOKEN_UNKNOWN : GGUF_TOKEN_CONTROL;
}

static enum status put_tokens(const struct exporter *exporter)
{
    const uint32_t count = exporter->model.vocab_size;
    int32_t *types = calloc(count, sizeof *types);
    if (types == NULL)
        return error_no_memory(exporter->err);
    gguf_put_strings(exporter->writer, KEY("tokens"), count);
    for (uint32_t id = 0; id < count; id++) {
        char filler[24];
        struct span token = spelling_at(exporter->tokenizer, id);
        types[id] = type_at(exporter, id);
        if (types[id] == GGUF_TOKEN_UNUSED)
            token = (struct span){filler, (size_t)snprintf(filler, sizeof filler, "[PAD%u]", id)};
        gguf_append_string(exporter->writer, token.data, token.size);
    }
    gguf_put_array(exporter->writer, KEY("token_type"), GGUF_I32, types, count);
    free(types);
    return STATUS_OK;
}

/* SentencePiece merges by the score of the result, so an earlier merge gives a higher one. */
static enum status put_scores(const struct exporter *exporter)
{
    const struct bpe *bpe = &exporter->tokenizer->bpe;
    const uint32_t count = exporter->model.vocab_size;
    float *scores = calloc(count, sizeof *scores);
    if (scores == NULL)
        return error_no_memory(exporter->err);
    for (uint32_t id = 0; id < count; id++)
        scores[id] = type_at(exporter, id) == GGUF_TOKEN_NORMAL ? UNMERGED_SCORE : 0;
    for (uint32_t rank = bpe->merge_count; rank-- > 0;)
        if (bpe->merges[rank].result < count)
            scores[bpe->merges[rank].result] = -(float)rank;
    gguf_put_array(exporter->writer, KEY("scores"), GGUF_F32, scores, count);
    free(scores);
    return STATUS_OK;
}

static enum status put_merges(const struct exporter *exporter)
{
    const struct bpe *bpe = &exporter->tokenizer->bpe;
    struct bytes pair = {0};
    bool fits = true;
    gguf_put_strings(exporter->writer, KEY("merges"), bpe->merge_count);
    for (uint32_t rank = 0; fits && rank < bpe->merge_count; rank++) {
        const struct span left = vocabulary_token(&bpe->vocabulary, bpe->merges[rank].left);
        const struct span right = vocabulary_token(&bpe->vocabulary, bpe->merges[rank].right);
        pair.size = 0;
        fits = bytes_append(&pair, left.data, left.size) && bytes_append(&pair, " ", 1) &&
               bytes_append(&pair, right.data, right.size);
        gguf_append_string(exporter->writer, pair.data, pair.size);
    }
    bytes_free(&pair);
    return fits ? STATUS_OK : error_no_memory(exporter->err);
}

static bool has_step(const struct tokenizer *tokenizer, enum step_kind kind)
{
    const struct pipeline *stages[] = {&tokenizer->normalizer, &tokenizer->pre_tokenizer};
    for (size_t stage = 0; stage < COUNT_OF(stages); stage++)
        for (size_t i = 0; i < stages[stage]->step_count; i++)
            if (stages[stage]->steps[i].kind == kind)
                return true;
    return false;
}

static enum status put_sentencepiece(const struct exporter *exporter)
{
    const struct tokenizer *tokenizer = exporter->tokenizer;
    const bool first_only = has_step(tokenizer, STEP_ENSURE_FIRST_PREFIX);
    gguf_put_text(exporter->writer, KEY("model"), "llama");
    gguf_put_text(exporter->writer, KEY("pre"), "default");
    gguf_put_bool(exporter->writer, KEY("add_space_prefix"),
                  first_only || has_step(tokenizer, STEP_PREPEND) ||
                      has_step(tokenizer, STEP_ENSURE_PREFIX));
    if (first_only)
        gguf_put_text(exporter->writer, KEY("metaspace.prepend_scheme"), "first");
    return put_scores(exporter);
}

static enum status put_byte_level(const struct exporter *exporter)
{
    const struct split_rule *rule = split_rule_of(exporter->tokenizer);
    gguf_put_text(exporter->writer, KEY("model"), "gpt2");
    gguf_put_text(exporter->writer, KEY("pre"), rule != NULL ? rule->names[0] : UNKNOWN_RULE);
    return put_merges(exporter);
}

static uint32_t configured_id(const struct exporter *exporter, const char *role)
{
    const json_t *token = json_member(exporter->config, role);
    const struct span spelling =
        span_of_json(json_is_object(token) ? json_member(token, "content") : token);
    return spelling.size > 0 ? tokenizer_find(exporter->tokenizer, spelling) : TOKEN_NONE;
}

static bool put_id(const struct exporter *exporter, const char *key, uint32_t id)
{
    if (id < exporter->model.vocab_size)
        gguf_put_u32(exporter->writer, key, id);
    return id < exporter->model.vocab_size;
}

/* llama.cpp stops at each of these three. */
static void put_end_ids(const struct exporter *exporter, uint32_t eos_id)
{
    static const char *const keys[] = {KEY("eot_token_id"), KEY("eom_token_id")};
    size_t used = 0;
    for (uint32_t i = 0; i < exporter->model.end_token_count; i++) {
        const uint32_t id = exporter->model.end_tokens[i];
        if (id != eos_id && used < COUNT_OF(keys))
            put_id(exporter, keys[used++], id);
        else if (id != eos_id)
            log_warn("GGUF has keys for three end tokens, so other programs may not stop at %u",
                     id);
    }
}

static void put_special_ids(const struct exporter *exporter)
{
    const struct tokenizer *tokenizer = exporter->tokenizer;
    const struct token_ids *prefix = &tokenizer->prefix, *suffix = &tokenizer->suffix;
    uint32_t eos_id = suffix->count > 0 ? suffix->data[0] : tokenizer->eos_id;
    if (eos_id == TOKEN_NONE && exporter->model.end_token_count > 0)
        eos_id = exporter->model.end_tokens[0];
    const uint32_t bos_id =
        prefix->count > 0 ? prefix->data[0] : configured_id(exporter, "bos_token");
    /* Without a BOS, llama.cpp would take an ordinary token for one. */
    const bool has_bos =
        put_id(exporter, KEY("bos_token_id"), bos_id != TOKEN_NONE ? bos_id : eos_id);
    const bool has_eos = put_id(exporter, KEY("eos_token_id"), eos_id);
    put_end_ids(exporter, eos_id);
    put_id(exporter, KEY("unknown_token_id"),
           tokenizer->bpe.has_unknown ? tokenizer->bpe.unknown_id
                                      : configured_id(exporter, "unk_token"));
    put_id(exporter, KEY("padding_token_id"), configured_id(exporter, "pad_token"));
    gguf_put_bool(exporter->writer, KEY("add_bos_token"), has_bos && prefix->count > 0);
    gguf_put_bool(exporter->writer, KEY("add_eos_token"), has_eos && suffix->count > 0);
}

static bool names_new_template(const char *name, const char *const *names, size_t count)
{
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    for (size_t i = 0; i < count; i++)
        if (strcmp(name, names[i]) == 0)
            return false;
    return name[0] != '\0' && name[strspn(name, allowed)] == '\0' &&
           strlen(name) < TEMPLATE_NAME_BYTES && count < MAX_NAMED_TEMPLATES;
}

static void put_templates(const struct exporter *exporter)
{
    const char *source = tokenizer_chat_template(exporter->tokenizer);
    if (source != NULL)
        gguf_put_text(exporter->writer, "tokenizer.chat_template", source);
    const json_t *list = json_member(exporter->config, "chat_template");
    const char *names[MAX_NAMED_TEMPLATES];
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *name = span_of_json(json_member(json_array_get(list, i), "name")).data;
        source = span_of_json(json_member(json_array_get(list, i), "template")).data;
        if (strcmp(name, "default") == 0)
            continue;
        if (!names_new_template(name, names, count)) {
            log_warn("leaving out the chat template '%.64s': GGUF cannot hold that name", name);
            continue;
        }
        char key[GGUF_MAX_NAME_BYTES];
        snprintf(key, sizeof key, "tokenizer.chat_template.%s", name);
        gguf_put_text(exporter->writer, key, source);
        names[count++] = name;
    }
    if (count > 0)
        gguf_put_strings(exporter->writer, "tokenizer.chat_templates", count);
    for (size_t i = 0; i < count; i++)
        gguf_append_string(exporter->writer, names[i], strlen(names[i]));
}

static enum status embed_file(const struct exporter *exporter, const char *folder, const char *name,
                              const char *key)
{
    struct path path;
    struct bytes text;
    TRY(path_join(&path, folder, name, exporter->err));
    TRY(unicode_file_read(path.text, GGUF_MAX_HEADER_BYTES, &text, exporter->err));
    gguf_put_text(exporter->writer, key, text.data);
    bytes_free(&text);
    return STATUS_OK;
}

static enum status put_all(const struct exporter *exporter, const char *folder)
{
    const struct tokenizer *tokenizer = exporter->tokenizer;
    TRY(exporter->is_sentencepiece ? put_sentencepiece(exporter) : put_byte_level(exporter));
    TRY(put_tokens(exporter));
    gguf_put_bool(exporter->writer, KEY("normalizer.nfc"), has_step(tokenizer, STEP_NORMAL_FORM));
    put_special_ids(exporter);
    put_templates(exporter);

    struct export_difference difference = {"how it cuts text into words"};
    const bool has_rule = exporter->is_sentencepiece || split_rule_of(tokenizer) != NULL;
    if (has_rule)
        TRY(gguf_export_check(tokenizer, exporter->writer, &difference, exporter->err));
    if (difference.text[0] == '\0')
        return STATUS_OK;
    log_warn("GGUF's keys cannot describe this tokenizer: they miss %s. The file holds "
             "tokenizer.json too, which shoal reads; llama.cpp %s",
             difference.text, has_rule ? "may give other ids" : "will refuse it");
    TRY(embed_file(exporter, folder, "tokenizer.json", "tokenizer.huggingface.json"));
    if (exporter->config == NULL)
        return STATUS_OK;
    return embed_file(exporter, folder, "tokenizer_config.json", "shoal.tokenizer_config");
}

enum status tokenizer_export_gguf(const struct tokenizer *tokenizer, const char *folder,
                                  struct tokenizer_model_facts model, struct gguf_writer *writer,
                                  struct error *err)
{
    struct path path;
    json_t *config = NULL;
    TRY(path_join(&path, folder, "tokenizer_config.json", err));
    enum status status = json_read_file(path.text, GGUF_MAX_HEADER_BYTES, &config, err);
    if (status != STATUS_NOT_FOUND)
        TRY(status);
    const struct exporter exporter = {
        .tokenizer = tokenizer,
        .config = config,
        .model = model,
        .is_sentencepiece = tokenizer->bpe.byte_fallback && !tokenizer->decoder.byte_level,
        .writer = writer,
        .err = err,
    };
    status = put_all(&exporter, folder);
    json_decref(config);
    return status;
}
