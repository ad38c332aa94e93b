/* listener.c: an accept loop that keeps descriptors in reserve. */
#include "net/listener.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/log.h"
#include "base/macros.h"

enum {
    MAX_RESERVED_DESCRIPTORS = 1024,
    ACCEPTS_PER_TURN = 64, /* So that a burst of connections stalls no stream. */
    RETRY_MS = 100,
    WARNING_INTERVAL_MS = 60000,
};

struct listener {
    int socket;
    rlim_t first_reserved; /* The kernel gives out the lowest free descriptor. */
    char address[ADDRESS_TEXT_BYTES];
    listener_callback *accepted;
    void *context;
    uint64_t next_warning_ms;
    uv_poll_t poll;
    uv_timer_t retry_timer;
};

static void warn_of_shortage(struct listener *listener, int cause)
{
    uint64_t now_ms = uv_now(listener->poll.loop);
    if (now_ms < listener->next_warning_ms)
        return;
    listener->next_warning_ms = now_ms + WARNING_INTERVAL_MS;
    log_warn("%s takes no more connections for now: %s%s", listener->address, uv_strerror(-cause),
             cause == EMFILE ? "; raise the hard limit (ulimit -Hn)" : "");
}

static void hand_over(struct listener *listener, int socket)
{
    if ((rlim_t)socket >= listener->first_reserved) {
        warn_of_shortage(listener, EMFILE);
        close(socket);
        return;
    }
    int on = 1;
    (void)setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    listener->accepted(listener->context, socket);
}

static void watch(uv_timer_t *retry_timer);

static void on_readable(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    struct listener *listener = CONTAINER_OF(poll, struct listener, poll);
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        int socket = accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket >= 0) {
            hand_over(listener, socket);
        } else if (errno == EAGAIN) {
            return;
        } else if (errno != ECONNABORTED && errno != EINTR) {
            /* The connection stays queued, so watching on would spin. */
            warn_of_shortage(listener, errno);
            uv_poll_stop(poll);
            uv_timer_start(&listener->retry_timer, watch, RETRY_MS, 0);
            return;
        }
    }
}

static void watch(uv_timer_t *retry_timer)
{
    struct listener *listener = CONTAINER_OF(retry_timer, struct listener, retry_timer);
    uv_poll_start(&listener->poll, UV_READABLE, on_readable);
}

/* The usual soft limit is a mere 1,024. Returns the limit that then holds. */
static rlim_t raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return RLIM_INFINITY;
    struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

enum status listener_create(uv_loop_t *loop, struct address *address, listener_callback *accepted,
                            void *context, struct listener **out, struct error *err)
{
    rlim_t limit = raise_descriptor_limit();
    int socket;
    TRY(address_listen(address, &socket, err));
    struct listener *listener = calloc(1, sizeof *listener);
    int failure = listener == NULL ? UV_ENOMEM : uv_poll_init(loop, &listener->poll, socket);
    if (failure != 0) {
        close(socket);
        free(listener);
        return error_errno(err, -failure, "cannot watch a listening socket");
    }
    listener->socket = socket;
    listener->first_reserved = limit - MIN_OF(limit / 4, (rlim_t)MAX_RESERVED_DESCRIPTORS);
    address_format(address, listener->address);
    listener->accepted = accepted;
    listener->context = context;
    uv_timer_init(loop, &listener->retry_timer);
    watch(&listener->retry_timer);
    *out = listener;
    return STATUS_OK;
}

static void on_timer_closed(uv_handle_t *timer)
{
    free(CONTAINER_OF(timer, struct listener, retry_timer));
}

static void on_poll_closed(uv_handle_t *poll)
{
    struct listener *listener = CONTAINER_OF(poll, struct listener, poll);
    uv_close((uv_handle_t *)&listener->retry_timer, on_timer_closed);
}

void listener_destroy(struct listener *listener)
{
    uv_timer_stop(&listener->retry_timer);
    uv_close((uv_handle_t *)&listener->poll, on_poll_closed);
    close(listener->socket);
}
