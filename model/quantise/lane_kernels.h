/* lane_kernels.h: the arithmetic of quantising, which simd/ has for each vector width. All tables
 * give the same bits. Any thread. */
#pragma once

#include <stdbool.h>

#include "kernels/layout.h"
#include "model/quantise/input_moments.h"

/* Up to 32 rows of weights, row after row, and the tile that they become. */
struct rounding_job {
    enum layout layout;
    const float *rows;
    uint32_t row_count, columns;
    const struct input_moments *inputs; /* Factored; or NULL if nothing is known of them. */
    void *tile;
};

/* Rows of inputs, `stride` floats apart. */
struct input_rows {
    const float *values;
    size_t stride;
    uint32_t count;
};

struct lane_kernels {
    /* The weights are finite, and the tile starts as zeros. False if a scale is too large. */
    bool (*round)(const struct rounding_job *job);
    /* Adds the inputs' products to the rows of the MOMENTS_MIN_SPAN columns from `first` on. */
    void (*add_products)(const struct input_moments *moments, uint32_t first,
                         struct input_rows inputs);
    /* Factors the triangle that starts at that column. No pivot falls below `least_pivot`. */
    void (*factor)(const struct input_moments *moments, uint32_t first, float least_pivot);
};

extern const struct lane_kernels lane_kernels_baseline;

const struct lane_kernels *lane_kernels_best(void);
