/* model_files.c: checkpoint headers, plan, fingerprint: the steps before a pack. */
#include "model/load/model_files.h"

#include <string.h>

#include "model/load/fingerprint.h"
#include "model/load/quantised/quantised.h"

enum status model_files_plan(struct model_files *files, const char *folder,
                             const struct model_options *options, struct model *model,
                             struct pack_plan *plan, struct error *err)
{
    *plan = (struct pack_plan){0};
    TRY(checkpoint_open(folder, &files->checkpoint, err));
    if (quantised_join(files->checkpoint, &model->config, err) != STATUS_OK ||
        pack_plan_make(plan, files->checkpoint, options, model, err) != STATUS_OK)
        return error_prefix(err, "%s", folder);
    return STATUS_OK;
}

enum status model_files_open(struct model_files *files, const char *folder,
                             const struct model_options *options, struct model *model,
                             struct pack_plan *plan, struct error *err)
{
    TRY(model_files_plan(files, folder, options, model, plan, err));
    if (options->cache_dir == NULL || options->cache_dir[0] == '\0')
        TRY(file_user_cache("shoal", &files->cache_dir, err));
    else
        TRY(path_format(&files->cache_dir, err, "%s", options->cache_dir));
    files->options = *options;
    files->options.cache_dir = files->cache_dir.text;
    TRY(fingerprint_compute(folder, files->checkpoint, &files->options, files->weights_fingerprint,
                            err));
    memcpy(model->fingerprint, files->weights_fingerprint, sizeof model->fingerprint);
    fingerprint_add_kv_type(model->fingerprint, options->kv_type);
    return STATUS_OK;
}

void model_files_close(struct model_files *files)
{
    checkpoint_close(files->checkpoint);
    files->checkpoint = NULL;
}
