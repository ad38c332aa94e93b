/* stored_layouts.c: a matrix that is missing counts as F32; the pack's plan refuses it later. */
#include "model/load/gguf/stored_layouts.h"

#include <assert.h>
#include <stdio.h>

#include "model/load/gguf/names.h"

/* Where else a matrix may be: fused with others, or as the first of single experts. */
static const char *const alternatives[MATRIX_ROLE_COUNT][2] = {
    [ROLE_QUERY] = {"attn_qkv"},
    [ROLE_KEY] = {"attn_qkv"},
    [ROLE_VALUE] = {"attn_qkv"},
    [ROLE_EXPERT_GATE] = {"ffn_gate_up_exps", "ffn_gate.0"},
    [ROLE_EXPERT_UP] = {"ffn_gate_up_exps", "ffn_up.0"},
    [ROLE_EXPERT_DOWN] = {"ffn_down.0"},
    [ROLE_KEY_UP] = {"attn_kv_b"},
    [ROLE_VALUE_UP] = {"attn_kv_b"},
};

static const struct stored_tensor *find(const struct checkpoint *checkpoint,
                                        const struct family *family,
                                        const struct model_config *config, enum matrix_role role,
                                        uint32_t layer)
{
    for (size_t i = 0; i < 2 && alternatives[role][i] != NULL; i++) {
        struct gguf_tensor_name name;
        snprintf(name.text, sizeof name.text, "blk.%u.%s.weight", layer, alternatives[role][i]);
        const struct stored_tensor *tensor = checkpoint_find(checkpoint, name.text);
        if (tensor != NULL)
            return tensor;
    }
    if (role == ROLE_OUTPUT && config->tied_embeddings)
        role = ROLE_EMBEDDING;
    return checkpoint_find(checkpoint,
                           gguf_matrix_name(family, &config->description, role, layer).text);
}

static enum layout commonest_layout(const struct checkpoint *checkpoint)
{
    double weights[UINT8_MAX + 1] = {0};
    enum layout commonest = LAYOUT_F32;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const struct stored_tensor *tensor = &checkpoint->tensors[i];
        double count = 1;
        for (uint32_t axis = 0; axis < tensor->rank; axis++)
            count *= (double)tensor->shape[axis];
        assert(tensor->layout <= UINT8_MAX);
        weights[tensor->layout] += count;
        if (weights[tensor->layout] > weights[commonest])
            commonest = tensor->layout;
    }
    return commonest;
}

void gguf_note_layouts(const struct checkpoint *checkpoint, const struct family *family,
                       struct model_config *config)
{
    config->stored_layout = commonest_layout(checkpoint);
    for (uint32_t layer = 0; layer < config->description.layer_count; layer++) {
        for (enum matrix_role role = 0; role < MATRIX_ROLE_COUNT; role++) {
            const struct stored_tensor *tensor = find(checkpoint, family, config, role, layer);
            config->matrix_layouts[layer][role] = tensor != NULL ? tensor->layout : LAYOUT_F32;
        }
    }
}
