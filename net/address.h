/* address.h: HOST:PORT addresses, and sockets that listen on them. */
#pragma once

#include <stdint.h>

#include "base/error.h"

enum {
    ADDRESS_HOST_BYTES = 256,
    ADDRESS_TEXT_BYTES = ADDRESS_HOST_BYTES + 8,
};

struct address {
    char host[ADDRESS_HOST_BYTES]; /* A name or a numeric address, without brackets. */
    uint16_t port;                 /* For a listener, 0 picks a free one. */
};

/* Reads "name:80", "127.0.0.1:80" or "[::1]:80". */
enum status address_parse(const char *text, struct address *out, struct error *err);
void address_format(const struct address *address, char out[ADDRESS_TEXT_BYTES]);

/* Opens a non-blocking socket, which the caller owns, on the first address of the host that this
 * machine has. *address becomes the numeric address and real port. May wait for the resolver. */
enum status address_listen(struct address *address, int *out_socket, struct error *err);
