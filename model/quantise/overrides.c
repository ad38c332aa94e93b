/* overrides.c: parses overrides, and matches them with the names that a matrix goes by. */
#include "model/quantise/overrides.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "model/quantise/rounding.h"

enum {
    TYPE_BYTES = 16,
    MATRIX_NAME_BYTES = 64,
    MAX_SHOWN_BYTES = 100,
};

/* Lists end early with NULL. A gate goes by its up matrix's name too, and the other way round. */
struct names {
    const char *words[4];
};

static enum status add_one(struct overrides *overrides, const char *text, size_t length,
                           struct error *err)
{
    const int shown = (int)MIN_OF(length, MAX_SHOWN_BYTES);
    const char *equals = memchr(text, '=', length);
    if (equals == NULL || equals == text)
        return error_set(err, STATUS_INVALID, "'%.*s' is not PATTERN=TYPE, such as attention=f16",
                         shown, text);
    const size_t pattern_length = (size_t)(equals - text);
    if (pattern_length >= OVERRIDE_PATTERN_BYTES)
        return error_set(err, STATUS_INVALID, "the pattern of '%.*s' has more than %d characters",
                         shown, text, OVERRIDE_PATTERN_BYTES - 1);
    if (overrides->count == MAX_OVERRIDES)
        return error_set(err, STATUS_INVALID, "there are more than %d overrides; use wildcards",
                         MAX_OVERRIDES);
    struct override item = {0};
    char type[TYPE_BYTES] = "";
    memcpy(type, equals + 1, MIN_OF(length - pattern_length - 1, sizeof type - 1));
    if (!layout_parse(type, &item.layout) ||
        !(layout_is_float(item.layout) || rounding_searches(item.layout)))
        return error_set(err, STATUS_INVALID,
                         "the type of '%.*s' must be f32, f16, bf16, q8_0, q6_k, q5_k, q5_1, q5_0, "
                         "q4_k, q4_1, q4_0, iq4_nl, q3_k or q2_k",
                         shown, text);
    for (size_t i = 0; i < pattern_length; i++)
        item.pattern[i] = (char)tolower((unsigned char)text[i]);
    overrides->items[overrides->count++] = item;
    return STATUS_OK;
}

enum status overrides_add(struct overrides *overrides, const char *text, struct error *err)
{
    for (;;) {
        const size_t length = strcspn(text, ",");
        TRY(add_one(overrides, text, length, err));
        if (text[length] == '\0')
            return STATUS_OK;
        text += length + 1;
    }
}

static struct names names_of(struct model_traits model, struct matrix_place place)
{
    static const struct names usual[MATRIX_ROLE_COUNT] = {
        [ROLE_QUERY] = {{"attention", "attn_q"}},
        [ROLE_KEY] = {{"attention", "attn_k"}},
        [ROLE_VALUE] = {{"attention", "attn_v"}},
        [ROLE_ATTENTION_OUT] = {{"attention", "attn_output"}},
        [ROLE_QUERY_DOWN] = {{"attention", "attn_q_a"}},
        [ROLE_KV_DOWN] = {{"attention", "attn_kv_a_mqa"}},
        [ROLE_GATE] = {{"mlp", "ffn_gate", "ffn_up"}},
        [ROLE_DOWN] = {{"mlp", "ffn_down"}},
        [ROLE_EXPERT_GATE] = {{"mlp", "experts", "ffn_gate_exps", "ffn_up_exps"}},
        [ROLE_EXPERT_DOWN] = {{"mlp", "experts", "ffn_down_exps"}},
        [ROLE_EMBEDDING] = {{"embedding", "token_embd"}},
        [ROLE_POSITIONS] = {{"position_embd"}},
        [ROLE_OUTPUT] = {{"output"}},
    };
    const bool is_up = place.role == ROLE_UP || place.role == ROLE_EXPERT_UP;
    const enum matrix_role role = is_up ? place.role - 1 : place.role;
    const bool has_experts = model.description->moe.layers[place.layer];
    if (role <= ROLE_VALUE && model.fused_qkv)
        return (struct names){{"attention", "attn_qkv"}};
    if (role == ROLE_QUERY && model.description->latent.query_rank != 0)
        return (struct names){{"attention", "attn_q_b"}};
    if (role == ROLE_GATE && has_experts)
        return (struct names){{"mlp", "ffn_gate_shexp", "ffn_up_shexp"}};
    if (role == ROLE_DOWN && has_experts)
        return (struct names){{"mlp", "ffn_down_shexp"}};
    if (role == ROLE_OUTPUT && model.tied_embeddings)
        return (struct names){{"output", "embedding", "token_embd"}};
    return usual[role];
}

/* The word may come with or without its layer, and with or without ".weight". */
static bool matches(const char *pattern, const char *word, struct matrix_place place)
{
    char layer[TYPE_BYTES] = "";
    if (place.role < ROLE_EMBEDDING)
        snprintf(layer, sizeof layer, "blk.%u.", place.layer);
    for (int form = 0; form < 4; form++) {
        char name[MATRIX_NAME_BYTES];
        snprintf(name, sizeof name, "%s%s%s", form & 1 ? layer : "", word,
                 form & 2 ? ".weight" : "");
        if (fnmatch(pattern, name, 0) == 0)
            return true;
    }
    return false;
}

uint64_t overrides_matching(const struct overrides *overrides, struct model_traits model,
                            struct matrix_place place)
{
    if (overrides == NULL)
        return 0;
    const struct names names = names_of(model, place);
    uint64_t matching = 0;
    for (uint32_t i = 0; i < overrides->count; i++)
        for (size_t j = 0; j < COUNT_OF(names.words) && names.words[j] != NULL; j++)
            matching |= (uint64_t)matches(overrides->items[i].pattern, names.words[j], place) << i;
    return matching;
}
