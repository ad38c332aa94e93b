/* gguf_export.h: describes a model folder's tokenizer in the keys of a GGUF file. */
#pragma once

#include "base/gguf_writer.h"
#include "text/tokenizer.h"

/* What the model's config adds. */
struct tokenizer_model_facts {
    uint32_t vocab_size; /* The list of tokens is padded or cut to this. */
    const uint32_t *end_tokens;
    uint32_t end_token_count;
};

/* Puts the tokenizer.* keys of a tokenizer that was loaded from that folder. Where they would not
 * give its ids, it warns and embeds the folder's JSON files too, which tokenizer_load() prefers. */
enum status tokenizer_export_gguf(const struct tokenizer *tokenizer, const char *folder,
                                  struct tokenizer_model_facts model, struct gguf_writer *writer,
                                  struct error *err);
