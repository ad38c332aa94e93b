/* digest.c: chains XXH3-128 over rows of logits. */
#include "engine/digest.h"

#include <string.h>
#include <xxhash.h>

_Static_assert(sizeof(XXH128_canonical_t) == LOGITS_DIGEST_BYTES, "a digest is one hash");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "logits are hashed as they lie");

void logits_digest_update(struct logits_digest *digest, const float *logits, uint32_t count)
{
    XXH128_canonical_t pair[2];
    memcpy(&pair[0], digest->bytes, sizeof digest->bytes);
    XXH128_canonicalFromHash(&pair[1], XXH3_128bits(logits, count * sizeof *logits));
    XXH128_canonicalFromHash(&pair[0], XXH3_128bits(pair, sizeof pair));
    memcpy(digest->bytes, &pair[0], sizeof digest->bytes);
}
