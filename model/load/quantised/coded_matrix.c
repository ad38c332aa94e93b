/* coded_matrix.c: see coded_matrix.h. */
#include "model/load/quantised/coded_matrix.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "kernels/fp8.h"
#include "kernels/weight_group.h"
#include "model/load/quantised/module.h"
#include "model/share.h"

enum {
    SPARE_ROOM_ROWS = 8, /* A word has at most as many rows, and a slice may begin inside one. */
};

/* What one call needs, in one allocation that starts at rows.room. */
struct workspace {
    const struct coded_matrix *matrix;
    struct coded_rows rows;
    uint32_t *group_ids; /* Of each column; only read unless the groups are in order. */
    uint32_t *order;     /* Of shuffled columns. */
    uint32_t *tallies;   /* One for each group. */
};

static uint32_t group_width(const struct coded_matrix *matrix)
{
    return matrix->block.columns != 0 ? matrix->block.columns : matrix->columns;
}

uint32_t coded_group_count(const struct coded_matrix *matrix)
{
    return DIV_UP(matrix->columns, group_width(matrix));
}

enum layout coded_layout(const struct coded_matrix *matrix)
{
    const bool is_integer = matrix->kind == LAYOUT_INT4 || matrix->kind == LAYOUT_INT8;
    const uint32_t narrowest = is_integer ? MIN_GROUP_COLUMNS : BLOCK_COLUMNS;
    uint32_t width = MAX_GROUP_COLUMNS;
    while (matrix->block.columns % width != 0)
        width /= 2;
    if (width < narrowest && matrix->block.columns >= matrix->columns)
        width = MAX_GROUP_COLUMNS;
    if (width < narrowest || matrix->grouping == GROUPS_UNEVEN)
        return LAYOUT_F32;
    return layout_with(matrix->kind,
                       (struct layout_parameters){width, matrix->scale_type, matrix->has_zeros});
}

static enum status workspace_open(struct workspace *space, const struct coded_matrix *matrix,
                                  uint64_t row_count, struct error *err)
{
    const size_t rows = MIN_OF(row_count, TILE_ROWS), groups = coded_group_count(matrix);
    const size_t stride = ROUND_UP((size_t)matrix->columns, BLOCK_COLUMNS);
    const size_t room_words = (rows + SPARE_ROOM_ROWS) * MAX_OF(stride / sizeof(uint32_t), groups);
    const size_t words = room_words + 2 * stride + groups + rows * groups;
    uint32_t *memory = malloc(words * sizeof *memory + rows * (stride + groups));
    if (memory == NULL)
        return error_no_memory(err);
    *space = (struct workspace){
        .matrix = matrix,
        .rows = {.code_stride = (uint32_t)stride, .group_count = (uint32_t)groups, .room = memory},
        .group_ids = memory + room_words,
        .order = memory + room_words + stride,
        .tallies = memory + room_words + 2 * stride,
    };
    space->rows.scales = (float *)(space->tallies + groups);
    space->rows.codes = (uint8_t *)(memory + words);
    space->rows.zeros = space->rows.codes + rows * stride;
    return STATUS_OK;
}

/* Fills group_ids, and `order` if they are shuffled. */
static enum status survey_groups(const struct workspace *space, enum column_grouping *out,
                                 struct error *err)
{
    const struct coded_matrix *matrix = space->matrix;
    const uint32_t width = group_width(matrix), groups = space->rows.group_count;
    TRY(part_read_bytes(matrix->group_ids, 0, matrix->columns * sizeof(uint32_t), space->group_ids,
                        err));
    memset(space->tallies, 0, groups * sizeof *space->tallies);
    *out = GROUPS_IN_ORDER;
    for (uint32_t column = 0; column < matrix->columns; column++) {
        const uint32_t id = space->group_ids[column];
        if (id >= groups)
            return error_set(err, STATUS_CORRUPT,
                             "%s is damaged: %s puts the column %u in the group %d, but there are "
                             "%u groups; download or export the model again",
                             matrix->group_ids->file->path, matrix->group_ids->name, column,
                             (int32_t)id, groups);
        const uint32_t place = id * width + space->tallies[id]++;
        if (space->tallies[id] > width || place >= matrix->columns)
            *out = GROUPS_UNEVEN;
        else
            space->order[place] = column;
        if (place != column && *out == GROUPS_IN_ORDER)
            *out = GROUPS_SHUFFLED;
    }
    return STATUS_OK;
}

enum status coded_find_grouping(struct coded_matrix *matrix, struct error *err)
{
    struct workspace space;
    TRY(workspace_open(&space, matrix, 0, err));
    const enum status status = survey_groups(&space, &matrix->grouping, err);
    free(space.rows.room);
    return status;
}

/* Opening a checkpoint takes the settings' word that groups are in order, so check it here. */
static enum status load_groups(const struct workspace *space, struct error *err)
{
    const struct coded_matrix *matrix = space->matrix;
    enum column_grouping grouping = GROUPS_IN_ORDER;
    if (matrix->group_ids != NULL)
        TRY(survey_groups(space, &grouping, err));
    if (matrix->group_ids == NULL || grouping == matrix->grouping)
        return STATUS_OK;
    return error_set(err, STATUS_INVALID,
                     "%s reorders the columns, which the quantisation's settings deny; set "
                     "\"desc_act\" to true",
                     matrix->group_ids->name);
}

static enum status fetch(struct workspace *space, uint64_t first, uint64_t end, struct error *err)
{
    struct coded_rows *rows = &space->rows;
    rows->first = first;
    rows->count = (uint32_t)MIN_OF(end - first, TILE_ROWS);
    memset(rows->zeros, 1 << (coded_bits(space->matrix) - 1),
           (size_t)rows->count * rows->group_count);
    return space->matrix->fetch(space->matrix, rows, err);
}

/* Columns that have one scale and zero. */
static void decode_run(enum layout kind, const uint8_t *codes, uint32_t count, float scale,
                       int zero, float *out)
{
    const float *levels = weight_group_codebook(kind);
    if (levels != NULL)
        for (uint32_t i = 0; i < count; i++)
            out[i] = levels[codes[i]] * scale;
    else if (kind == LAYOUT_FP8)
        for (uint32_t i = 0; i < count; i++)
            out[i] = fp8_is_nan(codes[i]) ? NAN : fp8_to_float(codes[i]) * scale;
    else
        for (uint32_t i = 0; i < count; i++)
            out[i] = (float)(codes[i] - zero) * scale;
}

static void decode_row(const struct workspace *space, uint32_t row, struct range columns,
                       float *out)
{
    const struct coded_matrix *matrix = space->matrix;
    const struct coded_rows *rows = &space->rows;
    const uint8_t *codes = rows->codes + (size_t)row * rows->code_stride;
    const float *scales = rows->scales + (size_t)row * rows->group_count;
    const uint8_t *zeros = rows->zeros + (size_t)row * rows->group_count;
    const uint32_t width = group_width(matrix);
    if (matrix->grouping != GROUPS_IN_ORDER) { /* Only integers can be. */
        for (uint32_t k = columns.begin; k < columns.end; k++)
            *out++ = (float)(codes[k] - zeros[space->group_ids[k]]) * scales[space->group_ids[k]];
        return;
    }
    for (uint32_t k = columns.begin, group = k / width; k < columns.end; group++) {
        const uint32_t count = MIN_OF(columns.end, (group + 1) * width) - k;
        decode_run(matrix->kind, codes + k, count, scales[group], zeros[group], out);
        for (uint32_t i = 0; matrix->factor != 0 && i < count; i++)
            out[i] *= matrix->factor;
        out += count;
        k += count;
    }
}

static enum status decode(struct workspace *space, uint64_t first, uint64_t end, float *out,
                          struct error *err)
{
    const uint64_t columns = space->matrix->columns;
    TRY(load_groups(space, err));
    while (first < end) {
        TRY(fetch(space, first / columns, DIV_UP(end, columns), err));
        for (uint32_t row = 0; row < space->rows.count; row++) {
            const uint32_t begin = (uint32_t)(first % columns);
            const uint32_t count = (uint32_t)MIN_OF(columns - begin, end - first);
            decode_row(space, row, (struct range){begin, begin + count}, out);
            out += count;
            first += count;
        }
    }
    return STATUS_OK;
}

static enum status read_values(const struct stored_tensor *tensor, uint64_t first, size_t count,
                               float *out, struct error *err)
{
    const struct coded_matrix *matrix = tensor->details;
    struct workspace space;
    TRY(workspace_open(&space, matrix,
                       DIV_UP(first + count, matrix->columns) - first / matrix->columns, err));
    const enum status status = decode(&space, first, first + count, out, err);
    free(space.rows.room);
    return status;
}

static bool store_row(const struct workspace *space, enum layout layout, uint32_t row, void *tile,
                      uint32_t tile_row)
{
    const struct coded_matrix *matrix = space->matrix;
    const struct coded_rows *rows = &space->rows;
    const uint8_t *codes = rows->codes + (size_t)row * rows->code_stride;
    const uint32_t width = layout_group_columns(layout);
    const float factor = matrix->factor != 0 ? matrix->factor : 1;
    struct weight_group group = {0};
    bool valid = true;
    for (uint32_t first = 0, index = 0; first < matrix->columns; first += width, index++) {
        const size_t source = (size_t)row * rows->group_count + first / group_width(matrix);
        const uint32_t count = MIN_OF(width, matrix->columns - first);
        group.scale = rows->scales[source] * factor;
        group.zero = rows->zeros[source];
        if (matrix->grouping == GROUPS_IN_ORDER)
            memcpy(group.codes, codes + first, count);
        else
            for (uint32_t k = 0; k < count; k++)
                group.codes[k] = codes[space->order[first + k]];
        valid &= weight_group_store(layout, &group, tile, matrix->columns, tile_row, index);
    }
    return valid;
}

static enum status store(struct workspace *space, const struct stored_tensor *tensor,
                         uint64_t first, uint64_t end, uint8_t *tiles, uint32_t at,
                         struct error *err)
{
    const size_t tile_bytes = layout_tile_bytes(tensor->layout, space->matrix->columns);
    TRY(load_groups(space, err));
    for (; first < end; first += space->rows.count) {
        TRY(fetch(space, first, end, err));
        for (uint32_t row = 0; row < space->rows.count; row++, at++)
            if (!store_row(space, tensor->layout, row, tiles + at / TILE_ROWS * tile_bytes,
                           at % TILE_ROWS))
                return error_set(err, STATUS_CORRUPT,
                                 "%s is damaged: the tensor %s holds a NaN or an infinity",
                                 tensor->file->path, tensor->name);
    }
    return STATUS_OK;
}

static enum status pack_rows(const struct stored_tensor *tensor, uint64_t first, uint32_t count,
                             void *tiles, uint32_t at, struct error *err)
{
    struct workspace space;
    TRY(workspace_open(&space, tensor->details, count, err));
    const enum status status = store(&space, tensor, first, first + count, tiles, at, err);
    free(space.rows.room);
    return status;
}

static enum status write_order(const struct stored_tensor *tensor, uint32_t *out, struct error *err)
{
    struct workspace space;
    TRY(workspace_open(&space, tensor->details, 0, err));
    const enum status status = load_groups(&space, err);
    if (status == STATUS_OK)
        memcpy(out, space.order, space.matrix->columns * sizeof *out);
    free(space.rows.room);
    return status;
}

enum status coded_present(const struct coded_matrix *matrix, struct stored_tensor *out,
                          struct error *err)
{
    struct coded_matrix *copy = malloc(sizeof *copy);
    if (copy == NULL)
        return error_no_memory(err);
    *copy = *matrix;
    const enum layout layout = coded_layout(matrix);
    const bool packs = !layout_is_float(layout);
    *out = (struct stored_tensor){
        .type = matrix->type,
        .layout = layout,
        .file = matrix->codes->file,
        .offset_bytes = matrix->codes->offset_bytes,
        .size_bytes = matrix->codes->size_bytes,
        .read = read_values,
        .pack_rows = packs ? pack_rows : NULL,
        .column_order = packs && matrix->grouping == GROUPS_SHUFFLED ? write_order : NULL,
        .outputs_first = matrix->outputs_first,
        .details = copy,
    };
    if (matrix->stack != 0)
        out->shape[out->rank++] = matrix->stack;
    out->shape[out->rank++] = matrix->rows;
    out->shape[out->rank++] = matrix->columns;
    return STATUS_OK;
}
