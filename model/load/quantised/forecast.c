/* forecast.c: applies each tool's rules for choosing modules to the names of a model's matrices.
 *
 * A layer's first expert stands for all of them. Later rules override earlier ones. */
#include "model/load/quantised/forecast.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdio.h>
#include <strings.h>

#include "base/macros.h"
#include "model/load/family.h"
#include "model/load/quantised/coded_matrix.h"

#define KEPT LAYOUT_COUNT /* The matrix is not quantised. */

enum {
    NAME_BYTES = 160,
    MAX_RULES = 256,
    MAX_PATTERN_BYTES = 1024,
    MATCH_STEPS = 1000, /* A pattern that needs more for a name is dropped. */
    BITSANDBYTES_BLOCK = 64,
};

struct forecast {
    struct model_config *config;
    const struct family *family;
    uint32_t rule_count;
};

struct module_name {
    char text[NAME_BYTES]; /* Empty if the model has no such matrix. */
};

static const char *attention_name(const struct forecast *forecast, enum matrix_role role)
{
    const struct latent_names *latent = forecast->family->latent_names;
    if (role == ROLE_QUERY && forecast->config->description.latent.query_rank != 0)
        return latent->query_up;
    if (role <= ROLE_DOWN)
        return forecast->family->names->linears[role];
    if (latent == NULL || role < ROLE_QUERY_DOWN)
        return NULL;
    return role == ROLE_QUERY_DOWN ? latent->query_down
           : role == ROLE_KV_DOWN  ? latent->kv_down
                                   : latent->kv_up;
}

static struct module_name name_at(const struct forecast *forecast, enum matrix_role role,
                                  uint32_t layer)
{
    const struct tensor_names *names = forecast->family->names;
    const struct expert_names *experts = forecast->family->expert_names;
    struct module_name name = {""};
    if (role == ROLE_OUTPUT && layer == 0 && !forecast->config->tied_embeddings)
        snprintf(name.text, sizeof name.text, "%s", names->output);
    if (role >= ROLE_ROUTER && (role < ROLE_QUERY_DOWN || role >= ROLE_EMBEDDING))
        return name;
    const int used =
        snprintf(name.text, sizeof name.text, "%s%s.%u.", names->prefix, names->layers, layer);
    char *rest = name.text + used;
    const size_t room = sizeof name.text - (size_t)used;
    const bool routed = forecast->config->description.moe.layers[layer];
    if (routed && role >= ROLE_GATE && role <= ROLE_EXPERT_DOWN) {
        const char *owner = role >= ROLE_EXPERT_GATE ? "experts.0" : experts->shared;
        const char *own = experts->single[(role - ROLE_GATE) % EXPERT_MATRIX_COUNT];
        if (owner != NULL)
            snprintf(rest, room, "%s.%s.%s", experts->blocks[0], owner, own != NULL ? own : "");
    } else if (attention_name(forecast, role) != NULL) {
        snprintf(rest, room, "%s", attention_name(forecast, role));
    }
    if (rest[0] == '\0')
        name.text[0] = '\0';
    return name;
}

typedef bool name_test(void *context, const char *name);

/* A NULL test takes every matrix of the layers. */
static void apply(struct forecast *forecast, name_test *test, void *context, enum layout layout)
{
    if (forecast->rule_count++ >= MAX_RULES)
        return;
    for (uint32_t layer = 0; layer < forecast->config->description.layer_count; layer++) {
        for (enum matrix_role role = 0; role < MATRIX_ROLE_COUNT; role++) {
            const struct module_name name = name_at(forecast, role, layer);
            if (name.text[0] != '\0' &&
                (test != NULL ? test(context, name.text) : role != ROLE_OUTPUT))
                forecast->config->matrix_layouts[layer][role] = (uint16_t)layout;
        }
    }
}

struct pattern {
    pcre2_code *code;
    pcre2_match_data *data;
    pcre2_match_context *limits;
    bool dropped;
};

static bool matches(void *context, const char *name)
{
    struct pattern *pattern = context;
    if (pattern->dropped)
        return false;
    const int result = pcre2_match(pattern->code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0,
                                   PCRE2_ANCHORED, pattern->data, pattern->limits);
    pattern->dropped = result < PCRE2_ERROR_NOMATCH;
    return result >= 0;
}

static void apply_pattern(struct forecast *forecast, const char *text, enum layout layout)
{
    if (strlen(text) > MAX_PATTERN_BYTES || forecast->rule_count >= MAX_RULES)
        return;
    int failure = 0;
    PCRE2_SIZE offset = 0;
    struct pattern pattern = {
        .code = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, 0, &failure, &offset, NULL),
        .data = pcre2_match_data_create(1, NULL),
        .limits = pcre2_match_context_create(NULL),
    };
    pattern.dropped = pattern.code == NULL || pattern.data == NULL || pattern.limits == NULL;
    if (!pattern.dropped)
        pcre2_set_match_limit(pattern.limits, MATCH_STEPS);
    apply(forecast, matches, &pattern, layout);
    pcre2_match_context_free(pattern.limits);
    pcre2_match_data_free(pattern.data);
    pcre2_code_free(pattern.code);
}

/* Whether a set has any run of the name's dotted parts. */
static bool is_named(void *set, const char *name)
{
    for (const char *start = name; *start != '\0'; start += *start == '.') {
        for (const char *end = start; *end != '\0'; end += *end == '.') {
            end += strcspn(end, ".");
            if (json_object_getn(set, start, (size_t)(end - start)) != NULL)
                return true;
        }
        start += strcspn(start, ".");
    }
    return false;
}

/* Of names, and of patterns after "re:". */
static void apply_list(struct forecast *forecast, const json_t *list, enum layout layout)
{
    json_t *set = json_object();
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *text = json_string_value(json_array_get(list, i));
        if (text != NULL && strncmp(text, "re:", 3) == 0)
            apply_pattern(forecast, text + 3, layout);
        else if (text != NULL)
            json_object_set_new(set, text, json_null());
    }
    if (json_object_size(set) != 0)
        apply(forecast, is_named, set, layout);
    json_decref(set);
}

static enum layout layout_of(enum layout kind, struct scale_block block, enum layout scale_type,
                             bool has_zeros)
{
    return coded_layout(&(struct coded_matrix){.kind = kind,
                                               .columns = UINT32_MAX,
                                               .block = block,
                                               .scale_type = scale_type,
                                               .has_zeros = has_zeros});
}

/* `own` is the settings themselves, or those of some modules. */
static enum layout gptq_layout(const struct quant_settings *parsed, const json_t *settings,
                               const json_t *own)
{
    struct error ignored;
    struct scale_block block = parsed->blocks[0];
    (void)quant_block_read(own, block.columns, &block, &ignored);
    const json_t *bits = json_member(json_member(own, "bits") != NULL ? own : settings, "bits");
    return layout_of(json_number_value(bits) == 8 ? LAYOUT_INT8 : LAYOUT_INT4, block, LAYOUT_F16,
                     !parsed->symmetric);
}

/* Of GPTQModel's overrides, the first that matches counts. */
static void forecast_gptq(struct forecast *forecast, const json_t *settings)
{
    const struct quant_settings *parsed = &forecast->config->quantisation;
    const enum layout layout = gptq_layout(parsed, settings, settings);
    apply(forecast, NULL, NULL, layout);
    if (json_is_true(json_member(settings, "lm_head")))
        apply_pattern(forecast, forecast->family->names->output, layout);
    json_t *overrides = json_member(settings, "dynamic");
    const char *patterns[MAX_RULES / 2];
    size_t count = 0;
    for (void *at = json_object_iter(overrides); at != NULL && count < COUNT_OF(patterns);
         at = json_object_iter_next(overrides, at))
        patterns[count++] = json_object_iter_key(at);
    while (count-- > 0) {
        const char *text = patterns[count];
        const bool has_sign = (text[0] == '+' || text[0] == '-') && text[1] == ':';
        apply_pattern(forecast, text + (has_sign ? 2 : 0),
                      has_sign && text[0] == '-'
                          ? KEPT
                          : gptq_layout(parsed, settings, json_member(overrides, text)));
    }
}

static enum layout compressed_layout(const struct model_config *config, const json_t *weights)
{
    struct error ignored;
    struct scale_block block = {0};
    (void)quant_block_read(weights, 0, &block, &ignored);
    const char *type = json_string_value(json_member(weights, "type"));
    const enum layout kind = type != NULL && strcasecmp(type, "float") == 0 ? LAYOUT_FP8
                             : json_number_value(json_member(weights, "num_bits")) == 4
                                 ? LAYOUT_INT4
                                 : LAYOUT_INT8;
    return layout_of(kind, block, config->stored_layout,
                     json_is_false(json_member(weights, "symmetric")));
}

static bool targets_linears(const json_t *targets)
{
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *text = json_string_value(json_array_get(targets, i));
        if (text != NULL && strcmp(text, "Linear") == 0)
            return true;
    }
    return false;
}

/* A target's name counts for more than its class. */
static void forecast_compressed(struct forecast *forecast, const json_t *settings)
{
    for (int by_name = 0; by_name <= 1; by_name++) {
        const char *name = NULL;
        json_t *group = NULL;
        json_object_foreach (json_member(settings, "config_groups"), name, group) {
            const json_t *weights = json_member(group, "weights");
            const json_t *targets = json_member(group, "targets");
            if (weights != NULL && by_name)
                apply_list(forecast, targets, compressed_layout(forecast->config, weights));
            else if (weights != NULL && targets_linears(targets))
                apply_pattern(forecast, "", compressed_layout(forecast->config, weights));
        }
    }
}

static enum layout bitsandbytes_layout(const json_t *settings)
{
    if (!json_is_true(json_member(settings, "load_in_4bit")))
        return layout_of(LAYOUT_INT8, (struct scale_block){1, 0}, LAYOUT_F32, false);
    const char *type = json_string_value(json_member(settings, "bnb_4bit_quant_type"));
    return layout_of(type != NULL && strcasecmp(type, "nf4") == 0 ? LAYOUT_NF4 : LAYOUT_FP4,
                     (struct scale_block){1, BITSANDBYTES_BLOCK}, LAYOUT_F32, false);
}

enum status quant_forecast(const json_t *settings, struct model_config *config, struct error *err)
{
    static const char *const exclusions[] = {"ignore", "ignored_layers", "modules_to_not_convert",
                                             "llm_int8_skip_modules"};
    struct forecast forecast = {.config = config};
    TRY(family_find(config->family, &forecast.family, err));
    for (uint32_t layer = 0; layer < config->description.layer_count; layer++)
        for (enum matrix_role role = 0; role < MATRIX_ROLE_COUNT; role++)
            config->matrix_layouts[layer][role] = KEPT;
    const struct quant_settings *parsed = &config->quantisation;
    if (parsed->method == QUANT_FP8)
        apply(&forecast, NULL, NULL, layout_of(LAYOUT_FP8, parsed->blocks[0], LAYOUT_F32, false));
    else if (parsed->method == QUANT_BITSANDBYTES)
        apply(&forecast, NULL, NULL, bitsandbytes_layout(settings));
    else if (parsed->method == QUANT_COMPRESSED_TENSORS)
        forecast_compressed(&forecast, settings);
    else
        forecast_gptq(&forecast, settings);
    for (size_t i = 0; i < COUNT_OF(exclusions); i++)
        apply_list(&forecast, json_member(settings, exclusions[i]), KEPT);
    /* Experts that are published fused are no linear modules, which alone those tools quantise. */
    const struct expert_names *experts = forecast.family->expert_names;
    if (parsed->method != QUANT_FP8 && experts != NULL && experts->fused[0] != NULL)
        for (uint32_t layer = 0; layer < config->description.layer_count; layer++)
            for (enum matrix_role role = ROLE_EXPERT_GATE; role <= ROLE_EXPERT_DOWN; role++)
                config->matrix_layouts[layer][role] = KEPT;
    return STATUS_OK;
}

/* Experts may be fused, and are then all alike. */
static const struct stored_tensor *find_matrix(const struct forecast *forecast,
                                               const struct checkpoint *checkpoint,
                                               enum matrix_role role, uint32_t layer)
{
    const struct expert_names *experts = forecast->family->expert_names;
    const struct module_name module = name_at(forecast, role, layer);
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s.weight", module.text);
    const bool is_expert = strstr(module.text, ".experts.0.") != NULL;
    const struct stored_tensor *tensor = checkpoint_find(checkpoint, name);
    for (size_t i = 0; tensor == NULL && is_expert && i < 2 * COUNT_OF(experts->blocks); i++) {
        const char *block = experts->blocks[i / 2];
        const char *fused =
            (i % 2 == 0 ? experts->fused : standard_fused_experts)[role == ROLE_EXPERT_DOWN];
        if (block == NULL || fused == NULL)
            continue;
        snprintf(name, sizeof name, "%s%s.%u.%s.%s", forecast->family->names->prefix,
                 forecast->family->names->layers, layer, block, fused);
        tensor = checkpoint_find(checkpoint, name);
    }
    return tensor;
}

enum status quant_forecast_correct(const struct checkpoint *checkpoint, struct model_config *config,
                                   struct error *err)
{
    struct forecast forecast = {.config = config};
    TRY(family_find(config->family, &forecast.family, err));
    for (uint32_t layer = 0; layer < config->description.layer_count; layer++) {
        for (enum matrix_role role = 0; role < MATRIX_ROLE_COUNT; role++) {
            const struct stored_tensor *tensor = find_matrix(&forecast, checkpoint, role, layer);
            if (tensor != NULL)
                config->matrix_layouts[layer][role] = (uint16_t)tensor->layout;
        }
    }
    return STATUS_OK;
}

enum layout quant_forecast_main_layout(const struct model_config *config)
{
    const uint32_t last = config->description.layer_count - 1;
    const enum matrix_role role = config->description.moe.layers[last] ? ROLE_EXPERT_UP : ROLE_UP;
    if (config->quantisation.method == QUANT_NONE || config->matrix_layouts[last][role] == KEPT)
        return config->stored_layout;
    return (enum layout)config->matrix_layouts[last][role];
}
