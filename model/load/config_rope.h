/* config_rope.h: reads rotary position settings from config.json, in old and new spellings. */
#pragma once

#include "base/json.h"
#include "model/description.h"

/* Fills model->rope. Reads model->max_context, and raises it to the length that YaRN reaches. */
enum status config_read_rope(const json_t *json, struct model_description *model,
                             struct error *err);
