/* tensor_write.c: bands are packed as --quant packs them, then turned from tiles into GGUF's rows.
 */
#include "model/export/tensor_write.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/progress.h"
#include "base/thread_pool.h"
#include "base/writeback.h"
#include "kernels/half.h"
#include "model/load/pack_band.h"

enum {
    BANDS_PER_THREAD = 16, /* In one job; progress is shown between jobs. */
    SAVING_STEP_BYTES = 4 << 20,
};

struct band {
    const struct tensor_part *part;
    uint32_t index, rows;
    double squared_values, squared_errors;
};

/* One thread's. */
struct workspace {
    float *source;    /* The band as the checkpoint has it, */
    uint8_t *tiles;   /* packed, */
    uint8_t *rows;    /* and as the file has it. */
    float *rounded;   /* One row of the tiles. */
    struct error err; /* Its status stays STATUS_OK until a band fails. */
};

struct job {
    struct tensor_list *list;
    struct tensor_file file;
    struct thread_pool *pool;
    struct workspace *workspaces;
    uint32_t thread_count;
    struct band *bands;
    uint32_t band_count;
    uint64_t written_values;
    uint64_t saving_bytes; /* The file is on its way to the disk up to here. */
    struct progress progress;
};

void tensors_describe(struct tensor_list *list, struct gguf_writer *writer)
{
    for (uint32_t i = 0; i < list->tensor_count; i++) {
        struct listed_tensor *tensor = &list->tensors[i];
        struct gguf_tensor described = {.name = tensor->name.text, .type = tensor->type->number};
        const uint32_t sizes[] = {tensor->columns, tensor->rows, tensor->stack};
        for (size_t dim = 0; dim < COUNT_OF(sizes); dim++)
            if (sizes[dim] != 0)
                described.dims[described.dim_count++] = sizes[dim];
        tensor->offset_bytes = gguf_put_tensor(writer, &described, listed_tensor_bytes(tensor));
    }
}

static enum status write_at(const struct job *job, uint64_t offset, const void *data, size_t size,
                            struct error *err)
{
    for (size_t done = 0; done < size;) {
        const ssize_t count =
            pwrite(job->file.fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (count < 0 && errno != EINTR)
            return error_errno(err, errno, "cannot write %s", job->file.name);
        done += (size_t)MAX_OF(count, 0);
    }
    return STATUS_OK;
}

static size_t row_bytes_of(const struct listed_tensor *tensor)
{
    return ggml_bytes(tensor->type, MAX_OF(tensor->columns, 1));
}

static uint32_t band_rows_of(const struct pack_entry *entry)
{
    return entry->matrix != NULL ? pack_band_rows(entry) : entry->rows;
}

/* One write for each stretch of rows that stay together. */
static enum status write_rows(const struct job *job, const struct band *band, const void *rows,
                              struct error *err)
{
    const struct tensor_part *part = band->part;
    const struct listed_tensor *tensor = &job->list->tensors[part->tensor];
    const size_t row_bytes = row_bytes_of(tensor);
    const uint32_t first = band->index * band_rows_of(part->entry);
    for (uint32_t row = 0, count = 0; row < band->rows; row += count) {
        const uint64_t place = tensor_part_row(part, first + row);
        count = 1;
        while (row + count < band->rows &&
               tensor_part_row(part, first + row + count) == place + count)
            count++;
        TRY(write_at(job, job->file.header->size + tensor->offset_bytes + place * row_bytes,
                     (const uint8_t *)rows + row * row_bytes, count * row_bytes, err));
    }
    return STATUS_OK;
}

/* The type holds each of the values exactly. */
static void encode_floats(enum layout layout, const float *values, uint32_t count, uint8_t *out)
{
    if (layout == LAYOUT_F32) {
        memcpy(out, values, count * sizeof *values);
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        const uint16_t half =
            layout == LAYOUT_F16 ? f16_from_float(values[i]) : bf16_from_float(values[i]);
        memcpy(out + i * sizeof half, &half, sizeof half);
    }
}

/* Also gives the row's rounded values. */
static void encode_row(const struct pack_entry *entry, const struct ggml_type *type,
                       const uint8_t *tile, uint32_t row, float *rounded, uint8_t *out)
{
    if (layout_is_float(type->layout)) {
        layout_unpack_columns(entry->layout, tile, row, 0, entry->columns, rounded);
        encode_floats(type->layout, rounded, entry->columns, out);
        return;
    }
    for (uint32_t index = 0; index < entry->columns / type->block_values; index++) {
        struct weight_group group;
        weight_group_load(entry->layout, tile, entry->columns, row, index, &group);
        weight_group_values(entry->layout, &group, type->block_values,
                            rounded + (size_t)index * type->block_values);
        ggml_block_encode(type, &group, out + (size_t)index * type->block_bytes);
    }
}

static void add_errors(struct band *band, const float *source, const float *rounded, uint32_t count)
{
    double values = 0, errors = 0;
    for (uint32_t i = 0; i < count; i++) {
        const double error = (double)source[i] - rounded[i];
        values += (double)source[i] * source[i];
        errors += error * error;
    }
    band->squared_values += values;
    band->squared_errors += errors;
}

static enum status write_matrix_band(const struct job *job, struct band *band,
                                     struct workspace *space)
{
    const struct pack_entry *entry = band->part->entry;
    const struct listed_tensor *tensor = &job->list->tensors[band->part->tensor];
    const size_t tile_bytes = layout_tile_bytes(entry->layout, entry->columns);
    TRY(pack_band(entry, band->index, space->source, space->tiles, &space->err));
    if (pack_entry_is_copied(entry))
        TRY(pack_band_read(entry, band->index, space->source, &space->err));
    for (uint32_t row = 0; row < band->rows; row++) {
        encode_row(entry, tensor->type, space->tiles + row / TILE_ROWS * tile_bytes,
                   row % TILE_ROWS, space->rounded, space->rows + row * row_bytes_of(tensor));
        add_errors(band, space->source + (size_t)row * entry->columns, space->rounded,
                   entry->columns);
    }
    return write_rows(job, band, space->rows, &space->err);
}

static enum status write_vector(const struct job *job, const struct band *band,
                                struct workspace *space)
{
    struct pack_entry entry = *band->part->entry;
    entry.divisor = 0; /* GGUF has a key for it. */
    TRY(pack_vector(&entry, space->source, &space->err));
    return write_rows(job, band, space->source, &space->err);
}

static void band_task(void *context, uint32_t task, uint32_t thread)
{
    const struct job *job = context;
    struct workspace *space = &job->workspaces[thread];
    struct band *band = &job->bands[task];
    if (space->err.status != STATUS_OK)
        return;
    if (band->part->entry->matrix != NULL)
        write_matrix_band(job, band, space);
    else
        write_vector(job, band, space);
}

/* The file fills from its start to its end, but for a few rows that are interleaved. */
static enum status save_written(struct job *job, const struct band *latest, struct error *err)
{
    const struct tensor_part *part = latest->part;
    const struct listed_tensor *tensor = &job->list->tensors[part->tensor];
    const uint64_t row = tensor_part_row(part, latest->index * band_rows_of(part->entry));
    const uint64_t start = job->saving_bytes;
    const uint64_t end = job->file.header->size + tensor->offset_bytes + row * row_bytes_of(tensor);
    if (end < start + SAVING_STEP_BYTES)
        return STATUS_OK;
    job->saving_bytes = end;
    return writeback_keep_pace(job->file.fd, job->file.name, start, end - start, err);
}

static enum status run_bands(struct job *job, struct error *err)
{
    thread_pool_run(job->pool, job->band_count, band_task, job);
    for (uint32_t thread = 0; thread < job->thread_count; thread++) {
        if (job->workspaces[thread].err.status != STATUS_OK) {
            *err = job->workspaces[thread].err;
            return err->status;
        }
    }
    for (const struct band *band = job->bands; band < job->bands + job->band_count; band++) {
        struct listed_tensor *tensor = &job->list->tensors[band->part->tensor];
        tensor->squared_values += band->squared_values;
        tensor->squared_errors += band->squared_errors;
        job->written_values += (uint64_t)band->rows * MAX_OF(tensor->columns, 1);
    }
    if (job->band_count > 0)
        TRY(save_written(job, &job->bands[job->band_count - 1], err));
    job->band_count = 0;
    progress_update(&job->progress, job->written_values);
    return STATUS_OK;
}

static enum status prepare(struct job *job, struct error *err)
{
    size_t floats = 1, columns = 1, tile_bytes = MATRIX_ALIGNMENT, row_bytes = 1;
    for (size_t i = 0; i < job->list->part_count; i++) {
        const struct pack_entry *entry = job->list->parts[i].entry;
        if (entry->matrix == NULL) {
            floats = MAX_OF(floats, entry->size_bytes / sizeof(float));
            continue;
        }
        const uint32_t rows = pack_band_rows(entry);
        floats = MAX_OF(floats, pack_band_scratch_floats(entry));
        columns = MAX_OF(columns, ROUND_UP(entry->columns, BLOCK_COLUMNS));
        tile_bytes = MAX_OF(tile_bytes, layout_matrix_bytes(entry->layout, rows, entry->columns));
        row_bytes =
            MAX_OF(row_bytes, rows * row_bytes_of(&job->list->tensors[job->list->parts[i].tensor]));
    }
    job->bands = calloc((size_t)job->thread_count * BANDS_PER_THREAD, sizeof *job->bands);
    job->workspaces = calloc(job->thread_count, sizeof *job->workspaces);
    if (job->bands == NULL || job->workspaces == NULL)
        return error_no_memory(err);
    for (uint32_t thread = 0; thread < job->thread_count; thread++) {
        struct workspace *space = &job->workspaces[thread];
        space->source = malloc(floats * sizeof(float));
        space->tiles = aligned_alloc(MATRIX_ALIGNMENT, tile_bytes);
        space->rows = malloc(row_bytes);
        space->rounded = malloc(columns * sizeof(float));
        if (!space->source || !space->tiles || !space->rows || !space->rounded)
            return error_no_memory(err);
    }
    return thread_pool_create(job->thread_count, &job->pool, err);
}

static enum status write_all(struct job *job, struct error *err)
{
    const struct tensor_list *list = job->list;
    const struct bytes *header = job->file.header;
    TRY(prepare(job, err));
    TRY(write_at(job, 0, header->data, header->size, err));
    TRY(write_at(job, header->size, list->rope_divisors, list->rope_divisor_count * sizeof(float),
                 err));
    job->written_values = list->rope_divisor_count;
    for (const struct tensor_part *part = list->parts; part < list->parts + list->part_count;
         part++) {
        const uint32_t rows = part->entry->rows, band_rows = band_rows_of(part->entry);
        for (uint32_t first = 0; first < rows; first += band_rows) {
            job->bands[job->band_count++] = (struct band){
                .part = part, .index = first / band_rows, .rows = MIN_OF(band_rows, rows - first)};
            if (job->band_count == job->thread_count * BANDS_PER_THREAD)
                TRY(run_bands(job, err));
        }
    }
    return run_bands(job, err);
}

enum status tensors_write(struct tensor_list *list, struct tensor_file file, uint32_t thread_count,
                          struct error *err)
{
    struct job job = {.list = list, .file = file, .thread_count = thread_count};
    uint64_t total = 0;
    for (uint32_t i = 0; i < list->tensor_count; i++)
        total += listed_tensor_values(&list->tensors[i]);
    progress_start(&job.progress, "quantising", total, "weights");
    const enum status status = write_all(&job, err);
    progress_finish(&job.progress);
    thread_pool_destroy(job.pool);
    for (uint32_t thread = 0; job.workspaces != NULL && thread < thread_count; thread++) {
        free(job.workspaces[thread].source);
        free(job.workspaces[thread].tiles);
        free(job.workspaces[thread].rows);
        free(job.workspaces[thread].rounded);
    }
    free(job.workspaces);
    free(job.bands);
    return status;
}
