/* matmul_int_avx512.c: integer weights on AVX-512 VNNI. Each lane is one row of the tile; a whole
 * block stays in 16 registers while every token passes over it. */
#include "kernels/cpu/simd/byte_dots.h"

enum {
    GROUP_SUMS = 4,           /* Of each vector of rows: as many tokens, or both halves of two. */
    MEMORY_BOUND_TOKENS = 32, /* More leave time enough for any way of fetching. */
    PAGE_BYTES = 4096,
    PAGE_LINES = PAGE_BYTES / CACHE_LINE_BYTES
};

struct unpacked_block {
    __m512i steps[BLOCK_STEP_COUNT][BLOCK_VECTORS];
    struct block_factors factors[BLOCK_VECTORS];
};

void KERNEL(prepare_q8)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    prepare_input_blocks(input, block_count, out, stride_bytes, 128.0F);
}

void KERNEL(prepare_q8_total)(const float *input, uint32_t block_count, void *out,
                              size_t stride_bytes)
{
    KERNEL(prepare_total)(input, block_count, out, stride_bytes);
}

INLINE void unpack_block(enum layout kind, const struct tile_reader *reader,
                         struct unpacked_block *out)
{
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        out->factors[v] = scaled_factors_of(kind, reader, v);
        UNROLL
        for (size_t step = 0; step < BLOCK_STEP_COUNT; step++)
            out->steps[step][v] =
                (__m512i)scaled_step_codes(kind, reader->block, step, v, &out->factors[v]);
    }
}

INLINE void multiply_group(enum layout kind, const struct unpacked_block *weights,
                           const char *inputs, size_t tokens, float *sums)
{
    const size_t parts = dot_parts(kind), part_steps = BLOCK_STEP_COUNT / parts;
    __m512i dots[GROUP_SUMS][BLOCK_VECTORS];
    UNROLL
    for (size_t step = 0; step < part_steps; step++) {
        UNROLL
        for (size_t i = 0; i < tokens * parts; i++) {
            const char *input = inputs + i / parts * byte_input_bytes(kind);
            const size_t own_step = i % parts * part_steps + step;
            const __m512i levels =
                _mm512_set1_epi32(load_word(input + levels_offset(kind) + own_step * 4));
            const __m512i start =
                _mm512_set1_epi32(has_starts(kind) ? input_start(input, i % parts) : 0);
            UNROLL
            for (size_t v = 0; v < BLOCK_VECTORS; v++)
                dots[i][v] = _mm512_dpbusd_epi32(step == 0 ? start : dots[i][v],
                                                 weights->steps[own_step][v], levels);
        }
    }
    UNROLL
    for (size_t t = 0; t < tokens; t++) {
        const struct input_factors input =
            input_factors_of(kind, inputs + t * byte_input_bytes(kind));
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            const vfloat exact =
                joined_dots(kind, (vbits)dots[t * parts][v], (vbits)dots[t * parts + parts - 1][v],
                            &weights->factors[v]);
            add_block(kind, exact, &input, &weights->factors[v], sums + t * TILE_ROWS + v * LANES);
        }
    }
}

/* An Intel core reads memory much faster from many pages at once than from one after another. So
 * the weights count as stretches of whole pages, and each block fetches one line from every page of
 * the next stretch, into the second-level cache. `bytes` is a block's share of its span. */
INLINE void prefetch_across_pages(const char *place, size_t bytes)
{
    const size_t stretch_bytes = bytes * PAGE_LINES;
    const size_t offset = (uintptr_t)place % stretch_bytes;
    const char *line = place - offset + stretch_bytes + offset / bytes * CACHE_LINE_BYTES;
#pragma GCC unroll 17
    for (size_t page = 0; page < stretch_bytes; page += PAGE_BYTES)
        __builtin_prefetch(line + page, 0, 2);
}

INLINE void multiply_tile(enum layout kind, enum layout layout, const char *tile,
                          uint32_t block_count, const char *inputs, uint32_t tokens, float *sums)
{
    const struct layout_form form = layout_form_of_kind(kind, layout);
    const bool across_pages = tokens <= MEMORY_BOUND_TOKENS && __builtin_cpu_is("intel");
    const size_t group_tokens = GROUP_SUMS / dot_parts(kind);
    /* A constant, to spare divisions. Whole lines keep the fetches in step with the pages. */
    const size_t share_bytes = form_block_bytes(form) + CACHE_LINE_BYTES;
    const char *fetched = tile + (share_bytes - (uintptr_t)tile % share_bytes) % share_bytes;
    struct tile_reader reader = {.block = tile};
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    for (uint32_t b = 0; b < block_count; b++) {
        enter_block(kind, form, &reader);
        for (; across_pages && fetched < reader.block + form_block_bytes(form);
             fetched += share_bytes)
            prefetch_across_pages(fetched, share_bytes);
        if (!across_pages) {
            prefetch_header(kind, &reader);
            prefetch_weights(reader.block, form_block_bytes(form));
        }
        struct unpacked_block weights;
        unpack_block(kind, &reader, &weights);
        size_t t = 0;
        for (; t + group_tokens <= tokens; t += group_tokens)
            multiply_group(kind, &weights, inputs + t * byte_input_bytes(kind), group_tokens,
                           sums + t * TILE_ROWS);
        for (; t < tokens; t++)
            multiply_group(kind, &weights, inputs + t * byte_input_bytes(kind), 1,
                           sums + t * TILE_ROWS);
        leave_block(form, &reader);
        inputs += tokens * byte_input_bytes(kind);
    }
}

INTEGER_KERNELS(DEFINE_INTEGER_MULTIPLY)
