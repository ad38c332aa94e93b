/* rpc_services.c: keeps the names of a server's services. */
#include "net/rpc_services.h"

#include <assert.h>
#include <string.h>

bool rpc_service_names_have(const struct rpc_service_names *services, ProtobufCBinaryData name)
{
    for (size_t i = 0; i < services->count; i++)
        if (services->names[i].len == name.len &&
            memcmp(services->names[i].data, name.data, name.len) == 0)
            return true;
    return false;
}

void rpc_service_names_add(struct rpc_service_names *services, const struct rpc_method *method)
{
    const char *start = method->path + 1;
    ProtobufCBinaryData name = {strcspn(start, "/"), (uint8_t *)start};
    if (rpc_service_names_have(services, name))
        return;
    assert(services->count < RPC_MAX_SERVICES);
    services->names[services->count++] = name;
}
