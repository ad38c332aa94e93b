/* serve.c: `shoal serve`: a cluster on one host, whose registry is in this process's memory. Its
 * workers, in this process or in children, are reached over loopback gRPC as in any other. */
#include "base/macros.h"
#include "cli/commands.h"
#include "cli/coordinator_part.h"
#include "cli/serve_child.h"
#include "cli/served_model_options.h"
#include "cli/supervisor.h"
#include "cli/worker_part.h"

struct node {
    struct coordinator_part coordinator; /* First, for its share of the role. */
    struct registry_store *store;
    struct worker_part worker; /* With children, only its options are used. */
    struct supervisor_options children;
    struct supervisor *supervisor;
};

static enum status start_workers(struct node *node, struct daemon *daemon, struct error *err)
{
    node->worker.options.key = node->coordinator.member->key;
    node->worker.options.host = node->coordinator.member->host;
    if (node->children.child_count == 0) {
        node->worker.options.id = "worker-0";
        node->worker.options.address = node->worker.options.data_address = SERVE_WORKER_ADDRESS;
        return worker_part_start(&node->worker, daemon, registry_store_source(node->store), err);
    }
    node->children.worker = &node->worker.options;
    node->children.store = node->store;
    node->children.started = &node->coordinator.started;
    return supervisor_start(daemon, &node->children, &node->supervisor, err);
}

static enum status start(void *self, struct daemon *daemon, struct error *err)
{
    struct node *node = self;
    TRY(registry_store_create(rpc_runtime_loop(daemon_runtime(daemon)), &node->store, err));
    struct registry_source registry = registry_store_source(node->store);
    TRY(coordinator_part_start(&node->coordinator, daemon, &registry, err));
    daemon_listening(daemon, node->coordinator.member->listening, "loading %s",
                     node->coordinator.declared->model);
    return start_workers(node, daemon, err);
}

/* A child that stalls is started again instead. */
static enum status check_alive(void *self, struct error *reason)
{
    const struct worker *worker = ((struct node *)self)->worker.worker;
    return worker == NULL ? STATUS_OK : worker_check_progress(worker, reason);
}

static void stop(void *self)
{
    struct node *node = self;
    coordinator_part_stop(&node->coordinator);
    worker_close(node->worker.worker, NULL, NULL);
    supervisor_stop(node->supervisor);
    registry_store_destroy(node->store);
}

static const struct daemon_role role = {
    .start = start,
    .check_ready = coordinator_part_check_ready,
    .check_alive = check_alive,
    .set_serving = coordinator_part_set_serving,
    .begin_drain = coordinator_part_begin_drain,
    .drained = coordinator_part_drained,
    .request_count = coordinator_part_request_count,
    .stop = stop,
};

/* A worker may be both an expert host and a rank. */
static uint32_t fewest_workers(const struct served_model_options *model)
{
    return MAX_OF(layout_options_ranks(&model->parallel), model->pool.ep);
}

/* A GPU's worker is always a child: a CUDA error ends its process, and the streams outlive that. */
static enum status share_gpus(struct invocation *call, const struct device_options *device,
                              const struct served_model_options *model,
                              struct supervisor_options *children, struct error *err)
{
    const char *plural = device->gpu_count == 1 ? "" : "s";
    if (children->child_count == 0)
        children->child_count = MAX_OF(device->gpu_count, fewest_workers(model));
    children->gpus = device->gpus;
    children->gpu_count = device->gpu_count;
    if (children->child_count <= device->gpu_count)
        return STATUS_OK;
    if (fewest_workers(model) > 1 || model->parallel.automatic)
        return usage_error(call, err,
                           "%s a GPU for each worker, since NCCL cannot put two "
                           "ranks on one, but %u workers would share %u GPU%s; %sask for fewer, or "
                           "use --device cpu",
                           model->pool.ep > 1 ? "--ep needs" : "--tp and --pp need",
                           children->child_count, device->gpu_count, plural,
                           device->device != NULL && !device->all ? "use --device cuda:all, " : "");
    log_warn("--workers %u is more than the %u GPU%s in use: workers that share one divide its "
             "memory and take turns, which is slower than one worker",
             children->child_count, device->gpu_count, plural);
    return STATUS_OK;
}

/* `ranks` are the workers of one replica, which all have the same role. */
static enum status check_enough_workers(struct invocation *call, uint32_t count, uint32_t ranks,
                                        uint32_t replicas, uint32_t prefill_count,
                                        struct error *err)
{
    if (ranks > count)
        return usage_error(call, err, "--tp and --pp make replicas of %u workers; add --workers %u",
                           ranks, ranks * MAX_OF(replicas, 1));
    if (replicas * ranks > count)
        return usage_error(call, err, "--replicas %u needs %s; add --workers %u", replicas,
                           ranks == 1 ? "as many workers" : "workers of its own for each",
                           replicas * ranks);
    if (prefill_count > 0 && prefill_count < ranks)
        return usage_error(
            call, err, "--prefill-workers %u is too few for a replica of %u workers; make it %u",
            prefill_count, ranks, ranks);
    if (prefill_count + ranks > count)
        return usage_error(
            call, err, "--prefill-workers %u leaves no %s to decode; add --workers %u",
            prefill_count, ranks == 1 ? "worker" : "whole replica", prefill_count + ranks);
    return STATUS_OK;
}

static enum status resolve_workers(struct invocation *call, struct worker_flags *flags,
                                   const struct served_model_options *model, struct node *node,
                                   struct error *err)
{
    struct worker_options *worker = &node->worker.options;
    struct supervisor_options *children = &node->children;
    const bool threads_chosen = flags->device.threads != 0;
    const uint32_t ranks = layout_options_ranks(&model->parallel), fewest = fewest_workers(model);
    const bool automatic = model->parallel.automatic;
    if (fewest > SUPERVISOR_MAX_CHILDREN)
        return usage_error(call, err, "--ep is %u, but serve has at most %d workers; use a cluster",
                           model->pool.ep, SUPERVISOR_MAX_CHILDREN);
    flags->device.auto_is_all = children->child_count > 1 || fewest > 1 || automatic;
    TRY(worker_flags_resolve(call, flags, worker, err));
    const bool on_gpus = flags->device.gpu_count > 0;
    const bool takes_every_gpu = on_gpus && (flags->device.all || automatic);
    if (children->child_count == 0 && fewest > 1 && !takes_every_gpu)
        children->child_count = fewest;
    if (on_gpus)
        TRY(share_gpus(call, &flags->device, model, children, err));
    uint32_t count = MAX_OF(children->child_count, 1);
    if (model->pool.ep > count)
        return usage_error(call, err, "--ep %u needs as many workers; make it --workers %u",
                           model->pool.ep, fewest);
    TRY(check_enough_workers(call, count, ranks, node->coordinator.declared->replicas,
                             children->prefill_count, err));
    node->coordinator.own_workers = count;
    node->coordinator.worker_in_process = children->child_count == 0;
    children->divide_threads = !threads_chosen && !on_gpus;
    worker->max_queue = node->coordinator.flags->max_queue;
    TRY(worker_flags_share_tiers(flags, count, worker, err));
    worker->serve_workers = count;
    worker->memory_is_divided = worker->memory_bytes == 0 && !on_gpus;
    if (worker->memory_is_divided)
        worker->memory_bytes = worker_default_memory(count, worker->kv_ram_bytes);
    return STATUS_OK;
}

enum status command_serve(struct invocation *call, struct error *err)
{
    worker_tune_heaps();
    struct served_model_options model = {0};
    struct listen_flags listen = LISTEN_DEFAULTS(DEFAULT_GRPC_ADDRESS, DEFAULT_HTTP_ADDRESS);
    struct worker_flags worker = WORKER_DEFAULTS;
    struct coordinator_flags coordinator = COORDINATOR_DEFAULTS;
    struct node node = {.coordinator.flags = &coordinator};
    const struct option_spec options[] = {
        MODEL_ARGUMENT(&model.model),
        {"workers", "N",
         "worker processes, which share the host or take its GPUs in turn (default: one for each "
         "device, or --tp times --pp, or --ep)",
         .integer = &node.children.child_count, .min = 1, .max = SUPERVISOR_MAX_CHILDREN},
        {"prefill-workers", "N",
         "how many of them compute prompts, and leave the rest to decode (default: each does both)",
         .integer = &node.children.prefill_count, .max = SUPERVISOR_MAX_CHILDREN - 1},
        LISTEN_OPTIONS(&listen),
        SERVED_MODEL_OPTIONS(&model),
        WORKER_OPTIONS(&worker),
        COORDINATOR_OPTIONS(&coordinator),
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));
    TRY(listen_flags_check(call, &listen, err));
    TRY(served_model_options_resolve(call, &model, err));
    struct model_spec declared = served_model_spec(&model);
    node.coordinator.declared = &declared;
    node.children.drain_timeout_s = listen.drain_timeout_s;
    TRY(resolve_workers(call, &worker, &model, &node, err));
    struct member member;
    TRY(member_resolve_standalone("coordinator-0", listen.grpc, &member, err));
    node.coordinator.member = &member;

    struct daemon_options daemon = {.http_address = listen.http,
                                    .drain_timeout_s = listen.drain_timeout_s};
    enum status status = daemon_run(&daemon, &role, &node, err);
    supervisor_destroy(node.supervisor);
    coordinator_part_destroy(&node.coordinator);
    return status;
}
