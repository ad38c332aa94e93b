/* matmul_inputs_simd.c: puts a token's inputs in the forms that the matmuls take. */
#include "kernels/cpu/simd/matmul_kernels.h"

void KERNEL(prepare_float)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    for (size_t b = 0; b < block_count; b++) {
        float *block = (float *)((char *)out + b * stride_bytes);
        UNROLL
        for (size_t k = 0; k < BLOCK_COLUMNS; k += LANES)
            vector_store(block + k, vector_load(input + b * BLOCK_COLUMNS + k));
    }
}

void KERNEL(prepare_q4)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    prepare_input_blocks(input, block_count, out, stride_bytes, 8.0F);
}

void KERNEL(prepare_q5)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    prepare_input_blocks(input, block_count, out, stride_bytes, 16.0F);
}

void KERNEL(prepare_total)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    prepare_input_blocks(input, block_count, out, stride_bytes, -1.0F);
}

/* The sums of a half's levels in the columns 0 and 1 of every four, and in the others. */
struct pair_sums {
    int32_t low, high;
};

INLINE struct pair_sums sums_of_half(const vfloat *levels)
{
    vfloat all = levels[0];
    UNROLL
    for (size_t v = 1; v < BLOCK_VECTORS / 2; v++)
        all += levels[v];
    typedef float quad __attribute__((vector_size(16)));
    quad quads[LANES / 4], sum = {0};
    memcpy(quads, &all, sizeof quads);
    UNROLL
    for (size_t i = 0; i < LANES / 4; i++)
        sum += quads[i];
    return (struct pair_sums){(int32_t)(sum[0] + sum[1]), (int32_t)(sum[2] + sum[3])};
}

INLINE int32_t short_pair(int32_t low, int32_t high)
{
    return (int32_t)((uint32_t)(uint16_t)low | (uint32_t)(uint16_t)high << 16);
}

INLINE void store_paired(int8_t *to, const vfloat *levels)
{
    int8_t bytes[BLOCK_COLUMNS];
    vectors_store_bytes(bytes, levels);
    uint16_t pairs[HALF_COLUMNS];
    uint32_t steps[BLOCK_STEP_COUNT];
    memcpy(pairs, bytes, sizeof pairs);
    for (size_t i = 0; i < BLOCK_STEP_COUNT; i++)
        steps[i] = pairs[i] | (uint32_t)pairs[BLOCK_STEP_COUNT + i] << 16;
    memcpy(to, steps, sizeof steps);
}

INLINE void prepare_halved(enum layout kind, const float *input, struct halved_input_block *block)
{
    const struct layout_form form = layout_kind_forms[kind];
    const int32_t undo = -(int32_t)form.bias;
    vfloat levels[BLOCK_VECTORS];
    float unused;
    quantize_block(input, 0.0F, levels, &block->scale, &unused);
    if (form.paired)
        store_paired(block->levels, levels);
    else
        vectors_store_bytes(block->levels, levels);
    int32_t totals[2];
    UNROLL
    for (size_t half = 0; half < 2; half++) {
        /* With a scale of NaN the levels may be NaN too, which no integer holds. */
        const struct pair_sums sums = isnan(block->scale)
                                          ? (struct pair_sums){0}
                                          : sums_of_half(levels + half * BLOCK_VECTORS / 2);
        totals[half] = sums.low + sums.high;
        if (kind == LAYOUT_Q2_K)
            block->totals[half] = (float)totals[half] * block->scale;
        else if (kind == LAYOUT_Q6_K)
            block->starts[half] =
                SHORT_SUMS ? short_pair(undo * sums.low, undo * sums.high) : undo * totals[half];
    }
    if (kind == LAYOUT_Q3_K) /* See byte_dots.h for the bias of 128. */
        block->starts[0] = SHORT_SUMS ? short_pair(undo * totals[0], undo * totals[1])
                                      : -128 * (totals[0] + totals[1]);
}

#define DEFINE_PREPARE(kind, name)                                                         \
    void KERNEL(prepare_##name)(const float *input, uint32_t block_count, void *out,       \
                                size_t stride_bytes)                                       \
    {                                                                                      \
        for (size_t b = 0; b < block_count; b++)                                           \
            prepare_halved(kind, input + b * BLOCK_COLUMNS,                                \
                           (struct halved_input_block *)((char *)out + b * stride_bytes)); \
    }

DEFINE_PREPARE(LAYOUT_Q2_K, q2_k)
DEFINE_PREPARE(LAYOUT_Q3_K, q3_k)
DEFINE_PREPARE(LAYOUT_Q6_K, q6_k)
