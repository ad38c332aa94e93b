/* wire.h: takes a client's text out of protobuf-c's messages. */
#pragma once

#include "coordinator/record.h"
#include "proto/wire.h"

/* The result borrows the field. */
static inline struct client_text wire_text(ProtobufCBinaryData field)
{
    return (struct client_text){.data = (const char *)field.data, .size = field.len};
}
