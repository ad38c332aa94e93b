/* family_qwen2.c: Qwen2: Llama with query, key and value biases, and a window on some layers. */
#include <string.h>

#include "model/load/family.h"

static enum status read_layer_types(const json_t *types, uint32_t window,
                                    struct model_description *model, struct error *err)
{
    if (json_array_size(types) != model->layer_count)
        return error_set(err, STATUS_INVALID, "\"layer_types\" must list all %u layers",
                         model->layer_count);
    for (uint32_t layer = 0; layer < model->layer_count; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        if (type == NULL)
            return error_set(err, STATUS_INVALID, "\"layer_types\" must hold text");
        bool slides = strcmp(type, "sliding_attention") == 0;
        if (!slides && strcmp(type, "full_attention") != 0)
            return error_set(err, STATUS_UNSUPPORTED, "the layer type \"%.80s\" is not supported",
                             type);
        if (slides && window == 0)
            return error_set(err, STATUS_INVALID,
                             "layer %u has sliding attention, which needs \"use_sliding_window\" "
                             "and \"sliding_window\"",
                             layer);
        model->windows[layer] = slides ? window : 0;
    }
    return STATUS_OK;
}

enum status qwen_read_windows(const json_t *json, struct model_description *model,
                              struct error *err)
{
    bool used = false;
    uint32_t window = 0;
    TRY(json_get_bool(json, "use_sliding_window", false, &used, err));
    if (used)
        TRY(config_get_window(json, &window, err));
    const json_t *types = json_member(json, "layer_types");
    if (types != NULL)
        return read_layer_types(types, window, model, err);
    int64_t full_layers = 0; /* Despite its name, the key counts the layers with no window. */
    TRY(json_get_int(json, "max_window_layers", 28, 0, INT32_MAX, &full_layers, err));
    for (int64_t layer = full_layers; layer < model->layer_count; layer++)
        model->windows[layer] = window;
    return STATUS_OK;
}

static enum status read_qwen2(const json_t *json, struct model_config *config, struct error *err)
{
    static const struct llama_defaults defaults = {
        .vocab_size = 151936, .mlp_size = 22016, .max_context = 32768, .kv_head_count = 32};
    TRY(llama_read_shape(json, &defaults, config, err));
    config->qkv_bias = true;
    return qwen_read_windows(json, &config->description, err);
}

const struct family family_qwen2 = {
    .model_type = "qwen2",
    .classes = {"Qwen2ForCausalLM", "Qwen2Model"},
    .names = &llama_tensor_names,
    .default_end_token = -1,
    .read = read_qwen2,
};
