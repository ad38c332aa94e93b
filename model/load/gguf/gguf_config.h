/* gguf_config.h: reads a model's config from the headers of its GGUF files. */
#pragma once

#include "base/json.h"
#include "model/load/config.h"

/* Files of `shoal quantize` have the first key. The second is a config.json, which then counts in
 * place of the architecture's own keys. Raise the version if an older shoal would misread a file.
 */
#define GGUF_FORMAT_VERSION_KEY "shoal.format_version"
#define GGUF_EXACT_CONFIG_KEY "shoal.config"

enum {
    GGUF_FORMAT_VERSION = 1
};

typedef enum status config_reader(const json_t *json, struct model_config *config,
                                  struct error *err);

/* `path` is one for which gguf_path_is_model() holds, and `reader` reads a config.json. Of the
 * tensors' values it reads only RoPE's divisors. Errors name the file. */
enum status gguf_config_read(const char *path, config_reader *reader, struct model_config *out,
                             struct error *err);
