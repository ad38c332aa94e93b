/* latent_check.c: latent_write() and latent_attention() together.
 *
 * The cache starts as NaN, and its blocks are shuffled. Each sequence's history is stored; then one
 * ragged batch stores and attends its last tokens, which are compared with float64. Fewer tokens
 * and fewer heads must then give the same bits. The first sequence's last latent is NaN, which no
 * other token may see. */
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/check/attention_reference.h"
#include "kernels/latent_ops.h"

enum {
    SEQUENCES = 3,
    HISTORY_ROWS = 256,
    LAYERS = 2, /* The second is used, so that the offset of a layer matters. */
    MAX_COLUMNS = MAX_LATENT_RANK + MAX_LATENT_ROPE_DIM,
};

#define QUERY_SIZE 3.0F
#define LARGEST_LATENT 3.0 /* Once it is normalised. */

struct latent_case {
    enum check_size size;
    uint32_t heads, rank, rope_dim;
    struct {
        uint32_t history, queries;
    } sequences[SEQUENCES];
    enum kv_type type;
};

static const struct latent_case cases[] = {
    {CHECK_SMALL, 4, 32, 8, {{230, 40}, {0, 1}, {530, 2}}, KV_F16},
    {CHECK_SMALL, 52, 160, 22, {{30, 4}, {260, 1}, {0, 2}}, KV_F16},
    {CHECK_SMALL, 3, 512, 64, {{60, 7}, {0, 3}, {257, 1}}, KV_F16},
    {CHECK_SMALL, 3, 64, 22, {{30, 4}, {40, 1}, {0, 2}}, KV_BF16},
    {CHECK_SMALL, 3, 512, 64, {{31, 3}, {0, 2}, {5, 1}}, KV_Q8},
    {CHECK_SMALL, 9, 160, 8, {{20, 16}, {257, 1}, {0, 2}}, KV_Q4},
    {CHECK_LARGE, 128, 512, 64, {{1000, 70}, {9000, 1}, {0, 33}}, KV_F16},
    {CHECK_LARGE, 16, 512, 64, {{4000, 300}, {33000, 2}, {255, 1}}, KV_F16},
    {CHECK_LARGE, 16, 512, 64, {{1000, 70}, {3000, 2}, {0, 33}}, KV_BF16},
    {CHECK_LARGE, 128, 512, 64, {{1000, 70}, {3000, 1}, {0, 33}}, KV_Q8},
    {CHECK_LARGE, 16, 512, 64, {{4000, 100}, {9000, 2}, {255, 1}}, KV_Q4},
};

struct latent_check {
    struct trial trial;
    const struct latent_case *shape;
    uint32_t *blocks[SEQUENCES];
    uint32_t first_tokens[SEQUENCES]; /* Where each sequence starts among all tokens. */
    uint32_t first_rows[SEQUENCES];   /* In the batch of all queries. */
    uint32_t query_rows;
    uint64_t seed;
    struct batch_span spans[SEQUENCES];
    struct trial_norm norm;
    struct trial_rows query, query_rope, key_rope, latent, out;
    struct latent_layer kv;
    struct buffer *rotation;
    float *rotations;
    float *stored;   /* The reference's cache: each token's latent, then its key. */
    float *attended; /* The device's, for the batch of all queries. */
};

static uint32_t length_of(const struct latent_case *shape, uint32_t sequence)
{
    return shape->sequences[sequence].history + shape->sequences[sequence].queries;
}

static float scale_of(const struct latent_case *shape)
{
    return 1 / sqrtf((float)(shape->rank + shape->rope_dim));
}

/* Returns the count of blocks. */
static uint32_t place_sequences(struct latent_check *check)
{
    uint32_t count = 0;
    for (uint32_t s = 0; s < SEQUENCES; s++) {
        check->first_tokens[s] = count * KV_BLOCK_TOKENS;
        check->first_rows[s] = check->query_rows;
        check->query_rows += check->shape->sequences[s].queries;
        count += DIV_UP(length_of(check->shape, s), KV_BLOCK_TOKENS);
    }
    uint32_t *blocks = trial_host(&check->trial, count, sizeof *blocks);
    for (uint32_t i = 0; i < count && blocks != NULL; i++) {
        const uint32_t other = random_below(&check->trial.run->random, i + 1);
        blocks[i] = blocks[other];
        blocks[other] = i + 1; /* Block 0 is nobody's, and stays poisoned. */
    }
    for (uint32_t s = 0; s < SEQUENCES && blocks != NULL; s++)
        check->blocks[s] = blocks + check->first_tokens[s] / KV_BLOCK_TOKENS;
    return count + 1;
}

static enum status set_up(struct latent_check *check)
{
    struct trial *trial = &check->trial;
    const struct latent_case *shape = check->shape;
    const uint32_t columns = shape->rank + shape->rope_dim;
    const uint32_t block_count = place_sequences(check);
    const uint32_t rows = MAX_OF(check->query_rows, (uint32_t)HISTORY_ROWS);
    trial_reserve(trial,
                  &(struct backend_limits){rows, shape->rank, shape->heads,
                                           .batch_blocks = block_count, .latent_columns = columns});
    check->seed = random_next(&trial->run->random);
    check->query = trial_rows(trial, check->query_rows, shape->heads * shape->rank);
    check->out = trial_rows(trial, check->query_rows, shape->heads * shape->rank);
    check->query_rope = trial_rows(trial, rows, shape->heads * shape->rope_dim);
    check->key_rope = trial_rows(trial, rows, shape->rope_dim);
    check->latent = trial_rows(trial, rows, shape->rank);
    check->norm = trial_norm(trial, NORM_RMS, shape->rank);
    check->rotation = trial_buffer(trial, sizeof(float) * rows * shape->rope_dim);
    check->rotations = trial_host(trial, rows, shape->rope_dim * sizeof(float));
    check->stored = trial_host(trial, block_count, sizeof(float) * KV_BLOCK_TOKENS * columns);
    check->attended =
        trial_host(trial, check->query_rows, check->out.device.stride * sizeof(float));
    const size_t layer_bytes = kv_latent_bytes(shape->type, shape->rank, shape->rope_dim);
    const struct trial_rows cache =
        trial_rows(trial, block_count, LAYERS * layer_bytes / sizeof(float));
    if (trial->status == STATUS_OK)
        trial_upload(trial, &cache);
    check->kv = (struct latent_layer){cache.device.buffer, layer_bytes,     LAYERS * layer_bytes,
                                      shape->rank,         shape->rope_dim, shape->type};
    return trial->status;
}

static void draw(uint64_t random, float size, uint32_t count, float *out)
{
    for (uint32_t i = 0; i < count; i++)
        out[i] = size * random_signed(&random);
}

/* A token's values follow from its number, so that it is the same in every batch. It also enters
 * the reference's cache. Other heads stay poisoned. */
static void draw_token(struct latent_check *check, uint32_t row, uint32_t token, struct range heads)
{
    const struct latent_case *shape = check->shape;
    const uint32_t rank = shape->rank, rope_dim = shape->rope_dim;
    const uint64_t seed = random_mix(check->seed + token);
    float *latent = trial_row(&check->latent, row), *key = trial_row(&check->key_rope, row);
    draw(random_mix(seed), 1.2F, rope_dim, check->rotations + (size_t)row * rope_dim);
    draw(random_mix(seed + 1), 2.0F, rope_dim, key);
    draw(random_mix(seed + 2), 5.0F, rank, latent);
    if (token + 1 == length_of(shape, 0))
        latent[rank / 2] = NAN;
    for (size_t h = heads.begin; h < heads.end; h++) {
        draw(random_mix(seed + 3 + 2 * h), QUERY_SIZE, rank,
             trial_row(&check->query, row) + h * rank);
        draw(random_mix(seed + 4 + 2 * h), QUERY_SIZE, rope_dim,
             trial_row(&check->query_rope, row) + h * rope_dim);
    }
    float *stored = check->stored + (size_t)token * (rank + rope_dim);
    reference_store_head(shape->type, &check->norm, NULL, rank, latent, stored);
    reference_store_head(shape->type == KV_BF16 ? KV_BF16 : KV_F16, &(struct trial_norm){0},
                         check->rotations + (size_t)row * rope_dim, rope_dim, key, stored + rank);
}

/* The spans are of consecutive sequences, from `first` on. */
static void store_batch(struct latent_check *check, uint32_t first, uint32_t span_count,
                        struct range heads)
{
    const struct batch_span *spans = check->spans;
    const uint32_t rows = spans[span_count - 1].first_row + spans[span_count - 1].row_count;
    struct trial_rows *const inputs[] = {&check->query_rope, &check->key_rope, &check->latent};
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        inputs[i]->count = rows;
        trial_poison(inputs[i]);
    }
    for (uint32_t s = 0; s < span_count; s++)
        for (uint32_t i = 0; i < spans[s].row_count; i++)
            draw_token(check, spans[s].first_row + i,
                       check->first_tokens[first + s] + spans[s].first_position + i, heads);
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        trial_upload(&check->trial, inputs[i]);
    struct backend *backend = check->trial.run->backend;
    backend->ops->write(backend, check->rotation, 0, check->rotations,
                        sizeof(float) * rows * check->shape->rope_dim);
    backend->ops->set_batch(backend, spans, span_count);
    backend->ops->latent_write(
        backend, &(struct latent_write_op){check->query_rope.device, check->key_rope.device,
                                           check->latent.device, heads, check->norm.device,
                                           check->rotation, check->kv});
}

static enum status store_history(struct latent_check *check, uint32_t sequence)
{
    const uint32_t history = check->shape->sequences[sequence].history;
    for (uint32_t first = 0; first < history; first += HISTORY_ROWS) {
        check->spans[0] = (struct batch_span){0, MIN_OF(history - first, (uint32_t)HISTORY_ROWS),
                                              first, check->blocks[sequence]};
        store_batch(check, sequence, 1, (struct range){0, 0});
        TRY(trial_wait(&check->trial));
    }
    return STATUS_OK;
}

/* Stores and attends up to `tokens` queries of each sequence, ending `back` from the last. `out` is
 * the check's own, or its queries. */
static enum status attend(struct latent_check *check, uint32_t tokens, uint32_t back,
                          struct range heads, const struct trial_rows *out, const float **got)
{
    const struct latent_case *shape = check->shape;
    uint32_t rows = 0;
    for (uint32_t s = 0; s < SEQUENCES; s++) {
        const uint32_t end = shape->sequences[s].queries - back % shape->sequences[s].queries;
        const uint32_t count = MIN_OF(tokens, end);
        check->spans[s] = (struct batch_span){
            rows, count, shape->sequences[s].history + end - count, check->blocks[s]};
        rows += count;
    }
    trial_poison(&check->query);
    store_batch(check, 0, SEQUENCES, heads);
    trial_upload(&check->trial, &check->query);
    trial_upload(&check->trial, &check->out);
    struct backend *backend = check->trial.run->backend;
    backend->ops->latent_attention(
        backend, &(struct latent_attention_op){check->query.device, check->query_rope.device,
                                               out->device, heads, scale_of(shape), check->kv});
    TRY(trial_download(&check->trial, out, rows, got));
    TRY(trial_expect_untouched(&check->trial, out, *got, rows,
                               (struct range){heads.begin * shape->rank, heads.end * shape->rank}));
    return STATUS_OK;
}

static enum status compare_head(struct latent_check *check, uint32_t sequence, uint32_t index,
                                uint32_t head)
{
    const struct latent_case *shape = check->shape;
    const uint32_t rank = shape->rank, columns = rank + shape->rope_dim;
    const uint32_t row = check->first_rows[sequence] + index;
    const uint32_t position = shape->sequences[sequence].history + index;
    float query[MAX_COLUMNS];
    memcpy(query, trial_row(&check->query, row) + (size_t)head * rank, rank * sizeof(float));
    reference_store_head(KV_F16, &(struct trial_norm){0},
                         check->rotations + (size_t)row * shape->rope_dim, shape->rope_dim,
                         trial_row(&check->query_rope, row) + (size_t)head * shape->rope_dim,
                         query + rank);
    const float *stored = check->stored + (size_t)check->first_tokens[sequence] * columns;
    double expected[MAX_COLUMNS];
    const double tolerance =
        LARGEST_LATENT *
        reference_attend(query, columns, scale_of(shape),
                         (struct seen_positions){stored, stored, columns, position + 1}, expected);
    const float *got = check->attended + (size_t)row * check->out.device.stride;
    for (uint32_t i = 0; i < rank; i++)
        if (trial_expect_near(&check->trial, row, head * rank + i, got[head * rank + i],
                              (struct expected){expected[i], tolerance}) != STATUS_OK)
            return error_prefix(check->trial.err, "head %u at position %u", head, position);
    return STATUS_OK;
}

/* In a large case, a long span's rows take turns to have one head compared. */
static enum status attend_all(struct latent_check *check)
{
    const struct latent_case *shape = check->shape;
    const float *got = NULL;
    TRY(attend(check, UINT32_MAX, 0, (struct range){0, shape->heads}, &check->out, &got));
    memcpy(check->attended, got, sizeof(float) * check->query_rows * check->out.device.stride);
    for (uint32_t s = 0; s < SEQUENCES; s++) {
        const uint32_t queries = shape->sequences[s].queries;
        for (uint32_t i = 0; i < queries; i++) {
            const bool every_head = shape->size == CHECK_SMALL || i + 1 == queries;
            for (uint32_t head = 0; head < shape->heads; head++) {
                if (every_head || head == i % shape->heads)
                    TRY(compare_head(check, s, i, head));
            }
        }
    }
    return STATUS_OK;
}

static enum status attend_part(struct latent_check *check, uint32_t tokens, uint32_t back,
                               struct range heads)
{
    const struct latent_case *shape = check->shape;
    const size_t stride = check->out.device.stride;
    const struct range columns = {heads.begin * shape->rank, heads.end * shape->rank};
    const float *got = NULL;
    TRY(attend(check, tokens, back, heads, &check->query, &got));
    for (uint32_t s = 0; s < SEQUENCES; s++) {
        for (uint32_t i = 0; i < check->spans[s].row_count; i++) {
            const uint32_t row = check->spans[s].first_row + i;
            const uint32_t position = check->spans[s].first_position + i;
            const uint32_t source = check->first_rows[s] + position - shape->sequences[s].history;
            if (trial_expect_bits(&check->trial, row, columns, got + row * stride + columns.begin,
                                  check->attended + source * stride + columns.begin,
                                  "the batch of all queries") != STATUS_OK)
                return error_prefix(check->trial.err, "heads %u to %u at position %u", heads.begin,
                                    heads.end, position);
        }
    }
    return STATUS_OK;
}

static enum status run_case(struct latent_check *check)
{
    const uint32_t heads = check->shape->heads;
    TRY(set_up(check));
    for (uint32_t s = 0; s < SEQUENCES; s++)
        TRY(store_history(check, s));
    TRY(attend_all(check));
    TRY(attend_part(check, 1, 1, (struct range){0, heads}));
    TRY(attend_part(check, 35, 3, (struct range){0, heads}));
    return attend_part(check, 5, 0, (struct range){heads / 3, heads - 1});
}

enum status check_latent_attention(struct check_run *run, enum kv_type type, struct error *err)
{
    for (const struct latent_case *shape = cases; shape < cases + COUNT_OF(cases); shape++) {
        if (shape->size != run->size || shape->type != type)
            continue;
        struct latent_check check = {.trial = {.run = run, .err = err}, .shape = shape};
        const enum status status = run_case(&check);
        trial_close(&check.trial);
        if (status != STATUS_OK)
            return error_prefix(err, "latent attention with %u heads of %u + %u", shape->heads,
                                shape->rank, shape->rope_dim);
    }
    return STATUS_OK;
}
