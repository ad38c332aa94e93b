/* runner.h: loads a model and steps its engine on a thread of its own.
 *
 * Functions and callbacks belong to the loop's thread. The two threads share only two mailboxes,
 * so the engine never waits for the network, and a step costs at most one wake-up of the loop. */
#pragma once

#include <uv.h>

#include "worker/record.h"

enum {
    /* Commands that the engine has yet to see. */
    RUNNER_MAX_BACKLOG_BYTES = 64 << 20
};

struct runner; /* Opaque. */

struct runner_output {
    struct engine_event event;
    char *refusal; /* Holds event.message, where the engine would not take the request. */
};

/* Each may destroy the runner. */
struct runner_callbacks {
    void (*loaded)(void *owner, const struct model_facts *facts);
    /* What one step gave, or several short ones (see pacer.h). Also comes with no outputs, when
     * commands alone have changed the statistics or the backlog has cleared. */
    void (*stepped)(void *owner, const struct runner_output *outputs, size_t count,
                    const struct engine_stats *stats);
    void (*failed)(void *owner, const struct error *cause); /* The last callback. */
};

/* options and callbacks are borrowed until runner_destroy(). */
enum status runner_create(uv_loop_t *loop, const struct worker_options *options,
                          const struct runner_callbacks *callbacks, void *owner,
                          struct runner **out, struct error *err);
/* Waits for the thread. No callback follows. NULL is fine. */
void runner_destroy(struct runner *runner);

/* Commands take effect in order, between steps. The first takes over `request`; a refusal comes
 * back as an error event. Outputs already on their way may still follow a cancel. */
void runner_add(struct runner *runner, struct owned_request *request);
void runner_cancel(struct runner *runner, uint64_t request_id);
void runner_grant(struct runner *runner, uint64_t request_id, uint32_t credits);

/* If so, stop reading commands until the next `stepped`. */
bool runner_backlogged(struct runner *runner);
