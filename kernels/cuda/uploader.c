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
            source->rows == matrix->rows && source->columns == matrix->columns) {
            buffer->holders++;
            break;
        }
    }
    pthread_mutex_unlock(&uploader->list_lock);
    return buffer;
}

static enum status upload(struct uploader *uploader, struct cuda_buffer *buffer, struct error *err)
{
    struct cuda_context *context = uploader->stream.context;
    const struct packed_matrix *matrix = &buffer->source;
    const size_t tile_bytes = layout_tile_bytes(matrix->layout, matrix->columns);
    if (tile_bytes > UPLOAD_CHUNK_BYTES)
        return error_set(err, STATUS_UNSUPPORTED, "a matrix of %u columns is too wide for a GPU",
                         matrix->columns);
    TRY(slabs_take(&uploader->slabs, context, buffer->bytes, &buffer->address, &buffer->slab, err));

    const size_t chunk_bytes = UPLOAD_CHUNK_BYTES / tile_bytes * tile_bytes;
    pthread_mutex_lock(&uploader->stream_lock);
    if (atomic_exchange(&uploader->has_dropped, false) && cuda_enter(context))
        cuda_stream_finish(uploader->users);
    for (size_t done = 0; done < buffer->bytes && cuda_enter(context); done += chunk_bytes) {
        const size_t part = MIN_OF(chunk_bytes, buffer->bytes - done);
        cuda_stream_upload(&uploader->stream, uploader->chunk, (const char *)matrix->data + done,
                           part);
        cuda_arrange_tiles(&uploader->queue, matrix->layout, (uint32_t)(part / tile_bytes),
                           matrix->columns, uploader->chunk, buffer->address + done);
    }
    cuda_stream_finish(&uploader->stream);
    pthread_mutex_unlock(&uploader->stream_lock);
    return cuda_check(context, err);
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
    if ((int)matrix->layout >= LAYOUT_DEVICE_COUNT || matrix->column_order != NULL)
        return error_set(err, STATUS_UNSUPPORTED, "GPUs do not run %s weights; use --device cpu",
                         layout_name(matrix->layout));
    *out = hold_existing(uploader, matrix);
    if (*out != NULL)
        return STATUS_OK;
    struct cuda_buffer *buffer = malloc(sizeof *buffer);
    if (buffer == NULL)
        return error_no_memory(err);
    *buffer = (struct cuda_buffer){
        .bytes = layout_matrix_bytes(matrix->layout, matrix->rows, matrix->columns),
        .source = *matrix,
        .holders = 1,
    };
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
