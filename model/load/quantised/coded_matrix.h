/* coded_matrix.h: a quantised matrix of any format, as codes with a scale and a zero for each
 * group.
 *
 * A format only fetches rows in that form. Floats and tiles are made from them here. */
#pragma once

#include <string.h>

#include "model/load/checkpoint.h"
#include "model/load/quantised/band_reader.h"

enum column_grouping {
    GROUPS_IN_ORDER,
    GROUPS_SHUFFLED, /* Act-order: sorting the columns makes them whole. */
    GROUPS_UNEVEN,
};

enum band_use {
    BAND_CODES,
    BAND_SCALES,
    BAND_ZEROS,
    BAND_USE_COUNT
};

/* At most TILE_ROWS consecutive rows, with their columns in the file's order. */
struct coded_rows {
    uint64_t first;
    uint32_t count;
    uint32_t code_stride; /* The columns, rounded up to whole blocks. */
    uint32_t group_count;
    uint8_t *codes; /* [count][code_stride]; integers are unsigned. */
    float *scales;  /* [count][group_count] */
    uint8_t *zeros; /* Likewise. They begin as the middle code. */
    void *room;     /* For 8 rows more than `count`, of codes or of scales. */
};

struct coded_matrix {
    enum status (*fetch)(const struct coded_matrix *matrix, const struct coded_rows *rows,
                         struct error *err);
    const char *type; /* Static, such as "GPTQ". */
    enum layout kind; /* INT4, INT8, FP8, NF4 or FP4. */
    enum layout scale_type;
    uint32_t stack; /* 0, unless it is a stack of so many matrices. */
    uint32_t rows, columns;
    struct scale_block block;
    enum column_grouping grouping;
    bool has_zeros;
    bool outputs_first; /* As in stored_tensor. */
    float factor;       /* Of each weight, after its scale; 0 for none. */
    /* Its stored tensors. All but the first two may be NULL. */
    const struct stored_tensor *codes, *scales, *zeros, *group_ids;
    union {
        struct {
            struct band_reader *const *bands;
            const struct stored_tensor *spare_bias; /* It must be zeros. */
            bool zeros_less_one;
        } transposed;
        struct {
            const struct stored_tensor *levels, *nested_scales, *nested_levels;
            uint32_t block_values, nested_block_values;
            float nested_offset;
        } flat;
    };
};

static inline uint32_t coded_bits(const struct coded_matrix *matrix)
{
    return matrix->kind == LAYOUT_INT8 || matrix->kind == LAYOUT_FP8 ? 8 : 4;
}

/* Of a row. */
uint32_t coded_group_count(const struct coded_matrix *matrix);

/* The layout with the largest groups that holds such weights exactly; F32 if no other does. */
enum layout coded_layout(const struct coded_matrix *matrix);

/* Reads group_ids to set `grouping`. STATUS_CORRUPT if one is out of range. */
enum status coded_find_grouping(struct coded_matrix *matrix, struct error *err);

/* Fills all but the name of a tensor of weights, which gets a copy of the matrix. */
enum status coded_present(const struct coded_matrix *matrix, struct stored_tensor *out,
                          struct error *err);

/* Spreads a word's codes of 4 or 8 bits over bytes, the lowest first. */
static inline void coded_unpack_word(uint32_t word, uint32_t bits, uint8_t *out)
{
    uint64_t spread = (word | (uint64_t)word << 16) & 0x0000ffff0000ffffU;
    spread = (spread | spread << 8) & 0x00ff00ff00ff00ffU;
    spread = (spread | spread << 4) & 0x0f0f0f0f0f0f0f0fU;
    if (bits == 4)
        memcpy(out, &spread, sizeof spread);
    else
        memcpy(out, &word, sizeof word);
}
