/* test_rpc_services.c: health and reflection, as a client sees them. */
#include <string.h>

#include "base/macros.h"
#include "proto/descriptor_outline.pb-c.h"
#include "proto/grpc/reflection/v1/reflection.pb-c.h"
#include "rpc_rig.h"
#include "support/suite.h"

#define HEALTH(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name
#define ASKS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define ANSWERS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name

typedef Grpc__Reflection__V1__ServerReflectionResponse reflection_response;

static struct rig rig;
static struct end client;
static struct rpc_method method;

static void call_health(const char *path, const char *service)
{
    method = (struct rpc_method){path, &grpc__health__v1__health_check_request__descriptor,
                                 &grpc__health__v1__health_check_response__descriptor, false};
    rig_call_text(&rig, &client, &method, service);
}

static void expect_health(size_t message_number, unsigned status)
{
    RUN_UNTIL(&rig, client.message_count >= message_number);
    ck_assert_uint_eq(client.message_count, message_number);
    ProtobufCMessage *message = last_message(&client, method.response);
    ck_assert_uint_eq(((Grpc__Health__V1__HealthCheckResponse *)message)->status, status);
    protobuf_c_message_free_unpacked(message, NULL);
}

START_TEST(check_follows_the_servers_state)
{
    const char *service = _i == 0 ? "" : "test.Rig";
    call_health("/grpc.health.v1.Health/Check", service);
    expect_health(1, HEALTH(NOT_SERVING));
    rig_expect_close(&rig, &client, STATUS_OK, "");
    rpc_server_set_serving(rig.server, true);
    call_health("/grpc.health.v1.Health/Check", service);
    expect_health(1, HEALTH(SERVING));
    rig_expect_close(&rig, &client, STATUS_OK, "");
}
END_TEST

START_TEST(an_unknown_service_is_not_found_and_watched_as_unknown)
{
    call_health("/grpc.health.v1.Health/Check", "test.Ri");
    rig_expect_close(&rig, &client, STATUS_NOT_FOUND, "no such service");
    call_health("/grpc.health.v1.Health/Watch", "test.Ri");
    expect_health(1, HEALTH(SERVICE_UNKNOWN));
    rpc_call_cancel(client.call);
    bytes_free(&client.received);
}
END_TEST

START_TEST(watch_reports_each_change_and_the_shutdown)
{
    call_health("/grpc.health.v1.Health/Watch", "");
    expect_health(1, HEALTH(NOT_SERVING));
    rpc_server_set_serving(rig.server, true);
    rpc_server_set_serving(rig.server, true);
    expect_health(2, HEALTH(SERVING));
    rpc_server_destroy(rig.server);
    rig.server = NULL;
    RUN_UNTIL(&rig, client.closed);
    expect_health(3, HEALTH(NOT_SERVING));
    rig_expect_close(&rig, &client, STATUS_UNAVAILABLE, "shutting down");
}
END_TEST

static void open_reflection(int version)
{
    method = (struct rpc_method){
        version == 0 ? "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
                     : "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        &grpc__reflection__v1__server_reflection_request__descriptor,
        &grpc__reflection__v1__server_reflection_response__descriptor, true};
    rig_call_text(&rig, &client, &method, NULL);
}

static void close_reflection(void)
{
    rpc_call_end_input(client.call);
    rig_expect_close(&rig, &client, STATUS_OK, "");
}

static reflection_response *ask(unsigned question, const char *text, unsigned answer)
{
    Grpc__Reflection__V1__ServerReflectionRequest request =
        GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__INIT;
    request.message_request_case = question;
    request.file_by_filename = (ProtobufCBinaryData){strlen(text), (uint8_t *)text}; /* A union. */
    size_t before = client.message_count;
    rpc_call_send(client.call, &request.base);
    RUN_UNTIL(&rig, client.message_count > before);
    reflection_response *response = (reflection_response *)last_message(&client, method.response);
    ck_assert_msg(response->message_response_case == answer, "the wrong kind of answer for '%s'",
                  text);
    ck_assert_uint_eq(response->original_request->message_request_case, question);
    return response;
}

static void expect_bytes(ProtobufCBinaryData field, const char *text)
{
    ck_assert_uint_eq(field.len, strlen(text));
    ck_assert_mem_eq(field.data, text, field.len);
}

static void expect_file(unsigned question, const char *text, const char *name)
{
    reflection_response *response = ask(question, text, ANSWERS(FILE_DESCRIPTOR_RESPONSE));
    ProtobufCBinaryData encoded = response->file_descriptor_response->file_descriptor_proto[0];
    Outline__File *file = outline__file__unpack(NULL, encoded.len, encoded.data);
    expect_bytes(file->name, name);
    outline__file__free_unpacked(file, NULL);
    protobuf_c_message_free_unpacked(&response->base, NULL);
}

START_TEST(reflection_lists_each_service_once)
{
    static const char *const names[] = {"test.Rig", "grpc.health.v1.Health",
                                        "grpc.reflection.v1.ServerReflection",
                                        "grpc.reflection.v1alpha.ServerReflection"};
    open_reflection(_i);
    reflection_response *response = ask(ASKS(LIST_SERVICES), "*", ANSWERS(LIST_SERVICES_RESPONSE));
    ck_assert_uint_eq(response->list_services_response->n_service, COUNT_OF(names));
    for (size_t i = 0; i < COUNT_OF(names); i++)
        expect_bytes(response->list_services_response->service[i]->name, names[i]);
    protobuf_c_message_free_unpacked(&response->base, NULL);
    close_reflection();
}
END_TEST

START_TEST(reflection_finds_files_by_symbol_and_by_name)
{
    const char *inference = "shoal/v1/inference.proto";
    open_reflection(_i);
    expect_file(ASKS(FILE_CONTAINING_SYMBOL), "shoal.v1.Inference", inference);
    expect_file(ASKS(FILE_CONTAINING_SYMBOL), "shoal.v1.Inference.Generate", inference);
    expect_file(ASKS(FILE_CONTAINING_SYMBOL), "shoal.v1.GenerateRequest", inference);
    expect_file(ASKS(FILE_CONTAINING_SYMBOL), "shoal.v1.FinishReason", inference);
    expect_file(ASKS(FILE_CONTAINING_SYMBOL), "grpc.reflection.v1alpha.ServerReflection",
                "grpc/reflection/v1alpha/reflection.proto");
    expect_file(ASKS(FILE_BY_FILENAME), inference, inference);
    close_reflection();
}
END_TEST

START_TEST(reflection_reports_what_it_lacks_and_goes_on)
{
    static const char *const missing[] = {"", "shoal.v1", "shoal.v1.Infer", "shoal.v1.Inferences"};
    static const unsigned questions[] = {ASKS(FILE_CONTAINING_SYMBOL), ASKS(FILE_BY_FILENAME),
                                         ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE)};
    open_reflection(1);
    for (size_t q = 0; q < COUNT_OF(questions); q++) {
        for (size_t i = 0; i < COUNT_OF(missing); i++) {
            reflection_response *response = ask(questions[q], missing[i], ANSWERS(ERROR_RESPONSE));
            ck_assert_int_eq(response->error_response->error_code, STATUS_NOT_FOUND);
            protobuf_c_message_free_unpacked(&response->base, NULL);
        }
    }
    close_reflection();
}
END_TEST

static void set_up(void)
{
    rig_start(&rig, (struct rpc_server_options){0});
}

static void tear_down(void)
{
    rig_stop(&rig);
}

SUITE(rpc_services)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, check_follows_the_servers_state, 0, 2);
    tcase_add_test(tests, an_unknown_service_is_not_found_and_watched_as_unknown);
    tcase_add_test(tests, watch_reports_each_change_and_the_shutdown);
    tcase_add_loop_test(tests, reflection_lists_each_service_once, 0, 2);
    tcase_add_loop_test(tests, reflection_finds_files_by_symbol_and_by_name, 0, 2);
    tcase_add_test(tests, reflection_reports_what_it_lacks_and_goes_on);
}
