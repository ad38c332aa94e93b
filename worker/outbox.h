/* outbox.h: a session's outputs, held while a write is in flight and then sent as one message. */
#pragma once

#include "base/bytes.h"
#include "engine/request.h"
#include "net/rpc.h"

enum {
    /* Credits keep a coordinator that reads far below this. */
    OUTBOX_MAX_OUTPUTS = 1 << 20,
    /* Even this many of the longest errors fit in a message. */
    OUTBOX_OUTPUTS_PER_MESSAGE = 8192,
};

/* Starts as {0}. */
struct outbox {
    struct bytes entries;
    size_t sent; /* Entries at the front that have gone. */
    struct bytes scratch;
};

/* Copies the event and its message. Fails with STATUS_EXHAUSTED. */
enum status outbox_add(struct outbox *outbox, uint64_t handle, uint32_t epoch,
                       const struct engine_event *event, struct error *err);
bool outbox_empty(const struct outbox *outbox);

/* Sends one message, with the oldest outputs (perhaps none) and the load. */
enum status outbox_send(struct outbox *outbox, struct rpc_call *call,
                        const struct engine_stats *stats, struct error *err);
void outbox_free(struct outbox *outbox);
