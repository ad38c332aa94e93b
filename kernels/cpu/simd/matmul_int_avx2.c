/* matmul_int_avx2.c: integer weights on AVX2. Each lane is one row of the tile.
 *
 * Codes of up to 6 bits use vpmaddubsw, whose results add up within 16 bits: over a block up to 4
 * bits, and over half of one beyond that. Q6_K's would not, but wrap around from a start that
 * undoes its bias. On 8 bits that instruction would saturate, so those "wide" layouts widen both
 * operands and use vpmaddwd, which also costs less than the usual trick of moving signs about. */
#include "kernels/cpu/simd/tile_reader.h"

enum {
    WIDE_STEPS = BLOCK_COLUMNS / 2,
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
    __m256i steps[WIDE_STEPS][BLOCK_VECTORS];
    struct block_factors factors[BLOCK_VECTORS];
    __m256i multipliers[2][BLOCK_VECTORS];
};

/* The running dot products of one token. */
struct dots {
    __m256i open[BLOCK_VECTORS];
    __m256i first_half[BLOCK_VECTORS]; /* In 32 bits, where the halves are summed apart. */
};

INLINE void prepare_wide(const float *input, uint32_t block_count, void *out, size_t stride_bytes,
                         float weight_offset)
{
    for (size_t b = 0; b < block_count; b++) {
        struct wide_input_block *block =
            (struct wide_input_block *)((char *)out + b * stride_bytes);
        vfloat levels[BLOCK_VECTORS];
        quantize_block(input + b * BLOCK_COLUMNS, weight_offset, levels, &block->scale,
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

void KERNEL(prepare_q8)(const float *input, uint32_t block_count, void *out, size_t stride_bytes)
{
    prepare_wide(input, block_count, out, stride_bytes, 128.0F);
}

void KERNEL(prepare_q8_total)(const float *input, uint32_t block_count, void *out,
                              size_t stride_bytes)
{
    prepare_wide(input, block_count, out, stride_bytes, -1.0F);
}

INLINE size_t code_bits(enum layout kind)
{
    return layout_kind_forms[kind].low_bits + layout_kind_forms[kind].high_bits;
}

INLINE bool is_wide(enum layout kind)
{
    return code_bits(kind) == 8 || has_iq4_levels(kind);
}

INLINE bool sums_halves_apart(enum layout kind)
{
    return code_bits(kind) == 5 || code_bits(kind) == 6;
}

INLINE size_t step_count(enum layout kind)
{
    return is_wide(kind) ? WIDE_STEPS : BLOCK_STEP_COUNT;
}

INLINE bool opens_sum(enum layout kind, size_t step)
{
    return step == 0 || (sums_halves_apart(kind) && step == BLOCK_STEP_COUNT / 2);
}

INLINE size_t input_bytes(enum layout kind)
{
    return levels_offset(kind) + step_count(kind) * 4;
}

/* Computes a value here and keeps it in a register. Without this the compiler repeats loads, and
 * turns chains of sums into trees that need more registers than there are. */
INLINE __m256i pinned(__m256i value)
{
    __asm__ volatile("" : "+x"(value));
    return value;
}

/* Two steps' share of a later block. Asking for a whole block at once stalls the loads behind it.
 */
INLINE void prefetch_steps(enum layout kind, const char *block, size_t step)
{
    const size_t lines = code_bits(kind) * PLANE_WORD_BYTES / CACHE_LINE_BYTES;
    const size_t first = lines * step / step_count(kind),
                 end = lines * (step + 2) / step_count(kind);
    prefetch_weights(block + first * CACHE_LINE_BYTES, (end - first) * CACHE_LINE_BYTES);
}

INLINE __m256i widened(__m256i bytes, size_t step)
{
    return step % 2 == 0 ? _mm256_and_si256(bytes, _mm256_set1_epi16(0xff))
                         : _mm256_srli_epi16(bytes, 8);
}

/* The weights that meet the step's four bytes of input. */
INLINE __m256i unpack_step(enum layout kind, const char *block, size_t step, size_t v)
{
    return is_wide(kind) ? widened((__m256i)step_codes(kind, block, step / 2, v), step)
                         : (__m256i)step_codes(kind, block, step, v);
}

INLINE __m256i input_step(enum layout kind, const char *input, size_t step)
{
    return _mm256_set1_epi32(load_word(input + levels_offset(kind) + step * 4));
}

INLINE __m256i products_of(enum layout kind, __m256i weights, __m256i input)
{
    return is_wide(kind) ? _mm256_madd_epi16(weights, input) : _mm256_maddubs_epi16(weights, input);
}

INLINE __m256i add_products(enum layout kind, __m256i a, __m256i b)
{
    return is_wide(kind) ? _mm256_add_epi32(a, b) : _mm256_add_epi16(a, b);
}

/* What the two 16-bit sums of a lane are multiplied by as they are added. In a paired layout each
 * is one half's. */
INLINE __m256i multiplier_of(enum layout kind, const struct block_factors *factors, size_t half)
{
    const __m256i scales = (__m256i)factors->half_scales;
    if (kind != LAYOUT_Q6_K)
        return has_halved_inputs(kind) ? scales : _mm256_set1_epi16(1);
    const vbits rows = {0, 4, 8, 12, 0, 4, 8, 12};
    return _mm256_shuffle_epi8(
        scales, (__m256i)(rows * 0x01010101U + (half == 0 ? 0x01000100U : 0x03020302U)));
}

INLINE __m256i kept_multiplier(enum layout kind, const struct unpacked_block *unpacked, size_t half,
                               size_t v)
{
    return has_halved_inputs(kind) ? unpacked->multipliers[half][v] : _mm256_set1_epi16(1);
}

INLINE void keep_factors(enum layout kind, const struct tile_reader *reader,
                         struct unpacked_block *unpacked)
{
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        const struct block_factors factors = factors_of(kind, reader, v);
        unpacked->factors[v].scale = factors.scale;
        UNROLL
        for (size_t i = 0; i < offset_count(kind); i++)
            unpacked->factors[v].offsets[i] = factors.offsets[i];
        if (has_halved_inputs(kind))
            unpacked->multipliers[1][v] = multiplier_of(kind, &factors, 1);
        if (kind == LAYOUT_Q6_K)
            unpacked->multipliers[0][v] = multiplier_of(kind, &factors, 0);
    }
}

INLINE void accumulate(enum layout kind, size_t step, __m256i products, const char *input,
                       __m256i *sum)
{
    if (!opens_sum(kind, step))
        *sum = pinned(add_products(kind, *sum, products));
    else if (has_starts(kind))
        *sum = pinned(_mm256_add_epi16(products, _mm256_set1_epi32(input_start(input, step != 0))));
    else
        *sum = products;
}

/* Scales one vector of a token's dot products into its sums. */
INLINE void add_dots(enum layout kind, const struct dots *dots, size_t v, __m256i multiplier,
                     const struct input_factors *input, const struct block_factors *factors,
                     float *sums)
{
    __m256i whole = is_wide(kind) ? dots->open[v] : _mm256_madd_epi16(dots->open[v], multiplier);
    if (sums_halves_apart(kind))
        whole = _mm256_add_epi32(whole, dots->first_half[v]);
    add_block(kind, _mm256_cvtepi32_ps(whole), input, factors, sums + v * LANES);
}

/* One token, unpacking in registers. */
INLINE void multiply_single(enum layout kind, const struct tile_reader *reader, const char *input,
                            float *sums)
{
    struct dots dots;
    const char *block = reader->block;
    UNROLL
    for (size_t step = 0; step < step_count(kind); step += 2) {
        prefetch_steps(kind, block, step);
        __asm__ volatile("" : "+r"(block)); /* Or loads are kept for later steps, and spill. */
        const __m256i even = input_step(kind, input, step);
        const __m256i odd = input_step(kind, input, step + 1);
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            if (step != 0 && opens_sum(kind, step)) {
                const struct block_factors factors = factors_of(kind, reader, v);
                dots.first_half[v] =
                    _mm256_madd_epi16(dots.open[v], multiplier_of(kind, &factors, 0));
            }
            const __m256i both = pinned(
                add_products(kind, products_of(kind, unpack_step(kind, block, step, v), even),
                             products_of(kind, unpack_step(kind, block, step + 1, v), odd)));
            accumulate(kind, step, both, input, &dots.open[v]);
        }
    }
    const struct input_factors own = input_factors_of(kind, input);
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        const struct block_factors factors = factors_of(kind, reader, v);
        add_dots(kind, &dots, v, multiplier_of(kind, &factors, 1), &own, &factors, sums);
    }
}

/* Two tokens. The first pair unpacks the block as it goes, and later pairs read what it left. */
INLINE void multiply_pair(enum layout kind, const char *block, bool first_pair,
                          struct unpacked_block *unpacked, const char *inputs, float *sums)
{
    struct dots dots[GROUP_TOKENS];
    const char *const others = inputs + input_bytes(kind);
    __asm__ volatile("" : "+r"(unpacked)); /* Or loads are hoisted out of the caller's loop. */
    UNROLL
    for (size_t step = 0; step < step_count(kind); step++) {
        if (first_pair) {
            if (step % 2 == 0)
                prefetch_steps(kind, block, step);
            __asm__ volatile("" : "+r"(block));
        }
        const __m256i first = pinned(input_step(kind, inputs, step));
        const __m256i second = pinned(input_step(kind, others, step));
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            if (step != 0 && opens_sum(kind, step)) {
                const __m256i multiplier = kept_multiplier(kind, unpacked, 0, v);
                dots[0].first_half[v] = pinned(_mm256_madd_epi16(dots[0].open[v], multiplier));
                dots[1].first_half[v] = pinned(_mm256_madd_epi16(dots[1].open[v], multiplier));
            }
            const __m256i weights =
                pinned(first_pair ? unpack_step(kind, block, step, v) : unpacked->steps[step][v]);
            if (first_pair)
                unpacked->steps[step][v] = weights;
            const __m256i a = pinned(products_of(kind, weights, first));
            const __m256i b = pinned(products_of(kind, weights, second));
            accumulate(kind, step, a, inputs, &dots[0].open[v]);
            accumulate(kind, step, b, others, &dots[1].open[v]);
        }
    }
    UNROLL
    for (size_t t = 0; t < GROUP_TOKENS; t++) {
        const struct input_factors own = input_factors_of(kind, t == 0 ? inputs : others);
        UNROLL
        for (size_t v = 0; v < BLOCK_VECTORS; v++)
            add_dots(kind, &dots[t], v, kept_multiplier(kind, unpacked, 1, v), &own,
                     &unpacked->factors[v], sums + t * TILE_ROWS);
    }
}

INLINE void multiply_block(enum layout kind, const struct tile_reader *reader, const char *inputs,
                           uint32_t tokens, float *sums)
{
    struct unpacked_block unpacked;
    if (tokens >= GROUP_TOKENS) {
        keep_factors(kind, reader, &unpacked);
        multiply_pair(kind, reader->block, true, &unpacked, inputs, sums);
    }
    for (size_t t = GROUP_TOKENS; t + GROUP_TOKENS <= tokens; t += GROUP_TOKENS)
        multiply_pair(kind, reader->block, false, &unpacked, inputs + t * input_bytes(kind),
                      sums + t * TILE_ROWS);
    const size_t last = tokens - 1;
    if (tokens % GROUP_TOKENS != 0)
        multiply_single(kind, reader, inputs + last * input_bytes(kind), sums + last * TILE_ROWS);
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
        multiply_block(kind, &reader, inputs, tokens, sums);
        leave_block(form, &reader);
        inputs += tokens * input_bytes(kind);
    }
}

INTEGER_KERNELS(DEFINE_INTEGER_MULTIPLY)
