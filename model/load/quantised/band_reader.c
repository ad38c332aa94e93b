/* band_reader.c: two bands, since threads that pack neighbouring rows may straddle an edge. */
#include "model/load/quantised/band_reader.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/macros.h"

/* Of each stored row, it has the bytes from `start` on. */
struct band {
    const struct stored_tensor *tensor; /* NULL while it holds nothing. */
    uint64_t start, width;
    uint8_t *bytes;
    size_t capacity;
};

struct band_reader {
    pthread_mutex_t lock;
    size_t band_bytes;
    struct band bands[2];
    uint32_t latest;
};

struct band_reader *band_reader_create(size_t band_bytes)
{
    struct band_reader *reader = calloc(1, sizeof *reader);
    if (reader == NULL)
        return NULL;
    pthread_mutex_init(&reader->lock, NULL);
    reader->band_bytes = band_bytes;
    return reader;
}

void band_reader_destroy(struct band_reader *reader)
{
    if (reader == NULL)
        return;
    for (size_t i = 0; i < COUNT_OF(reader->bands); i++)
        free(reader->bands[i].bytes);
    pthread_mutex_destroy(&reader->lock);
    free(reader);
}

static enum status load(struct band *band, const struct stored_tensor *tensor, uint64_t start,
                        uint64_t width, struct error *err)
{
    const uint64_t rows = tensor->shape[0], row_bytes = tensor->size_bytes / rows;
    band->tensor = NULL;
    if (band->capacity < rows * width) {
        free(band->bytes);
        band->bytes = malloc(rows * width);
        band->capacity = band->bytes != NULL ? rows * width : 0;
        if (band->bytes == NULL)
            return error_no_memory(err);
    }
    const uint64_t rows_per_read = width == row_bytes ? rows : 1;
    for (uint64_t row = 0; row < rows; row += rows_per_read)
        TRY(file_read_at(tensor->file->fd, tensor->file->path,
                         tensor->offset_bytes + row * row_bytes + start, band->bytes + row * width,
                         rows_per_read * width, err));
    band->tensor = tensor;
    band->start = start;
    band->width = width;
    return STATUS_OK;
}

static bool holds(const struct band *band, const struct stored_tensor *tensor, uint64_t start)
{
    return band->tensor == tensor && band->start == start;
}

static enum status copy_bytes(struct band_reader *reader, const struct stored_tensor *tensor,
                              uint64_t first, size_t count, uint8_t *out, struct error *err)
{
    const uint64_t rows = tensor->shape[0], row_bytes = tensor->size_bytes / rows;
    const uint64_t widest = MAX_OF(reader->band_bytes / rows, 1);
    for (size_t done = 0; done < count;) {
        const uint64_t skipped = (first + done) % widest, start = first + done - skipped;
        reader->latest ^= !holds(&reader->bands[reader->latest], tensor, start);
        struct band *band = &reader->bands[reader->latest];
        if (!holds(band, tensor, start))
            TRY(load(band, tensor, start, MIN_OF(widest, row_bytes - start), err));
        const size_t piece = MIN_OF(count - done, band->width - skipped);
        for (uint64_t row = 0; row < rows; row++)
            memcpy(out + row * count + done, band->bytes + row * band->width + skipped, piece);
        done += piece;
    }
    return STATUS_OK;
}

enum status band_reader_copy(struct band_reader *reader, const struct stored_tensor *tensor,
                             uint64_t first, size_t count, void *out, struct error *err)
{
    const uint64_t value_bytes = tensor->size_bytes / tensor->shape[0] / tensor->shape[1];
    pthread_mutex_lock(&reader->lock);
    const enum status status =
        copy_bytes(reader, tensor, first * value_bytes, count * value_bytes, out, err);
    pthread_mutex_unlock(&reader->lock);
    return status;
}
