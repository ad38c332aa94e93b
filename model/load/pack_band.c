/* pack_band.c: see pack_band.h. */
#include "model/load/pack_band.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "model/quantise/rounding.h"

enum {
    TRANSPOSED_BAND_ROWS = 8 * TILE_ROWS, /* Each column is one read, so take many rows at once. */
    NORM_ROWS = 2, /* After the band in its scratch: the weight and the bias of its input norm. */
};

/* Rows of an entry that follow each other in its source too. */
struct stretch {
    uint64_t run_start; /* The source's row at which their run begins. */
    uint32_t offset;    /* In the run. */
    uint32_t rows;
};

uint32_t pack_band_rows(const struct pack_entry *entry)
{
    return entry->transposed ? TRANSPOSED_BAND_ROWS : TILE_ROWS;
}

size_t pack_band_scratch_floats(const struct pack_entry *entry)
{
    return ((size_t)pack_band_rows(entry) + NORM_ROWS) * ROUND_UP(entry->columns, BLOCK_COLUMNS);
}

/* From `row` on, and not beyond `end`. */
static struct stretch stretch_at(const struct pack_entry *entry, uint32_t row, uint32_t end)
{
    const uint32_t whole_row = entry->skipped_rows + row;
    if (entry->run_rows == 0)
        return (struct stretch){0, entry->first_row + whole_row, end - row};
    const uint64_t run_start = (uint64_t)(whole_row / entry->run_rows) * entry->run_stride;
    const uint32_t place = whole_row % entry->run_rows;
    const uint32_t half = entry->run_rows / 2;
    if (entry->interleaved)
        return (struct stretch){run_start, entry->first_row + place % half * 2 + place / half, 1};
    return (struct stretch){run_start, entry->first_row + place,
                            MIN_OF(end - row, entry->run_rows - place)};
}

static enum status read_stretch(const struct pack_entry *entry, struct stretch stretch, float *out,
                                struct error *err)
{
    const struct stored_tensor *source = entry->source;
    if (!entry->transposed)
        return source->read(source, (stretch.run_start + stretch.offset) * entry->columns,
                            (size_t)stretch.rows * entry->columns, out, err);
    float strip[TRANSPOSED_BAND_ROWS];
    for (uint32_t column = 0; column < entry->columns; column++) {
        TRY(source->read(source, (stretch.run_start + column) * source->shape[1] + stretch.offset,
                         stretch.rows, strip, err));
        for (uint32_t row = 0; row < stretch.rows; row++)
            out[(size_t)row * entry->columns + column] = strip[row];
    }
    return STATUS_OK;
}

static enum status not_finite(const struct stored_tensor *source, struct error *err)
{
    return error_set(err, STATUS_CORRUPT, "%s is damaged: the tensor %s holds a NaN or an infinity",
                     source->file->path, source->name);
}

static enum status check_finite(const struct stored_tensor *source, const float *values,
                                size_t count, struct error *err)
{
    for (size_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            return not_finite(source, err);
    return STATUS_OK;
}

static enum status copy_rows(const struct pack_entry *entry, uint32_t first, uint32_t rows,
                             uint8_t *out, struct error *err)
{
    memset(out, 0, layout_matrix_bytes(entry->layout, rows, entry->columns));
    for (uint32_t row = 0; row < rows;) {
        const struct stretch stretch = stretch_at(entry, first + row, first + rows);
        TRY(entry->source->pack_rows(entry->source, stretch.run_start + stretch.offset,
                                     stretch.rows, out, row, err));
        row += stretch.rows;
    }
    return STATUS_OK;
}

enum status pack_band_read(const struct pack_entry *entry, uint32_t index, float *out,
                           struct error *err)
{
    const uint32_t first = index * pack_band_rows(entry);
    const uint32_t rows = MIN_OF(pack_band_rows(entry), entry->rows - first);
    for (uint32_t row = 0; row < rows;) {
        const struct stretch stretch = stretch_at(entry, first + row, first + rows);
        TRY(read_stretch(entry, stretch, out + (size_t)row * entry->columns, err));
        row += stretch.rows;
    }
    return STATUS_OK;
}

/* Leaves `guess` without values if the entry's norm gives none. */
static enum status guess_inputs(const struct pack_entry *entry, float *scratch,
                                struct input_moments *guess, struct error *err)
{
    *guess = (struct input_moments){ROUND_UP(entry->columns, BLOCK_COLUMNS), 1, NULL};
    if (entry->input_norm[0] == NULL)
        return STATUS_OK;
    memset(scratch, 0, sizeof(float) * NORM_ROWS * guess->columns);
    for (size_t i = 0; i < NORM_ROWS; i++) {
        const struct stored_tensor *norm = entry->input_norm[i];
        if (norm != NULL)
            TRY(norm->read(norm, 0, entry->columns, scratch + i * guess->columns, err));
    }
    guess->values = scratch;
    if (!moments_guess_from_norm(guess, scratch + guess->columns))
        guess->values = NULL;
    return STATUS_OK;
}

static bool pack_tile(const struct pack_entry *entry, const struct input_moments *guess,
                      const float *rows, uint32_t count, void *out)
{
    if (!entry->searched)
        return layout_pack_tile(entry->layout, rows, count, entry->columns, out);
    const struct input_moments *inputs = guess->values != NULL ? guess : entry->inputs;
    return rounding_pack_tile(
        &(struct rounding_job){entry->layout, rows, count, entry->columns, inputs, out});
}

enum status pack_band(const struct pack_entry *entry, uint32_t index, float *scratch, uint8_t *out,
                      struct error *err)
{
    const uint32_t first = index * pack_band_rows(entry);
    const uint32_t rows = MIN_OF(pack_band_rows(entry), entry->rows - first);
    if (pack_entry_is_copied(entry))
        return copy_rows(entry, first, rows, out, err);
    TRY(pack_band_read(entry, index, scratch, err));
    struct input_moments guess;
    TRY(guess_inputs(entry, scratch + (size_t)rows * entry->columns, &guess, err));
    for (uint32_t row = 0; row < rows; row += TILE_ROWS) {
        if (!pack_tile(entry, &guess, scratch + (size_t)row * entry->columns,
                       MIN_OF(TILE_ROWS, rows - row), out)) {
            TRY(check_finite(entry->source, scratch, (size_t)rows * entry->columns, err));
            return error_set(err, STATUS_OUT_OF_RANGE,
                             "the tensor %s holds a value too large for %s; choose a type with a "
                             "wider range, such as f32",
                             entry->source->name, layout_name(entry->layout));
        }
        out += layout_tile_bytes(entry->layout, entry->columns);
    }
    return STATUS_OK;
}

enum status pack_vector(const struct pack_entry *entry, float *out, struct error *err)
{
    memset(out, 0, entry->size_bytes);
    if (entry->column_order != NULL)
        return entry->source->column_order(entry->source, (uint32_t *)out, err);
    for (uint32_t row = 0; row < entry->rows;) {
        const struct stretch stretch = stretch_at(entry, row, entry->rows);
        TRY(entry->source->read(entry->source, stretch.run_start + stretch.offset, stretch.rows,
                                out + row, err));
        row += stretch.rows;
    }
    for (uint32_t i = 0; entry->divisor != 0 && i < entry->rows; i++)
        out[i] /= entry->divisor;
    return check_finite(entry->source, out, entry->rows, err);
}
