/* descriptor_set.h: the encoded FileDescriptorSet of every service, for reflection. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The build defines these, from the .proto files as written. */
extern const uint8_t proto_descriptor_set[];
extern const size_t proto_descriptor_set_bytes;
