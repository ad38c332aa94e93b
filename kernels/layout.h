/* layout.h: the ways that a weight matrix can lie in memory, the same for every ISA and shard plan.
 *
 * A matrix of `rows` outputs by `columns` inputs is padded to multiples of 32 both ways, and the
 * padding rows are zeros. It is a sequence of tiles of 32 rows; a tile is a sequence of blocks of
 * 32 columns. layout_form.h has the bytes, and weight_group.h the values of quantised layouts. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    LAYOUT_VERSION = 1, /* Raised when any layout or quantiser changes, so packs are rebuilt. */
    TILE_ROWS = 32,
    BLOCK_COLUMNS = 32,
    BLOCK_SCALE_BYTES = TILE_ROWS * 2,
    FP8_SCALE_BYTES = TILE_ROWS * 4,
    MATRIX_ALIGNMENT = 64,
    MIN_GROUP_COLUMNS = 16,
    MAX_GROUP_COLUMNS = 256,
    LAYOUT_KIND_BITS = 8,
};

/* A layout is one of these kinds, to which layout_with() may have added parameters. So index a
 * table, or switch, by layout_kind(). */
enum layout {
    LAYOUT_F32,
    LAYOUT_F16,
    LAYOUT_BF16,
    LAYOUT_Q8,
    LAYOUT_Q4,
    LAYOUT_FP8, /* Has parameters. No choice of --quant: Q8 is smaller and finer. */

    /* These hold the values of GGUF's types, as Q8 and Q4 do those of Q8_0 and Q4_0. */
    LAYOUT_Q4_1,
    LAYOUT_Q5_0,
    LAYOUT_Q5_1,
    LAYOUT_Q2_K,
    LAYOUT_Q3_K,
    LAYOUT_Q4_K,
    LAYOUT_Q5_K,
    LAYOUT_Q6_K,
    LAYOUT_IQ4_NL,
    LAYOUT_IQ4_XS,

    /* These have parameters, and hold GPTQ, AWQ, compressed-tensors and bitsandbytes. */
    LAYOUT_INT4,
    LAYOUT_INT8,
    LAYOUT_NF4,
    LAYOUT_FP4,

    LAYOUT_COUNT,           /* Of kinds. */
    LAYOUT_LARGEST = 0xffff /* Makes room for the parameters. */
};

enum {
    LAYOUT_SAMPLE_COUNT = LAYOUT_COUNT + 8,
};

/* A kind alone has groups of 32, F32 scales and no zeros. */
struct layout_parameters {
    uint32_t group_columns; /* A power of two up to 256; from 16 for INT4 and INT8, else 32. */
    enum layout scale_type; /* F32, F16 or BF16. */
    bool zeros;             /* Each group has a zero point. For INT4 and INT8 alone. */
};

/* A packed matrix in host memory, which it does not own; or some consecutive tiles of one. */
struct packed_matrix {
    enum layout layout;
    uint32_t rows;
    uint32_t columns;
    const void *data;   /* Aligned to MATRIX_ALIGNMENT. */
    uint32_t first_row; /* Of the whole matrix, a multiple of 32. `rows` counts from it. */
    /* Unless NULL, a permutation: packed column k multiplies input column_order[k]. Act-order
     * checkpoints need it, to bring each group's columns together. No embedding has one. */
    const uint32_t *column_order;
};

static inline enum layout layout_kind(enum layout layout)
{
    return (enum layout)(layout & ((1U << LAYOUT_KIND_BITS) - 1));
}

static inline bool layout_is_float(enum layout layout)
{
    return layout <= LAYOUT_BF16;
}

bool layout_has_parameters(enum layout layout);
enum layout layout_with(enum layout kind, struct layout_parameters parameters);

/* Each kind, and then a choice of parameters that takes every path of a kernel; for checks. */
enum layout layout_sample(uint32_t index);

/* Of the kind, such as "bf16", "q8_0", "q4_k" or "int4". Parsing ignores letter case. */
const char *layout_name(enum layout layout);
bool layout_parse(const char *name, enum layout *out);

/* Whether a CPU multiplies it in integers, by quantised inputs. */
bool layout_is_integer(enum layout layout);
/* The columns of a row that share a scale, and make one weight_group. 32 for floats. */
uint32_t layout_group_columns(enum layout layout);

size_t layout_tile_bytes(enum layout layout, uint32_t columns);
size_t layout_matrix_bytes(enum layout layout, uint32_t rows, uint32_t columns);

/* Packs row_count (1 to 32) rows of `columns` floats, row after row, into one tile. Values that
 * a layout without scales can hold are kept exactly; others are rounded by weight_group_round().
 * Returns false if a value is not finite, or too large for the layout. */
bool layout_pack_tile(enum layout layout, const float *rows, uint32_t row_count, uint32_t columns,
                      void *tile);

/* Writes the matrix->columns weights of one row, in the inputs' order. The row is numbered as in
 * the whole matrix. */
void layout_unpack_row(const struct packed_matrix *matrix, uint32_t row, float *out);
/* Writes the weights of one row of a tile, in the packed order, from the start of a group on. */
void layout_unpack_columns(enum layout layout, const void *tile, uint32_t row, uint32_t first,
                           uint32_t count, float *out);
