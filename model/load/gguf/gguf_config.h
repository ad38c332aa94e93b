/* gguf_config.h: reads a model's config from the headers of its GGUF files. */
#pragma once

#include "base/json.h"
#include "model/load/config.h"

typedef enum status config_reader(const json_t *json, struct model_config *config,
                                  struct error *err);

/* `path` is one for which gguf_path_is_model() holds, and `reader` reads a config.json. Of the
 * tensors' values it reads only RoPE's divisors. Errors name the file. */
enum status gguf_config_read(const char *path, config_reader *reader, struct model_config *out,
                             struct error *err);
