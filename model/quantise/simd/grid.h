/* grid.h: fits evenly or unevenly spaced levels to a run of 16 or 32 weights, with a lane for each
 * row. A weight becomes step * level + base. */
#pragma once

#include <stdbool.h>

#include "kernels/layout.h"
#include "model/quantise/simd/lanes.h"

/* Where a search puts a run's outermost weights: `count` places, `stride` levels apart, of which
 * the first is `beyond` levels outside the range. */
struct sweep {
    float beyond, stride;
    uint32_t count;
};

struct levels {
    float low, high;
    bool has_base;
    bool sunken; /* The base is never above 0. */
    bool uneven; /* They are IQ4_LEVELS. */
    struct sweep sweep;
};

struct grid {
    lanes step, base;
};

struct run {
    uint32_t count;
    lanes values[BLOCK_COLUMNS];
    lanes costs[BLOCK_COLUMNS]; /* Of a squared error in each. */
    /* Unless the first is NULL: for each column, its row of L from the run's first column on. */
    const float *feedback[BLOCK_COLUMNS];
};

struct fit {
    struct grid grid;
    lanes mean_level; /* A change of step costs least if this level keeps its value. */
};

/* The grid of least cost that the sweep finds, were any step and base storable and without
 * feedback. */
struct fit LANES_NAME(grid_search)(const struct levels *levels, const struct run *run);

/* Writes each weight's level, and returns the cost. */
lanes LANES_NAME(grid_round)(const struct levels *levels, const struct run *run, struct grid grid,
                             lanes *out);

LANES_INLINE struct grid grid_if(lane_bits condition, struct grid then, struct grid otherwise)
{
    return (struct grid){lanes_if(condition, then.step, otherwise.step),
                         lanes_if(condition, then.base, otherwise.base)};
}
