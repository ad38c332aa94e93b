/* matmul_int_neon.c: integer weights on NEON's signed dot product. Each lane is one row of the
 * tile; eight rows of a block stay in 16 registers while every token passes over them. */
#include "kernels/cpu/simd/byte_dots.h"

enum {
    STRIP_VECTORS = 2
};

/* Codes of 8 bits lose their bias as they are loaded. */
void KERNEL(prepare_q8)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    prepare_input_blocks(input, block_count, out, stride_bytes, 0.0F);
}

void KERNEL(prepare_q8_total)(const float *input, uint32_t block_count, void *out,
                              size_t stride_bytes)
{
    KERNEL(prepare_total)(input, block_count, out, stride_bytes);
}

INLINE bool fills_bytes(enum layout kind)
{
    return layout_kind_forms[kind].low_bits == 8 || has_iq4_levels(kind) || kind == LAYOUT_Q3_K;
}

INLINE int32x4_t add_half_block(int32x4_t dots, const int8x16_t *steps, int8x16_t input)
{
    dots = vdotq_laneq_s32(dots, steps[0], input, 0);
    dots = vdotq_laneq_s32(dots, steps[1], input, 1);
    dots = vdotq_laneq_s32(dots, steps[2], input, 2);
    return vdotq_laneq_s32(dots, steps[3], input, 3);
}

INLINE void multiply_strip(enum layout kind, const struct tile_reader *reader, size_t first_vector,
                           const char *input, uint32_t tokens, float *sums)
{
    int8x16_t steps[STRIP_VECTORS][BLOCK_STEP_COUNT];
    struct block_factors factors[STRIP_VECTORS];
    UNROLL
    for (size_t v = 0; v < STRIP_VECTORS; v++) {
        factors[v] = scaled_factors_of(kind, reader, first_vector + v);
        UNROLL
        for (size_t step = 0; step < BLOCK_STEP_COUNT; step++)
            steps[v][step] = (int8x16_t)(scaled_step_codes(kind, reader->block, step,
                                                           first_vector + v, &factors[v]) ^
                                         (fills_bytes(kind) ? 0x80808080U : 0));
    }
    const bool apart = dot_parts(kind) == 2;
    for (size_t t = 0; t < tokens; t++, input += byte_input_bytes(kind)) {
        const int8x16_t low = vld1q_s8((const int8_t *)input + levels_offset(kind));
        const int8x16_t high = vld1q_s8((const int8_t *)input + levels_offset(kind) + HALF_COLUMNS);
        const struct input_factors own = input_factors_of(kind, input);
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            const int32x4_t first =
                add_half_block(vdupq_n_s32(apart ? input_start(input, 0) : 0), steps[v], low);
            const int32x4_t last =
                add_half_block(apart ? vdupq_n_s32(input_start(input, 1)) : first,
                               steps[v] + BLOCK_STEP_COUNT / 2, high);
            const vfloat dots = joined_dots(kind, (vbits)first, (vbits)last, &factors[v]);
            add_block(kind, dots, &own, &factors[v],
                      sums + t * TILE_ROWS + (first_vector + v) * LANES);
        }
    }
}

INLINE void multiply_tile(enum layout kind, enum layout layout, const char *tile,
                          uint32_t block_count, const char *inputs, uint32_t tokens, float *sums)
{
    const struct layout_form form = layout_form_of_kind(kind, layout);
    struct tile_reader reader = {.block = tile};
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    for (uint32_t b = 0; b < block_count; b++) {
        enter_block(kind, form, &reader);
        prefetch_header(kind, &reader);
        prefetch_weights(reader.block, form_block_bytes(form));
        for (size_t v = 0; v < BLOCK_VECTORS; v += STRIP_VECTORS)
            multiply_strip(kind, &reader, v, inputs, tokens, sums);
        leave_block(form, &reader);
        inputs += tokens * byte_input_bytes(kind);
    }
}

INTEGER_KERNELS(DEFINE_INTEGER_MULTIPLY)
