/* calibration.h: what each matrix's inputs look like, learnt by running the model over a text. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "model/quantise/input_moments.h"
#include "model/quantise/matrix_place.h"
#include "model/weights.h"

struct calibration; /* Opaque. Read-only once made, and then usable from any thread. */

struct calibration_options {
    /* Windows of `context` tokens, end to end, each already opened as the model expects. The last
     * may be shorter. */
    const uint32_t *tokens;
    size_t token_count;
    uint32_t context;
    uint32_t thread_count; /* 0 for one. */
    uint64_t memory_bytes; /* For the statistics; 0 for 2 GiB. With less they are coarser. */
};

/* Runs the whole model on the CPU, showing progress. The result is the same on any CPU and thread
 * count, and does not borrow the weights. The caller releases *out with calibration_destroy(). */
enum status calibration_create(const struct model_weights *weights,
                               const struct calibration_options *options, struct calibration **out,
                               struct error *err);
void calibration_destroy(struct calibration *calibration); /* NULL is fine. */

/* NULL for a NULL calibration, a table that is only looked up, and an expert that no token took. */
const struct input_moments *calibration_inputs(const struct calibration *calibration,
                                               struct matrix_place place);

/* All the statistics, for a fingerprint. */
const void *calibration_bytes(const struct calibration *calibration, size_t *size_bytes);
