/* input_moments.h: the second moments of a matrix's inputs, which say what its errors cost.
 *
 * Errors e in a row of weights cost e' H e, where H is the mean of x x' over the inputs x. Only
 * squares of `span` columns along the diagonal of H are kept, each as its lower triangle. Once
 * factored, a triangle holds D on its diagonal and L below it, and the cost is the sum over j of
 *
 *     D[j] * (e[j] + the sum over i < j of L[j][i] * e[i])^2
 *
 * So a column that is rounded later can make up for the errors of those before it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/macros.h"

enum {
    MOMENTS_GRAIN = 8, /* A triangle's rows are padded to multiples of this. */
    MOMENTS_MIN_SPAN = 32,
    MOMENTS_MAX_SPAN = 1024,
};

struct input_moments {
    uint32_t columns; /* A multiple of 32. */
    uint32_t span;    /* A power of two within the limits above, or 1 for the diagonal alone. */
    float *values;
};

/* Where a row of a triangle starts, which is also the size of a triangle of that many rows. */
static inline size_t moments_triangle_offset(size_t row)
{
    const size_t steps = row / MOMENTS_GRAIN;
    return (steps + 1) * MOMENTS_GRAIN * (steps * MOMENTS_GRAIN / 2 + row % MOMENTS_GRAIN);
}

/* Where a column's row starts among the values; for `columns` itself, how many they are. */
static inline size_t moments_offset(uint32_t span, uint32_t column)
{
    if (span <= 1)
        return column;
    return column / span * moments_triangle_offset(span) + moments_triangle_offset(column % span);
}

/* A column's products with those of its span, up to itself. */
static inline float *moments_row(const struct input_moments *moments, uint32_t column)
{
    return moments->values + moments_offset(moments->span, column);
}

static inline float *moments_diagonal(const struct input_moments *moments, uint32_t column)
{
    return moments_row(moments, column) + (column & (moments->span - 1));
}

/* Of the diagonal: the mean of its roots, squared, which a few huge inputs do not dominate. */
float moments_typical_square(const struct input_moments *moments);

/* Without calibration, the norm that comes before a matrix still hints at which inputs are large.
 * `moments` has a span of 1, and holds the norm's weights; `bias` has as many values. Returns false
 * if they say nothing. */
bool moments_guess_from_norm(const struct input_moments *moments, const float *bias);
