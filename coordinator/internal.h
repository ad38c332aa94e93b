/* internal.h: the state that coordinator.c and request.c share. */
#pragma once

#include <uv.h>

#include "coordinator/coordinator.h"
#include "coordinator/request_table.h"
#include "coordinator/worker_link.h"

struct coordinator {
    struct coordinator_options options;
    struct rpc_runtime *runtime;
    struct served_model model;
    struct worker_link *link;
    bool worker_open;
    bool draining;
    struct request_table requests;
    struct text_jobs text_jobs;
    uv_timer_t reader_timer; /* Runs only while there are requests. */
};

/* What the worker said of a request, which may have ended meanwhile. */
void request_on_token(void *coordinator, uint64_t handle, const struct worker_token *token);
void request_on_failure(void *coordinator, uint64_t handle, uint32_t epoch,
                        const struct error *cause);

void request_fail_all(struct coordinator *coordinator, const struct error *cause);
