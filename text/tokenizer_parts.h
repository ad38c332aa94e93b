/* tokenizer_parts.h: the inside of a tokenizer, for this folder's loaders and encoders.
 *
 * Nothing here knows a file format. A loader starts from a zeroed tokenizer, fills in the first
 * group of fields and calls tokenizer_finish(). tokenizer_destroy() takes it at any stage. */
#pragma once

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/pipeline.h"
#include "text/tokenizer.h"

/* How a token's string becomes bytes. Each token is decoded alone, which lets text stream. */
struct decoder {
    struct pipeline rewrite; /* Applied first. */
    bool byte_fallback;      /* <0xE2> is that byte. */
    bool byte_level;         /* Strings are in the byte-level alphabet. */
    uint32_t leading_spaces; /* How many are dropped from the start of a text. */
};

struct tokenizer {
    struct added_tokens added;
    struct pipeline normalizer; /* Has no splits. */
    struct pipeline pre_tokenizer;
    struct bpe bpe;
    struct token_ids prefix, suffix; /* What add_special puts around a text. */
    struct decoder decoder;
    uint32_t eos_id;
    struct bytes chat_template;

    struct bytes decoded;      /* Every token's bytes, in id order. */
    uint32_t *decoded_offsets; /* By id, with one more for the end. */
};

/* The id of an added token or, failing that, of a BPE token; or TOKEN_NONE. */
uint32_t tokenizer_find(const struct tokenizer *tokenizer, struct span token);

/* Call once the BPE vocabulary is full. A spelling that has an id keeps it. Otherwise it gets
 * token.id or, where that is taken or TOKEN_NONE, the next after the highest. */
enum status tokenizer_add_token(struct tokenizer *tokenizer, struct span spelling,
                                struct added_token token, struct error *err);

enum status tokenizer_finish(struct tokenizer *tokenizer, struct error *err);
