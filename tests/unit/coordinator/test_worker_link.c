/* test_worker_link.c: a coordinator against a worker that the test scripts, over real gRPC. */
#include <string.h>

#include "base/log.h"
#include "base/macros.h"
#include "coordinator/coordinator.h"
#include "coordinator/wire.h"
#include "fixture.h"
#include "net/rpc_server.h"
#include "proto/shoal/internal/worker.pb-c.h"
#include "support/suite.h"

static struct rig {
    struct fixture fixture;
    uv_loop_t loop;
    struct rpc_runtime *runtime;
    struct rpc_server *worker;
    struct coordinator *coordinator;
    struct rpc_call *session;
    uint32_t protocol_version, hellos, starts, cancels, chunks;
    uint64_t handle;
    struct error failure;
} rig;

#define RUN_UNTIL(condition) \
    while (!(condition))     \
    uv_run(&rig.loop, UV_RUN_ONCE)

static void send_hello(void)
{
    Shoal__Internal__WorkerHello hello = SHOAL__INTERNAL__WORKER_HELLO__INIT;
    hello.protocol_version = rig.protocol_version;
    hello.worker_id = hello.fingerprint = hello.numerics_class = wire_string("scripted");
    hello.max_context = FIXTURE_CONTEXT;
    hello.vocab_size = FIXTURE_VOCAB_SIZE;
    hello.max_batch = 1;
    Shoal__Internal__WorkerMessage message = SHOAL__INTERNAL__WORKER_MESSAGE__INIT;
    message.hello = &hello;
    rpc_call_send(rig.session, &message.base);
    rig.hellos++;
}

static void send_output(Shoal__Internal__RequestOutput *output)
{
    Shoal__Internal__WorkerMessage message = SHOAL__INTERNAL__WORKER_MESSAGE__INIT;
    message.n_outputs = 1;
    message.outputs = &output;
    rpc_call_send(rig.session, &message.base);
}

static void on_command(void *owner, const ProtobufCMessage *base)
{
    (void)owner;
    const Shoal__Internal__CoordinatorMessage *message = (const void *)base;
    if (message->hello != NULL)
        send_hello();
    for (size_t i = 0; i < message->n_commands; i++) {
        const Shoal__Internal__Command *command = message->commands[i];
        rig.handle = command->handle;
        rig.starts += command->action_case == SHOAL__INTERNAL__COMMAND__ACTION_START;
        rig.cancels += command->action_case == SHOAL__INTERNAL__COMMAND__ACTION_CANCEL;
    }
}

static void on_session_closed(void *owner, const struct error *result)
{
    (void)owner;
    (void)result;
    rig.session = NULL;
}

static void on_session(void *context, struct rpc_call *call, const ProtobufCMessage *request)
{
    static const struct rpc_callbacks callbacks = {.message = on_command,
                                                   .closed = on_session_closed};
    (void)request;
    rig.session = call;
    rpc_call_adopt(call, &callbacks, context);
}

static void on_changed(void *context)
{
    (void)context;
}

static void setup(void)
{
    static const struct rpc_method method = {
        "/shoal.internal.Worker/Session", &shoal__internal__coordinator_message__descriptor,
        &shoal__internal__worker_message__descriptor, .client_streams = true};
    static const struct rpc_route route = {&method, on_session};
    struct rpc_server_options server = {
        .address = "127.0.0.1:0", .routes = &route, .route_count = 1};
    struct coordinator_options options = {.max_queue = 1, .readiness_changed = on_changed};
    struct error err;
    log_set_level(LOG_LEVEL_ERROR);
    rig = (struct rig){.protocol_version = SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL};
    fixture_open(&rig.fixture);
    ck_assert_int_eq(uv_loop_init(&rig.loop), 0);
    assert_ok(rpc_runtime_create(&rig.loop, &rig.runtime, &err), err);
    assert_ok(rpc_server_create(rig.runtime, &server, &rig.worker, &err), err);
    assert_ok(coordinator_create(rig.runtime, &options, &rig.coordinator, &err), err);
    assert_ok(coordinator_serve(rig.coordinator, "tiny", rig.fixture.tokenizer, &rig.fixture.config,
                                rpc_server_address(rig.worker), &err),
              err);
}

static void teardown(void)
{
    coordinator_stop(rig.coordinator);
    rpc_server_destroy(rig.worker);
    rpc_runtime_destroy(rig.runtime);
    uv_run(&rig.loop, UV_RUN_DEFAULT);
    ck_assert_int_eq(uv_loop_close(&rig.loop), 0);
    coordinator_destroy(rig.coordinator);
    fixture_close(&rig.fixture);
}

static bool is_ready(void)
{
    struct error err;
    return coordinator_check_ready(rig.coordinator, &err) == STATUS_OK;
}

static bool on_chunk(void *owner, const struct served_model *model,
                     const struct request_record *record, const struct generation_chunk *chunk)
{
    (void)owner;
    (void)model;
    (void)record;
    (void)chunk;
    rig.chunks++;
    return true;
}

static void on_failed(void *owner, const struct error *cause)
{
    (void)owner;
    rig.failure = *cause;
}

static enum status submit(struct client_text prompt, struct request **out, struct error *err)
{
    static const struct reader reader = {.chunk = on_chunk, .failed = on_failed};
    struct request_spec spec = {.prompt = prompt};
    return coordinator_generate(rig.coordinator, &spec, &reader, NULL, out, err);
}

static struct request *start_request(void)
{
    struct request *request = NULL;
    struct error err;
    uint32_t starts = rig.starts;
    RUN_UNTIL(is_ready());
    assert_ok(submit((struct client_text){"hi", 2}, &request, &err), err);
    RUN_UNTIL(rig.starts > starts);
    return request;
}

START_TEST(lost_worker_fails_its_requests_until_it_returns)
{
    struct request *request = start_request();
    rpc_call_fail(rig.session, STATUS_INTERNAL, "out of order");
    RUN_UNTIL(rig.failure.status != STATUS_OK);
    ck_assert_int_eq(rig.failure.status, STATUS_UNAVAILABLE);
    ck_assert_str_eq(rig.failure.message, "the worker was lost (out of order); retry");
    ck_assert_uint_eq(coordinator_request_count(rig.coordinator), 0);
    struct error err;
    ck_assert_int_eq(submit((struct client_text){"hi", 2}, &request, &err), STATUS_UNAVAILABLE);
    start_request();
    ck_assert_uint_eq(rig.hellos, 2);
}
END_TEST

START_TEST(worker_of_another_protocol_is_not_used)
{
    rig.protocol_version++;
    RUN_UNTIL(rig.hellos == 1 && rig.session == NULL);
    ck_assert(!is_ready());
}
END_TEST

START_TEST(late_output_of_a_cancelled_request_reaches_no_other)
{
    request_cancel(start_request(), STATUS_CANCELLED);
    RUN_UNTIL(rig.cancels == 1);
    Shoal__Internal__RequestOutput output = SHOAL__INTERNAL__REQUEST_OUTPUT__INIT;
    output.handle = rig.handle;
    output.epoch = 1;
    output.finish = SHOAL__INTERNAL__FINISH__FINISH_LENGTH;
    start_request();
    send_output(&output);

    output.handle = rig.handle;
    output.finish = SHOAL__INTERNAL__FINISH__FINISH_ERROR;
    output.error_status = STATUS_CORRUPT;
    output.error_message = wire_string("bad logits");
    send_output(&output);
    RUN_UNTIL(coordinator_request_count(rig.coordinator) == 0);
    ck_assert_uint_eq(rig.chunks, 0);
    ck_assert_int_eq(rig.failure.status, STATUS_CORRUPT);
    ck_assert_str_eq(rig.failure.message, "bad logits");
    ck_assert(is_ready());
}
END_TEST

START_TEST(request_cancelled_while_tokenizing_never_starts)
{
    static char prompt[3000];
    for (size_t i = 0; i < sizeof prompt; i++)
        prompt[i] = "<|end|>"[i % 7];
    struct request *request = NULL;
    struct error err;
    RUN_UNTIL(is_ready());
    assert_ok(submit((struct client_text){prompt, sizeof prompt}, &request, &err), err);
    request_cancel(request, STATUS_CANCELLED);
    start_request();
    ck_assert_uint_eq(rig.starts, 1);
    ck_assert_uint_eq(rig.cancels, 0);
}
END_TEST

SUITE(worker_link)
{
    tcase_add_checked_fixture(tests, setup, teardown);
    tcase_add_test(tests, lost_worker_fails_its_requests_until_it_returns);
    tcase_add_test(tests, worker_of_another_protocol_is_not_used);
    tcase_add_test(tests, late_output_of_a_cancelled_request_reaches_no_other);
    tcase_add_test(tests, request_cancelled_while_tokenizing_never_starts);
}
