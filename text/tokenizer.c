/* tokenizer.c: completes a loaded tokenizer, and answers questions about its tokens. */
#include "text/tokenizer.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "text/byte_level.h"
#include "text/tokenizer_parts.h"

uint32_t tokenizer_vocab_size(const struct tokenizer *tokenizer)
{
    return MAX_OF(tokenizer->bpe.vocabulary.id_limit, tokenizer->added.spellings.id_limit);
}

static bool has_id(const struct tokenizer *tokenizer, uint32_t id)
{
    return vocabulary_has_id(&tokenizer->added.spellings, id) ||
           vocabulary_has_id(&tokenizer->bpe.vocabulary, id);
}

uint32_t tokenizer_find(const struct tokenizer *tokenizer, struct span token)
{
    uint32_t id = vocabulary_find(&tokenizer->added.spellings, token);
    return id != TOKEN_NONE ? id : vocabulary_find(&tokenizer->bpe.vocabulary, token);
}

enum status tokenizer_add_token(struct tokenizer *tokenizer, struct span spelling,
                                struct added_token token, struct error *err)
{
    if (spelling.size == 0)
        return STATUS_OK;
    uint32_t known_id = tokenizer_find(tokenizer, spelling);
    if (known_id != TOKEN_NONE)
        token.id = known_id;
    else if (token.id == TOKEN_NONE || has_id(tokenizer, token.id))
        token.id = tokenizer_vocab_size(tokenizer);
    return added_tokens_put(&tokenizer->added, spelling, token, err);
}

static bool read_byte_token(struct span token, char *byte)
{
    if (token.size != strlen("<0x00>") || !span_starts_with(token, span_of_string("<0x")) ||
        !isxdigit((uint8_t)token.data[3]) || !isxdigit((uint8_t)token.data[4]) ||
        token.data[5] != '>')
        return false;
    *byte = (char)strtoul(token.data + 3, NULL, 16);
    return true;
}

/* is_plain: the string is an added token's alone, and so may be ordinary text that only looks like
 * the byte-level alphabet, such as "café". */
static enum status append_decoded(struct tokenizer *tokenizer, struct span string, bool is_plain,
                                  struct error *err)
{
    struct bytes *out = &tokenizer->decoded;
    char byte = 0;
    if (tokenizer->decoder.byte_fallback && read_byte_token(string, &byte))
        return span_append(out, (struct span){&byte, 1}, err);
    if (tokenizer->decoder.byte_level) {
        size_t start = out->size;
        TRY(byte_level_read(string, out, err));
        if (!is_plain || utf8_validate(out->data + start, out->size - start, NULL))
            return STATUS_OK;
        out->size = start;
    }
    return span_append(out, string, err);
}

static enum status decode_token(struct tokenizer *tokenizer, uint32_t id,
                                struct pipeline_scratch *scratch, struct bytes *string,
                                struct error *err)
{
    bool is_plain = !vocabulary_has_id(&tokenizer->bpe.vocabulary, id);
    struct span token =
        vocabulary_token(is_plain ? &tokenizer->added.spellings : &tokenizer->bpe.vocabulary, id);
    string->size = 0;
    TRY(pipeline_rewrite(&tokenizer->decoder.rewrite, token, scratch, string, err));
    TRY(append_decoded(tokenizer, span_of_bytes(string), is_plain, err));
    if (tokenizer->decoded.size > VOCABULARY_MAX_BYTES)
        return error_set(err, STATUS_INVALID, "the tokens decode to more than %d bytes",
                         VOCABULARY_MAX_BYTES);
    tokenizer->decoded_offsets[id + 1] = (uint32_t)tokenizer->decoded.size;
    return STATUS_OK;
}

static enum status decode_vocabulary(struct tokenizer *tokenizer, struct error *err)
{
    uint32_t count = tokenizer_vocab_size(tokenizer);
    tokenizer->decoded_offsets = calloc(count + 1, sizeof *tokenizer->decoded_offsets);
    if (tokenizer->decoded_offsets == NULL)
        return error_no_memory(err);
    struct pipeline_scratch scratch = {0};
    struct bytes string = {0};
    enum status status = STATUS_OK;
    for (uint32_t id = 0; status == STATUS_OK && id < count; id++)
        status = decode_token(tokenizer, id, &scratch, &string, err);
    bytes_free(&string);
    pipeline_scratch_free(&scratch);
    return status;
}

static enum status check_template_ids(const struct tokenizer *tokenizer,
                                      const struct token_ids *ids, struct error *err)
{
    for (size_t i = 0; i < ids->count; i++)
        if (!has_id(tokenizer, ids->data[i]))
            return error_set(err, STATUS_INVALID,
                             "id %u is to be added to every text, but is not a token",
                             ids->data[i]);
    return STATUS_OK;
}

enum status tokenizer_finish(struct tokenizer *tokenizer, struct error *err)
{
    if (tokenizer->bpe.vocabulary.token_count == 0)
        return error_set(err, STATUS_INVALID, "the vocabulary is empty");
    TRY(check_template_ids(tokenizer, &tokenizer->prefix, err));
    TRY(check_template_ids(tokenizer, &tokenizer->suffix, err));
    TRY(bpe_finish(&tokenizer->bpe, err));
    TRY(added_tokens_finish(&tokenizer->added, &tokenizer->normalizer, err));
    return decode_vocabulary(tokenizer, err);
}

void tokenizer_destroy(struct tokenizer *tokenizer)
{
    if (tokenizer == NULL)
        return;
    added_tokens_free(&tokenizer->added);
    pipeline_free(&tokenizer->normalizer);
    pipeline_free(&tokenizer->pre_tokenizer);
    bpe_free(&tokenizer->bpe);
    token_ids_free(&tokenizer->prefix);
    token_ids_free(&tokenizer->suffix);
    pipeline_free(&tokenizer->decoder.rewrite);
    bytes_free(&tokenizer->chat_template);
    bytes_free(&tokenizer->decoded);
    free(tokenizer->decoded_offsets);
    free(tokenizer);
}

const char *tokenizer_token_bytes(const struct tokenizer *tokenizer, uint32_t id, size_t *size)
{
    *size = 0;
    if (id >= tokenizer_vocab_size(tokenizer))
        return "";
    *size = tokenizer->decoded_offsets[id + 1] - tokenizer->decoded_offsets[id];
    return span_of_bytes(&tokenizer->decoded).data + tokenizer->decoded_offsets[id];
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, uint32_t id)
{
    const struct added_token *token = added_tokens_get(&tokenizer->added, id);
    return token != NULL && token->special;
}

uint32_t tokenizer_eos_id(const struct tokenizer *tokenizer)
{
    return tokenizer->eos_id;
}

const char *tokenizer_chat_template(const struct tokenizer *tokenizer)
{
    return tokenizer->chat_template.size > 0 ? tokenizer->chat_template.data : NULL;
}
