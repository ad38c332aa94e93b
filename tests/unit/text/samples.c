/* samples.c: loads the tests' tokenizers, and compares ids as text. */
#include "samples.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "support/temp_folder.h"

static struct tokenizer *load(const char *folder)
{
    struct tokenizer *tokenizer = NULL;
    struct error err;
    assert_ok(tokenizer_load(folder, &tokenizer, &err), err);
    return tokenizer;
}

struct tokenizer *load_style(const char *style)
{
    struct path folder;
    struct error err;
    assert_ok(path_join(&folder, SOURCE_DIR "/tests/data/tokenizers", style, &err), err);
    return load(folder.text);
}

void put_json(const char *path, const char *json)
{
    char *text = strdup(json);
    ck_assert_ptr_nonnull(text);
    for (char *quote = strchr(text, '\''); quote != NULL; quote = strchr(quote, '\''))
        *quote = '"';
    put_file(path, text);
    free(text);
}

struct tokenizer *load_json(const char *json)
{
    put_json("tokenizer.json", json);
    return load(".");
}

void assert_encodes(const struct tokenizer *tokenizer, const char *text, bool special,
                    const char *expected)
{
    struct encode_options options = {.add_special = special, .parse_special = special};
    struct token_ids ids = {0};
    struct error err;
    assert_ok(tokenizer_encode(tokenizer, text, strlen(text), &options, &ids, &err), err);
    char found[256] = "";
    for (size_t i = 0; i < ids.count; i++)
        snprintf(found + strlen(found), sizeof found - strlen(found), i == 0 ? "%u" : " %u",
                 ids.data[i]);
    ck_assert_str_eq(found, expected);
    token_ids_free(&ids);
}
