/* added_tokens.h: tokens that are cut out of a text by their spelling, before BPE sees it. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "text/pipeline.h"
#include "text/span.h"
#include "text/vocabulary.h"

enum {
    ADDED_TOKEN_MAX_BYTES = 1024 /* Bounds the search's work at each byte of text. */
};

struct added_token {
    uint32_t id;
    bool special;     /* A control token: parsed and shown only on request. */
    bool normalized;  /* Sought in the normalised text, by its normalised spelling. */
    bool single_word; /* Not matched next to a word character. */
    bool strip_left;  /* Swallows the white space before it. */
    bool strip_right;
};

/* The tokens that one pass seeks, sorted by spelling. */
struct added_index {
    struct added_entry *entries;
    size_t count;
    bool first_bytes[256];
};

/* Start from {0}, put each token, then finish. After that any number of threads may search. */
struct added_tokens {
    struct vocabulary spellings;
    struct added_token *by_id; /* Set where spellings has the id. */
    uint32_t capacity;
    struct added_index raw, normalized;
};

/* Start it as {.text = ..., .parse_special = ...}; added_index_next() keeps the rest. */
struct added_search {
    struct span text;
    bool parse_special;
    uint32_t id;       /* TOKEN_NONE, with start at the text's end, when there are no more. */
    size_t start, end; /* With the white space that the token swallows. */
    size_t resume;
};

/* Adds a token or, if the spelling is there already, replaces its flags and keeps its id. */
enum status added_tokens_put(struct added_tokens *added, struct span spelling,
                             struct added_token token, struct error *err);
enum status added_tokens_finish(struct added_tokens *added, const struct pipeline *normalizer,
                                struct error *err);
void added_tokens_free(struct added_tokens *added);

/* NULL unless the id is an added token's. */
const struct added_token *added_tokens_get(const struct added_tokens *added, uint32_t id);

/* Moves to the next token in valid UTF-8: the leftmost and, of those, the longest. */
void added_index_next(const struct added_index *index, struct added_search *search);
