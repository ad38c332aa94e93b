/* band_reader.h: reads a few columns of a stored matrix without a system call for each of its rows.
 *
 * GPTQ and AWQ store matrices transposed, so a few rows of weights are such a narrow slice. A
 * reader keeps the two widest bands that its memory allows, and copies slices from them. Any
 * thread. */
#pragma once

#include "model/load/checkpoint.h"

struct band_reader;

/* It will hold at most two bands, of band_bytes or one column. NULL if there is no memory. */
struct band_reader *band_reader_create(size_t band_bytes);
void band_reader_destroy(struct band_reader *reader); /* NULL is fine. */

/* Writes `count` values, from the column `first` on, of each row in turn. The tensor has rank 2, is
 * not empty, and outlives the reader. */
enum status band_reader_copy(struct band_reader *reader, const struct stored_tensor *tensor,
                             uint64_t first, size_t count, void *out, struct error *err);
