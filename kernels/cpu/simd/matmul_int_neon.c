/* matmul_int_neon.c: Q4 and Q8 weights on NEON's signed dot product. Each lane is one row of the
 * tile; eight rows of a block stay in 16 registers while every token passes over them. */
#include "kernels/cpu/simd/simd.h"

enum {
    STEPS = BLOCK_COLUMNS / 4,
    STRIP_VECTORS = 2
};

void KERNEL(prepare_q4)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    prepare_input_blocks(input, block_count, out, stride_bytes, 8.0F);
}

/* Q8 weights lose their offset as they are loaded. */
void KERNEL(prepare_q8)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    prepare_input_blocks(input, block_count, out, stride_bytes, 0.0F);
}

INLINE int8x16_t unpack_step(enum layout layout, const char *block, size_t step, size_t v)
{
    const uint8x16_t *packed = (const uint8x16_t *)(block + BLOCK_SCALE_BYTES) + v;
    if (layout == LAYOUT_Q8)
        return (int8x16_t)(packed[step * BLOCK_VECTORS] ^ 0x80);
    uint8x16_t nibbles = packed[step / 2 * BLOCK_VECTORS];
    return (int8x16_t)(step % 2 == 0 ? nibbles & 0x0f : nibbles >> 4);
}

INLINE int32x4_t add_half_block(int32x4_t dots, const int8x16_t *steps, int8x16_t input)
{
    dots = vdotq_laneq_s32(dots, steps[0], input, 0);
    dots = vdotq_laneq_s32(dots, steps[1], input, 1);
    dots = vdotq_laneq_s32(dots, steps[2], input, 2);
    return vdotq_laneq_s32(dots, steps[3], input, 3);
}

INLINE void multiply_strip(enum layout layout, const char *block, size_t first_vector,
                           const struct input_block *inputs, uint32_t tokens, float *sums)
{
    int8x16_t steps[STRIP_VECTORS][STEPS];
    vfloat scales[STRIP_VECTORS];
    UNROLL
    for (size_t v = 0; v < STRIP_VECTORS; v++) {
        scales[v] = vector_load_f16((const uint16_t *)block + (first_vector + v) * LANES);
        UNROLL
        for (size_t step = 0; step < STEPS; step++)
            steps[v][step] = unpack_step(layout, block, step, first_vector + v);
    }
    for (size_t t = 0; t < tokens; t++) {
        const int8x16_t low = vld1q_s8(inputs[t].levels);
        const int8x16_t high = vld1q_s8(inputs[t].levels + 16);
        const float scale = inputs[t].scale;
        const float correction = inputs[t].correction;
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            int32x4_t dots = add_half_block(vdupq_n_s32(0), steps[v], low);
            dots = add_half_block(dots, steps[v] + STEPS / 2, high);
            float *sum = sums + t * TILE_ROWS + (first_vector + v) * LANES;
            vector_store(sum, add_scaled(vector_load(sum), vcvtq_f32_s32(dots), scale, correction,
                                         scales[v]));
        }
    }
}

INLINE void multiply_tile(enum layout layout, const char *block, uint32_t block_count,
                          const struct input_block *inputs, uint32_t tokens, float *sums)
{
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    for (uint32_t b = 0; b < block_count; b++) {
        prefetch_weights(block, layout_block_bytes(layout));
        for (size_t v = 0; v < BLOCK_VECTORS; v += STRIP_VECTORS)
            multiply_strip(layout, block, v, inputs, tokens, sums);
        block += layout_block_bytes(layout);
        inputs += tokens;
    }
}

DEFINE_MULTIPLY(KERNEL(multiply_q8), multiply_tile, LAYOUT_Q8)
DEFINE_MULTIPLY(KERNEL(multiply_q4), multiply_tile, LAYOUT_Q4)
