/* rpc_server_call.h: the server's end of a call, as the server sees it. Private to net/. */
#pragma once

#include "net/rpc_call.h"
#include "net/rpc_server.h"

/* Routes that share a context and a limit on their calls. */
struct rpc_route_table {
    const struct rpc_route *routes;
    size_t route_count;
    void *context;
    uint32_t max_calls;
    uint32_t call_count;
};

/* What a server's calls share. It must outlive them. */
struct rpc_server_calls {
    struct rpc_runtime *runtime;
    struct rpc_route_table *tables;
    size_t table_count;
    uint32_t request_timeout_ms;
    uint32_t flush_timeout_ms;
    struct rpc_send_budget budget;
    struct rpc_call_list open;
    size_t count;                                    /* Finished ones too, until they are freed. */
    void (*drained)(struct rpc_server_calls *calls); /* count has fallen to 0. */
};

/* Takes over a new call, and routes or refuses it. */
void rpc_server_calls_accept(struct rpc_server_calls *calls, grpc_call *grpc,
                             const grpc_call_details *details);

/* Finishes every open call with this status, and tells its owner. */
void rpc_server_calls_close(struct rpc_server_calls *calls, const struct error *cause);
