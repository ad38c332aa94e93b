/* worker.c: joins a gRPC server, its sessions and the engine's thread. */
#include "worker/worker.h"

#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "net/worker_session.h"
#include "worker/sessions.h"

struct worker {
    struct worker_options options; /* Its strings are the three below. */
    char *id;
    char *model_folder;
    char *cache_dir;
    struct rpc_server *server;
    struct sessions sessions;
    struct error refusal; /* What a new session gets, unless the status is STATUS_OK. */
};

static void handle_session(void *context, struct rpc_call *call, const ProtobufCMessage *request)
{
    (void)request;
    struct worker *worker = context;
    if (worker->refusal.status != STATUS_OK)
        rpc_call_finish(call, &worker->refusal);
    else
        sessions_open(&worker->sessions, call);
}

static void on_loaded(void *owner, const struct model_facts *facts)
{
    struct worker *worker = owner;
    worker->sessions.facts = *facts;
    worker->refusal.status = STATUS_OK;
    rpc_server_set_serving(worker->server, true);
    worker->options.ready(worker->options.context);
}

static void on_stepped(void *owner, const struct runner_output *outputs, size_t count,
                       const struct engine_stats *stats)
{
    struct worker *worker = owner;
    sessions_report(&worker->sessions, outputs, count, stats);
}

/* To a coordinator it is UNAVAILABLE, whatever the cause: another worker could serve. */
static void on_failed(void *owner, const struct error *cause)
{
    struct worker *worker = owner;
    error_record(&worker->refusal, STATUS_UNAVAILABLE, "the worker has stopped serving: %s",
                 cause->message);
    rpc_server_set_serving(worker->server, false);
    sessions_end(&worker->sessions, &worker->refusal);
    worker->options.failed(worker->options.context, cause);
}

static enum status copy_options(struct worker *worker, const struct worker_options *options,
                                struct error *err)
{
    const char *cache_dir = options->model.cache_dir;
    worker->id = strdup(options->id);
    worker->model_folder = strdup(options->model_folder);
    worker->cache_dir = cache_dir != NULL ? strdup(cache_dir) : NULL;
    if (worker->id == NULL || worker->model_folder == NULL ||
        (cache_dir != NULL && worker->cache_dir == NULL))
        return error_no_memory(err);
    worker->options = *options;
    worker->options.id = worker->id;
    worker->options.model_folder = worker->model_folder;
    worker->options.model.cache_dir = worker->cache_dir;
    worker->options.address = NULL;
    return STATUS_OK;
}

static enum status start(struct worker *worker, struct rpc_runtime *runtime,
                         const struct worker_options *options, struct error *err)
{
    static const struct rpc_route routes[] = {{&worker_session_method, handle_session}};
    static const struct runner_callbacks callbacks = {on_loaded, on_stepped, on_failed};

    TRY(copy_options(worker, options, err));
    worker->sessions.worker_id = worker->id;
    error_record(&worker->refusal, STATUS_UNAVAILABLE, "the worker is still loading its model");
    struct rpc_server_options server_options = {
        .address = options->address,
        .routes = routes,
        .route_count = COUNT_OF(routes),
        .context = worker,
        .max_calls = WORKER_MAX_SESSIONS,
    };
    TRY(rpc_server_create(runtime, &server_options, &worker->server, err));
    return runner_create(rpc_runtime_loop(runtime), &worker->options, &callbacks, worker,
                         &worker->sessions.runner, err);
}

enum status worker_create(struct rpc_runtime *runtime, const struct worker_options *options,
                          struct worker **out, struct error *err)
{
    struct worker *worker = calloc(1, sizeof *worker);
    if (worker == NULL)
        return error_no_memory(err);
    enum status status = start(worker, runtime, options, err);
    if (status != STATUS_OK) {
        worker_destroy(worker);
        return status;
    }
    *out = worker;
    return STATUS_OK;
}

void worker_destroy(struct worker *worker)
{
    if (worker == NULL)
        return;
    rpc_server_destroy(worker->server); /* First: ending a session sends the runner cancels. */
    runner_destroy(worker->sessions.runner);
    free(worker->id);
    free(worker->model_folder);
    free(worker->cache_dir);
    free(worker);
}

const char *worker_address(const struct worker *worker)
{
    return rpc_server_address(worker->server);
}
