/* safetensors.h: reads one .safetensors file into a checkpoint. */
#pragma once

#include "model/load/checkpoint.h"

/* Appends at least one tensor, unsorted, once the header has been shown to account for every byte
 * of the file exactly once. A damaged file is STATUS_CORRUPT. */
enum status safetensors_add_tensors(struct checkpoint *checkpoint,
                                    const struct checkpoint_file *file, struct error *err);
