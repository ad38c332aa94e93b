/* logit_math.h: passes over a row of logits in host memory. They use the best ISA of this CPU,
 * and give the same bits with every ISA. Any thread may call them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The largest of count >= 1 values. *finite says whether all are neither NaN nor infinite; with a
 * NaN among them the result means nothing. */
float logits_max(const float *logits, uint32_t count, bool *finite);

/* The lowest index at or after start whose value is >= threshold, or count if there is none. */
uint32_t logits_find(const float *logits, uint32_t start, uint32_t count, float threshold);

/* Writes exact_expf((logits[i] - max) * scale) to out, which may be logits or NULL, and returns
 * the sum. Logits of -infinity give 0. */
float logits_exp_sum(const float *logits, uint32_t count, float max, float scale, float *out);
