/* self_check_device.h: the exactness suite, for a device of another numerics class than the CPU. */
#pragma once

#include "kernels/check/operation_checks.h"
#include "model/weights.h"

struct model_check {
    const char *shape; /* A generated one. */
    enum layout layout;
    uint32_t lengths[3];
    uint32_t rank_count;                 /* Of the shard plan to try; 0 for none. */
    struct layout_parameters parameters; /* For `layout`, unless they are zeros. */
};

enum layout model_check_layout(const struct model_check *model);

/* The models to check at a size, by index; then NULL. */
const struct model_check *model_check_at(enum check_size size, uint32_t index);

/* The model's logits on run->backend must lie within tolerance of those on `cpu`, and keep their
 * bits under other batch mixes, chunk sizes and shards. Otherwise this gives STATUS_INTERNAL, with
 * the division of the work and the first wrong logit. */
enum status check_model_on_device(struct check_run *run, struct backend *cpu,
                                  const struct model_check *model, struct error *err);
