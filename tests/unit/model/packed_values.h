/* packed_values.h: checks a quantised tensor's two ways of being read against each other. */
#pragma once

#include "model/load/checkpoint.h"

/* All its values, with no negative zero; the caller frees them. They are read in uneven pieces. */
float *read_whole_tensor(const struct stored_tensor *tensor, size_t *count);

/* Packs it in uneven runs of rows, and fails the test unless the tiles hold those values. Returns
 * the bytes of the tiles and of the column order. */
size_t check_packed_values(const struct stored_tensor *tensor, const float *values);
