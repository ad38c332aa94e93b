/* file.h: whole files, paths, folders and lock files. Any thread; errors name the path. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/bytes.h"
#include "base/error.h"

/* A path held by value. */
struct path {
    char text[PATH_MAX];
};

/* These fail with STATUS_INVALID if the result is too long. An argument may be out->text. */
__attribute__((format(printf, 3, 4))) enum status path_format(struct path *out, struct error *err,
                                                              const char *format, ...);
enum status path_join(struct path *out, const char *folder, const char *name, struct error *err);

/* Whether name, joined to a folder, stays inside it: it is relative, and has no empty, "." or ".."
 * part, backslash or control character. Check every name that a file or a peer supplies. */
bool path_stays_inside(const char *name);

/* These follow symbolic links. */
bool file_is_regular(const char *path);
bool file_is_folder(const char *path);

/* Opens a regular file to read; anything else is STATUS_INVALID, and a FIFO does not block.
 * A link that leads nowhere is STATUS_PRECONDITION, not an absent file. The caller closes *fd. */
enum status file_open_regular(const char *path, int *fd, uint64_t *size_bytes, struct error *err);

/* Reads a regular file into *out, which is overwritten, is NUL-terminated even if empty, and is the
 * caller's to free on success. STATUS_NOT_FOUND if absent, STATUS_EXHAUSTED above max_bytes. */
enum status file_read(const char *path, size_t max_bytes, struct bytes *out, struct error *err);

/* Likewise, from an open descriptor of any kind to its end. name is for messages. */
enum status file_read_fd(int fd, const char *name, size_t max_bytes, struct bytes *out,
                         struct error *err);
enum status file_write_fd(int fd, const char *name, const void *data, size_t size,
                          struct error *err);

/* Reads exactly size bytes at offset. STATUS_CORRUPT if the file ends before them. */
enum status file_read_at(int fd, const char *name, uint64_t offset, void *data, size_t size,
                         struct error *err);

enum status file_make_folders(const char *path, struct error *err); /* As mkdir -p. */
enum status file_make_parent(const char *path, struct error *err);  /* The folders above path. */

/* A file being written under a temporary name, so that readers see all of it or none. */
struct file_draft {
    int fd; /* Open to read and write. */
    struct path temporary;
    struct path target;
};

/* Makes missing folders. End it with commit, which syncs and renames, or with discard. A commit
 * that fails discards; discarding a draft that has ended does nothing. */
enum status file_draft_open(struct file_draft *draft, const char *target, struct error *err);
enum status file_draft_commit(struct file_draft *draft, struct error *err);
void file_draft_discard(struct file_draft *draft);

enum status file_write_atomic(const char *path, const void *data, size_t size, struct error *err);

/* Takes flock() on path, making the file and its folders, so the lock dies with its process.
 * STATUS_DEADLINE if another still holds it after timeout_ms, which may be 0. */
enum status file_lock(const char *path, uint64_t timeout_ms, int *lock, struct error *err);
void file_unlock(int lock); /* -1 is fine. */

/* $XDG_CACHE_HOME/name, or ~/.cache/name. It is not created. */
enum status file_user_cache(const char *name, struct path *out, struct error *err);
