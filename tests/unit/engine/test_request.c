/* test_request.c: bad requests are refused with the field and its limit. */
#include <math.h>

#include "engine/request.h"
#include "seeded.h"

enum {
    VOCAB = 2000,
    CONTEXT = 8
};

static const uint32_t IDS[ENGINE_MAX_STOP_IDS + 1] = {1, 2, 3, 4, 5, 6, 7, 8};

static struct engine_request valid_request(void)
{
    return (struct engine_request){
        .prompt = IDS, .prompt_count = 3, .output = IDS, .sampling = sampling_defaults()};
}

static void assert_accepted(const struct engine_request *request)
{
    struct error err;
    assert_ok(engine_request_validate(request, VOCAB, CONTEXT, &err), err);
}

static void assert_refused(const struct engine_request *request, const char *words)
{
    struct error err;
    ck_assert_int_eq(engine_request_validate(request, VOCAB, CONTEXT, &err), STATUS_INVALID);
    ck_assert_msg(strstr(err.message, words) != NULL, "no \"%s\" in: %s", words, err.message);
}

static const struct {
    const char *name;
    size_t offset;
    float least, most;
    const char *range;
} FLOAT_FIELDS[] = {
#define FIELD(name) #name, offsetof(struct sampling_params, name)
    {FIELD(temperature), 0, 100, "from 0 to 100"},
    {FIELD(top_p), 0, 1, "from 0 to 1"},
    {FIELD(min_p), 0, 1, "from 0 to 1"},
    {FIELD(repetition_penalty), 0.01F, 100, "from 0.01 to 100"},
    {FIELD(presence_penalty), -2, 2, "from -2 to 2"},
    {FIELD(frequency_penalty), -2, 2, "from -2 to 2"},
};

START_TEST(a_float_may_reach_its_limits_but_not_pass_them_or_be_nan)
{
    struct engine_request request = valid_request();
    float *field = (float *)((char *)&request.sampling + FLOAT_FIELDS[_i].offset);
    *field = FLOAT_FIELDS[_i].least;
    assert_accepted(&request);
    *field = FLOAT_FIELDS[_i].most;
    assert_accepted(&request);
    const float bad[] = {nextafterf(FLOAT_FIELDS[_i].least, -INFINITY),
                         nextafterf(FLOAT_FIELDS[_i].most, INFINITY), NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        *field = bad[i];
        assert_refused(&request, FLOAT_FIELDS[_i].name);
        assert_refused(&request, FLOAT_FIELDS[_i].range);
    }
}
END_TEST

START_TEST(biases_are_checked_for_count_token_value_and_repeats)
{
    struct logit_bias biases[SAMPLING_MAX_BIASES + 1];
    for (uint32_t i = 0; i < COUNT_OF(biases); i++)
        biases[i] = (struct logit_bias){i, i % 2 ? 100 : -100};
    struct engine_request request = valid_request();
    request.sampling.biases = biases;
    request.sampling.bias_count = SAMPLING_MAX_BIASES + 1;
    assert_refused(&request, "logit_bias has 1025 entries; the limit is 1024");
    request.sampling.bias_count = SAMPLING_MAX_BIASES;
    assert_accepted(&request);
    biases[7] = (struct logit_bias){VOCAB, 0};
    assert_refused(&request, "token 2000; ids must be from 0 to 1999");
    biases[7] = (struct logit_bias){3, 0};
    assert_refused(&request, "token 3 twice");
    biases[7] = (struct logit_bias){7, NAN};
    assert_refused(&request, "token 7: logit_bias is nan; it must be from -100 to 100");
}
END_TEST

START_TEST(the_prompt_must_have_a_token_and_leave_room_for_one)
{
    struct engine_request request = valid_request();
    request.prompt_count = 0;
    assert_refused(&request, "the prompt is empty");
    request.prompt_count = CONTEXT;
    assert_refused(&request, "the prompt has 8 tokens, and the context holds 8");
    request.prompt_count = CONTEXT - 1;
    request.max_tokens = UINT32_MAX;
    assert_accepted(&request);
}
END_TEST

START_TEST(ids_beyond_the_vocabulary_are_refused_in_every_list)
{
    const uint32_t bad[] = {0, VOCAB - 1, VOCAB};
    struct engine_request request = valid_request();
    request.stop_ids = bad;
    request.stop_id_count = 3;
    assert_refused(&request, "the stop list has token 2000 at index 2");
    request.output = bad;
    request.output_count = 3;
    assert_refused(&request, "the output has token 2000 at index 2");
    request.prompt = bad;
    assert_refused(&request, "the prompt has token 2000 at index 2");
}
END_TEST

START_TEST(a_finished_request_cannot_resume)
{
    struct engine_request request = valid_request();
    request.output_count = 4;
    assert_accepted(&request);
    request.stop_ids = &IDS[3];
    request.stop_id_count = 1;
    assert_refused(&request, "ends with the stop id 4");
    request.max_tokens = 4;
    assert_refused(&request, "the output has 4 tokens, and max_tokens is 4");
    request.output_count = UINT32_MAX;
    assert_refused(&request, "no room in a context of 8");
}
END_TEST

START_TEST(lists_and_names_have_limits)
{
    struct engine_request request = valid_request();
    request.sampling.top_logprobs = SAMPLING_MAX_TOP_LOGPROBS + 1;
    assert_refused(&request, "top_logprobs is 21; it must be from 0 to 20");
    request.cache_salt_bytes = ENGINE_MAX_SCOPE_BYTES + 1;
    assert_refused(&request, "cache_salt has 1025 bytes; the limit is 1024");
    request.tenant_bytes = ENGINE_MAX_SCOPE_BYTES + 1;
    assert_refused(&request, "the tenant has 1025 bytes");
    request.stop_ids = IDS;
    request.stop_id_count = ENGINE_MAX_STOP_IDS + 1;
    assert_refused(&request, "257 stop ids; the limit is 256");
}
END_TEST

SUITE(request)
{
    tcase_add_loop_test(tests, a_float_may_reach_its_limits_but_not_pass_them_or_be_nan, 0,
                        COUNT_OF(FLOAT_FIELDS));
    tcase_add_test(tests, biases_are_checked_for_count_token_value_and_repeats);
    tcase_add_test(tests, the_prompt_must_have_a_token_and_leave_room_for_one);
    tcase_add_test(tests, ids_beyond_the_vocabulary_are_refused_in_every_list);
    tcase_add_test(tests, a_finished_request_cannot_resume);
    tcase_add_test(tests, lists_and_names_have_limits);
}
