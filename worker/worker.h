/* worker.h: the daemon around one engine. It serves shoal.internal.Worker on a port of its own.
 * Its functions and callbacks belong to the loop's thread. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "kernels/isa.h"
#include "model/load/model.h"
#include "net/rpc.h"

enum {
    WORKER_MAX_SESSIONS = 64
};

struct worker; /* Opaque. */

/* Zero picks each number's default. The strings are copied. */
struct worker_options {
    const char *id;
    const char *address;        /* HOST:PORT; port 0 picks a free one. */
    const char *model_folder;   /* Already downloaded. */
    struct model_options model; /* The worker sets its thread_count and cancel. */
    enum isa isa;
    uint32_t thread_count;    /* Default: the cores that affinity and the cgroup allow. */
    uint64_t kv_memory_bytes; /* Default: a share of the available memory. */
    uint32_t max_context;     /* Default: the model's, or what KV memory holds if that is less. */
    uint32_t max_batch;
    uint32_t max_queue; /* Requests beyond max_batch. */

    /* The model is loaded and sessions are accepted; before, they get UNAVAILABLE. */
    void (*ready)(void *context);
    /* The model did not load, or the worker can no longer be trusted to compute. Its sessions have
     * been ended, and nothing remains but to destroy it, which this callback may do. */
    void (*failed)(void *context, const struct error *cause);
    void *context;
};

/* Listens at once, and loads the model on another thread. Later, `ready` or `failed` is called;
 * `failed` may also follow `ready`. */
enum status worker_create(struct rpc_runtime *runtime, const struct worker_options *options,
                          struct worker **out, struct error *err);

/* Ends the sessions, abandons a load, and waits for the step in progress. No callback follows.
 * The loop must run again to free the rest. NULL is fine. */
void worker_destroy(struct worker *worker);

const char *worker_address(const struct worker *worker); /* With the real port. */
