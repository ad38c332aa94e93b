/* rpc_services.h: the standard services of every server: health and reflection. Private to net/. */
#pragma once

#include <sys/queue.h>

#include "net/rpc_server.h"
#include "proto/descriptor_outline.pb-c.h"

enum {
    RPC_MAX_SERVICES = 16,
    RPC_HEALTH_ROUTE_COUNT = 2,
    RPC_REFLECTION_ROUTE_COUNT = 2,
};

/* The names of a server's services, which point into the paths of its methods. */
struct rpc_service_names {
    ProtobufCBinaryData names[RPC_MAX_SERVICES];
    size_t count;
};

bool rpc_service_names_have(const struct rpc_service_names *services, ProtobufCBinaryData name);
void rpc_service_names_add(struct rpc_service_names *services, const struct rpc_method *method);

/* The context of rpc_health_routes. It starts zeroed, but for `services`. */
struct rpc_health {
    const struct rpc_service_names *services;
    bool serving;
    LIST_HEAD(, rpc_health_watcher) watchers;
};

extern const struct rpc_route rpc_health_routes[RPC_HEALTH_ROUTE_COUNT];
void rpc_health_set(struct rpc_health *health, bool serving);

/* The context of rpc_reflection_routes. It starts zeroed, but for `services`. */
struct rpc_reflection {
    const struct rpc_service_names *services;
    Outline__FileSet *encoded;
    Outline__File **files; /* One for each of encoded's. */
};

extern const struct rpc_route rpc_reflection_routes[RPC_REFLECTION_ROUTE_COUNT];
enum status rpc_reflection_load(struct rpc_reflection *reflection, struct error *err);
void rpc_reflection_free(struct rpc_reflection *reflection); /* Half-loaded is fine. */
