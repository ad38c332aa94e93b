/* http_server.h: an HTTP/1.1 server on a libuv loop. Everything runs on the loop's thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <uv.h>

#include "base/error.h"

enum {
    HTTP_DEFAULT_MAX_CONNECTIONS = 512,
    HTTP_DEFAULT_IDLE_TIMEOUT_S = 30,
};

struct http_server;  /* Opaque. */
struct http_request; /* Opaque; valid during its handler. */

/* Must call http_respond() once before it returns, and may not destroy the server. */
typedef void http_handler(void *context, struct http_request *request);

struct http_route {
    const char *method; /* "GET" also answers HEAD. */
    const char *path;   /* Matched whole, without the query. */
    http_handler *handler;
};

/* A limit of 0 takes its default. */
struct http_server_options {
    const char *address;             /* HOST:PORT, as net/address.h reads it. */
    const struct http_route *routes; /* Borrowed until http_server_destroy(). */
    size_t route_count;
    void *context;            /* For the handlers. */
    uint32_t max_connections; /* Further ones wait to be accepted. */
    uint32_t idle_timeout_s;  /* A connection closes this long after its last whole request. */
};

/* Listens at once. Other paths get 404, and other methods 405. */
enum status http_server_create(uv_loop_t *loop, const struct http_server_options *options,
                               struct http_server **out, struct error *err);
/* Closes every connection. The loop must run again to free it. NULL is fine. */
void http_server_destroy(struct http_server *server);

const char *http_server_address(const struct http_server *server); /* With the real port. */

/* The body is copied. */
void http_respond(struct http_request *request, unsigned code, const char *content_type,
                  const char *body, size_t body_bytes);
