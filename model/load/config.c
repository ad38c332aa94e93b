/* config.c: reads config.json through its family, then the settings for generation. */
#include "model/load/config.h"

#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/gguf_path.h"
#include "base/json.h"
#include "base/macros.h"
#include "model/load/family.h"
#include "model/load/gguf/gguf_config.h"
#include "model/load/quantised/forecast.h"

#define MAX_CONFIG_BYTES (16 * MIB)

enum {
    TRANSFORMERS_TOP_K = 50,
};

/* A classifier or a reward model shares its model_type with the model that generates. */
static enum status check_class(const json_t *json, const struct family *family, struct error *err)
{
    const char *name = json_string_value(json_array_get(json_member(json, "architectures"), 0));
    if (name == NULL)
        return STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(family->classes); i++)
        if (strcasecmp(name, family->classes[i]) == 0)
            return STATUS_OK;
    return error_set(err, STATUS_UNSUPPORTED, "the architecture \"%.80s\" is not supported; %s is",
                     name, family->classes[0]);
}

/* Once the description is complete. */
static enum status read_quantisation(const json_t *settings, struct model_config *config,
                                     struct error *err)
{
    if (settings == NULL)
        return STATUS_OK;
    TRY(quant_settings_read(settings, &config->quantisation, err));
    return quant_forecast(settings, config, err);
}

/* Other tools give files of their own these names. */
static enum status read_side_settings(const json_t *json, struct model_config *config,
                                      struct error *err)
{
    const bool is_known = json_member(json, "bits") != NULL || json_member(json, "w_bit") != NULL;
    return read_quantisation(is_known ? json : NULL, config, err);
}

static enum status check_heads(const struct model_description *model, struct error *err)
{
    if (model->head_count % model->kv_head_count != 0)
        return error_set(err, STATUS_INVALID,
                         "\"num_key_value_heads\" (%u) must divide \"num_attention_heads\" (%u)",
                         model->kv_head_count, model->head_count);
    if (model->head_dim == 0 || model->head_dim > MAX_HEAD_DIM)
        return error_set(err, STATUS_UNSUPPORTED,
                         "a head size of %u is not supported; it must be from 1 to %d",
                         model->head_dim, MAX_HEAD_DIM);
    if (model->rope.kind != ROPE_NONE && model->head_dim % 2 != 0)
        return error_set(err, STATUS_INVALID, "RoPE needs an even head size, not %u",
                         model->head_dim);
    return STATUS_OK;
}

/* An id that the model cannot produce, such as -1 for "none", ends nothing. */
static void add_end_token(struct model_config *config, json_int_t id)
{
    if (id >= 0 && id < config->description.vocab_size)
        config->end_tokens[config->end_token_count++] = (uint32_t)id;
}

static enum status read_end_tokens(const json_t *ids, struct model_config *config,
                                   struct error *err)
{
    size_t count = json_is_array(ids) ? json_array_size(ids) : 1;
    config->end_token_count = 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_is_array(ids) ? json_array_get(ids, i) : ids;
        if (!json_is_integer(id) || count > MODEL_MAX_END_TOKENS)
            return error_set(err, STATUS_INVALID,
                             "\"eos_token_id\" must be an integer, or a list of at most %d",
                             MODEL_MAX_END_TOKENS);
        add_end_token(config, json_integer_value(id));
    }
    return STATUS_OK;
}

static enum status get_float(const json_t *json, const char *key, double fallback, double min,
                             double max, float *out, struct error *err)
{
    double value = 0;
    TRY(json_get_real(json, key, fallback, &value, err));
    if (value < min || value > max)
        return error_set(err, STATUS_INVALID, "\"%s\" must be from %g to %g, not %g", key, min, max,
                         value);
    *out = (float)value;
    return STATUS_OK;
}

static enum status read_sampling(const json_t *json, struct sampling_defaults *out,
                                 struct error *err)
{
    bool samples = false;
    TRY(json_get_bool(json, "do_sample", false, &samples, err));
    /* Without do_sample, transformers applies the penalty and ignores the rest. */
    const json_t *sampler = samples ? json : NULL;
    int64_t top_k = 0;
    TRY(json_get_int(sampler, "top_k", samples ? TRANSFORMERS_TOP_K : 0, -1, INT32_MAX, &top_k,
                     err));
    out->top_k = (uint32_t)MAX_OF(top_k, 0);
    TRY(get_float(sampler, "temperature", samples ? 1 : 0, 0, 100, &out->temperature, err));
    TRY(get_float(sampler, "top_p", 1, 0, 1, &out->top_p, err));
    TRY(get_float(sampler, "min_p", 0, 0, 1, &out->min_p, err));
    return get_float(json, "repetition_penalty", 1, 0.01, 100, &out->repetition_penalty, err);
}

static enum status read_generation(const json_t *json, struct model_config *config,
                                   struct error *err)
{
    const json_t *ids = json_member(json, "eos_token_id");
    if (ids != NULL)
        TRY(read_end_tokens(ids, config, err));
    return read_sampling(json, &config->sampling, err);
}

/* transformers takes a config that names no type for float32. */
static enum layout read_stored_layout(const json_t *json)
{
    const char *type = json_string_value(json_member(json, "dtype"));
    if (type == NULL)
        type = json_string_value(json_member(json, "torch_dtype"));
    if (type == NULL || strstr(type, "float16") == NULL)
        return LAYOUT_F32;
    return strstr(type, "bfloat16") != NULL ? LAYOUT_BF16 : LAYOUT_F16;
}

static enum status read_model(const json_t *json, struct model_config *config, struct error *err)
{
    const char *model_type = NULL;
    const struct family *family = NULL;
    TRY(json_get_text(json, "model_type", NULL, &model_type, err));
    if (model_type == NULL)
        return error_set(err, STATUS_INVALID,
                         "\"model_type\" is missing, so this is not a transformers model");
    TRY(family_find(model_type, &family, err));
    TRY(check_class(json, family, err));
    *config = (struct model_config){.family = family->model_type,
                                    .stored_layout = read_stored_layout(json)};
    TRY(family->read(json, config, err));
    TRY(check_heads(&config->description, err));
    TRY(read_quantisation(quant_settings_in_config(json), config, err));
    if (json_object_get(json, "eos_token_id") == NULL)
        add_end_token(config, family->default_end_token);
    /* Models older than generation_config.json keep its keys here. */
    return read_generation(json, config, err);
}

static enum status read_path(const char *path, config_reader *reader, struct model_config *config,
                             struct error *err)
{
    json_t *json = NULL;
    TRY(json_read_file(path, MAX_CONFIG_BYTES, &json, err));
    enum status status = reader(json, config, err);
    json_decref(json);
    if (status != STATUS_OK)
        error_prefix(err, "%s", path);
    return status;
}

static enum status read_file(const char *folder, const char *name, config_reader *reader,
                             struct model_config *config, struct error *err)
{
    struct path path;
    TRY(path_join(&path, folder, name, err));
    return read_path(path.text, reader, config, err);
}

static enum status read_side_files(const char *folder, struct model_config *config,
                                   struct error *err)
{
    struct quant_settings *settings = &config->quantisation;
    for (size_t i = 0; quant_side_files[i] != NULL && settings->method == QUANT_NONE; i++) {
        const enum status status =
            read_file(folder, quant_side_files[i], read_side_settings, config, err);
        if (status != STATUS_OK && status != STATUS_NOT_FOUND)
            return status;
        if (settings->method != QUANT_NONE)
            settings->side_file = quant_side_files[i];
    }
    return STATUS_OK;
}

enum status model_config_read_file(const char *path, struct model_config *out, struct error *err)
{
    return read_path(path, read_model, out, err);
}

enum status model_config_read(const char *folder, struct model_config *out, struct error *err)
{
    if (gguf_path_is_model(folder))
        return gguf_config_read(folder, read_model, out, err);
    enum status status = read_file(folder, "config.json", read_model, out, err);
    if (status == STATUS_NOT_FOUND)
        return error_set(err, STATUS_NOT_FOUND, "%s is not a model folder: it has no config.json",
                         folder);
    TRY(status);
    TRY(read_side_files(folder, out, err));
    status = read_file(folder, "generation_config.json", read_generation, out, err);
    return status == STATUS_NOT_FOUND ? STATUS_OK : status;
}
