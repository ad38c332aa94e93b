/* test_placement.c: where replicas go, and when they move. */
#include "base/macros.h"
#include "coordinator/control/drain_check.h"
#include "support/suite.h"
#include "toy_cluster.h"

static struct toy_cluster *toy;

static void set_up(void)
{
    toy = toy_open();
}

static void tear_down(void)
{
    toy_close(toy);
}

/* One worker for each letter, which names its host. */
static void add_workers(const char *hosts, uint64_t memory_bytes)
{
    for (; *hosts != 0; hosts++)
        toy_add_worker(toy, (char[]){*hosts, 0}, memory_bytes);
}

static struct model_version serve(const char *name, uint32_t replicas, const char *selector)
{
    struct model_version version = toy_add_model(
        toy, (struct toy_model){name, .selector = selector, .weight_bytes = GIB, replicas});
    toy_settle(toy);
    return version;
}

START_TEST(no_number_of_replicas_means_every_worker_where_it_fits)
{
    add_workers("aa", 8 * GIB);
    add_workers("b", GIB);
    struct model_version version = serve("m", 0, NULL);
    assert_map(toy, version, "xx.");
    assert_status(toy, "m", "ready", "");
    add_workers("c", 8 * GIB);
    toy_settle(toy);
    assert_map(toy, version, "xx.x");
    ck_assert_uint_eq(toy->plan.wake_at_ms, 0);
}
END_TEST

START_TEST(replicas_go_to_different_hosts_and_emptier_workers)
{
    add_workers("aaabb", 8 * GIB);
    struct model_version first = serve("m", 2, NULL);
    struct model_version second = serve("n", 3, NULL);
    assert_map(toy, first, "x..x.");
    assert_map(toy, second, ".xx.x");
}
END_TEST

static void add_pooled_worker(const char *host, uint32_t pool)
{
    struct toy_worker *worker = toy_add_worker(toy, host, 8 * GIB);
    worker->record.memory_pool = pool;
    toy_register(toy, worker);
}

static uint64_t kv_on(size_t worker, struct model_version version)
{
    const struct placed_replica *replica = toy_placed(toy, &toy->workers[worker], version.id);
    ck_assert_ptr_nonnull(replica);
    return replica->kv_memory_bytes;
}

START_TEST(only_workers_in_one_pool_of_one_host_divide_their_kv)
{
    add_pooled_worker("a", 1);
    add_pooled_worker("b", 1);
    add_pooled_worker("a", 1);
    add_pooled_worker("a", 2);
    add_pooled_worker("a", 1);
    add_workers("aa", 8 * GIB);
    struct model_version version = serve("m", 0, NULL);
    const uint64_t expected_gib[] = {1, 3, 1, 3, 1, 3, 3};
    for (size_t i = 0; i < toy->worker_count; i++)
        ck_assert_uint_eq(kv_on(i, version), expected_gib[i] * GIB);
}
END_TEST

START_TEST(workers_that_join_a_pool_one_by_one_stay_within_it)
{
    struct model_version version = serve("m", 0, NULL);
    uint64_t bytes = version.weight_bytes;
    for (size_t i = 0; i < 16; i++) {
        add_pooled_worker("a", 1);
        toy_settle(toy);
        bytes += kv_on(i, version);
    }
    ck_assert_uint_le(bytes, 8 * GIB);
}
END_TEST

START_TEST(a_new_host_takes_a_replica_once_it_has_loaded_it)
{
    add_workers("aa", 8 * GIB);
    struct model_version version = serve("m", 2, NULL);
    struct toy_worker *added = toy_add_worker(toy, "b", 8 * GIB);
    added->slow = true;
    toy_settle(toy);
    assert_map(toy, version, "xxx");
    added->slow = false;
    toy_settle(toy);
    assert_map(toy, version, "x.x");
}
END_TEST

START_TEST(a_new_host_that_cannot_load_is_not_tried_in_circles)
{
    add_workers("aa", 8 * GIB);
    struct model_version version = serve("m", 2, NULL);
    toy_add_worker(toy, "b", 8 * GIB)->fails = "/first";
    toy_add_worker(toy, "b", 8 * GIB)->fails = "/first";
    toy_settle(toy);
    assert_map(toy, version, "xxxx");
    assert_status(toy, "m", "ready", "");
}
END_TEST

START_TEST(a_selector_sees_labels_and_built_in_keys)
{
    struct error err;
    add_workers("aabb", 8 * GIB);
    for (int i = 1; i < 4; i++) {
        assert_ok(labels_add(&toy->workers[i].record.labels, "zone=east", &err), err);
        toy_register(toy, &toy->workers[i]);
    }
    struct model_version version = serve("m", 0, "zone=east,device=cpu,id!=w0003");
    assert_map(toy, version, ".xx.");
    struct model_version same = serve("m", 0, "host=a");
    ck_assert_str_eq(same.id, version.id);
    assert_map(toy, version, "xx..");
}
END_TEST

START_TEST(a_selector_that_matches_nothing_says_so_and_unloads_nothing)
{
    add_workers("ab", 8 * GIB);
    serve("m", 0, "zone=west");
    assert_status(toy, "m", "failed", "the selector 'zone=west' rules out 2");
    struct model_version version = serve("m", 0, NULL);
    serve("m", 0, "zone=west");
    assert_map(toy, version, "xx");
    assert_status(toy, "m", "degraded", "change --selector");
}
END_TEST

START_TEST(a_version_keeps_to_one_numerics_class_while_it_can)
{
    add_workers("abccc", 8 * GIB);
    for (int i = 2; i < 5; i++) {
        strcpy(toy->workers[i].record.numerics_class, "sm90-1");
        toy_register(toy, &toy->workers[i]);
    }
    struct model_version version = serve("m", 3, NULL);
    assert_map(toy, version, "..xxx");
    serve("m", 4, NULL);
    assert_map(toy, version, "x.xxx");
    serve("m", 2, NULL);
    assert_map(toy, version, "..xx.");
}
END_TEST

START_TEST(a_first_model_leaves_room_for_a_second)
{
    add_workers("a", 3 * GIB);
    struct model_version first = serve("m", 0, NULL);
    struct model_version second = serve("n", 0, NULL);
    ck_assert_uint_eq(toy_placed(toy, toy->workers, first.id)->kv_memory_bytes, GIB / 2);
    assert_map(toy, second, "x");
}
END_TEST

START_TEST(a_lone_model_under_serve_gets_half_of_what_its_weights_leave)
{
    toy->standalone = true;
    add_workers("a", 3 * GIB);
    add_workers("a", GIB / 2);
    add_workers("a", 64 * GIB);
    struct model_version version = serve("m", 0, NULL);
    const uint64_t expected[] = {GIB, GIB / 16, 4 * GIB};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        ck_assert_uint_eq(toy_placed(toy, &toy->workers[i], version.id)->kv_memory_bytes,
                          expected[i]);
}
END_TEST

START_TEST(a_gpu_gives_kv_most_of_what_the_weights_leave_and_is_selected_by_its_kind)
{
    toy->standalone = _i;
    add_workers("aa", 3 * GIB);
    strcpy(toy->workers[1].record.device, "cuda:3");
    toy_register(toy, &toy->workers[1]);
    struct model_version version = serve("m", 0, "device=cuda");
    assert_map(toy, version, ".x");
    ck_assert_uint_eq(toy_placed(toy, &toy->workers[1], version.id)->kv_memory_bytes,
                      2 * GIB / 20 * 19);
}
END_TEST

static void add_gpu(const char *host, uint64_t memory_bytes)
{
    struct toy_worker *worker = toy_add_worker(toy, host, memory_bytes);
    strcpy(worker->record.device, "cuda:0");
    toy_register(toy, worker);
}

START_TEST(a_model_that_fits_no_gpu_gives_the_figures)
{
    serve("m", 2, NULL);
    assert_status(toy, "m", "loading", "no worker is registered");
    add_gpu("a", GIB / 2);
    add_gpu("b", GIB);
    toy_settle(toy);
    assert_status(toy, "m", "failed", "(1.0 GiB for weights and 32.0 MiB for KV)");
    assert_status(toy, "m", "failed", "w0001, has 1.0 GiB free of 1.0 GiB");
    add_workers("c", 2 * GIB);
    toy_settle(toy);
    assert_status(toy, "m", "degraded", "only 1 of 2 replicas are placed");
    ck_assert(toy_status(toy, "m").stuck);
}
END_TEST

START_TEST(a_worker_holds_a_limited_number_of_replicas)
{
    add_workers("a", 1024 * GIB);
    for (int i = 0; i <= WORKER_MAX_REPLICAS; i++)
        serve((char[]){(char)('a' + i), 0}, 1, NULL);
    assert_status(toy, "i", "failed", "already holds 8 replicas");
}
END_TEST

START_TEST(a_spare_replaces_a_dead_worker_after_the_wait)
{
    add_workers("abc", 8 * GIB);
    struct model_version version = serve("m", 2, NULL);
    toy_kill(toy, &toy->workers[0]);
    toy_wait(toy, TOY_REPLACE_AFTER_MS - 1);
    assert_map(toy, version, "xx.");
    toy_wait(toy, 1);
    assert_map(toy, version, ".xx");
    toy_restart(toy, &toy->workers[0]);
    toy_settle(toy);
    assert_map(toy, version, ".xx");
}
END_TEST

START_TEST(a_worker_that_returns_before_its_spare_is_ready_keeps_its_replica)
{
    add_workers("abc", 8 * GIB);
    struct model_version version = serve("m", 2, NULL);
    toy->workers[2].slow = true;
    toy_kill(toy, &toy->workers[0]);
    toy_wait(toy, TOY_REPLACE_AFTER_MS);
    assert_map(toy, version, "xxx");
    toy_restart(toy, &toy->workers[0]);
    toy_settle(toy);
    assert_map(toy, version, "xx.");
}
END_TEST

START_TEST(a_worker_with_a_healthy_session_is_not_dead)
{
    add_workers("ab", 8 * GIB);
    struct model_version version = serve("m", 1, NULL);
    toy_unregister(toy, &toy->workers[0]);
    toy_wait(toy, 2 * PLACEMENT_STALE_MS);
    assert_map(toy, version, "x.");
    assert_status(toy, "m", "ready", "");
}
END_TEST

START_TEST(a_withdrawn_worker_is_replaced_at_once_and_retired_afterwards)
{
    add_workers("abcd", 8 * GIB);
    struct model_version version = serve("m", 1, NULL);
    toy->workers[1].slow = true;
    toy_drain(toy, &toy->workers[0], true);
    toy_settle(toy);
    assert_map(toy, version, "xx..");
    toy->workers[1].slow = false;
    toy_settle(toy);
    assert_map(toy, version, ".x..");
    toy->workers[1].record.leaving = true;
    toy_register(toy, &toy->workers[1]);
    toy_settle(toy);
    assert_map(toy, version, "..x.");
    toy->workers[2].session = SESSION_STALLED;
    toy_settle(toy);
    assert_map(toy, version, "...x");
}
END_TEST

START_TEST(a_failed_load_goes_elsewhere_or_says_why)
{
    add_workers("a", 8 * GIB);
    toy->workers[0].fails = "/first";
    struct model_version version = serve("m", 1, NULL);
    assert_status(toy, "m", "failed", "w0000 cannot load it: the disk is full");
    add_workers("b", 8 * GIB);
    toy_settle(toy);
    assert_map(toy, version, ".x");
    assert_status(toy, "m", "ready", "");
}
END_TEST

START_TEST(an_outage_longer_than_every_lease_changes_nothing)
{
    add_workers("abc", 8 * GIB);
    serve("m", 2, NULL);
    toy_kill(toy, &toy->workers[0]);
    toy_kill(toy, &toy->workers[1]);
    toy_step(toy);
    uint32_t writes = toy->write_count;
    toy->now_ms += 2 * PLACEMENT_STALE_MS;
    placement_begin_term(toy->placement, toy->now_ms);
    toy_wait(toy, TOY_REJOIN_MS + TOY_REPLACE_AFTER_MS - 1);
    toy_register(toy, &toy->workers[0]);
    toy_register(toy, &toy->workers[1]);
    toy_wait(toy, 2 * PLACEMENT_STALE_MS);
    ck_assert_uint_eq(toy->write_count, writes);
}
END_TEST

START_TEST(the_placement_of_a_worker_that_stays_away_is_collected)
{
    add_workers("abc", 8 * GIB);
    struct model_version version = serve("m", 0, NULL);
    toy->workers[1].record.leaving = true;
    toy_register(toy, &toy->workers[1]);
    toy_kill(toy, &toy->workers[0]);
    toy_kill(toy, &toy->workers[1]);
    toy_wait(toy, PLACEMENT_STALE_MS);
    assert_map(toy, version, "x.x");
    toy_wait(toy, TOY_REPLACE_AFTER_MS);
    ck_assert_uint_eq(toy->view.worker_count, 1);
}
END_TEST

START_TEST(a_worker_that_returns_smaller_loses_what_does_not_fit)
{
    add_workers("ab", 8 * GIB);
    struct model_version version = serve("m", 1, NULL);
    toy->workers[0].record.memory_bytes = GIB;
    toy_restart(toy, &toy->workers[0]);
    toy_settle(toy);
    assert_map(toy, version, ".x");
}
END_TEST

START_TEST(the_majority_of_fingerprints_is_pinned)
{
    add_workers("abc", 8 * GIB);
    toy->workers[0].fingerprint = "bbbb";
    struct model_version version = serve("m", 0, NULL);
    ck_assert_str_eq(toy_current(toy, "m")->fingerprint, "aaaa");
    ck_assert_str_eq(toy_placed(toy, toy->workers, version.id)->version.fingerprint, "aaaa");
    assert_status(toy, "m", "degraded", "w0000 has other weights: its fingerprint is bbbb");
}
END_TEST

START_TEST(unreadable_records_are_listed_and_left_alone)
{
    add_workers("ab", 8 * GIB);
    struct model_version kept = serve("m", 0, NULL);
    struct model_version removed = serve("n", 0, NULL);
    ck_assert_int_eq(toy_put(toy, "models/m", "{\"format\":99}"), STATUS_UNSUPPORTED);
    ck_assert_int_eq(toy_put(toy, "placement/w0001/", "{"), STATUS_CORRUPT);
    ck_assert_int_eq(toy_put(toy, "adapters/of-a-newer-release", "{"), STATUS_OK);
    toy_remove_model(toy, "n");
    toy_wait(toy, PLACEMENT_STALE_MS);
    assert_map(toy, kept, "xx");
    assert_map(toy, removed, ".x");
    assert_status(toy, "m", "ready", "its record cannot be read");
    ck_assert_uint_eq(toy->view.unreadable_count, 2);
    ck_assert_str_eq(toy->view.unreadable[0]->key, "models/m");
    ck_assert_int_eq(toy_put(toy, "placement/w0001/", NULL), STATUS_OK);
    ck_assert_uint_eq(toy->view.unreadable_count, 1);
}
END_TEST

START_TEST(a_drain_needs_a_witness_that_is_really_there)
{
    add_workers("ab", 8 * GIB);
    serve("m", 0, NULL);
    serve("n", 0, NULL);
    struct cluster_facts facts = toy_facts(toy);
    struct witnesses witnesses;
    struct error err;
    assert_ok(drain_check(&facts, toy->view.workers[0], &witnesses, &err), err);
    ck_assert_uint_eq(witnesses.count, 1);
    ck_assert_str_eq(witnesses.workers[0]->id, "w0001");
    toy->workers[1].session = SESSION_NONE;
    assert_fails(drain_check(&facts, toy->view.workers[0], &witnesses, &err), STATUS_PRECONDITION,
                 err, "w0000 has the last replica of m");
}
END_TEST

SUITE(placement)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, no_number_of_replicas_means_every_worker_where_it_fits);
    tcase_add_test(tests, replicas_go_to_different_hosts_and_emptier_workers);
    tcase_add_test(tests, a_new_host_takes_a_replica_once_it_has_loaded_it);
    tcase_add_test(tests, a_new_host_that_cannot_load_is_not_tried_in_circles);
    tcase_add_test(tests, a_selector_sees_labels_and_built_in_keys);
    tcase_add_test(tests, a_selector_that_matches_nothing_says_so_and_unloads_nothing);
    tcase_add_test(tests, a_version_keeps_to_one_numerics_class_while_it_can);
    tcase_add_test(tests, a_first_model_leaves_room_for_a_second);
    tcase_add_test(tests, only_workers_in_one_pool_of_one_host_divide_their_kv);
    tcase_add_test(tests, workers_that_join_a_pool_one_by_one_stay_within_it);
    tcase_add_test(tests, a_lone_model_under_serve_gets_half_of_what_its_weights_leave);
    tcase_add_loop_test(
        tests, a_gpu_gives_kv_most_of_what_the_weights_leave_and_is_selected_by_its_kind, 0, 2);
    tcase_add_test(tests, a_model_that_fits_no_gpu_gives_the_figures);
    tcase_add_test(tests, a_worker_holds_a_limited_number_of_replicas);
    tcase_add_test(tests, a_spare_replaces_a_dead_worker_after_the_wait);
    tcase_add_test(tests, a_worker_that_returns_before_its_spare_is_ready_keeps_its_replica);
    tcase_add_test(tests, a_worker_with_a_healthy_session_is_not_dead);
    tcase_add_test(tests, a_withdrawn_worker_is_replaced_at_once_and_retired_afterwards);
    tcase_add_test(tests, a_failed_load_goes_elsewhere_or_says_why);
    tcase_add_test(tests, an_outage_longer_than_every_lease_changes_nothing);
    tcase_add_test(tests, the_placement_of_a_worker_that_stays_away_is_collected);
    tcase_add_test(tests, a_worker_that_returns_smaller_loses_what_does_not_fit);
    tcase_add_test(tests, the_majority_of_fingerprints_is_pinned);
    tcase_add_test(tests, unreadable_records_are_listed_and_left_alone);
    tcase_add_test(tests, a_drain_needs_a_witness_that_is_really_there);
}
