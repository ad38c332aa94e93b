/* fingerprint.h: names a model by its contents. */
#pragma once

#include "model/load/checkpoint.h"
#include "model/load/model.h"

/* Hashes the digests of the config, tokenizer and weight files, and the quantisation recipe; no
 * path or time. options->cache_dir is not NULL. */
enum status fingerprint_compute(const char *folder, const struct checkpoint *checkpoint,
                                const struct model_options *options,
                                uint8_t fingerprint[MODEL_FINGERPRINT_BYTES], struct error *err);

/* Turns that, the weights' fingerprint, into the model's. With KV_F16 the two are one. */
void fingerprint_add_kv_type(uint8_t fingerprint[MODEL_FINGERPRINT_BYTES], enum kv_type type);
