/* cuda_backend.c: the backend interface on a GPU: its life, its fences and its copies of blocks. */
#include "kernels/cuda/cuda_backend.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/cuda/backend_state.h"

enum {
    NUMERICS_VERSION = 2 /* Raised whenever a kernel's arithmetic changes. */
};

static uint64_t fence(struct backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    return cuda_end_run(cuda) ? cuda_stream_mark(&cuda->compute) : 0;
}

static enum status wait_for_fence(struct backend *backend, uint64_t mark, struct error *err)
{
    struct cuda_backend *cuda = cuda_of(backend);
    return cuda_enter(&cuda->context) ? cuda_stream_wait(&cuda->compute, mark, err)
                                      : cuda_check(&cuda->context, err);
}

static enum status allocate_staging(struct backend *backend, size_t bytes, void **out,
                                    struct error *err)
{
    return cuda_allocate_pinned(&cuda_of(backend)->context, bytes, out, err);
}

static void release_staging(struct backend *backend, void *staging, size_t bytes)
{
    (void)bytes;
    cuda_free_pinned(&cuda_of(backend)->context, staging);
}

/* Copies the blocks from `first` on that are neighbours on the device, and counts them. */
static uint32_t copy_neighbours(struct cuda_stream *stream, const struct block_copy *copy,
                                uint32_t first)
{
    uint32_t count = 1;
    while (first + count < copy->block_count &&
           copy->blocks[first + count] == copy->blocks[first] + count)
        count++;
    const struct cuda_buffer *buffer = cuda_buffer_of(copy->buffer);
    const size_t offset = copy->blocks[first] * copy->block_bytes;
    const size_t bytes = count * copy->block_bytes;
    assert(offset + bytes <= buffer->bytes);
    char *device = buffer->address + offset;
    char *host = (char *)copy->host + first * copy->block_bytes;
    (void)CUDA_CALL(stream->context, cudaMemcpyAsync, copy->to_host ? host : device,
                    copy->to_host ? device : host, bytes,
                    copy->to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice,
                    stream->handle);
    return count;
}

static enum status copy_blocks(struct backend *backend, const struct block_copy *copy,
                               struct error *err)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (!cuda_enter(&cuda->context))
        return cuda_check(&cuda->context, err);
    pthread_mutex_lock(&cuda->copies_lock);
    for (uint32_t done = 0; done < copy->block_count;)
        done += copy_neighbours(&cuda->copies, copy, done);
    cuda_stream_finish(&cuda->copies);
    pthread_mutex_unlock(&cuda->copies_lock);
    return cuda_check(&cuda->context, err);
}

static enum status read_memory(struct backend *backend, struct device_memory *out,
                               struct error *err)
{
    return cuda_read_memory(&cuda_of(backend)->context, out, err);
}

static enum status check(struct backend *backend, struct error *err)
{
    return cuda_check(&cuda_of(backend)->context, err);
}

static void destroy(struct backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    while (atomic_load(&cuda->teardown_count) > 0)
        (void)usleep(1000);
    (void)cuda_enter(&cuda->context);
    cuda_stream_close(&cuda->compute);
    cuda_stream_close(&cuda->copies);
    graphs_clear(&cuda->graphs, &cuda->context);
    uploader_close(&cuda->uploader);
    tables_free(&cuda->tables, &cuda->context);
    cuda_free(&cuda->context, cuda->scratch);
    cuda_free(&cuda->context, cuda->groups.memory);
    pthread_mutex_destroy(&cuda->copies_lock);
    free(cuda->recording);
    free(cuda);
}

static const struct backend_ops cuda_ops = {
    .destroy = destroy,
    .reserve = cuda_op_reserve,
    .reserved_bytes = cuda_op_reserved_bytes,
    .allocate = cuda_op_allocate,
    .share = cuda_op_share,
    .share_matrix = cuda_op_share_matrix,
    .drop_matrix = cuda_op_drop_matrix,
    .prepare_reads = cuda_op_prepare_reads,
    .release = cuda_op_release,
    .write = cuda_op_write,
    .read = cuda_op_read,
    .set_batch = cuda_op_set_batch,
    .embed = cuda_op_embed,
    .matmul = cuda_op_matmul,
    .kv_write = cuda_op_kv_write,
    .attention = cuda_op_attention,
    .head_matmul = cuda_op_head_matmul,
    .latent_write = cuda_op_latent_write,
    .latent_attention = cuda_op_latent_attention,
    .normalise = cuda_op_normalise,
    .route = cuda_op_route,
    .group_routes = cuda_op_group_routes,
    .expert_matmul = cuda_op_expert_matmul,
    .combine = cuda_op_combine,
    .gather_rows = cuda_op_gather_rows,
    .sample = cuda_op_sample,
    .fence = fence,
    .wait = wait_for_fence,
    .allocate_staging = allocate_staging,
    .release_staging = release_staging,
    .copy_blocks = copy_blocks,
    .memory = read_memory,
    .check = check,
};

static void describe(struct cuda_backend *cuda, const struct gpu *gpu)
{
    struct backend *base = &cuda->base;
    base->ops = &cuda_ops;
    base->device = (struct device_spec){DEVICE_CUDA, cuda->context.gpu_index};
    base->asynchronous = true;
    base->numerics_class = cuda->numerics_class;
#ifdef SHOAL_CUDA_SIM
    (void)snprintf(cuda->numerics_class, sizeof cuda->numerics_class, "cuda-sim-%d",
                   NUMERICS_VERSION);
#else
    (void)snprintf(cuda->numerics_class, sizeof cuda->numerics_class, "cuda-sm%u-%d",
                   gpu->architecture, NUMERICS_VERSION);
#endif
    (void)snprintf(base->description, sizeof base->description, "cuda:%u (%s, sm_%u)",
                   cuda->context.gpu_index, gpu->name, gpu->architecture);
}

static enum status start(struct cuda_backend *cuda, const struct gpu *gpu, struct error *err)
{
    cuda->queue = (struct cuda_queue){cuda_record, gpu->sm_count};
    cuda->recording = calloc(1, sizeof *cuda->recording);
    if (cuda->recording == NULL)
        return error_no_memory(err);
    if (!cuda_enter(&cuda->context))
        return cuda_check(&cuda->context, err);
    TRY(cuda_stream_open(&cuda->compute, &cuda->context, true, err));
    TRY(cuda_stream_open(&cuda->copies, &cuda->context, false, err));
    return uploader_open(&cuda->uploader, &cuda->compute, gpu->sm_count, err);
}

enum status backend_create_cuda(uint32_t gpu_index, struct backend **out, struct error *err)
{
    struct gpu_list list;
    TRY(gpu_list_read(&list, err));
    TRY(gpu_list_check(&list, gpu_index, err));
    struct cuda_backend *cuda = calloc(1, sizeof *cuda);
    if (cuda == NULL)
        return error_no_memory(err);
    cuda->context.gpu_index = gpu_index;
    pthread_mutex_init(&cuda->copies_lock, NULL);
    describe(cuda, &list.items[gpu_index]);
    enum status status = start(cuda, &list.items[gpu_index], err);
    if (status != STATUS_OK) {
        destroy(&cuda->base);
        return status;
    }
    *out = &cuda->base;
    return STATUS_OK;
}

struct cuda_queue *cuda_backend_queue(struct backend *backend)
{
    assert(backend->ops == &cuda_ops);
    return &cuda_of(backend)->queue;
}

struct cuda_graph_counts cuda_backend_graph_counts(struct backend *backend)
{
    assert(backend->ops == &cuda_ops);
    const struct graphs *graphs = &cuda_of(backend)->graphs;
    return (struct cuda_graph_counts){graphs->build_count, graphs->replay_count};
}

struct cuda_kernel_names cuda_backend_last_kernels(struct backend *backend)
{
    assert(backend->ops == &cuda_ops);
    const struct cuda_backend *cuda = cuda_of(backend);
    const uint32_t end = cuda->kernel_name_count;
    struct cuda_kernel_names names = {"none"};
    size_t used = 0;
    for (uint32_t i = end > NAMED_KERNELS ? end - NAMED_KERNELS : 0; i < end; i++)
        used += (size_t)snprintf(names.text + used, sizeof names.text - used, "%s%.40s",
                                 used > 0 ? ", " : "", cuda->kernel_names[i % NAMED_KERNELS]);
    return names;
}
