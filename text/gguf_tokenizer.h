/* gguf_tokenizer.h: reads the tokenizer.ggml.* keys of a GGUF file, for tokenizer_load(). */
#pragma once

#include "base/gguf.h"
#include "text/tokenizer_parts.h"

/* The values of tokenizer.ggml.token_type. */
enum gguf_token_type {
    GGUF_TOKEN_NORMAL = 1,
    GGUF_TOKEN_UNKNOWN,
    GGUF_TOKEN_CONTROL,
    GGUF_TOKEN_USER_DEFINED,
    GGUF_TOKEN_UNUSED,
    GGUF_TOKEN_BYTE,
};

/* Fills in a zeroed tokenizer, short of tokenizer_finish(). Errors name the file. */
enum status gguf_read_tokenizer(struct tokenizer *tokenizer, const struct gguf *file,
                                struct error *err);
