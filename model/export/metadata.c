/* metadata.c: llama.cpp's keys for each family, and the exact config in a key of our own. */
#include "model/export/metadata.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/gguf_path.h"
#include "base/macros.h"
#include "kernels/exact_math.h"
#include "model/export/portability.h"
#include "model/load/config_rope.h"
#include "model/load/gguf/gguf_config.h"
#include "model/load/gguf/names.h"

enum {
    QUANTISATION_VERSION = 2, /* Of ggml's blocks. */
    SOFTMAX_GATING = 1,
    SIGMOID_GATING = 2,
};

/* Puts keys that follow the architecture's name. */
struct describer {
    const struct model_config *config;
    const struct model_description *model;
    const struct family *family;
    struct gguf_writer *writer;
};

struct key {
    char text[80];
};

static struct describer describer_of(const struct model_config *config, struct gguf_writer *writer)
{
    struct describer own = {.config = config, .model = &config->description, .writer = writer};
    struct error unused; /* The config names a family that exists. */
    family_find(config->family, &own.family, &unused);
    return own;
}

static struct key key_of(const struct describer *own, const char *name)
{
    struct key key;
    snprintf(key.text, sizeof key.text, "%s.%s", gguf_architecture_of(own->family)->name, name);
    return key;
}

static void put_size(const struct describer *own, const char *name, uint32_t value)
{
    gguf_put_u32(own->writer, key_of(own, name).text, value);
}

static void put_real(const struct describer *own, const char *name, double value)
{
    gguf_put_f32(own->writer, key_of(own, name).text, value);
}

/* With latent attention, GGUF's keys and values are those of the absorbed form. */
static void put_heads(const struct describer *own)
{
    const struct model_description *model = own->model;
    const struct latent_description *latent = &model->latent;
    const bool absorbed = latent->kv_rank != 0;
    put_size(own, "attention.head_count", model->head_count);
    put_size(own, "attention.head_count_kv", model->kv_head_count);
    put_size(own, "attention.key_length",
             absorbed ? latent->kv_rank + latent->rope_dim : model->head_dim);
    put_size(own, "attention.value_length", absorbed ? latent->kv_rank : model->head_dim);
    if (model->rope.kind != ROPE_NONE)
        put_size(own, "rope.dimension_count", absorbed ? latent->rope_dim : model->head_dim);
    if (!absorbed)
        return;
    put_size(own, "attention.q_lora_rank", latent->query_rank);
    put_size(own, "attention.kv_lora_rank", latent->kv_rank);
    put_size(own, "attention.key_length_mla", latent->plain_dim + latent->rope_dim);
    put_size(own, "attention.value_length_mla", model->head_dim);
}

/* What must agree with the tensors that we write, whatever form the source had them in. */
static void put_shape(const struct describer *own)
{
    put_size(own, "block_count", own->model->layer_count);
    put_size(own, "vocab_size", own->model->vocab_size);
    put_size(own, "embedding_length", own->model->hidden_size);
    put_size(own, "feed_forward_length", own->model->mlp_size);
    put_heads(own);
}

static void put_experts(const struct describer *own)
{
    const struct moe_description *moe = &own->model->moe;
    const struct gating *gating = &moe->gating;
    if (own->family->expert_names == NULL)
        return;
    put_size(own, "expert_count", gating->expert_count);
    put_size(own, "expert_used_count", gating->top_k);
    put_size(own, "expert_feed_forward_length", moe->expert_size);
    gguf_put_bool(own->writer, key_of(own, "expert_weights_norm").text, gating->normalise);
    if (own->family != &family_deepseek_v3)
        return;
    uint32_t dense_count = 0;
    while (dense_count < own->model->layer_count && !moe->layers[dense_count])
        dense_count++;
    put_size(own, "leading_dense_block_count", dense_count);
    put_size(own, "expert_shared_count", moe->shared_size / MAX_OF(moe->expert_size, 1));
    put_size(own, "expert_gating_func",
             gating->kind == GATING_SIGMOID ? SIGMOID_GATING : SOFTMAX_GATING);
    put_real(own, "expert_weights_scale", gating->scale);
    if (gating->group_count == 0)
        return;
    put_size(own, "expert_group_count", gating->group_count);
    put_size(own, "expert_group_used_count", gating->top_groups);
}

static void put_windows(const struct describer *own)
{
    bool slides[MODEL_MAX_LAYERS];
    uint32_t window = 0, sliding_count = 0;
    for (uint32_t layer = 0; layer < own->model->layer_count; layer++) {
        slides[layer] = own->model->windows[layer] != 0;
        sliding_count += slides[layer];
        window = MAX_OF(window, own->model->windows[layer]);
    }
    if (sliding_count > 0)
        put_size(own, "attention.sliding_window", window);
    if (sliding_count > 0 && sliding_count < own->model->layer_count)
        gguf_put_array(own->writer, key_of(own, "attention.sliding_window_pattern").text, GGUF_BOOL,
                       slides, own->model->layer_count);
}

/* llama.cpp's amplitude is attn_factor, times 1 + 0.1 ln(factor) unless there is a log multiplier.
 * Latent attention's scores then get the square of amplitude * (1 + multiplier * ln(factor)). */
static enum status put_yarn_amplitude(const struct describer *own, const json_t *json,
                                      struct error *err)
{
    const struct rope_description *rope = &own->model->rope;
    const double log_factor = exact_log(rope->factor);
    double magnitude = rope->attention_factor;
    if (own->model->latent.kv_rank != 0 && log_factor > 0)
        TRY(config_read_rope_magnitude(json, rope, &magnitude, err));
    float amplitude = (float)rope->attention_factor;
    if (magnitude != rope->attention_factor)
        put_real(own, "rope.scaling.yarn_log_multiplier",
                 (magnitude / rope->attention_factor - 1) / log_factor);
    else
        amplitude = (float)(rope->attention_factor / (0.1 * log_factor + 1));
    if (amplitude != 1)
        put_real(own, "rope.scaling.attn_factor", amplitude);
    return STATUS_OK;
}

/* Llama 3's scaling has no keys: it is a tensor. */
static enum status put_rope(const struct describer *own, const json_t *json, struct error *err)
{
    const struct rope_description *rope = &own->model->rope;
    if (rope->kind != ROPE_NONE)
        put_real(own, "rope.freq_base", rope->theta);
    if (rope->kind != ROPE_LINEAR && rope->kind != ROPE_YARN)
        return STATUS_OK;
    gguf_put_text(own->writer, key_of(own, "rope.scaling.type").text,
                  rope->kind == ROPE_YARN ? "yarn" : "linear");
    put_real(own, "rope.scaling.factor", rope->factor);
    if (rope->kind == ROPE_LINEAR)
        return STATUS_OK;
    put_size(own, "rope.scaling.original_context_length", rope->original_context);
    put_real(own, "rope.scaling.yarn_beta_fast", rope->beta_fast);
    put_real(own, "rope.scaling.yarn_beta_slow", rope->beta_slow);
    gguf_put_bool(own->writer, key_of(own, "rope.scaling.yarn_truncate").text, rope->truncate);
    return put_yarn_amplitude(own, json, err);
}

/* Granite's description has its multipliers folded together, and into the epsilon. */
static enum status put_scales(const struct describer *own, const json_t *json, struct error *err)
{
    const struct model_description *model = own->model;
    double residual = 1;
    if (own->family == &family_granite_moe) {
        TRY(json_get_real(json, "residual_multiplier", 1, &residual, err));
        put_real(own, "residual_scale", residual);
        put_real(own, "embedding_scale", model->embedding_scale * residual);
        put_real(own, "attention.scale", model->attention_scales[0]);
        put_real(own, "logit_scale", own->config->logit_divisor);
    }
    put_real(own,
             model->norm == NORM_LAYER ? "attention.layer_norm_epsilon"
                                       : "attention.layer_norm_rms_epsilon",
             model->norm_epsilon * residual * residual);
    return STATUS_OK;
}

static void put_sampling(const struct describer *own)
{
    const struct sampling_defaults *sampling = &own->config->sampling;
    if (sampling->repetition_penalty != 1)
        gguf_put_f32(own->writer, "general.sampling.penalty_repeat", sampling->repetition_penalty);
    if (sampling->temperature == 0)
        return;
    gguf_put_f32(own->writer, "general.sampling.temp", sampling->temperature);
    gguf_put_i32(own->writer, "general.sampling.top_k", (int32_t)sampling->top_k);
    gguf_put_f32(own->writer, "general.sampling.top_p", sampling->top_p);
    gguf_put_f32(own->writer, "general.sampling.min_p", sampling->min_p);
}

/* What generation_config.json decided, and how the new file stores its tensors. NULL without
 * memory.
 */
static json_t *config_changes(const struct model_config *config)
{
    json_t *end_tokens = json_array();
    for (uint32_t i = 0; i < config->end_token_count; i++)
        if (json_array_append_new(end_tokens, json_integer(config->end_tokens[i])) != 0)
            json_decrefp(&end_tokens);
    const struct sampling_defaults *sampling = &config->sampling;
    json_t *changes =
        json_pack("{s:o, s:b, s:f, s:I, s:f, s:f, s:f}", "eos_token_id", end_tokens, "do_sample",
                  true, "temperature", sampling->temperature, "top_k", (json_int_t)sampling->top_k,
                  "top_p", sampling->top_p, "min_p", sampling->min_p, "repetition_penalty",
                  sampling->repetition_penalty);
    if (config->description.latent.kv_rank != 0 &&
        json_object_update_new(changes, json_pack("{s:b, s:i}", "rope_interleave", true,
                                                  "num_nextn_predict_layers", 0)) != 0)
        json_decrefp(&changes);
    return changes;
}

/* GGUF's own keys are 32-bit, and some options have none; logits would not be the folder's. */
static enum status put_exact_config(const struct describer *own, json_t *json, struct error *err)
{
    static const char *const stale[] = {"quantization_config", "compression_config",
                                        "_name_or_path"};
    for (size_t i = 0; i < COUNT_OF(stale); i++)
        json_object_del(json, stale[i]);
    char *text = json_object_update_new(json, config_changes(own->config)) == 0
                     ? json_dumps(json, JSON_COMPACT | JSON_SORT_KEYS)
                     : NULL;
    if (text == NULL)
        return error_no_memory(err);
    gguf_put_text(own->writer, GGUF_EXACT_CONFIG_KEY, text);
    free(text);
    return STATUS_OK;
}

void export_general_keys(const struct model_config *config, enum recipe recipe,
                         struct gguf_writer *writer)
{
    static const uint8_t file_types[RECIPE_COUNT] = {
        [RECIPE_F32] = 0,     [RECIPE_F16] = 1,     [RECIPE_BF16] = 32,   [RECIPE_Q8_0] = 7,
        [RECIPE_Q6_K] = 18,   [RECIPE_Q5_K_M] = 17, [RECIPE_Q4_K_M] = 15, [RECIPE_Q4_0] = 2,
        [RECIPE_Q3_K_M] = 12, [RECIPE_Q2_K] = 10,
    };
    const struct describer own = describer_of(config, writer);
    gguf_put_text(writer, "general.architecture", gguf_architecture_of(own.family)->name);
    gguf_put_text(writer, "general.type", "model");
    gguf_put_u32(writer, "general.file_type", file_types[recipe]);
    gguf_put_u32(writer, "general.quantization_version", QUANTISATION_VERSION);
    gguf_put_u32(writer, GGUF_FORMAT_VERSION_KEY, GGUF_FORMAT_VERSION);
    put_shape(&own);
}

static enum status put_folder_keys(const struct describer *own, json_t *json, struct error *err)
{
    put_size(own, "context_length", own->model->max_context);
    put_experts(own);
    put_windows(own);
    put_sampling(own);
    TRY(put_rope(own, json, err));
    TRY(put_scales(own, json, err));
    warn_of_unportable_options(own->family, own->config);
    return put_exact_config(own, json, err);
}

enum status export_folder_keys(const struct model_config *config, const char *folder,
                               struct gguf_writer *writer, struct error *err)
{
    const struct describer own = describer_of(config, writer);
    struct path path;
    json_t *json = NULL;
    TRY(path_join(&path, folder, "config.json", err));
    TRY(json_read_file(path.text, GGUF_MAX_HEADER_BYTES, &json, err));
    enum status status = put_folder_keys(&own, json, err);
    json_decref(json);
    return status;
}

static bool describes_old_tensors(const char *key)
{
    static const char *const patterns[] = {
        "general.alignment", "general.quantized_by",   "split.*",
        "quantize.*",        "*.nextn_predict_layers", EXPORT_CALIBRATION_KEY};
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i], key, 0) == 0)
            return true;
    return false;
}

/* Beside our version key, another writer's copy of tokenizer.json would start to count. */
static bool is_foreign_tokenizer(const struct gguf *file, const char *key)
{
    return strcmp(key, "tokenizer.huggingface.json") == 0 &&
           gguf_find(file, GGUF_FORMAT_VERSION_KEY) == NULL;
}

enum status export_copied_keys(const char *path, struct gguf_writer *writer, struct error *err)
{
    struct path first;
    struct gguf *file = NULL;
    TRY(gguf_first_part(path, &first, err));
    TRY(gguf_open(first.text, &file, err));
    for (const struct gguf_value *value = file->values; value < file->values + file->value_count;
         value++)
        if (!describes_old_tensors(value->key) && !is_foreign_tokenizer(file, value->key))
            gguf_copy_value(writer, value);
    gguf_close(file);
    return STATUS_OK;
}
