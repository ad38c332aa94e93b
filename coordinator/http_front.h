/* http_front.h: the coordinator's HTTP routes: /healthz and /readyz. */
#pragma once

#include "coordinator/coordinator.h"
#include "net/http_server.h"

/* Listens at once. The caller releases *out with http_server_destroy(). */
enum status http_front_listen(uv_loop_t *loop, const char *address, struct coordinator *coordinator,
                              struct http_server **out, struct error *err);
