/* attention_reference.h: one head of kv_write() and attention(), in float64. */
#pragma once

#include "kernels/check/trial.h"

/* Normalises a head, and rotates it unless rotation is NULL. */
void reference_position_head(const struct trial_norm *norm, const float *rotation,
                             uint32_t head_dim, const float *in, double *out);

/* The same head as a cache of that type holds it. F16's rounding is left to the tolerance. The
 * others' is too coarse for that, and one bit before it can move a level: so for them this takes
 * the CPU's steps in floats, as every device does. */
void reference_store_head(enum kv_type type, const struct trial_norm *norm, const float *rotation,
                          uint32_t head_dim, const float *in, float *out);

/* The positions that one query sees, of one KV head. Values lie within ±1. */
struct seen_positions {
    const float *keys, *values; /* Of the first. */
    size_t stride;
    uint32_t count;
};

/* Fills head_dim values of `out`, and returns the tolerance of each. */
double reference_attend(const float *query, uint32_t head_dim, float scale,
                        struct seen_positions seen, double *out);
