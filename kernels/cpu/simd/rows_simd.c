/* rows_simd.c: the kernels that pass once over a row, and this ISA's table. */
#include "base/macros.h"
#include "kernels/cpu/simd/matmul_kernels.h"

INLINE void activate(enum activation activation, vfloat *x)
{
    vfloat exponents[BLOCK_VECTORS];
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        exponents[v] =
            activation == ACTIVATION_SILU
                ? -x[v]
                : x[v] * vector_fma(x[v] * x[v], vector_of(GELU_CUBIC), vector_of(GELU_LINEAR));
    vectors_exp(exponents, BLOCK_VECTORS);
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        x[v] /= vector_of(1.0F) + exponents[v];
}

INLINE vfloat biased(const float *sums, const float *bias, size_t v)
{
    vfloat value = vector_load(sums + v * LANES);
    return bias != NULL ? value + vector_load(bias + v * LANES) : value;
}

static void finish(const struct finish_args *shared_args)
{
    const struct finish_args args = *shared_args;
    for (size_t t = 0; t < args.tokens; t++) {
        vfloat values[BLOCK_VECTORS];
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++)
            values[v] = biased(args.sums + t * TILE_ROWS, args.bias, v);
        if (args.activation != ACTIVATION_NONE)
            activate(args.activation, values);
        const size_t row = args.out_rows != NULL ? args.out_rows[t] : t;
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            float *out = args.out + row * args.out_stride + v * LANES;
            if (args.factors != NULL)
                values[v] *= biased(args.factors + t * TILE_ROWS, args.factor_bias, v);
            vector_store(out, args.accumulate ? vector_load(out) + values[v] : values[v]);
        }
    }
}

/* Copies the last, partial block of a row, with a padding that the caller's pass ignores. */
static void pad_tail(const float *values, uint32_t count, float padding, float *tail)
{
    for (uint32_t i = 0; i < SUM_LANES; i++)
        tail[i] = i < count % SUM_LANES ? values[count - count % SUM_LANES + i] : padding;
}

INLINE void add_squares(const float *block, vfloat mean, vfloat *squares)
{
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        vfloat deviation = vector_load(block + v * LANES) - mean;
        squares[v] = vector_fma(deviation, deviation, squares[v]);
    }
}

static float mean_of(const float *in, uint32_t count)
{
    vfloat sums[BLOCK_VECTORS] = {0};
    for (size_t i = 0; i < count; i += SUM_LANES) {
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++)
            sums[v] += vector_load(in + i + v * LANES);
    }
    return fold_lanes(sums) / (float)count;
}

static void normalize(const struct norm_args *shared_args, const float *in, float *out)
{
    const struct norm_args args = *shared_args;
    const float center = args.kind == NORM_LAYER ? mean_of(in, args.count) : 0.0F;
    const vfloat mean = vector_of(center);
    vfloat squares[BLOCK_VECTORS] = {0};
    for (size_t i = 0; i + SUM_LANES <= args.count; i += SUM_LANES)
        add_squares(in + i, mean, squares);
    if (args.count % SUM_LANES != 0) {
        float tail[SUM_LANES];
        pad_tail(in, args.count, center, tail);
        add_squares(tail, mean, squares);
    }
    vfloat scale = vector_of(1.0F / sqrtf(fold_lanes(squares) / (float)args.count + args.epsilon));
    for (size_t i = 0; i < ROUND_UP((size_t)args.count, SUM_LANES); i += LANES) {
        vfloat value = (vector_load(in + i) - mean) * scale * vector_load(args.weight + i);
        vector_store(out + i, args.bias != NULL ? value + vector_load(args.bias + i) : value);
    }
}

static void rotate(float *head, const float *rotation, uint32_t half)
{
    if (half % LANES != 0) {
        cpu_kernels_scalar.rotate(head, rotation, half);
        return;
    }
    for (size_t i = 0; i < half; i += LANES) {
        vfloat x = vector_load(head + i);
        vfloat y = vector_load(head + half + i);
        vfloat cosine = vector_load(rotation + i);
        vfloat sine = vector_load(rotation + half + i);
        vector_store(head + i, x * cosine - y * sine);
        vector_store(head + half + i, y * cosine + x * sine);
    }
}

static void to_f16(const float *in, uint32_t count, uint16_t *out)
{
    for (size_t i = 0; i < count; i += LANES) {
        vfloat value = vector_at_most(vector_load(in + i), vector_of(F16_MAX));
        vector_store_f16(out + i, vector_at_least(value, vector_of(-F16_MAX)));
    }
}

static void merge(struct softmax_state *total, float *total_values, struct softmax_state part,
                  const float *part_values, uint32_t count, float scale)
{
    float max = MAX_OF(part.max, total->max);
    vfloat factors[] = {vector_of((total->max - max) * scale), vector_of((part.max - max) * scale)};
    vectors_exp(factors, COUNT_OF(factors));
    const vfloat total_factor = factors[0];
    const vfloat part_factor = factors[1];
    for (size_t i = 0; i < count; i += LANES)
        vector_store(total_values + i, vector_fma(vector_load(part_values + i), part_factor,
                                                  vector_load(total_values + i) * total_factor));
    total->sum = fmaf(part.sum, part_factor[0], total->sum * total_factor[0]);
    total->max = max;
}

static void add_weighted(const float *const *terms, const float *weights, uint32_t term_count,
                         uint32_t count, float *out)
{
    for (size_t i = 0; i < count; i += SUM_LANES) {
        vfloat sums[BLOCK_VECTORS] = {0};
        for (size_t term = 0; term < term_count; term++) {
            const vfloat weight = vector_of(weights[term]);
            UNROLL
            for (size_t v = 0; v < BLOCK_VECTORS; v++)
                sums[v] = vector_fma(weight, vector_load(terms[term] + i + v * LANES), sums[v]);
        }
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++)
            vector_store(out + i + v * LANES, vector_load(out + i + v * LANES) + sums[v]);
    }
}

INLINE void track_max(const float *block, vfloat *highest, vfloat *largest)
{
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        vfloat value = vector_load(block + v * LANES);
        highest[v] = vector_at_least(highest[v], value);
        *largest = vector_max_bits(*largest, (vfloat)((vbits)value & 0x7fffffffU));
    }
}

static float find_max(const float *values, uint32_t count, bool *finite)
{
    vfloat largest = vector_of(0.0F);
    vfloat highest[BLOCK_VECTORS];
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        highest[v] = vector_of(-INFINITY);
    for (size_t i = 0; i + SUM_LANES <= count; i += SUM_LANES)
        track_max(values + i, highest, &largest);
    if (count % SUM_LANES != 0) {
        float tail[SUM_LANES];
        pad_tail(values, count, values[0], tail);
        track_max(tail, highest, &largest);
    }
    UNROLL
    for (size_t v = 1; v < BLOCK_VECTORS; v++)
        highest[0] = vector_at_least(highest[0], highest[v]);
    *finite = vector_fold_max_bits(largest) < float_bits(INFINITY);
    return vector_fold_max(highest[0]) + 0.0F;
}

static uint32_t find(const float *values, uint32_t start, uint32_t count, float threshold)
{
    while (start + LANES <= count &&
           !vector_any_reaches(vector_load(values + start), vector_of(threshold)))
        start += LANES;
    return cpu_kernels_scalar.find(values, start, count, threshold);
}

INLINE void add_exponentials(const float *block, float max, float scale, float *out, vfloat *sums)
{
    vfloat weights[BLOCK_VECTORS];
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        weights[v] = (vector_load(block + v * LANES) - vector_of(max)) * vector_of(scale);
    vectors_exp(weights, BLOCK_VECTORS);
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        sums[v] += weights[v];
        vector_store(out + v * LANES, weights[v]);
    }
}

static float exp_sum(const float *values, uint32_t count, float max, float scale, float *out)
{
    vfloat sums[BLOCK_VECTORS] = {0};
    float tail[SUM_LANES];
    size_t i = 0;
    for (; i + SUM_LANES <= count; i += SUM_LANES)
        add_exponentials(values + i, max, scale, out != NULL ? out + i : tail, sums);
    if (i < count) {
        pad_tail(values, count, -INFINITY, tail);
        add_exponentials(tail, max, scale, tail, sums);
        if (out != NULL)
            memcpy(out + i, tail, (count - i) * sizeof(float));
    }
    return fold_lanes(sums);
}

const struct cpu_kernels KERNEL(cpu_kernels) = {
    .matmul = {MATMUL_ENTRIES},
    .matmul_narrow = FLOAT_MATMUL(narrow),
    .finish = finish,
    .panel_f16 = KERNEL(panel_f16),
    .transpose_f16 = KERNEL(transpose_f16),
    .kv = &KERNEL(kv_kernels),
    .normalize = normalize,
    .rotate = rotate,
    .to_f16 = to_f16,
    .merge = merge,
    .add_weighted = add_weighted,
    .max = find_max,
    .find = find,
    .exp_sum = exp_sum,
};
