/* attention_check.c: kv_write() and attention() together, since the cache's order is the device's.
 *
 * The cache starts as NaN, and its blocks are shuffled. Each sequence's history is stored; then one
 * ragged batch stores and attends its last tokens, which are compared with float64. Parts of that
 * batch, down to one token, must then give the same bits. */
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/check/attention_reference.h"

enum {
    MAX_LISTED = 4,
    MAX_SEQUENCES = 80,
    CROWD_MAX_LENGTH = 150,
    HISTORY_ROWS = 512,
    LAYERS = 2, /* The second is used, so that the offset of a layer matters. */
};

#define QUERY_SIZE 3.0F /* With keys of ±2, scores have a deviation of about 2. */
#define KEY_SIZE 2.0F

struct sequence_shape {
    uint32_t history, queries;
};

struct attention_case {
    enum check_size size;
    uint32_t heads, kv_heads, head_dim;
    struct sequence_shape sequences[MAX_LISTED];
    uint32_t crowd; /* More sequences, each with one query. */
    uint32_t window;
    enum norm_kind norm;
    bool unrotated;
    struct range shard; /* Of query heads; {0, 0} for all. */
    enum kv_type type;
};

static const struct attention_case cases[] = {
    {CHECK_SMALL, 4, 1, 128, {{30, 37}, {0, 1}}, .norm = NORM_RMS},
    {CHECK_SMALL, 2, 1, 64, {{1050, 20}, {31, 2}}, .crowd = 2},
    {CHECK_SMALL, 3, 1, 40, {{250, 70}, {0, 5}}, .window = 75},
    {CHECK_SMALL, 14, 2, 8, {{120, 10}}, .crowd = 1, .shard = {5, 10}},
    {CHECK_SMALL, 2, 2, 12, {{0, 130}}, .norm = NORM_LAYER, .unrotated = true},
    {CHECK_SMALL, 1, 1, 256, {{60, 18}}, .window = 33},
    {CHECK_SMALL, 20, 1, 80, {{255, 2}}, .window = 1},
    {CHECK_SMALL, 3, 1, 40, {{90, 45}, {260, 1}}, .window = 75, .type = KV_BF16},
    {CHECK_SMALL, 4, 1, 128, {{30, 34}, {0, 1}}, .norm = NORM_RMS, .type = KV_Q8},
    {CHECK_SMALL, 6, 2, 12, {{270, 3}}, .crowd = 1, .shard = {2, 5}, .type = KV_Q8},
    {CHECK_SMALL, 3, 1, 80, {{60, 44}, {0, 2}}, .window = 41, .type = KV_Q4},
    {CHECK_SMALL, 1, 1, 256, {{258, 2}}, .unrotated = true, .type = KV_Q4},
    {CHECK_LARGE, 32, 8, 128, {{0, 1100}, {8000, 300}, {4095, 1}}, .crowd = 60},
    {CHECK_LARGE, 8, 2, 128, {{33000, 70}, {16383, 2}}, .norm = NORM_RMS},
    {CHECK_LARGE, 32, 8, 128, {{6000, 200}, {4090, 12}}, .window = 4096, .shard = {6, 19}},
    {CHECK_LARGE, 28, 4, 128, {{2000, 257}}, .crowd = 8},
    {CHECK_LARGE, 32, 8, 64, {{5000, 513}}, .crowd = 33},
    {CHECK_LARGE, 8, 4, 256, {{3000, 200}}, .crowd = 8, .window = 1024},
    {CHECK_LARGE, 12, 12, 96, {{700, 324}}, .unrotated = true},
    {CHECK_LARGE, 8, 4, 256, {{3000, 200}}, .crowd = 8, .window = 1024, .type = KV_BF16},
    {CHECK_LARGE, 32, 8, 128, {{8000, 300}, {4095, 1}}, .crowd = 33, .type = KV_Q8},
    {CHECK_LARGE, 32, 8, 64, {{5000, 513}}, .crowd = 8, .shard = {6, 19}, .type = KV_Q4},
};

struct sequence {
    struct sequence_shape shape;
    uint32_t *blocks;
    size_t first_position; /* In the reference's keys and values. */
    uint32_t first_row;    /* In the batch of all queries. */
};

struct attention_check {
    struct trial trial;
    const struct attention_case *shape;
    struct sequence sequences[MAX_SEQUENCES];
    struct batch_span spans[MAX_SEQUENCES];
    uint32_t sequence_count, query_rows;
    struct kv_write_op write;
    struct attention_op attend;
    struct range columns; /* Of the query heads in use. */
    struct trial_norm query_norm, key_norm;
    struct trial_rows query, key, value, out;
    float *rotations;
    float *keys, *values;      /* The reference's cache, with the stride of `key`. */
    float *queries, *attended; /* The device's, for the batch of all queries. */
};

static void list_sequences(struct attention_check *check)
{
    const struct attention_case *shape = check->shape;
    for (uint32_t i = 0; i < MAX_LISTED && shape->sequences[i].queries > 0; i++)
        check->sequences[check->sequence_count++].shape = shape->sequences[i];
    for (uint32_t i = 0; i < shape->crowd; i++)
        check->sequences[check->sequence_count++].shape =
            (struct sequence_shape){random_below(&check->trial.run->random, CROWD_MAX_LENGTH), 1};
}

/* Returns the count of blocks. */
static uint32_t place_sequences(struct attention_check *check)
{
    uint32_t block_count = 0;
    for (struct sequence *s = check->sequences; s < check->sequences + check->sequence_count; s++) {
        s->first_position = (size_t)block_count * KV_BLOCK_TOKENS;
        s->first_row = check->query_rows;
        check->query_rows += s->shape.queries;
        block_count += DIV_UP(s->shape.history + s->shape.queries, KV_BLOCK_TOKENS);
    }
    uint32_t *blocks = trial_host(&check->trial, block_count, sizeof *blocks);
    for (uint32_t i = 0; i < block_count && blocks != NULL; i++) {
        const uint32_t other = random_below(&check->trial.run->random, i + 1);
        blocks[i] = blocks[other];
        blocks[other] = i + 1; /* Block 0 is nobody's, and stays poisoned. */
    }
    for (uint32_t i = 0; i < check->sequence_count && blocks != NULL; i++)
        check->sequences[i].blocks = blocks + check->sequences[i].first_position / KV_BLOCK_TOKENS;
    return block_count + 1;
}

static struct kv_layer make_cache(struct attention_check *check, struct range heads,
                                  uint32_t block_count)
{
    const uint32_t head_dim = check->shape->head_dim;
    const size_t layer_bytes =
        (heads.end - heads.begin) * kv_head_bytes(check->shape->type, head_dim);
    const struct trial_rows memory =
        trial_rows(&check->trial, block_count, LAYERS * layer_bytes / sizeof(float));
    if (check->trial.status == STATUS_OK)
        trial_upload(&check->trial, &memory);
    return (struct kv_layer){
        memory.device.buffer, layer_bytes, LAYERS * layer_bytes, heads, head_dim,
        check->shape->type};
}

static enum status set_up(struct attention_check *check)
{
    struct trial *trial = &check->trial;
    const struct attention_case *shape = check->shape;
    const uint32_t head_dim = shape->head_dim, group_size = shape->heads / shape->kv_heads;
    const struct range heads =
        shape->shard.end > 0 ? shape->shard : (struct range){0, shape->heads};
    const struct range kv_heads = {heads.begin / group_size, DIV_UP(heads.end, group_size)};
    check->columns = (struct range){heads.begin * head_dim, heads.end * head_dim};
    list_sequences(check);
    const uint32_t block_count = place_sequences(check);
    const uint32_t rows = MAX_OF(check->query_rows, (uint32_t)HISTORY_ROWS);
    trial_reserve(trial, &(struct backend_limits){rows, shape->heads * head_dim, shape->heads,
                                                  .batch_blocks = block_count});
    check->query = trial_rows(trial, rows, shape->heads * head_dim);
    check->out = trial_rows(trial, rows, shape->heads * head_dim);
    check->key = trial_rows(trial, rows, shape->kv_heads * head_dim);
    check->value = trial_rows(trial, rows, shape->kv_heads * head_dim);
    check->query_norm = trial_norm(trial, shape->norm, head_dim);
    check->key_norm = trial_norm(trial, shape->norm, head_dim);
    check->rotations = trial_host(trial, rows, head_dim * sizeof(float));
    const size_t block_bytes = KV_BLOCK_TOKENS * sizeof(float) * check->key.device.stride;
    check->keys = trial_host(trial, block_count, block_bytes);
    check->values = trial_host(trial, block_count, block_bytes);
    check->queries = trial_host(trial, rows, check->query.device.stride * sizeof(float));
    check->attended = trial_host(trial, rows, check->query.device.stride * sizeof(float));
    check->write = (struct kv_write_op){
        check->query.device,
        check->key.device,
        check->value.device,
        heads,
        check->query_norm.device,
        check->key_norm.device,
        .rotation = shape->unrotated ? NULL : trial_buffer(trial, rows * head_dim * sizeof(float)),
    };
    check->write.kv = make_cache(check, kv_heads, block_count);
    check->attend = (struct attention_op){
        check->query.device, check->out.device,          heads,          group_size,
        shape->window,       1 / sqrtf((float)head_dim), check->write.kv};
    return trial->status;
}

static void draw(uint64_t *random, const struct trial_rows *rows, uint32_t row,
                 struct range columns, float size)
{
    for (uint32_t i = columns.begin; i < columns.end; i++)
        trial_row(rows, row)[i] = size * random_signed(random);
}

static const float *rotation_of(const struct attention_check *check, uint32_t row)
{
    return check->shape->unrotated ? NULL : check->rotations + row * check->shape->head_dim;
}

/* Draws one token, and stores it in the reference's cache. Other shards' heads stay poisoned. */
static void draw_token(struct attention_check *check, uint32_t row, size_t position)
{
    uint64_t *random = &check->trial.run->random;
    const uint32_t head_dim = check->shape->head_dim;
    const struct range heads = check->write.kv.heads;
    const struct range kv_columns = {heads.begin * head_dim, heads.end * head_dim};
    for (uint32_t i = 0; i < head_dim; i++)
        check->rotations[row * head_dim + i] = 1.2F * random_signed(random);
    draw(random, &check->query, row, check->columns, QUERY_SIZE);
    draw(random, &check->key, row, kv_columns, KEY_SIZE);
    draw(random, &check->value, row, kv_columns, 1.0F);
    const size_t stored = position * check->key.device.stride;
    for (uint32_t first = kv_columns.begin; first < kv_columns.end; first += head_dim) {
        reference_store_head(check->shape->type, &check->key_norm, rotation_of(check, row),
                             head_dim, trial_row(&check->key, row) + first,
                             check->keys + stored + first);
        reference_store_head(check->shape->type, &(struct trial_norm){0}, NULL, head_dim,
                             trial_row(&check->value, row) + first, check->values + stored + first);
    }
}

static void start_batch(struct attention_check *check, uint32_t rows)
{
    struct trial_rows *const all[] = {&check->query, &check->key, &check->value, &check->out};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        all[i]->count = rows;
        trial_poison(all[i]);
    }
}

static void store_batch(struct attention_check *check, uint32_t span_count)
{
    struct backend *backend = check->trial.run->backend;
    trial_upload(&check->trial, &check->query);
    trial_upload(&check->trial, &check->key);
    trial_upload(&check->trial, &check->value);
    if (check->write.rotation != NULL)
        backend->ops->write(backend, check->write.rotation, 0, check->rotations,
                            sizeof(float) * check->query.count * check->shape->head_dim);
    backend->ops->set_batch(backend, check->spans, span_count);
    backend->ops->kv_write(backend, &check->write);
}

static enum status store_history(struct attention_check *check, const struct sequence *sequence)
{
    for (uint32_t first = 0; first < sequence->shape.history; first += HISTORY_ROWS) {
        const uint32_t rows = MIN_OF(sequence->shape.history - first, (uint32_t)HISTORY_ROWS);
        start_batch(check, rows);
        for (uint32_t row = 0; row < rows; row++)
            draw_token(check, row, sequence->first_position + first + row);
        check->spans[0] = (struct batch_span){0, rows, first, sequence->blocks};
        store_batch(check, 1);
        TRY(trial_wait(&check->trial));
    }
    return STATUS_OK;
}

static enum status compare_query(struct attention_check *check, uint32_t row, uint32_t first)
{
    const uint32_t head_dim = check->shape->head_dim;
    double expected[MAX_HEAD_DIM], largest = 0;
    reference_position_head(&check->query_norm, rotation_of(check, row), head_dim,
                            trial_row(&check->query, row) + first, expected);
    for (uint32_t i = 0; i < head_dim; i++)
        largest = fmax(largest, fabs(expected[i]));
    const float *got = check->queries + (size_t)row * check->query.device.stride;
    for (uint32_t i = 0; i < head_dim; i++)
        TRY(trial_expect_near(&check->trial, row, first + i, got[first + i],
                              (struct expected){expected[i], 32 * F32_ROUNDING * largest}));
    return STATUS_OK;
}

static enum status store_queries(struct attention_check *check)
{
    const uint32_t rows = check->query_rows;
    start_batch(check, rows);
    for (uint32_t i = 0; i < check->sequence_count; i++) {
        const struct sequence *s = &check->sequences[i];
        check->spans[i] =
            (struct batch_span){s->first_row, s->shape.queries, s->shape.history, s->blocks};
        for (uint32_t row = 0; row < s->shape.queries; row++)
            draw_token(check, s->first_row + row, s->first_position + s->shape.history + row);
    }
    store_batch(check, check->sequence_count);
    const float *got = NULL;
    TRY(trial_download(&check->trial, &check->query, rows, &got));
    memcpy(check->queries, got, sizeof(float) * rows * check->query.device.stride);
    for (uint32_t row = 0; row < rows; row++)
        for (uint32_t i = check->columns.begin; i < check->columns.end; i += check->shape->head_dim)
            TRY(compare_query(check, row, i));
    return trial_expect_untouched(&check->trial, &check->query, got, rows, check->columns);
}

static enum status attend(struct attention_check *check, const float **got)
{
    struct backend *backend = check->trial.run->backend;
    trial_upload(&check->trial, &check->out);
    backend->ops->attention(backend, &check->attend);
    TRY(trial_download(&check->trial, &check->out, check->out.count, got));
    return trial_expect_untouched(&check->trial, &check->out, *got, check->out.count,
                                  check->columns);
}

static enum status compare_head(struct attention_check *check, const struct sequence *sequence,
                                uint32_t query, uint32_t head)
{
    const struct attention_op *op = &check->attend;
    const uint32_t head_dim = op->kv.head_dim, row = sequence->first_row + query;
    const uint32_t end = sequence->shape.history + query + 1;
    const uint32_t count = op->window > 0 ? MIN_OF(end, op->window) : end;
    const size_t stride = check->key.device.stride;
    const size_t first =
        (sequence->first_position + end - count) * stride + head / op->group_size * head_dim;
    const size_t place = (size_t)row * op->out.stride + head * head_dim;
    double expected[MAX_HEAD_DIM];
    const double tolerance = reference_attend(
        check->queries + place, head_dim, op->scale,
        (struct seen_positions){check->keys + first, check->values + first, stride, count},
        expected);
    for (uint32_t i = 0; i < head_dim; i++)
        if (trial_expect_near(&check->trial, row, head * head_dim + i, check->attended[place + i],
                              (struct expected){expected[i], tolerance}) != STATUS_OK)
            return error_prefix(check->trial.err, "head %u at position %u", head, end - 1);
    return STATUS_OK;
}

/* In a large case, a long span's rows take turns to have one head compared. */
static enum status attend_all(struct attention_check *check)
{
    const struct range heads = check->attend.query_heads;
    const float *got = NULL;
    TRY(attend(check, &got));
    memcpy(check->attended, got, sizeof(float) * check->query_rows * check->out.device.stride);
    for (struct sequence *s = check->sequences; s < check->sequences + check->sequence_count; s++) {
        for (uint32_t query = 0; query < s->shape.queries; query++) {
            const bool all = check->shape->size == CHECK_SMALL || query + 1 == s->shape.queries;
            const uint32_t step = all ? 1 : heads.end - heads.begin;
            for (uint32_t head = heads.begin + query % step; head < heads.end; head += step)
                TRY(compare_head(check, s, query, head));
        }
    }
    return STATUS_OK;
}

/* Attends again up to `tokens` queries of each of the first sequences, ending `back` from the last.
 */
static enum status attend_part(struct attention_check *check, uint32_t sequence_count,
                               uint32_t tokens, uint32_t back)
{
    const size_t stride = check->query.device.stride;
    uint32_t sources[MAX_SEQUENCES], rows = 0;
    for (uint32_t i = 0; i < sequence_count; i++) {
        const struct sequence *s = &check->sequences[i];
        const uint32_t end = s->shape.queries - back % s->shape.queries;
        const uint32_t count = MIN_OF(tokens, end);
        check->spans[i] =
            (struct batch_span){rows, count, s->shape.history + end - count, s->blocks};
        sources[i] = s->first_row + end - count;
        rows += count;
    }
    start_batch(check, rows);
    for (uint32_t i = 0; i < sequence_count; i++)
        memcpy(trial_row(&check->query, check->spans[i].first_row),
               check->queries + sources[i] * stride,
               check->spans[i].row_count * stride * sizeof(float));
    trial_upload(&check->trial, &check->query);
    struct backend *backend = check->trial.run->backend;
    backend->ops->set_batch(backend, check->spans, sequence_count);
    const float *got = NULL;
    TRY(attend(check, &got));
    for (uint32_t i = 0; i < sequence_count; i++) {
        for (uint32_t k = 0; k < check->spans[i].row_count; k++) {
            const uint32_t row = check->spans[i].first_row + k, begin = check->columns.begin;
            if (trial_expect_bits(&check->trial, row, check->columns, got + row * stride + begin,
                                  check->attended + (sources[i] + k) * stride + begin,
                                  "the batch of all queries") != STATUS_OK)
                return error_prefix(check->trial.err, "%u rows of %u sequences, at position %u",
                                    rows, sequence_count, check->spans[i].first_position + k);
        }
    }
    return STATUS_OK;
}

static enum status attend_parts(struct attention_check *check)
{
    TRY(attend_part(check, 1, 1, 0));
    TRY(attend_part(check, check->sequence_count, 1, 1));
    TRY(attend_part(check, check->sequence_count, 5, 3));
    if (check->shape->size == CHECK_SMALL)
        return STATUS_OK;
    for (uint32_t back = 0; back < check->sequences[0].shape.queries; back += 61) {
        TRY(attend_part(check, check->sequence_count, 1, back));
        TRY(attend_part(check, check->sequence_count, 61, back));
    }
    return STATUS_OK;
}

static enum status run_case(struct attention_check *check, const char **operation)
{
    TRY(set_up(check));
    for (uint32_t i = 0; i < check->sequence_count; i++)
        TRY(store_history(check, &check->sequences[i]));
    TRY(store_queries(check));
    *operation = "attention";
    TRY(attend_all(check));
    return attend_parts(check);
}

enum status check_attention(struct check_run *run, enum kv_type type, struct error *err)
{
    for (const struct attention_case *shape = cases; shape < cases + COUNT_OF(cases); shape++) {
        if (shape->size != run->size || shape->type != type)
            continue;
        struct attention_check check = {.trial = {.run = run, .err = err}, .shape = shape};
        const char *operation = "kv_write";
        const enum status status = run_case(&check, &operation);
        trial_close(&check.trial);
        if (status != STATUS_OK)
            return error_prefix(err, "%s with %u heads of %u over %u KV heads, window %u",
                                operation, shape->heads, shape->head_dim, shape->kv_heads,
                                shape->window);
    }
    return STATUS_OK;
}
