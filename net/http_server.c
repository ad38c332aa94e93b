/* http_server.c: drives libmicrohttpd from the loop, through its epoll descriptor. */
#include "net/http_server.h"

#include <microhttpd.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "net/address.h"

enum {
    ALLOW_HEADER_BYTES = 128
};

struct http_server {
    struct MHD_Daemon *daemon;
    const struct http_route *routes;
    size_t route_count;
    void *context;
    uint64_t idle_timeout_ms;
    char address[ADDRESS_TEXT_BYTES];
    uv_poll_t poll;
    uv_timer_t next_run;
};

struct http_request {
    struct MHD_Connection *connection;
    const char *allowed_methods; /* For a 405. */
    enum MHD_Result queued;
};

/* libmicrohttpd's own timeout starts again with every byte, so a client could trickle for ever.
 * This one starts again only with a whole request. */
struct connection {
    uv_timer_t timer;
    int socket;
};

static void run_daemon(struct http_server *server);

static void on_next_run(uv_timer_t *timer)
{
    run_daemon(timer->data);
}

static void run_daemon(struct http_server *server)
{
    MHD_run(server->daemon);
    MHD_UNSIGNED_LONG_LONG timeout_ms;
    if (!uv_is_active((uv_handle_t *)&server->next_run) &&
        MHD_get_timeout(server->daemon, &timeout_ms) == MHD_YES)
        uv_timer_start(&server->next_run, on_next_run, timeout_ms + 1, 0);
}

static void on_readable(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    run_daemon(poll->data);
}

static void on_connection_timeout(uv_timer_t *timer)
{
    struct connection *connection = timer->data;
    shutdown(connection->socket, SHUT_RDWR);
}

static void free_data(uv_handle_t *handle)
{
    free(handle->data);
}

static struct connection *track_connection(struct http_server *server, struct MHD_Connection *mhd)
{
    int socket = MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    struct connection *connection = malloc(sizeof *connection);
    if (connection == NULL) {
        shutdown(socket, SHUT_RDWR);
        return NULL;
    }
    connection->socket = socket;
    uv_timer_init(server->next_run.loop, &connection->timer);
    connection->timer.data = connection;
    uv_timer_start(&connection->timer, on_connection_timeout, server->idle_timeout_ms,
                   server->idle_timeout_ms);
    return connection;
}

static void on_connection(void *context, struct MHD_Connection *mhd, void **state,
                          enum MHD_ConnectionNotificationCode event)
{
    struct http_server *server = context;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        *state = track_connection(server, mhd);
        return;
    }
    struct connection *connection = *state;
    if (connection != NULL)
        uv_close((uv_handle_t *)&connection->timer, free_data);
    /* A daemon that was at its limit watches its listening socket again only on its next run. */
    uv_timer_start(&server->next_run, on_next_run, 1, 0);
}

void http_respond(struct http_request *request, unsigned code, const char *content_type,
                  const char *body, size_t body_bytes)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(body_bytes, (void *)body, MHD_RESPMEM_MUST_COPY);
    if (response == NULL)
        return;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, content_type);
    if (request->allowed_methods != NULL)
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, request->allowed_methods);
    request->queued = MHD_queue_response(request->connection, code, response);
    MHD_destroy_response(response);
}

static void refuse(struct http_request *request, unsigned code, const char *reason)
{
    http_respond(request, code, "text/plain; charset=utf-8", reason, strlen(reason));
}

static void route_request(const struct http_server *server, struct http_request *request,
                          const char *method, const char *path)
{
    char allowed[ALLOW_HEADER_BYTES] = "";
    for (size_t i = 0; i < server->route_count; i++) {
        const struct http_route *route = &server->routes[i];
        if (strcmp(route->path, path) != 0)
            continue;
        bool is_get = strcmp(route->method, "GET") == 0;
        if (strcmp(route->method, method) == 0 || (is_get && strcmp(method, "HEAD") == 0)) {
            route->handler(server->context, request);
            return;
        }
        size_t used = strlen(allowed);
        snprintf(allowed + used, sizeof allowed - used, "%s%s", used > 0 ? ", " : "",
                 is_get ? "GET, HEAD" : route->method);
    }
    if (allowed[0] == '\0') {
        refuse(request, MHD_HTTP_NOT_FOUND, "no such path\n");
        return;
    }
    struct http_request refused = {request->connection, allowed, MHD_NO};
    refuse(&refused, MHD_HTTP_METHOD_NOT_ALLOWED, "this path does not take that method\n");
    request->queued = refused.queued;
}

/* Called for the headers, for each piece of the body, and at the end. An answer before the end
 * would cost the client its connection. No route takes a body. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *mhd, const char *path,
                                  const char *method, const char *version, const char *body,
                                  size_t *body_bytes, void **started)
{
    (void)version;
    (void)body;
    if (*started == NULL || *body_bytes > 0) {
        *started = mhd;
        *body_bytes = 0;
        return MHD_YES;
    }
    struct connection *connection =
        MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (connection == NULL)
        return MHD_NO;
    uv_timer_again(&connection->timer);
    struct http_request request = {.connection = mhd, .queued = MHD_NO};
    route_request(context, &request, method, path);
    return request.queued;
}

static enum status start_daemon(struct http_server *server,
                                const struct http_server_options *options, struct error *err)
{
    struct address address;
    int listener;
    TRY(address_parse(options->address, &address, err));
    TRY(address_listen(&address, &listener, err));
    address_format(&address, server->address);
    unsigned max_connections =
        options->max_connections != 0 ? options->max_connections : HTTP_DEFAULT_MAX_CONNECTIONS;
    /* The daemon takes over the socket. */
    server->daemon =
        MHD_start_daemon(MHD_USE_EPOLL, 0, NULL, NULL, on_request, server, MHD_OPTION_LISTEN_SOCKET,
                         listener, MHD_OPTION_CONNECTION_LIMIT, max_connections,
                         MHD_OPTION_NOTIFY_CONNECTION, on_connection, server, MHD_OPTION_END);
    if (server->daemon == NULL)
        return error_set(err, STATUS_INTERNAL, "cannot start the HTTP server on %s",
                         server->address);
    return STATUS_OK;
}

enum status http_server_create(uv_loop_t *loop, const struct http_server_options *options,
                               struct http_server **out, struct error *err)
{
    struct http_server *server = calloc(1, sizeof *server);
    if (server == NULL)
        return error_no_memory(err);
    server->routes = options->routes;
    server->route_count = options->route_count;
    server->context = options->context;
    server->idle_timeout_ms =
        UINT64_C(1000) *
        (options->idle_timeout_s != 0 ? options->idle_timeout_s : HTTP_DEFAULT_IDLE_TIMEOUT_S);
    if (start_daemon(server, options, err) != STATUS_OK) {
        free(server);
        return err->status;
    }
    int epoll = MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    int failure = uv_poll_init(loop, &server->poll, epoll);
    if (failure != 0) {
        MHD_stop_daemon(server->daemon);
        free(server);
        return error_errno(err, -failure, "cannot watch the HTTP server's sockets");
    }
    uv_timer_init(loop, &server->next_run);
    server->poll.data = server;
    server->next_run.data = server;
    uv_poll_start(&server->poll, UV_READABLE, on_readable);
    run_daemon(server);
    *out = server;
    return STATUS_OK;
}

static void on_poll_closed(uv_handle_t *poll)
{
    struct http_server *server = poll->data;
    uv_close((uv_handle_t *)&server->next_run, free_data);
}

void http_server_destroy(struct http_server *server)
{
    if (server == NULL)
        return;
    uv_close((uv_handle_t *)&server->poll, on_poll_closed);
    MHD_stop_daemon(server->daemon);
    uv_timer_stop(&server->next_run);
}

const char *http_server_address(const struct http_server *server)
{
    return server->address;
}
