/* kernels.h: the members of this width's table of lane_kernels. */
#pragma once

#include "model/quantise/lane_kernels.h"
#include "model/quantise/simd/lanes.h"

bool LANES_NAME(round_rows)(const struct rounding_job *job);
