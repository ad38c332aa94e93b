/* test_reference_logits.c: a tiny checkpoint of each family, through the CUDA backend, against
 * transformers' float32 logits. */
#include "../model/folders.h"
#include "../model/reference_logits.h"
#include "base/macros.h"
#include "engine/seeded.h"

/* Logits have a spread of about 2. A matmul rounds its inputs to the weights' type, so BF16 weights
 * give errors of up to 0.07, and the others 0.007. */
#define BF16_MAX_ERROR 0.15
#define MAX_ERROR 0.015
/* Mixtures give up to 0.029. */
#define MIXTURE_MAX_ERROR 0.06

static const char *const names[] = {"llama3", "mistral", "qwen2", "qwen3", "gpt2"};

/* As a share of the tolerance. Closes the model. */
static double error_of(const char *name, struct model *model)
{
    struct error err;
    struct backend *backend = NULL;
    assert_ok(backend_create_cuda(0, &backend, &err), err);
    const enum layout layout = model->weights.output.layout;
    const bool mixture = model->weights.description.moe.gating.expert_count > 0;
    const double error =
        compare_with_reference(backend, name, layout_name(layout), &model->weights).max;
    backend_destroy(backend);
    model_close(model);
    if (mixture)
        return error / MIXTURE_MAX_ERROR;
    return error / (layout == LAYOUT_BF16 ? BF16_MAX_ERROR : MAX_ERROR);
}

START_TEST(logits_match)
{
    struct model *model = open_model(tiny_model(names[_i]).text, (struct model_options){0});
    ck_assert_double_le(error_of(names[_i], model), 1);
}
END_TEST

/* The references keep clear of ties between experts by less than BF16 may round, so none is left in
 * it: see test_expert_ties.c. The first two take every operation between them, and are quick. */
START_TEST(logits_of_mixtures_match)
{
    static const char *const mixtures[] = {"deepseek-v3", "granite-moe", "mixtral", "qwen3-moe"};
    static const enum recipe recipes[] = {RECIPE_Q8_0, RECIPE_Q4_0, RECIPE_F16};
    const char *name = mixtures[_i % COUNT_OF(mixtures)];
    const struct model_options options = {.quantise = true,
                                          .quant.recipe = recipes[_i / COUNT_OF(mixtures)]};
    ck_assert_double_le(error_of(name, open_model(tiny_model(name).text, options)), 1);
}
END_TEST

START_TEST(logits_of_an_fp8_checkpoint_match)
{
    const char *name = "deepseek-v3-fp8";
    struct model *model = open_model(tiny_model(name).text, (struct model_options){0});
    ck_assert_int_eq(layout_kind(model->weights.layers[0].linears[LINEAR_UP].matrix.layout),
                     LAYOUT_FP8);
    ck_assert_double_le(error_of(name, model), 1);
}
END_TEST

/* The first has column orders in its experts, and the second every GGUF type. */
static const char *const quantised[] = {
    "quantised/autogptq-mixtral", "gguf/llama",
    "quantised/gptq-act-order",   "quantised/awq-deepseek",
    "quantised/bnb-nf4-nested",   "gguf/mixtral",
};

START_TEST(logits_of_quantised_checkpoints_match)
{
    struct model *model = open_model(tiny_model(quantised[_i]).text, (struct model_options){0});
    ck_assert_double_le(error_of(quantised[_i], model), 1);
}
END_TEST

START_TEST(the_wider_tolerance_rejects_a_window_that_is_one_too_long)
{
    struct model *model = open_model(tiny_model("mistral").text, (struct model_options){0});
    ck_assert_int_eq(model->weights.output.layout, LAYOUT_BF16);
    model->weights.description.windows[0]++;
    ck_assert_double_gt(error_of("mistral", model), 1);
}
END_TEST

SUITE(reference_logits)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, logits_match, 0, COUNT_OF(names));
    tcase_add_loop_test(tests, logits_of_mixtures_match, 0, (int)rounds(2, 12));
    tcase_add_loop_test(tests, logits_of_an_fp8_checkpoint_match, 0, (int)rounds(0, 1));
    tcase_add_loop_test(tests, logits_of_quantised_checkpoints_match, 0,
                        (int)rounds(2, COUNT_OF(quantised)));
    tcase_add_test(tests, the_wider_tolerance_rejects_a_window_that_is_one_too_long);
}
