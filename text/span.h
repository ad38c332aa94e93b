/* span.h: a borrowed run of bytes, which may hold NUL and need not end with one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "base/bytes.h"
#include "base/error.h"
#include "base/macros.h"
#include "base/utf8.h"

struct span {
    const char *data; /* Never NULL. */
    size_t size;
};

/* The arguments for "%.*s" that quote a span's start in a message. */
#define SPAN_QUOTED(span) (int)utf8_truncate((span).data, (span).size, 100), (span).data

static inline struct span span_of_string(const char *string)
{
    return (struct span){string, strlen(string)};
}

static inline struct span span_of_bytes(const struct bytes *bytes)
{
    return (struct span){bytes->data != NULL ? bytes->data : "", bytes->size};
}

static inline struct span span_slice(struct span span, size_t start, size_t end)
{
    return (struct span){span.data + start, end - start};
}

static inline bool span_starts_with(struct span span, struct span prefix)
{
    return span.size >= prefix.size && memcmp(span.data, prefix.data, prefix.size) == 0;
}

static inline bool span_equal(struct span a, struct span b)
{
    return a.size == b.size && span_starts_with(a, b);
}

static inline enum status span_append(struct bytes *out, struct span span, struct error *err)
{
    return bytes_append(out, span.data, span.size) ? STATUS_OK : error_no_memory(err);
}
