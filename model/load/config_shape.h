/* config_shape.h: the sizes that a model will have once packed, from its config alone. */
#pragma once

#include "model/load/config.h"
#include "model/shape.h"

/* `quant` names a recipe, or is empty for the type that the config says its checkpoint has. */
enum status model_config_shape(const struct model_config *config, const char *quant,
                               struct model_shape *out, struct error *err);
