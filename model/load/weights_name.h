/* weights_name.h: the name of the one weights file of a folder that has neither model.safetensors
 * nor an index, such as old AutoGPTQ's gptq_model-4bit-128g.safetensors. Any thread. */
#pragma once

#include "base/file.h"

/* Whether it names a .safetensors file that is not hidden, at the top of a model's folder. */
bool weights_name_is_valid(const char *name);

/* The name that quantize_config.json gives, if any. The file may have been renamed since. */
bool weights_name_from_settings(const char *folder, struct path *name);

/* False unless the folder has exactly one valid name. */
bool weights_name_from_folder(const char *folder, struct path *name);
