/* bitsandbytes.c: int8 with a scale for each row, and 4-bit blocks that ignore the ends of rows. */
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "base/json.h"
#include "base/macros.h"
#include "kernels/codebooks.h"
#include "kernels/weight_group.h"
#include "model/load/quantised/module.h"

enum {
    MAX_STATE_BYTES = 4096,
    MAX_BLOCK_VALUES = 1 << 20,
    NESTED_LEVEL_COUNT = 256,
};

/* Versions before 0.43 could save rows in an order of one GPU generation. */
static enum status check_row_major(const struct module *module)
{
    const struct stored_tensor *format = module_take(module, ".weight_format");
    uint8_t code = 0;
    if (format != NULL && format->size_bytes == sizeof code)
        TRY(part_read_bytes(format, 0, sizeof code, &code, module->err));
    if (format == NULL || (format->size_bytes == sizeof code && code == 0))
        return STATUS_OK;
    return error_set(module->err, STATUS_UNSUPPORTED,
                     "%s is not 0, so the weights are in an order for one kind of GPU; save the "
                     "model again with a recent bitsandbytes",
                     format->name);
}

enum status bitsandbytes_int8_describe(struct module *module, struct coded_matrix *out)
{
    *out = (struct coded_matrix){
        .fetch = scaled_rows_fetch,
        .type = "bitsandbytes int8",
        .kind = LAYOUT_INT8,
        .scale_type = LAYOUT_F32,
        .block = {.rows = 1},
        .outputs_first = true,
        .factor = 1.0F / 127,
    };
    TRY(module_need(module, ".weight", &out->codes));
    TRY(module_need(module, ".SCB", &out->scales));
    TRY(module_set_sizes(module, out->codes->shape[0], out->codes->shape[1], out));
    TRY(part_check(out->codes, "I8", out->rows, out->columns, module->err));
    TRY(part_check(out->scales, NULL, out->rows, 0, module->err));
    return check_row_major(module);
}

static enum status check_levels(const struct coded_matrix *matrix, struct error *err)
{
    const struct stored_tensor *levels = matrix->flat.levels;
    float values[CODEBOOK_SIZE];
    TRY(levels->read(levels, 0, CODEBOOK_SIZE, values, err));
    for (size_t i = 0; i < CODEBOOK_SIZE; i++)
        if (values[i] != weight_group_codebook(matrix->kind)[i])
            return error_set(
                err, STATUS_UNSUPPORTED,
                "%s does not hold the levels of %s; choose another export of the model",
                levels->name, layout_name(matrix->kind));
    return STATUS_OK;
}

/* Scales that are themselves quantised, in blocks of their own. */
static enum status read_nested_scales(const struct coded_matrix *matrix, uint64_t first,
                                      size_t count, float *out, struct error *err)
{
    const struct stored_tensor *outer = matrix->flat.nested_scales;
    const uint32_t block = matrix->flat.nested_block_values;
    float levels[NESTED_LEVEL_COUNT];
    TRY(matrix->flat.nested_levels->read(matrix->flat.nested_levels, 0, COUNT_OF(levels), levels,
                                         err));
    for (const uint64_t end = first + count; first < end;) {
        uint8_t codes[NESTED_LEVEL_COUNT];
        float scale = 0;
        const size_t run = MIN_OF(MIN_OF(end - first, block - first % block), sizeof codes);
        TRY(part_read_bytes(matrix->scales, first, run, codes, err));
        TRY(outer->read(outer, first / block, 1, &scale, err));
        for (size_t i = 0; i < run; i++)
            *out++ = levels[codes[i]] * scale + matrix->flat.nested_offset;
        first += run;
    }
    return STATUS_OK;
}

static enum status fetch_scales(const struct coded_matrix *matrix, const struct coded_rows *rows,
                                struct error *err)
{
    const uint64_t per_block = matrix->flat.block_values / matrix->block.columns;
    const uint64_t first_group = rows->first * rows->group_count, first = first_group / per_block;
    const size_t group_count = (size_t)rows->count * rows->group_count;
    const size_t count = DIV_UP(first_group + group_count, per_block) - first;
    float *scales = rows->room;
    TRY(matrix->flat.nested_scales != NULL
            ? read_nested_scales(matrix, first, count, scales, err)
            : matrix->scales->read(matrix->scales, first, count, scales, err));
    for (size_t i = 0; i < group_count; i++)
        rows->scales[i] = scales[(first_group + i) / per_block - first];
    return STATUS_OK;
}

/* The high nibble comes first, and a row of an odd length may begin at a low one. */
static void unpack_row(const uint8_t *bytes, uint64_t first, uint32_t count, uint8_t *out)
{
    uint32_t k = 0;
    for (; first % 2 == 0 && k + 2 * sizeof(uint32_t) <= count; k += 2 * sizeof(uint32_t)) {
        uint32_t word = 0;
        memcpy(&word, bytes + (first + k) / 2, sizeof word);
        coded_unpack_word((word >> 4 & 0x0f0f0f0fU) | (word & 0x0f0f0f0fU) << 4, 4, out + k);
    }
    for (; k < count; k++)
        out[k] = bytes[(first + k) / 2] >> ((first + k) % 2 == 0 ? 4 : 0) & 15U;
}

static enum status fetch_4bit(const struct coded_matrix *matrix, const struct coded_rows *rows,
                              struct error *err)
{
    const uint64_t first = rows->first * matrix->columns;
    const uint64_t end = first + (uint64_t)rows->count * matrix->columns;
    TRY(check_levels(matrix, err));
    TRY(part_read_bytes(matrix->codes, first / 2, DIV_UP(end, 2) - first / 2, rows->room, err));
    for (size_t row = 0; row < rows->count; row++)
        unpack_row(rows->room, first % 2 + row * matrix->columns, matrix->columns,
                   rows->codes + row * rows->code_stride);
    return fetch_scales(matrix, rows, err);
}

static enum status get_block_values(const json_t *state, const char *key, uint32_t *out,
                                    struct error *err)
{
    int64_t count = 0;
    TRY(json_get_int(state, key, 0, 1, MAX_BLOCK_VALUES, &count, err));
    if (count == 0)
        return error_set(err, STATUS_INVALID, "\"%s\" is missing", key);
    *out = (uint32_t)count;
    return STATUS_OK;
}

static enum status parse_state(const struct module *module, const json_t *state,
                               struct coded_matrix *out)
{
    struct error *err = module->err;
    const json_t *shape = json_member(state, "shape");
    const char *type = NULL;
    TRY(json_get_text(state, "quant_type", "", &type, err));
    if (strcmp(type, layout_name(out->kind)) != 0)
        return error_set(err, STATUS_INVALID, "its \"quant_type\" is \"%.40s\", and not %s", type,
                         layout_name(out->kind));
    if (json_array_size(shape) != 2)
        return error_set(err, STATUS_INVALID, "its \"shape\" must be [rows, columns]");
    TRY(module_set_sizes(module, (uint64_t)json_integer_value(json_array_get(shape, 0)),
                         (uint64_t)json_integer_value(json_array_get(shape, 1)), out));
    TRY(get_block_values(state, "blocksize", &out->flat.block_values, err));
    if (out->flat.nested_scales == NULL)
        return STATUS_OK;
    double offset = 0;
    TRY(json_get_real(state, "nested_offset", NAN, &offset, err));
    if (!(fabs(offset) <= FLT_MAX))
        return error_set(err, STATUS_INVALID, "\"nested_offset\" is missing or too large");
    out->flat.nested_offset = (float)offset;
    return get_block_values(state, "nested_blocksize", &out->flat.nested_block_values, err);
}

static enum status read_state(const struct module *module, const struct stored_tensor *part,
                              struct coded_matrix *out)
{
    char text[MAX_STATE_BYTES];
    json_t *state = NULL;
    if (part->size_bytes > sizeof text)
        return error_set(module->err, STATUS_INVALID,
                         "the tensor %s has %" PRIu64 " bytes, and the limit is %d", part->name,
                         part->size_bytes, MAX_STATE_BYTES);
    TRY(part_read_bytes(part, 0, part->size_bytes, text, module->err));
    TRY(json_parse(part->name, text, part->size_bytes, &state, module->err));
    const enum status status = parse_state(module, state, out);
    json_decref(state);
    if (status != STATUS_OK)
        error_prefix(module->err, "the tensor %s", part->name);
    return status;
}

static enum status check_4bit_parts(const struct module *module, struct coded_matrix *out)
{
    const uint64_t count = (uint64_t)out->rows * out->columns;
    const uint64_t blocks = DIV_UP(count, out->flat.block_values);
    const struct stored_tensor *nested = out->flat.nested_scales;
    /* "quant_storage" gives the same bytes any type. */
    if (out->codes->size_bytes != DIV_UP(count, 2))
        return error_set(module->err, STATUS_INVALID,
                         "the tensor %s has %" PRIu64 " bytes, but its quant_state's shape of "
                         "[%u, %u] calls for %" PRIu64 "; download or export the model again",
                         out->codes->name, out->codes->size_bytes, out->rows, out->columns,
                         DIV_UP(count, 2));
    TRY(part_check(out->flat.levels, NULL, CODEBOOK_SIZE, 0, module->err));
    TRY(part_check(out->scales, nested != NULL ? "U8" : NULL, blocks, 0, module->err));
    if (nested == NULL)
        return STATUS_OK;
    TRY(part_check(nested, NULL, DIV_UP(blocks, out->flat.nested_block_values), 0, module->err));
    TRY(module_need(module, ".weight.nested_quant_map", &out->flat.nested_levels));
    return part_check(out->flat.nested_levels, NULL, NESTED_LEVEL_COUNT, 0, module->err);
}

static uint32_t common_divisor(uint32_t a, uint32_t b)
{
    while (b != 0) {
        const uint32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

enum status bitsandbytes_4bit_describe(struct module *module, struct coded_matrix *out)
{
    const struct stored_tensor *state = module_take(module, NF4_STATE_ENDING);
    *out = (struct coded_matrix){
        .fetch = fetch_4bit,
        .type = state != NULL ? "NF4" : "FP4",
        .kind = state != NULL ? LAYOUT_NF4 : LAYOUT_FP4,
        .scale_type = LAYOUT_F32,
        .outputs_first = true,
        .flat.nested_scales = module_take(module, ".weight.nested_absmax"),
    };
    if (state == NULL)
        TRY(module_need(module, FP4_STATE_ENDING, &state));
    TRY(module_need(module, ".weight", &out->codes));
    TRY(module_need(module, ".weight.absmax", &out->scales));
    TRY(module_need(module, ".weight.quant_map", &out->flat.levels));
    TRY(read_state(module, state, out));
    /* In every row, blocks begin and end at multiples of this. */
    out->block = (struct scale_block){1, common_divisor(out->columns, out->flat.block_values)};
    return check_4bit_parts(module, out);
}
