/* shard_plan.h: which outputs of each matmul each rank of a tensor-parallel group computes. */
#pragma once

#include <stdint.h>

#include "model/description.h"

enum {
    SHARD_MAX_RANKS = 64
};

/* Columns of activations. Each array covers its columns once, and a range may be empty. */
struct shard_plan {
    uint32_t rank_count;
    uint32_t rank;                           /* This one. */
    struct range attention[SHARD_MAX_RANKS]; /* Whole query heads. */
    struct range hidden[SHARD_MAX_RANKS];    /* Whole tiles, as are the rest. */
    struct range mlp[SHARD_MAX_RANKS];
    struct range vocab[SHARD_MAX_RANKS];
};

/* Equal shares. Attention is split by KV head, or by query head where ranks outnumber those. */
void shard_plan_even(const struct model_description *description, uint32_t rank_count,
                     uint32_t rank, struct shard_plan *out);

/* This rank's query heads, and the KV heads that they read. */
struct range shard_query_heads(const struct shard_plan *plan,
                               const struct model_description *description);
struct range shard_kv_heads(const struct shard_plan *plan,
                            const struct model_description *description);
