/* parts.h: adds the tensors of a GGUF model's files to a checkpoint, under their own names. */
#pragma once

#include "base/gguf.h"
#include "model/load/checkpoint.h"

/* Fails unless the file is the part that its name says it is. */
enum status gguf_check_place(const struct gguf *file, struct error *err);

/* `path` is one for which gguf_path_is_model() holds. The checkpoint is empty, and on success has
 * tensors, unsorted. A type that cannot be read is STATUS_UNSUPPORTED. */
enum status gguf_add_parts(struct checkpoint *checkpoint, const char *path, struct error *err);
