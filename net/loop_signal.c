/* loop_signal.c: an eventfd that the loop polls. */
#include "net/loop_signal.h"

#include <errno.h>
#include <stdbool.h>
#include <sys/eventfd.h>
#include <unistd.h>

static void on_readable(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    struct loop_signal *signal = poll->data;
    eventfd_t count;
    eventfd_read(signal->event_fd, &count);
    atomic_store(&signal->pending, false);
    signal->callback(signal->context);
}

enum status loop_signal_init(struct loop_signal *signal, uv_loop_t *loop,
                             loop_signal_callback *woken, void *context, struct error *err)
{
    signal->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (signal->event_fd < 0)
        return error_errno(err, errno, "cannot make an eventfd");
    int failure = uv_poll_init(loop, &signal->poll, signal->event_fd);
    if (failure != 0) {
        close(signal->event_fd);
        return error_errno(err, -failure, "cannot watch an eventfd");
    }
    signal->poll.data = signal;
    atomic_init(&signal->pending, false);
    signal->callback = woken;
    signal->context = context;
    uv_poll_start(&signal->poll, UV_READABLE, on_readable);
    return STATUS_OK;
}

void loop_signal_send(struct loop_signal *signal)
{
    if (!atomic_exchange(&signal->pending, true))
        eventfd_write(signal->event_fd, 1);
}

static void on_closed(uv_handle_t *poll)
{
    struct loop_signal *signal = poll->data;
    close(signal->event_fd);
    signal->callback(signal->context);
}

void loop_signal_close(struct loop_signal *signal, loop_signal_callback *closed)
{
    signal->callback = closed;
    uv_close((uv_handle_t *)&signal->poll, on_closed);
}
