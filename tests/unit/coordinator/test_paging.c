/* test_paging.c: a model that no worker of a cluster can hold. */
#include "base/macros.h"
#include "support/suite.h"
#include "toy_cluster.h"

static struct toy_cluster *toy;

static void start_two_small_workers(void)
{
    toy = toy_open();
    toy_add_worker(toy, "a", 2 * GIB);
    toy_add_worker(toy, "b", 2 * GIB);
}

static void stop(void)
{
    toy_close(toy);
}

/* By default, of twice their memory. */
static struct model_version settle_with(struct toy_model model)
{
    model.name = model.name != NULL ? model.name : "m";
    model.weight_bytes = model.weight_bytes != 0 ? model.weight_bytes : 4 * GIB;
    const struct model_version version = toy_add_model(toy, model);
    toy_wait(toy, PLACEMENT_STALE_MS);
    return version;
}

START_TEST(it_is_paged_with_an_eighth_of_the_memory_for_kv)
{
    const struct model_version version = settle_with((struct toy_model){0});
    assert_map(toy, version, "xx");
    assert_status(toy, "m", "ready", "");
    ck_assert_uint_eq(toy_placed(toy, toy->workers, version.id)->kv_memory_bytes, GIB / 4);
    const uint32_t writes = toy->write_count;
    toy_restart(toy, &toy->workers[0]);
    toy_settle(toy);
    ck_assert_uint_eq(toy->write_count, writes);
}
END_TEST

START_TEST(it_shares_a_worker_with_no_other_model)
{
    settle_with((struct toy_model){"first", .weight_bytes = GIB / 4, .replicas = 1});
    assert_map(toy, settle_with((struct toy_model){0}), ".x");
    assert_map(toy, settle_with((struct toy_model){"last", .weight_bytes = GIB / 4}), "x.");
}
END_TEST

START_TEST(it_shares_a_memory_pool_with_no_other_model)
{
    toy_add_worker(toy, "a", 2 * GIB);
    for (size_t i = 0; i < 3; i += 2) {
        toy->workers[i].record.memory_pool = 1;
        toy_register(toy, &toy->workers[i]);
    }
    const struct toy_model small = {"small", .weight_bytes = GIB / 4, .replicas = 1};
    const struct toy_model large = {"large", .replicas = 1};
    assert_map(toy, settle_with(_i == 0 ? small : large), "x..");
    struct toy_model second = _i == 0 ? large : small;
    second.replicas = 2;
    assert_map(toy, settle_with(second), ".x.");
    assert_status(toy, second.name, "degraded", "shares its memory with");
}
END_TEST

START_TEST(it_moves_to_a_worker_that_can_hold_it_once_that_has_loaded)
{
    const struct model_version version = settle_with((struct toy_model){.replicas = (uint32_t)_i});
    struct toy_worker *large = toy_add_worker(toy, "c", 8 * GIB);
    large->slow = true;
    toy_settle(toy);
    assert_map(toy, version, _i == 0 ? "xxx" : "x.x");
    large->slow = false;
    toy_settle(toy);
    assert_map(toy, version, "..x");
    assert_status(toy, "m", "ready", "");
}
END_TEST

START_TEST(it_is_paged_only_once_the_worker_that_held_it_is_given_up)
{
    struct toy_worker *large = toy_add_worker(toy, "c", 8 * GIB);
    const struct model_version version = settle_with((struct toy_model){.replicas = 1});
    toy_kill(toy, large);
    toy_wait(toy, TOY_REPLACE_AFTER_MS - 1);
    assert_map(toy, version, "..x");
    toy_wait(toy, 1);
    assert_map(toy, version, "x..");
}
END_TEST

START_TEST(it_does_not_replace_a_version_that_fits)
{
    const struct model_version small = settle_with((struct toy_model){.weight_bytes = GIB});
    assert_map(toy, settle_with((struct toy_model){.source = "/large"}), "..");
    assert_map(toy, small, "xx");
    assert_status(toy, "m", "replacing", "a replica needs 4.0 GiB");
}
END_TEST

START_TEST(one_paged_version_replaces_another)
{
    settle_with((struct toy_model){0});
    assert_map(toy, settle_with((struct toy_model){.source = "/second"}), "xx");
    assert_status(toy, "m", "ready", "");
}
END_TEST

START_TEST(a_group_that_fits_takes_its_place_and_keeps_it)
{
    const struct toy_model alone = {.weight_bytes = 3 * GIB};
    const struct model_version version = settle_with(alone);
    settle_with((struct toy_model){.weight_bytes = 3 * GIB, .auto_layout = true});
    assert_ranks(toy, version, "01");
    settle_with(alone);
    assert_ranks(toy, version, "01");
}
END_TEST

START_TEST(groups_and_chosen_layouts_must_fit)
{
    const struct toy_model model = {.weight_bytes = 8 * GIB, .tp = 2, .auto_layout = _i == 1};
    assert_map(toy, settle_with(model), "..");
    ck_assert(toy_status(toy, "m").stuck);
}
END_TEST

START_TEST(its_kv_must_fit_in_half_of_the_memory)
{
    toy->workers[0].record.kv_memory_bytes = GIB + 1;
    toy_register(toy, &toy->workers[0]);
    assert_map(toy, settle_with((struct toy_model){0}), ".x");
}
END_TEST

SUITE(paging)
{
    tcase_add_checked_fixture(tests, start_two_small_workers, stop);
    tcase_add_test(tests, it_is_paged_with_an_eighth_of_the_memory_for_kv);
    tcase_add_test(tests, it_shares_a_worker_with_no_other_model);
    tcase_add_loop_test(tests, it_shares_a_memory_pool_with_no_other_model, 0, 2);
    tcase_add_loop_test(tests, it_moves_to_a_worker_that_can_hold_it_once_that_has_loaded, 0, 2);
    tcase_add_test(tests, it_is_paged_only_once_the_worker_that_held_it_is_given_up);
    tcase_add_test(tests, it_does_not_replace_a_version_that_fits);
    tcase_add_test(tests, one_paged_version_replaces_another);
    tcase_add_test(tests, a_group_that_fits_takes_its_place_and_keeps_it);
    tcase_add_loop_test(tests, groups_and_chosen_layouts_must_fit, 0, 2);
    tcase_add_test(tests, its_kv_must_fit_in_half_of_the_memory);
}
