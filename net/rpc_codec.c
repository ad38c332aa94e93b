/* rpc_codec.c: encodes and decodes messages, within limits. */
#include "net/rpc_codec.h"

#include <grpc/byte_buffer_reader.h>
#include <grpc/slice.h>
#include <stdlib.h>

#include "base/macros.h"

enum {
    CHUNK_BYTES = 64 << 10
};

struct rpc_arena_chunk {
    struct rpc_arena_chunk *next;
    alignas(max_align_t) char bytes[];
};

enum status rpc_encode(const ProtobufCMessage *message, grpc_byte_buffer **out, struct error *err)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    if (size > RPC_MAX_MESSAGE_BYTES)
        return error_set(err, STATUS_EXHAUSTED, "a %s of %zu bytes is over the limit of %d",
                         message->descriptor->name, size, RPC_MAX_MESSAGE_BYTES);
    grpc_slice slice = grpc_slice_malloc(size);
    protobuf_c_message_pack(message, GRPC_SLICE_START_PTR(slice));
    *out = grpc_raw_byte_buffer_create(&slice, 1);
    grpc_slice_unref(slice);
    return STATUS_OK;
}

static void *arena_allocate(void *context, size_t size)
{
    struct rpc_arena *arena = context;
    size = ROUND_UP(size, alignof(max_align_t));
    if (size > arena->left_bytes) {
        size_t chunk_bytes = MAX_OF(size, (size_t)CHUNK_BYTES);
        struct rpc_arena_chunk *chunk = NULL;
        if (chunk_bytes <= RPC_MAX_DECODED_BYTES - arena->heap_bytes)
            chunk = malloc(sizeof *chunk + chunk_bytes);
        if (chunk == NULL) {
            arena->exhausted = true;
            return NULL;
        }
        chunk->next = arena->chunks;
        arena->chunks = chunk;
        arena->heap_bytes += chunk_bytes;
        arena->next = chunk->bytes;
        arena->left_bytes = chunk_bytes;
    }
    void *memory = arena->next;
    arena->next += size;
    arena->left_bytes -= size;
    return memory;
}

static void arena_keep(void *context, void *memory)
{
    (void)context;
    (void)memory;
}

enum status rpc_decode(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type,
                       struct rpc_arena *arena, const ProtobufCMessage **out, struct error *err)
{
    arena->next = arena->inline_bytes;
    arena->left_bytes = sizeof arena->inline_bytes;
    arena->heap_bytes = 0;
    arena->chunks = NULL;
    arena->exhausted = false;

    *out = NULL;
    grpc_byte_buffer_reader reader;
    if (grpc_byte_buffer_reader_init(&reader, buffer)) {
        grpc_slice slice = grpc_byte_buffer_reader_readall(&reader);
        ProtobufCAllocator allocator = {arena_allocate, arena_keep, arena};
        *out = protobuf_c_message_unpack(type, &allocator, GRPC_SLICE_LENGTH(slice),
                                         GRPC_SLICE_START_PTR(slice));
        grpc_slice_unref(slice);
        grpc_byte_buffer_reader_destroy(&reader);
    }
    if (arena->exhausted)
        return error_set(err, STATUS_EXHAUSTED,
                         "the %s has too many fields to decode in %d bytes of memory", type->name,
                         RPC_MAX_DECODED_BYTES);
    if (*out == NULL)
        return error_set(err, STATUS_INVALID, "the message is not a valid %s", type->name);
    return STATUS_OK;
}

void rpc_arena_free(struct rpc_arena *arena)
{
    while (arena->chunks != NULL) {
        struct rpc_arena_chunk *chunk = arena->chunks;
        arena->chunks = chunk->next;
        free(chunk);
    }
}
