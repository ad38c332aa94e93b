/* pack_band.h: reads some rows of a plan's matrix from the checkpoint, and packs them. Any thread.
 */
#pragma once

#include "model/load/pack_plan.h"

/* A band is the rows that one task packs: whole tiles. */
uint32_t pack_band_rows(const struct pack_entry *entry);
size_t pack_band_scratch_floats(const struct pack_entry *entry);

/* Writes the rows of the band of that index as floats, in at most that much scratch. */
enum status pack_band_read(const struct pack_entry *entry, uint32_t index, float *out,
                           struct error *err);

/* Packs the band of that index. STATUS_CORRUPT for weights that are not finite. */
enum status pack_band(const struct pack_entry *entry, uint32_t index, float *scratch, uint8_t *out,
                      struct error *err);

/* Writes all of a vector's size_bytes. */
enum status pack_vector(const struct pack_entry *entry, float *out, struct error *err);
