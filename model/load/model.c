/* model.c: maps the pack of a model, or of a share of it. */
#include "model/load/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model/load/model_files.h"
#include "model/load/pack_cache.h"

static enum status map_weights(struct model *model, const struct model_files *files,
                               struct pack_order *order, struct error *err)
{
    const struct pack_plan *plan = &order->plan;
    if (plan->size_bytes < plan->whole_size_bytes)
        snprintf(order->part, sizeof order->part, "-%016" PRIx64, plan->checksum);
    TRY(pack_cache_open(files->checkpoint, files->weights_fingerprint, &files->options, PACK_SINGLE,
                        order, 1, err));
    model->pack = order->pack;
    pack_plan_bind(plan, pack_data(model->pack));
    model->weights.description = model->config.description;
    if (model->config.tied_embeddings)
        model->weights.token_embedding = model->weights.output;
    model->packed_bytes = plan->size_bytes;
    model->whole_packed_bytes = plan->whole_size_bytes;
    return STATUS_OK;
}

static enum status load(struct model *model, const char *folder,
                        const struct model_options *options, struct error *err)
{
    TRY(model_config_read(folder, &model->config, err));
    model->config.description.kv_type = options->kv_type;
    struct model_files files = {0};
    struct pack_order order = {0};
    enum status status = model_files_open(&files, folder, options, model, &order.plan, err);
    if (status == STATUS_OK)
        status = map_weights(model, &files, &order, err);
    pack_plan_free(&order.plan);
    model_files_close(&files);
    return status;
}

enum status model_open(const char *folder, const struct model_options *options, struct model **out,
                       struct error *err)
{
    struct model *model = calloc(1, sizeof *model);
    if (model == NULL)
        return error_no_memory(err);
    enum status status = load(model, folder, options, err);
    if (status != STATUS_OK) {
        model_close(model);
        return status;
    }
    *out = model;
    return STATUS_OK;
}

void model_close(struct model *model)
{
    if (model == NULL)
        return;
    pack_close(model->pack);
    free(model->experts);
    free(model);
}

enum status model_check(const struct model *model, struct error *err)
{
    return pack_check(model->pack, err);
}

enum status model_verify(const struct model *model, struct error *err)
{
    return pack_verify(model->pack, err);
}
