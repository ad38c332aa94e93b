/* suite.h: lets each test file add its own Check suite to the program it is linked into. */
#pragma once

#include <check.h>
#include <string.h>

void suite_register(const char *name, void (*add_tests)(TCase *));

/* SUITE(name) { tcase_add_test(tests, ...); } once per file. CK_RUN_SUITE=name runs it alone. */
#define SUITE(name)                                               \
    static void add_##name(TCase *tests);                         \
    __attribute__((constructor)) static void register_suite(void) \
    {                                                             \
        suite_register(#name, add_##name);                        \
    }                                                             \
    static void add_##name(TCase *tests)

/* Fails the test, with the error's message, unless the call returns STATUS_OK. */
#define assert_ok(call, err) ck_assert_msg((call) == STATUS_OK, "%s: %s", #call, (err).message)

/* Fails the test unless the call returns that status, with a message that holds the text. */
#define assert_fails(call, wanted, err, text)                                                 \
    do {                                                                                      \
        ck_assert_int_eq((call), (wanted));                                                   \
        ck_assert_msg(strstr((err).message, (text)), "'%s' lacks '%s'", (err).message, text); \
    } while (0)
