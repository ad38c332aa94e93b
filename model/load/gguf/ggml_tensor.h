/* ggml_tensor.h: reads a GGUF tensor's values, or copies its blocks into tiles. */
#pragma once

#include "model/load/checkpoint.h"

/* Gives a tensor that has its name and shape the type of that number, with its size and readers.
 * STATUS_UNSUPPORTED names a type that cannot be read. */
enum status ggml_tensor_attach(struct stored_tensor *tensor, uint32_t type_number,
                               uint64_t value_count, struct error *err);
