/* config_keys.c: a table of the keys that differ only in name, and the few that need more. */
#include "model/load/gguf/config_keys.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "base/macros.h"

enum {
    SIGMOID_GATING = 2,
    V3_EXPERTS = 256,
    V3_VOCABULARY = 129280,
    V3_GROUPS = 8,
    V3_TOP_GROUPS = 4,
};

enum absence {
    REFUSED,
    UNSET,     /* A zero too, as for llama.cpp. A later key of the table may then set it. */
    DEFAULTED, /* Likewise, but it gets the fallback. */
    OMITTED,   /* Here a zero counts. */
};

/* The names of architectures, each between spaces; NULL for all. */
#define ROTARY " llama qwen2 qwen3 qwen3moe granitemoe deepseek2 "
#define GROUPED " llama qwen2 qwen3 qwen3moe granitemoe "
#define MIXTURES " qwen3moe granitemoe deepseek2 "
#define GRANITE " granitemoe "
#define DEEPSEEK " deepseek2 "
#define GPT2 " gpt2 "

static const struct key {
    const char *architectures;
    const char *own; /* After the architecture's name, unless it is for all of them. */
    const char *json;
    enum gguf_kind kind;
    enum absence absence;
    double fallback;
} keys[] = {
    {ROTARY, "context_length", "max_position_embeddings", GGUF_INTEGERS, REFUSED, 0},
    {ROTARY, "block_count", "num_hidden_layers", GGUF_INTEGERS, REFUSED, 0},
    {ROTARY, "embedding_length", "hidden_size", GGUF_INTEGERS, REFUSED, 0},
    {ROTARY, "feed_forward_length", "intermediate_size", GGUF_INTEGERS, REFUSED, 0},
    {ROTARY, "attention.head_count", "num_attention_heads", GGUF_INTEGERS, REFUSED, 0},
    {ROTARY, "attention.layer_norm_rms_epsilon", "rms_norm_eps", GGUF_NUMBERS, REFUSED, 0},
    {GROUPED, "attention.head_count_kv", "num_key_value_heads", GGUF_INTEGERS, UNSET, 0},
    {GROUPED, "attention.key_length", "head_dim", GGUF_INTEGERS, UNSET, 0},

    {ROTARY, "rope.freq_base", "rope_theta", GGUF_NUMBERS, DEFAULTED, 10000},
    {ROTARY, "rope.scaling.factor", "factor", GGUF_NUMBERS, UNSET, 0},
    {ROTARY, "rope.scale_linear", "factor", GGUF_NUMBERS, DEFAULTED, 1},
    {ROTARY, "rope.scaling.original_context_length", "original_max_position_embeddings",
     GGUF_INTEGERS, UNSET, 0},
    {ROTARY, "rope.scaling.yarn_beta_fast", "beta_fast", GGUF_NUMBERS, UNSET, 0},
    {ROTARY, "rope.scaling.yarn_beta_slow", "beta_slow", GGUF_NUMBERS, UNSET, 0},
    {ROTARY, "rope.scaling.yarn_truncate", "truncate", GGUF_BOOLS, OMITTED, 0},
    {ROTARY, "rope.scaling.yarn_attn_factor", "attention_factor", GGUF_NUMBERS, UNSET, 0},

    {GPT2, "context_length", "n_positions", GGUF_INTEGERS, REFUSED, 0},
    {GPT2, "block_count", "n_layer", GGUF_INTEGERS, REFUSED, 0},
    {GPT2, "embedding_length", "n_embd", GGUF_INTEGERS, REFUSED, 0},
    {GPT2, "feed_forward_length", "n_inner", GGUF_INTEGERS, REFUSED, 0},
    {GPT2, "attention.head_count", "n_head", GGUF_INTEGERS, REFUSED, 0},
    {GPT2, "attention.layer_norm_epsilon", "layer_norm_epsilon", GGUF_NUMBERS, REFUSED, 0},

    {MIXTURES, "expert_count", "num_local_experts", GGUF_INTEGERS, REFUSED, 0},
    {MIXTURES, "expert_used_count", "num_experts_per_tok", GGUF_INTEGERS, REFUSED, 0},
    {" llama ", "expert_count", "num_local_experts", GGUF_INTEGERS, UNSET, 0},
    {" llama ", "expert_used_count", "num_experts_per_tok", GGUF_INTEGERS, UNSET, 0},
    {" qwen3moe deepseek2 ", "expert_feed_forward_length", "moe_intermediate_size", GGUF_INTEGERS,
     REFUSED, 0},
    {" qwen3moe ", "expert_weights_norm", "norm_topk_prob", GGUF_BOOLS, DEFAULTED, 1},

    {GRANITE, "embedding_scale", "embedding_multiplier", GGUF_NUMBERS, UNSET, 0},
    {GRANITE, "residual_scale", "residual_multiplier", GGUF_NUMBERS, UNSET, 0},
    {GRANITE, "attention.scale", "attention_multiplier", GGUF_NUMBERS, UNSET, 0},
    {GRANITE, "logit_scale", "logits_scaling", GGUF_NUMBERS, UNSET, 0},

    {DEEPSEEK, "attention.q_lora_rank", "q_lora_rank", GGUF_INTEGERS, UNSET, 0},
    {DEEPSEEK, "attention.kv_lora_rank", "kv_lora_rank", GGUF_INTEGERS, REFUSED, 0},
    {DEEPSEEK, "rope.dimension_count", "qk_rope_head_dim", GGUF_INTEGERS, REFUSED, 0},
    {DEEPSEEK, "attention.key_length_mla", "qk_nope_head_dim", GGUF_INTEGERS, UNSET, 0},
    {DEEPSEEK, "attention.key_length", "qk_nope_head_dim", GGUF_INTEGERS, REFUSED, 0},
    {DEEPSEEK, "attention.value_length_mla", "v_head_dim", GGUF_INTEGERS, UNSET, 0},
    {DEEPSEEK, "attention.value_length", "v_head_dim", GGUF_INTEGERS, REFUSED, 0},
    {DEEPSEEK, "rope.scaling.yarn_log_multiplier", "mscale_all_dim", GGUF_NUMBERS, UNSET, 0},
    {DEEPSEEK, "leading_dense_block_count", "first_k_dense_replace", GGUF_INTEGERS, DEFAULTED, 0},
    {DEEPSEEK, "nextn_predict_layers", "num_nextn_predict_layers", GGUF_INTEGERS, DEFAULTED, 0},
    {DEEPSEEK, "expert_shared_count", "n_shared_experts", GGUF_INTEGERS, UNSET, 0},
    {DEEPSEEK, "expert_group_count", "n_group", GGUF_INTEGERS, UNSET, 0},
    {DEEPSEEK, "expert_group_used_count", "topk_group", GGUF_INTEGERS, UNSET, 0},
    {DEEPSEEK, "expert_weights_scale", "routed_scaling_factor", GGUF_NUMBERS, DEFAULTED, 1},
    {DEEPSEEK, "expert_weights_norm", "norm_topk_prob", GGUF_BOOLS, DEFAULTED, 0},

    {NULL, "general.sampling.temp", "temperature", GGUF_NUMBERS, OMITTED, 0},
    {NULL, "general.sampling.top_k", "top_k", GGUF_INTEGERS, OMITTED, 0},
    {NULL, "general.sampling.top_p", "top_p", GGUF_NUMBERS, OMITTED, 0},
    {NULL, "general.sampling.min_p", "min_p", GGUF_NUMBERS, OMITTED, 0},
    {NULL, "general.sampling.penalty_repeat", "repetition_penalty", GGUF_NUMBERS, UNSET, 0},
};

struct gguf_key gguf_key_of(const struct gguf_source *source, const char *name)
{
    struct gguf_key key;
    snprintf(key.text, sizeof key.text, "%s.%s", source->architecture->name, name);
    return key;
}

bool gguf_layer_has(const struct gguf_source *source, uint32_t layer, const char *name)
{
    struct gguf_tensor_name whole;
    snprintf(whole.text, sizeof whole.text, "blk.%u.%s", layer, name);
    return checkpoint_find(source->checkpoint, whole.text) != NULL;
}

/* False if the key is not one of the source's architecture. */
static bool spell(const struct gguf_source *source, const struct key *key, struct gguf_key *out)
{
    if (key->architectures == NULL) {
        snprintf(out->text, sizeof out->text, "%s", key->own);
        return true;
    }
    snprintf(out->text, sizeof out->text, " %s ", source->architecture->name);
    const bool applies = strstr(key->architectures, out->text) != NULL;
    *out = gguf_key_of(source, key->own);
    return applies;
}

static enum status put(json_t *json, const char *key, json_t *value, struct error *err)
{
    return json_object_set_new(json, key, value) == 0 ? STATUS_OK : error_no_memory(err);
}

/* 0 if it is unset. Integers are small enough to be exact. */
static double number_of(const json_t *json, const char *key)
{
    return json_number_value(json_object_get(json, key));
}

/* *out stays as it was if the key is absent. */
static enum status read_value(const struct gguf *file, const char *key, enum gguf_kind kind,
                              double *out, struct error *err)
{
    if (kind == GGUF_NUMBERS)
        return gguf_get_number(file, key, out, err);
    int64_t integer = (int64_t)*out;
    bool flag = *out != 0;
    TRY(kind == GGUF_BOOLS ? gguf_get_bool(file, key, &flag, err)
                           : gguf_get_integer(file, key, -1, UINT32_MAX, &integer, err));
    *out = kind == GGUF_BOOLS ? flag : (double)integer;
    return STATUS_OK;
}

static enum status copy_key(const struct gguf *file, const struct key *key, const char *name,
                            json_t *json, struct error *err)
{
    if (key->absence == REFUSED)
        TRY(gguf_require(file, name, err));
    double value = key->fallback;
    TRY(read_value(file, name, key->kind, &value, err));
    if (key->absence == OMITTED ? gguf_find(file, name) == NULL
                                : key->absence == UNSET && value == 0)
        return put(json, key->json, json_null(), err);
    if (key->kind == GGUF_BOOLS)
        return put(json, key->json, json_boolean(value != 0), err);
    if (value == 0)
        value = key->fallback;
    return put(json, key->json,
               key->kind == GGUF_NUMBERS ? json_real(value) : json_integer((json_int_t)value), err);
}

static enum status put_vocabulary(const struct gguf_source *source, json_t *json, struct error *err)
{
    const struct stored_tensor *table = checkpoint_find(source->checkpoint, "token_embd.weight");
    if (table == NULL || table->rank != 2 || table->shape[0] > CONFIG_MAX_VOCAB)
        return error_set(err, STATUS_INVALID,
                         "%s needs a matrix token_embd.weight, for at most %d tokens",
                         source->file->path, CONFIG_MAX_VOCAB);
    const bool tied = checkpoint_find(source->checkpoint, "output.weight") == NULL;
    TRY(put(json, "tie_word_embeddings", json_boolean(tied), err));
    return put(json, "vocab_size", json_integer((json_int_t)table->shape[0]), err);
}

/* Some families have another default for these than GGUF has. */
static enum status put_head_defaults(json_t *json, struct error *err)
{
    const double heads = fmax(number_of(json, "num_attention_heads"), 1);
    if (json_member(json, "head_dim") == NULL)
        TRY(put(json, "head_dim",
                json_integer((json_int_t)(number_of(json, "hidden_size") / heads)), err));
    if (json_member(json, "attention_multiplier") != NULL)
        return STATUS_OK;
    return put(json, "attention_multiplier",
               json_real(1 / sqrt(fmax(number_of(json, "head_dim"), 1))), err);
}

static enum status put_rope(const struct gguf_source *source, json_t *json, struct error *err)
{
    const struct gguf_key key = gguf_key_of(source, "rope.scaling.type");
    const char *type = "linear";
    TRY(gguf_get_string(source->file, key.text, &type, err));
    const bool linear = strcasecmp(type, "linear") == 0;
    if (strcasecmp(type, "none") == 0 || (linear && number_of(json, "factor") == 1))
        return STATUS_OK;
    if (!linear && strcasecmp(type, "yarn") != 0)
        return error_set(err, STATUS_UNSUPPORTED,
                         "%s: the \"%s\" \"%.80s\" is not supported; none, linear and yarn are",
                         source->file->path, key.text, type);
    /* The converter also stores here an "attn_factor" below 1, which transformers ignores. */
    if (number_of(json, "attention_factor") < 1)
        json_object_del(json, "attention_factor");
    TRY(put(json, "rope_type", json_string(linear ? "linear" : "yarn"), err));
    return put(json, "rope_scaling", json_copy(json), err);
}

static enum status subtract(json_t *json, const char *key, const char *other, struct error *err)
{
    return put(json, key, json_integer((json_int_t)(number_of(json, key) - number_of(json, other))),
               err);
}

/* Until October 2025 the converter left the groups out. DeepSeek's own V3 and R1 are known by their
 * sizes; other models of the architecture, such as Kimi K2, have one group. */
static enum status put_missing_groups(const struct gguf_source *source, json_t *json,
                                      struct error *err)
{
    if (gguf_find(source->file, gguf_key_of(source, "expert_group_count").text) != NULL ||
        gguf_find(source->file, gguf_key_of(source, "expert_group_used_count").text) != NULL ||
        number_of(json, "num_local_experts") != V3_EXPERTS ||
        number_of(json, "vocab_size") != V3_VOCABULARY)
        return STATUS_OK;
    log_info("%s does not say how its experts are grouped; assuming DeepSeek-V3's %d of %d groups",
             source->file->path, V3_TOP_GROUPS, V3_GROUPS);
    TRY(put(json, "n_group", json_integer(V3_GROUPS), err));
    return put(json, "topk_group", json_integer(V3_TOP_GROUPS), err);
}

static enum status put_deepseek(const struct gguf_source *source, json_t *json, struct error *err)
{
    TRY(subtract(json, "num_hidden_layers", "num_nextn_predict_layers", err));
    TRY(subtract(json, "qk_nope_head_dim", "qk_rope_head_dim", err));
    /* The file has a tenth of it, and takes "mscale" to be the same. */
    const double mscale = fmin(fmax(number_of(json, "mscale_all_dim"), 0), 1e30);
    TRY(put(json, "mscale_all_dim", json_real((float)mscale / 0.1F), err));
    TRY(put(json, "mscale", json_real((float)mscale / 0.1F), err));

    /* Without the key it is DeepSeek-V2, unless it has V3's bias. */
    const struct gguf_key key = gguf_key_of(source, "expert_gating_func");
    const uint32_t first = (uint32_t)fmax(number_of(json, "first_k_dense_replace"), 0);
    int64_t gating = gguf_layer_has(source, first, "exp_probs_b.bias") ? SIGMOID_GATING : 0;
    TRY(gguf_get_integer(source->file, key.text, 0, INT32_MAX, &gating, err));
    if (gating != SIGMOID_GATING)
        return error_set(err, STATUS_UNSUPPORTED,
                         "%s: only DeepSeek-V3's sigmoid gating is supported, for which \"%s\" is "
                         "%d; DeepSeek-V2 is not",
                         source->file->path, key.text, SIGMOID_GATING);
    return put_missing_groups(source, json, err);
}

/* No key says which of Qwen's layers are dense. */
static enum status put_dense_layers(const struct gguf_source *source, json_t *json,
                                    struct error *err)
{
    json_t *layers = json_array();
    TRY(put(json, "mlp_only_layers", layers, err));
    for (uint32_t layer = 0; layer < MODEL_MAX_LAYERS; layer++)
        if (gguf_layer_has(source, layer, "ffn_down.weight") &&
            json_array_append_new(layers, json_integer(layer)) != 0)
            return error_no_memory(err);
    return STATUS_OK;
}

static enum status put_family(const struct gguf_source *source, json_t *json, struct error *err)
{
    const struct family *family = source->architecture->family;
    if (family == &family_llama && json_member(json, "num_local_experts") != NULL) {
        family = &family_mixtral;
        TRY(gguf_require(source->file, gguf_key_of(source, "expert_used_count").text, err));
    }
    if (family == &family_qwen3_moe)
        TRY(put_dense_layers(source, json, err));
    if (family == &family_deepseek_v3)
        TRY(put_deepseek(source, json, err));
    else if (family != &family_gpt2)
        TRY(put_head_defaults(json, err));
    return put(json, "model_type", json_string(family->model_type), err);
}

enum status gguf_translate_keys(const struct gguf_source *source, json_t *json, struct error *err)
{
    for (const struct key *key = keys; key < keys + COUNT_OF(keys); key++) {
        struct gguf_key name;
        if (spell(source, key, &name) && json_member(json, key->json) == NULL)
            TRY(copy_key(source->file, key, name.text, json, err));
    }
    /* GGUF has no "do_sample": a model that says how to sample means to. */
    const bool samples = json_member(json, "temperature") || json_member(json, "top_k") ||
                         json_member(json, "top_p") || json_member(json, "min_p");
    TRY(put(json, "do_sample", json_boolean(samples), err));
    TRY(put_vocabulary(source, json, err));
    TRY(put_family(source, json, err));
    return source->architecture->family == &family_gpt2 ? STATUS_OK : put_rope(source, json, err);
}

static void restore_key(const struct gguf_source *source, const struct key *key, const char *name,
                        struct error *err)
{
    char quoted[sizeof(struct gguf_key)];
    char less[2 * sizeof(struct gguf_key)] = "";
    snprintf(quoted, sizeof quoted, "\"%s\"", key->json);
    const struct error before = *err;
    const char *found = strstr(before.message, quoted);
    if (found == NULL)
        return;
    if (strcmp(key->json, "qk_nope_head_dim") == 0)
        snprintf(less, sizeof less, " less \"%s\"",
                 gguf_key_of(source, "rope.dimension_count").text);
    error_record(err, before.status, "%.*s\"%s\"%s%s", (int)(found - before.message),
                 before.message, name, less, found + strlen(quoted));
}

void gguf_restore_keys(const struct gguf_source *source, struct error *err)
{
    /* Of two keys for one value, the one that the file has comes first. */
    for (int even_absent = 0; even_absent <= 1; even_absent++) {
        for (const struct key *key = keys; key < keys + COUNT_OF(keys); key++) {
            struct gguf_key name;
            if (spell(source, key, &name) && (even_absent || gguf_find(source->file, name.text)))
                restore_key(source, key, name.text, err);
        }
    }
}
