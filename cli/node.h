/* node.h: runs a coordinator and a worker in this process, from loading to shutdown. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "worker/worker.h"

struct node_options {
    const char *model; /* A folder or a Hugging Face id. */
    const char *name;
    const char *grpc_address;
    const char *http_address;
    uint32_t max_queue;
    uint32_t reader_timeout_s;
    uint32_t drain_timeout_s;
    struct worker_options worker; /* The node sets its id, address, folder, queue and callbacks. */
};

/* Prints the ready line once it can serve. Returns STATUS_OK after SIGINT or SIGTERM, and fails if
 * a port cannot be had, the model does not load or the worker breaks. */
enum status node_run(const struct node_options *options, struct error *err);
