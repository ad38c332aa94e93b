/* expert_source.c: each expert is a pack of its own, so any placement finds it in the cache. */
#include "model/load/expert_source.h"

#include <stdio.h>
#include <stdlib.h>

#include "model/load/model_files.h"
#include "model/load/pack_cache.h"

struct expert_source {
    struct model_files files;
    struct model_config config;
    uint8_t fingerprint[MODEL_FINGERPRINT_BYTES];
};

struct loaded_expert {
    struct expert_weights weights;
    uint64_t bytes;
    struct pack *pack;
};

/* Plans the whole model once, to refuse just what model_open() would. */
static enum status survey(struct expert_source *source, const char *folder,
                          struct model_options options, struct model *model, struct error *err)
{
    options.share = NULL;
    options.without_experts = true;
    TRY(model_config_read(folder, &model->config, err));
    if (model->config.description.moe.gating.expert_count == 0)
        return error_set(err, STATUS_INVALID, "%s is a dense model: it has no experts to host",
                         folder);
    struct pack_plan plan;
    const enum status status =
        model_files_open(&source->files, folder, &options, model, &plan, err);
    pack_plan_free(&plan);
    TRY(status);
    source->config = model->config;
    memcpy(source->fingerprint, model->fingerprint, sizeof source->fingerprint);
    return STATUS_OK;
}

enum status expert_source_open(const char *folder, const struct model_options *options,
                               struct expert_source **out, struct error *err)
{
    struct expert_source *source = calloc(1, sizeof *source);
    struct model *model = calloc(1, sizeof *model);
    const enum status status = source == NULL || model == NULL
                                   ? error_no_memory(err)
                                   : survey(source, folder, *options, model, err);
    model_close(model);
    if (status != STATUS_OK) {
        expert_source_close(source);
        return status;
    }
    *out = source;
    return STATUS_OK;
}

void expert_source_close(struct expert_source *source)
{
    if (source == NULL)
        return;
    model_files_close(&source->files);
    free(source);
}

const struct model_config *expert_source_config(const struct expert_source *source)
{
    return &source->config;
}

const uint8_t *expert_source_fingerprint(const struct expert_source *source)
{
    return source->fingerprint;
}

static enum status order_expert(const struct expert_source *source, struct expert_id id,
                                struct pack_order *order, struct loaded_expert **out,
                                struct error *err)
{
    const struct model_description *model = &source->config.description;
    if (id.layer >= model->layer_count || !model->moe.layers[id.layer] ||
        id.expert >= model->moe.gating.expert_count)
        return error_set(err, STATUS_INVALID, "the model has no expert %u in layer %u", id.expert,
                         id.layer);
    *out = calloc(1, sizeof **out);
    if (*out == NULL)
        return error_no_memory(err);
    snprintf(order->part, sizeof order->part, "-expert-%u.%u", id.layer, id.expert);
    return pack_plan_make_expert(&order->plan, source->files.checkpoint, &source->files.options,
                                 &source->config, id, &(*out)->weights, err);
}

static enum status load_all(const struct expert_source *source, const struct expert_id *ids,
                            uint32_t count, struct pack_order *orders, struct loaded_expert **out,
                            struct error *err)
{
    for (uint32_t i = 0; i < count; i++)
        TRY(order_expert(source, ids[i], &orders[i], &out[i], err));
    TRY(pack_cache_open(source->files.checkpoint, source->files.weights_fingerprint,
                        &source->files.options, PACK_ONE_OF_MANY, orders, count, err));
    for (uint32_t i = 0; i < count; i++) {
        out[i]->pack = orders[i].pack;
        out[i]->bytes = orders[i].plan.size_bytes;
        pack_plan_bind(&orders[i].plan, pack_data(orders[i].pack));
    }
    return STATUS_OK;
}

enum status expert_source_load(struct expert_source *source, const struct expert_id *ids,
                               uint32_t count, struct loaded_expert **out, struct error *err)
{
    if (count == 0)
        return STATUS_OK;
    for (uint32_t i = 0; i < count; i++)
        out[i] = NULL;
    struct pack_order *orders = calloc(count, sizeof *orders);
    if (orders == NULL)
        return error_no_memory(err);
    const enum status status = load_all(source, ids, count, orders, out, err);
    for (uint32_t i = 0; i < count; i++) {
        pack_plan_free(&orders[i].plan);
        if (status != STATUS_OK) {
            loaded_expert_release(out[i]);
            out[i] = NULL;
        }
    }
    free(orders);
    return status;
}

const struct expert_weights *loaded_expert_weights(const struct loaded_expert *expert)
{
    return &expert->weights;
}

uint64_t loaded_expert_bytes(const struct loaded_expert *expert)
{
    return expert->bytes;
}

enum status loaded_expert_verify(const struct loaded_expert *expert, struct error *err)
{
    return pack_verify(expert->pack, err);
}

void loaded_expert_release(struct loaded_expert *expert)
{
    if (expert == NULL)
        return;
    pack_close(expert->pack);
    free(expert);
}
