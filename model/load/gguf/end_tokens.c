/* end_tokens.c: the converter keeps one id where generation_config.json may list several, so the
 * others are known by their text, whatever their type: old converters did not mark them as control
 * tokens. */
#include "model/load/gguf/end_tokens.h"

#include <string.h>

#include "base/macros.h"

static void add(struct model_config *config, int64_t id)
{
    bool wanted = id >= 0 && id < config->description.vocab_size &&
                  config->end_token_count < MODEL_MAX_END_TOKENS;
    for (uint32_t i = 0; i < config->end_token_count; i++)
        wanted = wanted && config->end_tokens[i] != id;
    if (wanted)
        config->end_tokens[config->end_token_count++] = (uint32_t)id;
}

static bool ends_text(struct gguf_string token)
{
    static const char *const texts[] = {
        "<|eot_id|>",    "<|eom_id|>", "<|end_of_text|>",       "<|im_end|>",
        "<|endoftext|>", "<|end|>",    "<｜end▁of▁sentence｜>", "[EOT]",
        "[EOS]",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        if (token.size == strlen(texts[i]) && memcmp(token.data, texts[i], token.size) == 0)
            return true;
    return false;
}

enum status gguf_read_end_tokens(const struct gguf *file, struct model_config *config,
                                 struct error *err)
{
    static const char *const keys[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                       "tokenizer.ggml.eom_token_id"};
    config->end_token_count = 0;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        int64_t id = -1;
        TRY(gguf_get_integer(file, keys[i], INT64_MIN, INT64_MAX, &id, err));
        add(config, id);
    }
    const struct gguf_value *tokens = NULL;
    TRY(gguf_get_array(file, "tokenizer.ggml.tokens", GGUF_STRINGS, &tokens, err));
    if (tokens == NULL)
        return STATUS_OK;
    const uint8_t *cursor = tokens->data;
    for (size_t id = 0; id < tokens->count; id++)
        if (ends_text(gguf_next_string(&cursor)))
            add(config, (int64_t)id);
    return STATUS_OK;
}
