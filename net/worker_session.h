/* worker_session.h: the one method of shoal.internal.Worker, for both of its ends. */
#pragma once

#include "net/rpc.h"

extern const struct rpc_method worker_session_method;
