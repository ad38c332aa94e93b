/* layout_choice.c: see layout_choice.h. */
#include "model/load/layout_choice.h"

struct model_traits layout_choice_traits(const struct layout_choice *choice)
{
    return (struct model_traits){
        .description = &choice->config->description,
        .tied_embeddings = choice->config->tied_embeddings,
        .fused_qkv = choice->family->names->fused_qkv,
        .fragile_output = choice->family->fragile_output,
    };
}

static uint32_t columns_of(const struct model_description *model, struct matrix_place place)
{
    switch (place.role) {
    case ROLE_QUERY:
        return model->latent.query_rank != 0 ? model->latent.query_rank : model->hidden_size;
    case ROLE_ATTENTION_OUT:
        return model->head_count * model->head_dim;
    case ROLE_DOWN:
        return model_layer_mlp_size(model, place.layer);
    case ROLE_EXPERT_DOWN:
        return model->moe.expert_size;
    default:
        return model->hidden_size;
    }
}

static enum layout float_layout(const struct quantisation *quant, enum layout stored)
{
    if (quant != NULL && layout_is_float(recipe_main_layout(quant->recipe)))
        return recipe_main_layout(quant->recipe);
    if (layout_is_float(stored))
        return stored;
    /* Only F32 holds a code times its scale, but beside --quant's integers BF16 is fine enough. */
    return quant != NULL ? LAYOUT_BF16 : LAYOUT_F32;
}

enum layout layout_choice_of(const struct layout_choice *choice, struct matrix_place place,
                             enum layout stored)
{
    if (matrix_stays_float(place.role))
        return float_layout(choice->quant, stored);
    if (choice->quant == NULL)
        return stored;
    return quantisation_layout_from(choice->quant, layout_choice_traits(choice), place,
                                    columns_of(&choice->config->description, place), stored);
}
