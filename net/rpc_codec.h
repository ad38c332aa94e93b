/* rpc_codec.h: converts between protobuf-c messages and gRPC's buffers. */
#pragma once

#include <grpc/byte_buffer.h>
#include <stdalign.h>
#include <stddef.h>

#include "net/rpc.h"

enum {
    RPC_ARENA_INLINE_BYTES = 4096,
    /* A few bytes on the wire can stand for a large struct, so decoding has a limit of its own. */
    RPC_MAX_DECODED_BYTES = 8 * RPC_MAX_MESSAGE_BYTES,
};

/* The memory of one decoded message. A step's tokens fit inline, and so cost no allocation. */
struct rpc_arena {
    alignas(max_align_t) char inline_bytes[RPC_ARENA_INLINE_BYTES];
    char *next;
    size_t left_bytes;
    size_t heap_bytes;
    struct rpc_arena_chunk *chunks;
    bool exhausted;
};

/* The caller destroys *out. Fails with STATUS_EXHAUSTED above RPC_MAX_MESSAGE_BYTES. */
enum status rpc_encode(const ProtobufCMessage *message, grpc_byte_buffer **out, struct error *err);

/* *out lives in the arena, which needs no setting up, and rpc_arena_free() even after a failure.
 * Fails with STATUS_INVALID or STATUS_EXHAUSTED. */
enum status rpc_decode(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type,
                       struct rpc_arena *arena, const ProtobufCMessage **out, struct error *err);
void rpc_arena_free(struct rpc_arena *arena);
