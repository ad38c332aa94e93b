/* samples.h: tokenizers for the tests. Each call fails the test where it cannot do its job. */
#pragma once

#include "base/macros.h"
#include "support/suite.h"
#include "text/tokenizer.h"

/* A model in which a, b, ab, c and the space are 0 to 4. */
#define SMALL_MODEL "'model':{'vocab':{'a':0,'b':1,'ab':2,'c':3,' ':4},'merges':['a b']}"

/* Loads tests/data/tokenizers/STYLE. */
struct tokenizer *load_style(const char *style);

/* These use the current folder, and write " for each ' in the JSON. */
void put_json(const char *path, const char *json);
struct tokenizer *load_json(const char *json);

/* expected is the ids, with spaces between. special both adds and parses special tokens. */
void assert_encodes(const struct tokenizer *tokenizer, const char *text, bool special,
                    const char *expected);
