/* test_reference.c: checks tokenizers against recorded results; see tokenizer_cases.py. They are
 * the folders in tests/data/tokenizers, or in $SHOAL_TEST_TOKENIZERS. */
#include <glob.h>
#include <libgen.h>
#include <stdlib.h>

#include "base/file.h"
#include "support/suite.h"
#include "text/json_readers.h"

static void check_ids(const struct token_ids *ids, const json_t *expected, const char *folder,
                      size_t number)
{
    size_t same = 0;
    while (same < MIN_OF(ids->count, json_array_size(expected)) &&
           ids->data[same] == json_integer_value(json_array_get(expected, same)))
        same++;
    ck_assert_msg(same == ids->count && same == json_array_size(expected),
                  "%s, case %zu: the ids differ from index %zu", folder, number, same);
}

static void check_case(const struct tokenizer *tokenizer, const json_t *test, const char *folder,
                       size_t number)
{
    struct span text = span_of_json(json_member(test, "text"));
    const json_t *expected = json_member(test, "ids");
    bool special = !json_is_true(json_member(test, "plain"));
    struct encode_options options = {special, special, .max_tokens = json_array_size(expected)};
    struct token_ids ids = {0};
    struct error err;
    ck_assert_msg(tokenizer_encode(tokenizer, text.data, text.size, &options, &ids, &err) ==
                      STATUS_OK,
                  "%s, case %zu: %s", folder, number, err.message);
    check_ids(&ids, expected, folder, number);
    if (options.max_tokens-- > 1)
        ck_assert_int_eq(tokenizer_encode(tokenizer, text.data, text.size, &options, &ids, &err),
                         STATUS_OUT_OF_RANGE);

    const json_t *wanted = json_object_get(test, "decoded");
    struct bytes decoded = {0};
    assert_ok(tokenizer_decode(tokenizer, ids.data, ids.count, true, &decoded, &err), err);
    ck_assert_msg(json_is_null(wanted) || span_equal(span_of_bytes(&decoded),
                                                     wanted != NULL ? span_of_json(wanted) : text),
                  "%s, case %zu: decodes to \"%.300s\"", folder, number, decoded.data);
    bytes_free(&decoded);
    token_ids_free(&ids);
}

static void check_folder(char *cases_path)
{
    struct error err;
    json_t *file = NULL;
    assert_ok(json_read_file(cases_path, 64 * MIB, &file, &err), err);
    const char *folder = dirname(cases_path);
    struct tokenizer *tokenizer = NULL;
    assert_ok(tokenizer_load(folder, &tokenizer, &err), err);

    const json_t *cases = json_member(file, "cases");
    ck_assert_uint_gt(json_array_size(cases), 0);
    for (size_t i = 0; i < json_array_size(cases); i++)
        check_case(tokenizer, json_array_get(cases, i), folder, i);
    tokenizer_destroy(tokenizer);
    json_decref(file);
}

START_TEST(ids_and_text_equal_the_reference)
{
    const char *root = getenv("SHOAL_TEST_TOKENIZERS");
    struct path pattern;
    struct error err;
    assert_ok(path_join(&pattern, root != NULL ? root : SOURCE_DIR "/tests/data/tokenizers",
                        "*/cases.json", &err),
              err);
    glob_t found;
    ck_assert_int_eq(glob(pattern.text, 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        check_folder(found.gl_pathv[i]);
    globfree(&found);
}
END_TEST

SUITE(reference)
{
    tcase_add_test(tests, ids_and_text_equal_the_reference);
}
