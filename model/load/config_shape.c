/* config_shape.c: adds to a model's matrices what its family and its config have beside them. */
#include "model/load/config_shape.h"

#include "base/macros.h"
#include "model/load/layout_choice.h"

static uint32_t bias_bytes(bool has_bias)
{
    return has_bias ? TILE_ROWS * sizeof(float) : 0;
}

static uint32_t norm_bytes(const struct model_description *model, uint32_t size)
{
    const uint32_t vectors = model->norm == NORM_LAYER ? 2 : 1;
    return vectors * ROUND_UP(size, TILE_ROWS) * (uint32_t)sizeof(float);
}

static enum layout stored_layout_of(const struct model_config *config, enum matrix_role role,
                                    uint32_t layer)
{
    const bool varies = config->is_gguf || config->quantisation.method != QUANT_NONE;
    const enum layout own =
        varies ? (enum layout)config->matrix_layouts[layer][role] : LAYOUT_COUNT;
    return own != LAYOUT_COUNT ? own : config->stored_layout;
}

/* As the planner chooses it, if the checkpoint has the types that its config says. */
static enum layout packed_layout_of(const void *context, enum matrix_role role, uint32_t layer)
{
    const struct layout_choice *choice = context;
    if (role == ROLE_GATE && choice->family->names->linears[LINEAR_GATE] == NULL)
        role = ROLE_UP;
    return layout_choice_of(choice, (struct matrix_place){role, layer, 0},
                            stored_layout_of(choice->config, role, layer));
}

/* An act-order matrix of several groups has a word for each column, of which every rank needs all.
 */
static uint32_t order_bytes(const struct model_config *config, uint32_t columns)
{
    const uint32_t group = config->quantisation.blocks[0].columns;
    return group != 0 && columns > group ? columns * (uint32_t)sizeof(uint32_t) : 0;
}

static uint32_t mlp_order_bytes(const struct model_config *config, uint32_t size)
{
    return size != 0 ? 2 * order_bytes(config, config->description.hidden_size) +
                           order_bytes(config, size)
                     : 0;
}

static void add_column_orders(const struct model_config *config, struct model_shape *shape)
{
    const struct model_description *model = &config->description;
    uint64_t mlp_bytes = 0;
    for (uint32_t layer = 0; layer < model->layer_count; layer++)
        mlp_bytes += mlp_order_bytes(config, model_layer_mlp_size(model, layer));
    shape->layer_norm_bytes += 3 * order_bytes(config, model->hidden_size) +
                               order_bytes(config, model->head_count * model->head_dim) +
                               (uint32_t)(mlp_bytes / MAX_OF(model->layer_count, 1));
    shape->moe.down_tile_bytes +=
        mlp_order_bytes(config, model->moe.expert_size) / DIV_UP(model->hidden_size, TILE_ROWS);
}

enum status model_config_shape(const struct model_config *config, const char *quant,
                               struct model_shape *out, struct error *err)
{
    const struct family *family = NULL;
    TRY(family_find(config->family, &family, err));
    struct quantisation asked = {0};
    const struct layout_choice choice = {config, family, quant[0] != '\0' ? &asked : NULL};
    if (choice.quant != NULL)
        TRY(recipe_parse(quant, &asked.recipe, err));
    const struct model_description *model = &config->description;
    const uint32_t hidden = model->hidden_size;
    *out = model_shape_of_layouts(model, (struct shape_layouts){packed_layout_of, &choice});
    const bool is_gated = family->names->linears[LINEAR_GATE] != NULL;
    out->attention_tile_bytes += bias_bytes(config->qkv_bias);
    out->hidden_tile_bytes += bias_bytes(config->attention_out_bias) + bias_bytes(config->mlp_bias);
    out->mlp_tile_bytes =
        (out->mlp_tile_bytes + 2 * bias_bytes(config->mlp_bias)) / (is_gated ? 1 : 2);
    out->layer_norm_bytes = 2 * norm_bytes(model, hidden) +
                            (family->head_norms ? 2 * norm_bytes(model, model->head_dim) : 0);
    out->layer_norm_bytes +=
        norm_bytes(model, model->latent.query_rank) + norm_bytes(model, model->latent.kv_rank);
    if (out->moe.expert_count != 0) {
        out->moe.hidden_tile_bytes += bias_bytes(config->attention_out_bias);
        out->moe.router_bytes += DIV_UP(out->moe.expert_count, TILE_ROWS) *
                                 bias_bytes(family->expert_names->router_bias != NULL);
    }
    /* Recipes keep most matrices that are already quantised. */
    if (config->quantisation.act_order &&
        (choice.quant == NULL || !layout_is_float(recipe_main_layout(asked.recipe))))
        add_column_orders(config, out);
    out->final_norm_bytes = norm_bytes(model, hidden);
    if (family->names->position_embedding != NULL) {
        out->position_tile_bytes =
            (uint32_t)layout_tile_bytes(packed_layout_of(&choice, ROLE_POSITIONS, 0), hidden);
        out->position_count = model->max_context;
    }
    if (config->tied_embeddings)
        out->embedding_tile_bytes = 0;
    return STATUS_OK;
}
