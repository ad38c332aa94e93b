/* address.c: reads addresses and binds sockets to them. */
#include "net/address.h"

#include <ctype.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    PORT_DIGITS = 5
};

static bool is_host(const char *host, size_t size, bool bracketed)
{
    if (size == 0 || size >= ADDRESS_HOST_BYTES)
        return false;
    const char *punctuation = bracketed ? ".-_:%" : ".-_";
    for (size_t i = 0; i < size; i++)
        if (!isalnum((unsigned char)host[i]) && strchr(punctuation, host[i]) == NULL)
            return false;
    return true;
}

static bool parse_port(const char *text, uint16_t *out)
{
    size_t digits = strspn(text, "0123456789");
    if (digits == 0 || digits > PORT_DIGITS || text[digits] != '\0')
        return false;
    unsigned long port = strtoul(text, NULL, 10);
    *out = (uint16_t)port;
    return port <= UINT16_MAX;
}

enum status address_parse(const char *text, struct address *out, struct error *err)
{
    const char *colon = strrchr(text, ':');
    const char *host = text;
    size_t size = colon == NULL ? 0 : (size_t)(colon - text);
    bool bracketed = size >= 2 && host[0] == '[' && host[size - 1] == ']';
    if (bracketed) {
        host++;
        size -= 2;
    }
    if (!is_host(host, size, bracketed))
        return error_set(err, STATUS_INVALID,
                         "'%s' is not HOST:PORT; write it as 127.0.0.1:8080 or [::1]:8080", text);
    if (!parse_port(colon + 1, &out->port))
        return error_set(err, STATUS_INVALID, "the port in '%s' must be a number from 0 to 65535",
                         text);
    memcpy(out->host, host, size);
    out->host[size] = '\0';
    return STATUS_OK;
}

void address_format(const struct address *address, char out[ADDRESS_TEXT_BYTES])
{
    snprintf(out, ADDRESS_TEXT_BYTES, strchr(address->host, ':') != NULL ? "[%s]:%u" : "%s:%u",
             address->host, address->port);
}

/* Returns 0, or an errno value. */
static int listen_on(const struct addrinfo *candidate, struct address *bound, int *out_socket)
{
    int fd = socket(candidate->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    int reuse = 1; /* So that a restart need not wait for old connections to time out. */
    struct sockaddr_storage name;
    socklen_t name_bytes = sizeof name;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) != 0 ||
        bind(fd, candidate->ai_addr, candidate->ai_addrlen) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, (struct sockaddr *)&name, &name_bytes) != 0) {
        int cause = errno;
        close(fd);
        return cause;
    }
    char port[PORT_DIGITS + 1];
    if (getnameinfo((struct sockaddr *)&name, name_bytes, bound->host, sizeof bound->host, port,
                    sizeof port, NI_NUMERICHOST | NI_NUMERICSERV) != 0 ||
        !parse_port(port, &bound->port)) {
        close(fd);
        return EINVAL;
    }
    *out_socket = fd;
    return 0;
}

/* IPv4 goes first: whoever listens on "localhost" expects to be found at 127.0.0.1. */
static int listen_on_first(const struct addrinfo *candidates, struct address *bound,
                           int *out_socket)
{
    for (int pass = 0; pass < 2; pass++) {
        for (const struct addrinfo *each = candidates; each != NULL; each = each->ai_next) {
            if ((each->ai_family == AF_INET) != (pass == 0))
                continue;
            int cause = listen_on(each, bound, out_socket);
            if (cause != EADDRNOTAVAIL && cause != EAFNOSUPPORT)
                return cause;
        }
    }
    return EADDRNOTAVAIL;
}

enum status address_listen(struct address *address, int *out_socket, struct error *err)
{
    char text[ADDRESS_TEXT_BYTES];
    char port[PORT_DIGITS + 1];
    address_format(address, text);
    snprintf(port, sizeof port, "%u", address->port);

    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *candidates;
    int resolved = getaddrinfo(address->host, port, &hints, &candidates);
    if (resolved != 0)
        return error_set(err, STATUS_NOT_FOUND, "cannot listen on %s: %s", text,
                         gai_strerror(resolved));
    int cause = listen_on_first(candidates, address, out_socket);
    freeaddrinfo(candidates);

    if (cause == EADDRINUSE)
        return error_set(err, STATUS_UNAVAILABLE,
                         "cannot listen on %s: the port is already in use; stop the program that "
                         "holds it, or choose another (0 picks a free one)",
                         text);
    if (cause == EADDRNOTAVAIL)
        return error_set(err, STATUS_INVALID,
                         "cannot listen on %s: it is not an address of this machine", text);
    return cause == 0 ? STATUS_OK : error_errno(err, cause, "cannot listen on %s", text);
}
