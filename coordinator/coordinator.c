/* coordinator.c: the coordinator's life, its readiness and its model. */
#include "coordinator/coordinator.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "coordinator/internal.h"

enum {
    QUOTED_NAME_BYTES = 200
};

static void on_worker_opened(void *owner, const struct worker_facts *facts)
{
    struct coordinator *coordinator = owner;
    coordinator->model.worker = *facts;
    coordinator->worker_open = true;
    coordinator->options.readiness_changed(coordinator->options.context);
}

static void on_worker_lost(void *owner, const struct error *cause)
{
    struct coordinator *coordinator = owner;
    coordinator->worker_open = false;
    struct error err;
    error_record(&err, STATUS_UNAVAILABLE, "the worker was lost (%s); retry", cause->message);
    request_fail_all(coordinator, &err);
    coordinator->options.readiness_changed(coordinator->options.context);
}

static void on_worker_load(void *owner, const struct worker_load *load)
{
    struct coordinator *coordinator = owner;
    coordinator->model.load = *load;
}

enum status coordinator_create(struct rpc_runtime *runtime,
                               const struct coordinator_options *options, struct coordinator **out,
                               struct error *err)
{
    struct coordinator *coordinator = calloc(1, sizeof *coordinator);
    if (coordinator == NULL)
        return error_no_memory(err);
    coordinator->options = *options;
    coordinator->runtime = runtime;
    coordinator->text_jobs.loop = rpc_runtime_loop(runtime);
    (void)uv_timer_init(rpc_runtime_loop(runtime), &coordinator->reader_timer);
    *out = coordinator;
    return STATUS_OK;
}

enum status coordinator_serve(struct coordinator *coordinator, const char *name,
                              const struct tokenizer *tokenizer, const struct model_config *config,
                              const char *worker_address, struct error *err)
{
    static const struct worker_link_callbacks callbacks = {
        .opened = on_worker_opened,
        .lost = on_worker_lost,
        .load = on_worker_load,
        .token = request_on_token,
        .failed = request_on_failure,
    };
    coordinator->model =
        (struct served_model){.name = name, .tokenizer = tokenizer, .config = config};
    coordinator->text_jobs.tokenizer = tokenizer;
    return worker_link_create(coordinator->runtime, worker_address, &callbacks, coordinator,
                              &coordinator->link, err);
}

void coordinator_drain(struct coordinator *coordinator)
{
    coordinator->draining = true;
    coordinator->options.readiness_changed(coordinator->options.context);
}

void coordinator_stop(struct coordinator *coordinator)
{
    if (coordinator == NULL)
        return;
    coordinator->draining = true;
    coordinator->worker_open = false;
    worker_link_destroy(coordinator->link);
    coordinator->link = NULL;
    struct error err;
    error_record(&err, STATUS_UNAVAILABLE, "the server stopped before the request finished; retry");
    request_fail_all(coordinator, &err);
    uv_close((uv_handle_t *)&coordinator->reader_timer, NULL);
}

void coordinator_destroy(struct coordinator *coordinator)
{
    if (coordinator == NULL)
        return;
    request_table_free(&coordinator->requests);
    free(coordinator);
}

enum status coordinator_check_ready(const struct coordinator *coordinator, struct error *err)
{
    if (coordinator->draining)
        return error_set(err, STATUS_UNAVAILABLE, "the server is shutting down; retry elsewhere");
    if (coordinator->worker_open)
        return STATUS_OK;
    if (coordinator->model.worker.id[0] == '\0')
        return error_set(err, STATUS_UNAVAILABLE, "the model is still loading; retry later");
    return error_set(err, STATUS_UNAVAILABLE, "the worker was lost; retry later");
}

uint32_t coordinator_request_count(const struct coordinator *coordinator)
{
    return coordinator->requests.request_count;
}

enum status coordinator_find_model(const struct coordinator *coordinator, struct client_text name,
                                   const struct served_model **out, struct error *err)
{
    TRY(coordinator_check_ready(coordinator, err));
    const char *served = coordinator->model.name;
    if (name.size == 0 ||
        (name.size == strlen(served) && memcmp(name.data, served, name.size) == 0)) {
        *out = &coordinator->model;
        return STATUS_OK;
    }
    TRY(check_client_text("model", name, err));
    return error_set(
        err, STATUS_NOT_FOUND, "there is no model \"%.*s\"; ask for \"%s\", or leave model empty",
        (int)utf8_truncate(name.data, name.size, QUOTED_NAME_BYTES), name.data, served);
}

enum status coordinator_tokenize(struct coordinator *coordinator, struct client_text model,
                                 struct client_text text, bool no_special,
                                 struct text_job_reply reply, struct text_job **out,
                                 struct error *err)
{
    const struct served_model *found = NULL;
    TRY(coordinator_find_model(coordinator, model, &found, err));
    struct encode_options options = {
        .add_special = !no_special,
        .parse_special = !no_special,
        .max_tokens = COORDINATOR_MAX_TEXT_TOKENS,
    };
    return text_job_encode(&coordinator->text_jobs, text.data, text.size, options, reply, out, err);
}

enum status coordinator_detokenize(struct coordinator *coordinator, struct client_text model,
                                   const uint32_t *ids, size_t count, bool no_special,
                                   struct text_job_reply reply, struct text_job **out,
                                   struct error *err)
{
    const struct served_model *found = NULL;
    TRY(coordinator_find_model(coordinator, model, &found, err));
    if (count > COORDINATOR_MAX_TEXT_TOKENS)
        return error_set(err, STATUS_OUT_OF_RANGE,
                         "token_ids has %zu ids; give at most %d in one call", count,
                         COORDINATOR_MAX_TEXT_TOKENS);
    /* Either may be the larger: embedding tables are padded, and tokenizers gain added tokens. */
    uint32_t id_count = tokenizer_vocab_size(found->tokenizer);
    if (found->worker.vocab_size > id_count)
        id_count = found->worker.vocab_size;
    TRY(check_token_ids("token_ids", ids, count, id_count, err));
    return text_job_decode(&coordinator->text_jobs, ids, count, no_special, reply, out, err);
}
