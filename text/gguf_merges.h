/* gguf_merges.h: the two ways in which a GGUF file says what merges. Call either once all tokens
 * are in. */
#pragma once

#include "base/gguf.h"
#include "text/tokenizer_parts.h"

enum {
    SCORED_TOKEN_MAX_BYTES = 256 /* Every cut of a token is looked up. */
};

/* From strings "LEFT RIGHT", in rank order. */
enum status gguf_add_listed_merges(struct tokenizer *tokenizer, const struct gguf_value *merges,
                                   struct error *err);

/* As SentencePiece does: any two neighbours that spell a token merge, the highest score first and
 * the leftmost of equals. scores has a number for each id. */
enum status gguf_add_scored_merges(struct tokenizer *tokenizer, const struct gguf_value *scores,
                                   struct error *err);
