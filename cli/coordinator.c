/* coordinator.c: `shoal coordinator`: a coordinator whose registry is in etcd. */
#include "base/macros.h"
#include "cli/commands.h"
#include "cli/coordinator_part.h"
#include "cli/served_model_options.h"

struct coordinator_daemon {
    struct coordinator_part part; /* First, for its share of the role. */
    struct registry_etcd_options etcd;
};

static enum status start(void *self, struct daemon *daemon, struct error *err)
{
    struct coordinator_daemon *coordinator = self;
    coordinator->etcd.loop = rpc_runtime_loop(daemon_runtime(daemon));
    struct registry_source registry = registry_etcd_source(&coordinator->etcd);
    TRY(coordinator_part_start(&coordinator->part, daemon, &registry, err));
    member_announce(coordinator->part.member, daemon, coordinator->etcd.cluster);
    return STATUS_OK;
}

static const struct daemon_role role = {
    .start = start,
    .check_ready = coordinator_part_check_ready,
    .set_serving = coordinator_part_set_serving,
    .begin_drain = coordinator_part_begin_drain,
    .drained = coordinator_part_drained,
    .request_count = coordinator_part_request_count,
    .stop = coordinator_part_stop,
};

static enum status resolve_model(struct invocation *call, struct served_model_options *model,
                                 struct error *err)
{
    if (model->model != NULL)
        return served_model_options_resolve(call, model, err);
    if (model->name != NULL || model->quantise || model->max_context != 0 || model->replicas != 0 ||
        model->selector != NULL || model->parallel.tp != 0 || model->parallel.pp != 0 ||
        model->parallel.automatic)
        return usage_error(call, err,
                           "--name, --quant, --max-context, --replicas, --tp, --pp and --selector "
                           "describe --model, which is missing");
    if (model->kv_type != KV_F16)
        return usage_error(call, err, "--kv-type describes --model, which is missing");
    if (model->pool.ep != 0 || model->pool.copies != 0 || model->relay)
        return usage_error(call, err,
                           "--ep, --expert-replicas and --expert-dispatch describe --model, which "
                           "is missing");
    return STATUS_OK;
}

enum status command_coordinator(struct invocation *call, struct error *err)
{
    struct cluster_flags cluster = CLUSTER_DEFAULTS;
    struct listen_flags listen = LISTEN_DEFAULTS(DEFAULT_GRPC_ADDRESS, DEFAULT_HTTP_ADDRESS);
    struct coordinator_flags flags = COORDINATOR_DEFAULTS;
    struct served_model_options model = {0};
    struct data_flags relay = {0};
    const struct option_spec options[] = {
        CLUSTER_OPTIONS(&cluster),
        LISTEN_OPTIONS(&listen),
        {"relay", "HOST:PORT",
         "where workers send tokens for each other, with --expert-dispatch relay (default: the "
         "host of --grpc, at a free port)",
         .text = &relay.address},
        {"advertise-relay", "HOST[:PORT]",
         "where workers reach that port (default: the advertised host, or that of --relay if it "
         "has one of its own)",
         .text = &relay.advertise},
        COORDINATOR_OPTIONS(&flags),
        {"model", "MODEL",
         "a model to add at the start: a Hugging Face id, or a shared folder or GGUF file",
         .text = &model.model},
        SERVED_MODEL_OPTIONS(&model),
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));
    TRY(listen_flags_check(call, &listen, err));
    TRY(resolve_model(call, &model, err));
    struct member member;
    TRY(member_resolve(call, &cluster, listen.grpc, &member, err));

    struct model_spec declared = served_model_spec(&model);
    struct coordinator_daemon coordinator = {
        .part = {.flags = &flags,
                 .member = &member,
                 .declared = model.model != NULL ? &declared : NULL,
                 .relay_listening = member.data_listening,
                 .relay_advertise = member.data_advertised,
                 .lease_ttl_s = cluster.lease_ttl_s},
        .etcd = cluster_flags_etcd(&cluster),
    };
    struct daemon_options daemon = {
        .http_address = listen.http,
        .drain_timeout_s = listen.drain_timeout_s,
        .explain_waiting = true,
    };
    enum status status = member_resolve_relay(call, &cluster, &relay, &member, err);
    if (status == STATUS_OK)
        status = daemon_run(&daemon, &role, &coordinator, err);
    coordinator_part_destroy(&coordinator.part);
    return status;
}
