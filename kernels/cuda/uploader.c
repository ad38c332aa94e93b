/* uploader.c: host to pinned memory to the device, and there into the kernels' order. */
#include "kernels/cuda/uploader.h"

#include <assert.h>
#include <stdlib.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/cuda/operations.h"

static void launch_now(struct cuda_queue *queue, const struct cuda_launch *launch)
{
    cuda_stream_launch(&((struct uploader *)queue)->stream, launch);
}

static enum status try_a_kernel(struct uploader *uploader, struct error *err)
{
    struct cuda_stream *stream = &uploader->stream;
    const size_t tile_bytes = layout_tile_bytes(LAYOUT_F16, BLOCK_COLUMNS);
    if (CUDA_CALL(stream->context, cudaMemsetAsync, uploader->chunk, 0, tile_bytes, stream->handle))
        cuda_arrange_tiles(&uploader->queue, LAYOUT_F16, 1, BLOCK_COLUMNS, uploader->chunk,
                           (char *)uploader->chunk + tile_bytes);
    cuda_stream_finish(stream);
    return cuda_check(stream->context, err);
}

enum status uploader_open(struct uploader *uploader, struct cuda_stream *users, uint32_t sm_count,
                          struct error *err)
{
    struct cuda_context *context = users->context;
    uploader->users = users;
    uploader->queue = (struct cuda_queue){launch_now, sm_count};
    pthread_mutex_init(&uploader->stream_lock, NULL);
    pthread_mutex_init(&uploader->list_lock, NULL);
    pthread_mutex_init(&uploader->slabs.lock, NULL);
    TRY(cuda_stream_open(&uploader->stream, context, true, err));
    TRY(cuda_allocate(context, UPLOAD_CHUNK_BYTES, &uploader->chunk, err));
    return try_a_kernel(uploader, err);
}

void uploader_close(struct uploader *uploader)
{
    if (uploader->queue.launch == NULL)
        return;
    assert(LIST_EMPTY(&uploader->slabs.sizes));
    cuda_stream_close(&uploader->stream);
    cuda_free(uploader->stream.context, uploader->chunk);
    pthread_mutex_destroy(&uploader->stream_lock);
    pthread_mutex_destroy(&uploader->list_lock);
    pthread_mutex_destroy(&uploader->slabs.lock);
}

static struct matrix_bucket *bucket_of(struct uploader *uploader,
                                       const struct packed_matrix *matrix)
{
    return &uploader->matrices[random_mix((uintptr_t)matrix->data) % MATRIX_BUCKETS];
}

static struct cuda_buffer *hold_existing(struct uploader *uploader,
                                         const struct packed_matrix *matrix)
{
    struct cuda_buffer *buffer;
    pthread_mutex_lock(&uploader->list_lock);
    LIST_FOREACH(buffer, bucket_of(uploader, matrix), link)
    {
        const struct packed_matrix *source = &buffer->source;
        if (source->data == matrix->data && source->layout == matrix->layout &&
            source->rows == matrix->rows && source->columns == matrix->columns &&
            source->column_order == matrix->column_order) {
            buffer->holders++;
            break;
        }
    }
    pthread_mutex_unlock(&uploader->list_lock);
    return buffer;
}

static size_t places_bytes(const struct packed_matrix *matrix)
{
    const size_t count = ROUND_UP((size_t)matrix->columns, CUDA_RUN_COLUMNS);
    return matrix->column_order != NULL ? count * sizeof(uint32_t) : 0;
}

/* Kernels write where `places` says, so a damaged order must not get through. */
static enum status invert_order(struct cuda_buffer *buffer, uint32_t *places, struct error *err)
{
    const struct packed_matrix *matrix = &buffer->source;
    for (uint32_t input = 0; input < places_bytes(matrix) / sizeof *places; input++)
        places[input] = input < matrix->columns ? UINT32_MAX : input;
    uint64_t hash = 0;
    for (uint32_t column = 0; column < matrix->columns; column++) {
        const uint32_t input = matrix->column_order[column];
        if (input >= matrix->columns || places[input] != UINT32_MAX)
            return error_set(err, STATUS_INVALID,
                             "a matrix's column order is damaged; remove the model's pack from "
                             "the cache");
        places[input] = column;
        hash = random_mix(hash + input + 1);
    }
    buffer->order_hash = hash | 1;
    return STATUS_OK;
}

static enum status copy_to_device(struct uploader *uploader, struct cuda_buffer *buffer,
                                  const uint32_t *places, struct error *err)
{
    struct cuda_context *context = uploader->stream.context;
    const struct packed_matrix *matrix = &buffer->source;
    const size_t packed_bytes = layout_tile_bytes(matrix->layout, matrix->columns);
    const size_t tile_bytes = cuda_tile_bytes(matrix->layout, matrix->columns);
    const size_t tiles = DIV_UP((size_t)matrix->rows, TILE_ROWS);
    buffer->bytes = tiles * tile_bytes + places_bytes(matrix);
    TRY(slabs_take(&uploader->slabs, context, buffer->bytes, &buffer->address, &buffer->slab, err));

    const size_t chunk_tiles = UPLOAD_CHUNK_BYTES / packed_bytes;
    pthread_mutex_lock(&uploader->stream_lock);
    if (atomic_exchange(&uploader->has_dropped, false) && cuda_enter(context))
        cuda_stream_finish(uploader->users);
    for (size_t done = 0; done < tiles && cuda_enter(context); done += chunk_tiles) {
        const size_t count = MIN_OF(chunk_tiles, tiles - done);
        cuda_stream_upload(&uploader->stream, uploader->chunk,
                           (const char *)matrix->data + done * packed_bytes, count * packed_bytes);
        cuda_arrange_tiles(&uploader->queue, matrix->layout, (uint32_t)count, matrix->columns,
                           uploader->chunk, buffer->address + done * tile_bytes);
    }
    if (places != NULL && cuda_enter(context)) {
        char *end = buffer->address + tiles * tile_bytes;
        cuda_stream_upload(&uploader->stream, end, places, places_bytes(matrix));
        buffer->places = (const uint32_t *)end;
    }
    cuda_stream_finish(&uploader->stream);
    pthread_mutex_unlock(&uploader->stream_lock);
    return cuda_check(context, err);
}

static enum status upload(struct uploader *uploader, struct cuda_buffer *buffer, struct error *err)
{
    const struct packed_matrix *matrix = &buffer->source;
    if (layout_tile_bytes(matrix->layout, matrix->columns) > UPLOAD_CHUNK_BYTES)
        return error_set(err, STATUS_UNSUPPORTED, "a matrix of %u columns is too wide for a GPU",
                         matrix->columns);
    if (places_bytes(matrix) == 0)
        return copy_to_device(uploader, buffer, NULL, err);
    uint32_t *places = malloc(places_bytes(matrix));
    if (places == NULL)
        return error_no_memory(err);
    enum status status = invert_order(buffer, places, err);
    if (status == STATUS_OK)
        status = copy_to_device(uploader, buffer, places, err);
    free(places);
    return status;
}

static void destroy(struct uploader *uploader, struct cuda_buffer *buffer)
{
    atomic_store(&uploader->has_dropped, true);
    slabs_give_back(&uploader->slabs, uploader->stream.context, buffer->address, buffer->slab);
    cuda_free_pinned(uploader->stream.context, buffer->readable);
    free(buffer);
}

enum status uploader_hold(struct uploader *uploader, const struct packed_matrix *matrix,
                          struct cuda_buffer **out, struct error *err)
{
    *out = hold_existing(uploader, matrix);
    if (*out != NULL)
        return STATUS_OK;
    struct cuda_buffer *buffer = malloc(sizeof *buffer);
    if (buffer == NULL)
        return error_no_memory(err);
    *buffer = (struct cuda_buffer){.source = *matrix, .holders = 1};
    enum status status = upload(uploader, buffer, err);
    if (status != STATUS_OK) {
        destroy(uploader, buffer);
        return status;
    }
    pthread_mutex_lock(&uploader->list_lock);
    LIST_INSERT_HEAD(bucket_of(uploader, matrix), buffer, link);
    pthread_mutex_unlock(&uploader->list_lock);
    *out = buffer;
    return STATUS_OK;
}

void uploader_drop(struct uploader *uploader, struct cuda_buffer *buffer)
{
    pthread_mutex_lock(&uploader->list_lock);
    const bool last = --buffer->holders == 0;
    if (last)
        LIST_REMOVE(buffer, link);
    pthread_mutex_unlock(&uploader->list_lock);
    if (last)
        destroy(uploader, buffer);
}
