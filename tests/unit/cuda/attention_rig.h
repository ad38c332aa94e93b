/* attention_rig.h: two generated sequences, and a KV cache for them on the simulated GPU. */
#pragma once

#include "kernels/cuda/buffer.h"

enum {
    RIG_SEQUENCES = 2,
    RIG_MAX_ROWS = 1024
};

struct attention_shape {
    uint32_t head_dim, heads, group_size, window;
    uint32_t length; /* Of each sequence. */
};

/* A span of a batch. A list of them ends with one whose count is 0. */
struct piece {
    uint32_t sequence, first, count;
};
#define PIECES(...) ((const struct piece[]){__VA_ARGS__, {0}})

/* Tables are [sequence][position][stride]. A test may change anything above `backend`. */
struct attention_rig {
    struct attention_shape shape;
    uint32_t stride;
    float *queries, *keys, *values;
    struct range heads; /* The shard. */
    enum kv_type type;
    uint32_t sm_count;
    size_t scratch_bytes;

    struct backend *backend;
    struct buffer *cache;
    struct cuda_buffer shifted_cache;
    size_t block_bytes;
    uint32_t sequence_blocks;
};

void attention_rig_open(struct attention_rig *rig, struct attention_shape shape);
void attention_rig_close(struct attention_rig *rig);

/* A table of zeros, for the caller to free. */
float *attention_rig_table(const struct attention_rig *rig);
float *attention_rig_row(const struct attention_rig *rig, float *table, uint32_t sequence,
                         uint32_t position);

/* Fills the whole cache with one F16, which on opening is a NaN. */
void attention_rig_poison(struct attention_rig *rig, uint16_t half);
void attention_rig_store(struct attention_rig *rig, const struct piece *pieces);
/* Puts the shard's results in the table, and fails if any other column was written. */
void attention_rig_attend(struct attention_rig *rig, const struct piece *pieces, float *results);
