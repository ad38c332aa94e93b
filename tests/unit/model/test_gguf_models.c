/* test_gguf_models.c: files by llama.cpp's tools, against transformers with the same weights. */
#include <math.h>

#include "base/macros.h"
#include "folders.h"
#include "model/load/checkpoint.h"
#include "model/load/config_shape.h"
#include "model/load/expert_source.h"
#include "model/load/parameter_count.h"
#include "model/thread_group.h"
#include "reference_logits.h"

/* As in test_reference_logits.c: the F16 KV cache's error, and that of 8-bit activations. */
#define MAX_ERROR 0.01
#define RELATIVE_RMS 0.04

static const struct {
    const char *name, *family;
} models[] = {
    {"gguf/llama", "llama"},
    {"gguf/llama-fused", "llama"},
    {"gguf/mistral-split", "llama"},
    {"gguf/qwen2", "qwen2"},
    {"gguf/qwen3", "qwen3"},
    {"gguf/gpt2", "gpt2"},
    {"gguf/mixtral", "mixtral"},
    {"gguf/mixtral-numbered", "mixtral"},
    {"gguf/qwen3-moe", "qwen3_moe"},
    {"gguf/granite-moe", "granitemoe"},
    {"gguf/deepseek-v3", "deepseek_v3"},
    {"gguf/deepseek-kv-b", "deepseek_v3"},
    {"gguf/deepseek-lite", "deepseek_v3"},
};
static const struct model_options as_stored = {.cache_dir = "cache"};
static const struct model_options as_floats = {.quantise = true, .quant.recipe = RECIPE_F32};
static const struct self_check_script script = {
    {21, 5}, .chunk_tokens = 20, .decoded_tokens = 1, .together = true};
static struct error err;

static struct difference measure(const char *name, const char *label, const struct model *model)
{
    struct backend *backend = NULL;
    assert_ok(backend_create_cpu(isa_best(), 1, &backend, &err), err);
    const struct difference result = compare_with_reference(backend, name, label, &model->weights);
    backend_destroy(backend);
    return result;
}

START_TEST(logits_match_as_stored_and_closely_as_floats)
{
    const char *name = models[_i].name;
    struct model *stored = open_model(tiny_model(name).text, as_stored);
    struct model *floats = open_model(tiny_model(name).text, as_floats);
    ck_assert_str_eq(stored->config.family, models[_i].family);
    ck_assert_double_le(measure(name, "as stored", stored).relative_rms, RELATIVE_RMS);
    ck_assert_double_le(measure(name, "as floats", floats).max, MAX_ERROR);
    model_close(floats);
    model_close(stored);
}
END_TEST

static void assert_same_values(const struct packed_matrix *a, const struct packed_matrix *b)
{
    float rows[2][256];
    ck_assert_uint_le(a->columns, COUNT_OF(rows[0]));
    ck_assert_uint_eq(a->rows, b->rows);
    for (uint32_t row = 0; row < a->rows; row++) {
        layout_unpack_row(a, row, rows[0]);
        layout_unpack_row(b, row, rows[1]);
        if (memcmp(rows[0], rows[1], a->columns * sizeof(float)) != 0)
            ck_abort_msg("row %u of a %s matrix has changed", row, layout_name(a->layout));
    }
}

START_TEST(packing_keeps_every_weight)
{
    struct model *stored = open_model(tiny_model(models[_i].name).text, as_stored);
    struct model *floats = open_model(tiny_model(models[_i].name).text, as_floats);
    const struct model_description *model = &stored->config.description;
    assert_same_values(&stored->weights.token_embedding, &floats->weights.token_embedding);
    assert_same_values(&stored->weights.output, &floats->weights.output);
    for (uint32_t layer = 0; layer < model->layer_count; layer++) {
        const struct layer_weights *a = &stored->weights.layers[layer];
        const struct layer_weights *b = &floats->weights.layers[layer];
        for (enum layer_linear i = 0; i < LAYER_LINEAR_COUNT; i++)
            assert_same_values(&a->linears[i].matrix, &b->linears[i].matrix);
        for (enum latent_matrix i = 0; i < LATENT_MATRIX_COUNT; i++)
            assert_same_values(&a->latent.matrices[i], &b->latent.matrices[i]);
        for (uint32_t e = 0; a->moe.experts != NULL && e < model->moe.gating.expert_count; e++)
            for (enum expert_matrix i = 0; i < EXPERT_MATRIX_COUNT; i++)
                assert_same_values(&a->moe.experts[e].matrices[i], &b->moe.experts[e].matrices[i]);
    }
    model_close(floats);
    model_close(stored);
}
END_TEST

static struct checkpoint *open_checkpoint(const char *name)
{
    struct checkpoint *checkpoint = NULL;
    assert_ok(checkpoint_open(tiny_model(name).text, &checkpoint, &err), err);
    return checkpoint;
}

START_TEST(one_model_has_all_twelve_quantised_types)
{
    struct checkpoint *checkpoint = open_checkpoint("gguf/llama");
    uint32_t kinds = 0;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        if (!layout_is_float(checkpoint->tensors[i].layout))
            kinds |= 1U << checkpoint->tensors[i].layout;
    ck_assert_int_eq(__builtin_popcount(kinds), 12);
    checkpoint_close(checkpoint);
}
END_TEST

/* The others are so small that the rows which pad a tile count. */
START_TEST(a_pack_is_within_a_tenth_of_its_file)
{
    const char *name = _i == 0 ? "gguf/llama" : "gguf/gpt2";
    struct checkpoint *checkpoint = open_checkpoint(name);
    struct model *model = open_model(tiny_model(name).text, as_stored);
    ck_assert_uint_le(model->packed_bytes, checkpoint->files[0].opened.st_size * 11 / 10);
    model_close(model);
    checkpoint_close(checkpoint);
}
END_TEST

static uint64_t stored_parameters(const char *name)
{
    struct checkpoint *checkpoint = open_checkpoint(name);
    uint64_t total = 0;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const struct stored_tensor *tensor = &checkpoint->tensors[i];
        uint64_t count = strcmp(tensor->name, "rope_freqs.weight") != 0;
        for (uint32_t axis = 0; axis < tensor->rank; axis++)
            count *= tensor->shape[axis];
        total += count;
    }
    checkpoint_close(checkpoint);
    return total;
}

static void check_shape(const struct model *model, const char *quant, bool pooled)
{
    struct model_shape shape;
    assert_ok(model_config_shape(&model->config, quant, &shape, &err), err);
    assert_ok(model_shape_check(&shape, &err), err);
    if (pooled)
        shape = model_shape_without_experts(&shape);
    const struct model_share all = model_shape_whole(&shape);
    const uint64_t bytes = model_shape_weight_bytes(&shape, &all);
    ck_assert_uint_ge(bytes, model->packed_bytes); /* Its means are rounded up. */
    ck_assert_uint_le(bytes, model->packed_bytes + model->packed_bytes / 1000);
}

START_TEST(the_config_alone_gives_the_sizes_and_the_parameters)
{
    const struct path path = tiny_model(models[_i].name);
    struct model *whole = open_model(path.text, as_stored);
    struct model *pooled = open_model(path.text, (struct model_options){.without_experts = true});
    struct model *rounded = open_model(
        path.text, (struct model_options){.quantise = true, .quant.recipe = RECIPE_Q8_0});
    check_shape(whole, "", false);
    check_shape(pooled, "", true);
    check_shape(rounded, "q8_0", false);
    struct parameter_count count;
    assert_ok(model_config_parameters(&whole->config, &count, &err), err);
    ck_assert_uint_eq(count.total, stored_parameters(models[_i].name));
    model_close(rounded);
    model_close(pooled);
    model_close(whole);
}
END_TEST

START_TEST(ranks_that_open_only_their_shares_give_the_logits_of_the_whole)
{
    static const struct group_layout layouts[] = {{3, 1}, {2, 2}};
    const struct path path = tiny_model(models[_i].name);
    struct model *whole = open_model(path.text, as_stored);
    struct model *parts[THREAD_GROUP_MAX_RANKS];
    struct thread_group_plan plan =
        thread_group_plan(&whole->weights, (struct group_layout){1, 1}, 0);
    const uint64_t expected = thread_group_run(&plan, &script).digest;
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        plan = thread_group_plan(&whole->weights, layouts[i], 0);
        for (uint32_t rank = 0; rank < layout_rank_count(plan.layout); rank++) {
            parts[rank] =
                open_model(path.text, (struct model_options){.share = &plan.shares[rank]});
            plan.weights[rank] = &parts[rank]->weights;
        }
        ck_assert_uint_eq(thread_group_run(&plan, &script).digest, expected);
        for (uint32_t rank = 0; rank < layout_rank_count(plan.layout); rank++)
            model_close(parts[rank]);
    }
    model_close(whole);
}
END_TEST

START_TEST(a_hosted_expert_has_the_mixed_types_of_its_file)
{
    const struct path path = tiny_model("gguf/mixtral");
    const struct expert_id ids[] = {{0, 3}, {1, 2}};
    struct model *whole = open_model(path.text, as_stored);
    struct expert_source *source = NULL;
    struct loaded_expert *experts[COUNT_OF(ids)];
    assert_ok(expert_source_open(path.text, &as_stored, &source, &err), err);
    assert_ok(expert_source_load(source, ids, COUNT_OF(ids), experts, &err), err);
    ck_assert_mem_eq(expert_source_fingerprint(source), whole->fingerprint,
                     MODEL_FINGERPRINT_BYTES);
    uint64_t bytes = 0;
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        const struct packed_matrix *own = loaded_expert_weights(experts[i])->matrices;
        const struct expert_weights *same =
            &whole->weights.layers[ids[i].layer].moe.experts[ids[i].expert];
        ck_assert(own[0].layout != own[1].layout && own[1].layout != own[2].layout);
        for (enum expert_matrix which = 0; which < EXPERT_MATRIX_COUNT; which++)
            assert_same_values(&own[which], &same->matrices[which]);
        bytes += loaded_expert_bytes(experts[i]);
        loaded_expert_release(experts[i]);
    }
    struct model_shape shape;
    assert_ok(model_config_shape(&whole->config, "", &shape, &err), err);
    ck_assert_uint_eq(model_shape_expert_bytes(&shape), bytes / COUNT_OF(ids));
    expert_source_close(source);
    model_close(whole);
}
END_TEST

static void drop_divisors(struct model_weights *weights)
{
    weights->description.rope.has_divisors = false;
}

static void drop_scaling(struct model_weights *weights)
{
    weights->description.rope.kind = ROPE_PLAIN;
}

static void default_ramp(struct model_weights *weights)
{
    weights->description.rope.beta_fast = 32;
    weights->description.rope.beta_slow = 1;
}

static void leave_bias_interleaved(struct model_weights *weights)
{
    static float stored[256];
    const uint32_t size = weights->description.head_dim;
    struct linear_weights *query = &weights->layers[0].linears[LINEAR_QUERY];
    for (uint32_t row = 0; row < query->matrix.rows; row++)
        stored[row / size * size + row % (size / 2) * 2 + row % size / (size / 2)] =
            query->bias[row];
    query->bias = stored;
}

static void swap_gate_and_up(struct model_weights *weights)
{
    static struct expert_weights swapped[MAX_EXPERTS];
    struct moe_weights *moe = &weights->layers[1].moe;
    for (uint32_t i = 0; i < weights->description.moe.gating.expert_count; i++) {
        const struct packed_matrix *own = moe->experts[i].matrices;
        swapped[i] = (struct expert_weights){{own[EXPERT_UP], own[EXPERT_GATE], own[EXPERT_DOWN]}};
    }
    moe->experts = swapped;
}

static void ignore_groups(struct model_weights *weights)
{
    weights->description.moe.gating.group_count = weights->description.moe.gating.top_groups = 0;
}

static void drop_mscale(struct model_weights *weights)
{
    struct model_description *model = &weights->description;
    model->attention_scales[0] = model->attention_scales[1] =
        1 / sqrtf((float)(model->latent.plain_dim + model->latent.rope_dim));
}

static void drop_embedding_scale(struct model_weights *weights)
{
    weights->description.embedding_scale = 0;
}

static const struct {
    const char *model, *label;
    void (*plant)(struct model_weights *weights);
} faults[] = {
    {"gguf/llama", "no RoPE divisors", drop_divisors},
    {"gguf/mistral-split", "no linear scaling", drop_scaling},
    {"gguf/qwen2", "no YaRN", drop_scaling},
    {"gguf/llama-fused", "YaRN's usual ramp", default_ramp},
    {"gguf/llama-fused", "bias interleaved", leave_bias_interleaved},
    {"gguf/mixtral", "gate for up", swap_gate_and_up},
    {"gguf/qwen3-moe", "gate for up", swap_gate_and_up},
    {"gguf/deepseek-v3", "groups ignored", ignore_groups},
    {"gguf/deepseek-v3", "no mscale", drop_mscale},
    {"gguf/granite-moe", "no embedding scale", drop_embedding_scale},
};

START_TEST(even_the_wider_tolerance_rejects_a_planted_fault)
{
    struct model *model = open_model(tiny_model(faults[_i].model).text, as_stored);
    faults[_i].plant(&model->weights);
    ck_assert_double_gt(measure(faults[_i].model, faults[_i].label, model).relative_rms,
                        RELATIVE_RMS);
    model_close(model);
}
END_TEST

SUITE(gguf_models)
{
    const int count = COUNT_OF(models);
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, logits_match_as_stored_and_closely_as_floats, 0, count);
    tcase_add_loop_test(tests, packing_keeps_every_weight, 0, count);
    tcase_add_test(tests, one_model_has_all_twelve_quantised_types);
    tcase_add_loop_test(tests, a_pack_is_within_a_tenth_of_its_file, 0, 2);
    tcase_add_loop_test(tests, the_config_alone_gives_the_sizes_and_the_parameters, 0, count);
    tcase_add_loop_test(tests, ranks_that_open_only_their_shares_give_the_logits_of_the_whole, 0,
                        count);
    tcase_add_test(tests, a_hosted_expert_has_the_mixed_types_of_its_file);
    tcase_add_loop_test(tests, even_the_wider_tolerance_rejects_a_planted_fault, 0,
                        COUNT_OF(faults));
}
