/* json_readers.h: the readers behind tokenizer_load(). Each fills in its part of a tokenizer, and
 * fails with STATUS_INVALID, or with STATUS_UNSUPPORTED naming the feature. */
#pragma once

#include "base/json.h"
#include "text/json_cursor.h"
#include "text/tokenizer_parts.h"

/* Empty unless the value is a string. */
static inline struct span span_of_json(const json_t *value)
{
    return json_is_string(value)
               ? (struct span){json_string_value(value), json_string_length(value)}
               : span_of_string("");
}

/* tokenizer.json's normalizer, pre_tokenizer, post_processor and decoder. */
enum status json_read_stages(struct tokenizer *tokenizer, const json_t *root, struct error *err);

/* tokenizer.json's model. Its vocab and merges are read from the cursors, not from the tree; a
 * cursor at offset 0 means that the member is absent. */
enum status json_read_bpe(struct bpe *bpe, const json_t *model, struct json_cursor vocab,
                          struct json_cursor merges, struct error *err);

/* tokenizer.json's added_tokens, then the tokens of tokenizer_config.json, which may be NULL. Call
 * them after json_read_bpe() and json_read_stages(). */
enum status json_read_added_tokens(struct tokenizer *tokenizer, const json_t *root,
                                   struct error *err);
enum status json_read_config_tokens(struct tokenizer *tokenizer, const json_t *config,
                                    struct error *err);
