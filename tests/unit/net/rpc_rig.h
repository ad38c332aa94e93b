/* rpc_rig.h: a real server and channel on loopback, and a recorder for either end of a call. */
#pragma once

#include "base/bytes.h"
#include "net/rpc_client.h"
#include "net/rpc_server.h"
#include "proto/grpc/health/v1/health.pb-c.h"

/* Any message with one field of bytes would do. */
typedef Grpc__Health__V1__HealthCheckRequest text_message;

extern const struct rpc_method echo_method;   /* Answers by itself. */
extern const struct rpc_method stream_method; /* Held for the test, as rig.served. */
extern const struct rpc_method chat_method;   /* The same, and the client streams. */

struct end {
    struct rpc_call *call; /* NULL before it starts and after it closes. */
    size_t message_count;
    struct bytes received; /* Every message, encoded, one after another. */
    size_t last_offset;
    size_t writable_count;
    bool input_ended;
    bool closed;
    struct error result;
};

struct rig {
    uv_loop_t loop;
    struct rpc_runtime *runtime;
    struct rpc_server *server;
    struct rpc_channel *channel;
    struct end served; /* The server's end of the latest held call. */
};

/* Fills in the options' routes, and 127.0.0.1:0 if they have no address. */
void rig_start(struct rig *rig, struct rpc_server_options options);
void rig_stop(struct rig *rig); /* Fails the test if anything is left on the loop. */

#define RUN_UNTIL(rig, condition) \
    while (!(condition))          \
    uv_run(&(rig)->loop, UV_RUN_ONCE)

/* Fills in the options' callbacks and owner. */
void rig_call(struct rig *rig, struct end *client, struct rpc_call_options options);
void rig_call_text(struct rig *rig, struct end *client, const struct rpc_method *method,
                   const char *text); /* text is NULL if the client streams. */
void rig_round_trip(struct rig *rig); /* Fails the test unless an echo comes back. */

/* Waits for the end to close, checks its result, and frees it. */
void rig_expect_close(struct rig *rig, struct end *end, enum status status, const char *phrase);

text_message text_of(const void *data, size_t size);
void send_text(struct end *end, const char *text);
ProtobufCMessage *last_message(const struct end *end, const ProtobufCMessageDescriptor *type);
void expect_last_text(const struct end *end, const void *data, size_t size);
