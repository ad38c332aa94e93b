/* test_config.c: config.json and generation_config.json. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/macros.h"
#include "folders.h"

#define LLAMA(keys) "{'model_type': 'llama', " keys "}"
#define QWEN2(keys) "{'model_type': 'qwen2', 'num_hidden_layers': 3, " keys "}"
#define QWEN3_MOE(keys) "{'model_type': 'qwen3_moe', 'num_hidden_layers': 6, " keys "}"
#define DEEPSEEK(keys) "{'model_type': 'deepseek_v3', " keys "}"
#define FP8(keys) LLAMA("'quantization_config': {'quant_method': 'fp8', " keys "}")
#define GPT2(keys) "{'model_type': 'gpt2', " keys "}"

/* Apostrophes stand for quotation marks. */
static void write_json(const char *path, const char *text)
{
    char *copy = strdup(text);
    for (char *c = copy; *c != '\0'; c++)
        *c = *c == '\'' ? '"' : *c;
    write_text(path, copy);
    free(copy);
}

static struct model_config read_config(const char *text)
{
    struct model_config config;
    struct error err;
    write_json("config.json", text);
    assert_ok(model_config_read(".", &config, &err), err);
    return config;
}

static const struct {
    const char *config;
    uint32_t vocab, context, layers, hidden, mlp, kv_heads, head_dim, window, end_tokens;
    bool tied, qkv_bias;
} defaults[] = {
    {"{'model_type': 'llama'}", 32000, 2048, 32, 4096, 11008, 32, 128, 0, 1, false, false},
    {"{'model_type': 'mistral'}", 32000, 131072, 32, 4096, 14336, 8, 128, 4096, 1, false, false},
    {"{'model_type': 'mistral', 'sliding_window': null, 'num_key_value_heads': null}", 32000,
     131072, 32, 4096, 14336, 32, 128, 0, 1, false, false},
    {"{'model_type': 'qwen2'}", 151936, 32768, 32, 4096, 22016, 32, 128, 0, 0, false, true},
    {"{'model_type': 'qwen3', 'hidden_size': 1024.0}", 151936, 32768, 32, 1024, 22016, 32, 128, 0,
     0, false, false},
    {"{'model_type': 'gpt2'}", 50257, 1024, 12, 768, 3072, 12, 64, 0, 1, true, true},
    {"\xef\xbb\xbf{\r\n'model_type': 'gpt2',\r\n'hidden_size': 96, 'n_inner': null}\r\n", 50257,
     1024, 12, 96, 384, 12, 8, 0, 1, true, true},
    {"{'model_type': 'mixtral'}", 32000, 131072, 32, 4096, 14336, 8, 128, 0, 1, false, false},
    {"{'model_type': 'qwen3_moe'}", 151936, 32768, 24, 2048, 768, 4, 64, 0, 0, false, false},
    {"{'model_type': 'granitemoe'}", 32000, 2048, 32, 4096, 11008, 32, 128, 0, 1, false, false},
    {"{'model_type': 'deepseek_v3'}", 129280, 4096, 61, 7168, 18432, 1, 128, 0, 1, false, false},
};

START_TEST(absent_keys_take_transformers_defaults)
{
    struct model_config config = read_config(defaults[_i].config);
    const struct model_description *model = &config.description;
    ck_assert_uint_eq(model->vocab_size, defaults[_i].vocab);
    ck_assert_uint_eq(model->max_context, defaults[_i].context);
    ck_assert_uint_eq(model->layer_count, defaults[_i].layers);
    ck_assert_uint_eq(model->hidden_size, defaults[_i].hidden);
    ck_assert_uint_eq(model->mlp_size, defaults[_i].mlp);
    ck_assert_uint_eq(model->kv_head_count, defaults[_i].kv_heads);
    ck_assert_uint_eq(model->head_dim, defaults[_i].head_dim);
    ck_assert_uint_eq(model->windows[model->layer_count - 1], defaults[_i].window);
    ck_assert_uint_eq(config.end_token_count, defaults[_i].end_tokens);
    ck_assert(config.tied_embeddings == defaults[_i].tied);
    ck_assert(config.qkv_bias == defaults[_i].qkv_bias);
}
END_TEST

#define YARN "'factor': 4, 'original_max_position_embeddings': 2048"
static const char *const yarn_spellings[] = {
    LLAMA("'rope_theta': 5e5, 'rope_scaling': {'type': 'yarn', " YARN "}"),
    LLAMA("'rope_theta': 500000, 'rope_scaling': {'rope_type': 'yarn', 'factor': 4}"),
    LLAMA("'rope_scaling': {}, 'rope_theta': 7, "
          "'rope_parameters': {'rope_type': 'yarn', 'rope_theta': 5e5, 'beta_fast': 0, " YARN "}"),
    LLAMA("'rope_parameters': {'full_attention': {'type': 'yarn', 'rope_theta': 5e5, " YARN "}}"),
    LLAMA("'max_position_embeddings': 8192, 'original_max_position_embeddings': 2048, "
          "'rope_theta': 5e5, 'rope_scaling': {'type': 'yarn', 'factor': null, 'mscale': 3}"),
};

START_TEST(rope_spellings_agree)
{
    struct model_description model = read_config(yarn_spellings[_i]).description;
    ck_assert_int_eq(model.rope.kind, ROPE_YARN);
    ck_assert_double_eq(model.rope.theta, 5e5);
    ck_assert_double_eq(model.rope.factor, 4);
    ck_assert_uint_eq(model.rope.original_context, 2048);
    ck_assert_double_eq(model.rope.beta_fast, 32);
    ck_assert_double_eq(model.rope.beta_slow, 1);
    ck_assert_double_eq_tol(model.rope.attention_factor, 1 + 0.1 * log(4), 1e-12);
    ck_assert(model.rope.truncate);
    ck_assert_uint_eq(model.max_context, 8192);
}
END_TEST

START_TEST(stated_attention_factor_wins_over_mscale)
{
    struct model_config config =
        read_config(LLAMA("'rope_scaling': {'type': 'yarn', 'attention_factor': 1.5, 'mscale': 2, "
                          "'mscale_all_dim': 1, " YARN "}"));
    ck_assert_double_eq(config.description.rope.attention_factor, 1.5);
}
END_TEST

#define WINDOW "'use_sliding_window': true, 'sliding_window': 9, "
static const struct {
    const char *config;
    uint32_t windows[3];
} windowed[] = {
    {QWEN2("'sliding_window': 9, 'max_window_layers': 0"), {0, 0, 0}},
    {QWEN2(WINDOW "'max_window_layers': 1"), {0, 9, 9}},
    {QWEN2(WINDOW "'max_window_layers': 70"), {0, 0, 0}},
    {QWEN2(WINDOW "'max_window_layers': 1, "
                  "'layer_types': ['sliding_attention', 'full_attention', 'sliding_attention']"),
     {9, 0, 9}},
};

START_TEST(qwen_windows_apply_to_the_right_layers)
{
    struct model_config config = read_config(windowed[_i].config);
    ck_assert_mem_eq(config.description.windows, windowed[_i].windows, sizeof windowed[_i].windows);
}
END_TEST

static const struct {
    const char *config;
    const char *layers; /* E for one with experts. */
    uint32_t mlp, expert, shared;
    struct gating gating;
} mixtures[] = {
    {"{'model_type': 'mixtral', 'num_hidden_layers': 2, 'num_experts': 4}",
     "EE",
     14336,
     14336,
     0,
     {GATING_SOFTMAX, 4, 2, 0, 0, true, 1}},
    {QWEN3_MOE("'decoder_sparse_step': 2, 'mlp_only_layers': [3, 99], 'num_local_experts': 16"),
     ".E...E",
     6144,
     768,
     0,
     {GATING_SOFTMAX, 16, 8, 0, 0, false, 1}},
    {QWEN3_MOE("'norm_topk_prob': true"),
     "EEEEEE",
     768,
     768,
     0,
     {GATING_SOFTMAX, 128, 8, 0, 0, true, 1}},
    {QWEN3_MOE("'decoder_sparse_step': 7"), "......", 6144, 0, 0, {0}},
    {DEEPSEEK("'num_hidden_layers': 5"),
     "...EE",
     18432,
     2048,
     2048,
     {GATING_SIGMOID, 256, 8, 8, 4, true, 2.5F}},
    {DEEPSEEK("'num_hidden_layers': 2, 'first_k_dense_replace': 0, 'n_shared_experts': null, "
              "'n_group': 1, 'topk_group': 1, 'norm_topk_prob': null"),
     "EE",
     2048,
     2048,
     0,
     {GATING_SIGMOID, 256, 8, 0, 0, false, 2.5F}},
};

START_TEST(experts_are_where_transformers_puts_them)
{
    const struct model_description model = read_config(mixtures[_i].config).description;
    const struct gating *gating = &model.moe.gating, *expected = &mixtures[_i].gating;
    ck_assert_uint_eq(model.layer_count, strlen(mixtures[_i].layers));
    for (uint32_t layer = 0; layer < model.layer_count; layer++)
        ck_assert(model.moe.layers[layer] == (mixtures[_i].layers[layer] == 'E'));
    ck_assert_uint_eq(model.mlp_size, mixtures[_i].mlp);
    ck_assert_uint_eq(model.moe.expert_size, mixtures[_i].expert);
    ck_assert_uint_eq(model.moe.shared_size, mixtures[_i].shared);
    ck_assert_mem_eq(gating, expected, offsetof(struct gating, normalise));
    ck_assert(gating->normalise == expected->normalise);
    ck_assert_float_eq(gating->scale, expected->scale);
}
END_TEST

static const struct {
    const char *generation; /* NULL for no file. */
    struct sampling_defaults sampling;
    uint32_t end_token_count, last_end_token;
} generations[] = {
    {NULL, {0.5F, 7, 1, 0, 1}, 1, 11},
    {"{}", {0, 0, 1, 0, 1}, 1, 11},
    {"{'do_sample': true, 'eos_token_id': 5}", {1, 50, 1, 0, 1}, 1, 5},
    {"{'do_sample': true, 'temperature': 0.75, 'top_k': 0, 'top_p': 0.5, 'min_p': 0.25, "
     "'repetition_penalty': 1.5, 'eos_token_id': [5, -1, 32000, 31999]}",
     {0.75F, 0, 0.5F, 0.25F, 1.5F},
     2,
     31999},
    {"{'temperature': 0.75, 'top_k': 20, 'repetition_penalty': 1.5}", {0, 0, 1, 0, 1.5F}, 1, 11},
};

START_TEST(generation_settings_follow_transformers)
{
    if (generations[_i].generation != NULL)
        write_json("generation_config.json", generations[_i].generation);
    struct model_config config =
        read_config(LLAMA("'eos_token_id': 11, 'do_sample': true, 'temperature': 0.5, 'top_k': 7"));
    ck_assert_mem_eq(&config.sampling, &generations[_i].sampling, sizeof config.sampling);
    ck_assert_uint_eq(config.end_token_count, generations[_i].end_token_count);
    ck_assert_uint_eq(config.end_tokens[config.end_token_count - 1],
                      generations[_i].last_end_token);
}
END_TEST

#define EIGHT_IDS "1, 2, 3, 4, 5, 6, 7, 8, "
static const struct {
    const char *config;
    enum status status;
    const char *cause;
} refusals[] = {
    {"{'model_type': 'llama',", STATUS_INVALID, "not valid JSON"},
    {"{}", STATUS_INVALID, "model_type"},
    {"{'model_type': 'mamba'}", STATUS_UNSUPPORTED, "\"mamba\" is not supported; these are: llama"},
    {LLAMA("'architectures': ['LlamaForTokenClassification']"), STATUS_UNSUPPORTED, "LlamaForTok"},
    {LLAMA("'quantization_config': {'quant_method': 'aqlm'}"), STATUS_UNSUPPORTED, "aqlm"},
    {LLAMA("'hidden_act': 'relu2'"), STATUS_UNSUPPORTED, "relu2"},
    {GPT2("'activation_function': 'gelu'"), STATUS_UNSUPPORTED, "\"gelu\""},
    {GPT2("'add_cross_attention': true"), STATUS_UNSUPPORTED, "add_cross_attention"},
    {GPT2("'n_head': 7"), STATUS_INVALID, "must divide"},
    {LLAMA("'rope_scaling': {'type': 'dynamic', 'factor': 2}"), STATUS_UNSUPPORTED, "dynamic"},
    {LLAMA("'rope_parameters': {'rope_type': 'longrope'}"), STATUS_UNSUPPORTED, "longrope"},
    {LLAMA("'partial_rotary_factor': 0.5"), STATUS_UNSUPPORTED, "partial_rotary_factor"},
    {LLAMA("'rope_parameters': {'partial_rotary_factor': 0.5}"), STATUS_UNSUPPORTED, "partial"},
    {LLAMA("'rope_parameters': {'full_attention': {'rope_theta': 9}, 'sliding_attention': {}}"),
     STATUS_UNSUPPORTED, "differ by layer type"},
    {LLAMA("'rope_scaling': 'yarn'"), STATUS_INVALID, "must be an object"},
    {LLAMA("'rope_scaling': {'type': 'linear'}"), STATUS_INVALID, "needs \"factor\""},
    {LLAMA("'rope_scaling': {'type': 'linear', 'factor': 0.5}"), STATUS_INVALID, "at least 1"},
    {LLAMA("'rope_scaling': {'type': 'llama3', 'factor': 8, 'low_freq_factor': 4, "
           "'high_freq_factor': 4}"),
     STATUS_INVALID, "high_freq_factor"},
    {LLAMA("'rope_theta': 1"), STATUS_INVALID, "rope_theta"},
    {LLAMA("'rope_theta': NaN"), STATUS_INVALID, "rope_theta"},
    {LLAMA("'rms_norm_eps': -1e-5"), STATUS_INVALID, "rms_norm_eps"},
    {LLAMA("'vocab_size': 4294967297"), STATUS_INVALID, "vocab_size"},
    {LLAMA("'hidden_size': '4096'"), STATUS_INVALID, "hidden_size"},
    {LLAMA("'num_hidden_layers': 257"), STATUS_INVALID, "from 1 to 256"},
    {LLAMA("'num_attention_heads': 0"), STATUS_INVALID, "num_attention_heads"},
    {LLAMA("'num_key_value_heads': 5"), STATUS_INVALID, "must divide"},
    {LLAMA("'head_dim': 512"), STATUS_UNSUPPORTED, "head size of 512"},
    {LLAMA("'hidden_size': 8"), STATUS_UNSUPPORTED, "head size of 0"},
    {LLAMA("'head_dim': 63"), STATUS_INVALID, "even"},
    {LLAMA("'eos_token_id': '</s>'"), STATUS_INVALID, "eos_token_id"},
    {LLAMA("'eos_token_id': [" EIGHT_IDS EIGHT_IDS EIGHT_IDS EIGHT_IDS "9]"), STATUS_INVALID,
     "at most 32"},
    {LLAMA("'do_sample': true, 'top_p': 1.5"), STATUS_INVALID, "top_p"},
    {"{'model_type': 'mistral', 'layer_types': []}", STATUS_UNSUPPORTED, "layer_types"},
    {QWEN2("'layer_types': ['full_attention']"), STATUS_INVALID, "all 3 layers"},
    {QWEN2("'layer_types': ['linear_attention', 1, 1]"), STATUS_UNSUPPORTED, "linear_attention"},
    {QWEN2("'layer_types': ['full_attention', 1, 1]"), STATUS_INVALID, "must hold text"},
    {QWEN2("'layer_types': ['sliding_attention', 1, 1]"), STATUS_INVALID, "use_sliding_window"},
    {QWEN3_MOE("'num_experts': 4"), STATUS_INVALID, "(8) must not exceed \"num_experts\" (4)"},
    {QWEN3_MOE("'num_experts': 1025"), STATUS_INVALID, "from 1 to 1024"},
    {QWEN3_MOE("'num_experts_per_tok': 33"), STATUS_INVALID, "from 1 to 32"},
    {QWEN3_MOE("'decoder_sparse_step': 0"), STATUS_INVALID, "decoder_sparse_step"},
    {QWEN3_MOE("'mlp_only_layers': ['0']"), STATUS_INVALID, "list of integers"},
    {"{'model_type': 'granitemoe', 'residual_multiplier': 1e30}", STATUS_INVALID, "too far"},
    {DEEPSEEK("'scoring_func': 'softmax'"), STATUS_UNSUPPORTED, "sigmoid is"},
    {DEEPSEEK("'topk_method': 'greedy'"), STATUS_UNSUPPORTED, "noaux_tc is"},
    {DEEPSEEK("'moe_layer_freq': 2"), STATUS_UNSUPPORTED, "moe_layer_freq"},
    {DEEPSEEK("'attention_bias': true"), STATUS_UNSUPPORTED, "attention_bias"},
    {DEEPSEEK("'kv_lora_rank': 1024"), STATUS_UNSUPPORTED, "up to 512"},
    {DEEPSEEK("'v_head_dim': 48"), STATUS_UNSUPPORTED, "multiple of 32"},
    {DEEPSEEK("'qk_rope_head_dim': 7"), STATUS_UNSUPPORTED, "multiple of 2"},
    {DEEPSEEK("'n_group': 7"), STATUS_INVALID, "must divide the 256 experts"},
    {DEEPSEEK("'n_group': 256"), STATUS_INVALID, "two or more"},
    {DEEPSEEK("'topk_group': 9"), STATUS_INVALID, "must not exceed"},
    {DEEPSEEK("'n_group': 128, 'topk_group': 3"), STATUS_INVALID, "leaves 6 experts"},
    {FP8("'fmt': 'e5m2'"), STATUS_UNSUPPORTED, "e4m3 is"},
    {FP8("'activation_scheme': 'learnt'"), STATUS_UNSUPPORTED, "dynamic, static are"},
    {FP8("'weight_block_size': [128]"), STATUS_INVALID, "[rows, columns]"},
    {FP8("'weight_block_size': [128, 0]"), STATUS_INVALID, "[rows, columns]"},
};

START_TEST(bad_config_is_refused_by_name)
{
    struct model_config config;
    struct error err;
    write_json("config.json", refusals[_i].config);
    ck_assert_int_eq(model_config_read(".", &config, &err), refusals[_i].status);
    assert_mentions(err, refusals[_i].cause);
    assert_mentions(err, "config.json");
}
END_TEST

START_TEST(missing_config_and_broken_generation_config_are_named)
{
    struct model_config config;
    struct error err;
    ck_assert_int_eq(model_config_read(".", &config, &err), STATUS_NOT_FOUND);
    assert_mentions(err, "no config.json");
    write_json("config.json", "{'model_type': 'llama'}");
    write_json("generation_config.json", "{'do_sample': 'yes'}");
    ck_assert_int_eq(model_config_read(".", &config, &err), STATUS_INVALID);
    assert_mentions(err, "generation_config.json: \"do_sample\"");
}
END_TEST

static const struct {
    const char *file;
    const char *refused; /* The architecture, where it is not supported. */
    uint32_t layers, kv_heads, head_dim, context, end_tokens;
    enum rope_kind rope;
    double theta, factor;
} published[] = {
    {"llama-3-8b.neuron.json", NULL, 32, 8, 128, 8192, 1, ROPE_PLAIN, 5e5, 0},
    {"llama-3.1-70b-instruct.json", NULL, 80, 8, 128, 131072, 3, ROPE_LLAMA3, 5e5, 8},
    {"llama-3.2-1b.json", NULL, 16, 8, 64, 131072, 1, ROPE_LLAMA3, 5e5, 32},
    {"qwen2.5-7b-instruct.json", NULL, 28, 4, 128, 32768, 1, ROPE_PLAIN, 1e6, 0},
    {"deepseek-v3.json", NULL, 61, 1, 128, 163840, 1, ROPE_YARN, 1e4, 40},
    {"glm-5.json", .refused = "glm_moe_dsa"},
    {"kimi-k2.5.json", .refused = "kimi_k25"},
    {"mixtral-8x7b-v0.1.json", NULL, 32, 8, 128, 32768, 1, ROPE_PLAIN, 1e6, 0},
    {"qwen3-30b-a3b.json", NULL, 48, 4, 128, 40960, 1, ROPE_PLAIN, 1e6, 0},
};

START_TEST(published_config_is_read_or_refused_by_name)
{
    struct model_config config;
    struct path path = shared_data("configs");
    struct error err;
    assert_ok(path_join(&path, path.text, published[_i].file, &err), err);
    ck_assert_int_eq(symlink(path.text, "config.json"), 0);
    if (published[_i].refused != NULL) {
        ck_assert_int_eq(model_config_read(".", &config, &err), STATUS_UNSUPPORTED);
        assert_mentions(err, published[_i].refused);
        return;
    }
    assert_ok(model_config_read(".", &config, &err), err);
    const struct model_description *model = &config.description;
    ck_assert_uint_eq(model->layer_count, published[_i].layers);
    ck_assert_uint_eq(model->kv_head_count, published[_i].kv_heads);
    ck_assert_uint_eq(model->head_dim, published[_i].head_dim);
    ck_assert_uint_eq(model->max_context, published[_i].context);
    ck_assert_uint_eq(model->windows[model->layer_count - 1], 0);
    ck_assert_uint_eq(config.end_token_count, published[_i].end_tokens);
    ck_assert_int_eq(model->rope.kind, published[_i].rope);
    ck_assert_double_eq(model->rope.theta, published[_i].theta);
    ck_assert_double_eq(model->rope.factor, published[_i].factor);
}
END_TEST

SUITE(config)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, absent_keys_take_transformers_defaults, 0, COUNT_OF(defaults));
    tcase_add_loop_test(tests, rope_spellings_agree, 0, COUNT_OF(yarn_spellings));
    tcase_add_test(tests, stated_attention_factor_wins_over_mscale);
    tcase_add_loop_test(tests, qwen_windows_apply_to_the_right_layers, 0, COUNT_OF(windowed));
    tcase_add_loop_test(tests, experts_are_where_transformers_puts_them, 0, COUNT_OF(mixtures));
    tcase_add_loop_test(tests, generation_settings_follow_transformers, 0, COUNT_OF(generations));
    tcase_add_loop_test(tests, bad_config_is_refused_by_name, 0, COUNT_OF(refusals));
    tcase_add_test(tests, missing_config_and_broken_generation_config_are_named);
    if (file_is_folder(shared_data("configs").text))
        tcase_add_loop_test(tests, published_config_is_read_or_refused_by_name, 0,
                            COUNT_OF(published));
    else
        printf("SKIPPED published configs: %s is absent\n", shared_data("configs").text);
}
