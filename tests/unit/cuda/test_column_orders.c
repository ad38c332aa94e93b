/* test_column_orders.c: the CUDA matmul of weights whose columns are packed in another order. */
#include "base/macros.h"
#include "cuda/matmul_asserts.h"
#include "support/suite.h"

static const struct {
    enum layout layouts[MATMUL_MAX_OUTPUTS];
    uint32_t orders[MATMUL_MAX_OUTPUTS];
    bool gated;
    uint32_t decode_launches;
} mixes[] = {
    {{LAYOUT_INT4, LAYOUT_INT4, LAYOUT_INT4}, {1, 1, 1}, false, 1},
    {{LAYOUT_INT8, LAYOUT_INT8, LAYOUT_INT8}, {1, 0, 2}, false, 3},
    {{LAYOUT_Q4, LAYOUT_F16, LAYOUT_Q8}, {1, 1, 2}, false, 5},
    {{LAYOUT_BF16, LAYOUT_F32, LAYOUT_F32}, {1, 1, 0}, false, 6},
    {{LAYOUT_INT4, LAYOUT_INT4}, {1, 1}, true, 1},
    {{LAYOUT_INT4, LAYOUT_INT4}, {1, 2}, true, 2},
};

/* Equal orders lie at different addresses, as in a checkpoint. */
START_TEST(each_output_follows_its_order_and_equal_orders_share_a_launch)
{
    const struct matmul_run runs[] = {{.tokens = {3, 6}, .sm_count = 2}, {.tokens = {16, 17}}};
    struct matmul_shape shape = {
        .tokens = 17,
        .columns = 150,
        .rows = {40, 40, mixes[_i].gated ? 0 : 32},
        .norm = _i % 2 ? NORM_LAYER : NORM_RMS,
        .activation = mixes[_i].gated ? ACTIVATION_SILU : ACTIVATION_NONE,
        .gated = mixes[_i].gated,
    };
    memcpy(shape.layouts, mixes[_i].layouts, sizeof shape.layouts);
    memcpy(shape.orders, mixes[_i].orders, sizeof shape.orders);
    struct matmul_rig *rig = matmul_rig_create(shape);
    assert_runs_agree(rig, runs, COUNT_OF(runs));
    ck_assert_uint_eq(rig->launch_count, mixes[_i].decode_launches);
}
END_TEST

START_TEST(a_row_too_long_for_shared_memory_is_reordered_in_place)
{
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 2, .columns = 50700, .layouts = {LAYOUT_INT4}, .rows = {9}, .orders = {1}});
    assert_runs_agree(rig, NULL, 0);
}
END_TEST

START_TEST(the_same_tiles_may_be_shared_with_two_orders)
{
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 1, .columns = 64, .layouts = {LAYOUT_INT4}, .rows = {32}, .orders = {1}});
    rig->shape.orders[0] = 2;
    matmul_rig_set_weights(rig, 0, rig->weights[0]);
    assert_runs_agree(rig, NULL, 0);
}
END_TEST

START_TEST(an_order_that_is_no_permutation_is_refused)
{
    static const uint32_t orders[][3] = {{0, 1, 3}, {2, 1, 2}};
    struct backend *backend = matmul_rig_backend();
    struct packed_matrix packed =
        matmul_rig_pack(LAYOUT_INT4, matmul_rig_random_rows(1, 3).values, 1, 3);
    for (size_t i = 0; i < COUNT_OF(orders); i++) {
        struct matrix shared;
        struct error err;
        packed.column_order = orders[i];
        assert_fails(backend->ops->share_matrix(backend, &packed, &shared, &err), STATUS_INVALID,
                     err, "column order is damaged");
    }
}
END_TEST

SUITE(column_orders)
{
    tcase_add_checked_fixture(tests, matmul_rig_start, matmul_rig_stop);
    tcase_add_loop_test(tests, each_output_follows_its_order_and_equal_orders_share_a_launch, 0,
                        COUNT_OF(mixes));
    tcase_add_test(tests, a_row_too_long_for_shared_memory_is_reordered_in_place);
    tcase_add_test(tests, the_same_tiles_may_be_shared_with_two_orders);
    tcase_add_test(tests, an_order_that_is_no_permutation_is_refused);
}
