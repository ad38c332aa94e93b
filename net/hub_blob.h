/* hub_blob.h: brings one file into the cache, once per host. Private to the hub. */
#pragma once

#include "net/hub_remote.h"

/* On success the file is in the pinned snapshot and matches its digest; a damaged copy has been
 * replaced. After a failure, what has arrived is kept for the next attempt to resume from. */
enum status hub_blob_fetch(struct hub_http *http, const struct hub_repo *repo,
                           const struct hub_file *file, struct error *err);
