/* layout_form.h: the bytes of a tile, for the code that reads and writes them.
 *
 * A tile is a sequence of spans. A span is a header and the blocks that share it: those of one
 * group, or one block where groups have 16 columns. The last span has a whole header, but only the
 * blocks that the matrix needs. With r the row, and b a block of the span, a header has those of
 * these arrays that its layout uses:
 *
 *   scale[group of the span][r]   of the scale type
 *   F16 min_scale[r]
 *   byte zero[r][2]               for each half of a block, and equal unless groups have 16 columns
 *   byte sub[b][r][2]             Q4_K, Q5_K: the sub-scale and the sub-min
 *                                 Q3_K, Q6_K: each half's sub-scale
 *                                 Q2_K: each half's sub-scale, with its sub-min in the high nibble
 *   byte sub[b / 2][r][b % 2]     IQ4_XS: the sub-scale
 *
 * With k the column inside a block, a block is:
 *
 *   F32, F16   value[k][r]
 *   BF16, FP8  value[k / 2][r][k % 2]
 *   others     a plane of each code's low bits, then one of the rest, if there are more
 *
 * A plane of n bits has n words of 4 bytes for each row: word[i][r]. The code at place p lies in
 * byte p % 4 of word s * n / 8, from bit s * n % 8 up, where s = p / 4 is its step. A code's place
 * is its column, but in a `paired` layout each step takes two columns from either half. */
#pragma once

#include "kernels/layout.h"

enum {
    HALF_COLUMNS = BLOCK_COLUMNS / 2,
    BLOCK_STEP_COUNT = BLOCK_COLUMNS / 4,
    PLANE_WORD_BYTES = TILE_ROWS * 4, /* One word of every row. */
    ROW_PAIR_BYTES = TILE_ROWS * 2,   /* Two bytes of every row. */

    /* The parameters of a layout, above its kind. */
    LAYOUT_GROUP_SHIFT = LAYOUT_KIND_BITS, /* 0 to 3 for 32 to 256 columns, or the value below. */
    LAYOUT_NARROW_GROUPS = 4,
    LAYOUT_SCALE_SHIFT = LAYOUT_GROUP_SHIFT + 3,
    LAYOUT_ZEROS_SHIFT = LAYOUT_SCALE_SHIFT + 2,
};

struct layout_form {
    uint32_t low_bits, high_bits; /* Of a code, or of a float. */
    uint32_t bias;                /* The code of the level 0, without a codebook or zeros. */
    uint32_t group_columns;
    uint32_t sub_columns; /* Those that share a sub-scale; 0 without. */
    bool has_min;
    bool paired;
    bool has_parameters;
    bool has_zeros;
    enum layout scale_type;
};

/* clang-format off */
static const struct layout_form layout_kind_forms[LAYOUT_COUNT] = {
    /*            low high bias group sub  min    paired params zeros  scale */
    /* F32    */ {32, 0,   0,   32,   0,   false, false, false, false, LAYOUT_F32},
    /* F16    */ {16, 0,   0,   32,   0,   false, false, false, false, LAYOUT_F32},
    /* BF16   */ {16, 0,   0,   32,   0,   false, false, false, false, LAYOUT_F32},
    /* Q8     */ {8,  0,   128, 32,   0,   false, false, false, false, LAYOUT_F16},
    /* Q4     */ {4,  0,   8,   32,   0,   false, false, false, false, LAYOUT_F16},
    /* FP8    */ {8,  0,   0,   32,   0,   false, false, true,  false, LAYOUT_F32},
    /* Q4_1   */ {4,  0,   0,   32,   0,   true,  false, false, false, LAYOUT_F16},
    /* Q5_0   */ {4,  1,   16,  32,   0,   false, false, false, false, LAYOUT_F16},
    /* Q5_1   */ {4,  1,   0,   32,   0,   true,  false, false, false, LAYOUT_F16},
    /* Q2_K   */ {2,  0,   0,   256,  16,  true,  true,  false, false, LAYOUT_F16},
    /* Q3_K   */ {2,  1,   4,   256,  16,  false, true,  false, false, LAYOUT_F16},
    /* Q4_K   */ {4,  0,   0,   256,  32,  true,  false, false, false, LAYOUT_F16},
    /* Q5_K   */ {4,  1,   0,   256,  32,  true,  false, false, false, LAYOUT_F16},
    /* Q6_K   */ {4,  2,   32,  256,  16,  false, false, false, false, LAYOUT_F16},
    /* IQ4_NL */ {4,  0,   0,   32,   0,   false, false, false, false, LAYOUT_F16},
    /* IQ4_XS */ {4,  0,   0,   256,  32,  false, false, false, false, LAYOUT_F16},
    /* INT4   */ {4,  0,   8,   32,   0,   false, false, true,  false, LAYOUT_F32},
    /* INT8   */ {8,  0,   128, 32,   0,   false, false, true,  false, LAYOUT_F32},
    /* NF4    */ {4,  0,   0,   32,   0,   false, false, true,  false, LAYOUT_F32},
    /* FP4    */ {4,  0,   0,   32,   0,   false, false, true,  false, LAYOUT_F32},
};
/* clang-format on */

/* Kernels call these with a constant kind, and only the parameters are then left for run time. */
#define FORM_INLINE static inline __attribute__((always_inline))

FORM_INLINE struct layout_form layout_form_of_kind(enum layout kind, enum layout layout)
{
    struct layout_form form = layout_kind_forms[kind];
    if (form.has_parameters) {
        const uint32_t group = layout >> LAYOUT_GROUP_SHIFT & 7U;
        form.group_columns = group == LAYOUT_NARROW_GROUPS ? 16U : 32U << group;
        form.scale_type = (enum layout)(layout >> LAYOUT_SCALE_SHIFT & 3U);
        form.has_zeros = (layout >> LAYOUT_ZEROS_SHIFT & 1U) != 0;
    }
    return form;
}

FORM_INLINE struct layout_form layout_form_of(enum layout layout)
{
    return layout_form_of_kind(layout_kind(layout), layout);
}

FORM_INLINE uint32_t form_span_blocks(struct layout_form form)
{
    return (form.group_columns + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
}

FORM_INLINE uint32_t form_block_bytes(struct layout_form form)
{
    return (form.low_bits + form.high_bits) * PLANE_WORD_BYTES;
}

/* Of one group's scales. */
FORM_INLINE uint32_t form_scale_bytes(struct layout_form form)
{
    return form.scale_type == LAYOUT_F32 ? TILE_ROWS * 4 : TILE_ROWS * 2;
}

/* These three are offsets in a header. No layout has both mins and zeros. */
FORM_INLINE uint32_t form_mins_offset(struct layout_form form)
{
    return form_scale_bytes(form) * (form.group_columns == HALF_COLUMNS ? 2 : 1);
}

FORM_INLINE uint32_t form_zeros_offset(struct layout_form form)
{
    return form_mins_offset(form);
}

FORM_INLINE uint32_t form_subs_offset(struct layout_form form)
{
    return form_mins_offset(form) + (form.has_min || form.has_zeros ? ROW_PAIR_BYTES : 0);
}

/* The bytes of sub[] that each row has for each block. */
FORM_INLINE uint32_t form_sub_bytes(struct layout_form form)
{
    if (form.sub_columns == 0)
        return 0;
    return form.sub_columns == HALF_COLUMNS || form.has_min ? 2 : 1;
}

FORM_INLINE uint32_t form_header_bytes(struct layout_form form)
{
    if (form.low_bits > 8)
        return 0;
    return form_subs_offset(form) + form_sub_bytes(form) * form_span_blocks(form) * TILE_ROWS;
}

FORM_INLINE uint32_t form_span_bytes(struct layout_form form)
{
    return form_header_bytes(form) + form_span_blocks(form) * form_block_bytes(form);
}
