/* rope.h: the angles of rotary position embedding. */
#pragma once

#include <stdint.h>

#include "model/description.h"

struct rope_table {
    uint32_t pair_count;
    float amplitude;
    float frequencies[MAX_HEAD_DIM / 2]; /* Radians per position. */
};

void rope_table_init(struct rope_table *table, const struct rope_description *rope,
                     uint32_t head_dim);

/* Writes pair_count cosines, then as many sines. */
void rope_rotation(const struct rope_table *table, uint32_t position, float *out);
