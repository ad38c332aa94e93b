/* buffer.c: buffers on a GPU, and the copies to and from them. */
#include <assert.h>
#include <stdlib.h>

#include "kernels/cuda/backend_state.h"

void *cuda_address(const struct buffer *buffer)
{
    return buffer != NULL ? cuda_buffer_of(buffer)->address : NULL;
}

const uint32_t *cuda_column_places(const struct buffer *matrix)
{
    return matrix != NULL ? cuda_buffer_of(matrix)->places : NULL;
}

static uint64_t order_hash_of(const struct buffer *matrix)
{
    return matrix != NULL ? cuda_buffer_of(matrix)->order_hash : 0;
}

bool cuda_orders_agree(const struct buffer *matrix, const struct buffer *other)
{
    return order_hash_of(matrix) == order_hash_of(other);
}

enum status cuda_op_allocate(struct backend *backend, size_t bytes, struct buffer **out,
                             struct error *err)
{
    struct cuda_backend *cuda = cuda_of(backend);
    void *address = NULL;
    TRY(cuda_allocate(&cuda->context, bytes, &address, err));
    struct cuda_buffer *buffer = malloc(sizeof *buffer);
    if (buffer == NULL) {
        cuda_free(&cuda->context, address);
        return error_no_memory(err);
    }
    *buffer = (struct cuda_buffer){.address = address, .bytes = bytes};
    (void)CUDA_CALL(&cuda->context, cudaMemsetAsync, address, 0, bytes, cuda->compute.handle);
    *out = (struct buffer *)buffer;
    return STATUS_OK;
}

enum status cuda_op_share(struct backend *backend, const void *host, size_t bytes,
                          struct buffer **out, struct error *err)
{
    TRY(cuda_op_allocate(backend, bytes, out, err));
    cuda_op_write(backend, *out, 0, host, bytes);
    return STATUS_OK;
}

enum status cuda_op_share_matrix(struct backend *backend, const struct packed_matrix *matrix,
                                 struct matrix *out, struct error *err)
{
    struct cuda_buffer *buffer = NULL;
    TRY(uploader_hold(&cuda_of(backend)->uploader, matrix, &buffer, err));
    *out = (struct matrix){(struct buffer *)buffer, matrix->layout, matrix->rows, matrix->columns,
                           matrix->first_row};
    return STATUS_OK;
}

void cuda_op_drop_matrix(struct backend *backend, struct buffer *buffer)
{
    uploader_drop(&cuda_of(backend)->uploader, cuda_buffer_of(buffer));
}

enum status cuda_op_prepare_reads(struct backend *backend, struct buffer *buffer, struct error *err)
{
    struct cuda_buffer *own = cuda_buffer_of(buffer);
    void *readable = own->readable;
    if (readable == NULL)
        TRY(cuda_allocate_pinned(&cuda_of(backend)->context, own->bytes, &readable, err));
    own->readable = readable;
    return STATUS_OK;
}

void cuda_op_release(struct backend *backend, struct buffer *buffer)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct cuda_buffer *own = cuda_buffer_of(buffer);
    if (own == NULL)
        return;
    cuda_quiesce(cuda);
    if (own->source.data != NULL) {
        uploader_drop(&cuda->uploader, own);
        return;
    }
    cuda_free(&cuda->context, own->address);
    cuda_free_pinned(&cuda->context, own->readable);
    free(own);
}

void cuda_op_write(struct backend *backend, struct buffer *buffer, size_t offset, const void *host,
                   size_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct cuda_buffer *own = cuda_buffer_of(buffer);
    assert(own->source.data == NULL && offset + bytes <= own->bytes);
    if (cuda_end_run(cuda))
        cuda_stream_upload(&cuda->compute, own->address + offset, host, bytes);
}

const void *cuda_op_read(struct backend *backend, struct buffer *buffer, size_t offset,
                         size_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct cuda_buffer *own = cuda_buffer_of(buffer);
    assert(offset + bytes <= own->bytes);
    struct error err;
    if (cuda_op_prepare_reads(backend, buffer, &err) != STATUS_OK) {
        cuda_fail(&cuda->context, &err);
        return NULL;
    }
    if (bytes > 0 && cuda_end_run(cuda))
        (void)CUDA_CALL(&cuda->context, cudaMemcpyAsync, own->readable + offset,
                        own->address + offset, bytes, cudaMemcpyDeviceToHost, cuda->compute.handle);
    return own->readable + offset;
}
