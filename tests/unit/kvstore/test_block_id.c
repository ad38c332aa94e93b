/* test_block_id.c: everything that decides a block's bytes, or its readers, changes its id. */
#include "base/macros.h"
#include "kvstore/block_id.h"
#include "support/suite.h"

static struct block_id first_block(const char *fingerprint, const char *kv_type,
                                   const char *numerics_class, const char *tenant, const char *salt)
{
    const uint32_t tokens[KV_BLOCK_TOKENS] = {1, 2, 70000};
    struct block_id model = block_id_of_model((const uint8_t *)fingerprint, strlen(fingerprint),
                                              kv_type, numerics_class);
    struct block_id scope = block_id_of_scope(&model, tenant, strlen(tenant), salt, strlen(salt));
    return block_id_next(&scope, tokens);
}

START_TEST(every_field_counts_and_carries_its_length)
{
    const struct block_id ids[] = {
        first_block("model", "f16", "cpu-1", "ab", "c"),
        first_block("model", "f16", "cpu-1", "a", "bc"),
        first_block("model", "f16", "cpu-1", "abc", ""),
        first_block("model", "f16", "cpu-1", "", "abc"),
        first_block("model", "f16", "cpu-1", "ab", "d"),
        first_block("model", "f16", "cpu-1", "ax", "c"),
        first_block("model", "f16", "cpu-2", "ab", "c"),
        first_block("model", "q8", "cpu-1", "ab", "c"),
        first_block("model", "f16c", "pu-1", "ab", "c"),
        first_block("modelf", "16", "cpu-1", "ab", "c"),
        first_block("other", "f16", "cpu-1", "ab", "c"),
    };
    for (size_t i = 0; i < COUNT_OF(ids); i++)
        for (size_t j = 0; j < i; j++)
            ck_assert_msg(!block_id_equal(&ids[i], &ids[j]), "%zu and %zu are equal", i, j);
}
END_TEST

START_TEST(an_id_depends_on_each_token_and_on_the_parent)
{
    const struct block_id parent = {{1}};
    uint32_t tokens[KV_BLOCK_TOKENS] = {0};
    const struct block_id plain = block_id_next(&parent, tokens);
    struct block_id changed = block_id_next(&plain, tokens);
    ck_assert(!block_id_equal(&plain, &changed));
    for (uint32_t i = 0; i < KV_BLOCK_TOKENS; i++) {
        tokens[i] = 1U << i;
        changed = block_id_next(&parent, tokens);
        ck_assert(!block_id_equal(&plain, &changed));
        tokens[i] = 0;
    }
}
END_TEST

/* The value is from Python's hashlib. If it changes, so must the version in the chain's label. */
START_TEST(ids_are_the_same_on_every_host)
{
    const struct block_id id = first_block("model", "f16", "cpu-1", "ab", "c");
    char hex[SHA256_HEX_BYTES];
    hex_encode(id.bytes, sizeof id.bytes, hex);
    ck_assert_str_eq(hex, "fa2bb6a51b8004e9d6b6660fb3b8918e01b8df67dbdb6c5a88a718648e5b1877");
}
END_TEST

SUITE(block_id)
{
    tcase_add_test(tests, every_field_counts_and_carries_its_length);
    tcase_add_test(tests, an_id_depends_on_each_token_and_on_the_parent);
    tcase_add_test(tests, ids_are_the_same_on_every_host);
}
