/* corpus.h: a text file as a model's tokens, to score or to calibrate on. */
#pragma once

#include "text/tokenizer.h"

/* Starts as {0}. */
struct corpus {
    struct token_ids opening; /* The special tokens that the tokenizer puts before a text. */
    struct token_ids text;
};

struct corpus_source {
    const char *file; /* "-" is standard input. */
    bool drops_last_line_end;
};

/* Reads UTF-8, or UTF-16 with a byte order mark. Any line end reads as "\n", and every id is below
 * vocab_size. The caller releases it with corpus_free(), after a failure too. */
enum status corpus_read(struct corpus *corpus, struct corpus_source source,
                        const struct tokenizer *tokenizer, uint32_t vocab_size, struct error *err);
void corpus_free(struct corpus *corpus);
