/* test_forward_moe.c: a mixture gives the same logits wherever its experts are. */
#include <stdlib.h>

#include "base/macros.h"
#include "engine/seeded.h"
#include "model/generated.h"
#include "model/thread_group.h"
#include "support/suite.h"

enum {
    TOKENS = 9
};

static const char *const shapes[] = {"tiny-moe", "tiny-moe-shared", "tiny-latent"};
static const struct self_check_script script = {
    {37, 5, 9}, .chunk_tokens = 20, .decoded_tokens = 2, .together = true, .overlapped = true};
static struct model_weights *weights, *without_experts;
static struct error err;

static void start(const char *shape, enum layout layout)
{
    assert_ok(generated_create(shape, layout, 7, &weights, &err), err);
    without_experts = malloc(sizeof *without_experts);
    ck_assert_ptr_nonnull(without_experts);
    *without_experts = *weights;
    for (uint32_t layer = 0; layer < weights->description.layer_count; layer++)
        without_experts->layers[layer].moe.experts = NULL;
}

static void stop(void)
{
    free(without_experts);
    generated_destroy(weights);
}

static struct thread_group_plan plan_of(struct group_layout layout, uint64_t seed, bool pooled)
{
    struct thread_group_plan plan =
        thread_group_plan(pooled ? without_experts : weights, layout, seed);
    plan.pool = pooled ? weights : NULL;
    return plan;
}

START_TEST(every_layout_gives_the_logits_of_one_rank_with_its_own_experts_or_a_pool)
{
    static const struct group_layout layouts[] = {{1, 1}, {2, 1}, {3, 1}, {5, 1}, {1, 2}, {3, 2}};
    const int type =
        _i % LAYOUT_SAMPLE_COUNT; /* Each meets one shape, or in a full run all of them. */
    start(shapes[(type + _i / LAYOUT_SAMPLE_COUNT) % COUNT_OF(shapes)], layout_sample(type));
    weights->description.kv_type = without_experts->description.kv_type = _i % KV_TYPE_COUNT;
    const struct thread_group_plan whole = plan_of(layouts[0], 0, false);
    const uint64_t expected = thread_group_run(&whole, &script).digest;
    for (uint32_t i = 1; i < 2 * COUNT_OF(layouts); i++) {
        const uint64_t seed = (i + _i) % 3 == 0 ? 0 : i * 100 + _i;
        const struct thread_group_plan plan = plan_of(layouts[i / 2], seed, i % 2 == 1);
        ck_assert_msg(thread_group_run(&plan, &script).digest == expected,
                      "tp %u, pp %u, seed %u, pooled %u", plan.layout.tp, plan.layout.pp,
                      (unsigned)seed, i % 2);
    }
    stop();
}
END_TEST

/* Or the test above could pass with routing that never varies. */
START_TEST(most_experts_reach_the_logits)
{
    start(shapes[_i], LAYOUT_F16);
    const struct thread_group_plan plan = plan_of((struct group_layout){1, 1}, 0, false);
    const uint64_t sound = thread_group_run(&plan, &script).digest;
    const uint32_t count = weights->description.moe.gating.expert_count;
    struct expert_weights *experts = (struct expert_weights *)weights->layers[1].moe.experts;
    uint32_t noticed = 0;
    for (uint32_t i = 0; i < count; i++) {
        const struct expert_weights own = experts[i];
        experts[i] = experts[(i + 1) % count];
        noticed += thread_group_run(&plan, &script).digest != sound;
        experts[i] = own;
    }
    ck_assert_uint_gt(2 * noticed, count);
    stop();
}
END_TEST

static enum status step_twice(struct forward *forward, bool first_fails, uint32_t vocab_size,
                              float *logits, struct error *failure)
{
    static const uint32_t tokens[TOKENS] = {3, 141, 59, 26, 53, 58, 97, 93, 238}, block = 0;
    const struct forward_step step = {&(struct forward_sequence){tokens, TOKENS, 0, TOKENS, &block},
                                      .sequence_count = 1};
    struct forward_result result;
    forward_submit(forward, &step);
    const enum status first = forward_collect(forward, &result, failure);
    if (first != (first_fails ? STATUS_UNAVAILABLE : STATUS_OK) ||
        (first_fails && strcmp(failure->message, "an expert has no host") != 0))
        return error_set(failure, STATUS_INTERNAL, "the first step gave %s", status_name(first));
    forward_submit(forward, &step);
    TRY(forward_collect(forward, &result, failure));
    for (size_t row = 0; row < result.rows; row++)
        memcpy(logits + row * vocab_size, result.values + row * result.stride,
               vocab_size * sizeof *logits);
    return STATUS_OK;
}

static enum status drive_twice(struct backend *backend, const struct model_weights *own,
                               const struct self_check_script *given, float **out,
                               struct error *failure)
{
    struct forward_options options = *given->placement;
    options.max_rows = options.max_logit_rows = TOKENS;
    options.kv_block_count = 1;
    const uint32_t vocab_size = own->description.vocab_size;
    *out = calloc(TOKENS, vocab_size * sizeof **out);
    if (*out == NULL)
        return error_no_memory(failure);
    struct forward *forward = NULL;
    TRY(forward_create(backend, own, &options, &forward, failure));
    const bool reports = options.pooled_experts && options.collective->shape.rank == 0;
    const enum status status = step_twice(forward, reports, vocab_size, *out, failure);
    forward_destroy(forward);
    return status;
}

START_TEST(a_pool_that_fails_any_stage_fails_that_step_on_rank_0_and_no_other)
{
    static const struct {
        struct group_layout layout;
        uint32_t rank;
    } cases[] = {{{1, 1}, 0}, {{3, 1}, 0}, {{1, 3}, 1}, {{2, 3}, 2}, {{2, 3}, 0}};
    const struct self_check_script once = {{TOKENS}, .chunk_tokens = TOKENS};
    start("tiny-moe-shared", LAYOUT_Q8);
    struct thread_group_plan plan = plan_of(cases[0].layout, 0, false);
    plan.drive = drive_twice;
    const uint64_t expected = thread_group_run(&plan, &once).digest;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        plan = plan_of(cases[i].layout, 0, true);
        plan.drive = drive_twice;
        plan.faults[cases[i].rank] = (enum fake_fault)_i;
        ck_assert_uint_eq(thread_group_run(&plan, &once).digest, expected);
    }
    stop();
}
END_TEST

START_TEST(weights_without_experts_need_a_pool)
{
    start("tiny-moe", LAYOUT_Q4);
    struct backend *backend = NULL;
    struct forward *forward = NULL;
    assert_ok(backend_create_cpu(ISA_AUTO, 1, &backend, &err), err);
    const struct forward_options options = {1, 1, .kv_block_count = 1};
    assert_fails(forward_create(backend, without_experts, &options, &forward, &err), STATUS_INVALID,
                 err, "no pool of expert hosts");
    backend_destroy(backend);
    stop();
}
END_TEST

SUITE(forward_moe)
{
    tcase_add_loop_test(tests,
                        every_layout_gives_the_logits_of_one_rank_with_its_own_experts_or_a_pool, 0,
                        (int)rounds(1, COUNT_OF(shapes)) * LAYOUT_SAMPLE_COUNT);
    tcase_add_loop_test(tests, most_experts_reach_the_logits, 0, COUNT_OF(shapes));
    tcase_add_loop_test(tests, a_pool_that_fails_any_stage_fails_that_step_on_rank_0_and_no_other,
                        FAKE_FAILS_TO_BEGIN, FAKE_FAILS_TO_FINISH + 1);
    tcase_add_test(tests, weights_without_experts_need_a_pool);
}
