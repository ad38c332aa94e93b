/* wire.h: moves text in and out of protobuf-c's messages, where every string is counted bytes. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <string.h>

#include "coordinator/record.h"

/* Each result borrows its argument. */
static inline ProtobufCBinaryData wire_bytes(const void *data, size_t size)
{
    return (ProtobufCBinaryData){.len = size, .data = (uint8_t *)data};
}

static inline ProtobufCBinaryData wire_string(const char *text)
{
    return wire_bytes(text, strlen(text));
}

static inline struct client_text wire_text(ProtobufCBinaryData field)
{
    return (struct client_text){.data = (const char *)field.data, .size = field.len};
}
