/* listener.h: accepts TCP connections on the loop, and outlasts a shortage of descriptors.
 * Its functions and its callback belong to the loop's thread. */
#pragma once

#include <uv.h>

#include "base/error.h"
#include "net/address.h"

struct listener; /* Opaque. */

/* Takes over a connected, non-blocking socket. It may not destroy the listener. */
typedef void listener_callback(void *context, int socket);

/* Listens as address_listen() does, and raises the process's limit on open files as far as it may.
 * A connection that would take one of the last descriptors is closed at once, so that probes and
 * files still get theirs. */
enum status listener_create(uv_loop_t *loop, struct address *address, listener_callback *accepted,
                            void *context, struct listener **out, struct error *err);

/* Frees the port at once, and the rest on the loop. */
void listener_destroy(struct listener *listener);
