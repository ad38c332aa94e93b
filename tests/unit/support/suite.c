/* suite.c: the main function of every unit test program. */
#include "support/suite.h"

#include <stdlib.h>

/* Only a hang should reach this, even under sanitizers on a busy machine. */
enum {
    TEST_TIMEOUT_S = 300
};

static SRunner *runner;

void suite_register(const char *name, void (*add_tests)(TCase *))
{
    if (runner == NULL)
        runner = srunner_create(NULL);
    Suite *suite = suite_create(name);
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, TEST_TIMEOUT_S);
    add_tests(tests);
    suite_add_tcase(suite, tests);
    srunner_add_suite(runner, suite);
}

int main(void)
{
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
