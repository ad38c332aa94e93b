/* unicode_file.h: reads text as UTF-8, however an editor saved it. Any thread. */
#pragma once

#include <stddef.h>

#include "base/bytes.h"
#include "base/error.h"

/* Drops a UTF-8 BOM, or converts UTF-16 that has a BOM, in place. Line ends are kept, and UTF-8 is
 * not validated. Broken UTF-16 is STATUS_INVALID; content is the caller's either way. */
enum status unicode_file_decode(const char *name, struct bytes *content, struct error *err);

/* file_read(), then unicode_file_decode(). */
enum status unicode_file_read(const char *path, size_t max_bytes, struct bytes *out,
                              struct error *err);
