/* test_sessions.c: what a coordinator can ask of a loaded worker, and what it gets. */
#include <math.h>

#include "support/suite.h"
#include "support/temp_folder.h"
#include "worker_rig.h"

static struct rig rig;
static struct peer peer, other;
static struct request request;

static void wait_until_idle(const struct peer *watcher)
{
    RUN_UNTIL(&rig, watcher->load.running_requests + watcher->load.waiting_requests == 0);
    ck_assert_uint_eq(watcher->load.kv_blocks_used, 0);
}

/* Leaves the request out of credit after `limit` tokens, with its blocks held. */
static void start_stalled(struct peer *owner, uint64_t handle, uint32_t limit)
{
    request_init(&request, owner, handle, 50);
    request.start.position_limit = limit;
    peer_send(owner, &request.command);
    RUN_UNTIL(&rig, owner->streams[handle].end >= limit);
    ck_assert_uint_gt(owner->load.kv_blocks_used, 0);
}

/* All that the session sent before has taken effect once this returns. */
static const struct stream *run_reference(uint64_t handle)
{
    request_init(&request, &peer, handle, 50);
    const struct stream *stream = request_run(&rig, &peer, &request);
    ck_assert_int_eq(stream->finish, FINISH(LENGTH));
    ck_assert_uint_eq(stream->end, 50);
    return stream;
}

START_TEST(the_hello_describes_the_model)
{
    ck_assert_str_eq((const char *)peer.hello.worker_id.data, "w1");
    ck_assert_uint_eq(strspn((const char *)peer.hello.fingerprint.data, "0123456789abcdef"), 64);
    ck_assert_int_eq(strncmp((const char *)peer.hello.numerics_class.data, "cpu", 3), 0);
    ck_assert_uint_eq(peer.hello.vocab_size, 265);
    ck_assert_uint_eq(peer.hello.max_context, 4096);
    ck_assert_uint_eq(peer.hello.max_batch, 2);
    ck_assert_uint_eq(peer.hello.kv_blocks, 2 * 4096 / 32);
    ck_assert_uint_gt(peer.hello.weight_bytes, 0);
}
END_TEST

START_TEST(a_request_goes_only_as_far_as_its_credit)
{
    start_stalled(&peer, 0, 3);
    peer_credit(&peer, 0, 1, 2);  /* Lower. */
    peer_credit(&peer, 0, 2, 40); /* For another epoch. */
    peer_credit(&peer, 7, 1, 40); /* For nothing. */
    const struct stream *reference = run_reference(1);
    ck_assert_uint_eq(peer.streams[0].end, 3);

    peer_credit(&peer, 0, 1, 10);
    run_reference(2);
    ck_assert_uint_eq(peer.streams[0].end, 10);
    peer_credit(&peer, 0, 1, UINT32_MAX);
    RUN_UNTIL(&rig, peer.streams[0].finish != FINISH(NONE));
    ck_assert_mem_eq(peer.streams[0].tokens, reference->tokens, sizeof reference->tokens);
    ck_assert_mem_eq(peer.streams[0].digest, reference->digest, sizeof reference->digest);
    wait_until_idle(&peer);
    ck_assert_uint_eq(peer.load.generated_tokens, 150);
}
END_TEST

START_TEST(cancel_frees_running_and_waiting_requests)
{
    for (uint64_t handle = 0; handle < 4; handle++) {
        request_init(&request, &peer, handle, RIG_MAX_TOKENS);
        request.start.position_limit = RIG_MAX_TOKENS - 1;
        peer_send(&peer, &request.command);
    }
    peer_cancel(&peer, 0, 2); /* For another epoch. */
    RUN_UNTIL(&rig, peer.load.running_requests == 2 && peer.load.waiting_requests == 2);
    for (uint64_t handle = 0; handle < 4; handle++)
        peer_cancel(&peer, handle, 1);
    wait_until_idle(&peer);
    for (uint64_t handle = 0; handle < 4; handle++)
        ck_assert_int_eq(peer.streams[handle].finish, FINISH(NONE));
}
END_TEST

START_TEST(the_end_of_a_session_cancels_its_requests_and_no_others)
{
    peer_open(&rig, &other);
    start_stalled(&peer, 0, 3);
    start_stalled(&other, 0, 3); /* A handle is its session's own. */
    RUN_UNTIL(&rig, peer.load.running_requests == 2);
    if (_i == 0) {
        rpc_call_cancel(other.call);
    } else {
        rpc_call_end_input(other.call);
        peer_expect_close(&rig, &other, STATUS_OK, "");
    }
    RUN_UNTIL(&rig, peer.load.running_requests == 1);
    peer_credit(&peer, 0, 1, 50);
    RUN_UNTIL(&rig, peer.streams[0].finish == FINISH(LENGTH));
    wait_until_idle(&peer);
}
END_TEST

START_TEST(a_new_epoch_resumes_with_the_same_tokens_and_digest)
{
    const struct stream *reference = run_reference(1);
    start_stalled(&peer, 0, 20);
    static struct stream before;
    before = peer.streams[0];
    request.command.epoch = 2;
    request.record.n_output_ids = before.end;
    request.record.output_ids = before.tokens;
    request.record.digest = (ProtobufCBinaryData){sizeof before.digest, before.digest};
    request.start.position_limit = 21;
    peer_send(&peer, &request.command);
    run_reference(2);
    ck_assert_uint_eq(peer.streams[0].end, 21);
    peer_credit(&peer, 0, 2, 50);
    RUN_UNTIL(&rig, peer.streams[0].finish == FINISH(LENGTH));
    ck_assert_mem_eq(peer.streams[0].tokens + 20, reference->tokens + 20, 30 * sizeof(uint32_t));
    ck_assert_mem_eq(peer.streams[0].digest, reference->digest, sizeof reference->digest);
    wait_until_idle(&peer);
}
END_TEST

START_TEST(a_coordinator_that_pauses_loses_nothing)
{
    peer_open(&rig, &other);
    rpc_call_pause(peer.call, true);
    for (uint64_t handle = 0; handle < 2; handle++) {
        request_init(&request, &peer, handle, 500);
        request.parameters.top_logprobs = 20;
        peer_send(&peer, &request.command);
    }
    RUN_UNTIL(&rig, other.load.generated_tokens == 1000);
    ck_assert_uint_eq(peer.streams[0].end, 0);
    rpc_call_pause(peer.call, false);
    RUN_UNTIL(&rig, peer.streams[0].end == 500 && peer.streams[1].end == 500);
}
END_TEST

START_TEST(parameters_reach_the_engine_and_results_come_back)
{
    const struct stream *first = run_reference(0);
    ck_assert_uint_eq(first->cached_tokens, 0);
    ck_assert_uint_eq(run_reference(1)->cached_tokens, 32);

    request_init(&request, &peer, 2, 1);
    request.parameters.cache_salt = (ProtobufCBinaryData){1, (uint8_t *)"\0"};
    request.parameters.top_logprobs = 3;
    const struct stream *salted = request_run(&rig, &peer, &request);
    ck_assert_uint_eq(salted->cached_tokens, 0);
    ck_assert_uint_eq(salted->top_count, 3);
    ck_assert_uint_eq(salted->top_id, first->tokens[0]);
    ck_assert_float_lt(salted->logprob, 0);

    uint32_t favoured = first->tokens[0] ^ 1;
    float bias = 100;
    request_init(&request, &peer, 3, 50);
    request.parameters.n_bias_ids = request.parameters.n_bias_values = 1;
    request.parameters.bias_ids = request.parameters.stop_ids = &favoured;
    request.parameters.bias_values = &bias;
    request.parameters.n_stop_ids = 1;
    const struct stream *biased = request_run(&rig, &peer, &request);
    ck_assert_int_eq(biased->finish, FINISH(STOP));
    ck_assert_uint_eq(biased->end, 1);

    for (uint64_t handle = 4; handle < 7; handle++) {
        request_init(&request, &peer, handle, 20);
        request.parameters.temperature = 2;
        request.record.seed = handle / 2;
        request_run(&rig, &peer, &request);
    }
    ck_assert_mem_eq(peer.streams[4].digest, peer.streams[5].digest, sizeof first->digest);
    ck_assert_mem_ne(peer.streams[4].digest, peer.streams[6].digest, sizeof first->digest);
}
END_TEST

/* Sends the request, and then makes a fresh one under the next epoch. */
static void expect_refusal(enum status status, const char *phrase)
{
    const struct stream *stream = request_run(&rig, &peer, &request);
    assert_fails(stream->failure.status, status, stream->failure, phrase);
    request_init(&request, &peer, 1, 5);
    request.command.epoch = stream->epoch + 1;
}

START_TEST(a_bad_record_fails_only_its_own_request)
{
    start_stalled(&peer, 0, 3);
    request_init(&request, &peer, 1, 5);
    request.start.record = NULL;
    expect_refusal(STATUS_INVALID, "no record");
    request.record.parameters = NULL;
    expect_refusal(STATUS_INVALID, "no parameters");
    request.record.version = 2;
    expect_refusal(STATUS_PRECONDITION, "version 2");
    request.record.fingerprint.len--;
    expect_refusal(STATUS_PRECONDITION, "fingerprint");
    request.record.numerics_class.len = 0;
    expect_refusal(STATUS_PRECONDITION, "numerics class");
    request.parameters.n_bias_ids = 2;
    request.parameters.bias_ids = request.prompt;
    expect_refusal(STATUS_INVALID, "2 bias ids but 0");
    request.record.digest = peer.hello.fingerprint;
    expect_refusal(STATUS_INVALID, "digest has 64 bytes");
    request.prompt[7] = 265;
    expect_refusal(STATUS_INVALID, "265");
    request.record.n_prompt_ids = 0;
    expect_refusal(STATUS_INVALID, "empty");
    request.parameters.temperature = NAN;
    expect_refusal(STATUS_INVALID, "temperature");

    peer_credit(&peer, 0, 1, 50);
    RUN_UNTIL(&rig, peer.streams[0].finish == FINISH(LENGTH));
    wait_until_idle(&peer);
}
END_TEST

START_TEST(a_breach_of_protocol_ends_only_that_session)
{
    peer_connect(&rig, &other);
    peer_cancel(&other, 0, 1);
    peer_expect_close(&rig, &other, STATUS_INVALID, "begin with a hello");

    peer_connect(&rig, &other);
    peer_greet(&other, 99);
    peer_expect_close(&rig, &other, STATUS_PRECONDITION, "protocol 99");

    peer_open(&rig, &other);
    start_stalled(&other, 0, 3);
    peer_send(&other, &request.command);
    peer_expect_close(&rig, &other, STATUS_INVALID, "while it runs with epoch 1");

    run_reference(0);
    wait_until_idle(&peer);
}
END_TEST

START_TEST(destroying_a_busy_worker_tells_its_sessions)
{
    request_init(&request, &peer, 0, RIG_MAX_TOKENS);
    peer_send(&peer, &request.command);
    RUN_UNTIL(&rig, peer.streams[0].end > 0);
    worker_destroy(rig.worker);
    rig.worker = NULL;
    peer_expect_close(&rig, &peer, STATUS_UNAVAILABLE, "shutting down");
}
END_TEST

static void set_up(void)
{
    temp_folder_enter();
    rig_start(&rig, (struct worker_options){.max_batch = 2});
    rig_wait_ready(&rig);
    peer_open(&rig, &peer);
}

static void tear_down(void)
{
    rig_stop(&rig);
    temp_folder_leave();
}

SUITE(sessions)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, the_hello_describes_the_model);
    tcase_add_test(tests, a_request_goes_only_as_far_as_its_credit);
    tcase_add_test(tests, cancel_frees_running_and_waiting_requests);
    tcase_add_loop_test(tests, the_end_of_a_session_cancels_its_requests_and_no_others, 0, 2);
    tcase_add_test(tests, a_new_epoch_resumes_with_the_same_tokens_and_digest);
    tcase_add_test(tests, a_coordinator_that_pauses_loses_nothing);
    tcase_add_test(tests, parameters_reach_the_engine_and_results_come_back);
    tcase_add_test(tests, a_bad_record_fails_only_its_own_request);
    tcase_add_test(tests, a_breach_of_protocol_ends_only_that_session);
    tcase_add_test(tests, destroying_a_busy_worker_tells_its_sessions);
}
