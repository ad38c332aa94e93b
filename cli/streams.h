/* streams.h: a command's standard input and output. */
#pragma once

#include <stddef.h>

#include "base/bytes.h"
#include "base/error.h"

/* Copies the argument, or for "-" reads standard input to its end, dropping a BOM and converting
 * UTF-16. UTF-8 is not validated. On success the caller frees *out, which is NUL-terminated. */
enum status read_text_argument(const char *argument, size_t max_bytes, struct bytes *out,
                               struct error *err);

/* Fails if anything written to standard output has been lost. main() calls it after every command;
 * a command that streams calls it as it goes, to stop when its reader has gone. */
enum status flush_output(struct error *err);
