/* shard_plan.c: divides a model among ranks. */
#include "model/shard_plan.h"

#include <assert.h>

#include "base/macros.h"

static void divide(uint32_t columns, uint32_t unit, uint32_t rank_count, struct range *out)
{
    const uint64_t units = DIV_UP(columns, unit);
    for (uint64_t rank = 0; rank < rank_count; rank++)
        out[rank] = (struct range){(uint32_t)(units * rank / rank_count) * unit,
                                   (uint32_t)(units * (rank + 1) / rank_count) * unit};
}

void shard_plan_even(const struct model_description *description, uint32_t rank_count,
                     uint32_t rank, struct shard_plan *out)
{
    assert(rank < rank_count && rank_count <= SHARD_MAX_RANKS);
    *out = (struct shard_plan){.rank_count = rank_count, .rank = rank};
    uint32_t unit_heads = rank_count <= description->kv_head_count
                              ? description->head_count / description->kv_head_count
                              : 1;
    divide(description->head_count * description->head_dim, unit_heads * description->head_dim,
           rank_count, out->attention);
    divide(description->hidden_size, TILE_ROWS, rank_count, out->hidden);
    divide(description->mlp_size, TILE_ROWS, rank_count, out->mlp);
    divide(description->vocab_size, TILE_ROWS, rank_count, out->vocab);
}

struct range shard_query_heads(const struct shard_plan *plan,
                               const struct model_description *description)
{
    struct range columns = plan->attention[plan->rank];
    return (struct range){columns.begin / description->head_dim,
                          columns.end / description->head_dim};
}

struct range shard_kv_heads(const struct shard_plan *plan,
                            const struct model_description *description)
{
    const uint32_t group_size = description->head_count / description->kv_head_count;
    struct range heads = shard_query_heads(plan, description);
    if (heads.begin == heads.end)
        return (struct range){0, 0};
    return (struct range){heads.begin / group_size, DIV_UP(heads.end, group_size)};
}
