/* pack_cache.h: the folder of packs, which processes on one host share. */
#pragma once

#include "model/load/checkpoint.h"
#include "model/load/pack.h"

/* Opens the pack with this fingerprint, first building it if it is absent, stale or cut short.
 * options->cache_dir is not NULL. */
enum status pack_cache_open(const struct checkpoint *checkpoint, const struct pack_plan *plan,
                            const uint8_t *fingerprint, const struct model_options *options,
                            struct pack **out, struct error *err);
