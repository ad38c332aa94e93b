/* rounding.h: rounds floats into a tile, searching for the scales that lose least. Any thread. */
#pragma once

#include "model/quantise/lane_kernels.h"

enum {
    ROUNDING_VERSION = 1 /* Raised when the search or a recipe changes, so packs are rebuilt. */
};

/* Whether there is a search for it: Q8_0 to Q2_K, and IQ4_NL. */
bool rounding_searches(enum layout layout);

/* As layout_pack_tile(), which serves the other layouts. A row's result depends on no other row,
 * and is the same on every CPU. */
bool rounding_pack_tile(const struct rounding_job *job);
