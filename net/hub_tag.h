/* hub_tag.h: picks one of a repository's GGUF models by a tag such as Q4_K_M. Private to the hub.
 */
#pragma once

#include "net/hub_listing.h"

#define HUB_DEFAULT_TAG "Q4_K_M"

/* *first is the name of the model's first part, borrowed from the listing, which has all the parts.
 * With no tag it is the only model, or else the default tag's. The error lists what there is. */
enum status hub_tag_choose(const struct hub_repo *repo, const struct hub_listing *listing,
                           const char **first, struct error *err);
