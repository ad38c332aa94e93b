/* file_digest.h: a file's SHA-256, without reading a large file more than once. */
#pragma once

#include "base/sha256.h"
#include "model/load/model.h"

/* fd is path, opened. The digest of a large file comes from a record in options->cache_dir,
 * which is not NULL, while the file stays as it was. */
enum status file_digest(int fd, const char *path, const struct model_options *options,
                        char hex[SHA256_HEX_BYTES], struct error *err);
