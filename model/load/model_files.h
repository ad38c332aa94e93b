/* model_files.h: what opening a model and opening its experts have in common. */
#pragma once

#include "base/file.h"
#include "model/load/pack_plan.h"

/* It starts zeroed, and must not be moved. */
struct model_files {
    struct checkpoint *checkpoint;
    struct model_options options; /* Its cache_dir is the one below. */
    struct path cache_dir;
    uint8_t weights_fingerprint[MODEL_FINGERPRINT_BYTES]; /* Names packs, whatever the KV type. */
};

/* Reads the checkpoint's headers, plans the pack by model->config, and finds model->fingerprint.
 * Close the files and free the plan, after a failure too. */
enum status model_files_open(struct model_files *files, const char *folder,
                             const struct model_options *options, struct model *model,
                             struct pack_plan *plan, struct error *err);
/* The same without the fingerprint, so it needs no cache, and leaves files->options unset. */
enum status model_files_plan(struct model_files *files, const char *folder,
                             const struct model_options *options, struct model *model,
                             struct pack_plan *plan, struct error *err);
void model_files_close(struct model_files *files);
