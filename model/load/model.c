/* model.c: config, checkpoint headers, plan, fingerprint, pack: the steps of opening a model. */
#include "model/load/model.h"

#include <stdlib.h>

#include "base/file.h"
#include "model/load/checkpoint.h"
#include "model/load/fingerprint.h"
#include "model/load/pack_cache.h"
#include "model/load/pack_plan.h"

static enum status map_weights(struct model *model, const char *folder,
                               const struct checkpoint *checkpoint,
                               const struct model_options *options, struct error *err)
{
    struct pack_plan plan;
    enum status status = pack_plan_make(&plan, checkpoint, options, model, err);
    if (status != STATUS_OK)
        error_prefix(err, "%s", folder);
    if (status == STATUS_OK)
        status = fingerprint_compute(folder, checkpoint, options, model->fingerprint, err);
    if (status == STATUS_OK)
        status = pack_cache_open(checkpoint, &plan, model->fingerprint, options, &model->pack, err);
    if (status == STATUS_OK)
        pack_plan_bind(&plan, pack_data(model->pack), model);
    pack_plan_free(&plan);
    return status;
}

static enum status load(struct model *model, const char *folder, struct model_options options,
                        struct error *err)
{
    struct path default_cache;
    if (options.cache_dir == NULL || options.cache_dir[0] == '\0') {
        TRY(file_user_cache("shoal", &default_cache, err));
        options.cache_dir = default_cache.text;
    }
    TRY(model_config_read(folder, &model->config, err));
    struct checkpoint *checkpoint = NULL;
    TRY(checkpoint_open(folder, &checkpoint, err));
    enum status status = map_weights(model, folder, checkpoint, &options, err);
    checkpoint_close(checkpoint);
    return status;
}

enum status model_open(const char *folder, const struct model_options *options, struct model **out,
                       struct error *err)
{
    struct model *model = calloc(1, sizeof *model);
    if (model == NULL)
        return error_no_memory(err);
    enum status status = load(model, folder, *options, err);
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
