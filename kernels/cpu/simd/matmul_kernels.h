/* matmul_kernels.h: an ISA's matmul for each layout, and the forms that its inputs take. */
#pragma once

#include "kernels/cpu/simd/simd.h"
#include "kernels/layout_form.h"

/* As an input_block, for layouts whose half blocks have factors of their own. Its levels are in
 * the order of the weights' places. */
struct halved_input_block {
    float scale;
    union {
        float totals[2];   /* Q2_K: each half's sum of levels, times the scale. */
        int32_t starts[2]; /* Q3_K, Q6_K: dot products start here, which undoes the bias. */
    };
    int8_t levels[BLOCK_COLUMNS];
};

/* X(kind, name, form of its inputs, their bytes). With the form `total`, the input_block's
 * correction is the plain sum of its levels, times the scale. */
#define INTEGER_KERNELS(X)                                        \
    X(LAYOUT_Q8, q8, q8, Q8_INPUT_BLOCK_BYTES)                    \
    X(LAYOUT_Q4, q4, q4, sizeof(struct input_block))              \
    X(LAYOUT_Q4_1, q4_1, total, sizeof(struct input_block))       \
    X(LAYOUT_Q5_0, q5_0, q5, sizeof(struct input_block))          \
    X(LAYOUT_Q5_1, q5_1, total, sizeof(struct input_block))       \
    X(LAYOUT_Q2_K, q2_k, q2_k, sizeof(struct halved_input_block)) \
    X(LAYOUT_Q3_K, q3_k, q3_k, sizeof(struct halved_input_block)) \
    X(LAYOUT_Q4_K, q4_k, total, sizeof(struct input_block))       \
    X(LAYOUT_Q5_K, q5_k, total, sizeof(struct input_block))       \
    X(LAYOUT_Q6_K, q6_k, q6_k, sizeof(struct halved_input_block)) \
    X(LAYOUT_IQ4_NL, iq4_nl, q8, Q8_INPUT_BLOCK_BYTES)            \
    X(LAYOUT_IQ4_XS, iq4_xs, q8, Q8_INPUT_BLOCK_BYTES)            \
    X(LAYOUT_INT4, int4, total, sizeof(struct input_block))       \
    X(LAYOUT_INT8, int8, q8_total, Q8_INPUT_BLOCK_BYTES)

prepare_function KERNEL(prepare_float), KERNEL(prepare_q8), KERNEL(prepare_q8_total),
    KERNEL(prepare_q4), KERNEL(prepare_q5), KERNEL(prepare_total), KERNEL(prepare_q2_k),
    KERNEL(prepare_q3_k), KERNEL(prepare_q6_k);

#define DECLARE_INTEGER_KERNEL(kind, name, form, bytes) multiply_function KERNEL(multiply_##name);
INTEGER_KERNELS(DECLARE_INTEGER_KERNEL)

/* These take inputs that stay floats. */
multiply_function KERNEL(multiply_f32), KERNEL(multiply_f16), KERNEL(multiply_bf16),
    KERNEL(multiply_fp8), KERNEL(multiply_codebook), KERNEL(multiply_narrow);

/* Adds the product of one block of F32 weights to the sums. */
void KERNEL(multiply_converted)(const float *block, const float *inputs, uint32_t tokens,
                                float *sums);

/* Defines a multiply() as the file's multiply_tile(), specialised to one kind. */
#define DEFINE_MULTIPLY(kind, name)                                                          \
    void KERNEL(multiply_##name)(enum layout layout, const void *tile, uint32_t block_count, \
                                 const void *inputs, uint32_t tokens, float *sums)           \
    {                                                                                        \
        multiply_tile(kind, layout, tile, block_count, inputs, tokens, sums);                \
    }
#define DEFINE_INTEGER_MULTIPLY(kind, name, form, bytes) DEFINE_MULTIPLY(kind, name)

#define INTEGER_ENTRY(kind, name, form, bytes) \
    [kind] = {bytes, KERNEL(prepare_##form), KERNEL(multiply_##name)},
#define FLOAT_MATMUL(name)                                                    \
    {                                                                         \
        MAX_INPUT_BLOCK_BYTES, KERNEL(prepare_float), KERNEL(multiply_##name) \
    }
#define MATMUL_ENTRIES                                                    \
    INTEGER_KERNELS(INTEGER_ENTRY)                                        \
    [LAYOUT_F32] = FLOAT_MATMUL(f32), [LAYOUT_F16] = FLOAT_MATMUL(f16),   \
    [LAYOUT_BF16] = FLOAT_MATMUL(bf16), [LAYOUT_FP8] = FLOAT_MATMUL(fp8), \
    [LAYOUT_NF4] = FLOAT_MATMUL(codebook), [LAYOUT_FP4] = FLOAT_MATMUL(codebook)
