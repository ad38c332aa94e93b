/* sessions.h: a worker's conversations with coordinators: commands in, outputs back. */
#pragma once

#include "net/rpc_server.h"
#include "worker/assignments.h"
#include "worker/runner.h"

/* Starts zeroed. The worker sets the first three before any session is opened. */
struct sessions {
    const char *worker_id;
    struct runner *runner;
    struct model_facts facts;
    struct engine_stats stats;
    LIST_HEAD(, session) list;
    struct assignments assignments;
};

/* Takes a new call of shoal.internal.Worker/Session. */
void sessions_open(struct sessions *sessions, struct rpc_call *call);

/* Hands each output to its session, and sends each session one message if it has news. */
void sessions_report(struct sessions *sessions, const struct runner_output *outputs, size_t count,
                     const struct engine_stats *stats);

/* Ends every session with this status. */
void sessions_end(struct sessions *sessions, const struct error *cause);
