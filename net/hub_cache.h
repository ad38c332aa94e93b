/* hub_cache.h: one model's part of the Hugging Face cache. Private to the hub.
 *
 *   models--OWNER--NAME/blobs/DIGEST             a file's content
 *                       snapshots/COMMIT/FILE    a relative link to its blob
 *                       .no_exist/COMMIT/FILE    says that the commit lacks FILE
 *                       .shoal/COMMIT/           ours alone: the list of files, and GGUF headers
 *                       .shoal/refs/DIGEST       ours alone: the commit of a revision's GGUF tag
 *                       refs/REVISION            the commit of a branch or tag
 *   .locks/models--OWNER--NAME/DIGEST.lock       held while the blob is written */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "base/file.h"
#include "net/hub.h"

enum {
    HUB_ID_BYTES = 2 * 96 + 2,
    HUB_REVISION_BYTES = 256,
    HUB_TAG_BYTES = 256,
};

struct hub_repo {
    char id[HUB_ID_BYTES];
    char tag[HUB_TAG_BYTES]; /* Empty if none was given. */
    char revision[HUB_REVISION_BYTES];
    char commit[HUB_COMMIT_DIGITS + 1]; /* Empty until hub_repo_pin(). */
    struct path folder;
    struct path locks;
    struct path snapshot; /* Of the commit. */
};

bool hub_is_hex(const char *text, size_t digits); /* Exactly so many, in lower case. */

/* Reads "OWNER/NAME:TAG@REVISION", and pins the commit if the revision is one or the cache knows
 * it. Writes nothing. */
enum status hub_repo_open(struct hub_repo *repo, const char *cache, const char *model,
                          struct error *err);
enum status hub_repo_pin(struct hub_repo *repo, const char *commit, struct error *err);

/* A GGUF model has a ref for its revision and tag, even an empty one, so that using one model of a
 * repository does not move the others. The first gives false if there is none. */
bool hub_repo_read_tag_ref(const struct hub_repo *repo, char commit[HUB_COMMIT_DIGITS + 1]);
void hub_repo_remove_tag_ref(const struct hub_repo *repo);

/* The rest concern the pinned commit. Names have passed path_stays_inside(). */
enum status hub_repo_write_ref(const struct hub_repo *repo, struct error *err);
enum status hub_repo_write_tag_ref(const struct hub_repo *repo, struct error *err);
enum status hub_repo_own_path(const struct hub_repo *repo, const char *name, struct path *out,
                              struct error *err);
bool hub_repo_has(const struct hub_repo *repo, const char *name);
bool hub_repo_lacks(const struct hub_repo *repo, const char *name);
enum status hub_repo_mark_lacking(const struct hub_repo *repo, const char *name, struct error *err);
/* Puts a blob in the snapshot. The caller holds the blob's lock. */
enum status hub_repo_link(const struct hub_repo *repo, const char *name, const char *digest,
                          struct error *err);
