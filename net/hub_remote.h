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

/* Gives the query's sink the whole body. restart(query->context) precedes each further attempt. */
enum status hub_remote_get(struct hub_http *http, const struct hub_query *query, uint32_t attempts,
                           void (*restart)(void *context), struct error *err);

/* STATUS_PRECONDITION if the revision is a commit, but not the one that the hub answered for. */
enum status hub_remote_check_commit(const struct hub_http *http, const char *revision,
                                    const char *commit, struct error *err);

/* Explains 3xx or 4xx in reply to a GET: STATUS_UNAVAILABLE if another attempt may succeed. */
enum status hub_remote_download_refusal(const struct hub_http *http, const struct hub_query *query,
                                        const struct hub_reply *reply, struct error *err);
