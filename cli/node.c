/* node.c: the life of `shoal serve`.
 *
 * Ports and signals come first, so that they work during a download. Then the files are found,
 * the worker loads the weights while another thread loads the tokenizer, and the coordinator
 * connects to the worker over loopback gRPC, as it would in a cluster. */
#include "cli/node.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/log.h"
#include "base/macros.h"
#include "coordinator/grpc_front.h"
#include "coordinator/http_front.h"
#include "net/hub.h"

enum {
    SPARE_CALLS = 4096, /* For calls that hold no request: Tokenize, unread endings. */
    DRAIN_CHECK_MS = 20,
};

static const int stop_signals[] = {SIGINT, SIGTERM};

enum phase {
    PHASE_LOADING,
    PHASE_SERVING,
    PHASE_DRAINING,
    PHASE_STOPPED
};

struct node {
    const struct node_options *options;
    enum phase phase;
    struct error result;

    uv_loop_t loop;
    uv_signal_t signals[COUNT_OF(stop_signals)];
    uv_timer_t drain_timer;
    uint64_t drain_deadline_ms;
    struct rpc_runtime *runtime;
    struct coordinator *coordinator;
    struct rpc_server *grpc;
    struct http_server *http;
    struct worker *worker;
    bool worker_ready, text_ready;

    /* While the job runs, the members after `cancel` are its alone. */
    uv_work_t job;
    atomic_bool cancel;
    struct error job_result;
    struct path folder;
    struct model_config config;
    struct tokenizer *tokenizer;
};

/* Closes everything, so that the loop returns. Not for the coordinator's own callback. */
static void node_stop(struct node *node)
{
    if (node->phase == PHASE_STOPPED)
        return;
    node->phase = PHASE_STOPPED;
    atomic_store(&node->cancel, true);
    /* From here a signal has its default effect, so nothing below can trap an operator. */
    for (size_t i = 0; i < COUNT_OF(node->signals); i++)
        uv_close((uv_handle_t *)&node->signals[i], NULL);
    uv_close((uv_handle_t *)&node->drain_timer, NULL);
    coordinator_stop(node->coordinator);
    rpc_server_destroy(node->grpc);
    http_server_destroy(node->http);
    worker_destroy(node->worker);
    rpc_runtime_destroy(node->runtime);
}

static void node_fail(void *context, const struct error *cause)
{
    struct node *node = context;
    if (node->phase != PHASE_STOPPED)
        node->result = *cause;
    node_stop(node);
}

static void stop_now(struct node *node)
{
    uint32_t unfinished = coordinator_request_count(node->coordinator);
    if (unfinished > 0)
        log_warn("stopping now; unfinished requests: %u", unfinished);
    node_stop(node);
}

/* It waits for calls, not requests: a slow client may still be reading a finished answer. */
static void check_drained(uv_timer_t *timer)
{
    struct node *node = timer->loop->data;
    if (rpc_server_call_count(node->grpc) == 0 || uv_now(timer->loop) >= node->drain_deadline_ms)
        stop_now(node);
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct node *node = handle->loop->data;
    const char *name = number == SIGINT ? "SIGINT" : "SIGTERM";
    uint32_t calls = rpc_server_call_count(node->grpc);
    if (node->phase != PHASE_SERVING || calls == 0) {
        log_info("%s: stopping", name);
        stop_now(node);
        return;
    }
    uint32_t timeout_s = node->options->drain_timeout_s;
    node->phase = PHASE_DRAINING;
    node->drain_deadline_ms = uv_now(handle->loop) + timeout_s * UINT64_C(1000);
    (void)uv_timer_start(&node->drain_timer, check_drained, 0, DRAIN_CHECK_MS);
    coordinator_drain(node->coordinator);
    log_info("%s: waiting up to %u s for open calls (%u); signal again to stop at once", name,
             timeout_s, calls);
}

static void on_readiness_changed(void *context)
{
    struct node *node = context;
    struct error reason;
    bool ready = coordinator_check_ready(node->coordinator, &reason) == STATUS_OK;
    rpc_server_set_serving(node->grpc, ready);
    if (node->phase == PHASE_LOADING && ready) {
        node->phase = PHASE_SERVING;
        fprintf(stderr, "ready grpc=%s http=%s\n", rpc_server_address(node->grpc),
                http_server_address(node->http));
    }
}

static void serve_once_loaded(struct node *node)
{
    struct error err;
    if (node->worker_ready && node->text_ready &&
        coordinator_serve(node->coordinator, node->options->name, node->tokenizer, &node->config,
                          worker_address(node->worker), &err) != STATUS_OK)
        node_fail(node, &err);
}

static void on_worker_ready(void *context)
{
    struct node *node = context;
    node->worker_ready = true;
    serve_once_loaded(node);
}

/* Whether to go on after the job. */
static bool job_succeeded(struct node *node)
{
    if (node->job_result.status != STATUS_OK)
        node_fail(node, &node->job_result);
    return node->phase != PHASE_STOPPED;
}

static void load_tokenizer(uv_work_t *job)
{
    struct node *node = CONTAINER_OF(job, struct node, job);
    node->job_result.status =
        tokenizer_load(node->folder.text, &node->tokenizer, &node->job_result);
}

static void on_tokenizer_loaded(uv_work_t *job, int uv_status)
{
    (void)uv_status; /* Only uv_cancel() sets it. */
    struct node *node = CONTAINER_OF(job, struct node, job);
    node->text_ready = true;
    if (job_succeeded(node))
        serve_once_loaded(node);
}

static enum status fetch_and_read_config(struct node *node, enum hub_files files, struct error *err)
{
    struct hub_request request = {
        .model = node->options->model,
        .files = files,
        .cancel = &node->cancel,
    };
    TRY(hub_resolve(&request, &node->folder, err));
    return model_config_read(node->folder.text, &node->config, err);
}

/* The small files come first, so that an unsupported model is refused before its weights move. */
static void find_files(uv_work_t *job)
{
    struct node *node = CONTAINER_OF(job, struct node, job);
    struct error *err = &node->job_result;
    err->status = fetch_and_read_config(node, HUB_FILES_TEXT, err);
    if (err->status == STATUS_OK)
        err->status = fetch_and_read_config(node, HUB_FILES_ALL, err);
}

static void on_files_found(uv_work_t *job, int uv_status)
{
    (void)uv_status;
    struct node *node = CONTAINER_OF(job, struct node, job);
    if (!job_succeeded(node))
        return;
    struct worker_options options = node->options->worker;
    options.id = "worker-0";
    options.address = "127.0.0.1:0";
    options.model_folder = node->folder.text;
    options.max_queue = node->options->max_queue;
    options.ready = on_worker_ready;
    options.failed = node_fail;
    options.context = node;
    struct error err;
    if (worker_create(node->runtime, &options, &node->worker, &err) != STATUS_OK)
        node_fail(node, &err);
    else
        (void)uv_queue_work(&node->loop, &node->job, load_tokenizer, on_tokenizer_loaded);
}

static enum status node_start(struct node *node, struct error *err)
{
    const struct node_options *options = node->options;
    struct coordinator_options coordinator_options = {
        .max_queue = options->max_queue,
        .reader_timeout_ms = options->reader_timeout_s * UINT64_C(1000),
        .readiness_changed = on_readiness_changed,
        .context = node,
    };
    uint32_t max_calls = options->worker.max_batch + options->max_queue + SPARE_CALLS;
    TRY(rpc_runtime_create(&node->loop, &node->runtime, err));
    TRY(coordinator_create(node->runtime, &coordinator_options, &node->coordinator, err));
    if (grpc_front_listen(node->runtime, options->grpc_address, max_calls, node->coordinator,
                          &node->grpc, err) != STATUS_OK)
        return error_prefix(err, "--grpc");
    if (http_front_listen(&node->loop, options->http_address, node->coordinator, &node->http,
                          err) != STATUS_OK)
        return error_prefix(err, "--http");
    log_info("listening for gRPC on %s and HTTP on %s; loading %s", rpc_server_address(node->grpc),
             http_server_address(node->http), options->model);
    (void)uv_queue_work(&node->loop, &node->job, find_files, on_files_found);
    return STATUS_OK;
}

enum status node_run(const struct node_options *options, struct error *err)
{
    struct node node = {.options = options};
    int failure = uv_loop_init(&node.loop);
    if (failure != 0)
        return error_errno(err, -failure, "cannot create the event loop");
    node.loop.data = &node;
    (void)uv_timer_init(&node.loop, &node.drain_timer);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        (void)uv_signal_init(&node.loop, &node.signals[i]); /* The loop already has its pipe. */
        (void)uv_signal_start(&node.signals[i], on_signal, stop_signals[i]);
    }
    if (node_start(&node, err) != STATUS_OK)
        node_fail(&node, err);

    (void)uv_run(&node.loop, UV_RUN_DEFAULT);
    (void)uv_loop_close(&node.loop);
    coordinator_destroy(node.coordinator);
    tokenizer_destroy(node.tokenizer);
    *err = node.result;
    return err->status;
}
