/* test_request_table.c: handles stay unique as slots are reused. */
#include "coordinator/request_table.h"
#include "support/suite.h"

struct request {
    uint64_t handle;
};

START_TEST(old_handle_misses_the_slots_next_request)
{
    enum {
        COUNT = 300
    };
    struct request first[COUNT];
    struct request second[COUNT];
    struct request_table table = {0};
    ck_assert_ptr_null(request_table_find(&table, 0));
    for (int i = 0; i < COUNT; i++)
        ck_assert(request_table_add(&table, &first[i], &first[i].handle));
    uint32_t slot_count = table.slot_count;
    for (int i = 0; i < COUNT; i += 2) {
        request_table_remove(&table, first[i].handle);
        ck_assert(request_table_add(&table, &second[i], &second[i].handle));
    }
    for (int i = 0; i < COUNT; i++) {
        bool replaced = i % 2 == 0;
        ck_assert_ptr_eq(request_table_find(&table, first[i].handle), replaced ? NULL : &first[i]);
        ck_assert(!replaced || request_table_find(&table, second[i].handle) == &second[i]);
    }
    ck_assert_uint_eq(table.request_count, COUNT);
    ck_assert_uint_eq(table.slot_count, slot_count);
    ck_assert_ptr_null(request_table_find(&table, UINT64_MAX));
    request_table_free(&table);
}
END_TEST

SUITE(request_table)
{
    tcase_add_test(tests, old_handle_misses_the_slots_next_request);
}
