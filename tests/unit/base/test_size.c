/* test_size.c: sizes, to and from text. */
#include "base/macros.h"
#include "base/size.h"
#include "support/suite.h"

START_TEST(parses_binary_and_decimal_units)
{
    const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"0", 0},
                 {"4096", 4096},
                 {"7b", 7},
                 {"512M", 512 * MIB},
                 {"1.5 GiB", 1536 * MIB},
                 {"4gi", 4 * GIB},
                 {"4.1GB", 4100000000},
                 {"2T", 2048 * GIB}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t bytes = 1;
        ck_assert_msg(size_parse(cases[i].text, &bytes), "%s", cases[i].text);
        ck_assert_uint_eq(bytes, cases[i].bytes);
    }
}
END_TEST

START_TEST(refuses_what_is_not_a_size)
{
    const char *cases[] = {"",    "G",   "-1",    "1.5",    "1,5G",     "1e3",
                           "0x1", "nan", "4GiBs", "1.2.3M", "9999999T", "4X"};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t bytes = 0;
        ck_assert_msg(!size_parse(cases[i], &bytes), "%s", cases[i]);
    }
}
END_TEST

START_TEST(formats_with_the_largest_unit)
{
    ck_assert(strcmp(size_format(1023).text, "1023 B") == 0);
    ck_assert(strcmp(size_format(1536 * MIB).text, "1.5 GiB") == 0);
    ck_assert(strcmp(size_format(UINT64_MAX).text, "16.0 EiB") == 0);
}
END_TEST

SUITE(size)
{
    tcase_add_test(tests, parses_binary_and_decimal_units);
    tcase_add_test(tests, refuses_what_is_not_a_size);
    tcase_add_test(tests, formats_with_the_largest_unit);
}
