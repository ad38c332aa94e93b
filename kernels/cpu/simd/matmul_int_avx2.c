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

/* Computes a value here and keeps it in a register. Without this the compiler repeats loads, and
 * turns chains of sums into trees that need more registers than there are. */
INLINE __m256i pinned(__m256i value)
{
    __asm__ volatile("" : "+x"(value));
    return value;
}

/* Packed weights for two steps, for the rows of vector v. */
INLINE __m256i load_packed(const char *block, size_t step, size_t v)
{
    return _mm256_load_si256((const __m256i *)(block + BLOCK_SCALE_BYTES) +
                             step / 2 * BLOCK_VECTORS + v);
}

/* Two steps' share of a later block. Asking for a whole block at once stalls the loads behind it.
 */
INLINE void prefetch_steps(const char *block, size_t step)
{
    const size_t bytes = BLOCK_VECTORS * sizeof(__m256i);
    if (step == 0)
        prefetch_weights(block, BLOCK_SCALE_BYTES);
    prefetch_weights(block + BLOCK_SCALE_BYTES + step / 2 * bytes, bytes);
}

/* The weights that meet the step's four bytes of input. */
INLINE __m256i unpack_step(enum layout layout, __m256i packed, size_t step)
{
    if (layout == LAYOUT_Q4)
        return (step % 2 == 0 ? packed : _mm256_srli_epi16(packed, 4)) & _mm256_set1_epi8(0x0f);
    return step % 2 == 0 ? _mm256_and_si256(packed, _mm256_set1_epi16(0xff))
                         : _mm256_srli_epi16(packed, 8);
}

INLINE __m256i input_step(const char *input, size_t step)
{
    return _mm256_set1_epi32(load_word(input + offsetof(struct input_block, levels) + step * 4));
}

INLINE __m256i products_of(enum layout layout, __m256i weights, __m256i input)
{
    return layout == LAYOUT_Q4 ? _mm256_maddubs_epi16(weights, input)
                               : _mm256_madd_epi16(weights, input);
}

INLINE __m256i add_products(enum layout layout, __m256i a, __m256i b)
{
    return layout == LAYOUT_Q4 ? _mm256_add_epi16(a, b) : _mm256_add_epi32(a, b);
}

INLINE vfloat weight_scales(const char *block, size_t v)
{
    return vector_load_f16((const uint16_t *)block + v * LANES);
}

/* Scales the dot products of one or two tokens into their sums. */
INLINE void add_dots(enum layout layout, __m256i dots[][BLOCK_VECTORS], const vfloat *scales,
                     const char *inputs, size_t tokens, float *sums)
{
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
            vector_store(sum, add_scaled(vector_load(sum), _mm256_cvtepi32_ps(dot), scale,
                                         correction, scales[v]));
        }
    }
}

/* One token, unpacking in registers. */
INLINE void multiply_single(enum layout layout, const char *block, const char *input, float *sums)
{
    __m256i dots[1][BLOCK_VECTORS];
    UNROLL
    for (size_t step = 0; step < step_count(layout); step += 2) {
        prefetch_steps(block, step);
        const __m256i even = input_step(input, step);
        const __m256i odd = input_step(input, step + 1);
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            const __m256i packed = pinned(load_packed(block, step, v));
            const __m256i both = pinned(
                add_products(layout, products_of(layout, unpack_step(layout, packed, 0), even),
                             products_of(layout, unpack_step(layout, packed, 1), odd)));
            dots[0][v] = step == 0 ? both : pinned(add_products(layout, dots[0][v], both));
        }
    }
    vfloat scales[BLOCK_VECTORS];
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        scales[v] = weight_scales(block, v);
    add_dots(layout, dots, scales, input, 1, sums);
}

/* Two tokens. The first pair unpacks the block as it goes, and later pairs read what it left. */
INLINE void multiply_pair(enum layout layout, const char *block, bool first_pair,
                          struct unpacked_block *unpacked, const char *inputs, float *sums)
{
    __m256i dots[GROUP_TOKENS][BLOCK_VECTORS];
    __asm__ volatile("" : "+r"(unpacked)); /* Or loads are hoisted out of the caller's loop. */
    UNROLL
    for (size_t step = 0; step < step_count(layout); step++) {
        if (first_pair) {
            if (step % 2 == 0)
                prefetch_steps(block, step);
            __asm__ volatile(""
                             : "+r"(block)); /* Or loads are kept for the next step, and spill. */
        }
        const __m256i first = pinned(input_step(inputs, step));
        const __m256i second = pinned(input_step(inputs + input_bytes(layout), step));
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            const __m256i weights =
                pinned(first_pair ? unpack_step(layout, load_packed(block, step, v), step)
                                  : unpacked->steps[step][v]);
            if (first_pair)
                unpacked->steps[step][v] = weights;
            const __m256i a = pinned(products_of(layout, weights, first));
            const __m256i b = pinned(products_of(layout, weights, second));
            dots[0][v] = step == 0 ? a : pinned(add_products(layout, dots[0][v], a));
            dots[1][v] = step == 0 ? b : pinned(add_products(layout, dots[1][v], b));
        }
    }
    if (first_pair) {
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++)
            unpacked->scales[v] = weight_scales(block, v);
    }
    add_dots(layout, dots, unpacked->scales, inputs, GROUP_TOKENS, sums);
}

INLINE void multiply_block(enum layout layout, const char *block, const char *inputs,
                           uint32_t tokens, float *sums)
{
    struct unpacked_block unpacked;
    if (tokens >= GROUP_TOKENS)
        multiply_pair(layout, block, true, &unpacked, inputs, sums);
    for (size_t t = GROUP_TOKENS; t + GROUP_TOKENS <= tokens; t += GROUP_TOKENS)
        multiply_pair(layout, block, false, &unpacked, inputs + t * input_bytes(layout),
                      sums + t * TILE_ROWS);
    const size_t last = tokens - 1;
    if (tokens % GROUP_TOKENS != 0)
        multiply_single(layout, block, inputs + last * input_bytes(layout),
                        sums + last * TILE_ROWS);
}

INLINE void multiply_tile(enum layout layout, const char *block, uint32_t block_count,
                          const char *inputs, uint32_t tokens, float *sums)
{
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    for (uint32_t b = 0; b < block_count; b++) {
        multiply_block(layout, block, inputs, tokens, sums);
        block += layout_block_bytes(layout);
        inputs += tokens * input_bytes(layout);
    }
}

DEFINE_MULTIPLY(KERNEL(multiply_q8), multiply_tile, LAYOUT_Q8)
DEFINE_MULTIPLY(KERNEL(multiply_q4), multiply_tile, LAYOUT_Q4)
