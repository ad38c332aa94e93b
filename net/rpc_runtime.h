/* rpc_runtime.h: how the rest of net/ starts gRPC operations and hears of their end. */
#pragma once

#include <grpc/grpc.h>

#include "net/rpc.h"

/* The tag of one operation. `done` runs on the loop, never inside the call that started it.
 * Different operations may finish in any order. */
struct rpc_op {
    void (*done)(struct rpc_op *op);
    bool ok;
    struct rpc_op *next;
};

grpc_completion_queue *rpc_runtime_queue(const struct rpc_runtime *runtime);

void rpc_runtime_start_batch(struct rpc_runtime *runtime, grpc_call *call, const grpc_op *batch,
                             size_t count, struct rpc_op *op);

/* Runs op->done on the loop's next turn. */
void rpc_runtime_defer(struct rpc_runtime *runtime, struct rpc_op *op);

/* Whatever may still have an operation in flight holds the runtime. */
void rpc_runtime_hold(struct rpc_runtime *runtime);
void rpc_runtime_release(struct rpc_runtime *runtime);

static inline grpc_arg rpc_integer_arg(const char *key, int value)
{
    return (grpc_arg){.type = GRPC_ARG_INTEGER, .key = (char *)key, .value.integer = value};
}
