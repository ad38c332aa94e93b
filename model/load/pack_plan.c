/* pack_plan.c: walks a family's tensor names in the order of the forward pass. */
#include "model/load/pack_plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "model/load/planner.h"

enum {
    /* Weights and biases, then latent attention's matrices and norms, then a router and its bias.
     */
    ENTRIES_PER_LAYER = 2 * (LAYER_NORM_COUNT + LAYER_LINEAR_COUNT) + LATENT_MATRIX_COUNT + 2 + 2,
    ENTRIES_OUTSIDE_LAYERS = 5,
    ENTRIES_PER_MATRIX = 2, /* It may have a column order. */
};

static enum status add_norm(struct planner *planner, struct name stem, uint32_t size,
                            uint32_t layer, float divisor, struct norm_weights *norm)
{
    const bool biased = planner->config->description.norm == NORM_LAYER;
    for (int is_bias = 0; is_bias <= biased; is_bias++) {
        struct pack_entry entry = {
            .rows = size, .divisor = divisor, .vector = is_bias ? &norm->bias : &norm->weight};
        TRY(planner_take(planner, name_of("%s.%s", stem.text, is_bias ? "bias" : "weight"),
                         (struct tensor_shape){.rows = size}, &entry.source));
        planner_append(planner, entry, planner_rows_in(planner, layer, (struct range){0, size}));
    }
    return STATUS_OK;
}

static enum status add_linear(struct planner *planner, uint32_t index, enum layer_linear which,
                              struct linear_weights *linear)
{
    const struct tensor_names *names = planner->family->names;
    if (names->linears[which] == NULL)
        return STATUS_OK;
    const struct model_config *config = planner->config;
    uint32_t hidden = config->description.hidden_size;
    uint32_t mlp = config->description.mlp_size;
    uint32_t query = config->description.head_count * config->description.head_dim;
    uint32_t kv = config->description.kv_head_count * config->description.head_dim;
    const struct {
        uint32_t rows, columns;
        bool bias;
        uint32_t fused_first_row;
    } shapes[LAYER_LINEAR_COUNT] = {
        [LINEAR_QUERY] = {query, hidden, config->qkv_bias, 0},
        [LINEAR_KEY] = {kv, hidden, config->qkv_bias, query},
        [LINEAR_VALUE] = {kv, hidden, config->qkv_bias, query + kv},
        [LINEAR_ATTENTION_OUT] = {hidden, query, config->attention_out_bias, 0},
        [LINEAR_GATE] = {mlp, hidden, config->mlp_bias, 0},
        [LINEAR_UP] = {mlp, hidden, config->mlp_bias, 0},
        [LINEAR_DOWN] = {hidden, mlp, config->mlp_bias, 0},
    };
    const struct name layer_stem = planner_layer_stem(planner, index);
    const bool chose_fused =
        which <= LINEAR_VALUE && names->optional_qkv != NULL &&
        planner_has_tensor(planner, name_of("%s%s.weight", layer_stem.text, names->optional_qkv));
    const bool fused = chose_fused || (names->fused_qkv && which <= LINEAR_VALUE);
    const bool interleaved = config->interleaved_rope && which <= LINEAR_KEY;
    const uint32_t stored_rows = fused ? query + 2 * kv : shapes[which].rows;
    const struct range kept = planner_rows_in(
        planner, index, model_share_rows(&config->description, &planner->share, which));
    const struct name stem =
        name_of("%s%s", layer_stem.text, chose_fused ? names->optional_qkv : names->linears[which]);
    const struct stored_tensor *stored =
        checkpoint_find(planner->checkpoint, name_of("%s.weight", stem.text).text);
    struct pack_entry entry = {
        .first_row = fused ? shapes[which].fused_first_row : 0,
        .rows = shapes[which].rows,
        .columns = shapes[which].columns,
        .transposed = names->transposed && (stored == NULL || !stored->outputs_first),
        .run_rows = interleaved ? config->description.head_dim : 0,
        .run_stride = interleaved ? config->description.head_dim : 0,
        .interleaved = interleaved,
        .matrix = &linear->matrix,
    };
    TRY(planner_take(planner, name_of("%s.weight", stem.text),
                     entry.transposed ? (struct tensor_shape){0, entry.columns, stored_rows}
                                      : (struct tensor_shape){0, stored_rows, entry.columns},
                     &entry.source));
    planner_place(planner, &entry, (struct matrix_place){(enum matrix_role)which, index, 0});
    planner_append(planner, entry, kept);
    if (!shapes[which].bias)
        return STATUS_OK;
    entry = (struct pack_entry){
        .first_row = entry.first_row,
        .rows = entry.rows,
        .run_rows = entry.run_rows,
        .run_stride = entry.run_stride,
        .interleaved = interleaved,
        .vector = &linear->bias,
    };
    TRY(planner_take(planner, name_of("%s.bias", stem.text),
                     (struct tensor_shape){.rows = stored_rows}, &entry.source));
    planner_append(planner, entry, kept);
    return STATUS_OK;
}

static enum status add_layer(struct planner *planner, uint32_t index, struct model *out)
{
    const struct tensor_names *names = planner->family->names;
    const struct model_description *model = &planner->config->description;
    struct layer_weights *layer = &out->weights.layers[index];
    const struct name stem = planner_layer_stem(planner, index);
    for (enum layer_norm which = 0; which < LAYER_NORM_COUNT; which++) {
        bool of_head = which == NORM_QUERY || which == NORM_KEY;
        if (!of_head || planner->family->head_norms)
            TRY(add_norm(planner, name_of("%s%s", stem.text, names->norms[which]),
                         of_head ? model->head_dim : model->hidden_size, index, 0,
                         &layer->norms[which]));
    }
    const bool latent = model->latent.kv_rank != 0;
    const bool routed = model->moe.layers[index];
    if (latent)
        TRY(plan_latent_attention(planner, index, layer));
    for (enum layer_linear which = latent ? LINEAR_ATTENTION_OUT : LINEAR_QUERY;
         which <= (routed ? LINEAR_ATTENTION_OUT : LINEAR_DOWN); which++)
        TRY(add_linear(planner, index, which, &layer->linears[which]));
    if (!routed)
        return STATUS_OK;
    return plan_expert_layer(planner, index, layer,
                             &out->experts[(size_t)index * model->moe.gating.expert_count]);
}

static enum status add_table(struct planner *planner, const char *name, enum matrix_role role,
                             uint32_t rows, struct range kept, struct packed_matrix *matrix)
{
    return planner_add_matrix(planner, name_of("%s%s", planner->prefix, name),
                              (struct matrix_place){.role = role}, rows,
                              planner->config->description.hidden_size, kept, matrix);
}

/* Exporters keep a tied matrix under either of its names, or both. */
static enum status add_output(struct planner *planner, struct model_weights *weights)
{
    const struct model_description *model = &planner->config->description;
    const struct tensor_names *names = planner->family->names;
    const bool tied = planner->config->tied_embeddings;
    const struct name output = name_of("%s.weight", names->output);
    const struct name embedding = name_of("%s%s.weight", planner->prefix, names->token_embedding);
    const bool has_output = checkpoint_find(planner->checkpoint, output.text) != NULL;
    const uint32_t layer = tied && planner_has_layer(planner, 0) ? 0 : model->layer_count - 1;
    const struct range kept = planner_rows_in(planner, layer, planner->share.vocab);
    const struct tensor_shape shape = {0, model->vocab_size, model->hidden_size};
    struct pack_entry entry = {
        .rows = shape.rows, .columns = shape.columns, .matrix = &weights->output};
    TRY(planner_take(planner, tied && !has_output ? embedding : output, shape, &entry.source));
    if (tied && has_output && checkpoint_find(planner->checkpoint, embedding.text) != NULL) {
        TRY(planner_take(planner, embedding, shape, &planner->plan->tied_pair[0]));
        planner->plan->tied_pair[1] = entry.source;
        planner->plan->tied_rows = kept;
    }
    planner_place(planner, &entry, (struct matrix_place){.role = ROLE_OUTPUT});
    planner_append(planner, entry, kept);
    return STATUS_OK;
}

static bool is_of_predictor(const struct planner *planner, const char *name)
{
    const struct model_config *config = planner->config;
    for (uint32_t i = 0; i < config->predictor_layers; i++) {
        const struct name stem = planner_layer_stem(planner, config->description.layer_count + i);
        if (strncmp(name, stem.text, strlen(stem.text)) == 0)
            return true;
    }
    return false;
}

static bool is_spare(const struct planner *planner, const struct stored_tensor *tensor)
{
    const char *name = tensor->name;
    for (const char *const *ending = planner->family->names->spare_endings; *ending != NULL;
         ending++)
        if (strlen(name) >= strlen(*ending) &&
            strcmp(name + strlen(name) - strlen(*ending), *ending) == 0)
            return true;
    /* Transformers saves empty matrices for a model with no shared experts. */
    return (tensor->size_bytes == 0 && planner->family->expert_names != NULL) ||
           is_of_predictor(planner, name);
}

/* A tensor left over means that the config describes another model, which would run wrongly. */
static enum status check_all_used(const struct planner *planner)
{
    for (size_t i = 0; i < planner->checkpoint->tensor_count; i++) {
        const struct stored_tensor *tensor = &planner->checkpoint->tensors[i];
        if (!planner->used[i] && !is_spare(planner, tensor))
            return error_set(planner->err, STATUS_INVALID,
                             "the checkpoint has the tensor %.200s, which %s does not account for",
                             tensor->name, planner->config_name);
    }
    return STATUS_OK;
}

/* Rows are looked up as they are packed, so a table can have no column order. */
static enum status check_tables(const struct planner *planner, const struct model_weights *weights)
{
    const struct packed_matrix *tokens =
        planner->config->tied_embeddings ? &weights->output : &weights->token_embedding;
    for (size_t i = 0; i < planner->plan->entry_count; i++) {
        const struct pack_entry *entry = &planner->plan->entries[i];
        if (entry->column_order == &tokens->column_order ||
            entry->column_order == &weights->position_embedding.column_order)
            return error_set(planner->err, STATUS_UNSUPPORTED,
                             "the embedding %s is quantised with act-order, which only other "
                             "matrices may be; load the model with --quant bf16",
                             entry->source->name);
    }
    return STATUS_OK;
}

static enum status add_model(struct planner *planner, struct model *out)
{
    const struct tensor_names *names = planner->family->names;
    const struct model_description *model = &planner->config->description;
    struct model_weights *weights = &out->weights;
    if (!planner->config->tied_embeddings)
        TRY(add_table(planner, names->token_embedding, ROLE_EMBEDDING, model->vocab_size,
                      planner_rows_in(planner, 0, planner->share.vocab),
                      &weights->token_embedding));
    if (names->position_embedding != NULL)
        TRY(add_table(planner, names->position_embedding, ROLE_POSITIONS, model->max_context,
                      planner_rows_in(planner, 0, (struct range){0, model->max_context}),
                      &weights->position_embedding));
    for (uint32_t layer = 0; layer < model->layer_count; layer++)
        TRY(add_layer(planner, layer, out));
    TRY(add_norm(planner, name_of("%s%s", planner->prefix, names->final_norm), model->hidden_size,
                 model->layer_count - 1, planner->config->logit_divisor, &weights->final_norm));
    TRY(add_output(planner, weights));
    TRY(check_tables(planner, weights));
    TRY(check_all_used(planner));
    return planner_review(planner);
}

enum status pack_plan_make(struct pack_plan *plan, const struct checkpoint *checkpoint,
                           const struct model_options *options, struct model *model,
                           struct error *err)
{
    *plan = (struct pack_plan){0};
    struct planner planner;
    TRY(planner_start(&planner, checkpoint, options, &model->config, err));
    const size_t layer_count = model->config.description.layer_count;
    const size_t expert_count = layer_count * model->config.description.moe.gating.expert_count;
    model->experts = calloc(MAX_OF(expert_count, 1), sizeof *model->experts);
    plan->entries =
        calloc(ENTRIES_PER_MATRIX * (layer_count * ENTRIES_PER_LAYER +
                                     expert_count * EXPERT_MATRIX_COUNT + ENTRIES_OUTSIDE_LAYERS),
               sizeof *plan->entries);
    planner.plan = plan;
    planner.used = calloc(checkpoint->tensor_count, sizeof *planner.used);
    enum status status = model->experts == NULL || plan->entries == NULL || planner.used == NULL
                             ? error_no_memory(err)
                             : add_model(&planner, model);
    free(planner.used);
    return status;
}

enum status pack_plan_make_expert(struct pack_plan *plan, const struct checkpoint *checkpoint,
                                  const struct model_options *options,
                                  const struct model_config *config, struct expert_id id,
                                  struct expert_weights *weights, struct error *err)
{
    *plan = (struct pack_plan){0};
    struct planner planner;
    TRY(planner_start(&planner, checkpoint, options, config, err));
    planner.plan = plan;
    plan->entries = calloc((size_t)ENTRIES_PER_MATRIX * EXPERT_MATRIX_COUNT, sizeof *plan->entries);
    return plan->entries == NULL ? error_no_memory(err) : plan_expert(&planner, id, weights);
}

void pack_plan_free(struct pack_plan *plan)
{
    free(plan->entries);
    plan->entries = NULL;
}

bool pack_plan_orders_fit(const struct pack_plan *plan, const uint8_t *data)
{
    bool fit = true;
    for (size_t i = 0; i < plan->entry_count; i++) {
        const struct pack_entry *entry = &plan->entries[i];
        const uint32_t *order = (const uint32_t *)(data + entry->offset_bytes);
        for (uint32_t k = 0; entry->column_order != NULL && k < entry->rows; k++)
            fit &= order[k] < entry->rows;
    }
    return fit;
}

void pack_plan_bind(const struct pack_plan *plan, const uint8_t *data)
{
    for (size_t i = 0; i < plan->entry_count; i++) {
        const struct pack_entry *entry = &plan->entries[i];
        const void *bytes = data + entry->offset_bytes;
        if (entry->matrix != NULL)
            *entry->matrix = (struct packed_matrix){
                entry->layout, entry->rows, entry->columns, bytes, entry->skipped_rows, NULL};
        else if (entry->column_order != NULL)
            *entry->column_order = bytes;
        else
            *entry->vector = bytes;
    }
}
