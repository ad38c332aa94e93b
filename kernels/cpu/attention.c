/* attention.c: shares flash attention among threads, and merges its tiles.
 *
 * A task is normally a whole query group, which merges each tile as it goes. A group that would
 * hold up the other threads, such as one token over a long context, is split: several tasks save
 * their tiles' results, and a second pass merges those in the same order. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/cpu/attention_tile.h"
#include "kernels/kv_rounding.h"

enum {
    TASKS_PER_THREAD = 8,
    /* Holds a 128K-token context of 64 heads of 128. Groups past it are not split. */
    SAVED_TILES_BYTES = 40 << 20,
    SAVED_LATENT_TOKENS = 160 << 10, /* Latent attention has room for a context of this length. */
    MERGE_QUERIES = 8,               /* Of one task of the second pass. */
};

struct attention_task {
    struct query_group group;
    struct range tiles;
    char *saved; /* For a split group, the result of its first tile; otherwise NULL. */
};

struct attention_job {
    const struct cpu_backend *cpu;
    const struct attention_problem *problem;
    const struct attention_op *op;
    uint32_t value_stride;
    struct attention_task *tasks;
    uint32_t task_count;
    struct attention_task *merges; /* One for each split group. */
    uint32_t merge_count;
    uint32_t merge_parts; /* The tasks that the largest of them takes. */
    char *saved;
    size_t saved_bytes;
};

struct workspace {
    float scores[MAX_GROUP_QUERIES * TILE_KEYS];
    float queries[MAX_GROUP_QUERIES * MAX_KEY_SIZE];
    float tile_values[MAX_GROUP_QUERIES * MAX_VALUE_SIZE];
    float total_values[MAX_GROUP_QUERIES * MAX_VALUE_SIZE];
    struct softmax_state tile_states[MAX_GROUP_QUERIES];
    struct softmax_state totals[MAX_GROUP_QUERIES];
};

/* A split group is above one share of the work, so there are fewer of them than shares. */
static size_t share_count(uint32_t thread_count)
{
    return (size_t)thread_count * TASKS_PER_THREAD;
}

static size_t task_list_bytes(const struct backend_limits *limits, uint32_t thread_count)
{
    size_t count = (size_t)limits->rows * limits->query_heads + 2 * share_count(thread_count);
    return ROUND_UP(count * sizeof(struct attention_task), MATRIX_ALIGNMENT);
}

static size_t saved_room(const struct backend_limits *limits)
{
    const size_t tile_bytes = (size_t)limits->query_heads * limits->latent_columns * sizeof(float);
    return MAX_OF((size_t)SAVED_TILES_BYTES, SAVED_LATENT_TOKENS / TILE_KEYS * tile_bytes);
}

struct scratch_size cpu_attention_scratch(const struct backend_limits *limits,
                                          uint32_t thread_count)
{
    return (struct scratch_size){task_list_bytes(limits, thread_count) + saved_room(limits),
                                 sizeof(struct workspace)};
}

static size_t query_count(const struct query_group *group)
{
    return (size_t)group->tokens * group->heads;
}

static struct range group_tiles(const struct attention_job *job, const struct query_group *group)
{
    struct range keys = attention_group_keys(group, job->op->window);
    return (struct range){keys.begin / TILE_KEYS, DIV_UP(keys.end, TILE_KEYS)};
}

static size_t saved_tile_bytes(const struct attention_job *job, const struct query_group *group)
{
    size_t bytes = job->value_stride * sizeof(float) + sizeof(struct softmax_state);
    return ROUND_UP(query_count(group) * bytes, MATRIX_ALIGNMENT);
}

static struct tile_result saved_tile(const struct attention_job *job,
                                     const struct attention_task *task, uint32_t tile)
{
    size_t index = tile - group_tiles(job, &task->group).begin;
    float *values = (float *)(task->saved + index * saved_tile_bytes(job, &task->group));
    return (struct tile_result){
        (struct softmax_state *)(values + query_count(&task->group) * job->value_stride), values};
}

static float *head_in_batch(struct activations batch, size_t head_size,
                            const struct query_group *group, size_t query)
{
    return cpu_row(batch, group->first_row + query / group->heads) +
           (group->first_head + query % group->heads) * head_size;
}

static void load_queries(const struct attention_job *job, const struct query_group *group,
                         float *out)
{
    const struct attention_problem *problem = job->problem;
    const size_t size = job->op->kv.head_dim, rest = problem->key_size - size;
    for (size_t q = 0; q < query_count(group); q++, out += problem->key_size) {
        memcpy(out, head_in_batch(job->op->query, size, group, q), size * sizeof(float));
        if (kv_is_quantised(job->op->kv.type))
            kv_mix(out, size);
        if (rest > 0)
            memcpy(out + size, head_in_batch(problem->query_rope, rest, group, q),
                   rest * sizeof(float));
    }
}

static void start_totals(struct range queries, struct workspace *space)
{
    for (size_t q = queries.begin; q < queries.end; q++)
        space->totals[q] = (struct softmax_state){-INFINITY, 0.0F};
}

static void merge_tile(const struct attention_job *job, struct range queries,
                       struct tile_result tile, struct workspace *space)
{
    for (size_t q = queries.begin; q < queries.end; q++) {
        float *total = space->total_values + q * job->value_stride;
        const float *part = tile.values + q * job->value_stride;
        if (space->totals[q].sum == 0.0F) {
            space->totals[q] = tile.states[q];
            memcpy(total, part, job->value_stride * sizeof(float));
        } else if (tile.states[q].sum != 0.0F) {
            job->cpu->kernels->merge(&space->totals[q], total, tile.states[q], part,
                                     job->value_stride, job->op->scale);
        }
    }
}

static void write_totals(const struct attention_job *job, const struct query_group *group,
                         struct range queries, struct workspace *space)
{
    const size_t size = job->op->kv.head_dim;
    for (size_t q = queries.begin; q < queries.end; q++) {
        float *total = space->total_values + q * job->value_stride;
        float inverse = 1.0F / space->totals[q].sum;
        for (float *block = total; block < total + job->value_stride; block += PANEL_COLUMNS)
            for (size_t i = 0; i < PANEL_COLUMNS; i++)
                block[i] *= inverse;
        if (kv_is_quantised(job->op->kv.type))
            kv_mix(total, size);
        memcpy(head_in_batch(job->op->out, size, group, q), total, size * sizeof(float));
    }
}

static void run_task(void *context, uint32_t index, uint32_t thread)
{
    const struct attention_job *job = context;
    const struct attention_task *task = &job->tasks[index];
    const struct query_group *group = &task->group;
    const struct range queries = {0, query_count(group)};
    struct workspace *space = cpu_thread_scratch(job->cpu, thread);
    load_queries(job, group, space->queries);
    start_totals(queries, space);
    for (uint32_t tile = task->tiles.begin; tile < task->tiles.end; tile++) {
        struct tile_result result = {space->tile_states, space->tile_values};
        if (task->saved != NULL)
            result = saved_tile(job, task, tile);
        attention_tile(job->cpu->kernels, job->problem, group, tile, space->queries, space->scores,
                       result);
        if (task->saved == NULL)
            merge_tile(job, queries, result, space);
    }
    if (task->saved == NULL)
        write_totals(job, group, queries, space);
}

static void run_merge(void *context, uint32_t index, uint32_t thread)
{
    const struct attention_job *job = context;
    const struct attention_task *task = &job->merges[index / job->merge_parts];
    const uint32_t first = index % job->merge_parts * MERGE_QUERIES;
    const struct range queries = {first, MIN_OF(first + MERGE_QUERIES, query_count(&task->group))};
    struct workspace *space = cpu_thread_scratch(job->cpu, thread);
    start_totals(queries, space);
    for (uint32_t tile = task->tiles.begin; tile < task->tiles.end; tile++)
        merge_tile(job, queries, saved_tile(job, task, tile), space);
    write_totals(job, &task->group, queries, space);
}

/* Adds the tasks of a group, none much above share_cost, which counts queries times tiles. */
static void plan_group(struct attention_job *job, struct query_group group, uint64_t share_cost)
{
    struct attention_task task = {group, group_tiles(job, &group), NULL};
    const struct range tiles = task.tiles;
    const uint64_t tile_count = tiles.end - tiles.begin;
    const uint64_t cost = tile_count * query_count(&group);
    uint64_t pieces = MIN_OF(DIV_UP(cost, share_cost), tile_count);
    const size_t bytes = tile_count * saved_tile_bytes(job, &group);
    if (pieces > 1 && job->saved_bytes + bytes <= saved_room(&job->cpu->limits)) {
        task.saved = job->saved + job->saved_bytes;
        job->saved_bytes += bytes;
        job->merges[job->merge_count++] = task;
        job->merge_parts = MAX_OF(job->merge_parts, DIV_UP(query_count(&group), MERGE_QUERIES));
    } else {
        pieces = 1;
    }
    for (uint64_t piece = 0; piece < pieces; piece++) {
        task.tiles.begin = tiles.begin + (uint32_t)(tile_count * piece / pieces);
        task.tiles.end = tiles.begin + (uint32_t)(tile_count * (piece + 1) / pieces);
        job->tasks[job->task_count++] = task;
    }
}

static void plan_span(struct attention_job *job, const struct batch_span *span, uint64_t share_cost)
{
    const struct attention_op *op = job->op;
    for (uint32_t head = op->query_heads.begin, heads; head < op->query_heads.end; head += heads) {
        uint32_t end = MIN_OF(ROUND_UP(head + 1, op->group_size), op->query_heads.end);
        heads = MIN_OF(end - head, (uint32_t)MAX_GROUP_QUERIES);
        const uint32_t tokens = MAX_GROUP_QUERIES / heads;
        for (uint32_t t = 0; t < span->row_count; t += tokens)
            plan_group(job,
                       (struct query_group){
                           .blocks = span->blocks,
                           .first_row = span->first_row + t,
                           .first_position = span->first_position + t,
                           .tokens = MIN_OF(tokens, span->row_count - t),
                           .first_head = head,
                           .heads = heads,
                       },
                       share_cost);
    }
}

/* One share of an upper bound on the batch's cost. */
static uint64_t share_cost_of(const struct attention_job *job, uint32_t thread_count)
{
    const struct attention_op *op = job->op;
    uint64_t cost = 0;
    for (uint32_t s = 0; s < job->cpu->span_count; s++) {
        const struct batch_span *span = &job->cpu->spans[s];
        const struct query_group whole = {.first_position = span->first_position,
                                          .tokens = span->row_count};
        struct range tiles = group_tiles(job, &whole);
        cost += (uint64_t)span->row_count * (tiles.end - tiles.begin);
    }
    cost *= op->query_heads.end - op->query_heads.begin;
    return thread_count == 1 ? cost : DIV_UP(cost, share_count(thread_count));
}

static void attend(const struct cpu_backend *cpu, const struct attention_problem *problem)
{
    const struct attention_op *op = &problem->op;
    assert(op->query_heads.end <= cpu->limits.query_heads);
    const uint32_t thread_count = thread_pool_size(cpu->pool);
    struct attention_task *lists = (struct attention_task *)cpu->shared_scratch->data;
    struct attention_job job = {
        .cpu = cpu,
        .problem = problem,
        .op = op,
        .value_stride = ROUND_UP(op->kv.head_dim, PANEL_COLUMNS),
        .merges = lists,
        .tasks = lists + share_count(thread_count),
        .saved = cpu->shared_scratch->data + task_list_bytes(&cpu->limits, thread_count),
    };
    const uint64_t share_cost = share_cost_of(&job, thread_count);
    for (uint32_t s = 0; s < cpu->span_count; s++)
        plan_span(&job, &cpu->spans[s], share_cost);
    thread_pool_run(cpu->pool, job.task_count, run_task, &job);
    thread_pool_run(cpu->pool, job.merge_count * job.merge_parts, run_merge, &job);
}

void cpu_attention(struct backend *backend, const struct attention_op *op)
{
    assert(op->kv.head_dim <= MAX_HEAD_DIM);
    attend(cpu_of(backend), &(struct attention_problem){*op, .key_size = op->kv.head_dim});
}

void cpu_latent_attention(struct backend *backend, const struct latent_attention_op *op)
{
    const struct latent_layer *kv = &op->kv;
    assert(kv->rank <= MAX_LATENT_RANK && kv->rope_dim <= MAX_LATENT_ROPE_DIM && kv->rope_dim > 0);
    attend(cpu_of(backend), &(struct attention_problem){latent_as_attention(op), op->query_rope,
                                                        kv->rank + kv->rope_dim});
}
