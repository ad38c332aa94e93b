/* module.h: finds and checks the tensors that make one quantised matrix. Private to this folder. */
#pragma once

#include "model/load/quantised/coded_matrix.h"

#define NF4_STATE_ENDING ".weight.quant_state.bitsandbytes__nf4"
#define FP4_STATE_ENDING ".weight.quant_state.bitsandbytes__fp4"

enum {
    MODULE_MAX_STEM = 200
};

/* One walk over a checkpoint reuses it, with another stem for each matrix. */
struct module {
    const struct checkpoint *checkpoint;
    const struct model_config *config;
    struct quant_settings settings; /* The config's, unless the first matrix has belied them. */
    bool is_first;
    bool *claimed; /* For each tensor: that it is a part of some matrix. */
    struct band_reader *const *bands;
    char stem[MODULE_MAX_STEM + 1]; /* What the names of its parts begin with. */
    struct error *err;
};

/* Each describes a module's matrix in a zeroed *out. Where out->fetch stays NULL, there is none. */
typedef enum status module_reader(struct module *module, struct coded_matrix *out);
module_reader gptq_describe, awq_describe, packed_rows_describe, byte_rows_describe,
    bitsandbytes_int8_describe, bitsandbytes_4bit_describe;

/* The tensor with that name after the stem, or NULL. The other two claim it as well. */
const struct stored_tensor *module_peek(const struct module *module, const char *ending);
const struct stored_tensor *module_take(const struct module *module, const char *ending);
enum status module_need(const struct module *module, const char *ending,
                        const struct stored_tensor **out);

/* Sets the matrix's sizes, unless they are 0 or beyond the limits. */
enum status module_set_sizes(const struct module *module, uint64_t rows, uint64_t columns,
                             struct coded_matrix *matrix);
/* Sets INT4 or INT8, by the words that `count` codes take in that part. */
enum status module_set_bits(const struct module *module, const struct stored_tensor *part,
                            uint64_t count, uint64_t words, struct coded_matrix *matrix);
/* Sets the block that has so many scales down and across, and their type. */
enum status module_set_block(const struct module *module, uint64_t down, uint64_t across,
                             struct coded_matrix *matrix);

/* A NULL type stands for F32, F16 or BF16. With no columns, it is a vector. */
enum status part_check_type(const struct stored_tensor *part, const char *type, struct error *err);
enum status part_check(const struct stored_tensor *part, const char *type, uint64_t rows,
                       uint64_t columns, struct error *err);
enum status part_read_bytes(const struct stored_tensor *part, uint64_t first, size_t count,
                            void *out, struct error *err);

bool name_ends_with(const char *name, const char *ending);

/* The `fetch` of a matrix whose codes and scales are both [outputs, inputs]. */
enum status scaled_rows_fetch(const struct coded_matrix *matrix, const struct coded_rows *rows,
                              struct error *err);
