/* hub_http.h: blocking requests to the hub, with redirects and back-off. Private to the hub. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "net/hub_settings.h"

#define HUB_UNKNOWN UINT64_MAX

enum {
    HUB_HEADER_BYTES = 256
};

struct hub_http; /* Opaque; one thread. Keeps connections open between requests. */

/* The last response, but for commit and the linked values, which a redirect may have carried.
 * Absent text is empty, and an absent number is HUB_UNKNOWN. */
struct hub_reply {
    long code;
    bool from_hub; /* As opposed to a host that the hub redirected to. */
    char commit[HUB_HEADER_BYTES];
    char etag[HUB_HEADER_BYTES];
    char linked_etag[HUB_HEADER_BYTES];
    char error_code[HUB_HEADER_BYTES];
    char error_message[HUB_HEADER_BYTES];
    uint64_t content_length, linked_size, range_start, retry_after_s;
};

/* Takes the body of a 200 or 206 response, piece by piece. A failure ends the request. */
typedef enum status hub_body_sink(void *context, const struct hub_reply *reply, const char *data,
                                  size_t size, struct error *err);

struct hub_query {
    const char *id, *revision, *name;
    hub_body_sink *sink; /* NULL asks for the headers alone. */
    void *context;
    uint64_t offset;  /* Of the first byte wanted. */
    bool lists_files; /* Asks the API about the revision; name is then only for messages. */
};

/* settings and cancel, which may be NULL, must outlive *out. */
enum status hub_http_create(const struct hub_settings *settings, const atomic_bool *cancel,
                            struct hub_http **out, struct error *err);
void hub_http_destroy(struct hub_http *http); /* NULL is fine. */

const char *hub_http_origin(const struct hub_http *http); /* The endpoint, fit to be logged. */
bool hub_http_has_token(const struct hub_http *http);
enum status hub_http_check_cancel(const struct hub_http *http, struct error *err);

/* One attempt. STATUS_UNAVAILABLE means that another may succeed: the connection failed or stalled,
 * or the answer was 408, 429 or 5xx. Any other answer is STATUS_OK, for the caller to judge. */
enum status hub_http_send(struct hub_http *http, const struct hub_query *query,
                          struct hub_reply *reply, struct error *err);

/* Logs err, and waits before the attempt that follows so many failures in a row. */
enum status hub_http_back_off(const struct hub_http *http, const struct hub_reply *reply,
                              uint32_t failures, struct error *err);
