/* input_moments.c: see input_moments.h. */
#include "model/quantise/input_moments.h"

#include <math.h>

/* A small weight often tames an input that is huge, so none is believed to be negligible. */
#define GUESS_DAMPING 0.1F

float moments_typical_square(const struct input_moments *moments)
{
    double sum = 0;
    for (uint32_t column = 0; column < moments->columns; column++)
        sum += sqrtf(*moments_diagonal(moments, column));
    return (float)(sum / moments->columns * (sum / moments->columns));
}

bool moments_guess_from_norm(const struct input_moments *moments, const float *bias)
{
    float *values = moments->values;
    for (uint32_t column = 0; column < moments->columns; column++)
        values[column] = values[column] * values[column] + bias[column] * bias[column];
    const float typical = moments_typical_square(moments);
    if (!isnormal(typical))
        return false;
    for (uint32_t column = 0; column < moments->columns; column++)
        values[column] = values[column] / typical + GUESS_DAMPING;
    return true;
}
