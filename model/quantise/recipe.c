/* recipe.c: the mixes that GGUF's names stand for, at the sizes that people expect of them. */
#include "model/quantise/recipe.h"

#include <strings.h>

#include "model/quantise/overrides.h"

const char *const recipe_names[RECIPE_COUNT + 1] = {"f32",    "f16",    "bf16", "q8_0",   "q6_k",
                                                    "q5_k_m", "q4_k_m", "q4_0", "q3_k_m", "q2_k"};

static const enum layout main_layouts[RECIPE_COUNT] = {
    LAYOUT_F32,  LAYOUT_F16,  LAYOUT_BF16, LAYOUT_Q8,   LAYOUT_Q6_K,
    LAYOUT_Q5_K, LAYOUT_Q4_K, LAYOUT_Q4,   LAYOUT_Q3_K, LAYOUT_Q2_K};

enum status recipe_parse(const char *name, enum recipe *out, struct error *err)
{
    for (enum recipe recipe = 0; recipe < RECIPE_COUNT; recipe++) {
        if (strcasecmp(name, recipe_names[recipe]) == 0) {
            *out = recipe;
            return STATUS_OK;
        }
    }
    return error_set(err, STATUS_INVALID,
                     "--quant must be f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m, q4_0, q3_k_m or "
                     "q2_k, not '%.64s'",
                     name);
}

enum layout recipe_main_layout(enum recipe recipe)
{
    return main_layouts[recipe];
}

/* Whether every matrix gets the same type. */
static bool is_uniform(const struct quantisation *quant)
{
    return layout_is_float(main_layouts[quant->recipe]) ||
           ((quant->recipe == RECIPE_Q8_0 || quant->recipe == RECIPE_Q4_0) &&
            quant->calibration == NULL);
}

bool quantisation_searches(const struct quantisation *quant)
{
    return !is_uniform(quant) || (quant->overrides != NULL && quant->overrides->count != 0);
}

/* Half of the layers: an eighth at either end, and one in three between them. */
static bool is_favoured(uint32_t layer, uint32_t layer_count)
{
    const uint32_t middle = layer_count / 8;
    return layer < middle || layer >= layer_count * 7 / 8 || (layer - middle) % 3 == 2;
}

/* Values and down matrices write straight to the residual stream, where errors weigh most. */
static enum layout finer_layout(enum recipe recipe, const struct model_description *model,
                                uint32_t layer, bool is_value)
{
    switch (recipe) {
    case RECIPE_Q5_K_M:
    case RECIPE_Q4_K_M:
        return is_favoured(layer, model->layer_count) ? LAYOUT_Q6_K : main_layouts[recipe];
    case RECIPE_Q3_K_M:
        return layer < (is_value ? 2 : model->layer_count / 16) ? LAYOUT_Q5_K : LAYOUT_Q4_K;
    case RECIPE_Q2_K:
        return is_value && model->head_count >= 4 * model->kv_head_count ? LAYOUT_Q4_K
                                                                         : LAYOUT_Q3_K;
    default:
        return main_layouts[recipe];
    }
}

static enum layout attention_out_layout(enum recipe recipe, bool is_mixtral)
{
    if (recipe != RECIPE_Q4_K_M && recipe != RECIPE_Q3_K_M && recipe != RECIPE_Q2_K)
        return main_layouts[recipe];
    if (is_mixtral)
        return LAYOUT_Q5_K;
    return recipe == RECIPE_Q2_K ? LAYOUT_Q3_K : LAYOUT_Q4_K;
}

static enum layout mixed_layout(enum recipe recipe, struct model_traits model,
                                struct matrix_place place)
{
    /* Beside eight large experts, attention costs next to nothing. */
    const bool is_mixtral = model.description->moe.gating.expert_count == 8;
    switch (model.fused_qkv && place.role <= ROLE_VALUE ? ROLE_VALUE : place.role) {
    case ROLE_OUTPUT:
        return recipe == RECIPE_Q8_0 ? LAYOUT_Q8 : LAYOUT_Q6_K;
    case ROLE_POSITIONS:
        return LAYOUT_F16;
    case ROLE_KEY:
        return is_mixtral ? LAYOUT_Q8 : main_layouts[recipe];
    case ROLE_VALUE:
        return is_mixtral ? LAYOUT_Q8 : finer_layout(recipe, model.description, place.layer, true);
    case ROLE_ATTENTION_OUT:
        return attention_out_layout(recipe, is_mixtral);
    case ROLE_DOWN:
    case ROLE_EXPERT_DOWN:
        return finer_layout(recipe, model.description, place.layer, false);
    default:
        return main_layouts[recipe];
    }
}

/* GGUF has whole groups only. */
static enum layout fit_width(enum layout layout, uint32_t columns)
{
    if (layout_is_float(layout) || columns % layout_group_columns(layout) == 0)
        return layout;
    if (columns % BLOCK_COLUMNS != 0)
        return LAYOUT_F16;
    switch (layout) {
    case LAYOUT_Q6_K:
        return LAYOUT_Q8;
    case LAYOUT_Q5_K:
        return LAYOUT_Q5_1;
    case LAYOUT_Q4_K:
        return LAYOUT_Q5_0;
    default:
        return LAYOUT_IQ4_NL;
    }
}

enum layout quantisation_layout(const struct quantisation *quant, struct model_traits model,
                                struct matrix_place place, uint32_t columns)
{
    const enum layout main_layout = main_layouts[quant->recipe];
    const uint64_t matches = overrides_matching(quant->overrides, model, place);
    if (matches != 0)
        return fit_width(quant->overrides->items[63 - __builtin_clzll(matches)].layout, columns);
    if (layout_is_float(main_layout))
        return main_layout;
    if (!is_uniform(quant))
        return fit_width(mixed_layout(quant->recipe, model, place), columns);
    if (place.role == ROLE_OUTPUT && model.fragile_output)
        return LAYOUT_F16;
    return quant->for_gguf ? fit_width(main_layout, columns) : main_layout;
}

enum layout quantisation_layout_from(const struct quantisation *quant, struct model_traits model,
                                     struct matrix_place place, uint32_t columns,
                                     enum layout stored)
{
    const enum layout wanted = quantisation_layout(quant, model, place, columns);
    /* FP8 is finer than any recipe, and slower. */
    if (layout_is_float(wanted) || layout_is_float(stored) || layout_kind(stored) == LAYOUT_FP8 ||
        (quant->for_gguf && layout_has_parameters(stored)))
        return wanted;
    return layout_tile_bytes(stored, columns) <= layout_tile_bytes(wanted, columns) ? stored
                                                                                    : wanted;
}
