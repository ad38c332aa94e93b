/* rpc_health.c: grpc.health.v1.Health. */
#include <stdlib.h>

#include "net/rpc_services.h"
#include "proto/grpc/health/v1/health.pb-c.h"

struct rpc_health_watcher {
    LIST_ENTRY(rpc_health_watcher) link;
    struct rpc_call *call;
    bool known; /* The server has the service that it asked about. */
};

static bool knows(const struct rpc_health *health, const ProtobufCMessage *request)
{
    ProtobufCBinaryData name = ((const Grpc__Health__V1__HealthCheckRequest *)request)->service;
    return name.len == 0 || rpc_service_names_have(health->services, name);
}

static Grpc__Health__V1__HealthCheckResponse report(const struct rpc_health *health, bool known)
{
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    if (!known)
        response.status = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVICE_UNKNOWN;
    else if (health->serving)
        response.status = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVING;
    else
        response.status = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__NOT_SERVING;
    return response;
}

static void handle_check(void *context, struct rpc_call *call, const ProtobufCMessage *request)
{
    if (!knows(context, request)) {
        rpc_call_fail(call, STATUS_NOT_FOUND,
                      "this server has no such service; an empty name asks about the server");
        return;
    }
    Grpc__Health__V1__HealthCheckResponse response = report(context, true);
    rpc_call_reply(call, &response.base);
}

static void tell(const struct rpc_health *health, const struct rpc_health_watcher *watcher)
{
    Grpc__Health__V1__HealthCheckResponse response = report(health, watcher->known);
    rpc_call_send(watcher->call, &response.base);
}

static void on_watcher_closed(void *owner, const struct error *result)
{
    (void)result;
    struct rpc_health_watcher *watcher = owner;
    LIST_REMOVE(watcher, link);
    free(watcher);
}

static void handle_watch(void *context, struct rpc_call *call, const ProtobufCMessage *request)
{
    static const struct rpc_callbacks callbacks = {.closed = on_watcher_closed};
    struct rpc_health *health = context;
    struct rpc_health_watcher *watcher = calloc(1, sizeof *watcher);
    if (watcher == NULL) {
        rpc_call_fail(call, STATUS_EXHAUSTED, "out of memory");
        return;
    }
    watcher->call = call;
    watcher->known = knows(health, request);
    LIST_INSERT_HEAD(&health->watchers, watcher, link);
    rpc_call_adopt(call, &callbacks, watcher);
    tell(health, watcher);
}

void rpc_health_set(struct rpc_health *health, bool serving)
{
    if (health->serving == serving)
        return;
    health->serving = serving;
    for (struct rpc_health_watcher *watcher = LIST_FIRST(&health->watchers); watcher != NULL;
         watcher = LIST_NEXT(watcher, link))
        if (watcher->known)
            tell(health, watcher);
}

static const struct rpc_method check_method = {
    .path = "/grpc.health.v1.Health/Check",
    .request = &grpc__health__v1__health_check_request__descriptor,
    .response = &grpc__health__v1__health_check_response__descriptor,
};

static const struct rpc_method watch_method = {
    .path = "/grpc.health.v1.Health/Watch",
    .request = &grpc__health__v1__health_check_request__descriptor,
    .response = &grpc__health__v1__health_check_response__descriptor,
};

const struct rpc_route rpc_health_routes[RPC_HEALTH_ROUTE_COUNT] = {
    {&check_method, handle_check},
    {&watch_method, handle_watch},
};
