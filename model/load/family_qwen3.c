/* family_qwen3.c: Qwen3: Qwen2 with normalised query and key heads, and optional biases. */
#include "model/load/family.h"

static enum status read_qwen3(const json_t *json, struct model_config *config, struct error *err)
{
    static const struct llama_defaults defaults = {
        .vocab_size = 151936,
        .mlp_size = 22016,
        .max_context = 32768,
        .kv_head_count = 32,
        .head_dim = 128,
    };
    TRY(llama_read_shape(json, &defaults, config, err));
    TRY(json_get_bool(json, "attention_bias", false, &config->qkv_bias, err));
    config->attention_out_bias = config->qkv_bias;
    return qwen_read_windows(json, &config->description, err);
}

const struct family family_qwen3 = {
    .model_type = "qwen3",
    .classes = {"Qwen3ForCausalLM", "Qwen3Model"},
    .names = &llama_tensor_names,
    .head_norms = true,
    .default_end_token = -1,
    .read = read_qwen3,
};
