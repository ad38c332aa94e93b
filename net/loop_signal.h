/* loop_signal.h: wakes a loop from another thread.
 *
 * It stands in for uv_async_t, whose receiver (before libuv 1.45) spins until the sender has
 * returned. With every core busy the woken loop takes the sender's core, and so spins in vain. */
#pragma once

#include <stdatomic.h>
#include <uv.h>

#include "base/error.h"

typedef void loop_signal_callback(void *context);

struct loop_signal {
    uv_poll_t poll;
    int event_fd;
    atomic_bool pending;
    loop_signal_callback *callback;
    void *context;
};

/* It keeps the loop alive. After a failure there is nothing to close. */
enum status loop_signal_init(struct loop_signal *signal, uv_loop_t *loop,
                             loop_signal_callback *woken, void *context, struct error *err);

/* Any thread. `woken` runs at least once afterwards; several sends may share one run. */
void loop_signal_send(struct loop_signal *signal);

/* No thread may still send. `closed` runs later on the loop, and may free the signal. */
void loop_signal_close(struct loop_signal *signal, loop_signal_callback *closed);
