/* family.c: the list of model families, and the getters that they read config.json with. */
#include "model/load/family.h"

#include <float.h>
#include <stdio.h>
#include <string.h>

#include "base/macros.h"

enum {
    DEFAULT_WINDOW = 4096
};

static const struct family *const families[] = {
    &family_llama,   &family_mistral,   &family_qwen2,       &family_qwen3,       &family_gpt2,
    &family_mixtral, &family_qwen3_moe, &family_granite_moe, &family_deepseek_v3,
};

const char *const standard_fused_experts[2] = {"experts.gate_up_proj", "experts.down_proj"};

enum status family_find(const char *model_type, const struct family **out, struct error *err)
{
    char known[ERROR_MESSAGE_BYTES / 2] = "";
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (strcmp(model_type, families[i]->model_type) == 0) {
            *out = families[i];
            return STATUS_OK;
        }
        size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%s", i > 0 ? ", " : "",
                 families[i]->model_type);
    }
    return error_set(err, STATUS_UNSUPPORTED,
                     "the architecture \"%.80s\" is not supported; these are: %s", model_type,
                     known);
}

enum status config_get_size(const json_t *json, const char *key, uint32_t fallback, uint32_t max,
                            uint32_t *out, struct error *err)
{
    int64_t value = 0;
    TRY(json_get_int(json, key, fallback, 1, max, &value, err));
    *out = (uint32_t)value;
    return STATUS_OK;
}

enum status config_get_positive(const json_t *json, const char *key, double fallback, double *out,
                                struct error *err)
{
    TRY(json_get_real(json, key, fallback, out, err));
    if (json_member(json, key) != NULL && (*out < FLT_MIN || *out > FLT_MAX))
        return error_set(err, STATUS_INVALID,
                         "\"%s\" must be a positive number that fits a float, not %g", key, *out);
    return STATUS_OK;
}

enum status config_get_activation(const json_t *json, const char *key, const char *fallback,
                                  enum activation *out, struct error *err)
{
    static const struct {
        const char *name;
        enum activation activation;
    } known[] = {
        {"silu", ACTIVATION_SILU},           {"swish", ACTIVATION_SILU},
        {"gelu_new", ACTIVATION_GELU_TANH},  {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
        {"gelu_fast", ACTIVATION_GELU_TANH},
    };
    const char *name = NULL;
    TRY(json_get_text(json, key, fallback, &name, err));
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (strcmp(name, known[i].name) == 0) {
            *out = known[i].activation;
            return STATUS_OK;
        }
    }
    return error_set(err, STATUS_UNSUPPORTED,
                     "the activation \"%.80s\" is not supported; silu and gelu_new are", name);
}

enum status config_get_window(const json_t *json, uint32_t *out, struct error *err)
{
    bool stated = json_object_get(json, "sliding_window") != NULL;
    return config_get_size(json, "sliding_window", stated ? 0 : DEFAULT_WINDOW, CONFIG_MAX_CONTEXT,
                           out, err);
}
