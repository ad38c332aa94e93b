/* plan_latent.c: cuts latent attention's tensors into the matrices of its absorbed form. */
#include "model/load/planner.h"

struct latent_planner {
    struct planner *planner;
    const struct model_description *model;
    const struct latent_names *names;
    uint32_t index;
    struct name stem;
    struct layer_weights *layer;
};

static void place(const struct latent_planner *own, struct pack_entry *entry, enum matrix_role role)
{
    planner_place(own->planner, entry, (struct matrix_place){role, own->index, 0});
}

static enum status take(const struct latent_planner *own, const char *name, enum matrix_role role,
                        uint32_t rows, uint32_t columns, struct pack_entry *entry)
{
    *entry = (struct pack_entry){.columns = columns};
    TRY(planner_take(own->planner, name_of("%s%s.weight", own->stem.text, name),
                     (struct tensor_shape){0, rows, columns}, &entry->source));
    place(own, entry, role);
    return STATUS_OK;
}

static void append(const struct latent_planner *own, struct pack_entry entry,
                   enum latent_matrix which)
{
    const struct range rows = model_share_latent_rows(own->model, &own->planner->share, which);
    entry.matrix = &own->layer->latent.matrices[which];
    planner_append(own->planner, entry, planner_rows_in(own->planner, own->index, rows));
}

static enum status add_norm(const struct latent_planner *own, const char *name, uint32_t size,
                            struct norm_weights *norm)
{
    const struct range rows = planner_rows_in(own->planner, own->index, (struct range){0, size});
    return planner_add_vector(own->planner, name_of("%s%s.weight", own->stem.text, name), size,
                              rows, &norm->weight);
}

/* From each of `count` runs of `stride` rows, takes `rows` rows, starting at its `first`. */
static struct pack_entry from_each(struct pack_entry entry, uint32_t count, uint32_t stride,
                                   uint32_t first, uint32_t rows)
{
    entry.first_row = first;
    entry.rows = count * rows;
    entry.run_rows = rows;
    entry.run_stride = stride;
    return entry;
}

static enum status add_query(const struct latent_planner *own)
{
    struct planner *planner = own->planner;
    const struct latent_description *latent = &own->model->latent;
    const uint32_t heads = own->model->head_count;
    const uint32_t stride = latent->plain_dim + latent->rope_dim;
    const char *name = planner->family->names->linears[LINEAR_QUERY];
    uint32_t inputs = own->model->hidden_size;
    struct pack_entry entry;
    if (latent->query_rank != 0) {
        TRY(take(own, own->names->query_down, ROLE_QUERY_DOWN, latent->query_rank, inputs, &entry));
        entry.rows = inputs = latent->query_rank;
        append(own, entry, LATENT_QUERY_DOWN);
        TRY(add_norm(own, own->names->query_norm, inputs, &own->layer->latent.query_norm));
        name = own->names->query_up;
    }
    TRY(take(own, name, ROLE_QUERY, heads * stride, inputs, &entry));
    entry = from_each(entry, heads, stride, 0, latent->plain_dim);
    entry.matrix = &own->layer->linears[LINEAR_QUERY].matrix;
    const struct range rows = model_share_rows(own->model, &planner->share, LINEAR_QUERY);
    planner_append(planner, entry, planner_rows_in(planner, own->index, rows));
    entry.interleaved = planner->config->interleaved_rope;
    append(own, from_each(entry, heads, stride, latent->plain_dim, latent->rope_dim),
           LATENT_QUERY_ROPE);
    return STATUS_OK;
}

static enum status add_kv_down(const struct latent_planner *own)
{
    const struct latent_description *latent = &own->model->latent;
    const uint32_t rows = latent->kv_rank + latent->rope_dim;
    struct pack_entry entry;
    TRY(take(own, own->names->kv_down, ROLE_KV_DOWN, rows, own->model->hidden_size, &entry));
    append(own, from_each(entry, 1, rows, 0, latent->kv_rank), LATENT_KV_DOWN);
    entry.interleaved = own->planner->config->interleaved_rope;
    append(own, from_each(entry, 1, rows, latent->kv_rank, latent->rope_dim), LATENT_KEY_ROPE);
    return add_norm(own, own->names->kv_norm, latent->kv_rank, &own->layer->latent.kv_norm);
}

static enum status add_half(const struct latent_planner *own, const char *name, uint32_t rows,
                            uint32_t columns, enum latent_matrix which)
{
    const struct tensor_shape shape = {own->model->head_count, rows, columns};
    struct pack_entry entry = {.rows = shape.stack * rows, .columns = columns};
    TRY(planner_take(own->planner, name_of("%s%s.weight", own->stem.text, name), shape,
                     &entry.source));
    place(own, &entry, which == LATENT_KEY_UP ? ROLE_KEY_UP : ROLE_VALUE_UP);
    append(own, entry, which);
    return STATUS_OK;
}

static enum status add_kv_up(const struct latent_planner *own)
{
    const struct latent_description *latent = &own->model->latent;
    const uint32_t heads = own->model->head_count;
    const uint32_t stride = latent->plain_dim + own->model->head_dim;
    const struct name whole = name_of("%s%s.weight", own->stem.text, own->names->kv_up);
    if (own->names->key_up != NULL && !planner_has_tensor(own->planner, whole)) {
        TRY(add_half(own, own->names->key_up, latent->kv_rank, latent->plain_dim, LATENT_KEY_UP));
        return add_half(own, own->names->value_up, own->model->head_dim, latent->kv_rank,
                        LATENT_VALUE_UP);
    }
    struct pack_entry entry;
    TRY(take(own, own->names->kv_up, ROLE_VALUE_UP, heads * stride, latent->kv_rank, &entry));
    struct pack_entry keys = from_each(entry, heads, stride, 0, latent->kv_rank);
    keys.columns = latent->plain_dim;
    keys.transposed = true;
    place(own, &keys, ROLE_KEY_UP);
    append(own, keys, LATENT_KEY_UP);
    append(own, from_each(entry, heads, stride, latent->plain_dim, own->model->head_dim),
           LATENT_VALUE_UP);
    return STATUS_OK;
}

enum status plan_latent_attention(struct planner *planner, uint32_t index,
                                  struct layer_weights *layer)
{
    const struct latent_planner own = {
        .planner = planner,
        .model = &planner->config->description,
        .names = planner->family->latent_names,
        .index = index,
        .stem = planner_layer_stem(planner, index),
        .layer = layer,
    };
    TRY(add_query(&own));
    TRY(add_kv_down(&own));
    return add_kv_up(&own);
}
