/* generate_call.h: a blocking client of shoal.v1.Inference/Generate. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "proto/shoal/v1/inference.pb-c.h"

struct generate_call {
    const char *server;  /* HOST:PORT */
    uint32_t timeout_ms; /* 0 for no deadline. */
    const Shoal__V1__GenerateRequest *request;
    /* Takes each message, borrowed. A failure cancels the call and becomes its result. */
    enum status (*receive)(void *context, const Shoal__V1__GenerateResponse *response,
                           struct error *err);
    void *context;
};

/* Succeeds only if the stream reached its finish reason. */
enum status generate_call_run(const struct generate_call *call, struct error *err);
