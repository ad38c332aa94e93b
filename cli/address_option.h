/* address_option.h: options whose value is HOST:PORT. */
#pragma once

#include "cli/options.h"
#include "net/address.h"

#define DEFAULT_GRPC_ADDRESS "127.0.0.1:50051"
#define DEFAULT_HTTP_ADDRESS "127.0.0.1:8000"

/* A malformed address is bad usage. */
static inline enum status check_address_option(struct invocation *call, const char *option,
                                               const char *text, struct error *err)
{
    struct address address;
    if (address_parse(text, &address, err) == STATUS_OK)
        return STATUS_OK;
    call->bad_usage = true;
    return error_prefix(err, "%s", option);
}
