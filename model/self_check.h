/* self_check.h: one digest of the forward pass's logits, however the work is divided. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "model/forward.h"

/* Feeds three seeded sequences through the model, at most chunk_tokens (1 to 64) of each in a
 * step, together or one after another, and hashes every position's logits. The digest depends on
 * the weights alone. placement gives the shard and the collective, and may be NULL. */
enum status self_check_digest(struct backend *backend, const struct model_weights *weights,
                              const struct forward_options *placement, uint32_t chunk_tokens,
                              bool together, uint64_t *digest, struct error *err);
