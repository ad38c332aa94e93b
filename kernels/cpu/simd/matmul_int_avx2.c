/* matmul_int_avx2.c: Q4 and Q8 weights on AVX2. Each lane is one row of the tile.
 *
 * Q4 uses vpmaddubsw, whose eight results for a block add up within 16 bits. On Q8 that
 * instruction would saturate, so Q8 widens both operands and uses vpmaddwd, which also costs less
 * than the usual trick of moving signs about. */
#include "kernels/cpu/simd/simd.h"

enum {
    Q4_STEPS = BLOCK_COLUMNS / 4,
    Q8_STEPS = BLOCK_COLUMNS / 2,
    GROUP_TOKENS = 2,
};

/* Of every four levels, those of columns 0 and 2 come first, as the weights' bytes widen. */
struct wide_input_block {
    float scale;
    float correction;
    int16_t levels[BLOCK_COLUMNS];
};

_Static_assert(sizeof(struct wide_input_block) == Q8_INPUT_BLOCK_BYTES, "the table's size");

/* One block's weights, as the multiplications want them. */
struct unpacked_block {
    __m256i steps[Q8_STEPS][BLOCK_VECTORS];
    vfloat scales[BLOCK_VECTORS];
};

void KERNEL(prepare_q4)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    prepare_input_blocks(input, block_count, out, stride_bytes, 8.0F);
}

void KERNEL(prepare_q8)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    for (size_t b = 0; b < block_count; b++) {
        struct wide_input_block *block =
            (struct wide_input_block *)((char *)out + b * stride_bytes);
        vfloat levels[BLOCK_VECTORS];
        quantize_block(input + b * BLOCK_COLUMNS, 128.0F, levels, &block->scale,
                       &block->correction);
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v += 2) {
            __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(levels[v]),
                                               _mm256_cvtps_epi32(levels[v + 1]));
            words = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(words, 0xd8), 0xd8);
            _mm256_storeu_si256((__m256i *)(block->levels + v * LANES),
                                _mm256_permute4x64_epi64(words, 0xd8));
        }
    }
}

INLINE size_t step_count(enum layout layout)
{
    return layout == LAYOUT_Q4 ? Q4_STEPS : Q8_STEPS;
}

INLINE size_t input_bytes(enum layout layout)
{
    return layout == LAYOUT_Q4 ? sizeof(struct input_block) : sizeof(struct wide_input_block);
}

/* The weights that meet the step's four bytes of input, for the rows of vector v. */
INLINE __m256i unpack_step(enum layout layout, const char *block, size_t step, size_t v)
{
    __m256i packed = _mm256_load_si256((const __m256i *)(block + BLOCK_SCALE_BYTES) +
                                       step / 2 * BLOCK_VECTORS + v);
    if (layout == LAYOUT_Q4)
        return (step % 2 == 0 ? packed : _mm256_srli_epi16(packed, 4)) & _mm256_set1_epi8(0x0f);
    return step % 2 == 0 ? _mm256_and_si256(packed, _mm256_set1_epi16(0xff))
                         : _mm256_srli_epi16(packed, 8);
}

INLINE __m256i input_step(const char *input, size_t step)
{
    return _mm256_set1_epi32(load_word(input + offsetof(struct input_block, levels) + step * 4));
}

INLINE __m256i add_step(enum layout layout, size_t step, __m256i dots, __m256i weights,
                        __m256i input)
{
    if (layout == LAYOUT_Q4) {
        __m256i products = _mm256_maddubs_epi16(weights, input);
        dots = step == 0 ? products : _mm256_add_epi16(dots, products);
    } else {
        __m256i products = _mm256_madd_epi16(weights, input);
        dots = step == 0 ? products : _mm256_add_epi32(dots, products);
    }
    /* Left alone, the compiler turns the chain into a tree that does not fit the registers. */
    __asm__ volatile("" : "+x"(dots));
    return dots;
}

INLINE vfloat weight_scales(const char *block, size_t v)
{
    return vector_load_f16((const uint16_t *)block + v * LANES);
}

/* One block for one or two tokens, from unpacked weights or, where that is NULL, from the block. */
INLINE void multiply_group(enum layout layout, const char *block,
                           const struct unpacked_block *unpacked, const char *inputs, size_t tokens,
                           float *sums)
{
    __m256i dots[GROUP_TOKENS][BLOCK_VECTORS] = {0};
    UNROLL
    for (size_t step = 0; step < step_count(layout); step++) {
        __m256i input[GROUP_TOKENS];
        UNROLL
        for (size_t t = 0; t < tokens; t++)
            input[t] = input_step(inputs + t * input_bytes(layout), step);
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            __m256i weights =
                unpacked != NULL ? unpacked->steps[step][v] : unpack_step(layout, block, step, v);
            UNROLL
            for (size_t t = 0; t < tokens; t++)
                dots[t][v] = add_step(layout, step, dots[t][v], weights, input[t]);
        }
    }
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        const float *factors = (const float *)(inputs + t * input_bytes(layout));
        const float scale = factors[0];
        const float correction = factors[1];
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            __m256i dot = dots[t][v];
            if (layout == LAYOUT_Q4)
                dot = _mm256_madd_epi16(dot, _mm256_set1_epi16(1));
            float *sum = sums + t * TILE_ROWS + v * LANES;
            vfloat scales = unpacked != NULL ? unpacked->scales[v] : weight_scales(block, v);
            vector_store(sum, add_scaled(vector_load(sum), _mm256_cvtepi32_ps(dot), scale,
                                         correction, scales));
        }
    }
}

INLINE void unpack_block(enum layout layout, const char *block, struct unpacked_block *out)
{
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        out->scales[v] = weight_scales(block, v);
        UNROLL
        for (size_t step = 0; step < step_count(layout); step++)
            out->steps[step][v] = unpack_step(layout, block, step, v);
    }
}

/* Hides what a pointer points to, or the compiler keeps copies of it in more registers than exist. */
INLINE const struct unpacked_block *opaque(const struct unpacked_block *unpacked)
{
    __asm__ volatile("" : "+r"(unpacked) : : "memory");
    if (unpacked == NULL)
        __builtin_unreachable();
    return unpacked;
}

INLINE void multiply_block(enum layout layout, const char *block, const char *inputs,
                           uint32_t tokens, float *sums)
{
    if (tokens == 1) {
        multiply_group(layout, block, NULL, inputs, 1, sums);
    } else if (tokens == 2) {
        multiply_group(layout, block, NULL, inputs, 2, sums);
    } else {
        struct unpacked_block unpacked;
        unpack_block(layout, block, &unpacked);
        size_t t = 0;
        for (; t + GROUP_TOKENS <= tokens; t += GROUP_TOKENS)
            multiply_group(layout, block, opaque(&unpacked), inputs + t * input_bytes(layout), GROUP_TOKENS,
                           sums + t * TILE_ROWS);
        if (t < tokens)
            multiply_group(layout, block, opaque(&unpacked), inputs + t * input_bytes(layout), 1,
                           sums + t * TILE_ROWS);
    }
}

INLINE void multiply_tile(enum layout layout, const char *block, uint32_t block_count,
                          const char *inputs, uint32_t tokens, float *sums)
{
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    for (uint32_t b = 0; b < block_count; b++) {
        prefetch_weights(block, layout_block_bytes(layout));
        multiply_block(layout, block, inputs, tokens, sums);
        block += layout_block_bytes(layout);
        inputs += tokens * input_bytes(layout);
    }
}

DEFINE_MULTIPLY(KERNEL(multiply_q8), multiply_tile, LAYOUT_Q8)
DEFINE_MULTIPLY(KERNEL(multiply_q4), multiply_tile, LAYOUT_Q4)
