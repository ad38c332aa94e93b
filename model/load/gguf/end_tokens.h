/* end_tokens.h: finds the tokens at which a GGUF model stops. */
#pragma once

#include "base/gguf.h"
#include "model/load/config.h"

/* Replaces the config's end tokens. Its vocabulary size is known. Errors name the file. */
enum status gguf_read_end_tokens(const struct gguf *file, struct model_config *config,
                                 struct error *err);
