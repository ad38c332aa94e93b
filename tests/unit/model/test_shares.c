/* test_shares.c: however a model is divided among ranks, rank 0 gets the logits of the whole. */
#include <stdlib.h>

#include "base/macros.h"
#include "engine/seeded.h"
#include "model/generated.h"
#include "model/thread_group.h"
#include "support/suite.h"

enum {
    TINY_SHAPES = 5
};

static const struct self_check_script script = {
    {37, 5, 9}, .chunk_tokens = 20, .decoded_tokens = 2, .together = true, .overlapped = true};
static struct model_weights *weights;
static struct error err;

/* The generated shapes have two layers. A third makes room for a stage in the middle. */
static void make_weights(int shape, enum layout layout)
{
    assert_ok(generated_create(generated_shape_name((uint32_t)shape), layout, 7, &weights, &err),
              err);
    struct model_description *model = &weights->description;
    weights->layers[model->layer_count] = weights->layers[0];
    model->attention_scales[model->layer_count++] = model->attention_scales[0];
}

static struct thread_group_result run(uint32_t tp, uint32_t pp, uint64_t seed)
{
    const struct thread_group_plan plan =
        thread_group_plan(weights, (struct group_layout){tp, pp}, seed);
    return thread_group_run(&plan, &script);
}

/* These meet every shape, and the other layouts one each. */
static int crossed_layouts(void)
{
    return is_full_run() ? LAYOUT_SAMPLE_COUNT : LAYOUT_FP8 + 1;
}

START_TEST(every_layout_gives_the_logits_of_one_rank_with_equal_uneven_and_empty_shares)
{
    static const struct group_layout layouts[] = {{2, 1}, {3, 1}, {4, 1}, {9, 1},
                                                  {1, 2}, {1, 3}, {2, 2}, {3, 3}};
    const int crossed = crossed_layouts() * TINY_SHAPES;
    make_weights(_i % TINY_SHAPES,
                 layout_sample(_i < crossed ? _i / TINY_SHAPES : crossed_layouts() + _i - crossed));
    weights->description.kv_type = _i % KV_TYPE_COUNT;
    const uint64_t expected = run(1, 1, 0).digest;
    for (uint32_t i = 0; i < COUNT_OF(layouts); i++) {
        const uint64_t seed = (i + _i) % 2 == 0 ? 0 : i * 100 + _i;
        ck_assert_msg(run(layouts[i].tp, layouts[i].pp, seed).digest == expected,
                      "tp %u, pp %u, seed %u", layouts[i].tp, layouts[i].pp, (unsigned)seed);
    }
    generated_destroy(weights);
}
END_TEST

START_TEST(ranks_send_what_the_next_operation_needs_and_no_more)
{
    make_weights(0, LAYOUT_F16);
    const struct model_description *model = &weights->description;
    const uint64_t tokens = 37 + 5 + 9, hidden = model->hidden_size;
    ck_assert_uint_eq(run(1, 3, 0).sent_bytes, 2 * tokens * hidden * sizeof(float));
    const uint64_t layer = model->head_count * model->head_dim + 2 * hidden + model->mlp_size;
    const uint64_t half_vocab = ROUND_UP(model->vocab_size, TILE_ROWS) / 2;
    ck_assert_uint_eq(run(2, 1, 0).sent_bytes,
                      tokens * (hidden + model->layer_count * layer + half_vocab) * sizeof(float));
    generated_destroy(weights);
}
END_TEST

START_TEST(weights_that_lack_some_of_a_share_are_refused)
{
    make_weights(0, LAYOUT_Q4);
    const struct thread_group_plan plan =
        thread_group_plan(weights, (struct group_layout){2, 2}, 0);
    struct model_weights *held = calloc(2, sizeof *held);
    ck_assert_ptr_nonnull(held);
    for (uint32_t rank = 0; rank < 4; rank++) {
        assert_ok(model_weights_narrow(weights, &plan.shares[rank], &held[0], &err), err);
        assert_ok(model_weights_narrow(&held[0], &plan.shares[rank], &held[1], &err), err);
        for (uint32_t step = 1; step < 4; step++)
            assert_fails(
                model_weights_narrow(&held[0], &plan.shares[(rank + step) % 4], &held[1], &err),
                STATUS_INVALID, err, "another part of the model");
    }
    free(held);
    generated_destroy(weights);
}
END_TEST

SUITE(shares)
{
    tcase_add_loop_test(
        tests, every_layout_gives_the_logits_of_one_rank_with_equal_uneven_and_empty_shares, 0,
        (TINY_SHAPES - 1) * crossed_layouts() + LAYOUT_SAMPLE_COUNT);
    tcase_add_test(tests, ranks_send_what_the_next_operation_needs_and_no_more);
    tcase_add_test(tests, weights_that_lack_some_of_a_share_are_refused);
}
