/* test_reference_logits.c: each tiny checkpoint against transformers' float32 logits. */
#include <math.h>

#include "base/macros.h"
#include "folders.h"
#include "reference_logits.h"

/* Logits have a spread of about 2. Unquantised, nearly all the error is the F16 KV cache's. */
#define MAX_ERROR 0.01
#define Q8_RELATIVE_RMS 0.04
#define Q4_RELATIVE_RMS 0.4

static const char *const names[] = {"llama", "llama3", "llama-linear", "llama-yarn", "mistral",
                                    "qwen2", "qwen3",  "gpt2",         "gpt2-bare"};
/* Their tokens are clear of near-ties in routing: see tests/reference/make_tiny_mixtures.py. */
static const char *const mixtures[] = {"mixtral", "qwen3-moe", "granite-moe", "deepseek-v3",
                                       "deepseek-v3-fp8"};

static struct difference measure(const char *name, const char *label,
                                 const struct model_weights *weights)
{
    struct error err;
    struct backend *backend = NULL;
    assert_ok(backend_create_cpu(isa_best(), 1, &backend, &err), err);
    const struct difference difference = compare_with_reference(backend, name, label, weights);
    backend_destroy(backend);
    return difference;
}

static struct model *open_unquantised(const char *name)
{
    return open_model(tiny_model(name).text, (struct model_options){0});
}

START_TEST(unquantised_logits_match)
{
    struct model *model = open_unquantised(names[_i]);
    ck_assert_double_le(measure(names[_i], "unquantised", &model->weights).max, MAX_ERROR);
    model_close(model);
}
END_TEST

static void check_quantised(const char *name, enum recipe recipe, double tolerance)
{
    struct model *model = open_model(
        tiny_model(name).text, (struct model_options){.quantise = true, .quant.recipe = recipe});
    ck_assert_double_le(measure(name, recipe_names[recipe], &model->weights).relative_rms,
                        tolerance);
    model_close(model);
}

START_TEST(quantised_logits_are_near)
{
    check_quantised(names[_i], RECIPE_Q8_0, Q8_RELATIVE_RMS);
    check_quantised(names[_i], RECIPE_Q4_0, Q4_RELATIVE_RMS);
}
END_TEST

START_TEST(mixtures_match_unquantised)
{
    struct model *model = open_unquantised(mixtures[_i]);
    ck_assert_double_le(measure(mixtures[_i], "unquantised", &model->weights).max, MAX_ERROR);
    model_close(model);
}
END_TEST

/* Only the 8-bit activations differ then, so four bits get the tolerance of eight. */
START_TEST(mixtures_match_transformers_on_the_same_quantised_weights)
{
    check_quantised(mixtures[_i], RECIPE_Q8_0, Q8_RELATIVE_RMS);
    check_quantised(mixtures[_i], RECIPE_Q4_0, Q8_RELATIVE_RMS);
}
END_TEST

static void raise_rope_base(struct model_weights *weights)
{
    weights->description.rope.theta *= 1.01;
}

static void shift_windows(struct model_weights *weights, int shift)
{
    for (uint32_t layer = 0; layer < weights->description.layer_count; layer++)
        if (weights->description.windows[layer] != 0)
            weights->description.windows[layer] += shift;
}

static void widen_window(struct model_weights *weights)
{
    shift_windows(weights, 1);
}

static void narrow_window(struct model_weights *weights)
{
    shift_windows(weights, -1);
}

static void drop_query_bias(struct model_weights *weights)
{
    weights->layers[1].linears[LINEAR_QUERY].bias = NULL;
}

static void drop_mlp_bias(struct model_weights *weights)
{
    weights->layers[1].linears[LINEAR_UP].bias = NULL;
}

static const struct fault {
    const char *model, *label;
    void (*plant)(struct model_weights *weights);
} faults[] = {
    {"llama", "RoPE base + 1%", raise_rope_base},
    {"llama3", "RoPE base + 1%", raise_rope_base},
    {"llama-linear", "RoPE base + 1%", raise_rope_base},
    {"llama-yarn", "RoPE base + 1%", raise_rope_base},
    {"mistral", "RoPE base + 1%", raise_rope_base},
    {"qwen2", "RoPE base + 1%", raise_rope_base},
    {"qwen3", "RoPE base + 1%", raise_rope_base},
    {"mistral", "window + 1", widen_window},
    {"mistral", "window - 1", narrow_window},
    {"qwen2", "window + 1", widen_window},
    {"qwen2", "window - 1", narrow_window},
    {"qwen3", "window + 1", widen_window},
    {"qwen3", "window - 1", narrow_window},
    {"mixtral", "window + 1", widen_window},
    {"qwen3-moe", "window + 1", widen_window},
    {"deepseek-v3", "RoPE base + 1%", raise_rope_base},
    {"llama-linear", "no query bias", drop_query_bias},
    {"llama-linear", "no MLP bias", drop_mlp_bias},
    {"qwen2", "no query bias", drop_query_bias},
    {"gpt2", "no query bias", drop_query_bias},
    {"gpt2-bare", "no MLP bias", drop_mlp_bias},
};

START_TEST(tolerance_rejects_a_planted_fault)
{
    struct model *model = open_unquantised(faults[_i].model);
    faults[_i].plant(&model->weights);
    ck_assert_double_gt(measure(faults[_i].model, faults[_i].label, &model->weights).max,
                        MAX_ERROR);
    model_close(model);
}
END_TEST

static void flip_normalising(struct model_weights *weights)
{
    weights->description.moe.gating.normalise = !weights->description.moe.gating.normalise;
}

static void swap_gating_kind(struct model_weights *weights)
{
    struct gating *gating = &weights->description.moe.gating;
    gating->kind = gating->kind == GATING_SOFTMAX ? GATING_SIGMOID : GATING_SOFTMAX;
}

static void route_to_one_less(struct model_weights *weights)
{
    weights->description.moe.gating.top_k--;
}

static void drop_routed_scale(struct model_weights *weights)
{
    weights->description.moe.gating.scale = 1;
}

static void ignore_groups(struct model_weights *weights)
{
    weights->description.moe.gating.group_count = weights->description.moe.gating.top_groups = 0;
}

static void drop_router_bias(struct model_weights *weights)
{
    weights->layers[1].moe.router_bias = weights->layers[2].moe.router_bias = NULL;
}

static void swap_two_experts(struct model_weights *weights)
{
    static struct expert_weights swapped[MAX_EXPERTS];
    struct moe_weights *moe = &weights->layers[weights->description.layer_count - 1].moe;
    memcpy(swapped, moe->experts, weights->description.moe.gating.expert_count * sizeof *swapped);
    swapped[0] = moe->experts[1];
    swapped[1] = moe->experts[0];
    moe->experts = swapped;
}

static void drop_shared_experts(struct model_weights *weights)
{
    weights->description.moe.shared_size = 0;
}

static void drop_embedding_scale(struct model_weights *weights)
{
    weights->description.embedding_scale = 0;
}

static void drop_mscale(struct model_weights *weights)
{
    struct model_description *model = &weights->description;
    for (uint32_t layer = 0; layer < model->layer_count; layer++)
        model->attention_scales[layer] =
            1 / sqrtf((float)(model->latent.plain_dim + model->latent.rope_dim));
}

static const struct fault mixture_faults[] = {
    {"mixtral", "not normalised", flip_normalising},
    {"granite-moe", "not normalised", flip_normalising},
    {"deepseek-v3", "not normalised", flip_normalising},
    {"qwen3-moe", "normalised", flip_normalising},
    {"deepseek-v3-fp8", "normalised", flip_normalising},
    {"mixtral", "sigmoid", swap_gating_kind},
    {"granite-moe", "sigmoid", swap_gating_kind},
    {"deepseek-v3", "softmax", swap_gating_kind},
    {"qwen3-moe", "top-k - 1", route_to_one_less},
    {"deepseek-v3", "top-k - 1", route_to_one_less},
    {"mixtral", "two experts swapped", swap_two_experts},
    {"deepseek-v3", "no routed scale", drop_routed_scale},
    {"deepseek-v3", "groups ignored", ignore_groups},
    {"deepseek-v3", "no router bias", drop_router_bias},
    {"deepseek-v3-fp8", "no router bias", drop_router_bias},
    {"deepseek-v3", "no shared experts", drop_shared_experts},
    {"deepseek-v3", "no mscale", drop_mscale},
    {"granite-moe", "no embedding scale", drop_embedding_scale},
};

START_TEST(both_tolerances_reject_a_fault_planted_in_a_mixture)
{
    const struct fault *fault = &mixture_faults[_i];
    struct model *exact = open_unquantised(fault->model);
    struct model *small =
        open_model(tiny_model(fault->model).text,
                   (struct model_options){.quantise = true, .quant.recipe = RECIPE_Q4_0});
    fault->plant(&exact->weights);
    fault->plant(&small->weights);
    ck_assert_double_gt(measure(fault->model, fault->label, &exact->weights).max, MAX_ERROR);
    ck_assert_double_gt(measure(fault->model, "  the same at q4_0", &small->weights).relative_rms,
                        Q8_RELATIVE_RMS);
    model_close(small);
    model_close(exact);
}
END_TEST

SUITE(reference_logits)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, unquantised_logits_match, 0, COUNT_OF(names));
    tcase_add_loop_test(tests, quantised_logits_are_near, 0, COUNT_OF(names));
    tcase_add_loop_test(tests, tolerance_rejects_a_planted_fault, 0, COUNT_OF(faults));
    tcase_add_loop_test(tests, mixtures_match_unquantised, 0, COUNT_OF(mixtures));
    tcase_add_loop_test(tests, mixtures_match_transformers_on_the_same_quantised_weights, 0,
                        COUNT_OF(mixtures));
    tcase_add_loop_test(tests, both_tolerances_reject_a_fault_planted_in_a_mixture, 0,
                        COUNT_OF(mixture_faults));
}
