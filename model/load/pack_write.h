/* pack_write.h: converts a checkpoint into a pack, on several threads and in bounded memory. */
#pragma once

#include "base/progress.h"
#include "model/load/pack_format.h"

/* Writes the whole pack to fd, an empty file that messages call `name`. STATUS_CORRUPT for weights
 * that are not finite, STATUS_EXHAUSTED for a full disk. Its bytes count on from
 * earlier_bytes in the progress. */
enum status pack_write(int fd, const char *name, const struct pack_plan *plan,
                       const struct pack_footer *footer, const struct model_options *options,
                       struct progress *progress, uint64_t earlier_bytes, struct error *err);

/* Fails if the checkpoint stores tied embeddings twice, and they differ. pack_write() calls it. */
enum status pack_check_tied(const struct pack_plan *plan, struct error *err);
