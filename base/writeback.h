/* writeback.h: keeps the disk close behind whoever writes a large file from start to end. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Starts saving the bytes just written at `start`, and waits until all but the last 32 MiB before
 * their end are saved. name is for messages. */
enum status writeback_keep_pace(int fd, const char *name, uint64_t start, uint64_t new_bytes,
                                struct error *err);
