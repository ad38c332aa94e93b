/* moments.c: sums the products of inputs and factors them, with a lane for each column. */
#include "model/quantise/simd/kernels.h"

static void add_squares(float *sums, uint32_t first, struct input_rows inputs)
{
    for (uint32_t column = first; column < first + MOMENTS_MIN_SPAN; column += LANE_COUNT) {
        lanes sum = {0};
        for (uint32_t row = 0; row < inputs.count; row++) {
            const lanes values = lanes_load(inputs.values + row * inputs.stride + column);
            sum += values * values;
        }
        lanes_store(sums + column, lanes_load(sums + column) + sum);
    }
}

/* For the MOMENTS_GRAIN rows of a triangle from the column `first` on, which have one length. */
static void add_to_rows(const struct input_moments *moments, uint32_t first,
                        struct input_rows inputs)
{
    const uint32_t start = first - first % moments->span;
    const size_t length = first - start + MOMENTS_GRAIN;
    float *out = moments_row(moments, first);
    for (size_t at = 0; at < length; at += LANE_COUNT) {
        lanes sums[MOMENTS_GRAIN] = {0};
        for (uint32_t row = 0; row < inputs.count; row++) {
            const float *values = inputs.values + row * inputs.stride;
            const lanes others = lanes_load(values + start + at);
#pragma GCC unroll 8
            for (size_t i = 0; i < MOMENTS_GRAIN; i++)
                sums[i] += others * values[first + i];
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < MOMENTS_GRAIN; i++)
            lanes_store(out + i * length + at, lanes_load(out + i * length + at) + sums[i]);
    }
}

static void add_products(const struct input_moments *moments, uint32_t first,
                         struct input_rows inputs)
{
    if (moments->span == 1) {
        add_squares(moments->values, first, inputs);
        return;
    }
    for (uint32_t column = first; column < first + MOMENTS_MIN_SPAN; column += MOMENTS_GRAIN)
        add_to_rows(moments, column, inputs);
}

/* Eliminates the columns from the last to the first, since they are rounded the other way. */
static void factor(const struct input_moments *moments, uint32_t first, float least_pivot)
{
    for (uint32_t j = MIN_OF(moments->span, moments->columns - first); j-- > 0;) {
        float *row = moments_row(moments, first + j);
        row[j] = MAX_OF(row[j], least_pivot);
        for (uint32_t i = j; i-- > 0;) {
            float *earlier = moments_row(moments, first + i);
            const float share = row[i] / row[j];
            for (uint32_t at = 0; at < ROUND_UP(i + 1, MOMENTS_GRAIN); at += LANE_COUNT)
                lanes_store(earlier + at, lanes_load(earlier + at) - lanes_load(row + at) * share);
        }
        for (uint32_t i = 0; i < j; i++)
            row[i] /= row[j];
    }
}

const struct lane_kernels LANES_NAME(lane_kernels) = {LANES_NAME(round_rows), add_products, factor};
