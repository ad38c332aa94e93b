/* test_loading.c: how a worker follows its placement, and what it does when a model fails it. */
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "base/macros.h"
#include "kvstore/block_store.h"
#include "support/suite.h"
#include "support/temp_folder.h"
#include "worker/replicas.h"
#include "worker/worker_state.h"
#include "worker_rig.h"

static struct rig rig;
static struct peer peer;
static struct request request;

/* While it is held, a load waits as if another process were packing the model. */
static int lock_the_cache(void)
{
    int lock;
    struct error err;
    assert_ok(file_lock("cache/packs/lock", 0, &lock, &err), err);
    return lock;
}

static void await_blocked_load(const char *version_id)
{
    const struct seen_replica *replica = peer_replica(&peer, version_id);
    RUN_UNTIL(&peer, strstr(replica->detail, "waiting for another process") != NULL);
    ck_assert_int_eq(replica->told.state, STATE(LOADING));
}

static void expect_failure(const char *phrase)
{
    const struct seen_replica *replica = peer_replica(&peer, LLAMA);
    RUN_UNTIL(&peer, replica->told.state == STATE(FAILED) &&
                         rig.record.replicas[0].state == REPLICA_FAILED);
    ck_assert_msg(strstr(replica->detail, phrase) != NULL, "%s", replica->detail);
    ck_assert_str_eq(rig.record.replicas[0].reason, replica->detail);
    ck_assert(rig.ready);
}

static void start_without_enough_credit(const struct seen_replica *replica)
{
    request_init(&request, replica, 0, 50);
    request.start.position_limit = 3;
    peer_send(&peer, &request.command);
    RUN_UNTIL(&peer, peer.streams[0].end == 3);
}

START_TEST(a_replica_serves_while_another_loads_and_then_both_serve)
{
    const struct seen_replica *llama = rig_serve_llama(&rig, &peer);
    int lock = lock_the_cache();
    strcpy(rig_place(&rig, QWEN, RIG_MODELS "qwen3")->version.quant, "q8_0");
    rig_commit(&rig);
    await_blocked_load(QWEN);
    request_init(&request, peer_replica(&peer, QWEN), 0, 5);
    ck_assert_int_eq(request_run(&peer, &request)->failure.status, STATUS_UNAVAILABLE);
    request_init(&request, llama, 1, 300);
    const struct stream *alone = request_run(&peer, &request);
    ck_assert_int_eq(alone->finish, FINISH(LENGTH));

    file_unlock(lock);
    const struct seen_replica *qwen = peer_await_ready(&peer, QWEN);
    request_init(&request, qwen, 2, 300);
    peer_send(&peer, &request.command);
    request_init(&request, llama, 3, 300);
    ck_assert_mem_eq(request_run(&peer, &request)->digest, alone->digest, sizeof alone->digest);
    RUN_UNTIL(&peer, peer.streams[2].finish == FINISH(LENGTH));
    ck_assert_mem_ne(peer.streams[2].digest, alone->digest, sizeof alone->digest);

    RUN_UNTIL(&peer, rig.record.replicas[1].state == REPLICA_READY);
    ck_assert_str_eq(rig.record.replicas[1].version_id, QWEN);
    ck_assert_str_eq(rig.record.replicas[1].fingerprint, qwen->fingerprint);
    ck_assert_uint_eq(rig.record.replicas[1].weight_bytes, qwen->told.weight_bytes);
    ck_assert_uint_gt(rig.record.replicas[1].kv_memory_bytes, 0);
}
END_TEST

START_TEST(a_load_is_cancelled_with_its_placement_or_its_worker)
{
    int lock = lock_the_cache();
    rig_open(&rig, &peer);
    rig_place(&rig, LLAMA, RIG_MODELS "llama");
    rig_commit(&rig);
    await_blocked_load(LLAMA);
    RUN_UNTIL(&peer, rig.record.replica_count == 1);
    if (_i == 0) {
        rig_write_placement(&rig, NULL);
        RUN_UNTIL(&peer, rig.record.replica_count == 0);
    } else {
        rig_close_worker(&rig);
        RUN_UNTIL(&peer, rig.closed && !rig.registered);
    }
    ck_assert_uint_eq(peer.failed_loads, 0);
    file_unlock(lock);
}
END_TEST

START_TEST(a_retiring_replica_is_unloaded_only_after_its_last_request)
{
    const struct seen_replica *llama = rig_serve_llama(&rig, &peer);
    start_without_enough_credit(llama);
    rig_write_placement(&rig, NULL);
    RUN_UNTIL(&peer, llama->told.state == STATE(RETIRING) &&
                         rig.record.replicas[0].state == REPLICA_RETIRING);
    rig_commit(&rig); /* It may be wanted again. */
    RUN_UNTIL(&peer, llama->ready);
    rig_write_placement(&rig, NULL);
    RUN_UNTIL(&peer, llama->told.state == STATE(RETIRING));

    peer_credit(&peer, 0, 1, 50);
    RUN_UNTIL(&peer, !llama->listed && rig.record.replica_count == 0);
    ck_assert_int_eq(peer.streams[0].finish, FINISH(LENGTH));
}
END_TEST

START_TEST(a_new_replica_waits_for_the_memory_of_a_retiring_one)
{
    start_without_enough_credit(rig_serve_llama(&rig, &peer));
    rig.placement.count = 0;
    rig_place(&rig, QWEN, RIG_MODELS "qwen3")->kv_memory_bytes = 60 * MIB;
    rig_commit(&rig);
    const struct seen_replica *qwen = peer_replica(&peer, QWEN);
    RUN_UNTIL(&peer, strstr(qwen->detail, "memory of a retiring replica") != NULL);
    peer_cancel(&peer, 0, 1);
    peer_await_ready(&peer, QWEN);
    RUN_UNTIL(&peer,
              rig.record.replica_count == 1 && rig.record.replicas[0].state == REPLICA_READY);
    ck_assert_uint_gt(rig.record.replicas[0].kv_memory_bytes, 59 * MIB);
}
END_TEST

START_TEST(a_full_worker_reuses_the_slots_of_retired_replicas)
{
    rig_open(&rig, &peer);
    char id[VERSION_ID_BYTES];
    for (int first = 0; first <= 4; first += 4) {
        rig.placement.count = 0;
        for (int i = first; i < first + WORKER_MAX_REPLICAS; i++) {
            snprintf(id, sizeof id, "%016x", i);
            rig_place(&rig, id, RIG_MODELS "llama")->kv_memory_bytes = MIB;
        }
        rig_commit(&rig);
        for (uint32_t i = 0; i < WORKER_MAX_REPLICAS; i++)
            peer_await_ready(&peer, rig.placement.replicas[i].version.id);
    }
    request_init(&request, peer_replica(&peer, id), 0, 5);
    ck_assert_int_eq(request_run(&peer, &request)->finish, FINISH(LENGTH));
}
END_TEST

START_TEST(a_failed_load_says_why_and_is_tried_again)
{
    rig_open(&rig, &peer);
    char *folder = rig_place(&rig, LLAMA, RIG_MODELS "llama")->version.source;
    ck_assert_ptr_nonnull(getcwd(folder, MODEL_SOURCE_BYTES - 16));
    memcpy(folder + strlen(folder), "/late", sizeof "/late");
    rig_commit(&rig);
    expect_failure("same path on every worker");
    ck_assert_int_eq(symlink(RIG_MODELS "llama", "late"), 0);
    RUN_UNTIL(&peer, rig.record.replicas[0].state == REPLICA_READY);
    ck_assert_str_eq(rig.record.replicas[0].reason, "");
    ck_assert_int_eq(unlink("late"), 0);
}
END_TEST

START_TEST(a_version_that_the_files_do_not_match_fails)
{
    static const char *const phrases[] = {"config or tokenizer", "the cluster's ffff",
                                          "--kv-type f2", "context is 4096"};
    rig_open(&rig, &peer);
    struct model_version *version = &rig_place(&rig, LLAMA, RIG_MODELS "llama")->version;
    if (_i < 2)
        memset(_i == 0 ? version->text_digest : version->fingerprint, 'f', SHA256_HEX_BYTES - 1);
    else if (_i == 2)
        strcpy(version->kv_type, "f2");
    else
        version->max_context = 4097;
    rig_commit(&rig);
    expect_failure(phrases[_i]);
}
END_TEST

START_TEST(a_fingerprint_that_is_pinned_after_the_load_is_checked_too)
{
    const struct seen_replica *llama = rig_serve_llama(&rig, &peer);
    start_without_enough_credit(llama);
    char *pinned = rig.placement.replicas[0].version.fingerprint;
    memcpy(pinned, llama->fingerprint, SHA256_HEX_BYTES);
    rig_commit(&rig);
    peer_await_messages(&peer, 1);
    ck_assert(llama->ready);

    memset(pinned, 'f', SHA256_HEX_BYTES - 1);
    rig_commit(&rig);
    expect_failure("same files");
    struct error *cause = &peer.streams[0].failure;
    assert_fails(cause->status, STATUS_UNAVAILABLE, *cause, "fingerprint");
}
END_TEST

START_TEST(the_context_shrinks_to_what_placement_left)
{
    rig_open(&rig, &peer);
    rig_place(&rig, LLAMA, RIG_MODELS "llama")->kv_memory_bytes = 128 * KIB;
    rig_commit(&rig);
    const struct seen_replica *llama = peer_await_ready(&peer, LLAMA);
    ck_assert_uint_lt(llama->told.max_context, 4096);
    ck_assert_uint_eq(llama->told.max_context, llama->told.kv_blocks * 32);
}
END_TEST

START_TEST(a_chosen_kv_size_beyond_the_budget_fails_with_the_figures)
{
    rig_stop(&rig);
    rig_start(&rig, (struct worker_options){.memory_bytes = MIB, .kv_memory_bytes = 2 * MIB});
    rig_open(&rig, &peer);
    rig_place(&rig, LLAMA, RIG_MODELS "llama");
    rig_commit(&rig);
    expect_failure("--memory is 1.0 MiB");
}
END_TEST

START_TEST(weights_beyond_the_budget_are_served_and_marked)
{
    rig_stop(&rig);
    rig_start(&rig, (struct worker_options){.memory_bytes = _i == 0 ? 128 * KIB : 4 * MIB,
                                            .kv_memory_bytes = 64 * KIB});
    const struct seen_replica *llama = rig_serve_llama(&rig, &peer);
    ck_assert_int_eq(llama->told.paged, _i == 0);
    request_init(&request, llama, 1, 5);
    ck_assert_int_eq(request_run(&peer, &request)->finish, FINISH(LENGTH));
}
END_TEST

START_TEST(a_paged_step_is_given_the_time_to_read_the_weights)
{
    struct replicas all = {.options = &(struct worker_options){0}};
    struct replica replica = {.all = &all, .facts.model_weight_bytes = 100000000000};
    ck_assert_uint_eq(replica_patience_ms(&replica), 0);
    replica.facts.paged = true;
    ck_assert_uint_eq(replica_patience_ms(&replica), 2000 * 1000);
}
END_TEST

/* Returns its path. */
static struct path damage_the_pack(void)
{
    glob_t packs;
    ck_assert_int_eq(glob("cache/packs/*.pack", 0, NULL, &packs), 0);
    int fd = open(packs.gl_pathv[0], O_WRONLY);
    ck_assert_int_eq(pwrite(fd, "damage", 6, 100), 6);
    close(fd);
    struct path path;
    snprintf(path.text, sizeof path.text, "%s", packs.gl_pathv[0]);
    globfree(&packs);
    return path;
}

START_TEST(a_damaged_pack_fails_its_streams_over_and_is_rebuilt)
{
    request_init(&request, rig_serve_llama(&rig, &peer), 1, 50);
    struct stream sound = *request_run(&peer, &request);
    rig_stop(&rig);
    damage_the_pack();

    rig_start(&rig, (struct worker_options){0});
    const struct seen_replica *llama = rig_serve_llama(&rig, &peer);
    request_init(&request, llama, 0, 50);
    request.start.position_limit = 0;
    const struct error *cause = &request_run(&peer, &request)->failure;
    ck_assert_int_eq(cause->status, STATUS_UNAVAILABLE);
    ck_assert_ptr_nonnull(strstr(cause->message, "damaged"));
    ck_assert(!llama->ready);

    peer_await_ready(&peer, LLAMA);
    request_init(&request, llama, 1, 50);
    ck_assert_mem_eq(request_run(&peer, &request)->digest, sound.digest, sizeof sound.digest);
    ck_assert_uint_eq(peer.failed_loads, 0);
}
END_TEST

static const struct worker_options with_disk = {.kv_disk = "kv"};

static void put_a_block_on_disk(void)
{
    rig_stop(&rig);
    rig_start(&rig, with_disk);
    request_init(&request, rig_serve_llama(&rig, &peer), 0, 2);
    request_run(&peer, &request);
    RUN_UNTIL(&peer, peer_count_blocks(&peer, TIER_BIT(TIER_DISK)) == 1);
}

START_TEST(cached_blocks_do_not_outlive_a_damaged_pack)
{
    put_a_block_on_disk();
    rig_stop(&rig);
    damage_the_pack();

    rig_start(&rig, with_disk);
    rig_place(&rig, LLAMA, RIG_MODELS "llama");
    rig_commit(&rig);
    while (rig.worker->kv.stores_opened < 2)
        uv_run(&rig.loop, UV_RUN_ONCE);
    rig_open(&rig, &peer);
    request_init(&request, peer_await_ready(&peer, LLAMA), 1, 2);
    ck_assert_uint_eq(request_run(&peer, &request)->computed_tokens, RIG_PROMPT_TOKENS);
}
END_TEST

static bool disk_has_blocks(void)
{
    glob_t files;
    bool found = glob("kv/*/*.kv", 0, NULL, &files) == 0;
    globfree(&files);
    return found;
}

START_TEST(a_stop_waits_for_a_purge)
{
    put_a_block_on_disk();
    ck_assert(disk_has_blocks());
    rig_write_placement(&rig, NULL); /* So that the stop has nothing else to wait for. */
    RUN_UNTIL(&peer, rig.record.replica_count == 0);
    struct kv_service *kv = &rig.worker->kv;
    kv_service_purge(kv);
    kv->purge_late_ms = UINT64_MAX;
    rig_close_worker(&rig);
    ck_assert(!kv_service_is_purging(kv) && !disk_has_blocks());
}
END_TEST

START_TEST(a_load_that_waits_for_a_purge_says_so_and_fails_while_that_is_late)
{
    rig_serve_llama(&rig, &peer);
    struct kv_service *kv = &rig.worker->kv;
    /* It never ends, like a flush of a dead disk. */
    kv->purge = block_store_await(rig.worker->replicas.items[0].kv.store, &(struct block_id){0},
                                  NULL, NULL);
    kv->purge_late_ms = UINT64_MAX;
    rig_place(&rig, QWEN, RIG_MODELS "qwen3");
    rig_commit(&rig);
    const struct seen_replica *qwen = peer_replica(&peer, QWEN);
    RUN_UNTIL(&peer, strstr(qwen->detail, "deleting the KV") != NULL);
    kv->purge_late_ms = 0;
    RUN_UNTIL(&peer, qwen->told.state == STATE(FAILED));
    ck_assert_msg(strstr(qwen->detail, "check the disk of --kv-disk") != NULL, "%s", qwen->detail);
    block_job_cancel(kv->purge);
    kv->purge = NULL;
    RUN_UNTIL(&peer, qwen->ready);
}
END_TEST

START_TEST(a_damaged_pack_that_stays_in_the_cache_does_not_serve_again)
{
    const struct seen_replica *llama = rig_serve_llama(&rig, &peer);
    rig_write_placement(&rig, NULL);
    RUN_UNTIL(&peer, !llama->listed && rig.record.replica_count == 0);
    struct path pack = damage_the_pack();
    ck_assert_int_eq(link(pack.text, "kept"), 0);
    int lock = lock_the_cache();
    rig_commit(&rig);
    await_blocked_load(LLAMA);

    ck_assert_int_eq(rename("kept", pack.text), 0);
    file_unlock(lock);
    RUN_UNTIL(&peer, llama->ready || peer.failed_loads > 0);
    ck_assert(!llama->ready);
    expect_failure("damaged");
}
END_TEST

static void set_up(void)
{
    temp_folder_enter();
    rig_start(&rig, (struct worker_options){.memory_bytes = 64 * MIB});
}

static void tear_down(void)
{
    rig_stop(&rig);
    temp_folder_leave();
}

SUITE(loading)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, a_replica_serves_while_another_loads_and_then_both_serve);
    tcase_add_loop_test(tests, a_load_is_cancelled_with_its_placement_or_its_worker, 0, 2);
    tcase_add_test(tests, a_retiring_replica_is_unloaded_only_after_its_last_request);
    tcase_add_test(tests, a_new_replica_waits_for_the_memory_of_a_retiring_one);
    tcase_add_test(tests, a_full_worker_reuses_the_slots_of_retired_replicas);
    tcase_add_test(tests, a_failed_load_says_why_and_is_tried_again);
    tcase_add_loop_test(tests, a_version_that_the_files_do_not_match_fails, 0, 4);
    tcase_add_test(tests, a_fingerprint_that_is_pinned_after_the_load_is_checked_too);
    tcase_add_test(tests, the_context_shrinks_to_what_placement_left);
    tcase_add_loop_test(tests, weights_beyond_the_budget_are_served_and_marked, 0, 2);
    tcase_add_test(tests, a_paged_step_is_given_the_time_to_read_the_weights);
    tcase_add_test(tests, a_chosen_kv_size_beyond_the_budget_fails_with_the_figures);
    tcase_add_test(tests, a_damaged_pack_fails_its_streams_over_and_is_rebuilt);
    tcase_add_test(tests, cached_blocks_do_not_outlive_a_damaged_pack);
    tcase_add_test(tests, a_stop_waits_for_a_purge);
    tcase_add_test(tests, a_load_that_waits_for_a_purge_says_so_and_fails_while_that_is_late);
    tcase_add_test(tests, a_damaged_pack_that_stays_in_the_cache_does_not_serve_again);
}
