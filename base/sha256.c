/* sha256.c: wraps OpenSSL's SHA-256. */

/* OpenSSL 1.1's interface: EVP allocates for each hash and can fail, and block ids are hashed on
 * the engine's path, where neither is welcome. */
#define OPENSSL_API_COMPAT 10101

#include "base/sha256.h"

#include <endian.h>

void sha256_init(struct sha256 *hash)
{
    SHA256_Init(&hash->state);
}

void sha256_update(struct sha256 *hash, const void *data, size_t size)
{
    SHA256_Update(&hash->state, data, size);
}

void sha256_field(struct sha256 *hash, const void *data, size_t size)
{
    uint64_t prefix = htole64(size);
    sha256_update(hash, &prefix, sizeof prefix);
    sha256_update(hash, data, size);
}

void sha256_final(struct sha256 *hash, uint8_t digest[SHA256_BYTES])
{
    SHA256_Final(digest, &hash->state);
}

void hex_encode(const uint8_t *data, size_t size, char *hex)
{
    static const char digits[] = "0123456789abcdef";
    for (size_t i = 0; i < size; i++) {
        hex[2 * i] = digits[data[i] >> 4];
        hex[2 * i + 1] = digits[data[i] & 0xf];
    }
    hex[2 * size] = '\0';
}
