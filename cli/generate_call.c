/* generate_call.c: runs one Generate call on a loop of its own. */
#include "cli/generate_call.h"

#include "coordinator/grpc_front.h"
#include "net/rpc_client.h"

struct client {
    const struct generate_call *options;
    uv_loop_t loop;
    struct rpc_call *call; /* NULL once it has ended. */
    bool started, finished;
    struct error result;
};

static void on_message(void *owner, const ProtobufCMessage *message)
{
    struct client *client = owner;
    const Shoal__V1__GenerateResponse *response = (const Shoal__V1__GenerateResponse *)message;
    client->started = true;
    client->finished =
        response->finish_reason != SHOAL__V1__FINISH_REASON__FINISH_REASON_UNSPECIFIED;
    if (client->options->receive(client->options->context, response, &client->result) == STATUS_OK)
        return;
    rpc_call_cancel(client->call);
    client->call = NULL;
    uv_stop(&client->loop);
}

static void on_closed(void *owner, const struct error *result)
{
    struct client *client = owner;
    const char *server = client->options->server;
    struct error *err = &client->result;
    if (result->status == STATUS_UNAVAILABLE && !client->started)
        error_record(err, result->status,
                     "no server is ready at %s (UNAVAILABLE: %s); `shoal serve MODEL` starts one, "
                     "and --server names another",
                     server, result->message);
    else if (result->status != STATUS_OK)
        error_record(err, result->status, "%s: %s", status_name(result->status), result->message);
    else if (!client->finished)
        error_record(err, STATUS_INTERNAL, "%s ended the stream without a finish reason", server);
    client->call = NULL;
    uv_stop(&client->loop);
}

static enum status call_and_wait(struct client *client, struct rpc_channel *channel,
                                 struct error *err)
{
    static const struct rpc_callbacks callbacks = {.message = on_message, .closed = on_closed};
    struct rpc_call_options options = {
        .method = &inference_generate_method,
        .request = &client->options->request->base,
        .callbacks = &callbacks,
        .owner = client,
        .timeout_ms = client->options->timeout_ms,
    };
    TRY(rpc_call_start(channel, &options, &client->call, err));
    (void)uv_run(&client->loop, UV_RUN_DEFAULT);
    *err = client->result;
    return err->status;
}

enum status generate_call_run(const struct generate_call *call, struct error *err)
{
    struct client client = {.options = call};
    int failure = uv_loop_init(&client.loop);
    if (failure != 0)
        return error_errno(err, -failure, "cannot create the event loop");
    struct rpc_runtime *runtime = NULL;
    struct rpc_channel *channel = NULL;
    enum status status = rpc_runtime_create(&client.loop, &runtime, err);
    if (status == STATUS_OK)
        status = rpc_channel_create(runtime, call->server, RPC_KEEPALIVE_PATIENT_MS, &channel, err);
    if (status == STATUS_OK)
        status = call_and_wait(&client, channel, err);
    rpc_channel_destroy(channel);
    rpc_runtime_destroy(runtime);
    (void)uv_run(&client.loop, UV_RUN_DEFAULT);
    (void)uv_loop_close(&client.loop);
    return status;
}
