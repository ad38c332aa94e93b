/* test_layout_checks.c: all the small cases of kernels/check for each coded layout, of which
 * `shoal selftest` runs one each. */
#include "cuda/matmul_rig.h"
#include "kernels/check/operation_checks.h"
#include "support/suite.h"

START_TEST(every_case_passes)
{
    struct error err;
    struct check_run run = {matmul_rig_backend(), CHECK_SMALL, .random = (uint64_t)_i};
    assert_ok(check_matmul(&run, layout_sample(_i), &err), err);
    assert_ok(check_expert_matmul(&run, layout_sample(_i), &err), err);
}
END_TEST

SUITE(layout_checks)
{
    tcase_add_checked_fixture(tests, matmul_rig_start, matmul_rig_stop);
    tcase_add_loop_test(tests, every_case_passes, BLOCK_LAYOUT_COUNT, matmul_rig_sample_count());
}
