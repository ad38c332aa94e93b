/* stored_layouts.h: notes the type of each matrix of a GGUF model, from which its sizes follow. */
#pragma once

#include "model/load/checkpoint.h"
#include "model/load/family.h"

/* Fills config->matrix_layouts, and sets config->stored_layout to the one with the most weights. */
void gguf_note_layouts(const struct checkpoint *checkpoint, const struct family *family,
                       struct model_config *config);
