/* config_keys.h: says a GGUF file's metadata as config.json would, so that families check both. */
#pragma once

#include "base/gguf.h"
#include "model/load/checkpoint.h"
#include "model/load/gguf/names.h"

struct gguf_source {
    const struct gguf *file; /* The first part. */
    const struct gguf_architecture *architecture;
    const struct checkpoint *checkpoint;
};

struct gguf_key {
    char text[80];
};

/* The architecture's own key of that name, such as "llama.block_count". */
struct gguf_key gguf_key_of(const struct gguf_source *source, const char *name);

/* Whether there is a tensor "blk.LAYER.NAME". */
bool gguf_layer_has(const struct gguf_source *source, uint32_t layer, const char *name);

/* Adds to the object `json` whatever the source's family reads. Errors name the file. */
enum status gguf_translate_keys(const struct gguf_source *source, json_t *json, struct error *err);

/* In a family's complaint about that object, puts the file's own keys for config.json's. */
void gguf_restore_keys(const struct gguf_source *source, struct error *err);
