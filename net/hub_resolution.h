/* hub_resolution.h: one call of hub_resolve() for an id. Private to the hub. */
#pragma once

#include "net/hub.h"
#include "net/hub_cache.h"
#include "net/hub_http.h"

enum {
    HUB_ATTEMPTS = 5,
    HUB_ATTEMPTS_WITH_FALLBACK = 2,
};

struct hub_resolution {
    const struct hub_request *request;
    struct hub_settings settings;
    struct hub_repo repo;
    struct hub_http *http; /* NULL until hub_resolution_connect(). */
    struct path result;
};

enum status hub_resolution_connect(struct hub_resolution *resolution, struct error *err);

/* The refusal for a model that the cache lacks while HF_HUB_OFFLINE is set. */
enum status hub_resolution_refuse_offline(const struct hub_resolution *resolution,
                                          struct error *err);

/* After STATUS_UNAVAILABLE: warns and succeeds if the cache can serve, or else explains. */
enum status hub_resolution_fall_back(const struct hub_resolution *resolution, bool cached,
                                     struct error *err);

/* These set the result. The first is for a transformers folder. The second does nothing, and clears
 * *is_gguf, for an id with no tag unless the repository holds GGUF models and no safetensors. */
enum status hub_resolve_folder(struct hub_resolution *resolution, struct error *err);
enum status hub_resolve_gguf(struct hub_resolution *resolution, bool *is_gguf, struct error *err);
