/* grpc_front.h: serves shoal.v1.Inference from a coordinator. */
#pragma once

#include "coordinator/coordinator.h"
#include "net/rpc_server.h"

/* For clients too. */
extern const struct rpc_method inference_generate_method;

/* Listens at once, for up to max_calls at a time. The caller keeps its health status up to date,
 * and releases *out with rpc_server_destroy(). */
enum status grpc_front_listen(struct rpc_runtime *runtime, const char *address, uint32_t max_calls,
                              struct coordinator *coordinator, struct rpc_server **out,
                              struct error *err);
