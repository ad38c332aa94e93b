/* test_loading.c: a worker before its model is loaded, and when the model fails it. */
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/macros.h"
#include "support/suite.h"
#include "support/temp_folder.h"
#include "worker/runner.h"
#include "worker_rig.h"

static struct rig rig;
static struct peer peer;

/* While it is held, a load waits as if another process were packing the model. */
static int lock_the_cache(void)
{
    int lock;
    struct error err;
    assert_ok(file_lock("cache/packs/lock", 0, &lock, &err), err);
    return lock;
}

START_TEST(sessions_are_refused_until_the_model_is_loaded)
{
    int lock = lock_the_cache();
    rig_start(&rig, (struct worker_options){0});
    peer_connect(&rig, &peer);
    peer_expect_close(&rig, &peer, STATUS_UNAVAILABLE, "still loading");
    file_unlock(lock);
    rig_wait_ready(&rig);
    peer_open(&rig, &peer);
    rig_stop(&rig);
}
END_TEST

START_TEST(destroying_a_worker_abandons_its_load)
{
    int lock = lock_the_cache();
    rig_start(&rig, (struct worker_options){0});
    rig_stop(&rig);
    ck_assert(!rig.ready);
    ck_assert_int_eq(rig.failure.status, STATUS_OK);
    file_unlock(lock);
}
END_TEST

START_TEST(a_failed_load_is_reported_to_the_owner_and_to_coordinators)
{
    rig_start(&rig, (struct worker_options){.model_folder = "absent"});
    RUN_UNTIL(&rig, rig.failure.status != STATUS_OK);
    ck_assert(!rig.ready);
    assert_fails(rig.failure.status, STATUS_NOT_FOUND, rig.failure, "absent");
    peer_connect(&rig, &peer);
    peer_expect_close(&rig, &peer, STATUS_UNAVAILABLE, "absent");
    rig_stop(&rig);
}
END_TEST

START_TEST(the_context_shrinks_to_fit_kv_memory_unless_it_was_chosen)
{
    rig_start(&rig, (struct worker_options){.kv_memory_bytes = 128 * KIB});
    rig_wait_ready(&rig);
    peer_open(&rig, &peer);
    ck_assert_uint_lt(peer.hello.max_context, 4096);
    ck_assert_uint_eq(peer.hello.max_context, peer.hello.kv_blocks * 32);
    rig_stop(&rig);

    rig_start(&rig, (struct worker_options){.kv_memory_bytes = 128 * KIB, .max_context = 4096});
    RUN_UNTIL(&rig, rig.failure.status != STATUS_OK);
    assert_fails(rig.failure.status, STATUS_INVALID, rig.failure, "--max-context 4096 needs");
    rig_stop(&rig);
}
END_TEST

static void damage_the_pack(void)
{
    glob_t packs;
    ck_assert_int_eq(glob("cache/packs/*.pack", 0, NULL, &packs), 0);
    int fd = open(packs.gl_pathv[0], O_WRONLY);
    ck_assert_int_eq(pwrite(fd, "damage", 6, 100), 6);
    close(fd);
    globfree(&packs);
}

START_TEST(a_damaged_pack_stops_even_an_idle_worker)
{
    rig_start(&rig, (struct worker_options){0});
    rig_wait_ready(&rig);
    rig_stop(&rig);
    damage_the_pack();

    rig_start(&rig, (struct worker_options){0});
    rig_wait_ready(&rig);
    peer_connect(&rig, &peer);
    peer_greet(&peer, SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL);
    peer_expect_close(&rig, &peer, STATUS_UNAVAILABLE, "damaged");
    assert_fails(rig.failure.status, STATUS_CORRUPT, rig.failure, "damaged");
    rig_stop(&rig);
}
END_TEST

static void ignore_loaded(void *owner, const struct model_facts *facts)
{
    (void)owner;
    (void)facts;
}

static void count_outputs(void *owner, const struct runner_output *outputs, size_t count,
                          const struct engine_stats *stats)
{
    (void)outputs;
    (void)stats;
    *(size_t *)owner += count;
}

static void fail_test(void *owner, const struct error *cause)
{
    (void)owner;
    ck_abort_msg("%s", cause->message);
}

START_TEST(commands_that_the_engine_has_not_taken_count_as_backlog)
{
    static const struct runner_callbacks callbacks = {ignore_loaded, count_outputs, fail_test};
    struct worker_options options = {
        .model_folder = RIG_MODEL, .model.cache_dir = "cache", .thread_count = 1};
    int lock = lock_the_cache();
    uv_loop_t loop;
    ck_assert_int_eq(uv_loop_init(&loop), 0);
    struct runner *runner;
    size_t refusals = 0;
    struct error err;
    assert_ok(runner_create(&loop, &options, &callbacks, &refusals, &runner, &err), err);
    for (uint64_t id = 0; id < 2; id++) {
        ck_assert(!runner_backlogged(runner));
        struct owned_request *empty = calloc(1, sizeof *empty);
        empty->request.id = id;
        empty->size = RUNNER_MAX_BACKLOG_BYTES / 2;
        runner_add(runner, empty);
    }
    ck_assert(runner_backlogged(runner));

    file_unlock(lock);
    while (refusals < 2)
        uv_run(&loop, UV_RUN_ONCE);
    ck_assert(!runner_backlogged(runner));
    runner_destroy(runner);
    uv_run(&loop, UV_RUN_DEFAULT);
    ck_assert_int_eq(uv_loop_close(&loop), 0);
}
END_TEST

SUITE(loading)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_test(tests, sessions_are_refused_until_the_model_is_loaded);
    tcase_add_test(tests, destroying_a_worker_abandons_its_load);
    tcase_add_test(tests, a_failed_load_is_reported_to_the_owner_and_to_coordinators);
    tcase_add_test(tests, the_context_shrinks_to_fit_kv_memory_unless_it_was_chosen);
    tcase_add_test(tests, a_damaged_pack_stops_even_an_idle_worker);
    tcase_add_test(tests, commands_that_the_engine_has_not_taken_count_as_backlog);
}
