/* scaled_rows.c: compressed-tensors and FP8, whose codes and scales are [outputs, inputs]. */
#include "base/macros.h"
#include "model/load/quantised/module.h"

enum {
    WORD_BITS = 32,
    MAX_STACK = 1 << 16,
};

/* Each matrix of a stack starts new blocks. */
static uint64_t scale_row_of(const struct coded_matrix *matrix, uint64_t row)
{
    const uint32_t height = matrix->block.rows != 0 ? matrix->block.rows : matrix->rows;
    return row / matrix->rows * DIV_UP(matrix->rows, height) + row % matrix->rows / height;
}

/* Reads scales, or zeros of a byte each, and repeats them for each row of their blocks. */
static enum status fetch_factors(const struct coded_matrix *matrix, const struct coded_rows *rows,
                                 const struct stored_tensor *part, void *out, struct error *err)
{
    const uint64_t first = scale_row_of(matrix, rows->first), groups = rows->group_count;
    const size_t count = (scale_row_of(matrix, rows->first + rows->count - 1) + 1 - first) * groups;
    const size_t row_bytes = groups * (part->read != NULL ? sizeof(float) : 1);
    TRY(part->read != NULL ? part->read(part, first * groups, count, rows->room, err)
                           : part_read_bytes(part, first * groups, count, rows->room, err));
    for (uint32_t row = 0; row < rows->count; row++)
        memcpy((char *)out + row * row_bytes,
               (char *)rows->room + (scale_row_of(matrix, rows->first + row) - first) * row_bytes,
               row_bytes);
    return STATUS_OK;
}

/* Unlike the codes, they are packed along the outputs. */
static enum status fetch_packed_zeros(const struct coded_matrix *matrix,
                                      const struct coded_rows *rows, struct error *err)
{
    const uint32_t bits = coded_bits(matrix), per_word = WORD_BITS / bits;
    const uint64_t first = rows->first / per_word, end = rows->first + rows->count;
    const size_t row_bytes = rows->group_count * sizeof(uint32_t);
    TRY(part_read_bytes(matrix->zeros, first * row_bytes,
                        (DIV_UP(end, per_word) - first) * row_bytes, rows->room, err));
    uint8_t *out = rows->zeros;
    for (uint64_t row = rows->first; row < end; row++) {
        const uint32_t *words =
            (uint32_t *)rows->room + (row / per_word - first) * rows->group_count;
        for (uint32_t group = 0; group < rows->group_count; group++)
            *out++ = (uint8_t)(words[group] >> row % per_word * bits & ((1U << bits) - 1));
    }
    return STATUS_OK;
}

static enum status fetch_zeros(const struct coded_matrix *matrix, const struct coded_rows *rows,
                               struct error *err)
{
    if (strcmp(matrix->zeros->type, "I32") == 0)
        return fetch_packed_zeros(matrix, rows, err);
    TRY(fetch_factors(matrix, rows, matrix->zeros, rows->zeros, err));
    const uint32_t middle = 1U << (coded_bits(matrix) - 1);
    for (size_t i = 0; i < (size_t)rows->count * rows->group_count; i++) {
        rows->zeros[i] = (uint8_t)(rows->zeros[i] + middle);
        if (rows->zeros[i] >= 2 * middle)
            return error_set(err, STATUS_CORRUPT,
                             "%s is damaged: %s holds a zero point that 4 bits cannot",
                             matrix->zeros->file->path, matrix->zeros->name);
    }
    return STATUS_OK;
}

static void unpack_row(const struct coded_matrix *matrix, const uint8_t *bytes, size_t size,
                       uint8_t *out)
{
    if (matrix->kind == LAYOUT_INT4) {
        for (size_t i = 0; i < size / sizeof(uint32_t); i++)
            coded_unpack_word(((const uint32_t *)bytes)[i], 4, out + 2 * sizeof(uint32_t) * i);
        return;
    }
    memcpy(out, bytes, size);
    if (strcmp(matrix->codes->type, "I8") != 0)
        return;
    for (uint8_t *block = out; block < out + size; block += BLOCK_COLUMNS)
        for (size_t k = 0; k < BLOCK_COLUMNS; k++)
            block[k] ^= 0x80U;
}

enum status scaled_rows_fetch(const struct coded_matrix *matrix, const struct coded_rows *rows,
                              struct error *err)
{
    const size_t row_bytes = matrix->codes->size_bytes / matrix->rows / MAX_OF(matrix->stack, 1);
    TRY(part_read_bytes(matrix->codes, rows->first * row_bytes, rows->count * row_bytes, rows->room,
                        err));
    for (size_t row = 0; row < rows->count; row++)
        unpack_row(matrix, (uint8_t *)rows->room + row * row_bytes, row_bytes,
                   rows->codes + row * rows->code_stride);
    if (matrix->has_zeros)
        TRY(fetch_zeros(matrix, rows, err));
    return fetch_factors(matrix, rows, matrix->scales, rows->scales, err);
}

/* One scale for a row or for the whole may lack the dimensions of size 1. */
static enum status set_block(const struct module *module, struct coded_matrix *out)
{
    const struct stored_tensor *scales = out->scales;
    const uint32_t stacked = out->stack != 0;
    if (scales->rank < stacked || scales->rank > stacked + 2 ||
        (stacked && scales->shape[0] != out->stack))
        return module_set_block(module, 0, 0, out);
    return module_set_block(module, scales->rank > stacked ? scales->shape[stacked] : 1,
                            scales->rank > stacked + 1 ? scales->shape[stacked + 1] : 1, out);
}

static enum status take_zeros(const struct module *module, const char *ending,
                              struct coded_matrix *out)
{
    out->zeros = module_take(module, ending);
    out->has_zeros = out->zeros != NULL && out->kind != LAYOUT_FP8; /* Old FP8 has spare ones. */
    if (!out->has_zeros)
        return STATUS_OK;
    if (strcmp(out->zeros->type, "I32") == 0 && out->stack == 0)
        return part_check(out->zeros, "I32", DIV_UP(out->rows * coded_bits(out), WORD_BITS),
                          coded_group_count(out), module->err);
    TRY(part_check_type(out->zeros, "I8", module->err));
    if (out->zeros->size_bytes * (out->scale_type == LAYOUT_F32 ? 4 : 2) == out->scales->size_bytes)
        return STATUS_OK;
    return error_set(module->err, STATUS_INVALID,
                     "the tensor %s must have the shape of %s; download or export the model again",
                     out->zeros->name, out->scales->name);
}

/* A model that was prepared for act-order, but not calibrated, has -1 throughout. */
static enum status take_group_ids(const struct module *module, const char *ending,
                                  struct coded_matrix *out)
{
    const struct stored_tensor *ids = module_take(module, ending);
    int32_t first = 0;
    if (ids == NULL)
        return STATUS_OK;
    TRY(part_check(ids, "I32", out->columns, 0, module->err));
    TRY(part_read_bytes(ids, 0, sizeof first, &first, module->err));
    if (first == -1)
        return STATUS_OK;
    out->group_ids = ids;
    return coded_find_grouping(out, module->err);
}

enum status packed_rows_describe(struct module *module, struct coded_matrix *out)
{
    const struct stored_tensor *shape = NULL;
    uint64_t sizes[2];
    *out = (struct coded_matrix){.fetch = scaled_rows_fetch, .type = "pack-quantized"};
    TRY(module_need(module, ".weight_packed", &out->codes));
    TRY(module_need(module, ".weight_scale", &out->scales));
    TRY(module_need(module, ".weight_shape", &shape));
    const bool is_narrow = strcmp(shape->type, "I32") == 0;
    TRY(part_check(shape, is_narrow ? "I32" : "I64", COUNT_OF(sizes), 0, module->err));
    TRY(part_read_bytes(shape, 0, shape->size_bytes, sizes, module->err));
    TRY(module_set_sizes(module, is_narrow ? (uint32_t)sizes[0] : sizes[0],
                         is_narrow ? sizes[0] >> WORD_BITS : sizes[1], out));
    TRY(module_set_bits(module, out->codes, out->columns, out->codes->shape[1], out));
    TRY(part_check(out->codes, "I32", out->rows, out->codes->shape[1], module->err));
    TRY(set_block(module, out));
    TRY(take_zeros(module, ".weight_zero_point", out));
    return take_group_ids(module, ".weight_g_idx", out);
}

enum status byte_rows_describe(struct module *module, struct coded_matrix *out)
{
    const struct stored_tensor *codes = module_peek(module, "");
    if (codes == NULL || codes->rank < 2 || codes->rank > 3 || codes->size_bytes == 0 ||
        (codes->rank == 3 && codes->shape[0] > MAX_STACK))
        return STATUS_OK;
    const bool is_fp8 = strcmp(codes->type, "F8_E4M3") == 0;
    if (!is_fp8 && strcmp(codes->type, "I8") != 0)
        return STATUS_OK;
    *out = (struct coded_matrix){
        .fetch = scaled_rows_fetch,
        .type = codes->type,
        .kind = is_fp8 ? LAYOUT_FP8 : LAYOUT_INT8,
        .stack = codes->rank == 3 ? (uint32_t)codes->shape[0] : 0,
        .codes = module_take(module, ""),
        .scales = module_take(module, "_scale_inv"), /* Despite its name, it multiplies. */
    };
    if (out->scales == NULL)
        TRY(module_need(module, "_scale", &out->scales));
    TRY(module_set_sizes(module, codes->shape[codes->rank - 2], codes->shape[codes->rank - 1],
                         out));
    TRY(set_block(module, out));
    TRY(take_zeros(module, "_zero_point", out));
    /* Such a config does not tell the scales' type, and a pack's size must follow from it alone. */
    if (module->settings.method == QUANT_FP8)
        out->scale_type = LAYOUT_F32;
    return is_fp8 ? STATUS_OK : take_group_ids(module, "_g_idx", out);
}
