/* digest.h: the running hash of a request's raw logits. It detects drift; it is not a signature. */
#pragma once

#include <stdint.h>

#include "engine/request.h"

/* digest = XXH3-128(digest, then XXH3-128(logits)), with hashes in their big-endian form. */
void logits_digest_update(struct logits_digest *digest, const float *logits, uint32_t count);
