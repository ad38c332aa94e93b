/* worker_link.c: speaks the coordinator's half of shoal.internal.Worker. */
#include "coordinator/worker_link.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/utf8.h"
#include "coordinator/wire.h"
#include "net/rpc_client.h"
#include "net/worker_session.h"
#include "proto/shoal/internal/worker.pb-c.h"

enum {
    MAX_UNSENT_BYTES = RPC_MAX_QUEUED_BYTES / 2, /* The rest is left for credits and cancels. */
    MAX_RECORD_BYTES = RPC_MAX_MESSAGE_BYTES - 1024,
};

struct worker_link {
    struct rpc_channel *channel;
    struct rpc_call *call; /* NULL between sessions. */
    bool open;             /* The worker's hello has come. */
    bool outage_logged;
    size_t unsent_bytes;
    uv_timer_t retry_timer;
    const struct worker_link_callbacks *callbacks;
    void *owner;
};

static void open_session(uv_timer_t *timer);

static void on_closed(void *owner, const struct error *result)
{
    struct worker_link *link = owner;
    bool was_open = link->open;
    link->call = NULL;
    link->open = false;
    link->unsent_bytes = 0;
    if (!link->outage_logged)
        log_warn("no session with the worker (%s: %s); retrying", status_name(result->status),
                 result->message);
    link->outage_logged = true;
    (void)uv_timer_start(&link->retry_timer, open_session, WORKER_LINK_RETRY_MS, 0);
    if (was_open)
        link->callbacks->lost(link->owner, result);
}

static bool read_label(ProtobufCBinaryData field, char out[LABEL_BYTES])
{
    if (field.len == 0 || field.len >= LABEL_BYTES ||
        !utf8_validate((const char *)field.data, field.len, NULL))
        return false;
    memcpy(out, field.data, field.len);
    out[field.len] = '\0';
    return true;
}

static enum status read_hello(const Shoal__Internal__WorkerHello *hello, struct worker_facts *facts,
                              struct error *err)
{
    if (hello == NULL)
        return error_set(err, STATUS_INTERNAL, "the worker did not begin with a hello");
    if (hello->protocol_version != SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL)
        return error_set(err, STATUS_PRECONDITION,
                         "the worker speaks protocol %u, not %d; run the same release on both",
                         hello->protocol_version, SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL);
    *facts = (struct worker_facts){
        .max_context = hello->max_context,
        .vocab_size = hello->vocab_size,
        .max_batch = hello->max_batch,
        .kv_blocks = hello->kv_blocks,
        .weight_bytes = hello->weight_bytes,
    };
    if (!read_label(hello->worker_id, facts->id) ||
        !read_label(hello->fingerprint, facts->fingerprint) ||
        !read_label(hello->numerics_class, facts->numerics_class) || facts->max_context == 0 ||
        facts->vocab_size == 0 || facts->max_batch == 0)
        return error_set(err, STATUS_INTERNAL, "the worker's hello is incomplete");
    return STATUS_OK;
}

static void report_load(struct worker_link *link, const Shoal__Internal__Load *wire)
{
    struct worker_load load = {
        .running_requests = wire->running_requests,
        .waiting_requests = wire->waiting_requests,
        .kv_blocks_used = wire->kv_blocks_used,
        .kv_blocks_cached = wire->kv_blocks_cached,
        .generated_tokens = wire->generated_tokens,
        .preemptions = wire->preemptions,
    };
    link->callbacks->load(link->owner, &load);
}

static void report_failure(struct worker_link *link, const Shoal__Internal__RequestOutput *output)
{
    uint32_t code = output->error_status;
    bool known = code > STATUS_OK && code <= STATUS_UNAUTHENTICATED;
    struct client_text text = wire_text(output->error_message);
    struct error cause;
    error_record(&cause, known ? (enum status)code : STATUS_INTERNAL, "%.*s",
                 (int)MIN_OF(text.size, ERROR_MESSAGE_BYTES), text.size > 0 ? text.data : "");
    link->callbacks->failed(link->owner, output->handle, output->epoch, &cause);
}

static void report_token(struct worker_link *link, const Shoal__Internal__RequestOutput *output)
{
    struct worker_token token = {
        .epoch = output->epoch,
        .position = output->position,
        .id = output->token_id,
        .cached_tokens = output->cached_tokens,
        .logprobs.chosen = output->logprob,
    };
    if (output->finish == SHOAL__INTERNAL__FINISH__FINISH_STOP)
        token.finish = FINISH_REASON_STOP;
    else if (output->finish != SHOAL__INTERNAL__FINISH__FINISH_NONE)
        token.finish = FINISH_REASON_LENGTH;
    size_t top_count = MIN_OF(output->n_top_ids, output->n_top_logprobs);
    token.logprobs.top_count = (uint32_t)MIN_OF(top_count, SAMPLING_MAX_TOP_LOGPROBS);
    for (uint32_t i = 0; i < token.logprobs.top_count; i++)
        token.logprobs.top[i] = (struct token_logprob){output->top_ids[i], output->top_logprobs[i]};
    if (output->digest.len == sizeof token.digest.bytes)
        memcpy(token.digest.bytes, output->digest.data, sizeof token.digest.bytes);
    link->callbacks->token(link->owner, output->handle, &token);
}

static bool accept_hello(struct worker_link *link, const Shoal__Internal__WorkerHello *hello)
{
    struct worker_facts facts;
    struct error err;
    if (read_hello(hello, &facts, &err) != STATUS_OK) {
        rpc_call_cancel(link->call);
        on_closed(link, &err);
        return false;
    }
    link->open = true;
    link->outage_logged = false;
    link->callbacks->opened(link->owner, &facts);
    return true;
}

static void on_message(void *owner, const ProtobufCMessage *base)
{
    struct worker_link *link = owner;
    const Shoal__Internal__WorkerMessage *message = (const Shoal__Internal__WorkerMessage *)base;
    if (!link->open && !accept_hello(link, message->hello))
        return;
    if (message->load != NULL)
        report_load(link, message->load);
    for (size_t i = 0; i < message->n_outputs; i++) {
        if (message->outputs[i]->finish == SHOAL__INTERNAL__FINISH__FINISH_ERROR)
            report_failure(link, message->outputs[i]);
        else
            report_token(link, message->outputs[i]);
    }
}

static void on_writable(void *owner)
{
    struct worker_link *link = owner;
    link->unsent_bytes = 0;
}

static void open_session(uv_timer_t *timer)
{
    static const struct rpc_callbacks callbacks = {
        .message = on_message,
        .writable = on_writable,
        .closed = on_closed,
    };
    struct worker_link *link = CONTAINER_OF(timer, struct worker_link, retry_timer);
    struct rpc_call_options options = {
        .method = &worker_session_method,
        .callbacks = &callbacks,
        .owner = link,
    };
    struct error err;
    if (rpc_call_start(link->channel, &options, &link->call, &err) != STATUS_OK) {
        on_closed(link, &err);
        return;
    }
    Shoal__Internal__CoordinatorHello hello = SHOAL__INTERNAL__COORDINATOR_HELLO__INIT;
    hello.protocol_version = SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL;
    Shoal__Internal__CoordinatorMessage message = SHOAL__INTERNAL__COORDINATOR_MESSAGE__INIT;
    message.hello = &hello;
    rpc_call_send(link->call, &message.base);
}

enum status worker_link_create(struct rpc_runtime *runtime, const char *address,
                               const struct worker_link_callbacks *callbacks, void *owner,
                               struct worker_link **out, struct error *err)
{
    struct worker_link *link = calloc(1, sizeof *link);
    if (link == NULL)
        return error_no_memory(err);
    /* No keepalive: the worker is in this process, so silence only means that both were paused. */
    enum status status = rpc_channel_create(runtime, address, 0, &link->channel, err);
    if (status != STATUS_OK) {
        free(link);
        return status;
    }
    link->callbacks = callbacks;
    link->owner = owner;
    (void)uv_timer_init(rpc_runtime_loop(runtime), &link->retry_timer);
    open_session(&link->retry_timer);
    *out = link;
    return STATUS_OK;
}

static void free_link(uv_handle_t *timer)
{
    free(CONTAINER_OF(timer, struct worker_link, retry_timer));
}

void worker_link_destroy(struct worker_link *link)
{
    if (link == NULL)
        return;
    rpc_call_cancel(link->call);
    rpc_channel_destroy(link->channel);
    uv_close((uv_handle_t *)&link->retry_timer, free_link);
}

static void send_command(struct worker_link *link, uint64_t handle,
                         const struct generation *generation, Shoal__Internal__Command *command)
{
    command->handle = handle;
    command->epoch = generation->epoch;
    Shoal__Internal__CoordinatorMessage message = SHOAL__INTERNAL__COORDINATOR_MESSAGE__INIT;
    message.n_commands = 1;
    message.commands = &command;
    rpc_call_send(link->call, &message.base);
}

/* A record's parameters as a message, and the arrays that it points to. */
struct wire_parameters {
    Shoal__Internal__Parameters message;
    uint32_t bias_ids[SAMPLING_MAX_BIASES];
    float bias_values[SAMPLING_MAX_BIASES];
    ProtobufCBinaryData stops[TEXT_STREAM_MAX_STOPS];
};

static void write_parameters(const struct request_record *record, struct wire_parameters *out)
{
    const struct sampling_params *sampling = &record->sampling;
    for (uint32_t i = 0; i < sampling->bias_count; i++) {
        out->bias_ids[i] = sampling->biases[i].token;
        out->bias_values[i] = sampling->biases[i].bias;
    }
    for (size_t i = 0; i < record->stop_count; i++)
        out->stops[i] = wire_bytes(record->stops[i].data, record->stops[i].size);
    out->message = (Shoal__Internal__Parameters){
        .base = PROTOBUF_C_MESSAGE_INIT(&shoal__internal__parameters__descriptor),
        .max_tokens = record->max_tokens,
        .temperature = sampling->temperature,
        .top_k = sampling->top_k,
        .top_p = sampling->top_p,
        .min_p = sampling->min_p,
        .repetition_penalty = sampling->repetition_penalty,
        .presence_penalty = sampling->presence_penalty,
        .frequency_penalty = sampling->frequency_penalty,
        .n_bias_ids = sampling->bias_count,
        .bias_ids = out->bias_ids,
        .n_bias_values = sampling->bias_count,
        .bias_values = out->bias_values,
        .n_stop_ids = record->stop_ids.count,
        .stop_ids = record->stop_ids.data,
        .n_stop_strings = record->stop_count,
        .stop_strings = out->stops,
        .logprobs = sampling->logprobs,
        .top_logprobs = sampling->top_logprobs,
        .digest = record->want_digest,
        .cache_salt = wire_bytes(record->cache_salt.data, record->cache_salt.size),
    };
}

static Shoal__Internal__RequestRecord write_record(const struct request_record *record,
                                                   struct wire_parameters *parameters)
{
    write_parameters(record, parameters);
    bool has_digest = record->want_digest && record->output.count > 0;
    return (Shoal__Internal__RequestRecord){
        .base = PROTOBUF_C_MESSAGE_INIT(&shoal__internal__request_record__descriptor),
        .version = SHOAL__INTERNAL__VERSION__VERSION_REQUEST_RECORD,
        .request_id = wire_string(record->id),
        .fingerprint = wire_string(record->fingerprint),
        .numerics_class = wire_string(record->numerics_class),
        .parameters = &parameters->message,
        .seed = record->sampling.seed,
        .n_prompt_ids = record->prompt.count,
        .prompt_ids = record->prompt.data,
        .n_output_ids = record->output.count,
        .output_ids = record->output.data,
        .digest = wire_bytes(record->digest.bytes, has_digest ? sizeof record->digest.bytes : 0),
        .text_bytes_delivered = record->text_bytes_delivered,
    };
}

enum status worker_link_start(struct worker_link *link, uint64_t handle,
                              const struct generation *generation, struct error *err)
{
    struct wire_parameters parameters;
    Shoal__Internal__RequestRecord record = write_record(generation->record, &parameters);
    size_t size = protobuf_c_message_get_packed_size(&record.base);
    if (size > MAX_RECORD_BYTES)
        return error_set(err, STATUS_EXHAUSTED,
                         "the prompt's ids take %zu bytes, over the limit of %d; shorten it", size,
                         MAX_RECORD_BYTES);
    if (link->unsent_bytes + size > MAX_UNSENT_BYTES)
        return error_set(err, STATUS_EXHAUSTED,
                         "%zu MiB of prompts are still on their way to the worker; retry later",
                         link->unsent_bytes / MIB);
    link->unsent_bytes += size;

    Shoal__Internal__Start start = SHOAL__INTERNAL__START__INIT;
    start.record = &record;
    start.position_limit = generation->position_limit;
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.action_case = SHOAL__INTERNAL__COMMAND__ACTION_START;
    command.start = &start;
    send_command(link, handle, generation, &command);
    return STATUS_OK;
}

void worker_link_credit(struct worker_link *link, uint64_t handle,
                        const struct generation *generation)
{
    Shoal__Internal__Credit credit = SHOAL__INTERNAL__CREDIT__INIT;
    credit.position_limit = generation->position_limit;
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.action_case = SHOAL__INTERNAL__COMMAND__ACTION_CREDIT;
    command.credit = &credit;
    send_command(link, handle, generation, &command);
}

void worker_link_cancel(struct worker_link *link, uint64_t handle,
                        const struct generation *generation)
{
    Shoal__Internal__Cancel cancel = SHOAL__INTERNAL__CANCEL__INIT;
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.action_case = SHOAL__INTERNAL__COMMAND__ACTION_CANCEL;
    command.cancel = &cancel;
    send_command(link, handle, generation, &command);
}
