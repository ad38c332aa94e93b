/* sha256.h: SHA-256, for identity. Nothing allocates or fails, and a state may be copied. */
#pragma once

#include <openssl/sha.h>
#include <stddef.h>
#include <stdint.h>

enum {
    SHA256_BYTES = 32,
    SHA256_HEX_BYTES = 2 * SHA256_BYTES + 1, /* With the NUL. */
};

struct sha256 {
    SHA256_CTX state;
};

void sha256_init(struct sha256 *hash);
void sha256_update(struct sha256 *hash, const void *data, size_t size);
/* Adds the size, as 8 little-endian bytes, before the data: "ab", "c" differs from "a", "bc". */
void sha256_field(struct sha256 *hash, const void *data, size_t size);
void sha256_final(struct sha256 *hash, uint8_t digest[SHA256_BYTES]);

/* Writes 2 * size lower-case digits and a NUL. */
void hex_encode(const uint8_t *data, size_t size, char *hex);
