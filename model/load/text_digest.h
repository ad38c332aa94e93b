/* text_digest.h: identifies a model's config and tokenizer, so that coordinators and workers
 * can tell that they read the same ones. */
#pragma once

#include "base/error.h"
#include "base/sha256.h"

/* Covers a folder's config and tokenizer files, or a GGUF model's headers. Blocks; any thread. */
enum status text_digest_compute(const char *model, char hex[SHA256_HEX_BYTES], struct error *err);

/* STATUS_PRECONDITION, with the remedy, if the model's digest is not `expected`. */
enum status text_digest_check(const char *model, const char *expected, struct error *err);
