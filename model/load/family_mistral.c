/* family_mistral.c: Mistral: Llama with one sliding window for every layer. */
#include "model/load/family.h"

static enum status read_mistral(const json_t *json, struct model_config *config, struct error *err)
{
    static const struct llama_defaults defaults = {
        .vocab_size = 32000, .mlp_size = 14336, .max_context = 131072, .kv_head_count = 8};
    TRY(llama_read_shape(json, &defaults, config, err));
    /* Transformers loads such a file as another architecture. */
    if (json_member(json, "layer_types") != NULL)
        return error_set(err, STATUS_UNSUPPORTED,
                         "Mistral with \"layer_types\" (Ministral) is not supported");
    uint32_t window = 0;
    TRY(config_get_window(json, &window, err));
    for (uint32_t layer = 0; layer < config->description.layer_count; layer++)
        config->description.windows[layer] = window;
    return STATUS_OK;
}

const struct family family_mistral = {
    .model_type = "mistral",
    .classes = {"MistralForCausalLM", "MistralModel"},
    .names = &llama_tensor_names,
    .default_end_token = 2,
    .read = read_mistral,
};
