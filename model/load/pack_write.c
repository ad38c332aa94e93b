/* pack_write.c: threads pack tiles into a window, which goes to the file in whole pieces. */
#include "model/load/pack_write.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/thread_pool.h"
#include "base/writeback.h"
#include "model/load/cancel.h"
#include "model/load/pack_band.h"

enum {
    MAX_THREADS = 16, /* Each holds a band of floats, and more would only wait for the disk. */
    WINDOW_SLACK_BYTES = 4 * PACK_PIECE_BYTES,
    COMPARED_VALUES = 8192,
};

struct packer {
    float *band;
    struct error err; /* Its status stays STATUS_OK until a band fails. */
};

struct writer {
    int fd;
    const char *name;
    const struct model_options *options;
    struct thread_pool *pool;
    struct packer packers[MAX_THREADS];
    uint8_t *window;
    size_t window_bytes, filled_bytes;
    uint64_t written_bytes;
    uint64_t *checksums;
    struct progress *progress;
    uint64_t earlier_bytes;
    const struct pack_entry *entry; /* Of the running job, with the band that it starts at. */
    uint32_t first_band;
};

static size_t band_bytes(const struct pack_entry *entry)
{
    return layout_matrix_bytes(entry->layout, pack_band_rows(entry), entry->columns);
}

static void pack_band_task(void *context, uint32_t task, uint32_t thread)
{
    struct writer *writer = context;
    struct packer *packer = &writer->packers[thread];
    uint8_t *out = writer->window + writer->filled_bytes + task * band_bytes(writer->entry);
    if (packer->err.status == STATUS_OK)
        pack_band(writer->entry, writer->first_band + task, packer->band, out, &packer->err);
}

/* Writes the window's first bytes, and moves the rest to its start. */
static enum status drain(struct writer *writer, size_t bytes, struct error *err)
{
    TRY(cancel_check(writer->options->cancel, err));
    if (bytes == 0)
        return STATUS_OK;
    uint64_t *checksum = &writer->checksums[writer->written_bytes / PACK_PIECE_BYTES];
    for (size_t at = 0; at < bytes; at += PACK_PIECE_BYTES)
        *checksum++ = XXH3_64bits(writer->window + at, MIN_OF(bytes - at, PACK_PIECE_BYTES));
    TRY(file_write_fd(writer->fd, writer->name, writer->window, bytes, err));
    TRY(writeback_keep_pace(writer->fd, writer->name, writer->written_bytes, bytes, err));
    writer->written_bytes += bytes;
    writer->filled_bytes -= bytes;
    memmove(writer->window, writer->window + bytes, writer->filled_bytes);
    progress_update(writer->progress, writer->earlier_bytes + writer->written_bytes);
    return STATUS_OK;
}

static enum status drain_whole_pieces(struct writer *writer, struct error *err)
{
    return drain(writer, writer->filled_bytes / PACK_PIECE_BYTES * PACK_PIECE_BYTES, err);
}

static enum status write_matrix(struct writer *writer, const struct pack_entry *entry,
                                struct error *err)
{
    writer->entry = entry;
    writer->first_band = 0;
    for (uint64_t left_bytes = entry->size_bytes; left_bytes > 0;) {
        size_t room = (writer->window_bytes - writer->filled_bytes) / band_bytes(entry);
        size_t bytes = MIN_OF(left_bytes, room * band_bytes(entry));
        uint32_t band_count = (uint32_t)DIV_UP(bytes, band_bytes(entry));
        thread_pool_run(writer->pool, band_count, pack_band_task, writer);
        for (uint32_t thread = 0; thread < MAX_THREADS; thread++) {
            if (writer->packers[thread].err.status != STATUS_OK) {
                *err = writer->packers[thread].err;
                return err->status;
            }
        }
        writer->first_band += band_count;
        writer->filled_bytes += bytes;
        left_bytes -= bytes;
        TRY(drain_whole_pieces(writer, err));
    }
    return STATUS_OK;
}

static enum status write_vector(struct writer *writer, const struct pack_entry *entry,
                                struct error *err)
{
    TRY(pack_vector(entry, (float *)(writer->window + writer->filled_bytes), err));
    writer->filled_bytes += entry->size_bytes;
    return drain_whole_pieces(writer, err);
}

/* Transformers' versions disagree on which of two unequal tied tensors counts, so do not guess. */
enum status pack_check_tied(const struct pack_plan *plan, struct error *err)
{
    const struct stored_tensor *const *pair = plan->tied_pair;
    const struct range rows = plan->tied_rows;
    if (pair[0] == NULL)
        return STATUS_OK;
    float values[2][COMPARED_VALUES];
    const uint64_t columns = pair[0]->shape[1];
    const uint64_t end = MIN_OF(pair[0]->shape[0], rows.end) * columns;
    for (uint64_t first = rows.begin * columns; first < end; first += COMPARED_VALUES) {
        size_t count = MIN_OF(end - first, COMPARED_VALUES);
        TRY(pair[0]->read(pair[0], first, count, values[0], err));
        TRY(pair[1]->read(pair[1], first, count, values[1], err));
        if (memcmp(values[0], values[1], count * sizeof(float)) != 0)
            return error_set(err, STATUS_INVALID,
                             "config.json ties %s to %s, but they differ; set "
                             "\"tie_word_embeddings\" to false",
                             pair[1]->name, pair[0]->name);
    }
    return STATUS_OK;
}

static enum status prepare(struct writer *writer, const struct pack_plan *plan, struct error *err)
{
    size_t band_values = 1;
    size_t task_bytes = 0;
    for (size_t i = 0; i < plan->entry_count; i++) {
        const struct pack_entry *entry = &plan->entries[i];
        band_values = MAX_OF(band_values, pack_band_scratch_floats(entry));
        task_bytes = MAX_OF(task_bytes, entry->matrix ? band_bytes(entry) : entry->size_bytes);
    }
    uint32_t thread_count = MIN_OF(MAX_OF(writer->options->thread_count, 1), MAX_THREADS);
    for (uint32_t thread = 0; thread < thread_count; thread++) {
        writer->packers[thread].band = malloc(band_values * sizeof(float));
        if (writer->packers[thread].band == NULL)
            return error_no_memory(err);
    }
    writer->window_bytes = WINDOW_SLACK_BYTES + thread_count * task_bytes;
    writer->window = aligned_alloc(MATRIX_ALIGNMENT, writer->window_bytes);
    writer->checksums = calloc(pack_piece_count(plan->size_bytes), sizeof *writer->checksums);
    if (writer->window == NULL || writer->checksums == NULL)
        return error_no_memory(err);
    return thread_pool_create(thread_count, &writer->pool, err);
}

static enum status write_all(struct writer *writer, const struct pack_plan *plan,
                             const struct pack_footer *footer, struct error *err)
{
    /* A full disk then shows now, not after minutes of packing. Not every file system can. */
    if (fallocate(writer->fd, 0, 0, (off_t)pack_file_bytes(plan->size_bytes)) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG))
        return error_errno(err, errno, "cannot write %s", writer->name);
    TRY(pack_check_tied(plan, err));
    TRY(prepare(writer, plan, err));
    for (size_t i = 0; i < plan->entry_count; i++) {
        const struct pack_entry *entry = &plan->entries[i];
        TRY(entry->matrix ? write_matrix(writer, entry, err) : write_vector(writer, entry, err));
    }
    TRY(drain(writer, writer->filled_bytes, err));
    TRY(file_write_fd(writer->fd, writer->name, writer->checksums,
                      pack_piece_count(plan->size_bytes) * sizeof *writer->checksums, err));
    return file_write_fd(writer->fd, writer->name, footer, sizeof *footer, err);
}

enum status pack_write(int fd, const char *name, const struct pack_plan *plan,
                       const struct pack_footer *footer, const struct model_options *options,
                       struct progress *progress, uint64_t earlier_bytes, struct error *err)
{
    struct writer writer = {.fd = fd,
                            .name = name,
                            .options = options,
                            .progress = progress,
                            .earlier_bytes = earlier_bytes};
    enum status status = write_all(&writer, plan, footer, err);
    thread_pool_destroy(writer.pool);
    for (uint32_t thread = 0; thread < MAX_THREADS; thread++)
        free(writer.packers[thread].band);
    free(writer.window);
    free(writer.checksums);
    return status;
}
