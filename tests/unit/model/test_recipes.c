/* test_recipes.c: which layout a matrix gets, by recipe, by override and by how it is stored. */
#include <stdio.h>

#include "folders.h"
#include "model/load/config_shape.h"
#include "model/quantise/overrides.h"
#include "model/quantise/rounding.h"

static const struct model_description dense = {
    .layer_count = 32, .head_count = 32, .kv_head_count = 8};
static const struct model_traits llama = {.description = &dense};
static const struct model_traits gpt2 = {&dense, true, true, true};
static struct error err;

static enum layout layout_of(struct quantisation quant, struct model_traits model,
                             enum matrix_role role, uint32_t layer, uint32_t columns)
{
    return quantisation_layout(&quant, model, (struct matrix_place){role, layer, 0}, columns);
}

static const struct {
    enum recipe recipe;
    enum matrix_role role;
    uint32_t layer;
    enum layout wide, narrow; /* At 4,096 columns, and at 576. */
} mixes[] = {
    {RECIPE_BF16, ROLE_OUTPUT, 0, LAYOUT_BF16, LAYOUT_BF16},
    {RECIPE_Q4_0, ROLE_OUTPUT, 0, LAYOUT_Q4, LAYOUT_Q4},
    {RECIPE_Q6_K, ROLE_UP, 9, LAYOUT_Q6_K, LAYOUT_Q8},
    {RECIPE_Q5_K_M, ROLE_QUERY, 0, LAYOUT_Q5_K, LAYOUT_Q5_1},
    {RECIPE_Q5_K_M, ROLE_VALUE, 31, LAYOUT_Q6_K, LAYOUT_Q8},
    {RECIPE_Q4_K_M, ROLE_DOWN, 6, LAYOUT_Q6_K, LAYOUT_Q8},
    {RECIPE_Q4_K_M, ROLE_EXPERT_DOWN, 7, LAYOUT_Q4_K, LAYOUT_Q5_0},
    {RECIPE_Q4_K_M, ROLE_EMBEDDING, 0, LAYOUT_Q4_K, LAYOUT_Q5_0},
    {RECIPE_Q3_K_M, ROLE_DOWN, 1, LAYOUT_Q5_K, LAYOUT_Q5_1},
    {RECIPE_Q3_K_M, ROLE_ATTENTION_OUT, 5, LAYOUT_Q4_K, LAYOUT_Q5_0},
    {RECIPE_Q3_K_M, ROLE_GATE, 5, LAYOUT_Q3_K, LAYOUT_IQ4_NL},
    {RECIPE_Q2_K, ROLE_KEY, 5, LAYOUT_Q2_K, LAYOUT_IQ4_NL},
    {RECIPE_Q2_K, ROLE_VALUE, 5, LAYOUT_Q4_K, LAYOUT_Q5_0},
    {RECIPE_Q2_K, ROLE_OUTPUT, 0, LAYOUT_Q6_K, LAYOUT_Q8},
};

START_TEST(a_recipe_goes_by_role_layer_and_width)
{
    struct quantisation quant = {.recipe = mixes[_i].recipe};
    const enum matrix_role role = mixes[_i].role;
    ck_assert_int_eq(layout_of(quant, llama, role, mixes[_i].layer, 4096), mixes[_i].wide);
    ck_assert_int_eq(layout_of(quant, llama, role, mixes[_i].layer, 576), mixes[_i].narrow);
    quant.for_gguf = true;
    ck_assert(layout_is_float(layout_of(quant, llama, role, mixes[_i].layer, 48)));
}
END_TEST

START_TEST(parts_of_one_tensor_or_product_share_a_layout)
{
    struct overrides overrides = {0};
    assert_ok(overrides_add(&overrides, "blk.3.ffn_up=f16,blk.3.attn_qkv=q5_0", &err), err);
    const struct quantisation quant = {.recipe = (enum recipe)_i, .overrides = &overrides};
    for (uint32_t layer = 0; layer < dense.layer_count; layer++) {
        for (enum matrix_role role = ROLE_QUERY; role < ROLE_VALUE; role++)
            ck_assert_int_eq(layout_of(quant, gpt2, role, layer, 768),
                             layout_of(quant, gpt2, ROLE_VALUE, layer, 768));
        ck_assert_int_eq(layout_of(quant, llama, ROLE_GATE, layer, 768),
                         layout_of(quant, llama, ROLE_UP, layer, 768));
    }
}
END_TEST

START_TEST(the_last_override_that_matches_counts)
{
    struct overrides overrides = {0};
    assert_ok(overrides_add(&overrides, "Attention=F16,blk.1?.attn_[kv].weight=q8_0", &err), err);
    assert_ok(overrides_add(&overrides, "blk.2.mlp=q6_k,embedding=q4_1", &err), err);
    const struct quantisation quant = {.recipe = RECIPE_Q2_K, .overrides = &overrides};
    ck_assert_int_eq(layout_of(quant, llama, ROLE_KEY, 1, 256), LAYOUT_F16);
    ck_assert_int_eq(layout_of(quant, llama, ROLE_KEY, 12, 256), LAYOUT_Q8);
    ck_assert_int_eq(layout_of(quant, llama, ROLE_QUERY, 12, 256), LAYOUT_F16);
    ck_assert_int_eq(layout_of(quant, llama, ROLE_EXPERT_UP, 2, 256), LAYOUT_Q6_K);
    ck_assert_int_eq(layout_of(quant, llama, ROLE_UP, 2, 96), LAYOUT_Q8);
    ck_assert_int_eq(layout_of(quant, llama, ROLE_UP, 22, 256), LAYOUT_Q2_K);
    ck_assert_int_eq(layout_of(quant, llama, ROLE_OUTPUT, 0, 256), LAYOUT_Q6_K);
    ck_assert_int_eq(layout_of(quant, gpt2, ROLE_OUTPUT, 0, 256), LAYOUT_Q4_1);
}
END_TEST

START_TEST(bad_names_and_overrides_are_refused)
{
    enum recipe recipe = RECIPE_F32;
    assert_ok(recipe_parse("Q4_K_M", &recipe, &err), err);
    ck_assert_int_eq(recipe, RECIPE_Q4_K_M);
    for (size_t i = 0; i < RECIPE_COUNT; i++)
        assert_fails(recipe_parse("q4_k", &recipe, &err), STATUS_INVALID, err, recipe_names[i]);

    struct overrides overrides = {0};
    assert_fails(overrides_add(&overrides, "mlp", &err), STATUS_INVALID, err, "PATTERN=TYPE");
    assert_fails(overrides_add(&overrides, "=f16", &err), STATUS_INVALID, err, "PATTERN=TYPE");
    assert_fails(overrides_add(&overrides, "mlp=nf4", &err), STATUS_INVALID, err, "iq4_nl");
    char text[OVERRIDE_PATTERN_BYTES + 8];
    snprintf(text, sizeof text, "%0*d=f16", OVERRIDE_PATTERN_BYTES, 0);
    assert_fails(overrides_add(&overrides, text, &err), STATUS_INVALID, err, "63 characters");
    while (overrides.count < MAX_OVERRIDES)
        assert_ok(overrides_add(&overrides, "mlp=f16", &err), err);
    assert_fails(overrides_add(&overrides, "mlp=f16", &err), STATUS_INVALID, err, "more than 64");

    overrides.count = 1;
    assert_ok(overrides_add(&overrides, "experts=q8_0", &err), err);
    const struct model_options options = {
        true, {RECIPE_Q4_0, .overrides = &overrides}, .cache_dir = "cache"};
    struct model *model = NULL;
    assert_fails(model_open(tiny_model("llama3").text, &options, &model, &err), STATUS_INVALID, err,
                 "'experts' matches no matrix");
}
END_TEST

START_TEST(a_quantised_matrix_is_rounded_again_only_to_save_space)
{
    const enum layout gptq =
        layout_with(LAYOUT_INT4, (struct layout_parameters){128, LAYOUT_F16, true});
    const struct {
        struct quantisation quant;
        enum layout stored, packed;
    } cases[] = {
        {{.recipe = RECIPE_Q4_K_M}, LAYOUT_Q8, LAYOUT_Q4_K},
        {{.recipe = RECIPE_Q4_K_M}, LAYOUT_Q4, LAYOUT_Q4},
        {{.recipe = RECIPE_Q8_0}, LAYOUT_Q3_K, LAYOUT_Q3_K},
        {{.recipe = RECIPE_F16}, LAYOUT_Q3_K, LAYOUT_F16},
        {{.recipe = RECIPE_Q8_0}, gptq, gptq},
        {{.recipe = RECIPE_Q8_0, .for_gguf = true}, gptq, LAYOUT_Q8},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        ck_assert_int_eq(quantisation_layout_from(&cases[i].quant, llama,
                                                  (struct matrix_place){.role = ROLE_UP}, 1024,
                                                  cases[i].stored),
                         cases[i].packed);
}
END_TEST

/* A shape has one layer's mean, rounded up, where the layers differ. */
START_TEST(the_config_gives_the_size_of_a_recipes_pack)
{
    static const char *const names[] = {"llama3", "granite-moe", "gpt2", "deepseek-v3"};
    const enum recipe recipe = RECIPE_Q5_K_M + _i % 2 * (RECIPE_Q2_K - RECIPE_Q5_K_M);
    struct model *model = open_model(tiny_model(names[_i / 2]).text,
                                     (struct model_options){true, .quant.recipe = recipe});
    struct model_shape shape;
    model->config.stored_layout = LAYOUT_BF16; /* Of the routers: the tiny configs name no type. */
    assert_ok(model_config_shape(&model->config, recipe_names[recipe], &shape, &err), err);
    const struct model_share whole = model_shape_whole(&shape);
    ck_assert_double_eq_tol((double)model_shape_weight_bytes(&shape, &whole),
                            (double)model->packed_bytes, 32);
    model_close(model);
}
END_TEST

START_TEST(the_norm_before_a_matrix_weighs_its_columns)
{
    enum {
        COLUMNS = 64
    };
    struct model *exact = open_model(tiny_model("llama3").text, (struct model_options){0});
    struct model *packed = open_model(tiny_model("llama3").text,
                                      (struct model_options){true, .quant.recipe = RECIPE_Q2_K});
    const struct layer_weights *layer = &exact->weights.layers[1];
    float row[COLUMNS], squares[COLUMNS], expected[COLUMNS], found[COLUMNS];
    memcpy(squares, layer->norms[NORM_MLP].weight, sizeof squares);
    const struct input_moments guess = {COLUMNS, 1, squares};
    ck_assert(moments_guess_from_norm(&guess, (float[COLUMNS]){0}));
    _Alignas(MATRIX_ALIGNMENT) uint8_t tile[TILE_ROWS * COLUMNS];
    layout_unpack_row(&layer->linears[LINEAR_UP].matrix, 40, row);
    ck_assert(
        rounding_pack_tile(&(struct rounding_job){LAYOUT_IQ4_NL, row, 1, COLUMNS, &guess, tile}));
    layout_unpack_columns(LAYOUT_IQ4_NL, tile, 0, 0, COLUMNS, expected);
    layout_unpack_row(&packed->weights.layers[1].linears[LINEAR_UP].matrix, 40, found);
    ck_assert_mem_eq(found, expected, sizeof found);

    memset(squares, 0, sizeof squares);
    ck_assert(!moments_guess_from_norm(&guess, (float[COLUMNS]){0}));
    model_close(packed);
    model_close(exact);
}
END_TEST

SUITE(recipes)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, a_recipe_goes_by_role_layer_and_width, 0, COUNT_OF(mixes));
    tcase_add_loop_test(tests, parts_of_one_tensor_or_product_share_a_layout, 0, RECIPE_COUNT);
    tcase_add_test(tests, the_last_override_that_matches_counts);
    tcase_add_test(tests, bad_names_and_overrides_are_refused);
    tcase_add_test(tests, a_quantised_matrix_is_rounded_again_only_to_save_space);
    tcase_add_loop_test(tests, the_config_gives_the_size_of_a_recipes_pack, 0, 8);
    tcase_add_test(tests, the_norm_before_a_matrix_weighs_its_columns);
}
