/* worker_session.c: the session's path and message types. */
#include "net/worker_session.h"

#include "proto/shoal/internal/worker.pb-c.h"

const struct rpc_method worker_session_method = {
    .path = "/shoal.internal.Worker/Session",
    .request = &shoal__internal__coordinator_message__descriptor,
    .response = &shoal__internal__worker_message__descriptor,
    .client_streams = true,
};
