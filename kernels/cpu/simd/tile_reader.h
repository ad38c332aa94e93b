/* tile_reader.h: walks a quantised tile, and turns its bytes into vectors whose lanes are rows.
 *
 * `kind` is a constant in every call, so each layout's kernel keeps only its own steps. */
#pragma once

#include "kernels/codebooks.h"
#include "kernels/cpu/simd/matmul_kernels.h"

typedef int32_t vints __attribute__((vector_size(sizeof(vfloat))));

struct tile_reader {
    const char *header; /* Of the span. */
    const char *block;
    uint32_t index; /* Of the block in its span. */
    vfloat scales[BLOCK_VECTORS];
    vfloat offsets[BLOCK_VECTORS]; /* Which sub-mins multiply, where there are any. */
};

/* What a block's dot products, and its inputs' totals, are multiplied by. */
struct block_factors {
    vfloat scale;
    vfloat offsets[2];
    vbits half_scales; /* In 16 bits each. */
};

INLINE vfloat floats_of(vbits integers)
{
    return __builtin_convertvector((vints)integers, vfloat);
}

INLINE vbits signed_low(vbits pairs)
{
    return (vbits)((vints)(pairs << 16) >> 16);
}

INLINE vbits signed_high(vbits pairs)
{
    return (vbits)((vints)pairs >> 16);
}

INLINE vbits load_pairs(const char *pairs, size_t v)
{
    return (vbits)vector_load_widened((const int8_t *)pairs + 2 * v * LANES);
}

INLINE vfloat load_scales(enum layout type, const char *scales, size_t v)
{
    if (type == LAYOUT_F16)
        return vector_load_f16((const uint16_t *)scales + v * LANES);
    if (type == LAYOUT_F32)
        return vector_load((const float *)scales + v * LANES);
    return vector_load_bf16((const uint16_t *)scales + v * LANES);
}

INLINE bool has_zero_points(enum layout kind)
{
    return kind == LAYOUT_INT4 || kind == LAYOUT_INT8;
}

INLINE vfloat load_zeros(struct layout_form form, const char *header, size_t half, size_t v)
{
    if (!form.has_zeros)
        return vector_of((float)form.bias);
    return floats_of(load_pairs(header + form_zeros_offset(form), v) >> 16 * half & 0xffU);
}

INLINE void start_span(enum layout kind, struct layout_form form, const char *header,
                       struct tile_reader *reader)
{
    reader->header = header;
    reader->block = header + form_header_bytes(form);
    reader->index = 0;
    UNROLL
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        reader->scales[v] = load_scales(form.scale_type, header, v);
        if (has_zero_points(kind)) {
            reader->offsets[v] = -reader->scales[v] * load_zeros(form, header, 0, v);
        } else if (form.has_min) {
            const vfloat mins = load_scales(LAYOUT_F16, header + form_mins_offset(form), v);
            /* Q2_K's sub-mins are used where they lie, 16 times too large. */
            reader->offsets[v] = kind == LAYOUT_Q2_K     ? mins * vector_of(-0x1p-4F)
                                 : form.sub_columns != 0 ? -mins
                                                         : mins;
        }
    }
}

/* A reader starts as {.block = tile}, and each block is entered and then left. */
INLINE void enter_block(enum layout kind, struct layout_form form, struct tile_reader *reader)
{
    if (form_span_blocks(form) == 1 || reader->index == 0)
        start_span(kind, form, reader->block, reader);
}

INLINE void leave_block(struct layout_form form, struct tile_reader *reader)
{
    reader->block += form_block_bytes(form);
    reader->index = (reader->index + 1) & (form_span_blocks(form) - 1);
}

INLINE const char *subs_of(struct layout_form form, const struct tile_reader *reader)
{
    return reader->header + form_subs_offset(form) +
           reader->index * form_sub_bytes(form) / 2 * ROW_PAIR_BYTES;
}

/* Fetches what lies ahead of the parts of the header that this block is the first to read. */
INLINE void prefetch_header(enum layout kind, const struct tile_reader *reader)
{
    const struct layout_form form = layout_kind_forms[kind];
    if (reader->index == 0)
        prefetch_weights(reader->header,
                         form_subs_offset(form) + (has_zero_points(kind) ? ROW_PAIR_BYTES : 0));
    if (form.sub_columns != 0)
        prefetch_weights(subs_of(form, reader), ROW_PAIR_BYTES);
}

INLINE size_t offset_count(enum layout kind)
{
    if (kind == LAYOUT_Q2_K)
        return 2;
    return layout_kind_forms[kind].has_min || has_zero_points(kind);
}

INLINE struct block_factors factors_of(enum layout kind, const struct tile_reader *reader, size_t v)
{
    const struct layout_form form = layout_kind_forms[kind];
    struct block_factors factors = {.scale = reader->scales[v]};
    if (offset_count(kind) != 0)
        factors.offsets[0] = reader->offsets[v];
    if (form.sub_columns == 0)
        return factors;
    const vbits subs = load_pairs(subs_of(form, reader), v);
    if (kind == LAYOUT_Q2_K) {
        factors.half_scales = subs & 0x000f000fU;
        factors.offsets[1] = factors.offsets[0] * floats_of(subs >> 16 & 0xf0U);
        factors.offsets[0] *= floats_of(subs & 0xf0U);
    } else if (form.sub_columns == HALF_COLUMNS) {
        factors.half_scales = subs;
    } else if (form.has_min) {
        factors.scale *= floats_of(subs & 0xffffU);
        factors.offsets[0] *= floats_of(subs >> 16);
    } else {
        factors.scale *= floats_of(reader->index % 2 == 0 ? signed_low(subs) : signed_high(subs));
    }
    return factors;
}

INLINE vbits plane_word(const char *plane, size_t word, size_t v)
{
    return ((const vbits *)plane)[word * BLOCK_VECTORS + v];
}

/* A plane's bits of a step's four codes, moved to start at the bit `to` of their bytes. */
INLINE vbits plane_bits(const char *plane, size_t bits, size_t step, size_t v, size_t to)
{
    const vbits word = plane_word(plane, step * bits / 8, v);
    const size_t from = step * bits % 8;
    if (bits == 8)
        return word;
    return (from >= to ? word >> (from - to) : word << (to - from)) &
           (uint32_t)(((1U << bits) - 1) * 0x01010101U << to);
}

INLINE bool has_iq4_levels(enum layout kind)
{
    return kind == LAYOUT_IQ4_NL || kind == LAYOUT_IQ4_XS;
}

/* A step's four codes of each row, as bytes. IQ4's become their levels plus 128, like Q8's. */
INLINE vbits step_codes(enum layout kind, const char *block, size_t step, size_t v)
{
    const struct layout_form form = layout_kind_forms[kind];
    vbits codes = plane_bits(block, form.low_bits, step, v, 0);
    if (form.high_bits != 0)
        codes |= plane_bits(block + form.low_bits * PLANE_WORD_BYTES, form.high_bits, step, v,
                            form.low_bits);
    if (has_iq4_levels(kind)) {
        const byte_table levels = {IQ4_LEVELS};
        return (vbits)vector_look_up_bytes(levels ^ (int8_t)-128, (vfloat)codes);
    }
    return codes;
}

INLINE bool has_halved_inputs(enum layout kind)
{
    return layout_kind_forms[kind].sub_columns == HALF_COLUMNS;
}

INLINE size_t levels_offset(enum layout kind)
{
    return has_halved_inputs(kind) ? offsetof(struct halved_input_block, levels)
                                   : offsetof(struct input_block, levels);
}

INLINE bool has_starts(enum layout kind)
{
    return kind == LAYOUT_Q3_K || kind == LAYOUT_Q6_K;
}

INLINE int32_t input_start(const char *input, size_t half)
{
    return ((const struct halved_input_block *)input)->starts[half];
}

/* A token's scale, and what follows it: its correction or its totals. */
struct input_factors {
    vfloat scale;
    vfloat terms[2];
};

INLINE struct input_factors input_factors_of(enum layout kind, const char *input)
{
    const float *floats = (const float *)input;
    return (struct input_factors){
        vector_of(floats[0]),
        {vector_of(floats[1]), vector_of(kind == LAYOUT_Q2_K ? floats[2] : 0)}};
}

/* Whether its input's correction undoes the bias of unsigned codes. */
INLINE bool takes_correction(enum layout kind)
{
    return kind == LAYOUT_Q4 || kind == LAYOUT_Q5_0 || kind == LAYOUT_Q8 || has_iq4_levels(kind);
}

/* Adds one block to running sums. `dots` are exact, but for a correction that the layout takes. */
INLINE void add_block(enum layout kind, vfloat dots, const struct input_factors *input,
                      const struct block_factors *factors, float *sums)
{
    vfloat scale = factors->scale;
    if (multiplies_scales_first(kind))
        scale *= input->scale;
    else if (takes_correction(kind))
        dots = vector_fma(dots, input->scale, input->terms[0]);
    else if (SIGNED_BYTES) /* INT8's offset counts on unsigned codes. */
        dots = vector_fma(dots, input->scale, input->terms[0] * vector_of(128.0F));
    else
        dots *= input->scale;
    vfloat sum = vector_load(sums);
    UNROLL
    for (size_t i = 0; i < offset_count(kind); i++)
        sum = vector_fma(input->terms[i], factors->offsets[i], sum);
    vector_store(sums, vector_fma(dots, scale, sum));
}
