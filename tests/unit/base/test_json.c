/* test_json.c: JSON as editors and Python write it, and the typed getters. */
#include "base/json.h"
#include "support/suite.h"

static struct error err;

static json_t *parse(const char *text)
{
    json_t *value = NULL;
    assert_ok(json_parse("test", text, strlen(text), &value, &err), err);
    return value;
}

#define SIZED(text) text, sizeof(text) - 1

static const struct {
    const char *text;
    size_t size;
} encodings[] = {
    {SIZED("\xef\xbb\xbf{\r\n\"k\": \"\xf0\x9f\x90\x9f\"}\r\n")},
    {SIZED("\xff\xfe{\0\"\0k\0\"\0:\0\"\0\x3d\xd8\x1f\xdc\"\0}\0")},
    {SIZED("\xfe\xff\0{\0\"\0k\0\"\0:\0\"\xd8\x3d\xdc\x1f\0\"\0}")},
};

START_TEST(every_encoding_reads_the_same)
{
    json_t *value = NULL;
    assert_ok(json_parse("test", encodings[_i].text, encodings[_i].size, &value, &err), err);
    ck_assert_str_eq(json_string_value(json_member(value, "k")), "\xf0\x9f\x90\x9f");
    json_decref(value);
}
END_TEST

START_TEST(pythons_numbers_are_read_and_strings_left_alone)
{
    json_t *value = parse("{\"s\": \"\\\" NaN\", \"nan\": NaN, \"list\": [-Infinity,Infinity],"
                          "\"huge\": 1000000000000000019884624838656,"
                          "\"top\": 9223372036854775807, \"fine\": 0.12345678901234567890123}");
    ck_assert_str_eq(json_string_value(json_member(value, "s")), "\" NaN");
    ck_assert_str_eq(json_string_value(json_array_get(json_member(value, "list"), 0)), "-Infinity");
    ck_assert(json_real_value(json_member(value, "huge")) == 1e30);
    ck_assert(json_integer_value(json_member(value, "top")) == INT64_MAX);
    double real = 0;
    assert_fails(json_get_real(value, "nan", 1, &real, &err), STATUS_INVALID, err, "NaN");
    json_decref(value);
}
END_TEST

START_TEST(bad_documents_name_the_file_and_line)
{
    json_t *value = NULL;
    assert_fails(json_parse("c.json", SIZED("{\n\"a\": NaN,\n}"), &value, &err), STATUS_INVALID,
                 err, "c.json, line 3");
    assert_fails(json_parse("c.json", SIZED("{\"a\\"), &value, &err), STATUS_INVALID, err,
                 "line 1");
    assert_fails(json_parse("c.json", SIZED(""), &value, &err), STATUS_INVALID, err, "c.json");
    assert_fails(json_parse("c.json", SIZED("[]"), &value, &err), STATUS_INVALID, err, "object");
    assert_fails(json_parse("c.json", SIZED("\xff\xfe{"), &value, &err), STATUS_INVALID, err,
                 "not valid UTF-16");
    static char deep[100000];
    memset(deep, '[', sizeof deep);
    assert_fails(json_parse("c.json", deep, sizeof deep, &value, &err), STATUS_INVALID, err,
                 "depth");
}
END_TEST

START_TEST(getters_fall_back_on_null_and_convert_numbers)
{
    json_t *value = parse("{\"null\": null, \"int\": 3, \"whole\": 4096.0, \"no\": false}");
    int64_t integer = 0;
    double real = 0;
    bool flag = false;
    const char *text = NULL;
    assert_ok(json_get_int(value, "null", -1, 0, 9, &integer, &err), err);
    ck_assert_int_eq(integer, -1);
    assert_ok(json_get_int(value, "whole", 0, 0, 4096, &integer, &err), err);
    ck_assert_int_eq(integer, 4096);
    assert_ok(json_get_real(value, "int", 0, &real, &err), err);
    ck_assert(real == 3);
    assert_ok(json_get_bool(value, "no", true, &flag, &err), err);
    ck_assert(!flag);
    assert_ok(json_get_text(NULL, "absent", "fallback", &text, &err), err);
    ck_assert_str_eq(text, "fallback");
    json_decref(value);
}
END_TEST

START_TEST(getters_name_the_key_and_the_wrong_value)
{
    json_t *value = parse("{\"half\": 0.5, \"ten\": 10, \"nul\": \"a\\u0000b\"}");
    int64_t integer = 0;
    bool flag = false;
    const char *text = NULL;
    assert_fails(json_get_int(value, "ten", 0, 1, 9, &integer, &err), STATUS_INVALID, err,
                 "\"ten\" must be an integer from 1 to 9, not 10");
    assert_fails(json_get_int(value, "half", 0, 0, 9, &integer, &err), STATUS_INVALID, err, "0.5");
    assert_fails(json_get_bool(value, "ten", false, &flag, &err), STATUS_INVALID, err, "true or");
    assert_fails(json_get_text(value, "nul", "", &text, &err), STATUS_INVALID, err, "\"nul\"");
    json_decref(value);
}
END_TEST

SUITE(json)
{
    tcase_add_loop_test(tests, every_encoding_reads_the_same, 0, 3);
    tcase_add_test(tests, pythons_numbers_are_read_and_strings_left_alone);
    tcase_add_test(tests, bad_documents_name_the_file_and_line);
    tcase_add_test(tests, getters_fall_back_on_null_and_convert_numbers);
    tcase_add_test(tests, getters_name_the_key_and_the_wrong_value);
}
