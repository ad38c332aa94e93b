/* test_sha256.c: a known digest, and fields that carry their lengths. */
#include "base/sha256.h"
#include "support/suite.h"

START_TEST(pieces_hash_as_the_whole)
{
    struct sha256 hash;
    uint8_t digest[SHA256_BYTES];
    char hex[SHA256_HEX_BYTES];
    sha256_init(&hash);
    sha256_update(&hash, "a", 1);
    sha256_update(&hash, "bc", 2);
    sha256_final(&hash, digest);
    hex_encode(digest, sizeof digest, hex);
    ck_assert_str_eq(hex, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}
END_TEST

START_TEST(moving_a_field_boundary_changes_the_digest)
{
    uint8_t digests[2][SHA256_BYTES];
    const char *text = "abc";
    for (size_t cut = 1; cut <= 2; cut++) {
        struct sha256 hash;
        sha256_init(&hash);
        sha256_field(&hash, text, cut);
        sha256_field(&hash, text + cut, 3 - cut);
        sha256_final(&hash, digests[cut - 1]);
    }
    ck_assert_mem_ne(digests[0], digests[1], SHA256_BYTES);
}
END_TEST

SUITE(sha256)
{
    tcase_add_test(tests, pieces_hash_as_the_whole);
    tcase_add_test(tests, moving_a_field_boundary_changes_the_digest);
}
