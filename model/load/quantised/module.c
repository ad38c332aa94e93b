/* module.c: see module.h. */
#include "model/load/quantised/module.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/file.h"
#include "base/macros.h"
#include "model/load/family.h"

#define EXPORT_AGAIN "; download or export the model again"

enum {
    MAX_ENDING = 64,
    WORD_BITS = 32,
};

bool name_ends_with(const char *name, const char *ending)
{
    const size_t length = strlen(name), ending_length = strlen(ending);
    return length >= ending_length && strcmp(name + length - ending_length, ending) == 0;
}

const struct stored_tensor *module_peek(const struct module *module, const char *ending)
{
    char name[MODULE_MAX_STEM + MAX_ENDING];
    snprintf(name, sizeof name, "%s%s", module->stem, ending);
    return checkpoint_find(module->checkpoint, name);
}

const struct stored_tensor *module_take(const struct module *module, const char *ending)
{
    const struct stored_tensor *part = module_peek(module, ending);
    if (part != NULL)
        module->claimed[part - module->checkpoint->tensors] = true;
    return part;
}

enum status module_need(const struct module *module, const char *ending,
                        const struct stored_tensor **out)
{
    *out = module_take(module, ending);
    if (*out != NULL)
        return STATUS_OK;
    return error_set(module->err, STATUS_INVALID,
                     "the checkpoint lacks the tensor %s%s, which its quantisation calls "
                     "for" EXPORT_AGAIN,
                     module->stem, ending);
}

enum status module_set_sizes(const struct module *module, uint64_t rows, uint64_t columns,
                             struct coded_matrix *matrix)
{
    if (rows == 0 || rows > CONFIG_MAX_VOCAB || columns == 0 || columns > CONFIG_MAX_MLP)
        return error_set(module->err, STATUS_INVALID,
                         "%s has %" PRIu64 " rows and %" PRIu64 " columns, but a quantised matrix "
                         "has from 1 to %d and to %d" EXPORT_AGAIN,
                         module->stem, rows, columns, CONFIG_MAX_VOCAB, CONFIG_MAX_MLP);
    matrix->rows = (uint32_t)rows;
    matrix->columns = (uint32_t)columns;
    return STATUS_OK;
}

enum status module_set_bits(const struct module *module, const struct stored_tensor *part,
                            uint64_t count, uint64_t words, struct coded_matrix *matrix)
{
    const bool is_four = words == DIV_UP(count * 4, WORD_BITS);
    matrix->kind = is_four ? LAYOUT_INT4 : LAYOUT_INT8;
    if (is_four || words == DIV_UP(count * 8, WORD_BITS))
        return STATUS_OK;
    return error_set(module->err, STATUS_UNSUPPORTED,
                     "the shape of %s gives a weight %.3g bits; only 4 and 8 are supported, so "
                     "choose another export of the model",
                     part->name, (double)words * WORD_BITS / (double)count);
}

static uint32_t blocks_in(uint32_t size, uint32_t block)
{
    return block != 0 ? DIV_UP(size, block) : 1;
}

/* 0 if it does not give that many scales. Of two that do, one that divides the matrix is meant. */
static int fit_of(struct scale_block block, uint64_t down, uint64_t across,
                  const struct coded_matrix *matrix)
{
    if (blocks_in(matrix->rows, block.rows) != down ||
        blocks_in(matrix->columns, block.columns) != across)
        return 0;
    return 1 + (block.rows == 0 || matrix->rows % block.rows == 0) +
           (block.columns == 0 || matrix->columns % block.columns == 0);
}

enum status module_set_block(const struct module *module, uint64_t down, uint64_t across,
                             struct coded_matrix *matrix)
{
    const struct quant_settings *settings = &module->settings;
    TRY(part_check_type(matrix->scales, NULL, module->err));
    matrix->scale_type = matrix->scales->layout;
    int best = 0;
    for (uint32_t i = 0; i < settings->block_count; i++) {
        const int fit = fit_of(settings->blocks[i], down, across, matrix);
        if (fit > best)
            matrix->block = settings->blocks[i];
        best = MAX_OF(best, fit);
    }
    if (best != 0)
        return STATUS_OK;
    /* A scale for each row, or for the whole, can mean only one thing. */
    matrix->block = (struct scale_block){.rows = down == matrix->rows};
    if (fit_of(matrix->block, down, across, matrix) != 0)
        return STATUS_OK;
    const struct scale_block block = settings->blocks[0];
    return error_set(module->err, STATUS_INVALID,
                     "the scales %s are not the %u by %u that the quantisation's block or group "
                     "size of [%u, %u] calls for",
                     matrix->scales->name, blocks_in(matrix->rows, block.rows),
                     blocks_in(matrix->columns, block.columns),
                     block.rows != 0 ? block.rows : matrix->rows,
                     block.columns != 0 ? block.columns : matrix->columns);
}

enum status part_check_type(const struct stored_tensor *part, const char *type, struct error *err)
{
    if (type == NULL ? part->read != NULL : strcmp(part->type, type) == 0)
        return STATUS_OK;
    return error_set(err, STATUS_UNSUPPORTED,
                     "the tensor %s has the type %s, where only %s is supported; choose another "
                     "export of the model",
                     part->name, part->type, type != NULL ? type : "F32, F16 or BF16");
}

enum status part_check(const struct stored_tensor *part, const char *type, uint64_t rows,
                       uint64_t columns, struct error *err)
{
    TRY(part_check_type(part, type, err));
    if (part->rank == 1U + (columns != 0) && part->shape[0] == rows && part->shape[1] == columns)
        return STATUS_OK;
    char second[32] = "";
    if (columns != 0)
        snprintf(second, sizeof second, ", %" PRIu64, columns);
    return error_set(err, STATUS_INVALID,
                     "the tensor %s lacks the shape [%" PRIu64 "%s], which the other parts of its "
                     "matrix call for" EXPORT_AGAIN,
                     part->name, rows, second);
}

enum status part_read_bytes(const struct stored_tensor *part, uint64_t first, size_t count,
                            void *out, struct error *err)
{
    return file_read_at(part->file->fd, part->file->path, part->offset_bytes + first, out, count,
                        err);
}
