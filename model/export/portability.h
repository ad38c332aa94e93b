/* portability.h: the options of a model that llama.cpp does not take from a GGUF file. */
#pragma once

#include "model/load/family.h"

/* Logs a warning for each that the model has. */
void warn_of_unportable_options(const struct family *family, const struct model_config *config);

/* Whether llama.cpp's loader of the family takes the tensor of RoPE's divisors. */
bool takes_rope_divisors(const struct family *family);
