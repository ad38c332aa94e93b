/* forward_latent.c: latent attention in its absorbed form, which never builds a key or a value. */
#include "model/forward_latent.h"

#include "kernels/latent_ops.h"
#include "model/forward_pass.h"

uint32_t forward_latent_columns(const struct model_description *model, enum latent_rows rows)
{
    const struct latent_description *latent = &model->latent;
    const uint32_t columns[LATENT_ROWS_COUNT] = {
        [LATENT_ROWS_QUERY] = latent->query_rank,
        [LATENT_ROWS_QUERY_ROPE] = model->head_count * latent->rope_dim,
        [LATENT_ROWS_KV] = latent->kv_rank,
        [LATENT_ROWS_KEY_ROPE] = latent->rope_dim,
        [LATENT_ROWS_ABSORBED] = model->head_count * latent->kv_rank,
    };
    return columns[rows];
}

static struct latent_layer latents_of(const struct forward *forward, uint32_t layer)
{
    const struct latent_description *latent = &forward->description->latent;
    return (struct latent_layer){forward->kv.buffer,
                                 (layer - forward->share.layers.begin) * forward->kv_layer_bytes,
                                 forward->kv.block_stride_bytes,
                                 latent->kv_rank,
                                 latent->rope_dim,
                                 forward->kv.type};
}

static struct matmul_output output_of(const struct pass *pass, const struct device_layer *layer,
                                      enum latent_matrix matrix, enum latent_rows out)
{
    const struct forward *forward = pass->forward;
    return pass_output(&layer->latent.linears[matrix],
                       model_share_latent_rows(forward->description, pass->share, matrix),
                       forward->latent[out]);
}

static void project(const struct pass *pass, const struct device_layer *layer)
{
    const struct forward *forward = pass->forward;
    struct matmul_op down = {
        .in = forward->hidden,
        .rows = pass->rows,
        .norm = layer->norms[NORM_ATTENTION],
        .outputs = {output_of(pass, layer, LATENT_KV_DOWN, LATENT_ROWS_KV),
                    output_of(pass, layer, LATENT_KEY_ROPE, LATENT_ROWS_KEY_ROPE)},
        .output_count = 2,
    };
    struct matmul_op queries = down;
    queries.outputs[0] = pass_output(
        &layer->linears[LINEAR_QUERY],
        model_share_rows(forward->description, pass->share, LINEAR_QUERY), forward->query);
    queries.outputs[1] = output_of(pass, layer, LATENT_QUERY_ROPE, LATENT_ROWS_QUERY_ROPE);
    if (forward->description->latent.query_rank > 0) {
        down.outputs[down.output_count++] =
            output_of(pass, layer, LATENT_QUERY_DOWN, LATENT_ROWS_QUERY);
        queries.in = forward->latent[LATENT_ROWS_QUERY];
        queries.norm = layer->latent.query_norm;
    }
    pass_multiply(pass, &down);
    pass_multiply(pass, &queries);
}

void pass_write_latents(const struct pass *pass, uint32_t layer)
{
    const struct forward *forward = pass->forward;
    if (range_is_empty(pass->share->heads))
        return;
    project(pass, &forward->weights.layers[layer]);
    const struct latent_write_op write = {
        .query_rope = forward->latent[LATENT_ROWS_QUERY_ROPE],
        .key_rope = forward->latent[LATENT_ROWS_KEY_ROPE],
        .latent = forward->latent[LATENT_ROWS_KV],
        .query_heads = pass->share->heads,
        .norm = forward->weights.layers[layer].latent.kv_norm,
        .rotation = forward->rotation,
        .kv = latents_of(forward, layer),
    };
    pass->ops->latent_write(pass->backend, &write);
}

void pass_attend_latents(const struct pass *pass, uint32_t layer)
{
    const struct forward *forward = pass->forward;
    const struct model_description *model = forward->description;
    const struct device_linear *linears = forward->weights.layers[layer].latent.linears;
    const struct activations absorbed = forward->latent[LATENT_ROWS_ABSORBED];
    const struct range heads = pass->share->heads;
    if (range_is_empty(heads))
        return;
    pass->ops->head_matmul(pass->backend,
                           &(struct head_matmul_op){forward->query, absorbed, pass->rows,
                                                    linears[LATENT_KEY_UP].matrix,
                                                    model->latent.kv_rank, heads});
    const struct latent_attention_op attend = {
        .query = absorbed,
        .query_rope = forward->latent[LATENT_ROWS_QUERY_ROPE],
        .out = absorbed,
        .query_heads = heads,
        .scale = model->attention_scales[layer],
        .kv = latents_of(forward, layer),
    };
    pass->ops->latent_attention(pass->backend, &attend);
    pass->ops->head_matmul(pass->backend,
                           &(struct head_matmul_op){absorbed, forward->attended, pass->rows,
                                                    linears[LATENT_VALUE_UP].matrix,
                                                    model->head_dim, heads});
}
