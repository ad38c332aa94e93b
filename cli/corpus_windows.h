/* corpus_windows.h: cuts a text into the windows that a model reads one by one. */
#pragma once

#include "cli/corpus.h"

enum scoring {
    SCORING_ALL,       /* Every token but a window's first. */
    SCORING_LLAMA_CPP, /* As llama-perplexity: the second half of each whole window. */
};

struct windows {
    const struct corpus *corpus;
    enum scoring scoring;
    uint32_t context;
    size_t count;          /* Of windows; the caller may lower it. */
    uint32_t longest;      /* In tokens. */
    uint32_t first_scored; /* A position in each window; at least 1. */
};

/* Fails if no token would be scored. The corpus is borrowed; its name is for messages. */
enum status windows_plan(const struct corpus *corpus, const char *name, enum scoring scoring,
                         uint32_t context, struct windows *out, struct error *err);

/* Replaces the tokens with those of one window. */
enum status windows_take(const struct windows *windows, size_t index, struct token_ids *tokens,
                         struct error *err);
