/* weight_group.h: the quantised weights of one row that share a scale, apart from how they are
 * stored. Checkpoint readers and quantisers make these, and so never see a tile's bytes.
 *
 * With c a column's code, and s and m the sub-scale and sub-min of its 16 or 32 columns:
 *
 *   Q8, Q4, Q5_0   scale * (c - 128, 8 or 16)
 *   Q4_1, Q5_1     scale * c + min_scale
 *   Q2_K           scale * s * c - min_scale * m   16 columns; s and m from 0 to 15
 *   Q4_K, Q5_K     the same                        32 columns; s and m from 0 to 63
 *   Q3_K           scale * s * (c - 4)             16 columns; s from -32 to 31
 *   Q6_K           scale * s * (c - 32)            16 columns; s from -128 to 127
 *   IQ4_NL         scale * IQ4_LEVELS[c]
 *   IQ4_XS         scale * s * IQ4_LEVELS[c]       32 columns; s from -32 to 31
 *   INT4, INT8     scale * (c - zero), where zero is 8 or 128 unless the layout has zeros
 *   NF4, FP4, FP8  scale * the code's value
 *
 * Each is rounded to F32 once. A layout ignores the fields that it lacks. */
#pragma once

#include "kernels/layout.h"

struct weight_group {
    float scale;     /* Storing rounds it to the layout's scale type, */
    float min_scale; /* and this to F16. */
    uint8_t zero;
    int8_t sub_scales[MAX_GROUP_COLUMNS / MIN_GROUP_COLUMNS];
    uint8_t sub_mins[MAX_GROUP_COLUMNS / MIN_GROUP_COLUMNS];
    uint8_t codes[MAX_GROUP_COLUMNS]; /* Each fits the layout's bits. */
};

/* Stores a row's group of that index, in a tile of `columns` columns whose bytes began as zeros.
 * Codes beyond the last column are not read. Returns false if a scale is not finite or too large
 * for its type, a weight might not be finite, or an FP8 code is NaN. */
bool weight_group_store(enum layout layout, const struct weight_group *group, void *tile,
                        uint32_t columns, uint32_t row, uint32_t index);

/* The reverse. It fills `zero` in every layout, with the code of the level 0 or with 0. */
void weight_group_load(enum layout layout, const void *tile, uint32_t columns, uint32_t row,
                       uint32_t index, struct weight_group *out);

/* Writes the weights of the group's first `count` columns. */
void weight_group_values(enum layout layout, const struct weight_group *group, uint32_t count,
                         float *out);

/* Rounds a whole group's finite values to the nearest levels of their range, with no search. Q8 and
 * Q4 round as GGUF's Q8_0 and Q4_0 do, and FP8 scales the largest value to 448. */
void weight_group_round(enum layout layout, const float *values, struct weight_group *out);

/* What storing makes of a scale, where it is in range. */
float weight_group_stored_scale(enum layout scale_type, float scale);

/* The 16 levels of IQ4_NL, IQ4_XS, NF4 or FP4; otherwise NULL. */
const float *weight_group_codebook(enum layout layout);
