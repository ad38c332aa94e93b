/* model_weighing.c: adds up a model's matrices, and stamps a folder's weights. */
#include "coordinator/control/model_weighing.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/macros.h"
#include "coordinator/control/model_source.h"
#include "model/load/config_shape.h"
#include "model/load/pack_plan.h"
#include "model/load/quantised/forecast.h"
#include "model/load/quantised/quantised.h"

/* A stamp reads a small file whole, and so many evenly spaced pages of a larger one. */
enum {
    STAMP_PAGE_BYTES = 4096,
    STAMP_PAGES = 512,
    STAMP_TIME_DIGITS = 16,
};

enum status model_weigh_config(const struct model_config *config, struct model_version *version,
                               struct error *err)
{
    TRY(model_config_shape(config, version->quant, &version->shape, err));
    if (version->pool.hosts != 0)
        version->shape = model_shape_without_experts(&version->shape);
    const struct model_share whole = model_shape_whole(&version->shape);
    version->weight_bytes = model_shape_weight_bytes(&version->shape, &whole);
    return STATUS_OK;
}

/* A pool's slots follow from the shape alone, so it must have the type that the checkpoint has,
 * whatever the config says. A plan ends with the output head. */
static enum status correct_shape(const struct checkpoint *checkpoint, const struct pack_plan *plan,
                                 struct model_config *config, struct model_version *version,
                                 struct error *err)
{
    const enum layout stored = plan->entries[plan->entry_count - 1].source->layout;
    if (config->quantisation.method != QUANT_NONE)
        TRY(quant_forecast_correct(checkpoint, config, err));
    else if (config->description.moe.gating.expert_count == 0)
        return STATUS_OK;
    if (layout_is_float(stored))
        config->stored_layout = stored;
    return model_weigh_config(config, version, err);
}

static enum status weigh_checkpoint(struct checkpoint *checkpoint,
                                    const struct model_config *config,
                                    struct model_version *version, struct error *err)
{
    TRY(quantised_join(checkpoint, config, err));
    struct model *model = calloc(1, sizeof *model);
    if (model == NULL)
        return error_no_memory(err);
    model->config = *config;
    struct model_options options = {.without_experts = version->pool.hosts != 0};
    options.quantise = recipe_parse(version->quant, &options.quant.recipe, err) == STATUS_OK;
    struct pack_plan plan;
    enum status status = pack_plan_make(&plan, checkpoint, &options, model, err);
    if (status == STATUS_OK)
        status = correct_shape(checkpoint, &plan, &model->config, version, err);
    version->weight_bytes = plan.size_bytes;
    pack_plan_free(&plan);
    free(model->experts);
    free(model);
    return status;
}

static enum status stamp_file(const struct checkpoint_file *file, struct sha256 *content,
                              struct sha256 *times, struct error *err)
{
    uint64_t size = (uint64_t)file->opened.st_size;
    uint64_t stride = MAX_OF(DIV_UP(size, STAMP_PAGES), (uint64_t)STAMP_PAGE_BYTES);
    sha256_field(content, &size, sizeof size);
    for (uint64_t offset = 0; offset < size; offset += stride) {
        char page[STAMP_PAGE_BYTES];
        size_t count = MIN_OF(size - offset, sizeof page);
        TRY(file_read_at(file->fd, file->path, offset, page, count, err));
        sha256_update(content, page, count);
    }
    /* The time stands in for the pages that were not read. */
    const int64_t changed[] = {file->opened.st_mtim.tv_sec, file->opened.st_mtim.tv_nsec};
    if (stride > STAMP_PAGE_BYTES)
        sha256_field(times, changed, sizeof changed);
    return STATUS_OK;
}

static enum status stamp_checkpoint(const struct checkpoint *checkpoint, char *stamp,
                                    struct error *err)
{
    struct sha256 content;
    struct sha256 times;
    sha256_init(&content);
    sha256_init(&times);
    for (uint32_t i = 0; i < checkpoint->file_count; i++)
        TRY(stamp_file(&checkpoint->files[i], &content, &times, err));
    uint8_t digest[SHA256_BYTES];
    sha256_final(&content, digest);
    hex_encode(digest, SOURCE_STAMP_CONTENT_DIGITS / 2, stamp);
    sha256_final(&times, digest);
    hex_encode(digest, STAMP_TIME_DIGITS / 2, stamp + SOURCE_STAMP_CONTENT_DIGITS);
    return STATUS_OK;
}

enum status model_weigh_folder(const char *folder, const struct model_config *config,
                               struct model_version *version, struct error *err)
{
    struct checkpoint *checkpoint = NULL;
    version->source_stamp[0] = '\0';
    TRY(model_weigh_config(config, version, err));
    enum status status = checkpoint_open(folder, &checkpoint, err);
    if (status == STATUS_NOT_FOUND)
        return STATUS_OK;
    TRY(status);
    status = weigh_checkpoint(checkpoint, config, version, err);
    if (status != STATUS_OK)
        error_prefix(err, "%s", folder);
    else
        status = stamp_checkpoint(checkpoint, version->source_stamp, err);
    checkpoint_close(checkpoint);
    return status;
}
