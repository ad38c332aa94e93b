/* hub.h: turns MODEL into a local path, downloading from the Hugging Face hub if need be.
 *
 * These calls block, for as long as a download takes: keep them off an event loop. Any thread and
 * any number of processes may call at once. Settings come from the HF_* environment variables. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "base/error.h"
#include "base/file.h"

enum {
    HUB_COMMIT_DIGITS = 40
};

/* Of a GGUF model, all but the last take the headers of its files. */
enum hub_files {
    HUB_FILES_CONFIG, /* The config files. */
    HUB_FILES_TEXT,   /* The config and tokenizer files. */
    HUB_FILES_ALL,    /* Those and the weights. */
};

struct hub_request {
    const char *model; /* A folder, a GGUF file, or an id: OWNER/NAME[:TAG][@REVISION]. */
    enum hub_files files;
    bool refresh;              /* Follow the branch to its newest commit, and checksum the cache. */
    const atomic_bool *cancel; /* May be NULL. Once true, the call soon ends as STATUS_CANCELLED. */
    char *commit; /* May be NULL. For an id, gets the commit's HUB_COMMIT_DIGITS and a NUL. */
    /* May be NULL. Cached GGUF headers that have another are fetched again; the caller still
     * checks. */
    const char *text_digest;
};

/* A folder or a GGUF file resolves to itself, unchecked. An id resolves to a snapshot in the cache,
 * or to the first file of a GGUF model; their files link to blobs named by their digests (SHA-256
 * for weights). What is complete in the cache needs no network. */
enum status hub_resolve(const struct hub_request *request, struct path *path, struct error *err);

/* Whether MODEL is a folder or a GGUF file on this host. */
bool hub_is_local(const char *model);

/* For a relative one. A file keeps its name, even if it is a link: its other parts go by that. */
enum status hub_absolute_path(const char *model, struct path *out, struct error *err);

/* The pieces of an id, unchecked and with no NUL after them. The tag may follow the revision. */
struct hub_name {
    const char *tag;      /* With its colon; empty if there is none. */
    const char *revision; /* Without its @; "main" if there is none. */
    int id_bytes, tag_bytes, revision_bytes;
};

struct hub_name hub_name_split(const char *model);

/* Copies what serving needs from a resolved path into the folder target, as real files, and sets
 * *copy to the MODEL that they make. STATUS_EXISTS, with nothing written, if target holds different
 * files under the same names. */
enum status hub_export(const char *path, const char *target, struct path *copy, struct error *err);
