/* hub_remote.h: what the hub says about one file. Private to the hub. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/sha256.h"
#include "net/hub_cache.h"
#include "net/hub_http.h"

struct hub_file {
    const char *name;
    bool exists; /* If not, the rest is unset. */
    char commit[HUB_COMMIT_DIGITS + 1];
    char digest[SHA256_HEX_BYTES]; /* SHA-256 for a large file, else git's SHA-1 of the blob. */
    uint64_t size;                 /* May be HUB_UNKNOWN. */
};

/* A missing file is no failure; an unknown or forbidden model or revision is, where the hub tells
 * them apart. */
enum status hub_remote_describe(struct hub_http *http, const struct hub_query *query,
                                uint32_t attempts, struct hub_file *file, struct error *err);

/* Explains a reply of 3xx or 4xx. */
enum status hub_remote_refusal(const struct hub_http *http, const struct hub_query *query,
                               const struct hub_reply *reply, struct error *err);
