/* rig.h: a CPU backend whose buffers a test can read and write directly. */
#pragma once

#include "kernels/cpu/cpu_backend.h"

/* Everything is released by rig_stop(). */
struct backend *rig_start(uint32_t threads, struct backend_limits limits);
void rig_stop(void);

struct buffer *rig_buffer(size_t bytes);

/* Values in [-amplitude, amplitude), and zeros in the padding. */
struct activations rig_random_rows(uint32_t rows, uint32_t columns, float amplitude);
