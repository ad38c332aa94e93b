/* input_recorder.h: a CPU backend that adds what its matrices multiply to a model's taps. It leaves
 * out the output head's product, so its logits mean nothing. One thread at a time. */
#pragma once

#include "base/thread_pool.h"
#include "kernels/backend.h"
#include "model/quantise/input_taps.h"

/* For steps of up to max_rows tokens. It borrows the taps and the pool, and computes on as many
 * threads as that has. The caller releases *out with backend_destroy(). */
enum status input_recorder_create(const struct input_taps *taps, struct thread_pool *pool,
                                  uint32_t max_rows, struct backend **out, struct error *err);
