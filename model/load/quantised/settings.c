/* settings.c: one reader for each "quant_method". */
#include "model/load/quantised/settings.h"

#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "base/macros.h"
#include "model/load/family.h"

#define REMEDY "; choose another export of the model, or give the unquantised one --quant"

enum {
    DEFAULT_FP8_BLOCK = 128,
    DEFAULT_GROUP = 128,
    MAX_BITS = 64,
};

const char *const quant_side_files[] = {"quantize_config.json", "quant_config.json", NULL};

const json_t *quant_settings_in_config(const json_t *config)
{
    const json_t *settings = json_member(config, "quantization_config");
    return settings != NULL ? settings : json_member(config, "compression_config");
}

static bool is_listed(const char *word, const char *list)
{
    const size_t length = strlen(word);
    for (const char *at = list; *at != '\0'; at += strspn(at, ", ")) {
        const size_t listed = strcspn(at, ",");
        if (listed == length && strncasecmp(at, word, length) == 0)
            return true;
        at += listed;
    }
    return false;
}

/* The key must be absent, or one of the words in a list with commas. */
static enum status require(const json_t *json, const char *key, const char *list, struct error *err)
{
    const char *value = NULL;
    TRY(json_get_text(json, key, NULL, &value, err));
    if (value == NULL || is_listed(value, list))
        return STATUS_OK;
    return error_set(err, STATUS_UNSUPPORTED, "the \"%s\" \"%.80s\" is not supported; %s %s" REMEDY,
                     key, value, list, strchr(list, ',') != NULL ? "are" : "is");
}

static enum status forbid(const json_t *json, const char *key, struct error *err)
{
    const json_t *value = json_member(json, key);
    if (value == NULL || json_is_false(value) ||
        (json_is_object(value) && json_object_size(value) == 0))
        return STATUS_OK;
    return error_set(err, STATUS_UNSUPPORTED, "quantisation with \"%s\" is not supported" REMEDY,
                     key);
}

static enum status require_bits(const json_t *json, const char *key, bool four, bool eight,
                                struct error *err)
{
    int64_t bits = 0;
    TRY(json_get_int(json, key, 0, 1, MAX_BITS, &bits, err));
    if (bits == 0 || (four && bits == 4) || (eight && bits == 8))
        return STATUS_OK;
    return error_set(err, STATUS_UNSUPPORTED,
                     "weights of %d bits (\"%s\") are not supported in this format; %s%s%s bits "
                     "are" REMEDY,
                     (int)bits, key, four ? "4" : "", four && eight ? " and " : "",
                     eight ? "8" : "");
}

static enum status read_pair(const json_t *pair, const char *key, struct scale_block *out,
                             struct error *err)
{
    const json_int_t rows = json_integer_value(json_array_get(pair, 0));
    const json_int_t columns = json_integer_value(json_array_get(pair, 1));
    if (json_array_size(pair) != 2 || MIN_OF(rows, columns) < 1 ||
        MAX_OF(rows, columns) > CONFIG_MAX_MLP)
        return error_set(err, STATUS_INVALID, "\"%s\" must be [rows, columns], each from 1 to %d",
                         key, CONFIG_MAX_MLP);
    *out = (struct scale_block){(uint32_t)rows, (uint32_t)columns};
    return STATUS_OK;
}

enum status quant_block_read(const json_t *json, uint32_t default_columns, struct scale_block *out,
                             struct error *err)
{
    const json_t *pair = json_member(json, "block_structure");
    if (pair != NULL)
        return read_pair(pair, "block_structure", out, err);
    const char *key = json_member(json, "q_group_size") != NULL ? "q_group_size" : "group_size";
    int64_t size = 0;
    TRY(json_get_int(json, key, default_columns, -1, CONFIG_MAX_MLP, &size, err));
    *out = (struct scale_block){1, (uint32_t)MAX_OF(size, 0)};
    return STATUS_OK;
}

static enum status add_block(const json_t *json, uint32_t default_columns,
                             struct quant_settings *out, struct error *err)
{
    struct scale_block block;
    TRY(quant_block_read(json, default_columns, &block, err));
    for (uint32_t i = 0; i < out->block_count; i++)
        if (out->blocks[i].rows == block.rows && out->blocks[i].columns == block.columns)
            return STATUS_OK;
    if (out->block_count == QUANT_MAX_BLOCKS)
        return error_set(err, STATUS_UNSUPPORTED, "a model may have at most %d sizes of group",
                         QUANT_MAX_BLOCKS);
    out->blocks[out->block_count++] = block;
    return STATUS_OK;
}

static enum status read_fp8(const json_t *json, struct quant_settings *out, struct error *err)
{
    TRY(require(json, "fmt", "e4m3", err));
    TRY(require(json, "activation_scheme", "dynamic, static", err));
    const json_t *pair = json_object_get(json, "weight_block_size");
    out->block_count = 1;
    if (pair == NULL)
        out->blocks[0] = (struct scale_block){DEFAULT_FP8_BLOCK, DEFAULT_FP8_BLOCK};
    if (pair == NULL || json_is_null(pair))
        return STATUS_OK;
    return read_pair(pair, "weight_block_size", &out->blocks[0], err);
}

static enum status read_row_scaled_fp8(const json_t *json, struct quant_settings *out,
                                       struct error *err)
{
    return add_block(json, 0, out, err);
}

/* What GPTQ and AWQ share, with GPTQModel's settings for single modules. */
static enum status read_groups(const json_t *json, struct quant_settings *out, struct error *err)
{
    static const char *const extras[] = {"is_marlin_format", "rotation", "adapter"};
    for (size_t i = 0; i < COUNT_OF(extras); i++)
        TRY(forbid(json, extras[i], err));
    TRY(require(json, "pack_dtype", "int32", err));
    TRY(add_block(json, DEFAULT_GROUP, out, err));
    const char *pattern = NULL;
    json_t *override = NULL;
    json_object_foreach (json_member(json, "dynamic"), pattern, override) {
        TRY(add_block(override, out->blocks[0].columns, out, err));
        out->symmetric &= !json_is_false(json_member(override, "sym"));
        out->act_order |= json_is_true(json_member(override, "desc_act"));
    }
    return STATUS_OK;
}

static enum status read_gptq(const json_t *json, struct quant_settings *out, struct error *err)
{
    const char *format = NULL;
    TRY(require_bits(json, "bits", true, true, err));
    TRY(require(json, "format", "gptq, gptq_v2", err));
    TRY(require(json, "checkpoint_format", "gptq, gptq_v2", err));
    TRY(json_get_text(json, "format", "gptq", &format, err));
    TRY(json_get_text(json, "checkpoint_format", format, &format, err));
    out->zeros_less_one = strcasecmp(format, "gptq") == 0;
    TRY(json_get_bool(json, "sym", false, &out->symmetric, err));
    TRY(json_get_bool(json, "desc_act", true, &out->act_order, err));
    return read_groups(json, out, err);
}

static enum status read_awq(const json_t *json, struct quant_settings *out, struct error *err)
{
    static const char *const layout_keys[] = {"version", "format", "checkpoint_format"};
    TRY(require_bits(json, "bits", true, false, err));
    TRY(require_bits(json, "w_bit", true, false, err));
    for (size_t i = 0; i < COUNT_OF(layout_keys); i++)
        TRY(require(json, layout_keys[i], "gemm", err));
    const char *backend = json_string_value(json_member(json, "backend"));
    if (backend != NULL && strcasecmp(backend, "llm-awq") == 0)
        return require(json, "backend", "autoawq", err);
    return read_groups(json, out, err);
}

#define COMPRESSED_FORMATS \
    "pack-quantized, int-quantized, float-quantized, naive-quantized, mixed-precision"

static enum status read_config_group(const json_t *group, struct quant_settings *out,
                                     struct error *err)
{
    const json_t *weights = json_member(group, "weights");
    if (weights == NULL) /* It quantises activations or the KV cache alone. */
        return STATUS_OK;
    const char *type = NULL;
    TRY(require(group, "format", COMPRESSED_FORMATS, err));
    TRY(require(weights, "type", "int, float", err));
    TRY(require(weights, "strategy", "tensor, channel, group, block", err));
    TRY(json_get_text(weights, "type", "int", &type, err));
    const bool is_float = strcasecmp(type, "float") == 0;
    TRY(require_bits(weights, "num_bits", !is_float, true, err));
    if (is_float && json_is_false(json_member(weights, "symmetric")))
        return error_set(err, STATUS_UNSUPPORTED, "FP8 with zero points is not supported" REMEDY);
    const json_t *order = json_member(weights, "actorder");
    out->act_order |=
        json_is_true(order) ||
        (json_is_string(order) && is_listed(json_string_value(order), "group, dynamic"));
    return add_block(weights, 0, out, err);
}

static enum status read_compressed(const json_t *json, struct quant_settings *out,
                                   struct error *err)
{
    TRY(forbid(json, "transform_config", err));
    if (require(json_member(json, "sparsity_config"), "format", "dense", err) != STATUS_OK)
        return error_prefix(err, "sparsity_config");
    TRY(require(json, "format", COMPRESSED_FORMATS, err));
    const char *name = NULL;
    json_t *group = NULL;
    json_object_foreach (json_member(json, "config_groups"), name, group) {
        if (read_config_group(group, out, err) != STATUS_OK)
            return error_prefix(err, "config group \"%.80s\"", name);
    }
    return STATUS_OK;
}

static enum status read_bitsandbytes(const json_t *json, struct quant_settings *out,
                                     struct error *err)
{
    (void)out; /* Each matrix carries its own settings. */
    return require(json, "bnb_4bit_quant_type", "nf4, fp4", err);
}

/* The first tools wrote no "quant_method". */
static const char *guess_method(const json_t *json)
{
    if (json_member(json, "w_bit") != NULL)
        return "awq";
    if (json_member(json, "load_in_8bit") != NULL || json_member(json, "load_in_4bit") != NULL)
        return "bitsandbytes";
    return json_member(json, "bits") != NULL ? "gptq" : "";
}

enum status quant_settings_read(const json_t *json, struct quant_settings *out, struct error *err)
{
    static const struct {
        const char *name;
        enum quant_method method;
        enum status (*read)(const json_t *json, struct quant_settings *out, struct error *err);
    } methods[] = {
        {"fp8", QUANT_FP8, read_fp8},
        {"fbgemm_fp8", QUANT_FP8, read_row_scaled_fp8},
        {"gptq", QUANT_GPTQ, read_gptq},
        {"awq", QUANT_AWQ, read_awq},
        {"compressed-tensors", QUANT_COMPRESSED_TENSORS, read_compressed},
        {"bitsandbytes", QUANT_BITSANDBYTES, read_bitsandbytes},
    };
    const char *name = NULL;
    TRY(json_get_text(json, "quant_method", guess_method(json), &name, err));
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (strcasecmp(name, methods[i].name) != 0)
            continue;
        *out = (struct quant_settings){.method = methods[i].method};
        return methods[i].read(json, out, err);
    }
    return error_set(err, STATUS_UNSUPPORTED,
                     "the \"quant_method\" \"%.80s\" is not supported; gptq, awq, "
                     "compressed-tensors, bitsandbytes, fp8 and fbgemm_fp8 are" REMEDY,
                     name);
}
