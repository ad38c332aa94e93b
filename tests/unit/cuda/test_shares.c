/* test_shares.c: ranks that hold parts of matrices on GPUs give the logits of one GPU. */
#include "base/macros.h"
#include "engine/seeded.h"
#include "model/generated.h"
#include "model/thread_group.h"
#include "support/suite.h"

static const struct {
    const char *shape;
    enum layout type;
    struct group_layout layout;
    uint64_t seed;
} cases[] = {
    {"tiny-gpt2", LAYOUT_Q8, {4, 1}, 0}, /* One rank has no head. */
    {"tiny-qwen2", LAYOUT_BF16, {2, 2}, 0},  {"tiny-mistral", LAYOUT_Q4, {3, 1}, 5},
    {"tiny-latent", LAYOUT_BF16, {2, 2}, 0}, {"tiny-moe-shared", LAYOUT_Q8, {2, 2}, 0},
};

START_TEST(a_group_gives_the_logits_of_one_gpu)
{
    static const struct self_check_script script = {
        {13, 2, 6}, .chunk_tokens = 12, .decoded_tokens = 1, .together = true, .overlapped = true};
    struct model_weights *weights = NULL;
    struct error err;
    assert_ok(generated_create(cases[_i].shape, cases[_i].type, 7, &weights, &err), err);
    weights->description.kv_type = _i % KV_TYPE_COUNT;
    struct thread_group_plan alone = thread_group_plan(weights, (struct group_layout){1, 1}, 0);
    struct thread_group_plan group = thread_group_plan(weights, cases[_i].layout, cases[_i].seed);
    alone.on_gpu = group.on_gpu = true;
    ck_assert_uint_eq(thread_group_run(&group, &script).digest,
                      thread_group_run(&alone, &script).digest);
    generated_destroy(weights);
}
END_TEST

SUITE(shares)
{
    /* tiny-latent has experts too, so the last case is for a full run. */
    tcase_add_loop_test(tests, a_group_gives_the_logits_of_one_gpu, 0,
                        (int)rounds(COUNT_OF(cases) - 1, COUNT_OF(cases)));
}
