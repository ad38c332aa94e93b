/* http_front.c: answers liveness and readiness probes. */
#include "coordinator/http_front.h"

#include <stdio.h>

#include "base/macros.h"

static void respond_line(struct http_request *request, unsigned code, const char *line)
{
    char body[ERROR_MESSAGE_BYTES + 1];
    int size = snprintf(body, sizeof body, "%s\n", line);
    http_respond(request, code, "text/plain; charset=utf-8", body, (size_t)size);
}

static void serve_healthz(void *coordinator, struct http_request *request)
{
    (void)coordinator;
    respond_line(request, 200, "ok");
}

static void serve_readyz(void *coordinator, struct http_request *request)
{
    struct error err;
    if (coordinator_check_ready(coordinator, &err) == STATUS_OK)
        respond_line(request, 200, "ready");
    else
        respond_line(request, 503, err.message);
}

enum status http_front_listen(uv_loop_t *loop, const char *address, struct coordinator *coordinator,
                              struct http_server **out, struct error *err)
{
    static const struct http_route routes[] = {
        {"GET", "/healthz", serve_healthz},
        {"GET", "/readyz", serve_readyz},
    };
    struct http_server_options options = {
        .address = address,
        .routes = routes,
        .route_count = COUNT_OF(routes),
        .context = coordinator,
    };
    return http_server_create(loop, &options, out, err);
}
