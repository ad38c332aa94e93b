/* ggml_type.h: the types of GGUF's tensors, and the blocks that the quantised ones are made of. */
#pragma once

#include "kernels/weight_group.h"

struct ggml_type {
    const char *name; /* Such as "Q4_K". */
    uint32_t number;  /* As files have it. */
    /* These three are for supported types; others have zeros. A row is a whole number of blocks. */
    uint32_t block_values, block_bytes;
    enum layout layout; /* Holds its values exactly. A quantised block is one group of it. */
};

enum {
    GGML_MAX_BLOCK_BYTES = 210
};

#define GGML_SUPPORTED_TYPES \
    "F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K, IQ4_NL and IQ4_XS"

const struct ggml_type *ggml_type_numbered(uint32_t number); /* NULL if it has not even a name. */
const struct ggml_type *ggml_type_of_layout(enum layout layout); /* NULL if GGUF has none. */

/* For a supported type, and a whole number of its blocks. */
static inline uint64_t ggml_bytes(const struct ggml_type *type, uint64_t values)
{
    return values / type->block_values * type->block_bytes;
}

/* For a quantised type; the block need not be aligned. Encoding rounds the two scales to F16, and
 * gives back a decoded block byte for byte. */
void ggml_block_decode(const struct ggml_type *type, const uint8_t *block,
                       struct weight_group *out);
void ggml_block_encode(const struct ggml_type *type, const struct weight_group *group,
                       uint8_t *block);

/* For any supported type: writes the values of `count` blocks. */
void ggml_block_values(const struct ggml_type *type, const uint8_t *blocks, size_t count,
                       float *out);
