/* hub_header.h: fetches the header of a GGUF file without its tensors. Private to the hub. */
#pragma once

#include "net/hub_remote.h"

/* Where the header of that file of the pinned commit is kept, as a GGUF file with no data. */
enum status hub_header_path(const struct hub_repo *repo, const char *name, struct path *out,
                            struct error *err);

/* Replaces what is there. The hub has no checksum for a part of a file; the header is parsed. */
enum status hub_header_fetch(struct hub_http *http, const struct hub_repo *repo,
                             const struct hub_file *file, uint32_t attempts, struct error *err);
