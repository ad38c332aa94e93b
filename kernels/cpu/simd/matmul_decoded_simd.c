/* matmul_decoded_simd.c: quantised weights that are multiplied as floats, a block at a time: FP8,
 * the codebooks of bitsandbytes, and integers in groups of 16. */
#include "kernels/cpu/simd/tile_reader.h"
#include "kernels/fp8.h"

/* It goes through F16, whose subnormal numbers cost no time, as those of F32 would. */
INLINE void decode_fp8(const struct tile_reader *reader, float *out)
{
    _Alignas(CACHE_LINE_BYTES) uint16_t halves[BLOCK_COLUMNS * TILE_ROWS];
    const char *bytes = reader->block;
    for (size_t line = 0; line < BLOCK_COLUMNS; line += 2) {
        prefetch_weights(bytes, CACHE_LINE_BYTES);
        UNROLL
        for (size_t row = 0; row < TILE_ROWS; row += 2 * (size_t)LANES, bytes += sizeof(vbits)) {
            vbits pairs;
            memcpy(&pairs, bytes, sizeof pairs);
            const vbits even = (pairs << 8 & 0x80008000U) | (pairs << 7 & 0x3f803f80U);
            const vbits odd = (pairs & 0x80008000U) | (pairs >> 1 & 0x3f803f80U);
            memcpy(halves + line * TILE_ROWS + row, &even, sizeof even);
            memcpy(halves + (line + 1) * TILE_ROWS + row, &odd, sizeof odd);
        }
    }
    vfloat scales[BLOCK_VECTORS];
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        scales[v] = reader->scales[v] * vector_of(FP8_F16_FACTOR);
    for (size_t line = 0; line < BLOCK_COLUMNS; line++) {
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++, out += LANES)
            vector_store(out, vector_load_f16(halves + line * TILE_ROWS + v * LANES) * scales[v]);
    }
}

INLINE void decode_codebook(enum layout kind, const struct tile_reader *reader, float *out)
{
    static const float codebooks[2][CODEBOOK_SIZE] = {{NF4_LEVELS}, {FP4_LEVELS}};
    for (size_t word = 0; word < BLOCK_STEP_COUNT / 2; word++) {
        prefetch_weights(reader->block + word * PLANE_WORD_BYTES, PLANE_WORD_BYTES);
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            const vbits codes = plane_word(reader->block, word, v);
            const vfloat scales = reader->scales[v];
            UNROLL
            for (size_t k = 0; k < 8; k++)
                vector_store(out + (word * 8 + k) * TILE_ROWS + v * LANES,
                             scales * vector_look_up(codebooks[kind == LAYOUT_FP4],
                                                     (vfloat)(codes >> (k % 4 * 8 + k / 4 * 4))));
        }
    }
}

INLINE void decode_narrow(enum layout kind, struct layout_form form,
                          const struct tile_reader *reader, float *out)
{
    prefetch_weights(reader->header, form_span_bytes(form));
    for (size_t i = 0; i < 2 * (size_t)BLOCK_VECTORS; i++) {
        const size_t half = i / BLOCK_VECTORS, v = i % BLOCK_VECTORS;
        const char *codes = reader->block + half * form_block_bytes(form) / 2;
        const vfloat scales =
            load_scales(form.scale_type, reader->header + half * form_scale_bytes(form), v);
        const vfloat zeros = load_zeros(form, reader->header, half, v);
        UNROLL
        for (size_t k = 0; k < HALF_COLUMNS; k++)
            vector_store(
                out + (half * HALF_COLUMNS + k) * TILE_ROWS + v * LANES,
                scales *
                    (floats_of(step_codes(kind, codes, k / 4, v) >> k % 4 * 8 & 0xffU) - zeros));
    }
}

INLINE void multiply_tile(enum layout kind, enum layout layout, const char *tile,
                          uint32_t block_count, const float *inputs, uint32_t tokens, float *sums)
{
    const struct layout_form form = layout_form_of_kind(kind, layout);
    struct tile_reader reader = {.block = tile};
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    for (uint32_t b = 0; b < block_count; b++) {
        _Alignas(CACHE_LINE_BYTES) float decoded[BLOCK_COLUMNS * TILE_ROWS];
        enter_block(kind, form, &reader);
        prefetch_header(kind, &reader);
        if (kind == LAYOUT_FP8)
            decode_fp8(&reader, decoded);
        else if (has_zero_points(kind))
            decode_narrow(kind, form, &reader, decoded);
        else
            decode_codebook(kind, &reader, decoded);
        KERNEL(multiply_converted)(decoded, inputs, tokens, sums);
        leave_block(form, &reader);
        inputs += (size_t)tokens * BLOCK_COLUMNS;
    }
}

DEFINE_MULTIPLY(LAYOUT_FP8, fp8)
DEFINE_MULTIPLY(LAYOUT_NF4, nf4)
DEFINE_MULTIPLY(LAYOUT_FP4, fp4)

void KERNEL(multiply_narrow)(enum layout layout, const void *tile, uint32_t block_count,
                             const void *inputs, uint32_t tokens, float *sums)
{
    if (layout_kind(layout) == LAYOUT_INT4)
        multiply_tile(LAYOUT_INT4, layout, tile, block_count, inputs, tokens, sums);
    else
        multiply_tile(LAYOUT_INT8, layout, tile, block_count, inputs, tokens, sums);
}
