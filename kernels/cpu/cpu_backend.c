/* cpu_backend.c: the backend interface on a CPU. Every operation has finished when it returns. */
#include "kernels/cpu/cpu_backend.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "base/macros.h"
#include "base/pages.h"
#include "kernels/cpu/cpu_experts.h"
#include "kernels/cpu/sampler.h"

static enum status wrap(void *data, size_t bytes, bool owned, struct buffer **out,
                        struct error *err)
{
    struct buffer *buffer = malloc(sizeof *buffer);
    if (buffer == NULL)
        return error_no_memory(err);
    *buffer = (struct buffer){data, bytes, owned, NULL};
    *out = buffer;
    return STATUS_OK;
}

static enum status allocate_staging(struct backend *backend, size_t bytes, void **out,
                                    struct error *err)
{
    (void)backend;
    *out = pages_allocate(bytes);
    if (*out == NULL)
        return error_set(err, STATUS_EXHAUSTED, "cannot reserve %zu MiB of memory",
                         DIV_UP(bytes, MIB));
    return STATUS_OK;
}

static void release_staging(struct backend *backend, void *staging, size_t bytes)
{
    (void)backend;
    if (staging != NULL)
        pages_free(staging, bytes);
}

static enum status allocate(struct backend *backend, size_t bytes, struct buffer **out,
                            struct error *err)
{
    void *data = NULL;
    TRY(allocate_staging(backend, bytes, &data, err));
    enum status status = wrap(data, bytes, true, out, err);
    if (status != STATUS_OK)
        pages_free(data, bytes);
    return status;
}

static enum status share(struct backend *backend, const void *host, size_t bytes,
                         struct buffer **out, struct error *err)
{
    (void)backend;
    return wrap((void *)host, bytes, false, out, err);
}

static enum status share_matrix(struct backend *backend, const struct packed_matrix *matrix,
                                struct matrix *out, struct error *err)
{
    *out = (struct matrix){NULL, matrix->layout, matrix->rows, matrix->columns, matrix->first_row};
    TRY(share(backend, matrix->data,
              layout_matrix_bytes(matrix->layout, matrix->rows, matrix->columns), &out->buffer,
              err));
    out->buffer->column_order = matrix->column_order;
    return STATUS_OK;
}

static enum status prepare_reads(struct backend *backend, struct buffer *buffer, struct error *err)
{
    (void)backend;
    (void)buffer;
    (void)err;
    return STATUS_OK;
}

static void release(struct backend *backend, struct buffer *buffer)
{
    (void)backend;
    if (buffer != NULL && buffer->owned)
        pages_free(buffer->data, buffer->bytes);
    free(buffer);
}

static enum status grow(struct backend *backend, struct buffer **buffer, size_t bytes,
                        struct error *err)
{
    if (*buffer != NULL && (*buffer)->bytes >= bytes)
        return STATUS_OK;
    struct buffer *larger = NULL;
    TRY(allocate(backend, bytes, &larger, err));
    release(backend, *buffer);
    *buffer = larger;
    return STATUS_OK;
}

/* Limits only rise, so that several models can share a backend. */
static enum status reserve(struct backend *backend, const struct backend_limits *asked,
                           struct error *err)
{
    struct cpu_backend *cpu = cpu_of(backend);
    const struct backend_limits limits = backend_limits_union(asked, &cpu->limits);
    uint32_t thread_count = thread_pool_size(cpu->pool);
    const struct scratch_size needs[] = {
        cpu_matmul_scratch(&limits),
        cpu_attention_scratch(&limits, thread_count),
        cpu_experts_scratch(&limits),
        {.thread_bytes = sampler_scratch_bytes(limits.vocab_size)},
    };
    size_t shared_bytes = 0, thread_bytes = 0;
    for (size_t i = 0; i < COUNT_OF(needs); i++) {
        shared_bytes = MAX_OF(shared_bytes, needs[i].shared_bytes);
        thread_bytes = MAX_OF(thread_bytes, ROUND_UP(needs[i].thread_bytes, 4 * KIB));
    }
    TRY(grow(backend, &cpu->route_groups, cpu_route_groups_bytes(&limits), err));
    TRY(grow(backend, &cpu->shared_scratch, shared_bytes, err));
    TRY(grow(backend, &cpu->thread_scratch, thread_bytes * thread_count, err));
    cpu->thread_scratch_bytes = thread_bytes;
    cpu->limits = limits;
    return STATUS_OK;
}

static void write_bytes(struct backend *backend, struct buffer *buffer, size_t offset,
                        const void *host, size_t bytes)
{
    (void)backend;
    assert(buffer->owned && offset + bytes <= buffer->bytes);
    memcpy(buffer->data + offset, host, bytes);
}

void *backend_cpu_bytes(struct buffer *buffer, size_t offset, size_t bytes)
{
    assert(offset + bytes <= buffer->bytes);
    return buffer->data + offset;
}

static const void *read_bytes(struct backend *backend, struct buffer *buffer, size_t offset,
                              size_t bytes)
{
    (void)backend;
    return backend_cpu_bytes(buffer, offset, bytes);
}

static void set_batch(struct backend *backend, const struct batch_span *spans, uint32_t span_count)
{
    cpu_of(backend)->spans = spans;
    cpu_of(backend)->span_count = span_count;
}

struct embed_job {
    const struct cpu_backend *cpu;
    const struct embed_op *op;
};

static void embed_row(void *context, uint32_t row, uint32_t thread)
{
    const struct embed_job *job = context;
    const struct embed_op *op = job->op;
    const struct packed_matrix table = {op->table.layout,    op->table.rows,
                                        op->table.columns,   op->table.buffer->data,
                                        op->table.first_row, NULL};
    float *values = cpu_thread_scratch(job->cpu, thread);
    layout_unpack_row(&table, cpu_known_token(op->fed, op->ids[row]), values);
    float *out = cpu_row(op->out, op->first_out_row + row);
    for (uint32_t i = 0; i < table.columns && op->scale != 0; i++)
        values[i] *= op->scale;
    for (uint32_t i = 0; i < table.columns; i++)
        out[i] = op->accumulate ? out[i] + values[i] : values[i];
    /* An earlier request's NaN may have reached the padding. */
    memset(out + table.columns, 0, (op->out.stride - table.columns) * sizeof(float));
}

static void embed(struct backend *backend, const struct embed_op *op)
{
    struct embed_job job = {cpu_of(backend), op};
    assert(op->table.columns <= job.cpu->limits.columns);
    thread_pool_run(job.cpu->pool, op->rows, embed_row, &job);
}

struct normalise_job {
    const struct cpu_kernels *kernels;
    const struct normalise_op *op;
};

static void normalise_row(void *context, uint32_t row, uint32_t thread)
{
    (void)thread;
    const struct normalise_job *job = context;
    const struct norm_args norm = cpu_norm_args(&job->op->norm, job->op->columns);
    job->kernels->normalize(&norm, cpu_row(job->op->in, row), cpu_row(job->op->out, row));
}

static void normalise(struct backend *backend, const struct normalise_op *op)
{
    const struct cpu_backend *cpu = cpu_of(backend);
    assert(op->norm.kind != NORM_NONE);
    thread_pool_run(cpu->pool, op->rows, normalise_row, &(struct normalise_job){cpu->kernels, op});
}

static void gather_rows(struct backend *backend, struct activations from, const uint32_t *rows,
                        uint32_t count, struct activations to)
{
    (void)backend;
    assert(from.stride == to.stride);
    for (uint32_t i = 0; i < count; i++)
        memmove(cpu_row(to, i), cpu_row(from, rows != NULL ? rows[i] : i),
                to.stride * sizeof(float));
}

static uint64_t fence(struct backend *backend)
{
    (void)backend;
    return 0;
}

static enum status wait_for_fence(struct backend *backend, uint64_t mark, struct error *err)
{
    (void)backend;
    (void)mark;
    (void)err;
    return STATUS_OK;
}

static enum status copy_blocks(struct backend *backend, const struct block_copy *copy,
                               struct error *err)
{
    (void)backend;
    (void)err;
    for (uint32_t i = 0; i < copy->block_count; i++) {
        assert((copy->blocks[i] + (size_t)1) * copy->block_bytes <= copy->buffer->bytes);
        char *block = copy->buffer->data + copy->blocks[i] * copy->block_bytes;
        char *host = (char *)copy->host + i * copy->block_bytes;
        memcpy(copy->to_host ? host : block, copy->to_host ? block : host, copy->block_bytes);
    }
    return STATUS_OK;
}

static enum status read_memory(struct backend *backend, struct device_memory *out,
                               struct error *err)
{
    (void)backend;
    struct host_memory memory;
    TRY(host_read_memory(HOST_ROOT, &memory, err));
    *out = (struct device_memory){memory.total_bytes, memory.available_bytes};
    return STATUS_OK;
}

static enum status check(struct backend *backend, struct error *err)
{
    (void)backend;
    (void)err;
    return STATUS_OK;
}

static void destroy(struct backend *backend)
{
    struct cpu_backend *cpu = cpu_of(backend);
    thread_pool_destroy(cpu->pool);
    release(backend, cpu->shared_scratch);
    release(backend, cpu->thread_scratch);
    release(backend, cpu->route_groups);
    free(cpu);
}

static const struct backend_ops cpu_ops = {
    .destroy = destroy,
    .reserve = reserve,
    .allocate = allocate,
    .share = share,
    .share_matrix = share_matrix,
    .drop_matrix = release,
    .prepare_reads = prepare_reads,
    .release = release,
    .write = write_bytes,
    .read = read_bytes,
    .set_batch = set_batch,
    .embed = embed,
    .matmul = cpu_matmul,
    .kv_write = cpu_kv_write,
    .attention = cpu_attention,
    .head_matmul = cpu_head_matmul,
    .latent_write = cpu_latent_write,
    .latent_attention = cpu_latent_attention,
    .gather_rows = gather_rows,
    .sample = cpu_sample,
    .normalise = normalise,
    .route = cpu_route,
    .group_routes = cpu_group_routes,
    .expert_matmul = cpu_expert_matmul,
    .combine = cpu_combine,
    .fence = fence,
    .wait = wait_for_fence,
    .allocate_staging = allocate_staging,
    .release_staging = release_staging,
    .copy_blocks = copy_blocks,
    .memory = read_memory,
    .check = check,
};

enum status cpu_backend_create(const struct cpu_kernels *kernels, const char *name,
                               uint32_t thread_count, struct backend **out, struct error *err)
{
    struct cpu_backend *cpu = calloc(1, sizeof *cpu);
    if (cpu == NULL)
        return error_no_memory(err);
    enum status status = thread_pool_create(thread_count, &cpu->pool, err);
    if (status != STATUS_OK) {
        free(cpu);
        return status;
    }
    cpu->kernels = kernels;
    cpu->base.ops = &cpu_ops;
    cpu->base.numerics_class = CPU_NUMERICS_CLASS;
    (void)snprintf(cpu->base.description, sizeof cpu->base.description, "cpu (%s, %u thread%s)",
                   name, thread_count, thread_count == 1 ? "" : "s");
    *out = &cpu->base;
    return STATUS_OK;
}

enum status backend_create_cpu(enum isa isa, uint32_t thread_count, struct backend **out,
                               struct error *err)
{
    if (isa == ISA_AUTO)
        isa = isa_best();
    if (!isa_available(isa))
        return error_set(err, STATUS_UNSUPPORTED,
                         "this CPU cannot run the %s kernels; use --isa %s, which gives the same "
                         "results",
                         isa_name(isa), isa_name(isa_best()));
    return cpu_backend_create(cpu_kernels_for(isa), isa_name(isa), thread_count, out, err);
}
