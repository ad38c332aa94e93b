/* input_taps.h: the places in a model whose inputs a calibration measures, and their memory.
 * Matrices that multiply the same inputs share a tap. */
#pragma once

#include "base/error.h"
#include "model/quantise/input_moments.h"
#include "model/quantise/matrix_place.h"
#include "model/weights.h"

struct input_tap {
    const void *weights; /* Of the first matrix of its operation; NULL if the model has none. */
    struct input_moments moments;
    uint64_t row_count; /* Of the inputs so far. */
};

struct input_taps {
    uint32_t layer_count, expert_count;
    /* Those of each layer, then the output head's, and then two for each routed expert. */
    struct input_tap *items;
    size_t count, dense_count;
    float *values; /* Of all the moments. */
    size_t value_count;
    uint32_t most_columns;
};

/* Takes the widest spans that fit. Release the taps with input_taps_free(), after a failure too. */
enum status input_taps_make(struct input_taps *taps, const struct model_weights *weights,
                            uint64_t memory_bytes, struct error *err);
void input_taps_free(struct input_taps *taps);

/* NULL for a role that has no tap. */
struct input_tap *input_taps_at(const struct input_taps *taps, struct matrix_place place);

/* By the data of an operation's first matrix, which for experts is that of the layer's first; or
 * NULL. The taps of a layer's experts for one role follow each other. */
struct input_tap *input_taps_find(const struct input_taps *taps, const void *weights);
