/* kernels.h: the CPU's innermost loops, one table for each ISA.
 *
 * The scalar table is the specification, and every other gives the same bits. A "lane sum" adds
 * element i into partial sum i % 32, in ascending order, then folds the upper half of the partial
 * sums onto the lower until one is left. Arrays do not overlap unless that is said. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/backend.h"

/* Raise the version whenever any result changes by a bit. `shoal selftest` compares its digests
 * with those recorded here, so such a change cannot pass unnoticed. */
#define CPU_NUMERICS_CLASS "cpu-1"
#define CPU_SELFTEST_DIGEST 0x5861e75a93778bddU
#define CPU_MIXTURE_DIGEST 0xfae17b36ee4ed740U
#define CPU_KV_DIGEST 0x26c9ef75f67c4ff4U

enum {
    SUM_LANES = 32,
    PANEL_COLUMNS = 32,
    FETCH_STREAMS = 4,
    MAX_INPUT_BLOCK_BYTES = BLOCK_COLUMNS * sizeof(float),
};

/* Converts block_count blocks of one token, and writes them stride_bytes apart. */
typedef void prepare_function(const float *input, uint32_t block_count, void *out,
                              size_t stride_bytes);
/* inputs[block][token] comes from prepare(); sums[token][32] is aligned to 64 bytes. */
typedef void multiply_function(enum layout layout, const void *tile, uint32_t block_count,
                               const void *inputs, uint32_t tokens, float *sums);

/* Multiplies one tile of weights by some tokens' inputs.
 *
 * Integer layouts: each block of an input is quantised (see input_block.h); then, block by block,
 * for each offset of the weights, sum = fma(sum of the input's levels * input scale, offset, sum),
 * and last sum = fma(exact integer dot product * input scale, weight scale, sum), unless the layout
 * multiplies_scales_first().
 * Others: sum = fma(weight, input, sum), from 0, along the columns. */
struct matmul_kernel {
    size_t input_block_bytes;
    prepare_function *prepare;
    multiply_function *multiply;
};

/* out (+)= activation(sums + bias) * (factors + factor_bias), over 32 columns of each token. */
struct finish_args {
    const float *sums;
    const float *bias;    /* Or NULL. */
    const float *factors; /* Or NULL. */
    const float *factor_bias;
    enum activation activation;
    bool accumulate;
    uint32_t tokens;
    float *out;
    size_t out_stride;
    const uint32_t *out_rows; /* Each token's row of out; NULL for its index. */
};

/* out[row][c] = fma(panel[i][c], in[row][i], out[row][c]) for ascending i below depth. */
struct panel_args {
    const void *panel; /* [depth][32] */
    uint32_t depth;
    const float *in;
    size_t in_stride;
    uint32_t rows;
    float *out;
    size_t out_stride;
    bool from_zero; /* Take out as zeros. */
    /* Memory to fetch meanwhile: a quarter of the panel's size from each of four places, since
     * several streams at once come faster than one. */
    const uint16_t *upcoming[FETCH_STREAMS];
};

struct norm_args {
    enum norm_kind kind;
    float epsilon;
    const float *weight;
    const float *bias; /* Or NULL. */
    uint32_t count;
};

/* Attention of one query over some keys, not yet divided by its sum of weights. */
struct softmax_state {
    float max; /* The highest score. */
    float sum; /* Of exp((score - max) * scale). */
};

struct cpu_kernels {
    struct matmul_kernel matmul[LAYOUT_COUNT]; /* By kind; see cpu_matmul_kernel(). */
    struct matmul_kernel matmul_narrow;        /* For groups of 16 columns. */
    void (*finish)(const struct finish_args *args);
    void (*panel_f16)(const struct panel_args *args);
    void (*transpose_f16)(const uint16_t *in, uint16_t *out); /* Of 32 by 32. */
    const struct kv_kernels *kv;                              /* In kv_kernels.h. */

    /* in, weight, bias and out are padded with zeros to a multiple of 32. out may be in. */
    void (*normalize)(const struct norm_args *args, const float *in, float *out);
    /* Turns the pairs (head[i], head[half + i]) by cosines rotation[i], sines rotation[half + i].
     */
    void (*rotate)(float *head, const float *rotation, uint32_t half);
    /* As f16_from_float(). count is a multiple of 32. */
    void (*to_f16)(const float *in, uint32_t count, uint16_t *out);
    /* Adds a later part's attention to a total. count is a multiple of 32. */
    void (*merge)(struct softmax_state *total, float *total_values, struct softmax_state part,
                  const float *part_values, uint32_t count, float scale);

    /* out += the sum of weights[i] * terms[i], which starts from 0 and takes each term with a fused
     * multiply-add. count is a multiple of 32. */
    void (*add_weighted)(const float *const *terms, const float *weights, uint32_t term_count,
                         uint32_t count, float *out);

    /* As in logit_math.h. exp_sum() returns a lane sum. */
    float (*max)(const float *values, uint32_t count, bool *finite);
    uint32_t (*find)(const float *values, uint32_t start, uint32_t count, float threshold);
    float (*exp_sum)(const float *values, uint32_t count, float max, float scale, float *out);
};

extern const struct cpu_kernels cpu_kernels_scalar;
extern const struct cpu_kernels cpu_kernels_avx2;
extern const struct cpu_kernels cpu_kernels_avx512;
extern const struct cpu_kernels cpu_kernels_neon;

const struct matmul_kernel *cpu_matmul_kernel(const struct cpu_kernels *kernels,
                                              enum layout layout);

/* NULL unless the ISA is available. */
const struct cpu_kernels *cpu_kernels_for(enum isa isa);
