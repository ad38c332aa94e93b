/* test_expert_shapes.c: what a mixture's config says of its sizes, against its packs. */
#include "base/macros.h"
#include "folders.h"
#include "model/load/config_shape.h"
#include "model/load/expert_source.h"
#include "model/partition.h"
#include "model/thread_group.h"
#include "shapes.h"

static const char *const names[] = {"mixtral", "qwen3-moe", "granite-moe", "deepseek-v3",
                                    "deepseek-v3-fp8"};
static const char *const quants[] = {"", "q4_0", "f32"};
static struct error err;

static uint64_t packed_expert_bytes(const char *folder, const struct model_options *options,
                                    const struct model_description *model)
{
    struct expert_id id = {0, 1};
    while (!model->moe.layers[id.layer])
        id.layer++;
    struct expert_source *source = NULL;
    struct loaded_expert *expert = NULL;
    assert_ok(expert_source_open(folder, options, &source, &err), err);
    assert_ok(expert_source_load(source, &id, 1, &expert, &err), err);
    const uint64_t bytes = loaded_expert_bytes(expert);
    loaded_expert_release(expert);
    expert_source_close(source);
    return bytes;
}

START_TEST(a_shape_weighs_what_its_packs_do_with_and_without_experts)
{
    const struct path folder = tiny_model(names[_i / COUNT_OF(quants)]);
    const char *quant = quants[_i % COUNT_OF(quants)];
    struct model_options options = {.cache_dir = "cache"};
    options.quantise = recipe_parse(quant, &options.quant.recipe, &err) == STATUS_OK;
    struct model *whole = open_model(folder.text, options);
    const struct model_description *model = &whole->config.description;
    struct model_shape shape;
    struct model_config config = whole->config;
    config.stored_layout = LAYOUT_BF16; /* The tiny configs name no type. */
    assert_ok(model_config_shape(&config, quant, &shape, &err), err);
    assert_ok(model_shape_check(&shape, &err), err);
    const struct model_share all = model_shape_whole(&shape);
    const struct model_shape pooled = model_shape_without_experts(&shape);
    const uint64_t expert_bytes = packed_expert_bytes(folder.text, &options, model);
    ck_assert_uint_eq(model_shape_weight_bytes(&shape, &all), whole->packed_bytes);
    ck_assert_uint_eq(model_shape_expert_bytes(&pooled), expert_bytes);
    ck_assert_uint_eq(model_shape_weight_bytes(&pooled, &all),
                      whole->packed_bytes - model_shape_expert_total(&pooled) * expert_bytes);

    const struct thread_group_plan plan =
        thread_group_plan(&whole->weights, (struct group_layout){2, 2}, 1 + _i);
    for (uint32_t rank = 0; rank < layout_rank_count(plan.layout); rank++) {
        options.share = &plan.shares[rank];
        options.without_experts = (rank + _i) % 2 == 0;
        struct model *part = open_model(folder.text, options);
        ck_assert_uint_eq(
            model_shape_weight_bytes(options.without_experts ? &pooled : &shape, options.share),
            part->packed_bytes);
        ck_assert_uint_eq(model_shape_block_bytes(&shape, options.share),
                          model_share_block_bytes(model, options.share));
        model_close(part);
    }
    model_close(whole);
}
END_TEST

/* Llama 1B with 64 small experts in the layers that the bits name. */
static struct model_description mixture(uint64_t layer_bits)
{
    struct model_description model = llama_description(LLAMA_1B);
    model.layer_count = 40;
    model.moe = (struct moe_description){{.expert_count = 64, .top_k = 8}, .expert_size = 1024};
    for (uint32_t layer = 0; layer < model.layer_count; layer++)
        model.moe.layers[layer] = (layer_bits >> layer & 1) != 0;
    return model;
}

START_TEST(stages_fit_wherever_the_layers_with_experts_lie)
{
    static const uint64_t patterns[] = {~UINT64_C(7), 0xFFFFF00000, 0x00FFFFF000, 0xAAAAAAAAAA};
    const struct model_description model = mixture(patterns[_i]);
    const struct model_shape shape = model_shape_of_matrices(&model, LAYOUT_Q4);
    const struct model_share whole = model_shape_whole(&shape);
    const struct group_layout layout = {1, 4};
    const uint64_t memory = model_shape_weight_bytes(&shape, &whole) / 3;
    const struct rank_capacity ranks[] = {{1, memory}, {1, memory}, {1, memory}, {1, memory}};
    struct model_share shares[COUNT_OF(ranks)];
    assert_ok(model_partition(&shape, layout, ranks, 0, shares, &err), err);
    assert_ok(model_shares_check(&model, layout, shares, &err), err);
    for (size_t rank = 0; rank < COUNT_OF(ranks); rank++)
        ck_assert_uint_le(model_shape_weight_bytes(&shape, &shares[rank]), memory);
}
END_TEST

START_TEST(a_mixture_with_an_impossible_size_is_refused)
{
    const struct model_description model = mixture(~UINT64_C(0));
    struct model_shape shape;
    uint32_t *const fields[] = {&shape.moe.expert_count, &shape.moe.top_k,
                                &shape.moe.expert_size,  &shape.moe.down_tile_bytes,
                                &shape.latent.kv_rank,   &shape.moe.layer_bits[1]};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        shape = model_shape_of_matrices(&model, LAYOUT_Q4);
        assert_ok(model_shape_check(&shape, &err), err);
        *fields[i] = UINT32_MAX;
        assert_fails(model_shape_check(&shape, &err), STATUS_INVALID, err, "out of range");
    }
}
END_TEST

SUITE(expert_shapes)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, a_shape_weighs_what_its_packs_do_with_and_without_experts, 0,
                        COUNT_OF(names) * COUNT_OF(quants));
    tcase_add_loop_test(tests, stages_fit_wherever_the_layers_with_experts_lie, 0, 4);
    tcase_add_test(tests, a_mixture_with_an_impossible_size_is_refused);
}
