/* shape.c: adds up what a share holds and what a group sends. */
#include "model/shape.h"

#include "base/macros.h"
#include "kernels/latent_ops.h"
#include "model/mlp_rows.h"

/* Far above any published model, and low enough that no sum of bytes overflows. */
enum {
    SHAPE_MAX_HEADS = 1024,
    SHAPE_MAX_ROWS = 1 << 24,
    SHAPE_MAX_TILE_BYTES = 1 << 27,
};
#define SHAPE_MAX_EXPERT_BYTES (UINT64_C(1) << 38)

/* A mean over layers, in which each counts as much as its weight says. */
struct mean {
    uint64_t sum, weight;
};

struct layer_means {
    struct mean attention, dense_hidden, mlp;
    struct mean router, routed_hidden, expert_expansion, expert_down;
    struct mean latent_down, latent_head;
};

static void mean_add(struct mean *mean, uint64_t bytes, uint64_t weight)
{
    mean->sum += bytes * weight;
    mean->weight += weight;
}

static uint32_t mean_of(struct mean mean)
{
    return mean.weight != 0 ? (uint32_t)DIV_UP(mean.sum, mean.weight) : 0;
}

static uint64_t tile_bytes(struct shape_layouts layouts, enum matrix_role role, uint32_t layer,
                           uint32_t columns)
{
    return layout_tile_bytes(layouts.of(layouts.context, role, layer), columns);
}

static uint64_t matrix_bytes(struct shape_layouts layouts, enum matrix_role role, uint32_t layer,
                             uint32_t rows, uint32_t columns)
{
    return DIV_UP(rows, TILE_ROWS) * tile_bytes(layouts, role, layer, columns);
}

static void add_attention(struct layer_means *means, const struct model_description *model,
                          struct shape_layouts layouts, uint32_t layer)
{
    const struct latent_description *latent = &model->latent;
    const uint32_t hidden = model->hidden_size;
    const uint32_t query_inputs = latent->query_rank != 0 ? latent->query_rank : hidden;
    mean_add(&means->attention, tile_bytes(layouts, ROLE_QUERY, layer, query_inputs),
             model->head_count);
    if (latent->kv_rank == 0) {
        mean_add(&means->attention, tile_bytes(layouts, ROLE_KEY, layer, hidden),
                 model->kv_head_count);
        mean_add(&means->attention, tile_bytes(layouts, ROLE_VALUE, layer, hidden),
                 model->kv_head_count);
        return;
    }
    mean_add(
        &means->latent_down,
        matrix_bytes(layouts, ROLE_QUERY_DOWN, layer, latent->query_rank, hidden) +
            matrix_bytes(layouts, ROLE_KV_DOWN, layer, latent->kv_rank + latent->rope_dim, hidden),
        1);
    mean_add(&means->latent_head,
             matrix_bytes(layouts, ROLE_KEY_UP, layer, latent->kv_rank, latent->plain_dim) +
                 matrix_bytes(layouts, ROLE_VALUE_UP, layer, model->head_dim, latent->kv_rank),
             1);
}

static void add_mlp(struct layer_means *means, const struct model_description *model,
                    struct shape_layouts layouts, uint32_t layer)
{
    const struct moe_description *moe = &model->moe;
    const uint32_t hidden = model->hidden_size;
    const uint32_t size = model_layer_mlp_size(model, layer);
    mean_add(&means->mlp,
             tile_bytes(layouts, ROLE_GATE, layer, hidden) +
                 tile_bytes(layouts, ROLE_UP, layer, hidden),
             size);
    mean_add(moe->layers[layer] ? &means->routed_hidden : &means->dense_hidden,
             tile_bytes(layouts, ROLE_ATTENTION_OUT, layer, model->head_count * model->head_dim) +
                 tile_bytes(layouts, ROLE_DOWN, layer, size),
             1);
    if (!moe->layers[layer])
        return;
    mean_add(&means->router,
             matrix_bytes(layouts, ROLE_ROUTER, layer, moe->gating.expert_count, hidden), 1);
    mean_add(&means->expert_expansion,
             tile_bytes(layouts, ROLE_EXPERT_GATE, layer, hidden) +
                 tile_bytes(layouts, ROLE_EXPERT_UP, layer, hidden),
             1);
    mean_add(&means->expert_down, tile_bytes(layouts, ROLE_EXPERT_DOWN, layer, moe->expert_size),
             1);
}

static struct moe_shape moe_shape_of(const struct model_description *model,
                                     const struct layer_means *means, uint32_t mlp_tile_bytes)
{
    const struct moe_description *moe = &model->moe;
    if (moe->gating.expert_count == 0)
        return (struct moe_shape){0};
    const uint32_t expansion = mean_of(means->expert_expansion);
    struct moe_shape shape = {
        .expert_count = moe->gating.expert_count,
        .top_k = moe->gating.top_k,
        .expert_size = moe->expert_size,
        .shared_size = moe->shared_size,
        .router_bytes = mean_of(means->router),
        .hidden_tile_bytes = mean_of(means->routed_hidden),
        .down_tile_bytes = mean_of(means->expert_down),
        .expansion_tile_bytes = expansion != mlp_tile_bytes ? expansion : 0,
        .layer_word_count = DIV_UP(model->layer_count, 32),
    };
    for (uint32_t layer = 0; layer < model->layer_count; layer++)
        shape.layer_bits[layer / 32] |= (uint32_t)moe->layers[layer] << layer % 32;
    return shape;
}

struct model_shape model_shape_of_layouts(const struct model_description *model,
                                          struct shape_layouts layouts)
{
    const struct latent_description *latent = &model->latent;
    struct layer_means means = {0};
    for (uint32_t layer = 0; layer < model->layer_count; layer++) {
        add_attention(&means, model, layouts, layer);
        add_mlp(&means, model, layouts, layer);
    }
    /* Where no layer has an MLP of its own, an expert stands in, as it does for mlp_size. */
    const uint32_t mlp = mean_of(means.mlp.weight != 0 ? means.mlp : means.expert_expansion);
    return (struct model_shape){
        .layer_count = model->layer_count,
        .head_count = model->head_count,
        .kv_head_count = model->kv_head_count,
        .head_dim = model->head_dim,
        .hidden_size = model->hidden_size,
        .mlp_size = model->mlp_size,
        .vocab_size = model->vocab_size,
        .attention_tile_bytes = mean_of(means.attention),
        .hidden_tile_bytes = means.dense_hidden.weight != 0
                                 ? mean_of(means.dense_hidden)
                                 : mean_of(means.routed_hidden) + mean_of(means.expert_down),
        .mlp_tile_bytes = mlp,
        .output_tile_bytes = (uint32_t)tile_bytes(layouts, ROLE_OUTPUT, 0, model->hidden_size),
        .embedding_tile_bytes =
            (uint32_t)tile_bytes(layouts, ROLE_EMBEDDING, 0, model->hidden_size),
        .kv_type = model->kv_type,
        .moe = moe_shape_of(model, &means, mlp),
        .latent = {latent->kv_rank, latent->plain_dim, latent->rope_dim, mean_of(means.latent_down),
                   mean_of(means.latent_head)},
    };
}

static enum layout same_layout(const void *layout, enum matrix_role role, uint32_t layer)
{
    (void)role, (void)layer;
    return *(const enum layout *)layout;
}

struct model_shape model_shape_of_matrices(const struct model_description *model,
                                           enum layout layout)
{
    return model_shape_of_layouts(model, (struct shape_layouts){same_layout, &layout});
}

struct model_shape model_shape_without_experts(const struct model_shape *shape)
{
    struct model_shape rest = *shape;
    rest.moe.pooled = shape->moe.expert_count != 0;
    return rest;
}

static bool is_within(uint32_t value, uint32_t max)
{
    return value >= 1 && value <= max;
}

static bool experts_are_valid(const struct model_shape *shape)
{
    const struct moe_shape *moe = &shape->moe;
    const uint32_t layers = model_shape_expert_layers(shape, (struct range){0, MODEL_MAX_LAYERS});
    if (moe->expert_count == 0)
        return layers == 0 && moe->pooled == 0;
    return moe->expert_count <= MAX_EXPERTS && layers != 0 &&
           layers == model_shape_expert_layers(shape, (struct range){0, shape->layer_count}) &&
           is_within(moe->top_k, MIN_OF(moe->expert_count, (uint32_t)MAX_TOP_K)) &&
           is_within(moe->expert_size, SHAPE_MAX_ROWS) && moe->shared_size <= SHAPE_MAX_ROWS &&
           is_within(moe->hidden_tile_bytes, SHAPE_MAX_TILE_BYTES) &&
           is_within(moe->down_tile_bytes, SHAPE_MAX_TILE_BYTES) &&
           moe->expansion_tile_bytes <= SHAPE_MAX_TILE_BYTES &&
           model_shape_expert_bytes(shape) <= SHAPE_MAX_EXPERT_BYTES;
}

static bool latents_are_valid(const struct latent_shape *latent)
{
    return latent->kv_rank == 0 ||
           (latent->kv_rank <= MAX_LATENT_RANK && is_within(latent->plain_dim, MAX_HEAD_DIM) &&
            is_within(latent->rope_dim, MAX_LATENT_ROPE_DIM));
}

enum status model_shape_check(const struct model_shape *shape, struct error *err)
{
    const uint32_t rows[] = {shape->hidden_size, shape->mlp_size, shape->vocab_size};
    const uint32_t bytes[] = {shape->attention_tile_bytes, shape->hidden_tile_bytes,
                              shape->mlp_tile_bytes, shape->output_tile_bytes};
    bool valid = is_within(shape->layer_count, MODEL_MAX_LAYERS) &&
                 is_within(shape->head_count, SHAPE_MAX_HEADS) &&
                 is_within(shape->kv_head_count, shape->head_count) &&
                 shape->head_count % shape->kv_head_count == 0 &&
                 is_within(shape->head_dim, MAX_HEAD_DIM) &&
                 shape->position_count <= SHAPE_MAX_ROWS && shape->kv_type < KV_TYPE_COUNT;
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        valid = valid && is_within(rows[i], SHAPE_MAX_ROWS);
    for (size_t i = 0; i < COUNT_OF(bytes); i++)
        valid = valid && is_within(bytes[i], SHAPE_MAX_TILE_BYTES);
    if (!valid || !experts_are_valid(shape) || !latents_are_valid(&shape->latent))
        return error_set(err, STATUS_INVALID, "the model's shape has a size that is out of range");
    return STATUS_OK;
}

struct model_share model_shape_whole(const struct model_shape *shape)
{
    return (struct model_share){
        .layers = {0, shape->layer_count},
        .heads = {0, shape->head_count},
        .hidden = {0, ROUND_UP(shape->hidden_size, TILE_ROWS)},
        .mlp = {0, ROUND_UP(shape->mlp_size, TILE_ROWS)},
        .vocab = {0, ROUND_UP(shape->vocab_size, TILE_ROWS)},
    };
}

static uint64_t length_of(struct range range)
{
    return range.end - range.begin;
}

static uint64_t tiles_of(struct range rows)
{
    return length_of(rows) / TILE_ROWS;
}

/* A head may begin or end inside a tile, which both neighbours then hold. */
static uint64_t tiles_of_heads(struct range heads, uint32_t head_rows)
{
    if (heads.begin == heads.end)
        return 0;
    return DIV_UP(heads.end * head_rows, TILE_ROWS) - heads.begin * head_rows / TILE_ROWS;
}

struct range model_shape_kv_heads(const struct model_shape *shape, const struct model_share *share)
{
    return kv_heads_read_by(share->heads, shape->head_count / shape->kv_head_count);
}

uint32_t model_shape_expert_layers(const struct model_shape *shape, struct range layers)
{
    uint32_t count = 0;
    for (uint32_t layer = layers.begin; layer < layers.end;) {
        const uint32_t run = MIN_OF(layers.end - layer, 32 - layer % 32);
        const uint32_t bits = shape->moe.layer_bits[layer / 32] >> layer % 32;
        count += (uint32_t)__builtin_popcount(bits << (32 - run));
        layer += run;
    }
    return count;
}

uint32_t model_shape_expert_total(const struct model_shape *shape)
{
    return model_shape_expert_layers(shape, (struct range){0, shape->layer_count}) *
           shape->moe.expert_count;
}

static uint64_t attention_bytes(const struct model_shape *shape, const struct model_share *share)
{
    const struct latent_shape *latent = &shape->latent;
    if (latent->kv_rank == 0)
        return (tiles_of_heads(share->heads, shape->head_dim) +
                2 * tiles_of_heads(model_shape_kv_heads(shape, share), shape->head_dim)) *
               shape->attention_tile_bytes;
    const uint64_t query_tiles = tiles_of_heads(share->heads, latent->plain_dim) +
                                 tiles_of_heads(share->heads, latent->rope_dim);
    return latent->down_bytes + query_tiles * shape->attention_tile_bytes +
           length_of(share->heads) * latent->head_bytes;
}

/* The share's tiles of the gate and up matrices of an MLP of that size. */
static uint64_t expansion_tiles(const struct model_shape *shape, const struct model_share *share,
                                uint32_t size)
{
    return tiles_of(mlp_rows_scaled(share->mlp, shape->mlp_size, size));
}

static uint64_t expert_bytes(const struct model_shape *shape, const struct model_share *share)
{
    const uint32_t own = shape->moe.expansion_tile_bytes;
    return expansion_tiles(shape, share, shape->moe.expert_size) *
               (own != 0 ? own : shape->mlp_tile_bytes) +
           tiles_of(share->hidden) * shape->moe.down_tile_bytes;
}

uint64_t model_shape_expert_bytes(const struct model_shape *shape)
{
    const struct model_share whole = model_shape_whole(shape);
    return expert_bytes(shape, &whole);
}

/* Counts `experts` of each layer's routed experts, unless a pool has them. */
static uint64_t layers_bytes(const struct model_shape *shape, const struct model_share *share,
                             uint32_t experts)
{
    const struct moe_shape *moe = &shape->moe;
    const uint64_t routed_layers = model_shape_expert_layers(shape, share->layers);
    const uint64_t dense = tiles_of(share->hidden) * shape->hidden_tile_bytes +
                           tiles_of(share->mlp) * shape->mlp_tile_bytes;
    const uint64_t routed =
        moe->router_bytes + tiles_of(share->hidden) * moe->hidden_tile_bytes +
        expansion_tiles(shape, share, moe->shared_size) * shape->mlp_tile_bytes +
        (moe->pooled ? 0 : experts * expert_bytes(shape, share));
    return length_of(share->layers) * (shape->layer_norm_bytes + attention_bytes(shape, share)) +
           (length_of(share->layers) - routed_layers) * dense + routed_layers * routed;
}

uint64_t model_shape_read_bytes(const struct model_shape *shape, const struct model_share *share)
{
    return layers_bytes(shape, share, shape->moe.top_k);
}

uint64_t model_shape_output_bytes(const struct model_shape *shape, const struct model_share *share)
{
    return tiles_of(share->vocab) * shape->output_tile_bytes;
}

uint64_t model_shape_weight_bytes(const struct model_shape *shape, const struct model_share *share)
{
    const bool is_first = share->layers.begin == 0;
    const bool is_last = share->layers.end == shape->layer_count;
    uint64_t bytes = layers_bytes(shape, share, shape->moe.expert_count);
    if (is_first)
        bytes += tiles_of(share->vocab) * shape->embedding_tile_bytes +
                 DIV_UP((uint64_t)shape->position_count, TILE_ROWS) * shape->position_tile_bytes;
    if (is_last || (is_first && shape->embedding_tile_bytes == 0))
        bytes += model_shape_output_bytes(shape, share);
    return bytes + (is_last ? shape->final_norm_bytes : 0);
}

uint64_t model_shape_block_bytes(const struct model_shape *shape, const struct model_share *share)
{
    const struct latent_shape *latent = &shape->latent;
    return length_of(model_shape_kv_heads(shape, share)) * length_of(share->layers) *
           (latent->kv_rank != 0
                ? kv_latent_bytes(shape->kv_type, latent->kv_rank, latent->rope_dim)
                : kv_head_bytes(shape->kv_type, shape->head_dim));
}

uint64_t model_shape_wire_bytes(const struct model_shape *shape, struct group_layout layout,
                                const struct model_share *shares)
{
    const struct model_share whole = model_shape_whole(shape);
    const uint64_t hidden = length_of(whole.hidden);
    const struct moe_shape *moe = &shape->moe;
    const uint64_t routed_layers = model_shape_expert_layers(shape, whole.layers);
    const uint64_t routed_rows =
        ROUND_UP(moe->shared_size, TILE_ROWS) +
        (moe->pooled ? 0 : (uint64_t)moe->top_k * ROUND_UP(moe->expert_size, TILE_ROWS));
    const uint64_t layers =
        shape->layer_count * ((uint64_t)shape->head_count * shape->head_dim + 2 * hidden) +
        (shape->layer_count - routed_layers) * length_of(whole.mlp) + routed_layers * routed_rows;
    /* In an all-gather each value goes to every other rank of its team. The embedding needs one. */
    uint64_t within_teams = (layout.tp - 1) * (layers + hidden);
    /* The rank that dispatches first gathers what the others made of the shared experts. */
    if (moe->pooled && moe->shared_size != 0)
        for (uint32_t first = 0; first < layout_rank_count(layout); first += layout.tp)
            within_teams += model_shape_expert_layers(shape, shares[first].layers) *
                            (hidden - length_of(shares[first].hidden));
    const uint64_t between_stages = (uint64_t)(layout.pp - 1) * layout.tp * hidden;
    const uint64_t logits = length_of(whole.vocab) - length_of(shares[0].vocab);
    return (within_teams + between_stages + logits) * sizeof(float);
}
