/* matmul_decoded_simd.c: quantised weights that are multiplied as floats, a block at a time: FP8,
 * the codebooks of bitsandbytes, and integers in groups of 16. */
#include "kernels/cpu/simd/tile_reader.h"
#include "kernels/fp8.h"

/* Where weights go, by ascending column: one token multiplies them at once. */
struct sink {
    bool single;
    const float *input;
    vfloat sums[BLOCK_VECTORS];
    float *decoded;
};

INLINE void emit(struct sink *sink, size_t column, size_t v, vfloat weights)
{
    if (sink->single)
        vector_accumulate(&sink->sums[v], weights, vector_of(sink->input[column]));
    else
        vector_store(sink->decoded + column * TILE_ROWS + v * LANES, weights);
}

/* It goes through F16, whose subnormal numbers cost no time, as those of F32 would. */
INLINE void decode_fp8(const struct tile_reader *reader, struct sink *sink)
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
        for (size_t v = 0; v < BLOCK_VECTORS; v++)
            emit(sink, line, v, vector_load_f16(halves + line * TILE_ROWS + v * LANES) * scales[v]);
    }
}

INLINE void decode_codebook(const struct float_table *table, const struct tile_reader *reader,
                            struct sink *sink)
{
    for (size_t step = 0; step < BLOCK_STEP_COUNT; step++) {
        prefetch_weights(reader->block + step * CACHE_LINE_BYTES, CACHE_LINE_BYTES);
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            vfloat levels[4];
            vectors_look_up(table, (vfloat)plane_bits(reader->block, 4, step, v, 0), levels);
            UNROLL
            for (size_t k = 0; k < 4; k++)
                emit(sink, step * 4 + k, v, reader->scales[v] * levels[k]);
        }
    }
}

INLINE void decode_narrow(enum layout kind, struct layout_form form,
                          const struct tile_reader *reader, struct sink *sink)
{
    prefetch_weights(reader->header, form_span_bytes(form));
    for (size_t half = 0; half < 2; half++) {
        vfloat scales[BLOCK_VECTORS], zeros[BLOCK_VECTORS];
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            scales[v] =
                load_scales(form.scale_type, reader->header + half * form_scale_bytes(form), v);
            zeros[v] = load_zeros(form, reader->header, half, v);
        }
        for (size_t step = half * BLOCK_STEP_COUNT / 2; step < (half + 1) * BLOCK_STEP_COUNT / 2;
             step++) {
            UNROLL
            for (size_t i = 0; i < 4 * (size_t)BLOCK_VECTORS; i++) {
                const size_t v = i / 4, k = i % 4;
                const vbits code = step_codes(kind, reader->block, step, v) >> 8 * k & 0xffU;
                emit(sink, step * 4 + k, v, scales[v] * (floats_of(code) - zeros[v]));
            }
        }
    }
}

INLINE void multiply_blocks(enum layout kind, enum layout layout, const char *tile,
                            uint32_t block_count, const float *inputs, uint32_t tokens, bool single,
                            float *sums)
{
    static const float codebooks[2][CODEBOOK_SIZE] = {{NF4_LEVELS}, {FP4_LEVELS}};
    const struct float_table table = float_table_of(codebooks[layout_kind(layout) == LAYOUT_FP4]);
    const struct layout_form form = layout_form_of_kind(kind, layout);
    _Alignas(CACHE_LINE_BYTES) float decoded[BLOCK_COLUMNS * TILE_ROWS];
    struct sink sink = {.single = single, .input = inputs, .decoded = decoded};
    struct tile_reader reader = {.block = tile};
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    for (uint32_t b = 0; b < block_count; b++) {
        enter_block(kind, form, &reader);
        prefetch_header(kind, &reader);
        if (kind == LAYOUT_FP8)
            decode_fp8(&reader, &sink);
        else if (kind == LAYOUT_NF4)
            decode_codebook(&table, &reader, &sink);
        else
            decode_narrow(kind, form, &reader, &sink);
        if (!single)
            KERNEL(multiply_converted)(decoded, sink.input, tokens, sums);
        leave_block(form, &reader);
        sink.input += (size_t)tokens * BLOCK_COLUMNS;
    }
    if (!single)
        return;
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        vector_store(sums + v * LANES, sink.sums[v]);
}

INLINE void multiply_tile(enum layout kind, enum layout layout, const char *tile,
                          uint32_t block_count, const float *inputs, uint32_t tokens, float *sums)
{
    if (tokens == 1)
        multiply_blocks(kind, layout, tile, block_count, inputs, 1, true, sums);
    else
        multiply_blocks(kind, layout, tile, block_count, inputs, tokens, false, sums);
}

DEFINE_MULTIPLY(LAYOUT_FP8, fp8)
DEFINE_MULTIPLY(LAYOUT_NF4, codebook) /* FP4 differs in its levels alone. */

void KERNEL(multiply_narrow)(enum layout layout, const void *tile, uint32_t block_count,
                             const void *inputs, uint32_t tokens, float *sums)
{
    if (layout_kind(layout) == LAYOUT_INT4)
        multiply_tile(LAYOUT_INT4, layout, tile, block_count, inputs, tokens, sums);
    else
        multiply_tile(LAYOUT_INT8, layout, tile, block_count, inputs, tokens, sums);
}
