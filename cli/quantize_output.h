/* quantize_output.h: the file that `shoal quantize` writes. It appears whole or not at all. */
#pragma once

#include "base/file.h"
#include "model/load/checkpoint.h"

struct output_target {
    const char *path;
    bool replaces; /* An existing file may be replaced. */
};

/* What can be refused before the model is even fetched. */
enum status output_check_target(struct output_target target, struct error *err);

/* These refuse a target that is one of the checkpoint's files, and a disk without that much room.
 */
enum status output_check_apart(struct output_target target, const struct checkpoint *input,
                               struct error *err);
enum status output_check_room(struct output_target target, uint64_t size_bytes, struct error *err);

/* Opens a draft of that size. Until output_close(), SIGINT, SIGTERM or SIGHUP removes it, and then
 * ends the process as usual. One at a time, and while the process has no other thread. */
enum status output_open(struct output_target target, uint64_t size_bytes, struct file_draft *draft,
                        struct error *err);

/* Gives the draft its name if `written` is STATUS_OK, and otherwise removes it and returns that. */
enum status output_close(struct output_target target, struct file_draft *draft, enum status written,
                         struct error *err);
