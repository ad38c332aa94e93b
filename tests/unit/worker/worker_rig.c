/* worker_rig.c: plays the coordinator for the tests. */
#include "worker_rig.h"

#include <stdio.h>

#include "support/suite.h"

static void on_ready(void *context)
{
    ((struct rig *)context)->ready = true;
}

static void on_failed(void *context, const struct error *cause)
{
    struct rig *rig = context;
    ck_assert_int_eq(rig->failure.status, STATUS_OK);
    rig->failure = *cause;
}

void rig_start(struct rig *rig, struct worker_options options)
{
    *rig = (struct rig){0};
    options.id = "w1";
    options.address = "127.0.0.1:0";
    options.model_folder = options.model_folder != NULL ? options.model_folder : RIG_MODEL;
    options.model.cache_dir = "cache";
    options.thread_count = 1;
    options.ready = on_ready;
    options.failed = on_failed;
    options.context = rig;
    struct error err;
    ck_assert_int_eq(uv_loop_init(&rig->loop), 0);
    assert_ok(rpc_runtime_create(&rig->loop, &rig->runtime, &err), err);
    assert_ok(worker_create(rig->runtime, &options, &rig->worker, &err), err);
    assert_ok(rpc_channel_create(rig->runtime, worker_address(rig->worker), 0, &rig->channel, &err),
              err);
}

void rig_wait_ready(struct rig *rig)
{
    RUN_UNTIL(rig, rig->ready || rig->failure.status != STATUS_OK);
    ck_assert_msg(rig->ready, "%s", rig->failure.message);
}

void rig_stop(struct rig *rig)
{
    rpc_channel_destroy(rig->channel);
    worker_destroy(rig->worker);
    rpc_runtime_destroy(rig->runtime);
    uv_run(&rig->loop, UV_RUN_DEFAULT);
    ck_assert_int_eq(uv_loop_close(&rig->loop), 0);
}

static void keep_text(ProtobufCBinaryData *field, char *copy, size_t size)
{
    snprintf(copy, size, "%.*s", (int)field->len, (const char *)field->data);
    field->data = (uint8_t *)copy;
}

static void take_output(struct peer *peer, const Shoal__Internal__RequestOutput *output)
{
    ck_assert_uint_lt(output->handle, RIG_HANDLES);
    struct stream *stream = &peer->streams[output->handle];
    ck_assert_uint_ge(output->epoch, stream->epoch);
    if (output->epoch > stream->epoch)
        *stream = (struct stream){.epoch = output->epoch,
                                  .end = output->position,
                                  .cached_tokens = output->cached_tokens};
    ck_assert_int_eq(stream->finish, FINISH(NONE));
    stream->finish = output->finish;
    if (output->finish == FINISH(ERROR)) {
        error_record(&stream->failure, (enum status)output->error_status, "%.*s",
                     (int)output->error_message.len, (const char *)output->error_message.data);
        return;
    }
    ck_assert_uint_eq(output->position, stream->end);
    ck_assert_uint_lt(stream->end, RIG_MAX_TOKENS);
    stream->tokens[stream->end++] = output->token_id;
    ck_assert_uint_eq(output->digest.len, sizeof stream->digest);
    memcpy(stream->digest, output->digest.data, sizeof stream->digest);
    ck_assert_uint_eq(output->n_top_ids, output->n_top_logprobs);
    stream->logprob = output->logprob;
    stream->top_count = (uint32_t)output->n_top_ids;
    stream->top_id = output->n_top_ids > 0 ? output->top_ids[0] : 0;
}

static void on_message(void *owner, const ProtobufCMessage *base)
{
    struct peer *peer = owner;
    const Shoal__Internal__WorkerMessage *message = (const Shoal__Internal__WorkerMessage *)base;
    ck_assert((message->hello != NULL) == (peer->hello.protocol_version == 0));
    if (message->hello != NULL) {
        peer->hello = *message->hello;
        keep_text(&peer->hello.worker_id, peer->texts[0], sizeof peer->texts[0]);
        keep_text(&peer->hello.fingerprint, peer->texts[1], sizeof peer->texts[1]);
        keep_text(&peer->hello.numerics_class, peer->texts[2], sizeof peer->texts[2]);
    }
    ck_assert_ptr_nonnull(message->load);
    peer->load = *message->load;
    for (size_t i = 0; i < message->n_outputs; i++)
        take_output(peer, message->outputs[i]);
}

static void on_closed(void *owner, const struct error *result)
{
    struct peer *peer = owner;
    peer->closed = true;
    peer->result = *result;
}

void peer_connect(struct rig *rig, struct peer *peer)
{
    static const struct rpc_method method = {"/shoal.internal.Worker/Session",
                                             &shoal__internal__coordinator_message__descriptor,
                                             &shoal__internal__worker_message__descriptor, true};
    static const struct rpc_callbacks callbacks = {.message = on_message, .closed = on_closed};
    memset(peer, 0, sizeof *peer);
    struct rpc_call_options options = {.method = &method, .callbacks = &callbacks, .owner = peer};
    struct error err;
    assert_ok(rpc_call_start(rig->channel, &options, &peer->call, &err), err);
}

void peer_greet(struct peer *peer, uint32_t protocol_version)
{
    Shoal__Internal__CoordinatorHello hello = SHOAL__INTERNAL__COORDINATOR_HELLO__INIT;
    hello.protocol_version = protocol_version;
    Shoal__Internal__CoordinatorMessage message = SHOAL__INTERNAL__COORDINATOR_MESSAGE__INIT;
    message.hello = &hello;
    rpc_call_send(peer->call, &message.base);
}

void peer_open(struct rig *rig, struct peer *peer)
{
    peer_connect(rig, peer);
    peer_greet(peer, SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL);
    RUN_UNTIL(rig, peer->hello.protocol_version != 0 || peer->closed);
    ck_assert_msg(!peer->closed, "%s", peer->result.message);
}

void peer_send(struct peer *peer, Shoal__Internal__Command *command)
{
    Shoal__Internal__CoordinatorMessage message = SHOAL__INTERNAL__COORDINATOR_MESSAGE__INIT;
    message.n_commands = 1;
    message.commands = &command;
    rpc_call_send(peer->call, &message.base);
}

static Shoal__Internal__Command command_for(uint64_t handle, uint32_t epoch,
                                            Shoal__Internal__Command__ActionCase action)
{
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.handle = handle;
    command.epoch = epoch;
    command.action_case = action;
    return command;
}

void peer_credit(struct peer *peer, uint64_t handle, uint32_t epoch, uint32_t position_limit)
{
    Shoal__Internal__Credit credit = SHOAL__INTERNAL__CREDIT__INIT;
    credit.position_limit = position_limit;
    Shoal__Internal__Command command =
        command_for(handle, epoch, SHOAL__INTERNAL__COMMAND__ACTION_CREDIT);
    command.credit = &credit;
    peer_send(peer, &command);
}

void peer_cancel(struct peer *peer, uint64_t handle, uint32_t epoch)
{
    Shoal__Internal__Cancel cancel = SHOAL__INTERNAL__CANCEL__INIT;
    Shoal__Internal__Command command =
        command_for(handle, epoch, SHOAL__INTERNAL__COMMAND__ACTION_CANCEL);
    command.cancel = &cancel;
    peer_send(peer, &command);
}

void peer_expect_close(struct rig *rig, struct peer *peer, enum status status, const char *phrase)
{
    RUN_UNTIL(rig, peer->closed);
    assert_fails(peer->result.status, status, peer->result, phrase);
}

void request_init(struct request *request, const struct peer *peer, uint64_t handle,
                  uint32_t max_tokens)
{
    for (uint32_t i = 0; i < RIG_PROMPT_TOKENS; i++)
        request->prompt[i] = i * 5 + 1;
    shoal__internal__parameters__init(&request->parameters);
    request->parameters.max_tokens = max_tokens;
    request->parameters.top_p = 1;
    request->parameters.repetition_penalty = 1;
    request->parameters.digest = true;
    shoal__internal__request_record__init(&request->record);
    request->record.version = SHOAL__INTERNAL__VERSION__VERSION_REQUEST_RECORD;
    request->record.fingerprint = peer->hello.fingerprint;
    request->record.numerics_class = peer->hello.numerics_class;
    request->record.parameters = &request->parameters;
    request->record.n_prompt_ids = RIG_PROMPT_TOKENS;
    request->record.prompt_ids = request->prompt;
    shoal__internal__start__init(&request->start);
    request->start.record = &request->record;
    request->start.position_limit = max_tokens;
    request->command = command_for(handle, 1, SHOAL__INTERNAL__COMMAND__ACTION_START);
    request->command.start = &request->start;
}

const struct stream *request_run(struct rig *rig, struct peer *peer, struct request *request)
{
    const struct stream *stream = &peer->streams[request->command.handle];
    peer_send(peer, &request->command);
    RUN_UNTIL(rig, peer->closed ||
                       (stream->epoch == request->command.epoch && stream->finish != FINISH(NONE)));
    ck_assert_msg(!peer->closed, "%s", peer->result.message);
    return stream;
}
