/* json_tokens.c: reads the added tokens of tokenizer.json and tokenizer_config.json. */
#include <stdlib.h>

#include "base/log.h"
#include "text/json_readers.h"

/* A token is a string, or an object with "content" and flags. */
static struct span spelling_of(const json_t *token)
{
    return span_of_json(json_is_object(token) ? json_member(token, "content") : token);
}

static enum status read_token(struct tokenizer *tokenizer, const json_t *object, uint32_t id,
                              bool force_special, struct error *err)
{
    if (!json_is_string(object) && !json_is_string(json_member(object, "content")))
        return error_set(err, STATUS_INVALID, "a token has no \"content\"");
    struct added_token token = {.id = id};
    TRY(json_get_bool(object, "special", false, &token.special, err));
    token.special = token.special || force_special;
    TRY(json_get_bool(object, "normalized", !token.special, &token.normalized, err));
    TRY(json_get_bool(object, "single_word", false, &token.single_word, err));
    TRY(json_get_bool(object, "lstrip", false, &token.strip_left, err));
    TRY(json_get_bool(object, "rstrip", false, &token.strip_right, err));
    return tokenizer_add_token(tokenizer, spelling_of(object), token, err);
}

enum status json_read_added_tokens(struct tokenizer *tokenizer, const json_t *root,
                                   struct error *err)
{
    const json_t *tokens = json_member(root, "added_tokens");
    if (tokens != NULL && !json_is_array(tokens))
        return error_set(err, STATUS_INVALID, "\"added_tokens\" must be a list");
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        const json_t *token = json_array_get(tokens, i);
        int64_t id = 0;
        if (json_get_int(token, "id", TOKEN_NONE, 0, VOCABULARY_MAX_IDS - 1, &id, err) !=
                STATUS_OK ||
            read_token(tokenizer, token, (uint32_t)id, false, err) != STATUS_OK)
            return error_prefix(err, "added_tokens[%zu]", i);
    }
    return STATUS_OK;
}

static enum status read_tokens_by_id(struct tokenizer *tokenizer, json_t *tokens, struct error *err)
{
    if (tokens != NULL && !json_is_object(tokens))
        return error_set(err, STATUS_INVALID, "expected an object");
    for (void *at = json_object_iter(tokens); at != NULL; at = json_object_iter_next(tokens, at)) {
        const char *key = json_object_iter_key(at);
        char *end = NULL;
        unsigned long id = strtoul(key, &end, 10);
        if (end == key || *end != '\0' || id >= VOCABULARY_MAX_IDS)
            return error_set(err, STATUS_INVALID, "\"%.100s\" is not an id from 0 to %d", key,
                             VOCABULARY_MAX_IDS - 1);
        TRY(read_token(tokenizer, json_object_iter_value(at), (uint32_t)id, false, err));
    }
    return STATUS_OK;
}

/* A token with a role is special, unless it has been added with flags of its own. */
static enum status read_role(struct tokenizer *tokenizer, const json_t *token, struct error *err)
{
    if (token == NULL ||
        vocabulary_find(&tokenizer->added.spellings, spelling_of(token)) != TOKEN_NONE)
        return STATUS_OK;
    return read_token(tokenizer, token, TOKEN_NONE, true, err);
}

/* They come as a list, or as an object keyed by role. */
static enum status read_extra_roles(struct tokenizer *tokenizer, json_t *tokens, struct error *err)
{
    for (size_t i = 0; i < json_array_size(tokens); i++)
        TRY(read_role(tokenizer, json_array_get(tokens, i), err));
    for (void *at = json_object_iter(tokens); at != NULL; at = json_object_iter_next(tokens, at))
        TRY(read_role(tokenizer, json_member(tokens, json_object_iter_key(at)), err));
    return STATUS_OK;
}

/* Transformers 4 obeyed the key, so such a model was probably trained with the token. */
static void warn_of_ignored_bos(const struct tokenizer *tokenizer, const json_t *config)
{
    struct span bos = spelling_of(json_member(config, "bos_token"));
    if (json_is_true(json_member(config, "add_bos_token")) && bos.size > 0 &&
        tokenizer->prefix.count == 0)
        log_warn("tokenizer_config.json has \"add_bos_token\", but tokenizer.json adds no BOS and "
                 "decides, as in transformers 5; if the model needs it, start prompts with %.*s",
                 SPAN_QUOTED(bos));
}

enum status json_read_config_tokens(struct tokenizer *tokenizer, const json_t *config,
                                    struct error *err)
{
    /* In the order in which transformers gives ids to those that have none. */
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    static const char *const extras[] = {"extra_special_tokens", "additional_special_tokens"};

    if (read_tokens_by_id(tokenizer, json_member(config, "added_tokens_decoder"), err) != STATUS_OK)
        return error_prefix(err, "added_tokens_decoder");
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (read_role(tokenizer, json_member(config, roles[i]), err) != STATUS_OK)
            return error_prefix(err, "%s", roles[i]);
    for (size_t i = 0; i < COUNT_OF(extras); i++)
        if (read_extra_roles(tokenizer, json_member(config, extras[i]), err) != STATUS_OK)
            return error_prefix(err, "%s", extras[i]);

    warn_of_ignored_bos(tokenizer, config);
    struct span eos = spelling_of(json_member(config, "eos_token"));
    tokenizer->eos_id = eos.size > 0 ? tokenizer_find(tokenizer, eos) : TOKEN_NONE;
    return STATUS_OK;
}
