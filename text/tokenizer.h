/* tokenizer.h: turns text into token ids and back, as a model's files describe. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/bytes.h"
#include "base/error.h"
#include "text/token_ids.h"

enum {
    TOKENIZER_MAX_TEXT_BYTES = 1 << 28
};

struct tokenizer; /* Opaque. Never changes once loaded: any number of threads may use it at once. */

/* Reads the tokenizer in a GGUF model (see gguf_path_is_model()), or else a folder's tokenizer.json
 * and, if it is there, tokenizer_config.json. Fails with STATUS_NOT_FOUND, STATUS_INVALID or
 * STATUS_CORRUPT for a malformed file, or STATUS_UNSUPPORTED naming the feature. The caller
 * releases *out with tokenizer_destroy(). */
enum status tokenizer_load(const char *model, struct tokenizer **out, struct error *err);
void tokenizer_destroy(struct tokenizer *tokenizer); /* NULL is fine. */

struct encode_options {
    bool add_special;   /* Add what the model expects around a text, such as BOS. */
    bool parse_special; /* Text that spells a special token becomes it; otherwise it stays text. */
    bool prefix_once;   /* With add_special: a text that spells its own BOS gets no second one. */
    size_t max_tokens;  /* 0 for no limit. Work stops soon after the limit is passed. */
};

/* Appends the text's ids to *ids, which the caller frees. A failure appends nothing:
 * STATUS_INVALID for invalid UTF-8, with its offset, or STATUS_OUT_OF_RANGE for more than
 * max_tokens ids or TOKENIZER_MAX_TEXT_BYTES of text. */
enum status tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t size,
                             const struct encode_options *options, struct token_ids *ids,
                             struct error *err);

/* Appends the ids' text to *text, which the caller frees. It is valid UTF-8, with U+FFFD for bytes
 * that are not. Ids outside the vocabulary give no text. Fails only when memory runs out. */
enum status tokenizer_decode(const struct tokenizer *tokenizer, const uint32_t *ids, size_t count,
                             bool skip_special, struct bytes *text, struct error *err);

/* What the token stands for in the middle of a text: maybe part of a character, and empty for an id
 * outside the vocabulary. Never NULL, not NUL-terminated, and lives as long as the tokenizer. */
const char *tokenizer_token_bytes(const struct tokenizer *tokenizer, uint32_t id, size_t *size);

/* One more than the highest id. A model's embedding table may be padded beyond it. */
uint32_t tokenizer_vocab_size(const struct tokenizer *tokenizer);

bool tokenizer_is_special(const struct tokenizer *tokenizer, uint32_t id);

/* The eos_token of tokenizer_config.json or of the GGUF file, or TOKEN_NONE. */
uint32_t tokenizer_eos_id(const struct tokenizer *tokenizer);

/* The Jinja source of the model's default chat template, or NULL. Lives as long as the tokenizer.
 */
const char *tokenizer_chat_template(const struct tokenizer *tokenizer);
