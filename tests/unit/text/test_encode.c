/* test_encode.c: encoding's limits, long inputs and threads. test_reference.c checks its ids. */
#include <pthread.h>

#include "samples.h"
#include "support/temp_folder.h"
#include "text/span.h"

#define SPLIT(members) "{'pre_tokenizer':{'type':'Split'," members "}," SMALL_MODEL "}"

/* Between them: each kind of splitting, normalising and fallback. */
static const char *const styles[] = {"smollm", "qwen", "nemo", "llama2"};

static struct bytes repeat(const char *unit, size_t size, const char *ending)
{
    struct bytes text = {0};
    bool ok = true;
    while (ok && text.size < size)
        ok = bytes_append(&text, unit, strlen(unit));
    ck_assert(ok && bytes_append(&text, ending, strlen(ending)));
    return text;
}

START_TEST(failure_names_its_cause_and_appends_nothing)
{
    struct tokenizer *tokenizer = load_json("{" SMALL_MODEL "}");
    struct encode_options options = {.max_tokens = 2};
    struct token_ids ids = {0};
    struct error err;
    assert_ok(tokenizer_encode(tokenizer, NULL, 0, &options, &ids, &err), err);
    assert_ok(tokenizer_encode(tokenizer, "abc", 3, &options, &ids, &err), err);
    assert_ok(tokenizer_encode(tokenizer, "abc", 3, &options, &ids, &err), err);
    assert_fails(tokenizer_encode(tokenizer, "abcc", 4, &options, &ids, &err), STATUS_OUT_OF_RANGE,
                 err, "more than 2 tokens");
    assert_fails(tokenizer_encode(tokenizer, "ab\xC3(", 4, &options, &ids, &err), STATUS_INVALID,
                 err, "byte 0xC3 at offset 2");
    ck_assert_uint_eq(ids.count, 4);
    token_ids_free(&ids);
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(over_long_text_is_refused_before_its_ids_are_made)
{
    struct tokenizer *tokenizer = load_style(styles[_i]);
    static const char *const units[] = {"a", " ", "the tide "};
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        struct bytes text = repeat(units[i], MIB, "");
        struct encode_options options = {.max_tokens = 10};
        struct token_ids ids = {0};
        struct error err;
        assert_fails(tokenizer_encode(tokenizer, text.data, text.size, &options, &ids, &err),
                     STATUS_OUT_OF_RANGE, err, "more than 10 tokens");
        ck_assert_uint_lt(ids.capacity, 1000);
        token_ids_free(&ids);
        bytes_free(&text);
    }
    tokenizer_destroy(tokenizer);
}
END_TEST

/* Over these, a quadratic step would reach the suite's timeout. */
START_TEST(megabyte_runs_encode_and_decode_back)
{
    static const char *const units[] = {"a", " ", "A", "\u0301\u0323", "<|im_"};
    struct tokenizer *tokenizer = load_style(styles[_i]);
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        struct bytes text = repeat(units[i], MIB, "1");
        text.data[0] = text.data[1] = '.';
        struct encode_options options = {.parse_special = true};
        struct token_ids ids = {0};
        struct bytes decoded = {0};
        struct error err;
        assert_ok(tokenizer_encode(tokenizer, text.data, text.size, &options, &ids, &err), err);
        assert_ok(tokenizer_decode(tokenizer, ids.data, ids.count, false, &decoded, &err), err);
        ck_assert_uint_eq(decoded.size, text.size);
        bool reordered = strcmp(styles[_i], "qwen") == 0 && (uint8_t)units[i][0] > 0x7F;
        ck_assert(span_equal(span_of_bytes(&decoded), span_of_bytes(&text)) != reordered);
        bytes_free(&decoded);
        token_ids_free(&ids);
        bytes_free(&text);
    }
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(repeated_group_outgrows_the_default_regex_stack)
{
    struct tokenizer *tokenizer = load_json(SPLIT("'pattern':{'Regex':'(a|b)+'}"));
    struct bytes text = repeat("ab", MIB, "");
    struct token_ids ids = {0};
    struct error err;
    assert_ok(
        tokenizer_encode(tokenizer, text.data, text.size, &(struct encode_options){0}, &ids, &err),
        err);
    ck_assert_uint_eq(ids.count, MIB / 2);
    token_ids_free(&ids);
    bytes_free(&text);
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(regex_that_backtracks_without_end_gives_an_error)
{
    struct tokenizer *tokenizer = load_json(SPLIT("'pattern':{'Regex':'(a|aa)+$'}"));
    struct bytes text = repeat("a", 100, "b");
    struct token_ids ids = {0};
    struct error err;
    assert_fails(
        tokenizer_encode(tokenizer, text.data, text.size, &(struct encode_options){0}, &ids, &err),
        STATUS_EXHAUSTED, err, "gave up");
    bytes_free(&text);
    tokenizer_destroy(tokenizer);
}
END_TEST

#define BEHAVIOR(name) SPLIT("'pattern':{'String':'b'},'behavior':" name)
#define ADDED(flags) "{'added_tokens':[{'id':5,'content':'cc'," flags "}]," SMALL_MODEL "}"
#define UNKNOWN(options) "{'model':{'vocab':{'a':0,'?':1,'<0x78>':2},'merges':[]" options "}}"

static const struct {
    const char *json;
    const char *text;
    const char *ids;
} features[] = {
    {BEHAVIOR("'Isolated'"), "aba", "0 1 0"},
    {BEHAVIOR("'Removed'"), "aba", "0 0"},
    {BEHAVIOR("'Removed','invert':true"), "aba", "1"},
    {BEHAVIOR("'MergedWithPrevious'"), "aba", "2 0"},
    {BEHAVIOR("'MergedWithNext'"), "aba", "0 1 0"},
    {ADDED("'lstrip':true"), "a  cc b", "0 5 4 1"},
    {ADDED("'rstrip':true"), "a cc  b", "0 4 5 1"},
    {ADDED("'single_word':true"), "acc cc", "0 3 3 4 5"},
    {ADDED("'special':true"), "cc", "3 3"},
    {UNKNOWN(""), "ayya", "0 0"},
    {UNKNOWN(",'unk_token':'?'"), "ayya", "0 1 1 0"},
    {UNKNOWN(",'unk_token':'?','fuse_unk':true,'byte_fallback':true"), "xayy", "2 0 1"},
    {"{'normalizer':{'type':'Sequence','normalizers':[{'type':'NFKD'},{'type':'StripAccents'},"
     "{'type':'Lowercase'},{'type':'Strip'}]},'added_tokens':[{'id':5,'content':'CC'}]," SMALL_MODEL
     "}",
     " ÀＢ Çc ", "2 4 5"},
};

START_TEST(feature_changes_the_ids)
{
    struct tokenizer *tokenizer = load_json(features[_i].json);
    assert_encodes(tokenizer, features[_i].text, false, features[_i].ids);
    tokenizer_destroy(tokenizer);
}
END_TEST

struct job {
    const struct tokenizer *tokenizer;
    const struct bytes *text;
    struct token_ids ids;
    enum status status;
};

static void *run_job(void *context)
{
    struct job *job = context;
    struct error err;
    job->status = tokenizer_encode(job->tokenizer, job->text->data, job->text->size,
                                   &(struct encode_options){0}, &job->ids, &err);
    return NULL;
}

START_TEST(threads_share_one_tokenizer)
{
    struct tokenizer *tokenizer = load_style("qwen");
    struct bytes text = repeat("Cafe\u0301 <think>42 魚\n", 200 * KIB, "");
    struct job alone = {.tokenizer = tokenizer, .text = &text};
    struct job jobs[] = {alone, alone, alone, alone};
    pthread_t threads[COUNT_OF(jobs)];
    run_job(&alone);
    for (size_t i = 0; i < COUNT_OF(jobs); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, run_job, &jobs[i]), 0);
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        ck_assert_int_eq(pthread_join(threads[i], NULL), 0);
        ck_assert_int_eq(jobs[i].status, STATUS_OK);
        ck_assert_uint_eq(jobs[i].ids.count, alone.ids.count);
        ck_assert(memcmp(jobs[i].ids.data, alone.ids.data, alone.ids.count * sizeof(uint32_t)) ==
                  0);
        token_ids_free(&jobs[i].ids);
    }
    token_ids_free(&alone.ids);
    bytes_free(&text);
    tokenizer_destroy(tokenizer);
}
END_TEST

SUITE(encode)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_test(tests, failure_names_its_cause_and_appends_nothing);
    tcase_add_loop_test(tests, over_long_text_is_refused_before_its_ids_are_made, 0,
                        COUNT_OF(styles));
    tcase_add_loop_test(tests, megabyte_runs_encode_and_decode_back, 0, COUNT_OF(styles));
    tcase_add_test(tests, repeated_group_outgrows_the_default_regex_stack);
    tcase_add_test(tests, regex_that_backtracks_without_end_gives_an_error);
    tcase_add_loop_test(tests, feature_changes_the_ids, 0, COUNT_OF(features));
    tcase_add_test(tests, threads_share_one_tokenizer);
}
