/* rpc_rig.c: sets up and observes calls for the tests. */
#include "rpc_rig.h"

#include <string.h>

#include "base/macros.h"
#include "support/suite.h"

#define TEXT_TYPE (&grpc__health__v1__health_check_request__descriptor)

const struct rpc_method echo_method = {"/test.Rig/Echo", TEXT_TYPE, TEXT_TYPE, false};
const struct rpc_method stream_method = {"/test.Rig/Stream", TEXT_TYPE, TEXT_TYPE, false};
const struct rpc_method chat_method = {"/test.Rig/Chat", TEXT_TYPE, TEXT_TYPE, true};

static void on_message(void *owner, const ProtobufCMessage *message)
{
    struct end *end = owner;
    ck_assert(!end->closed);
    ck_assert(bytes_reserve(&end->received, protobuf_c_message_get_packed_size(message) + 1));
    end->last_offset = end->received.size;
    end->received.size +=
        protobuf_c_message_pack(message, (uint8_t *)end->received.data + end->last_offset);
    end->message_count++;
}

static void on_writable(void *owner)
{
    struct end *end = owner;
    ck_assert(rpc_call_writable(end->call));
    end->writable_count++;
}

static void on_input_ended(void *owner)
{
    struct end *end = owner;
    end->input_ended = true;
}

static void on_closed(void *owner, const struct error *result)
{
    struct end *end = owner;
    ck_assert(!end->closed);
    end->closed = true;
    end->call = NULL;
    end->result = *result;
}

static const struct rpc_callbacks recorder = {on_message, on_writable, on_input_ended, on_closed};

static void handle_echo(void *context, struct rpc_call *call, const ProtobufCMessage *request)
{
    (void)context;
    rpc_call_reply(call, request);
}

static void handle_held(void *context, struct rpc_call *call, const ProtobufCMessage *request)
{
    struct rig *rig = context;
    bytes_free(&rig->served.received);
    rig->served = (struct end){.call = call};
    rpc_call_adopt(call, &recorder, &rig->served);
    if (request != NULL)
        on_message(&rig->served, request);
}

void rig_start(struct rig *rig, struct rpc_server_options options)
{
    static const struct rpc_route routes[] = {
        {&echo_method, handle_echo}, {&stream_method, handle_held}, {&chat_method, handle_held}};
    *rig = (struct rig){0};
    options.address = options.address != NULL ? options.address : "127.0.0.1:0";
    options.routes = routes;
    options.route_count = COUNT_OF(routes);
    options.context = rig;
    struct error err;
    ck_assert_int_eq(uv_loop_init(&rig->loop), 0);
    assert_ok(rpc_runtime_create(&rig->loop, &rig->runtime, &err), err);
    assert_ok(rpc_server_create(rig->runtime, &options, &rig->server, &err), err);
    assert_ok(rpc_channel_create(rig->runtime, rpc_server_address(rig->server),
                                 RPC_KEEPALIVE_PATIENT_MS, &rig->channel, &err),
              err);
}

void rig_stop(struct rig *rig)
{
    rpc_channel_destroy(rig->channel);
    rpc_server_destroy(rig->server);
    rpc_runtime_destroy(rig->runtime);
    uv_run(&rig->loop, UV_RUN_DEFAULT);
    ck_assert_int_eq(uv_loop_close(&rig->loop), 0);
    bytes_free(&rig->served.received);
}

void rig_call(struct rig *rig, struct end *client, struct rpc_call_options options)
{
    *client = (struct end){0};
    options.callbacks = &recorder;
    options.owner = client;
    struct error err;
    assert_ok(rpc_call_start(rig->channel, &options, &client->call, &err), err);
}

void rig_call_text(struct rig *rig, struct end *client, const struct rpc_method *method,
                   const char *text)
{
    text_message request = text_of(text, text != NULL ? strlen(text) : 0);
    rig_call(rig, client,
             (struct rpc_call_options){.method = method,
                                       .request = text != NULL ? &request.base : NULL});
}

void rig_round_trip(struct rig *rig)
{
    struct end client;
    rig_call_text(rig, &client, &echo_method, "ping");
    RUN_UNTIL(rig, client.closed);
    ck_assert_msg(client.result.status == STATUS_OK, "%s", client.result.message);
    expect_last_text(&client, "ping", 4);
    bytes_free(&client.received);
}

void rig_expect_close(struct rig *rig, struct end *end, enum status status, const char *phrase)
{
    RUN_UNTIL(rig, end->closed);
    ck_assert_msg(end->result.status == status && strstr(end->result.message, phrase) != NULL,
                  "wanted %s with '%s', got %s: %s", status_name(status), phrase,
                  status_name(end->result.status), end->result.message);
    bytes_free(&end->received);
}

text_message text_of(const void *data, size_t size)
{
    text_message message = GRPC__HEALTH__V1__HEALTH_CHECK_REQUEST__INIT;
    message.service = (ProtobufCBinaryData){size, (uint8_t *)data};
    return message;
}

void send_text(struct end *end, const char *text)
{
    text_message message = text_of(text, strlen(text));
    rpc_call_send(end->call, &message.base);
}

ProtobufCMessage *last_message(const struct end *end, const ProtobufCMessageDescriptor *type)
{
    ck_assert_uint_gt(end->message_count, 0);
    ProtobufCMessage *message =
        protobuf_c_message_unpack(type, NULL, end->received.size - end->last_offset,
                                  (const uint8_t *)end->received.data + end->last_offset);
    ck_assert_ptr_nonnull(message);
    return message;
}

void expect_last_text(const struct end *end, const void *data, size_t size)
{
    text_message *message = (text_message *)last_message(end, TEXT_TYPE);
    ck_assert_uint_eq(message->service.len, size);
    ck_assert(memcmp(message->service.data, data, size) == 0);
    protobuf_c_message_free_unpacked(&message->base, NULL);
}
