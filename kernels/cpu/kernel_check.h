/* kernel_check.h: proves on this machine that a table of kernels matches the scalar one. */
#pragma once

#include "base/error.h"
#include "kernels/cpu/kernels.h"

/* Runs every kernel on seeded inputs, at sizes below, at and above the vector widths, and on
 * extreme values. The error names the first kernel whose bits differ. */
enum status kernel_check(const struct cpu_kernels *kernels, uint64_t seed, struct error *err);
