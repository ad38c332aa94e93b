/* family_gpt2.c: GPT-2: learnt positions, LayerNorm, biases everywhere and an ungated MLP. */
#include <math.h>

#include "model/load/family.h"

static const struct tensor_names names = {
    .prefix = "transformer.",
    .layers = "h",
    .token_embedding = "wte",
    .position_embedding = "wpe",
    .final_norm = "ln_f",
    .output = "lm_head",
    .norms[NORM_ATTENTION] = "ln_1",
    .norms[NORM_MLP] = "ln_2",
    .linears[LINEAR_QUERY] = "attn.c_attn",
    .linears[LINEAR_KEY] = "attn.c_attn",
    .linears[LINEAR_VALUE] = "attn.c_attn",
    .linears[LINEAR_ATTENTION_OUT] = "attn.c_proj",
    .linears[LINEAR_UP] = "mlp.c_fc",
    .linears[LINEAR_DOWN] = "mlp.c_proj",
    .fused_qkv = true,
    .transposed = true,
    .spare_endings = {".attn.bias", ".attn.masked_bias"},
};

/* Transformers lets Llama's name for a size override GPT-2's own. */
static enum status get_size(const json_t *json, const char *key, const char *alias,
                            uint32_t fallback, uint32_t max, uint32_t *out, struct error *err)
{
    return config_get_size(json, json_member(json, alias) != NULL ? alias : key, fallback, max, out,
                           err);
}

static enum status read_sizes(const json_t *json, struct model_description *model,
                              struct error *err)
{
    TRY(config_get_size(json, "vocab_size", 50257, CONFIG_MAX_VOCAB, &model->vocab_size, err));
    TRY(get_size(json, "n_positions", "max_position_embeddings", 1024, CONFIG_MAX_CONTEXT,
                 &model->max_context, err));
    TRY(get_size(json, "n_layer", "num_hidden_layers", 12, MODEL_MAX_LAYERS, &model->layer_count,
                 err));
    TRY(get_size(json, "n_embd", "hidden_size", 768, CONFIG_MAX_HIDDEN, &model->hidden_size, err));
    TRY(get_size(json, "n_head", "num_attention_heads", 12, CONFIG_MAX_HEADS, &model->head_count,
                 err));
    if (model->hidden_size % model->head_count != 0)
        return error_set(err, STATUS_INVALID, "\"n_head\" (%u) must divide \"n_embd\" (%u)",
                         model->head_count, model->hidden_size);
    model->kv_head_count = model->head_count;
    model->head_dim = model->hidden_size / model->head_count;
    return config_get_size(json, "n_inner", 4 * model->hidden_size, CONFIG_MAX_MLP,
                           &model->mlp_size, err);
}

static enum status read_attention(const json_t *json, struct model_description *model,
                                  struct error *err)
{
    bool crosses = false;
    bool by_head = false;
    bool by_layer = false;
    TRY(json_get_bool(json, "add_cross_attention", false, &crosses, err));
    if (crosses)
        return error_set(err, STATUS_UNSUPPORTED, "\"add_cross_attention\" is not supported");
    TRY(json_get_bool(json, "scale_attn_weights", true, &by_head, err));
    TRY(json_get_bool(json, "scale_attn_by_inverse_layer_idx", false, &by_layer, err));
    double scale = by_head ? 1 / sqrt(model->head_dim) : 1;
    for (uint32_t layer = 0; layer < model->layer_count; layer++)
        model->attention_scales[layer] = (float)(by_layer ? scale / (layer + 1) : scale);
    return STATUS_OK;
}

static enum status read_gpt2(const json_t *json, struct model_config *config, struct error *err)
{
    struct model_description *model = &config->description;
    TRY(read_sizes(json, model, err));
    TRY(read_attention(json, model, err));
    double epsilon = 0;
    TRY(config_get_positive(json, "layer_norm_epsilon", 1e-5, &epsilon, err));
    model->norm = NORM_LAYER;
    model->norm_epsilon = (float)epsilon;
    TRY(config_get_activation(json, "activation_function", "gelu_new", &model->activation, err));
    config->qkv_bias = config->attention_out_bias = config->mlp_bias = true;
    return json_get_bool(json, "tie_word_embeddings", true, &config->tied_embeddings, err);
}

const struct family family_gpt2 = {
    .model_type = "gpt2",
    .classes = {"GPT2LMHeadModel", "GPT2Model"},
    .names = &names,
    .fragile_output = true, /* A few of its inputs are hundreds of times the rest. */
    .default_end_token = 50256,
    .read = read_gpt2,
};
