/* plan_experts.c: finds a layer's router and experts, whether each has tensors or they are fused.
 */
#include "base/macros.h"
#include "model/load/planner.h"

struct expert_block {
    struct name stem; /* Ends in a dot. */
    struct name router;
    const char *const *fused; /* NULL unless gate and up are one tensor for all experts. */
    bool stacked;             /* Each of the three is. With neither, each expert has its own. */
};

/* A GGUF layer stacks each of the three matrices, unless it is seen to fuse or to number them. */
static struct expert_block find_nameless_block(const struct planner *planner, uint32_t layer)
{
    const struct expert_names *names = planner->family->expert_names;
    struct expert_block block = {.stem = planner_layer_stem(planner, layer)};
    const char *stem = block.stem.text;
    block.router = name_of("%s%s.weight", stem, names->routers[0]);
    if (planner_has_tensor(planner, name_of("%s%s", stem, names->fused[0])))
        block.fused = names->fused;
    else
        block.stacked =
            !planner_has_tensor(planner, name_of("%s%s.0.weight", stem, names->single[0]));
    return block;
}

/* Where no spelling is found it gives the published one, for the error to name. */
static struct expert_block find_block(const struct planner *planner, uint32_t layer)
{
    const struct expert_names *names = planner->family->expert_names;
    if (names->stacked_ending != NULL)
        return find_nameless_block(planner, layer);
    const struct name layer_stem = planner_layer_stem(planner, layer);
    struct expert_block block = {.fused = names->fused[0] != NULL ? names->fused : NULL};
    for (size_t i = 0; i < COUNT_OF(names->blocks) && names->blocks[i] != NULL; i++) {
        const struct name stem = name_of("%s%s.", layer_stem.text, names->blocks[i]);
        for (size_t j = 0; j < COUNT_OF(names->routers) && names->routers[j] != NULL; j++) {
            const struct name router = name_of("%s%s.weight", stem.text, names->routers[j]);
            if (i + j == 0 || planner_has_tensor(planner, router)) {
                block.stem = stem;
                block.router = router;
            }
        }
    }
    if (planner_has_tensor(planner, name_of("%s%s", block.stem.text, standard_fused_experts[0])))
        block.fused = standard_fused_experts;
    return block;
}

static struct tensor_shape mlp_shape(const struct model_description *model, uint32_t size,
                                     enum expert_matrix which)
{
    return which == EXPERT_DOWN ? (struct tensor_shape){0, model->hidden_size, size}
                                : (struct tensor_shape){0, size, model->hidden_size};
}

/* Describes one whole matrix of an expert, but for where it goes. */
static enum status take_matrix(struct planner *planner, const struct expert_block *block,
                               struct expert_id id, enum expert_matrix which,
                               struct pack_entry *entry)
{
    const struct model_description *model = &planner->config->description;
    const struct expert_names *names = planner->family->expert_names;
    struct tensor_shape shape = mlp_shape(model, model->moe.expert_size, which);
    *entry = (struct pack_entry){.rows = shape.rows, .columns = shape.columns};
    struct name name;
    if (block->fused != NULL) {
        name = name_of("%s%s", block->stem.text, block->fused[which == EXPERT_DOWN]);
        shape.stack = model->moe.gating.expert_count;
        shape.rows *= which == EXPERT_DOWN ? 1 : 2;
        entry->first_row = id.expert * shape.rows + (which == EXPERT_UP ? entry->rows : 0);
    } else if (block->stacked) {
        name =
            name_of("%s%s%s.weight", block->stem.text, names->single[which], names->stacked_ending);
        shape.stack = model->moe.gating.expert_count;
        entry->first_row = id.expert * shape.rows;
    } else if (names->stacked_ending != NULL) {
        name = name_of("%s%s.%u.weight", block->stem.text, names->single[which], id.expert);
    } else {
        name = name_of("%sexperts.%u.%s.weight", block->stem.text, id.expert, names->single[which]);
    }
    TRY(planner_take(planner, name, shape, &entry->source));
    planner_place(planner, entry,
                  (struct matrix_place){ROLE_EXPERT_GATE + which, id.layer, id.expert});
    return STATUS_OK;
}

/* Only a float type replaces every quantised one. */
static enum status refuse_unlike(const struct planner *planner, const struct stored_tensor *a,
                                 const struct stored_tensor *b)
{
    if (layout_is_float(a->layout) && layout_is_float(b->layout))
        return error_set(planner->err, STATUS_UNSUPPORTED,
                         "a layer's experts must have one type, but %s is %s and %s is %s; "
                         "give them one with --quant",
                         a->name, a->type, b->name, b->type);
    return error_set(planner->err, STATUS_UNSUPPORTED,
                     "a layer's experts must be quantised alike, but %s (%s) and %s (%s) differ in "
                     "bits, groups or scales; give them one type with --quant bf16",
                     a->name, layout_name(a->layout), b->name, layout_name(b->layout));
}

static enum status add_expert(struct planner *planner, const struct expert_block *block,
                              struct expert_id id, bool kept, struct expert_weights *out)
{
    for (enum expert_matrix which = 0; which < EXPERT_MATRIX_COUNT; which++) {
        struct pack_entry first;
        struct pack_entry entry;
        TRY(take_matrix(planner, block, (struct expert_id){id.layer, 0}, which, &first));
        TRY(take_matrix(planner, block, id, which, &entry));
        if (entry.layout != first.layout)
            return refuse_unlike(planner, first.source, entry.source);
        const struct range rows =
            model_share_expert_rows(&planner->config->description, &planner->share, which);
        entry.matrix = &out->matrices[which];
        planner_append(planner, entry, kept ? rows : (struct range){0, 0});
    }
    return STATUS_OK;
}

static enum status add_router(struct planner *planner, const struct expert_block *block,
                              uint32_t index, struct moe_weights *moe)
{
    const struct model_description *model = &planner->config->description;
    const uint32_t count = model->moe.gating.expert_count;
    const struct range rows = planner_rows_in(planner, index, (struct range){0, count});
    struct pack_entry entry = {
        .rows = count, .columns = model->hidden_size, .matrix = &moe->router};
    TRY(planner_take(planner, block->router, (struct tensor_shape){0, count, entry.columns},
                     &entry.source));
    planner_place(planner, &entry, (struct matrix_place){ROLE_ROUTER, index, 0});
    planner_append(planner, entry, rows);
    const char *bias = planner->family->expert_names->router_bias;
    if (bias == NULL)
        return STATUS_OK;
    return planner_add_vector(planner, name_of("%s%s", block->stem.text, bias), count, rows,
                              &moe->router_bias);
}

static enum status add_shared(struct planner *planner, const struct expert_block *block,
                              uint32_t index, struct layer_weights *layer)
{
    static const enum layer_linear linears[] = {
        [EXPERT_GATE] = LINEAR_GATE, [EXPERT_UP] = LINEAR_UP, [EXPERT_DOWN] = LINEAR_DOWN};
    const struct model_description *model = &planner->config->description;
    const struct expert_names *names = planner->family->expert_names;
    for (enum expert_matrix which = 0; which < EXPERT_MATRIX_COUNT; which++) {
        const struct tensor_shape shape = mlp_shape(model, model->moe.shared_size, which);
        const struct range rows =
            model_share_layer_rows(model, &planner->share, index, linears[which]);
        const struct name stem =
            names->stacked_ending != NULL
                ? name_of("%s%s%s", block->stem.text, names->single[which], names->shared)
                : name_of("%s%s.%s", block->stem.text, names->shared, names->single[which]);
        TRY(planner_add_matrix(planner, stem, (struct matrix_place){ROLE_GATE + which, index, 0},
                               shape.rows, shape.columns, planner_rows_in(planner, index, rows),
                               &layer->linears[linears[which]].matrix));
    }
    return STATUS_OK;
}

enum status plan_expert_layer(struct planner *planner, uint32_t index, struct layer_weights *layer,
                              struct expert_weights *experts)
{
    const struct moe_description *moe = &planner->config->description.moe;
    const struct expert_block block = find_block(planner, index);
    const bool kept = planner_has_layer(planner, index) && !planner->options->without_experts;
    TRY(add_router(planner, &block, index, &layer->moe));
    if (moe->shared_size != 0)
        TRY(add_shared(planner, &block, index, layer));
    for (uint32_t i = 0; i < moe->gating.expert_count; i++)
        TRY(add_expert(planner, &block, (struct expert_id){index, i}, kept, &experts[i]));
    layer->moe.experts = kept ? experts : NULL;
    return STATUS_OK;
}

enum status plan_expert(struct planner *planner, struct expert_id id, struct expert_weights *out)
{
    const struct expert_block block = find_block(planner, id.layer);
    return add_expert(planner, &block, id, true, out);
}
