/* hub_listing.h: the names of a commit's GGUF and safetensors files. Private to the hub. */
#pragma once

#include "net/hub_remote.h"

/* Starts as {0}. Each name has passed path_stays_inside(). */
struct hub_listing {
    struct bytes names; /* Each ends with a NUL. */
    bool is_whole;      /* It is the hub's, not only what the cache happens to hold. */
};

/* The name after `previous`, or the first after NULL; NULL at the end. */
const char *hub_listing_next(const struct hub_listing *listing, const char *previous);

/* Whether it has a GGUF model and no safetensors. */
bool hub_listing_is_gguf_only(const struct hub_listing *listing);
bool hub_listing_has_safetensors(const struct hub_listing *listing);
/* NULL unless there is exactly one. */
const char *hub_listing_only_safetensors(const struct hub_listing *listing);

bool hub_listing_is_cached(const struct hub_repo *repo);
void hub_listing_forget(const struct hub_repo *repo);

/* Of the pinned commit: the hub's if it was kept, or else the snapshot's files. */
enum status hub_listing_read(const struct hub_repo *repo, struct hub_listing *listing,
                             struct error *err);

/* Asks the hub about a revision, pins its commit and keeps the answer in place of any other. A
 * failure to get an answer changes nothing. */
enum status hub_listing_fetch(struct hub_http *http, struct hub_repo *repo, const char *revision,
                              uint32_t attempts, struct hub_listing *listing, struct error *err);

void hub_listing_free(struct hub_listing *listing);
