/* tensor_list.c: walks a model's weights, and undoes what packing did to GGUF's arrangement. */
#include "model/export/tensor_list.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/export/portability.h"
#include "model/load/planner.h"
#include "model/rope.h"

struct lister {
    struct tensor_list *list;
    const struct pack_plan *plan;
    const struct model_description *model;
    const struct family *family;
    struct family renamed;
    size_t cursor; /* The entry found last. The next is seldom far behind it. */
};

/* The entry that would be bound to that member of the weights; NULL if the model lacks it. */
static const struct pack_entry *entry_of(struct lister *lister, const void *member)
{
    const struct pack_plan *plan = lister->plan;
    for (size_t step = 0; step < plan->entry_count; step++) {
        const size_t index = (lister->cursor + step) % plan->entry_count;
        if (plan->entries[index].matrix == member ||
            (const void *)plan->entries[index].vector == member) {
            lister->cursor = index;
            return &plan->entries[index];
        }
    }
    return NULL;
}

/* Adds to the tensor of that name, which is the last one or new. Without runs, rows are appended.
 */
static struct listed_tensor *add_part(struct lister *lister, const char *name, const void *member,
                                      struct tensor_part part)
{
    struct tensor_list *list = lister->list;
    part.entry = entry_of(lister, member);
    if (part.entry == NULL)
        return NULL;
    const bool is_matrix = part.entry->matrix != NULL;
    if (list->tensor_count == 0 ||
        strcmp(list->tensors[list->tensor_count - 1].name.text, name) != 0) {
        struct listed_tensor *added = &list->tensors[list->tensor_count++];
        snprintf(added->name.text, sizeof added->name.text, "%s", name);
        added->type = ggml_type_of_layout(is_matrix ? part.entry->layout : LAYOUT_F32);
        added->columns = is_matrix ? part.entry->columns : 0;
    }
    part.tensor = list->tensor_count - 1;
    struct listed_tensor *tensor = &list->tensors[part.tensor];
    if (part.run_rows == 0) {
        part.first_row = tensor->rows;
        part.run_rows = part.entry->rows;
    }
    tensor->rows += part.entry->rows;
    list->parts[list->part_count++] = part;
    return tensor;
}

static struct listed_tensor *add_matrix(struct lister *lister, enum matrix_role role,
                                        uint32_t layer, const struct packed_matrix *matrix,
                                        struct tensor_part part)
{
    return add_part(lister, gguf_matrix_name(lister->family, lister->model, role, layer).text,
                    matrix, part);
}

static void add_norm(struct lister *lister, struct name stem, const struct norm_weights *norm)
{
    add_part(lister, name_of("%s.weight", stem.text).text, &norm->weight, (struct tensor_part){0});
    add_part(lister, name_of("%s.bias", stem.text).text, &norm->bias, (struct tensor_part){0});
}

static struct name layer_name(const struct lister *lister, uint32_t layer, const char *name)
{
    return name_of("%s.%u.%s", lister->renamed.names->layers, layer, name);
}

/* All the matrices, and then all the biases: a fused tensor's parts must follow each other. */
static void add_linears(struct lister *lister, uint32_t index, const struct layer_weights *layer,
                        enum layer_linear first, enum layer_linear last)
{
    const uint32_t head = lister->model->head_dim;
    const bool interleaves = gguf_architecture_of(lister->family)->interleaves_heads;
    for (int is_bias = 0; is_bias <= 1; is_bias++) {
        for (enum layer_linear which = first; which <= last; which++) {
            const struct linear_weights *linear = &layer->linears[which];
            struct tensor_part part = {0};
            if (interleaves && which <= LINEAR_KEY)
                part =
                    (struct tensor_part){.run_rows = head, .run_stride = head, .interleaved = true};
            const char *stem = lister->renamed.names->linears[which];
            if (!is_bias)
                add_matrix(lister, (enum matrix_role)which, index, &linear->matrix, part);
            else if (stem != NULL)
                add_part(lister, name_of("%s.bias", layer_name(lister, index, stem).text).text,
                         &linear->bias, part);
        }
    }
}

static void stack(struct listed_tensor *tensor, uint32_t count)
{
    assert(tensor != NULL && count > 0);
    tensor->stack = count;
    tensor->rows /= count;
}

/* Each run of the tensor has plain rows, and then rotated ones. */
static void add_plain_and_rotated(struct lister *lister, enum matrix_role role, uint32_t layer,
                                  uint32_t plain_rows, const struct packed_matrix *plain,
                                  const struct packed_matrix *rotated)
{
    const uint32_t rotated_rows = lister->model->latent.rope_dim;
    struct tensor_part part = {.run_rows = plain_rows, .run_stride = plain_rows + rotated_rows};
    add_matrix(lister, role, layer, plain, part);
    part.first_row = plain_rows;
    part.run_rows = rotated_rows;
    part.interleaved = true;
    add_matrix(lister, role, layer, rotated, part);
}

static void add_latent(struct lister *lister, uint32_t index, const struct layer_weights *layer)
{
    const struct model_description *model = lister->model;
    const struct latent_names *names = lister->renamed.latent_names;
    const struct packed_matrix *matrices = layer->latent.matrices;
    const struct tensor_part whole = {0};
    add_matrix(lister, ROLE_QUERY_DOWN, index, &matrices[LATENT_QUERY_DOWN], whole);
    add_norm(lister, layer_name(lister, index, names->query_norm), &layer->latent.query_norm);
    add_plain_and_rotated(lister, ROLE_QUERY, index, model->latent.plain_dim,
                          &layer->linears[LINEAR_QUERY].matrix, &matrices[LATENT_QUERY_ROPE]);
    add_plain_and_rotated(lister, ROLE_KV_DOWN, index, model->latent.kv_rank,
                          &matrices[LATENT_KV_DOWN], &matrices[LATENT_KEY_ROPE]);
    add_norm(lister, layer_name(lister, index, names->kv_norm), &layer->latent.kv_norm);
    stack(add_matrix(lister, ROLE_KEY_UP, index, &matrices[LATENT_KEY_UP], whole),
          model->head_count);
    stack(add_matrix(lister, ROLE_VALUE_UP, index, &matrices[LATENT_VALUE_UP], whole),
          model->head_count);
}

static void add_experts(struct lister *lister, uint32_t index, const struct moe_weights *moe)
{
    const uint32_t count = lister->model->moe.gating.expert_count;
    const struct tensor_part whole = {0};
    /* llama.cpp would round a narrower router's inputs too, and choose other experts. */
    struct listed_tensor *tensor = add_matrix(lister, ROLE_ROUTER, index, &moe->router, whole);
    assert(tensor != NULL);
    tensor->type = ggml_type_of_layout(LAYOUT_F32);
    const char *bias = lister->renamed.expert_names->router_bias;
    if (bias != NULL)
        add_part(lister, layer_name(lister, index, bias).text, &moe->router_bias, whole);
    for (enum expert_matrix which = 0; which < EXPERT_MATRIX_COUNT; which++) {
        for (uint32_t expert = 0; expert < count; expert++)
            tensor = add_matrix(lister, (enum matrix_role)(ROLE_EXPERT_GATE + (int)which), index,
                                &moe->experts[expert].matrices[which], whole);
        stack(tensor, count);
    }
}

static void add_layer(struct lister *lister, uint32_t index, const struct layer_weights *layer)
{
    for (enum layer_norm which = 0; which < LAYER_NORM_COUNT; which++)
        add_norm(lister, layer_name(lister, index, lister->renamed.names->norms[which]),
                 &layer->norms[which]);
    if (lister->model->latent.kv_rank != 0)
        add_latent(lister, index, layer);
    else
        add_linears(lister, index, layer, LINEAR_QUERY, LINEAR_VALUE);
    add_linears(lister, index, layer, LINEAR_ATTENTION_OUT, LINEAR_DOWN);
    if (lister->model->moe.layers[index])
        add_experts(lister, index, &layer->moe);
}

static void add_rope_divisors(const struct lister *lister)
{
    const struct model_description *model = lister->model;
    struct tensor_list *list = lister->list;
    if (!model->rope.has_divisors &&
        !(model->rope.kind == ROPE_LLAMA3 && takes_rope_divisors(lister->family)))
        return;
    const uint32_t size = model->latent.kv_rank != 0 ? model->latent.rope_dim : model->head_dim;
    struct rope_table plain, scaled;
    rope_table_init(
        &plain, &(struct rope_description){.kind = ROPE_PLAIN, .theta = model->rope.theta}, size);
    rope_table_init(&scaled, &model->rope, size);
    list->rope_divisor_count = size / 2;
    for (uint32_t pair = 0; pair < size / 2; pair++)
        list->rope_divisors[pair] = model->rope.has_divisors
                                        ? model->rope.divisors[pair]
                                        : plain.frequencies[pair] / scaled.frequencies[pair];
    list->tensors[list->tensor_count++] = (struct listed_tensor){
        .name = {GGUF_ROPE_DIVISORS}, .type = ggml_type_of_layout(LAYOUT_F32), .rows = size / 2};
}

/* Floats of several widths can share a tensor, which takes them all as F32. */
static enum status settle_types(struct tensor_list *list, struct error *err)
{
    for (const struct tensor_part *part = list->parts; part < list->parts + list->part_count;
         part++) {
        struct listed_tensor *tensor = &list->tensors[part->tensor];
        const enum layout layout = tensor->columns != 0 ? part->entry->layout : LAYOUT_F32;
        const struct ggml_type *type = ggml_type_of_layout(layout);
        if (type == NULL || tensor->type == NULL || tensor->columns % type->block_values != 0 ||
            (type != tensor->type &&
             !(layout_is_float(layout) && layout_is_float(tensor->type->layout))))
            return error_set(err, STATUS_UNSUPPORTED, "GGUF cannot store %s, of %u columns, as %s",
                             tensor->name.text, tensor->columns, layout_name(layout));
        if (type != tensor->type)
            tensor->type = ggml_type_of_layout(LAYOUT_F32);
    }
    return STATUS_OK;
}

enum status tensor_list_make(struct tensor_list *list, const struct pack_plan *plan,
                             const struct model *model, struct error *err)
{
    const struct model_weights *weights = &model->weights;
    struct lister lister = {.list = list, .plan = plan, .model = &model->config.description};
    TRY(family_find(model->config.family, &lister.family, err));
    lister.renamed = gguf_family(lister.family);
    list->tensors = calloc(plan->entry_count + 1, sizeof *list->tensors);
    list->parts = calloc(plan->entry_count, sizeof *list->parts);
    if (list->tensors == NULL || list->parts == NULL)
        return error_no_memory(err);

    const bool tied = model->config.tied_embeddings;
    const struct tensor_part whole = {0};
    add_rope_divisors(&lister);
    add_matrix(&lister, ROLE_EMBEDDING, 0, tied ? &weights->output : &weights->token_embedding,
               whole);
    add_matrix(&lister, ROLE_POSITIONS, 0, &weights->position_embedding, whole);
    for (uint32_t layer = 0; layer < lister.model->layer_count; layer++)
        add_layer(&lister, layer, &weights->layers[layer]);
    add_norm(&lister, name_of("%s", lister.renamed.names->final_norm), &weights->final_norm);
    if (!tied)
        add_matrix(&lister, ROLE_OUTPUT, 0, &weights->output, whole);
    assert(list->part_count == plan->entry_count);
    return settle_types(list, err);
}

void tensor_list_free(struct tensor_list *list)
{
    free(list->tensors);
    free(list->parts);
}
