/* test_http_server.c: the HTTP server, through plain sockets. */
#include <arpa/inet.h>
#include <poll.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/macros.h"
#include "net/address.h"
#include "net/http_server.h"
#include "support/suite.h"

#define GET_HELLO "GET /hello HTTP/1.1\r\nHost: a\r\n\r\n"

static uv_loop_t loop;
static struct http_server *server;
static char reply[4096];
static int hello_count;

static void handle_hello(void *context, struct http_request *request)
{
    ++*(int *)context;
    http_respond(request, 200, "text/plain", "hello\n", 6);
}

static void start(struct http_server_options options)
{
    static const struct http_route routes[] = {{"GET", "/hello", handle_hello},
                                               {"PUT", "/hello", handle_hello}};
    options.address = "127.0.0.1:0";
    options.routes = routes;
    options.route_count = COUNT_OF(routes);
    options.context = &hello_count;
    struct error err;
    ck_assert_int_eq(uv_loop_init(&loop), 0);
    assert_ok(http_server_create(&loop, &options, &server, &err), err);
}

static void stop(void)
{
    http_server_destroy(server);
    uv_run(&loop, UV_RUN_DEFAULT);
    ck_assert_int_eq(uv_loop_close(&loop), 0);
}

static int connect_client(void)
{
    struct address address;
    struct error err;
    assert_ok(address_parse(http_server_address(server), &address, &err), err);
    struct sockaddr_in peer = {.sin_family = AF_INET,
                               .sin_port = htons(address.port),
                               .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int client = socket(AF_INET, SOCK_STREAM, 0);
    ck_assert_int_eq(connect(client, (struct sockaddr *)&peer, sizeof peer), 0);
    return client;
}

static void send_all(int client, const char *text)
{
    ck_assert_int_eq(send(client, text, strlen(text), MSG_NOSIGNAL), (ssize_t)strlen(text));
}

/* Runs the server for a moment, and says whether the client has something to read. */
static bool turn(int client)
{
    uv_run(&loop, UV_RUN_NOWAIT);
    return poll(&(struct pollfd){.fd = client, .events = POLLIN}, 1, 2) == 1;
}

/* Reads until the reply holds `ending`, or with NULL until the server hangs up. */
static void read_reply(int client, const char *ending)
{
    size_t size = 0;
    reply[0] = '\0';
    while (ending == NULL || strstr(reply, ending) == NULL) {
        if (!turn(client))
            continue;
        ssize_t got = recv(client, reply + size, sizeof reply - size - 1, 0);
        if (got <= 0) {
            ck_assert_msg(ending == NULL, "the server hung up after: %s", reply);
            return;
        }
        size += (size_t)got;
        reply[size] = '\0';
    }
}

static void exchange(int client, const char *request, const char *status, const char *ending)
{
    send_all(client, request);
    read_reply(client, ending);
    ck_assert_msg(strncmp(reply + strlen("HTTP/1.1 "), status, 3) == 0, "%s", reply);
}

START_TEST(one_connection_serves_routes_and_refusals)
{
    start((struct http_server_options){0});
    int client = connect_client();
    exchange(client, "GET /hello?x=1 HTTP/1.1\r\nHost: a\r\n\r\n", "200", "\r\n\r\nhello\n");
    ck_assert_ptr_nonnull(strstr(reply, "Content-Type: text/plain\r\n"));
    exchange(client, "HEAD /hello HTTP/1.1\r\nHost: a\r\n\r\n", "200", "\r\n\r\n");
    ck_assert_ptr_null(strstr(reply, "hello"));
    exchange(client, "GET /hello/ HTTP/1.1\r\nHost: a\r\n\r\n", "404", "no such path\n");
    exchange(client, "POST /hello HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabc", "405",
             "that method\n");
    ck_assert_ptr_nonnull(strstr(reply, "Allow: GET, HEAD, PUT\r\n"));
    ck_assert_int_eq(hello_count, 2);
    stop(); /* With the connection still open. */
    close(client);
}
END_TEST

START_TEST(a_request_that_is_not_http_costs_only_its_connection)
{
    start((struct http_server_options){0});
    int bad = connect_client();
    send_all(bad, "nonsense\r\n\r\n");
    read_reply(bad, NULL);
    int good = connect_client();
    exchange(good, GET_HELLO, "200", "hello\n");
    close(bad);
    close(good);
    stop();
}
END_TEST

START_TEST(a_connection_over_the_limit_waits_for_a_place)
{
    start((struct http_server_options){.max_connections = 1, .idle_timeout_s = 3600});
    int first = connect_client();
    exchange(first, GET_HELLO, "200", "hello\n");
    int second = connect_client();
    send_all(second, GET_HELLO);
    for (int i = 0; i < 5; i++)
        exchange(first, GET_HELLO, "200", "hello\n");
    ck_assert(!turn(second));
    close(first);
    read_reply(second, "hello\n");
    close(second);
    stop();
}
END_TEST

START_TEST(silent_and_trickling_connections_are_closed)
{
    start((struct http_server_options){.idle_timeout_s = 1});
    int silent = connect_client();
    int trickling = connect_client();
    send_all(trickling, "GET /hello HTTP/1.1\r\nLong: ");
    while (!turn(trickling))
        (void)send(trickling, "a", 1, MSG_NOSIGNAL);
    read_reply(trickling, NULL);
    ck_assert_str_eq(reply, "");
    read_reply(silent, NULL);
    close(silent);
    close(trickling);
    stop();
}
END_TEST

START_TEST(a_port_in_use_is_named)
{
    start((struct http_server_options){0});
    struct http_server_options options = {.address = http_server_address(server)};
    struct http_server *second;
    struct error err;
    ck_assert_int_eq(http_server_create(&loop, &options, &second, &err), STATUS_UNAVAILABLE);
    ck_assert_ptr_nonnull(strstr(err.message, options.address));
    ck_assert_ptr_nonnull(strstr(err.message, "already in use"));
    stop();
}
END_TEST

SUITE(http_server)
{
    tcase_add_test(tests, one_connection_serves_routes_and_refusals);
    tcase_add_test(tests, a_request_that_is_not_http_costs_only_its_connection);
    tcase_add_test(tests, a_connection_over_the_limit_waits_for_a_place);
    tcase_add_test(tests, silent_and_trickling_connections_are_closed);
    tcase_add_test(tests, a_port_in_use_is_named);
}
