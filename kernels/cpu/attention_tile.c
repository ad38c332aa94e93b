/* attention_tile.c: scores, softmax weights, then weighted values. While a tile's keys are read its
 * values are fetched, and while its values are read the next tile's keys are. */
#include "kernels/cpu/attention_tile.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/cpu/kv_kernels.h"

enum {
    TILE_BLOCKS = TILE_KEYS / KV_BLOCK_TOKENS,
    /* So many elements of a block's keys stay in the first-level cache while every query passes. */
    SCORE_DEPTH = MAX_HEAD_DIM,
};

/* Keys are counted from the tile's first. */
struct tile {
    const struct cpu_kernels *kernels;
    const struct attention_problem *problem;
    const struct attention_op *op;
    const struct query_group *group;
    struct range keys;                          /* That any token sees. */
    struct range token_keys[MAX_GROUP_QUERIES]; /* That each token sees; both ends ascend. */
    const char *stored[2 * TILE_BLOCKS];        /* This tile's blocks and the next's. */
    enum kv_type type;
    size_t key_bytes, value_bytes, group_bytes; /* Of one block's head. */
    uint32_t value_stride;
    float *scores;
};

static uint32_t clamp_to_tile(uint32_t position, uint32_t first_position)
{
    return position <= first_position ? 0 : MIN_OF(position - first_position, (uint32_t)TILE_KEYS);
}

static void locate(struct tile *tile, uint32_t index)
{
    const struct query_group *group = tile->group;
    const uint32_t first_position = index * TILE_KEYS;
    for (uint32_t t = 0; t < group->tokens; t++) {
        struct range visible = attention_visible(group->first_position + t, tile->op->window);
        tile->token_keys[t] = (struct range){clamp_to_tile(visible.begin, first_position),
                                             clamp_to_tile(visible.end, first_position)};
    }
    struct range all = attention_group_keys(group, tile->op->window);
    tile->keys = (struct range){clamp_to_tile(all.begin, first_position),
                                clamp_to_tile(all.end, first_position)};
    /* Past the end the last block stands in, so that there is always something to fetch. */
    for (uint32_t b = 0; b < COUNT_OF(tile->stored); b++) {
        uint32_t block = MIN_OF(index * TILE_BLOCKS + b, (all.end - 1) / KV_BLOCK_TOKENS);
        tile->stored[b] = cpu_kv_head(&tile->op->kv, group->blocks[block],
                                      group->first_head / tile->op->group_size);
    }
}

/* A panel fetches from the same place in each of a tile's blocks. */
static void aim_fetches(struct panel_args *args, const char *const *blocks, size_t offset_bytes)
{
    _Static_assert((int)TILE_BLOCKS == (int)FETCH_STREAMS, "a stream for each block");
    for (size_t b = 0; b < TILE_BLOCKS; b++)
        args->upcoming[b] = (const uint16_t *)(blocks[b] + offset_bytes);
}

/* Beside quantised latents, rotated keys are F16. */
static void multiply_halves(const struct tile *tile, const struct panel_args *args)
{
    (tile->type == KV_BF16 ? tile->kernels->kv->panel_bf16 : tile->kernels->panel_f16)(args);
}

static void score_block(const struct tile *tile, size_t block, const float *queries)
{
    const size_t size = tile->problem->key_size;
    const size_t quantised = kv_is_quantised(tile->type) ? tile->op->kv.head_dim : 0;
    /* Latents have no values to fetch, but the tile's later blocks are still to come. */
    const size_t fetched = attention_is_latent(tile->problem) ? 0 : tile->key_bytes;
    for (size_t first = 0, offset = 0; first < size;) {
        const bool is_group = first < quantised;
        struct panel_args args = {
            .panel = tile->stored[block] + offset,
            .depth = MIN_OF(size - first, (size_t)(is_group ? KV_GROUP_ELEMENTS : SCORE_DEPTH)),
            .in = queries + first,
            .in_stride = size,
            .rows = tile->group->tokens * tile->group->heads,
            .out = tile->scores + block * KV_BLOCK_TOKENS,
            .out_stride = TILE_KEYS,
            .from_zero = first == 0,
        };
        aim_fetches(&args, tile->stored,
                    fetched + (block * tile->key_bytes + offset) / TILE_BLOCKS);
        if (is_group)
            tile->kernels->kv->score_group(tile->type, &args);
        else
            multiply_halves(tile, &args);
        first += args.depth;
        offset += is_group ? tile->group_bytes : (size_t)args.depth * KV_LINE_BYTES;
    }
}

/* Turns one query's scores into weights. Scores of unseen slots are overwritten, never read. */
static struct softmax_state weigh(const struct tile *tile, struct range keys, float *scores)
{
    if (keys.begin == keys.end)
        return (struct softmax_state){-INFINITY, 0.0F};
    const uint32_t begin = keys.begin / SUM_LANES * SUM_LANES;
    const uint32_t end = ROUND_UP(keys.end, SUM_LANES);
    for (uint32_t key = begin; key < keys.begin; key++)
        scores[key] = -INFINITY;
    for (uint32_t key = keys.end; key < end; key++)
        scores[key] = -INFINITY;
    scores += begin;
    bool finite;
    float max = tile->kernels->max(scores, end - begin, &finite);
    return (struct softmax_state){
        max, tile->kernels->exp_sum(scores, end - begin, max, tile->op->scale, scores)};
}

/* Multiplies some slots of 32 elements of a block's values. Latents lie as keys do, so they are
 * turned. args->in has the weights of the whole block. */
static void weigh_values(const struct tile *tile, const char *stored, uint32_t first_slot,
                         struct panel_args *args)
{
    const bool is_latent = attention_is_latent(tile->problem);
    _Alignas(MATRIX_ALIGNMENT) uint16_t turned[KV_GROUP_LEVELS];
    _Static_assert(sizeof turned >= KV_TURNED_BYTES, "room for any type");
    const uint16_t *values = is_latent ? turned : (const uint16_t *)(stored + tile->key_bytes);
    if (kv_is_quantised(tile->type)) {
        if (is_latent)
            tile->kernels->kv->turn_group(tile->type, stored, turned);
        args->panel = values;
        tile->kernels->kv->weigh_group(is_latent ? KV_Q8 : tile->type, args, first_slot);
        return;
    }
    if (is_latent)
        tile->kernels->transpose_f16((const uint16_t *)stored, turned);
    args->panel = values + (size_t)first_slot * PANEL_COLUMNS;
    args->in += first_slot;
    multiply_halves(tile, args);
}

/* Adds the values of some keys of one block to tokens that see them all. */
static void add_values(const struct tile *tile, struct range keys, struct range tokens,
                       float *values)
{
    const size_t block = keys.begin / KV_BLOCK_TOKENS;
    const size_t first_query = (size_t)tokens.begin * tile->group->heads;
    float *out = values + first_query * tile->value_stride;
    for (size_t offset = 0; offset < tile->value_bytes;
         offset += tile->group_bytes, out += PANEL_COLUMNS) {
        struct panel_args args = {
            .depth = keys.end - keys.begin,
            .in = tile->scores + first_query * TILE_KEYS + block * KV_BLOCK_TOKENS,
            .in_stride = TILE_KEYS,
            .rows = (tokens.end - tokens.begin) * tile->group->heads,
            .out = out,
            .out_stride = tile->value_stride,
        };
        aim_fetches(&args, tile->stored + TILE_BLOCKS,
                    (block * MIN_OF(tile->key_bytes, tile->value_bytes) + offset) / TILE_BLOCKS);
        weigh_values(tile, tile->stored[block] + offset, keys.begin % KV_BLOCK_TOKENS, &args);
    }
}

/* Walks the keys in runs that the same tokens see, so that a masked value reaches no sum. */
static void compute_values(const struct tile *tile, float *values)
{
    const uint32_t token_count = tile->group->tokens;
    struct range tokens = {0, 0};
    for (uint32_t key = tile->keys.begin; key < tile->keys.end;) {
        while (tokens.end < token_count && tile->token_keys[tokens.end].begin <= key)
            tokens.end++;
        while (tile->token_keys[tokens.begin].end <= key)
            tokens.begin++;
        uint32_t end =
            MIN_OF(ROUND_UP(key + 1, KV_BLOCK_TOKENS), tile->token_keys[tokens.begin].end);
        if (tokens.end < token_count)
            end = MIN_OF(end, tile->token_keys[tokens.end].begin);
        add_values(tile, (struct range){key, end}, tokens, values);
        key = end;
    }
}

void attention_tile(const struct cpu_kernels *kernels, const struct attention_problem *problem,
                    const struct query_group *group, uint32_t index, const float *queries,
                    float *scores, struct tile_result out)
{
    const struct kv_layer *kv = &problem->op.kv;
    struct tile tile = {
        .kernels = kernels,
        .problem = problem,
        .op = &problem->op,
        .group = group,
        .type = kv->type,
        .key_bytes = kv_key_bytes(kv->type, kv->head_dim) +
                     kv_key_bytes(KV_F16, problem->key_size - kv->head_dim),
        .value_bytes = kv_value_bytes(kv->type, kv->head_dim),
        .group_bytes = kv_group_bytes(kv->type),
        .value_stride = ROUND_UP(kv->head_dim, PANEL_COLUMNS),
        .scores = scores,
    };
    locate(&tile, index);
    for (size_t b = tile.keys.begin / KV_BLOCK_TOKENS; b * KV_BLOCK_TOKENS < tile.keys.end; b++)
        score_block(&tile, b, queries);
    size_t query = 0;
    for (uint32_t t = 0; t < group->tokens; t++)
        for (uint32_t h = 0; h < group->heads; h++, query++)
            out.states[query] = weigh(&tile, tile.token_keys[t], scores + query * TILE_KEYS);
    memset(out.values, 0, query * tile.value_stride * sizeof(float));
    compute_values(&tile, out.values);
}
