/* forward_setup.c: reserves all that the forward pass needs, so that a step never allocates. */
#include <assert.h>
#include <stdlib.h>

#include "base/macros.h"
#include "base/pages.h"
#include "model/forward_state.h"
#include "model/kv_geometry.h"
#include "model/sample_requests.h"

/* The options as one rank reads them. */
static struct forward_options options_of_rank(struct forward_options options, uint32_t rank)
{
    if (options.layout.tp == 0)
        options.layout = (struct group_layout){1, 1};
    if (rank != 0)
        options.max_history = 0;
    options.shares = NULL;
    return options;
}

/* Rank 0 keeps each step's logits until it is collected; the rest of its team only pass them on. */
static uint32_t output_count_of(struct group_layout layout, uint32_t rank)
{
    if (rank == 0)
        return FORWARD_MAX_IN_FLIGHT;
    return rank < layout.tp ? 1 : 0;
}

/* The columns of the MLP's buffer, through which a team also exchanges embeddings. */
static uint32_t mlp_room(const struct model_description *model)
{
    return MAX_OF(model->hidden_size, MAX_OF(model->mlp_size, model->moe.shared_size));
}

static uint32_t widest_row(const struct model_description *model)
{
    return MAX_OF(mlp_room(model), model->head_count * model->head_dim);
}

uint64_t forward_gather_floats(const struct model_description *description,
                               const struct forward_options *options)
{
    const uint64_t widest =
        MAX_OF(widest_row(description), forward_moe_gather_floats(description, options));
    const uint64_t vocab = description->vocab_size;
    return MAX_OF(options->max_rows * ROUND_UP(widest, TILE_ROWS),
                  options->max_logit_rows * ROUND_UP(vocab, TILE_ROWS));
}

static uint32_t query_columns(const struct model_description *model)
{
    return model->head_count *
           (model->latent.kv_rank > 0 ? model->latent.plain_dim : model->head_dim);
}

static uint32_t kv_columns(const struct model_description *model)
{
    return model->kv_head_count * model_kv_head_dim(model);
}

static struct backend_limits limits_of(const struct model_description *model,
                                       const struct forward_options *options)
{
    const uint32_t sequence_blocks =
        MIN_OF(options->kv_block_count, DIV_UP(model->max_context, KV_BLOCK_TOKENS));
    const bool samples = options->max_history > 0;
    return (struct backend_limits){
        .rows = options->max_rows,
        .columns =
            MAX_OF(widest_row(model), MAX_OF(model->latent.query_rank, model->moe.expert_size)),
        .query_heads = model->head_count,
        .sample_rows = samples ? options->max_logit_rows : 0,
        .vocab_size = samples ? model->vocab_size : 0,
        .batch_blocks = options->max_logit_rows * sequence_blocks,
        .latent_columns = model_latent_columns(model),
        .experts = model->moe.gating.expert_count,
        .routes = options->max_rows * model->moe.gating.top_k,
    };
}

size_t forward_row_bytes(uint32_t columns)
{
    return ROUND_UP(columns, TILE_ROWS) * sizeof(float);
}

uint64_t forward_working_bytes(const struct backend *gpu, const struct model_description *model,
                               const struct forward_options *options, uint32_t rank)
{
    const struct forward_options own = options_of_rank(*options, rank);
    const struct backend_limits limits = limits_of(model, &own);
    uint64_t token_bytes =
        forward_row_bytes(model->hidden_size) + forward_row_bytes(mlp_room(model)) +
        forward_row_bytes(query_columns(model)) +
        forward_row_bytes(model->head_count * model->head_dim) +
        2 * forward_row_bytes(kv_columns(model)) + model_rotated_dim(model) * sizeof(float);
    for (enum latent_rows i = 0; i < LATENT_ROWS_COUNT; i++)
        token_bytes += forward_row_bytes(forward_latent_columns(model, i));
    const uint64_t result_bytes =
        forward_row_bytes(model->vocab_size) + sizeof(struct sample_result);
    return gpu->ops->reserved_bytes(&limits) + own.max_rows * token_bytes +
           forward_moe_bytes(model, &own) +
           own.max_logit_rows * result_bytes * output_count_of(own.layout, rank) +
           sample_requests_bytes(own.max_logit_rows, own.max_history);
}

enum status forward_allocate_rows(struct backend *backend, uint32_t rows, uint32_t columns,
                                  struct activations *out, struct error *err)
{
    out->stride = ROUND_UP(columns, TILE_ROWS);
    if (columns == 0)
        return STATUS_OK;
    return backend->ops->allocate(backend, rows * forward_row_bytes(columns), &out->buffer, err);
}

static enum status allocate_activations(struct forward *forward, struct error *err)
{
    struct backend *backend = forward->backend;
    const struct model_description *model = forward->description;
    const uint32_t rows = forward->options.max_rows;
    const uint32_t rotated_dim = model_rotated_dim(model);
    const struct backend_limits limits = limits_of(model, &forward->options);
    TRY(backend->ops->reserve(backend, &limits, err));
    TRY(forward_allocate_rows(backend, rows, model->hidden_size, &forward->hidden, err));
    TRY(forward_allocate_rows(backend, rows, query_columns(model), &forward->query, err));
    TRY(forward_allocate_rows(backend, rows, kv_columns(model), &forward->key, err));
    TRY(forward_allocate_rows(backend, rows, kv_columns(model), &forward->value, err));
    TRY(forward_allocate_rows(backend, rows, model->head_count * model->head_dim,
                              &forward->attended, err));
    for (enum latent_rows i = 0; i < LATENT_ROWS_COUNT; i++)
        TRY(forward_allocate_rows(backend, rows, forward_latent_columns(model, i),
                                  &forward->latent[i], err));
    TRY(forward_allocate_rows(backend, rows, mlp_room(model), &forward->mlp, err));
    if (model->rope.kind == ROPE_NONE)
        return STATUS_OK;
    rope_table_init(&forward->rope, &model->rope, rotated_dim);
    return backend->ops->allocate(backend, (size_t)rows * rotated_dim * sizeof(float),
                                  &forward->rotation, err);
}

static enum status allocate_slot(struct forward *forward, uint32_t index, struct error *err)
{
    const struct model_description *model = forward->description;
    const struct forward_options *options = &forward->options;
    struct forward_slot *slot = &forward->slots[index];
    TRY(batch_allocate(&slot->batch, options->max_rows, model_rotated_dim(model), err));
    if (index < output_count_of(options->layout, forward->rank))
        TRY(forward_allocate_rows(forward->backend, options->max_logit_rows, model->vocab_size,
                                  &slot->output, err));
    if (forward->rank != 0)
        return STATUS_OK;
    return forward->backend->ops->prepare_reads(forward->backend, slot->output.buffer, err);
}

static enum status allocate_sampling(struct forward *forward, struct error *err)
{
    struct backend *backend = forward->backend;
    const uint32_t rows = forward->options.max_logit_rows;
    const uint64_t bytes = sample_requests_bytes(rows, forward->options.max_history);
    if (bytes / sizeof(uint32_t) > UINT32_MAX)
        return error_set(err, STATUS_INVALID,
                         "%u requests of %u tokens are more than the sampler can take at once; "
                         "lower max_batch or max_context",
                         rows, forward->options.max_history);
    forward->request_bytes = bytes;
    for (int i = 0; i < FORWARD_MAX_IN_FLIGHT; i++) {
        struct forward_slot *slot = &forward->slots[i];
        slot->requests = pages_allocate(bytes);
        slot->wanted_logits = (const float **)calloc(rows, sizeof *slot->wanted_logits);
        if (slot->requests == NULL || slot->wanted_logits == NULL)
            return error_no_memory(err);
        TRY(backend->ops->allocate(backend, rows * sizeof(struct sample_result), &slot->samples,
                                   err));
        TRY(backend->ops->prepare_reads(backend, slot->samples, err));
    }
    return backend->ops->allocate(backend, bytes, &forward->requests, err);
}

static enum status allocate_kv(struct forward *forward, struct error *err)
{
    struct kv_layer *kv = &forward->kv;
    kv->type = forward->description->kv_type;
    kv->head_dim = model_kv_head_dim(forward->description);
    kv->heads = model_share_kv_heads(forward->description, &forward->share);
    kv->block_stride_bytes = model_share_block_bytes(forward->description, &forward->share);
    forward->kv_layer_bytes =
        (kv->heads.end - kv->heads.begin) * model_kv_head_bytes(forward->description);
    size_t bytes = kv->block_stride_bytes * forward->options.kv_block_count;
    if (forward->backend->ops->allocate(forward->backend, bytes, &kv->buffer, err) != STATUS_OK)
        return error_prefix(err, "the KV cache is too large; lower --kv-memory");
    return STATUS_OK;
}

static enum status take_place(struct forward *forward, const struct forward_options *options,
                              struct error *err)
{
    const struct model_description *model = forward->description;
    forward->rank = options->collective != NULL ? options->collective->shape.rank : 0;
    forward->options = options_of_rank(*options, forward->rank);
    const struct group_layout layout = forward->options.layout;
    const struct model_share whole = model_share_whole(model);
    const struct model_share *shares = options->shares != NULL ? options->shares : &whole;
    assert(forward->rank < layout_rank_count(layout));
    assert(layout_rank_count(layout) == 1 ||
           (options->shares != NULL && options->collective != NULL));
    TRY(model_shares_check(model, layout, shares, err));
    forward->share = shares[forward->rank];
    const struct model_share *team = shares + layout_team_of(layout, forward->rank).begin;
    for (uint32_t i = 0; i < layout.tp; i++) {
        forward->team.attention[i] = (struct range){team[i].heads.begin * model->head_dim,
                                                    team[i].heads.end * model->head_dim};
        forward->team.hidden[i] = team[i].hidden;
        forward->team.mlp[i] = team[i].mlp;
        forward->team.expert[i] = model_share_mlp_rows(model, &team[i], model->moe.expert_size);
        forward->team.shared[i] = model_share_mlp_rows(model, &team[i], model->moe.shared_size);
        forward->team.vocab[i] = team[i].vocab;
    }
    return STATUS_OK;
}

static enum status set_up(struct forward *forward, const struct model_weights *weights,
                          const struct forward_options *options, struct error *err)
{
    TRY(take_place(forward, options, err));
    TRY(device_weights_share(forward->backend, weights, &forward->share, &forward->weights, err));
    TRY(allocate_activations(forward, err));
    TRY(forward_moe_set_up(forward, err));
    for (uint32_t i = 0; i < FORWARD_MAX_IN_FLIGHT; i++)
        TRY(allocate_slot(forward, i, err));
    if (forward->options.max_history > 0)
        TRY(allocate_sampling(forward, err));
    return allocate_kv(forward, err);
}

enum status forward_create(struct backend *backend, const struct model_weights *weights,
                           const struct forward_options *options, struct forward **out,
                           struct error *err)
{
    struct forward *forward = calloc(1, sizeof *forward);
    if (forward == NULL)
        return error_no_memory(err);
    forward->backend = backend;
    forward->description = &weights->description;
    assert(options->max_rows > 0);
    enum status status = set_up(forward, weights, options, err);
    if (status != STATUS_OK) {
        forward_destroy(forward);
        return status;
    }
    *out = forward;
    return STATUS_OK;
}

const struct kv_layer *forward_kv(const struct forward *forward)
{
    return &forward->kv;
}

void forward_destroy(struct forward *forward)
{
    if (forward == NULL)
        return;
    struct backend *backend = forward->backend;
    while (forward->in_flight > 0) /* A failure no longer matters. */
        (void)forward_collect(forward, &(struct forward_result){0}, &(struct error){0});
    struct buffer *const buffers[] = {
        forward->hidden.buffer, forward->query.buffer,    forward->key.buffer,
        forward->value.buffer,  forward->attended.buffer, forward->mlp.buffer,
        forward->rotation,      forward->kv.buffer,       forward->requests,
    };
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        backend->ops->release(backend, buffers[i]);
    for (int i = 0; i < LATENT_ROWS_COUNT; i++)
        backend->ops->release(backend, forward->latent[i].buffer);
    for (int i = 0; i < FORWARD_MAX_IN_FLIGHT; i++) {
        struct forward_slot *slot = &forward->slots[i];
        batch_free(&slot->batch);
        pages_free(slot->requests, forward->request_bytes);
        free((void *)slot->wanted_logits);
        backend->ops->release(backend, slot->samples);
        backend->ops->release(backend, slot->output.buffer);
    }
    forward_moe_release(forward);
    device_weights_release(backend, &forward->weights);
    free(forward);
}
