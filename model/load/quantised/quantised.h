/* quantised.h: joins the parts of a safetensors checkpoint's quantised matrices into weights. */
#pragma once

#include "model/load/checkpoint.h"

/* Replaces the parts of each matrix by one readable tensor, under the name that it has in the float
 * model, and drops the scales of activations. Call it once, before anything points at a tensor.
 * It reads only the few values that shapes and layouts depend on; the rest is checked when it is
 * read. After a failure the checkpoint is as it was. */
enum status quantised_join(struct checkpoint *checkpoint, const struct model_config *config,
                           struct error *err);

/* For checkpoint_close(). NULL is fine. */
void quantised_parts_free(struct quantised_parts *parts);
