/* test_hub.c: cancelling a download, which no command can time. tests/cli has the rest. */
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "net/hub.h"
#include "support/suite.h"
#include "support/temp_folder.h"

struct silent_hub {
    int listener, connection;
    atomic_bool cancel;
};

static void *cancel_once_connected(void *context)
{
    struct silent_hub *hub = context;
    hub->connection = accept(hub->listener, NULL, NULL);
    atomic_store(&hub->cancel, true);
    return NULL;
}

START_TEST(cancel_ends_a_request_that_gets_no_answer)
{
    struct silent_hub hub = {.listener = socket(AF_INET, SOCK_STREAM, 0)};
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    ck_assert(bind(hub.listener, (struct sockaddr *)&address, size) == 0 &&
              listen(hub.listener, 1) == 0 &&
              getsockname(hub.listener, (struct sockaddr *)&address, &size) == 0);
    char endpoint[32];
    snprintf(endpoint, sizeof endpoint, "http://127.0.0.1:%d", ntohs(address.sin_port));
    clearenv();
    setenv("HF_ENDPOINT", endpoint, 1);
    setenv("HF_HOME", ".", 1);
    setenv("HF_HUB_ETAG_TIMEOUT", "3600", 1);

    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, cancel_once_connected, &hub), 0);
    struct hub_request request = {"acme/tiny", HUB_FILES_ALL, .cancel = &hub.cancel};
    struct path folder;
    struct error err;
    assert_fails(hub_resolve(&request, &folder, &err), STATUS_CANCELLED, err, "cancelled");
    pthread_join(thread, NULL);
    close(hub.connection);
    close(hub.listener);
}
END_TEST

SUITE(hub)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_test(tests, cancel_ends_a_request_that_gets_no_answer);
}
