/* packed_values.c: see packed_values.h. */
#include "packed_values.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "support/suite.h"

float *read_whole_tensor(const struct stored_tensor *tensor, size_t *count)
{
    struct error err;
    *count = tensor->shape[0] * tensor->shape[1];
    float *values = malloc(*count * sizeof *values);
    for (size_t first = 0, piece = 1; first < *count; first += piece) {
        piece = MIN_OF(3 * piece + 2, *count - first);
        assert_ok(tensor->read(tensor, first, piece, values + first, &err), err);
    }
    for (size_t i = 0; i < *count; i++)
        values[i] += 0.0F;
    return values;
}

size_t check_packed_values(const struct stored_tensor *tensor, const float *values)
{
    struct error err;
    const uint32_t rows = (uint32_t)tensor->shape[0], columns = (uint32_t)tensor->shape[1];
    const size_t bytes = layout_matrix_bytes(tensor->layout, rows, columns);
    void *tiles = memset(aligned_alloc(MATRIX_ALIGNMENT, bytes), 0, bytes);
    uint32_t *order = tensor->column_order != NULL ? malloc(columns * sizeof *order) : NULL;
    const size_t order_bytes = order != NULL ? columns * sizeof *order : 0;
    float *row = malloc(columns * sizeof *row);
    for (uint32_t first = 0, run = 0; first < rows; first += run) {
        run = MIN_OF(3 * run + 1, rows - first);
        assert_ok(tensor->pack_rows(tensor, first, run, tiles, first, &err), err);
    }
    if (order != NULL)
        assert_ok(tensor->column_order(tensor, order, &err), err);
    /* bitsandbytes multiplies by a row's scale and then by 1/127, and a pack by their product. */
    const float slack = strcmp(tensor->type, "bitsandbytes int8") == 0 ? 2 * FLT_EPSILON : 0;
    const struct packed_matrix matrix = {tensor->layout, rows, columns, tiles, 0, order};
    size_t wrong = 0;
    for (uint32_t i = 0; i < rows; i++, values += columns) {
        layout_unpack_row(&matrix, i, row);
        for (uint32_t k = 0; k < columns; k++)
            wrong += !(fabsf(row[k] - values[k]) <= slack * fabsf(values[k]));
    }
    ck_assert_msg(wrong == 0, "%zu weights of %s changed", wrong, tensor->name);
    free(row);
    free(order);
    free(tiles);
    return bytes + order_bytes;
}
