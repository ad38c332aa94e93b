/* wire.h: puts text into protobuf-c's messages, where every string is counted bytes. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <string.h>

/* Each result borrows its argument. */
static inline ProtobufCBinaryData wire_bytes(const void *data, size_t size)
{
    return (ProtobufCBinaryData){.len = size, .data = (uint8_t *)data};
}

static inline ProtobufCBinaryData wire_string(const char *text)
{
    return wire_bytes(text, strlen(text));
}
