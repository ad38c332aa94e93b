/* kv_geometry.h: what a model keeps of each token. Latents count as the model's one KV head. */
#pragma once

#include "kernels/latent_ops.h"
#include "model/description.h"

/* A latent with its rotated key; 0 for a model without latent attention. */
static inline uint32_t model_latent_columns(const struct model_description *model)
{
    return model->latent.kv_rank + model->latent.rope_dim;
}

/* 0 for latents. */
static inline uint32_t model_kv_head_dim(const struct model_description *model)
{
    return model->latent.kv_rank > 0 ? 0 : model->head_dim;
}

static inline struct kv_format model_kv_format(const struct model_description *model)
{
    return (struct kv_format){model->kv_type, model_kv_head_dim(model), model->latent.kv_rank,
                              model->latent.rope_dim};
}

/* The bytes that one KV head of one layer takes in a block. */
static inline size_t model_kv_head_bytes(const struct model_description *model)
{
    return kv_format_head_bytes(model_kv_format(model));
}

/* The elements of a head that RoPE turns. */
static inline uint32_t model_rotated_dim(const struct model_description *model)
{
    return model->latent.kv_rank > 0 ? model->latent.rope_dim : model->head_dim;
}
