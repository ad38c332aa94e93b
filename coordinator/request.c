/* request.c: carries a request from admission to its end, doing the I/O for its generation. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "coordinator/internal.h"

enum {
    INLINE_PROMPT_BYTES = 2048, /* Tokenized faster than a thread could be woken for it. */
    READER_CHECK_MS = 1000,
};

struct request {
    struct coordinator *coordinator;
    uint64_t handle;
    const struct reader *reader;
    void *owner;
    struct request_record record;
    struct generation generation;
    struct text_job *tokenizing;
    bool on_worker;
    uint64_t admitted_ms;
    uint64_t first_token_ms;
    uint64_t blocked_ms; /* Since when a chunk has waited for the reader; 0 if none does. */
};

static void request_free(struct request *request)
{
    struct coordinator *coordinator = request->coordinator;
    if (request->on_worker && !request->generation.worker_finished && coordinator->worker_open)
        worker_link_cancel(coordinator->link, request->handle, &request->generation);
    text_job_cancel(request->tokenizing);
    request_table_remove(&coordinator->requests, request->handle);
    generation_free(&request->generation);
    record_free(&request->record);
    free(request);
    if (coordinator->requests.request_count == 0)
        (void)uv_timer_stop(&coordinator->reader_timer);
}

/* The log gets counts and times, never text, and no error message, which might quote some. */
static void request_end(struct request *request, const char *outcome)
{
    const struct request_record *record = &request->record;
    uint64_t first_token_ms =
        record->output.count > 0 ? request->first_token_ms - request->admitted_ms : 0;
    log_info("request id=%s outcome=%s prompt_tokens=%zu cached_tokens=%u generated_tokens=%zu "
             "first_token_ms=%" PRIu64 " total_ms=%" PRIu64,
             record->id, outcome, record->prompt.count, request->generation.cached_tokens,
             record->output.count, first_token_ms, clock_now_ms() - request->admitted_ms);
    request_free(request);
}

void request_cancel(struct request *request, enum status why)
{
    request_end(request, status_name(why));
}

static void request_fail(struct request *request, const struct error *cause)
{
    request->reader->failed(request->owner, cause);
    request_end(request, status_name(cause->status));
}

void request_fail_all(struct coordinator *coordinator, const struct error *cause)
{
    for (uint32_t i = 0; i < coordinator->requests.slot_count; i++)
        if (coordinator->requests.slots[i].request != NULL)
            request_fail(coordinator->requests.slots[i].request, cause);
}

void request_resume(struct request *request)
{
    struct coordinator *coordinator = request->coordinator;
    struct generation *generation = &request->generation;
    if (!request->on_worker || !generation_has_chunk(generation))
        return;
    if (generation->finish == FINISH_REASON_NONE && !request->reader->has_room(request->owner)) {
        if (request->blocked_ms == 0)
            request->blocked_ms = uv_now(coordinator->reader_timer.loop);
        return;
    }
    request->blocked_ms = 0;
    struct generation_chunk chunk = generation_take(generation);
    if (!request->reader->chunk(request->owner, &coordinator->model, &request->record, &chunk))
        request_cancel(request, STATUS_EXHAUSTED);
    else if (chunk.finish != FINISH_REASON_NONE)
        request_end(request, chunk.finish == FINISH_REASON_STOP ? "stop" : "length");
    else if (generation_renew_credit(generation))
        worker_link_credit(coordinator->link, request->handle, generation);
}

void request_on_token(void *coordinator, uint64_t handle, const struct worker_token *token)
{
    struct request *request =
        request_table_find(&((struct coordinator *)coordinator)->requests, handle);
    if (request == NULL || !request->on_worker)
        return;
    if (request->record.output.count == 0)
        request->first_token_ms = clock_now_ms();
    struct error err;
    if (generation_accept(&request->generation, token, &err) != STATUS_OK)
        request_fail(request, &err);
    else
        request_resume(request);
}

void request_on_failure(void *coordinator, uint64_t handle, uint32_t epoch,
                        const struct error *cause)
{
    struct request *request =
        request_table_find(&((struct coordinator *)coordinator)->requests, handle);
    if (request == NULL || !request->on_worker || epoch != request->generation.epoch)
        return;
    log_warn("request id=%s failed on the worker: %s", request->record.id, cause->message);
    request->on_worker = false;
    request_fail(request, cause);
}

static void drop_stalled_readers(uv_timer_t *timer)
{
    struct coordinator *coordinator = CONTAINER_OF(timer, struct coordinator, reader_timer);
    uint64_t timeout_ms = coordinator->options.reader_timeout_ms;
    for (uint32_t i = 0; i < coordinator->requests.slot_count; i++) {
        struct request *request = coordinator->requests.slots[i].request;
        if (request == NULL || request->blocked_ms == 0 ||
            uv_now(timer->loop) - request->blocked_ms < timeout_ms)
            continue;
        struct error err;
        error_record(&err, STATUS_ABORTED,
                     "the client read nothing for %" PRIu64
                     " s; read sooner, or raise the server's --reader-timeout",
                     timeout_ms / 1000);
        request_fail(request, &err);
    }
}

/* The record has its prompt. */
static enum status request_start(struct request *request, struct error *err)
{
    struct coordinator *coordinator = request->coordinator;
    bool streamed = request->reader->has_room != NULL;
    TRY(generation_init(&request->generation, &request->record, coordinator->model.tokenizer,
                        streamed, err));
    generation_assign(&request->generation);
    TRY(worker_link_start(coordinator->link, request->handle, &request->generation, err));
    request->on_worker = true;
    if (request->reader->started != NULL)
        request->reader->started(request->owner, &coordinator->model, &request->record);
    return STATUS_OK;
}

/* Reports a failure in result->error. */
static enum status start_tokenized(struct request *request, struct text_result *result)
{
    const struct served_model *model = &request->coordinator->model;
    struct error *err = &result->error;
    if (err->status != STATUS_OK)
        return record_explain_encode_failure(model, err);
    TRY(record_set_prompt(&request->record, model, result->ids.data, result->ids.count, err));
    return request_start(request, err);
}

static void on_tokenized(void *owner, struct text_result *result)
{
    struct request *request = owner;
    request->tokenizing = NULL;
    if (start_tokenized(request, result) != STATUS_OK)
        request_fail(request, &result->error);
}

static enum status start_from_text(struct request *request, struct client_text prompt,
                                   struct error *err)
{
    struct coordinator *coordinator = request->coordinator;
    struct encode_options options = record_encode_options(&coordinator->model);
    if (prompt.size > INLINE_PROMPT_BYTES)
        return text_job_encode(&coordinator->text_jobs, prompt.data, prompt.size, options,
                               (struct text_job_reply){on_tokenized, request}, &request->tokenizing,
                               err);
    struct text_result result = {0};
    result.error.status = tokenizer_encode(coordinator->model.tokenizer, prompt.data, prompt.size,
                                           &options, &result.ids, &result.error);
    enum status status = start_tokenized(request, &result);
    token_ids_free(&result.ids);
    if (status != STATUS_OK)
        *err = result.error;
    return status;
}

static enum status request_begin(struct request *request, const struct request_spec *spec,
                                 const struct served_model *model, struct error *err)
{
    struct request_entropy entropy;
    int failure = uv_random(NULL, NULL, &entropy, sizeof entropy, 0, NULL);
    if (failure != 0)
        return error_set(err, STATUS_INTERNAL, "no random numbers: %s", uv_strerror(failure));
    TRY(record_init(&request->record, spec, model, entropy, err));
    if (request->record.prompt.count > 0)
        return request_start(request, err);
    return start_from_text(request, spec->prompt, err);
}

static enum status check_room(const struct coordinator *coordinator, struct error *err)
{
    uint32_t max_batch = coordinator->model.worker.max_batch;
    uint32_t max_queue = coordinator->options.max_queue;
    if (coordinator->requests.request_count >= (uint64_t)max_batch + max_queue)
        return error_set(err, STATUS_EXHAUSTED,
                         "the queue is full (%u requests may run and %u wait); retry later, or "
                         "raise the server's --max-queue",
                         max_batch, max_queue);
    return STATUS_OK;
}

enum status coordinator_generate(struct coordinator *coordinator, const struct request_spec *spec,
                                 const struct reader *reader, void *owner, struct request **out,
                                 struct error *err)
{
    const struct served_model *model = NULL;
    TRY(coordinator_find_model(coordinator, spec->model, &model, err));
    TRY(check_room(coordinator, err));
    struct request *request = calloc(1, sizeof *request);
    if (request == NULL || !request_table_add(&coordinator->requests, request, &request->handle)) {
        free(request);
        return error_no_memory(err);
    }
    request->coordinator = coordinator;
    request->reader = reader;
    request->owner = owner;
    request->admitted_ms = clock_now_ms();
    enum status status = request_begin(request, spec, model, err);
    if (status != STATUS_OK) {
        request_free(request);
        return status;
    }
    if (coordinator->requests.request_count == 1)
        (void)uv_timer_start(&coordinator->reader_timer, drop_stalled_readers, READER_CHECK_MS,
                             READER_CHECK_MS);
    *out = request;
    return STATUS_OK;
}
