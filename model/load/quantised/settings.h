/* settings.h: what a "quantization_config" says of a safetensors checkpoint's tensors. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

struct json_t;

enum {
    QUANT_MAX_BLOCKS = 8
};

enum quant_method {
    QUANT_NONE,
    QUANT_FP8,
    QUANT_GPTQ,
    QUANT_AWQ,
    QUANT_COMPRESSED_TENSORS,
    QUANT_BITSANDBYTES,
};

/* The weights that share a scale; 0 stands for all the rows, or all the columns. */
struct scale_block {
    uint32_t rows, columns;
};

/* Plain data. Which matrices are quantised, and in how many bits, their tensors show. */
struct quant_settings {
    enum quant_method method;
    const char *side_file; /* Static; where they stand, unless in config.json. */
    struct scale_block blocks[QUANT_MAX_BLOCKS]; /* Each that some matrix may have. */
    uint32_t block_count;
    bool zeros_less_one; /* These two are of GPTQ. */
    bool symmetric;      /* Of every matrix. */
    bool act_order;      /* Of any matrix. */
};

/* The files that older tools keep their settings in. Ends with NULL. */
extern const char *const quant_side_files[];

/* The settings in a config.json, borrowed; or NULL. */
const struct json_t *quant_settings_in_config(const struct json_t *config);

/* Reads them, or a side file's. STATUS_UNSUPPORTED names what no reader here can decode. */
enum status quant_settings_read(const struct json_t *json, struct quant_settings *out,
                                struct error *err);

/* Reads the block of a GPTQ or AWQ object, or of compressed-tensors' "weights". */
enum status quant_block_read(const struct json_t *json, uint32_t default_columns,
                             struct scale_block *out, struct error *err);
