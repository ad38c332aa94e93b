/* kernels_scalar.c: the specification of CPU arithmetic, in plain loops. */
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/cpu/input_block.h"
#include "kernels/cpu/kv_kernels.h"
#include "kernels/cpu/matmul_scalar.h"
#include "kernels/exact_math.h"
#include "kernels/exp_constants.h"

static float fold_lanes(float *lanes)
{
    for (int half = SUM_LANES / 2; half >= 1; half /= 2)
        for (int i = 0; i < half; i++)
            lanes[i] += lanes[half + i];
    return lanes[0];
}

static float activate(enum activation activation, float x)
{
    if (activation == ACTIVATION_SILU)
        return x / (1.0F + exact_expf(-x));
    if (activation == ACTIVATION_GELU_TANH)
        return x / (1.0F + exact_expf(x * fmaf(x * x, GELU_CUBIC, GELU_LINEAR)));
    return x;
}

static float biased(const float *sums, const float *bias, size_t index)
{
    return bias != NULL ? sums[index] + bias[index % TILE_ROWS] : sums[index];
}

static void finish(const struct finish_args *args)
{
    for (size_t i = 0; i < (size_t)args->tokens * TILE_ROWS; i++) {
        float value = activate(args->activation, biased(args->sums, args->bias, i));
        if (args->factors != NULL)
            value *= biased(args->factors, args->factor_bias, i);
        const size_t row = args->out_rows != NULL ? args->out_rows[i / TILE_ROWS] : i / TILE_ROWS;
        float *out = &args->out[row * args->out_stride + i % TILE_ROWS];
        *out = args->accumulate ? *out + value : value;
    }
}

static void panel_f16(const struct panel_args *args)
{
    for (size_t row = 0; row < args->rows && args->from_zero; row++)
        memset(args->out + row * args->out_stride, 0, PANEL_COLUMNS * sizeof(float));
    for (size_t i = 0; i < args->depth; i++) {
        for (size_t c = 0; c < PANEL_COLUMNS; c++) {
            float value = f16_to_float(((const uint16_t *)args->panel)[i * PANEL_COLUMNS + c]);
            for (size_t row = 0; row < args->rows; row++) {
                float *out = &args->out[row * args->out_stride + c];
                *out = fmaf(value, args->in[row * args->in_stride + i], *out);
            }
        }
    }
}

static void transpose_f16(const uint16_t *in, uint16_t *out)
{
    for (size_t row = 0; row < PANEL_COLUMNS; row++)
        for (size_t column = 0; column < PANEL_COLUMNS; column++)
            out[column * PANEL_COLUMNS + row] = in[row * PANEL_COLUMNS + column];
}

static void normalize(const struct norm_args *args, const float *in, float *out)
{
    float mean = 0.0F;
    if (args->kind == NORM_LAYER) {
        float sums[SUM_LANES] = {0};
        for (uint32_t i = 0; i < args->count; i++)
            sums[i % SUM_LANES] += in[i];
        mean = fold_lanes(sums) / (float)args->count;
    }
    float squares[SUM_LANES] = {0};
    for (uint32_t i = 0; i < args->count; i++)
        squares[i % SUM_LANES] = fmaf(in[i] - mean, in[i] - mean, squares[i % SUM_LANES]);
    float scale = 1.0F / sqrtf(fold_lanes(squares) / (float)args->count + args->epsilon);
    for (uint32_t i = 0; i < ROUND_UP(args->count, SUM_LANES); i++) {
        float value = (in[i] - mean) * scale * args->weight[i];
        out[i] = args->bias != NULL ? value + args->bias[i] : value;
    }
}

static void rotate(float *head, const float *rotation, uint32_t half)
{
    for (uint32_t i = 0; i < half; i++) {
        float x = head[i];
        float y = head[half + i];
        head[i] = x * rotation[i] - y * rotation[half + i];
        head[half + i] = y * rotation[i] + x * rotation[half + i];
    }
}

static void to_f16(const float *in, uint32_t count, uint16_t *out)
{
    for (uint32_t i = 0; i < count; i++)
        out[i] = f16_from_float(in[i]);
}

static void merge(struct softmax_state *total, float *total_values, struct softmax_state part,
                  const float *part_values, uint32_t count, float scale)
{
    float max = MAX_OF(part.max, total->max);
    float total_factor = exact_expf((total->max - max) * scale);
    float part_factor = exact_expf((part.max - max) * scale);
    for (uint32_t i = 0; i < count; i++)
        total_values[i] = fmaf(part_values[i], part_factor, total_values[i] * total_factor);
    total->sum = fmaf(part.sum, part_factor, total->sum * total_factor);
    total->max = max;
}

static void add_weighted(const float *const *terms, const float *weights, uint32_t term_count,
                         uint32_t count, float *out)
{
    for (uint32_t i = 0; i < count; i++) {
        float sum = 0.0F;
        for (uint32_t term = 0; term < term_count; term++)
            sum = fmaf(weights[term], terms[term][i], sum);
        out[i] += sum;
    }
}

static float find_max(const float *values, uint32_t count, bool *finite)
{
    float max = -INFINITY;
    *finite = true;
    for (uint32_t i = 0; i < count; i++) {
        max = MAX_OF(values[i], max);
        *finite = *finite && isfinite(values[i]);
    }
    return max + 0.0F; /* Never -0, whichever zero came first. */
}

static uint32_t find(const float *values, uint32_t start, uint32_t count, float threshold)
{
    for (uint32_t i = start; i < count; i++)
        if (values[i] >= threshold)
            return i;
    return count;
}

static float exp_sum(const float *values, uint32_t count, float max, float scale, float *out)
{
    float sums[SUM_LANES] = {0};
    for (uint32_t i = 0; i < count; i++) {
        float weight = exact_expf((values[i] - max) * scale);
        sums[i % SUM_LANES] += weight;
        if (out != NULL)
            out[i] = weight;
    }
    return fold_lanes(sums);
}

#define IN_FLOATS                                                          \
    {                                                                      \
        MAX_INPUT_BLOCK_BYTES, scalar_prepare_float, scalar_multiply_float \
    }
#define IN_INTEGERS                                                                 \
    {                                                                               \
        sizeof(struct input_block), scalar_prepare_integer, scalar_multiply_integer \
    }

const struct cpu_kernels cpu_kernels_scalar = {
    .matmul =
        {
            [LAYOUT_F32] = IN_FLOATS,      [LAYOUT_F16] = IN_FLOATS,
            [LAYOUT_BF16] = IN_FLOATS,     [LAYOUT_Q8] = IN_INTEGERS,
            [LAYOUT_Q4] = IN_INTEGERS,     [LAYOUT_FP8] = IN_FLOATS,
            [LAYOUT_Q4_1] = IN_INTEGERS,   [LAYOUT_Q5_0] = IN_INTEGERS,
            [LAYOUT_Q5_1] = IN_INTEGERS,   [LAYOUT_Q2_K] = IN_INTEGERS,
            [LAYOUT_Q3_K] = IN_INTEGERS,   [LAYOUT_Q4_K] = IN_INTEGERS,
            [LAYOUT_Q5_K] = IN_INTEGERS,   [LAYOUT_Q6_K] = IN_INTEGERS,
            [LAYOUT_IQ4_NL] = IN_INTEGERS, [LAYOUT_IQ4_XS] = IN_INTEGERS,
            [LAYOUT_INT4] = IN_INTEGERS,   [LAYOUT_INT8] = IN_INTEGERS,
            [LAYOUT_NF4] = IN_FLOATS,      [LAYOUT_FP4] = IN_FLOATS,
        },
    .matmul_narrow = IN_FLOATS,
    .finish = finish,
    .panel_f16 = panel_f16,
    .transpose_f16 = transpose_f16,
    .kv = &kv_kernels_scalar,
    .normalize = normalize,
    .rotate = rotate,
    .to_f16 = to_f16,
    .merge = merge,
    .add_weighted = add_weighted,
    .max = find_max,
    .find = find,
    .exp_sum = exp_sum,
};
