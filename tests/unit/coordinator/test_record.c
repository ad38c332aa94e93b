/* test_record.c: validation and defaults. */
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "coordinator/record.h"
#include "fixture.h"
#include "support/suite.h"

static struct fixture fixture;
static struct request_record record;
static struct error err;

static void setup(void)
{
    fixture_open(&fixture);
    record = (struct request_record){0};
}

static void teardown(void)
{
    record_free(&record);
    fixture_close(&fixture);
}

static enum status init(struct request_spec spec)
{
    static const uint32_t prompt[] = {1, 2, 3};
    if (spec.prompt_ids == NULL && spec.prompt.data == NULL) {
        spec.prompt_ids = prompt;
        spec.prompt_id_count = COUNT_OF(prompt);
    }
    record_free(&record);
    return record_init(&record, &spec, &fixture.model,
                       (struct request_entropy){.id = 0xabc, .seed = UINT64_MAX}, &err);
}

static void assert_refused(struct request_spec spec, const char *cause)
{
    ck_assert_int_eq(init(spec), STATUS_INVALID);
    ck_assert_msg(strstr(err.message, cause) != NULL, "'%s' lacks '%s'", err.message, cause);
}

START_TEST(unset_parameters_take_the_models_defaults)
{
    assert_ok(init((struct request_spec){0}), err);
    ck_assert_str_eq(record.id, "req-0000000000000abc");
    ck_assert_float_eq(record.sampling.temperature, 0.5F);
    ck_assert_uint_eq(record.sampling.top_k, 7);
    ck_assert_float_eq(record.sampling.top_p, 0.75F);
    ck_assert_float_eq(record.sampling.min_p, 0.125F);
    ck_assert_float_eq(record.sampling.repetition_penalty, 1.25F);
    ck_assert_uint_eq(record.sampling.seed, (UINT64_C(1) << 53) - 1);
}
END_TEST

START_TEST(text_with_a_token_that_the_model_lacks_blames_the_text)
{
    assert_ok(init((struct request_spec){.prompt = {"a", 1}}), err);
    const uint32_t ids[] = {1, FIXTURE_VOCAB_SIZE};
    assert_fails(record_set_prompt(&record, &fixture.model, ids, COUNT_OF(ids), &err),
                 STATUS_INVALID, err, "the prompt spells token 265");
}
END_TEST

START_TEST(zero_differs_from_unset)
{
    struct request_spec spec = {
        .has_temperature = true, .has_top_k = true, .has_min_p = true, .has_seed = true};
    assert_ok(init(spec), err);
    ck_assert_float_eq(record.sampling.temperature, 0);
    ck_assert_uint_eq(record.sampling.top_k, 0);
    ck_assert_float_eq(record.sampling.min_p, 0);
    ck_assert_uint_eq(record.sampling.seed, 0);
}
END_TEST

START_TEST(max_tokens_shrinks_to_the_room_in_the_context)
{
    assert_ok(init((struct request_spec){0}), err);
    ck_assert_uint_eq(record.max_tokens, FIXTURE_CONTEXT - 3);
    assert_ok(init((struct request_spec){.has_max_tokens = true, .max_tokens = 9}), err);
    ck_assert_uint_eq(record.max_tokens, 9);

    static const uint32_t prompt[FIXTURE_CONTEXT] = {0};
    struct request_spec spec = {.prompt_ids = prompt, .prompt_id_count = FIXTURE_CONTEXT - 1};
    assert_ok(init(spec), err);
    ck_assert_uint_eq(record.max_tokens, 1);
    spec.prompt_id_count++;
    assert_refused(spec, "it has 2000 tokens");
}
END_TEST

START_TEST(ignore_eos_drops_only_the_models_end_tokens)
{
    const uint32_t stop_id = 5;
    struct request_spec spec = {.stop_ids = &stop_id, .stop_id_count = 1};
    assert_ok(init(spec), err);
    ck_assert_uint_eq(record.stop_ids.count, 2);
    ck_assert_uint_eq(record.stop_ids.data[1], FIXTURE_END_TOKEN);
    spec.ignore_eos = true;
    assert_ok(init(spec), err);
    ck_assert_uint_eq(record.stop_ids.count, 1);
    ck_assert_uint_eq(record.stop_ids.data[0], stop_id);
}
END_TEST

START_TEST(record_keeps_its_own_copies)
{
    char text[] = "a\0b";
    struct stop_string stop = {text, 3};
    struct logit_bias bias = {4, 2.5F};
    struct request_spec spec = {
        .stops = &stop,
        .stop_count = 1,
        .cache_salt = {text, 3},
        .sampling = {.biases = &bias, .bias_count = 1},
    };
    assert_ok(init(spec), err);
    text[2] = 'x';
    bias.bias = 0;
    ck_assert_mem_eq(record.stops[0].data, "a\0b", 3);
    ck_assert_mem_eq(record.cache_salt.data, "a\0b", 3);
    ck_assert_float_eq(record.sampling.biases[0].bias, 2.5F);
}
END_TEST

START_TEST(bad_fields_are_named)
{
    const uint32_t ids[] = {1, FIXTURE_VOCAB_SIZE};
    const struct stop_string stops[] = {{"ok", 2}, {"\xff", 1}, {"", 0}};
    assert_refused((struct request_spec){.prompt = {"", 0}}, "prompt is empty");
    assert_refused(
        (struct request_spec){.prompt = {"a", 1}, .prompt_ids = ids, .prompt_id_count = 1},
        "not both");
    assert_refused((struct request_spec){.prompt_ids = ids, .prompt_id_count = 2},
                   "prompt_token_ids[1] is 265");
    assert_refused((struct request_spec){.stop_ids = ids, .stop_id_count = 2},
                   "stop_token_ids[1] is 265");
    assert_refused((struct request_spec){.has_max_tokens = true}, "max_tokens is 0");
    assert_refused((struct request_spec){.has_top_p = true, .sampling.top_p = NAN}, "top_p");
    assert_refused((struct request_spec){.stops = stops, .stop_count = 2},
                   "stop[1] is not valid UTF-8");
    assert_refused((struct request_spec){.stops = stops + 2, .stop_count = 1}, "stop[0] is empty");
    assert_refused((struct request_spec){.cache_salt = {"a\xc3", 2}}, "UTF-8 at byte 1");
}
END_TEST

SUITE(record)
{
    tcase_add_checked_fixture(tests, setup, teardown);
    tcase_add_test(tests, unset_parameters_take_the_models_defaults);
    tcase_add_test(tests, text_with_a_token_that_the_model_lacks_blames_the_text);
    tcase_add_test(tests, zero_differs_from_unset);
    tcase_add_test(tests, max_tokens_shrinks_to_the_room_in_the_context);
    tcase_add_test(tests, ignore_eos_drops_only_the_models_end_tokens);
    tcase_add_test(tests, record_keeps_its_own_copies);
    tcase_add_test(tests, bad_fields_are_named);
}
