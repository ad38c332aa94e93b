/* worker_link.h: a coordinator's session with one worker, opened again whenever it is lost.
 * Its functions and callbacks belong to the loop's thread. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "coordinator/generation.h"
#include "coordinator/served_model.h"
#include "net/rpc.h"

enum {
    WORKER_LINK_RETRY_MS = 500
};

struct worker_link; /* Opaque. */

/* A callback may send commands, but not destroy the link. Arguments are borrowed. */
struct worker_link_callbacks {
    void (*opened)(void *owner, const struct worker_facts *facts);
    /* After `opened`. The worker holds none of this session's requests any more. */
    void (*lost)(void *owner, const struct error *cause);
    /* Comes before the tokens of the same step. */
    void (*load)(void *owner, const struct worker_load *load);
    void (*token)(void *owner, uint64_t handle, const struct worker_token *token);
    void (*failed)(void *owner, uint64_t handle, uint32_t epoch, const struct error *cause);
};

/* callbacks is borrowed. The caller releases *out with worker_link_destroy(). */
enum status worker_link_create(struct rpc_runtime *runtime, const char *address,
                               const struct worker_link_callbacks *callbacks, void *owner,
                               struct worker_link **out, struct error *err);
/* No callback follows. The loop must run again to free it. NULL is fine. */
void worker_link_destroy(struct worker_link *link);

/* The commands are for an open session, and use the generation's epoch and credit. A start that
 * would outgrow the session's limits, and so break it for everyone, fails with STATUS_EXHAUSTED. */
enum status worker_link_start(struct worker_link *link, uint64_t handle,
                              const struct generation *generation, struct error *err);
void worker_link_credit(struct worker_link *link, uint64_t handle,
                        const struct generation *generation);
void worker_link_cancel(struct worker_link *link, uint64_t handle,
                        const struct generation *generation);
