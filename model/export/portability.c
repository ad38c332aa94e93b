/* portability.c: see portability.h. */
#include "model/export/portability.h"

#include <math.h>

#include "base/log.h"
#include "base/macros.h"
#include "model/load/gguf/names.h"

bool takes_rope_divisors(const struct family *family)
{
    return gguf_architecture_of(family)->interleaves_heads; /* Llama's closest relatives. */
}

static void warn_if_ignored(bool applies, const char *option)
{
    if (applies)
        log_warn("llama.cpp ignores %s, and will give other results; shoal honours it", option);
}

static void warn_if_refused(bool applies, const char *option)
{
    if (applies)
        log_warn("llama.cpp cannot load a model with %s; shoal can", option);
}

static void warn_of_attention(const struct family *family, const struct model_description *model)
{
    uint32_t window = model->max_context;
    bool rescaled = false;
    for (uint32_t layer = 0; layer < model->layer_count; layer++) {
        if (model->windows[layer] != 0)
            window = MIN_OF(window, model->windows[layer]);
        rescaled |= model->attention_scales[layer] != (float)(1 / sqrt(model->head_dim));
    }
    if (window < model->max_context)
        log_warn("llama.cpp ignores this model's sliding window, and will give other results "
                 "beyond %u tokens; shoal honours it",
                 window);
    warn_if_ignored(family == &family_gpt2 && rescaled,
                    "scale_attn_weights and scale_attn_by_inverse_layer_idx");

    const struct rope_description *rope = &model->rope;
    warn_if_ignored(rope->kind == ROPE_YARN &&
                        (rope->beta_fast != 32 || rope->beta_slow != 1 || !rope->truncate),
                    "YaRN's beta_fast, beta_slow and truncate");
    warn_if_ignored((rope->kind == ROPE_LLAMA3 && !takes_rope_divisors(family)) ||
                        (rope->kind == ROPE_LINEAR && family == &family_deepseek_v3),
                    "this type of RoPE in this family");
}

static void warn_of_experts(const struct family *family, const struct model_description *model)
{
    bool has_dense = false;
    for (uint32_t layer = 0; layer < model->layer_count; layer++)
        has_dense |= !model->moe.layers[layer];
    if (family == &family_qwen3_moe) {
        warn_if_refused(has_dense, "mlp_only_layers or decoder_sparse_step");
        warn_if_ignored(!model->moe.gating.normalise, "norm_topk_prob being false");
    }
    if (family == &family_deepseek_v3) {
        warn_if_refused(model->moe.expert_size != 0 && model->moe.shared_size == 0,
                        "no shared experts");
        warn_if_ignored(
            model->norm_epsilon > 1e-5F, /* Below that, it hardly shows. */
            "that the latents' norms have an epsilon of 1e-6, whatever rms_norm_eps is");
        /* It takes that for DeepSeek-V2-Lite. */
        warn_if_refused(model->latent.query_rank != 0 &&
                            (model->layer_count == 26 || model->layer_count == 27),
                        "26 or 27 layers and a q_lora_rank");
    }
}

void warn_of_unportable_options(const struct family *family, const struct model_config *config)
{
    const struct model_description *model = &config->description;
    warn_of_attention(family, model);
    warn_of_experts(family, model);
    warn_if_ignored((model->activation == ACTIVATION_SILU) == (family == &family_gpt2),
                    "an activation other than the family's usual one");
    warn_if_refused(family->head_norms && config->attention_out_bias, "Qwen3's attention_bias");
    warn_if_refused(family == &family_qwen2 &&
                        model->head_count * model->head_dim != model->hidden_size,
                    "a head_dim of its own in Qwen2");
}
