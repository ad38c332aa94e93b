/* hub_resolution.c: what resolving a folder and resolving a GGUF model have in common. */
#include "net/hub_resolution.h"

#include "base/log.h"

enum status hub_resolution_connect(struct hub_resolution *resolution, struct error *err)
{
    if (resolution->http != NULL)
        return STATUS_OK;
    return hub_http_create(&resolution->settings, resolution->request->cancel, &resolution->http,
                           err);
}

enum status hub_resolution_refuse_offline(const struct hub_resolution *resolution,
                                          struct error *err)
{
    return error_set(err, STATUS_NOT_FOUND,
                     "%s is %s the cache %s, and HF_HUB_OFFLINE forbids downloading it",
                     resolution->request->model,
                     resolution->repo.commit[0] != '\0' ? "only partly in" : "not in",
                     resolution->settings.cache.text);
}

enum status hub_resolution_fall_back(const struct hub_resolution *resolution, bool cached,
                                     struct error *err)
{
    const char *id = resolution->repo.id;
    if (!cached)
        return error_prefix(err, "%s is not in the cache, and the hub is unreachable", id);
    log_warn("using the cached %s, which may be out of date: %s", id, err->message);
    return STATUS_OK;
}
