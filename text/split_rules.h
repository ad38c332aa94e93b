/* split_rules.h: how byte-level BPE models cut text into words. A GGUF file stores only the name of
 * its rule, as tokenizer.ggml.pre. */
#pragma once

#include "text/tokenizer_parts.h"

#define GPT2_WORDS \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

struct split_rule {
    const char *names[12]; /* Up to a NULL. Writers use the first. */
    const char *splits[7]; /* Likewise. Each expression in turn isolates its matches. */
    bool ignore_merges;
    bool adds_bos; /* Unless the file says otherwise. */
    bool composes; /* Text is put into NFC, unless the file says otherwise. */
};

/* These give NULL if there is none. The second compares the pre-tokeniser and ignore_merges. */
const struct split_rule *split_rule_named(const char *name);
const struct split_rule *split_rule_of(const struct tokenizer *tokenizer);

/* Appends the splits, then the spelling of bytes. */
enum status split_rule_add_steps(const struct split_rule *rule, struct pipeline *pipeline,
                                 struct error *err);
