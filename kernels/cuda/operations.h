/* operations.h: the backend's operations as kernel launches.
 *
 * Each takes the operation of backend.h, whose buffers are device memory, and device copies of
 * whatever that gives in host memory. Scratch is 256-byte aligned, and holds anything on entry. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/backend.h"
#include "kernels/cuda/launch.h"
#include "kernels/expert_ops.h"

enum {
    CUDA_RUN_COLUMNS = 128 /* A matmul pads its rows to a multiple of this. */
};

/* The device address of a buffer's first byte, 256-byte aligned. */
void *cuda_address(const struct buffer *buffer);

/* For a matrix with a column order: on the device, the packed column of each input, up to a whole
 * multiple of CUDA_RUN_COLUMNS. Otherwise NULL. */
const uint32_t *cuda_column_places(const struct buffer *matrix);
bool cuda_orders_agree(const struct buffer *matrix, const struct buffer *other);

/* A batch_span on the device. */
struct cuda_span {
    uint32_t first_row;
    uint32_t row_count;
    uint32_t first_position;
    uint32_t first_block; /* The index in the batch's `blocks` of its block for position 0. */
};

/* The device addresses stay the same from step to step, while the counts of spans and rows do. */
struct cuda_batch {
    const struct cuda_span *spans; /* On the device. */
    const uint32_t *row_spans;     /* On the device: the span of each row. */
    const uint32_t *blocks;        /* On the device. */
    const struct cuda_span *host_spans;
    uint32_t span_count;
    uint32_t rows;
};

/* Weights lie on the device in a form of their own, with tiles of about the pack's size. */
size_t cuda_tile_bytes(enum layout layout, uint32_t columns);
/* Converts whole tiles from `packed`, on the device, to `out`, which does not overlap it. */
void cuda_arrange_tiles(struct cuda_queue *queue, enum layout layout, uint32_t tile_count,
                        uint32_t columns, const void *packed, void *out);

/* An id with TOKEN_FED is looked up in op->fed, on the device. */
void cuda_embed(struct cuda_queue *queue, const struct embed_op *op, const uint32_t *device_ids);

size_t cuda_matmul_scratch_bytes(const struct backend_limits *limits);
/* No output is the input's buffer. A gated operation that accumulates has one layout, and one
 * column order. */
void cuda_matmul(struct cuda_queue *queue, const struct matmul_op *op, void *scratch);

/* Routes sorted by expert. Unlike scratch, the memory lasts from one operation to the next. */
struct cuda_groups {
    void *memory;
    uint32_t count;
    uint32_t expert_count;
};

/* What an expert_matmul_op multiplies by: gates and then ups, or downs. */
struct cuda_experts {
    const struct cuda_groups *groups;
    const char *const *addresses;  /* On the device: [matrix][expert], NULL where absent. */
    const uint32_t *const *places; /* Likewise their cuda_column_places(); NULL if none has any. */
    const struct matrix *matrices; /* Of any expert that is present. */
    uint32_t present_count;
    bool orders_differ; /* Between some expert's gate and up. */
};

void cuda_normalise(struct cuda_queue *queue, const struct normalise_op *op);
void cuda_route(struct cuda_queue *queue, const struct route_op *op);
size_t cuda_groups_bytes(const struct backend_limits *limits);
void cuda_group_routes(struct cuda_queue *queue, const struct buffer *routes,
                       const struct cuda_groups *groups);
/* It has a matmul's scratch, and takes the routes in as many turns as that needs. */
void cuda_expert_matmul(struct cuda_queue *queue, const struct expert_matmul_op *op,
                        const struct cuda_experts *experts, void *scratch, size_t scratch_bytes);
void cuda_combine(struct cuda_queue *queue, const struct combine_op *op);

/* device_rows may be NULL; if it ascends, `to` may be `from`. */
void cuda_gather_rows(struct cuda_queue *queue, struct activations from,
                      const uint32_t *device_rows, uint32_t count, struct activations to);

/* Copies these ranges of columns between `values` and `packed`, where each range's rows lie end to
 * end, from the float at `rows` times its first column. */
void cuda_pack_columns(struct cuda_queue *queue, struct activations values, uint32_t rows,
                       const struct range *columns, uint32_t range_count, float *packed);
void cuda_unpack_columns(struct cuda_queue *queue, struct activations values, uint32_t rows,
                         const struct range *columns, uint32_t range_count, float *packed);

void cuda_kv_write(struct cuda_queue *queue, const struct kv_write_op *op,
                   const struct cuda_batch *batch);

size_t cuda_attention_scratch_bytes(const struct backend_limits *limits);
void cuda_attention(struct cuda_queue *queue, const struct attention_op *op,
                    const struct cuda_batch *batch, void *scratch, size_t scratch_bytes);

/* The last takes attention's scratch. */
void cuda_head_matmul(struct cuda_queue *queue, const struct head_matmul_op *op);
void cuda_latent_write(struct cuda_queue *queue, const struct latent_write_op *op,
                       const struct cuda_batch *batch);
void cuda_latent_attention(struct cuda_queue *queue, const struct latent_attention_op *op,
                           const struct cuda_batch *batch, void *scratch, size_t scratch_bytes);

/* All that it reads is in the operation's buffers: there is nothing to stage. */
size_t cuda_sample_scratch_bytes(const struct backend_limits *limits);
void cuda_sample(struct cuda_queue *queue, const struct sample_op *op, void *scratch);

#ifdef __cplusplus
}
#endif
