/* engine.c: joins the scheduler and the executor, and keeps their steps in flight. */
#include "engine/engine.h"

#include <assert.h>
#include <stdlib.h>

#include "base/macros.h"
#include "engine/flight.h"
#include "engine/local_executor.h"
#include "engine/options.h"
#include "kvstore/device_tier_owner.h"

struct engine {
    uint32_t vocab_size;
    uint32_t max_context;
    struct block_id model_id;
    struct scheduler *scheduler;
    struct executor *executor;
    enum status (*check_weights)(const void *context, struct error *err);
    const void *check_context;
    struct device_tier *tier;
    struct block_pool *pool; /* The tier's. */
    struct flight *flights;  /* The executor's depth of them, the oldest first. */
    uint32_t depth;
    uint32_t flight_count; /* Between calls they are all committed, and fewer than the depth. */
    struct error lasting_failure;
    struct engine_event *events;
    struct engine_notice *notices;
    struct engine_events report; /* Of the call under way. */
    uint64_t generated_tokens;
};

static bool is_pipeline(const struct executor *executor)
{
    return executor->depth > 1 && !executor->feeds_tokens;
}

/* Whether the pool must know which step writes each block, and until when it may be touched. */
static bool writes_later(const struct executor *executor)
{
    return executor->computes_later || is_pipeline(executor);
}

static enum status allocate_flights(struct engine *engine, uint32_t max_batch, struct error *err)
{
    const size_t places = (size_t)engine->executor->depth * max_batch;
    engine->flights = calloc(engine->executor->depth, sizeof *engine->flights);
    engine->events = calloc(places, sizeof *engine->events);
    engine->notices = calloc(places, SCHEDULER_NOTICES_PER_PLACE * sizeof *engine->notices);
    if (engine->flights == NULL || engine->events == NULL || engine->notices == NULL)
        return error_no_memory(err);
    while (engine->depth < engine->executor->depth)
        TRY(flight_allocate(&engine->flights[engine->depth++], max_batch, err));
    return STATUS_OK;
}

static enum status build(struct engine *engine, const struct model_description *description,
                         const struct engine_options *options, struct error *err)
{
    struct executor *executor = engine->executor;
    struct scheduler_options scheduling;
    struct forward_options forward_options;
    TRY(engine_options_resolve(description, options, &scheduling, &forward_options, err));
    scheduling.stages = is_pipeline(executor) ? executor->depth : 0;
    engine->max_context = forward_options.max_history;
    engine->vocab_size = description->vocab_size;
    engine->model_id =
        block_id_of_model(options->fingerprint, sizeof options->fingerprint,
                          kv_type_names[description->kv_type], executor->numerics_class);
    engine->check_weights = options->check_weights;
    engine->check_context = options->check_context;
    TRY(allocate_flights(engine, scheduling.max_batch, err));
    TRY(executor->ops->create_tier(executor, &engine->tier, err));
    engine->pool = device_tier_pool(engine->tier);
    return scheduler_create(&scheduling, engine->pool, &engine->scheduler, err);
}

enum status engine_create_on(struct executor *executor, const struct model_description *description,
                             const struct engine_options *options, struct engine **out,
                             struct error *err)
{
    assert(executor->depth > 0 && (executor->depth == 2 || !executor->feeds_tokens));
    struct engine *engine = calloc(1, sizeof *engine);
    if (engine == NULL) {
        executor->ops->destroy(executor);
        return error_no_memory(err);
    }
    engine->executor = executor;
    enum status status = build(engine, description, options, err);
    if (status != STATUS_OK) {
        engine_destroy(engine);
        return status;
    }
    *out = engine;
    return STATUS_OK;
}

enum status engine_create(struct backend *backend, const struct model_weights *weights,
                          const struct engine_options *options, struct engine **out,
                          struct error *err)
{
    struct forward_options forward_options;
    struct executor *executor;
    TRY(engine_forward_options(&weights->description, options, &forward_options, err));
    TRY(local_executor_create(backend, weights, &forward_options, &executor, err));
    return engine_create_on(executor, &weights->description, options, out, err);
}

void engine_destroy(struct engine *engine)
{
    if (engine == NULL)
        return;
    device_tier_close(engine->tier);
    engine->executor->ops->destroy(engine->executor);
    scheduler_destroy(engine->scheduler);
    device_tier_release(engine->tier);
    for (uint32_t i = 0; i < engine->depth; i++)
        flight_free(&engine->flights[i]);
    free(engine->flights);
    free(engine->events);
    free(engine->notices);
    free(engine);
}

uint32_t engine_max_context(const struct engine *engine)
{
    return engine->max_context;
}

struct device_tier *engine_device_tier(const struct engine *engine)
{
    return engine->tier;
}

enum status engine_add(struct engine *engine, const struct engine_request *request,
                       struct error *err)
{
    TRY(engine_request_validate(request, engine->vocab_size, engine->max_context, err));
    TRY(scheduler_check_room(engine->scheduler, request->id, err));
    struct sequence *sequence = sequence_create(request, engine->max_context, &engine->model_id);
    if (sequence == NULL)
        return error_no_memory(err);
    scheduler_add(engine->scheduler, sequence);
    return STATUS_OK;
}

static void forget(struct engine *engine, struct sequence *sequence)
{
    for (uint32_t i = 0; i < engine->flight_count; i++)
        flight_forget(&engine->flights[i], sequence);
    scheduler_remove(engine->scheduler, sequence);
}

bool engine_cancel(struct engine *engine, uint64_t request_id)
{
    struct sequence *sequence = scheduler_find(engine->scheduler, request_id);
    if (sequence == NULL)
        return false;
    forget(engine, sequence);
    return true;
}

void engine_grant(struct engine *engine, uint64_t request_id, uint32_t credits)
{
    struct sequence *sequence = scheduler_find(engine->scheduler, request_id);
    if (sequence != NULL)
        scheduler_grant(engine->scheduler, sequence, credits);
}

void engine_isolate(struct engine *engine, uint64_t request_id)
{
    scheduler_isolate(engine->scheduler, scheduler_find(engine->scheduler, request_id));
}

void engine_end_isolation(struct engine *engine)
{
    scheduler_end_isolation(engine->scheduler);
}

bool engine_has_step_in_flight(const struct engine *engine)
{
    return engine->flight_count > 0;
}

bool engine_has_work(const struct engine *engine)
{
    return engine_has_step_in_flight(engine) || scheduler_has_work(engine->scheduler);
}

static void add_event(struct engine *engine, struct sequence *sequence, struct engine_event event)
{
    engine->events[engine->report.count++] = event;
    engine->generated_tokens +=
        event.finish != ENGINE_FINISH_ERROR && event.finish != ENGINE_FINISH_HANDED_OVER;
    if (event.finish != ENGINE_FINISH_NONE)
        forget(engine, sequence);
}

/* The blocks first, so that observers know of them before a request's end is told. */
static void deliver(struct engine *engine, const struct flight *flight,
                    const struct forward_result *result)
{
    block_pool_step_settled(engine->pool);
    engine->report.step_ended = true;
    engine->report.prompt_tokens += flight->prompt_tokens;
    for (uint32_t i = 0; i < flight->chunk_count; i++) {
        const struct flight_chunk *each = &flight->chunks[i];
        if (each->chunk.sequence != NULL && each->logit_row != FLIGHT_NO_ROW)
            add_event(engine, each->chunk.sequence,
                      flight_deliver(each, result, engine->vocab_size));
    }
}

static void fail(struct engine *engine, const struct flight *flight, enum status status)
{
    const char *message = status == STATUS_UNAVAILABLE
                              ? "a step could not reach a rank or an expert that it needed"
                              : "the device failed during a step";
    for (uint32_t i = 0; i < flight->chunk_count; i++) {
        struct sequence *sequence = flight->chunks[i].chunk.sequence;
        if (sequence != NULL)
            add_event(engine, sequence, engine_error_event(sequence->id, status, message));
    }
}

/* The new flight, or NULL if there is nothing to compute until a token is known. */
static struct flight *start_flight(struct engine *engine)
{
    const struct plan plan = scheduler_plan(engine->scheduler);
    for (uint32_t i = 0; i < plan.notice_count; i++)
        engine->notices[engine->report.notice_count++] = plan.notices[i];
    if (plan.chunk_count == 0)
        return NULL;
    struct flight *flight = &engine->flights[engine->flight_count++];
    const struct forward_step step = flight_begin(flight, plan);
    if (engine->lasting_failure.status != STATUS_OK)
        return flight;
    if (writes_later(engine->executor))
        block_pool_step_queued(engine->pool);
    engine->executor->ops->submit(engine->executor, &step);
    return flight;
}

/* A step that is committed only here publishes nothing if it fails. */
static enum status finish_oldest(struct engine *engine, struct error *err)
{
    struct forward_result result;
    TRY(engine->executor->ops->collect(engine->executor, &result, err));
    if (engine->check_weights != NULL)
        TRY(engine->check_weights(engine->check_context, err));
    flight_commit(&engine->flights[0], engine->scheduler);
    deliver(engine, &engine->flights[0], &result);
    const struct flight spent = engine->flights[0];
    engine->flight_count--;
    for (uint32_t i = 0; i < engine->flight_count; i++)
        engine->flights[i] = engine->flights[i + 1];
    engine->flights[engine->flight_count] = spent;
    return STATUS_OK;
}

/* Finishes that many of the oldest flights. One failure ends them all. */
static enum status finish(struct engine *engine, uint32_t count, struct error *err)
{
    enum status status = engine->lasting_failure.status;
    if (status != STATUS_OK)
        *err = engine->lasting_failure;
    for (uint32_t i = 0; i < count && status == STATUS_OK; i++)
        status = finish_oldest(engine, err);
    if (status == STATUS_OK)
        return STATUS_OK;
    if (engine->depth > 1 || writes_later(engine->executor)) {
        engine->lasting_failure = *err;
        engine->lasting_failure.status = status;
        device_tier_close(engine->tier);
    }
    for (uint32_t i = 0; i < engine->flight_count; i++)
        fail(engine, &engine->flights[i], status);
    engine->flight_count = 0;
    return status;
}

/* In this order, the latest step is committed only for requests that go on, with known tokens. */
static enum status step_feeding(struct engine *engine, struct error *err)
{
    const uint32_t earlier_count = engine->flight_count;
    start_flight(engine);
    TRY(finish(engine, earlier_count, err));
    if (engine->flight_count > 0)
        flight_commit(&engine->flights[0], engine->scheduler);
    return STATUS_OK;
}

/* The last stage computes while it is collected, so the others get their work first. */
static enum status step_in_stages(struct engine *engine, struct error *err)
{
    struct flight *flight;
    while (engine->flight_count < engine->depth && (flight = start_flight(engine)) != NULL)
        if (is_pipeline(engine->executor))
            flight_commit(flight, engine->scheduler);
    return finish(engine, MIN_OF(engine->flight_count, 1), err);
}

static void begin_report(struct engine *engine)
{
    engine->report = (struct engine_events){.items = engine->events, .notices = engine->notices};
}

static enum status end_report(const struct engine *engine, enum status status,
                              struct engine_events *out)
{
    *out = engine->report;
    return status;
}

enum status engine_step(struct engine *engine, struct engine_events *out, struct error *err)
{
    begin_report(engine);
    const enum status status =
        engine->executor->feeds_tokens ? step_feeding(engine, err) : step_in_stages(engine, err);
    return end_report(engine, status, out);
}

enum status engine_drain(struct engine *engine, struct engine_events *out, struct error *err)
{
    begin_report(engine);
    return end_report(engine, finish(engine, engine->flight_count, err), out);
}

/* Up to the latest that holds the sequence. */
static uint32_t flights_to_finish(const struct engine *engine, const struct sequence *sequence)
{
    uint32_t count = engine->flight_count;
    while (count > 0 && !flight_holds(&engine->flights[count - 1], sequence))
        count--;
    return count;
}

enum status engine_hand_over(struct engine *engine, uint64_t request_id, struct engine_events *out,
                             struct error *err)
{
    begin_report(engine);
    *out = engine->report;
    struct sequence *sequence = scheduler_find(engine->scheduler, request_id);
    const uint32_t count = sequence != NULL ? flights_to_finish(engine, sequence) : 0;
    if (count > 0) {
        TRY(end_report(engine, finish(engine, count, err), out));
        sequence = scheduler_find(engine->scheduler, request_id);
    }
    if (sequence == NULL)
        return STATUS_OK;
    sequence_leave_tail(sequence, engine->pool);
    add_event(engine, sequence,
              (struct engine_event){.request_id = request_id,
                                    .finish = ENGINE_FINISH_HANDED_OVER,
                                    .position = sequence->token_count - sequence->prompt_count,
                                    .cached_tokens = sequence->cached_tokens,
                                    .computed_tokens = sequence->catch_up_tokens,
                                    .message = ""});
    return end_report(engine, STATUS_OK, out);
}

struct engine_stats engine_stats(const struct engine *engine)
{
    struct engine_stats stats = scheduler_stats(engine->scheduler);
    stats.generated_tokens = engine->generated_tokens;
    return stats;
}
