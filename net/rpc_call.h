/* rpc_call.h: the part of a call that is the same on servers and clients. Private to net/. */
#pragma once

#include <sys/queue.h>

#include "net/rpc_runtime.h"

/* What differs between the two. */
struct rpc_call_side {
    void (*message)(struct rpc_call *call, const ProtobufCMessage *message);
    void (*input_ended)(struct rpc_call *call);
    void (*wrote)(struct rpc_call *call); /* May be NULL. */
    void (*destroy)(struct rpc_call *call);
    enum status malformed_status;
};

struct rpc_outgoing {
    STAILQ_ENTRY(rpc_outgoing) link;
    grpc_byte_buffer *buffer;
    size_t size;
};

/* The unsent bytes of calls that share a limit. gRPC's own quota covers only what it receives. */
struct rpc_send_budget {
    size_t used_bytes;
    size_t limit_bytes;
};

/* It lives while it is open or has an operation in flight. */
struct rpc_call {
    const struct rpc_call_side *side;
    struct rpc_runtime *runtime;
    grpc_call *grpc;
    uint32_t references;

    bool open;                 /* Its owner has not let go, nor been told that it closed. */
    LIST_ENTRY(rpc_call) link; /* While open. */
    const struct rpc_callbacks *callbacks;
    void *owner;
    struct error *failure; /* Why this end aborted the call, if it did and memory allowed. */
    bool aborted;

    struct rpc_op read_op;
    const ProtobufCMessageDescriptor *incoming_type;
    grpc_metadata_array *incoming_headers; /* A client's first read also takes these. */
    grpc_byte_buffer *incoming;
    bool paused;
    bool read_held; /* A read has completed while paused. */
    bool input_ended;

    struct rpc_op write_op;
    STAILQ_HEAD(, rpc_outgoing) queue;
    size_t queued_bytes;
    struct rpc_send_budget *budget; /* NULL on a client. */
    struct rpc_outgoing *outgoing;  /* In flight. */
    bool headers_sent;
    bool writing;
    bool output_ended; /* No more messages are taken. */
    bool last_op_due;
    grpc_op last_op; /* Follows the last message: a server's status, or a client's half-close. */
};

LIST_HEAD(rpc_call_list, rpc_call);

/* Takes over `grpc`, and puts the zeroed call in the list, open. */
void rpc_call_init(struct rpc_call *call, const struct rpc_call_side *side,
                   struct rpc_runtime *runtime, grpc_call *grpc, struct rpc_call_list *list);

/* op->done must end with rpc_call_release(). */
void rpc_call_start_batch(struct rpc_call *call, const grpc_op *batch, size_t count,
                          struct rpc_op *op);
void rpc_call_release(struct rpc_call *call);

void rpc_call_read(struct rpc_call *call); /* Once; it goes on until the input ends. */
void rpc_call_enqueue(struct rpc_call *call, const ProtobufCMessage *message);
void rpc_call_write(struct rpc_call *call); /* Starts a write, if one is due and none in flight. */
void rpc_call_end_output(struct rpc_call *call, grpc_op last_op);

/* Cancels with a status, which `closed` later reports. The message must be printable ASCII. */
void rpc_call_abort(struct rpc_call *call, const struct error *cause);

/* These end the owner's hold, and may free the call; on one that is not open they do nothing.
 * The second calls `closed`. */
void rpc_call_disown(struct rpc_call *call);
void rpc_call_close(struct rpc_call *call, const struct error *result);
