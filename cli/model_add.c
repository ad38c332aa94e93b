/* model_add.c: `shoal model add`. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/macros.h"
#include "cli/admin_wait.h"
#include "cli/commands.h"
#include "cli/group_report.h"
#include "cli/served_model_options.h"
#include "cli/status_report.h"
#include "net/hub.h"

struct addition {
    struct served_model_options model;
    bool wait;
    double timeout_s;
    ProtobufCBinaryData version; /* That the coordinator recorded. */
    bool updated; /* The version was served already, so perhaps its layout is to change. */
    bool superseded;
};

/* The replicas of the version and the layout that were asked for. */
struct tally {
    uint32_t ready, coming;
    uint32_t hosts; /* The ready ones of its pool. */
    bool paged;
    char load[ERROR_MESSAGE_BYTES / 2]; /* What one of those that load is doing; may be empty. */
};

/* A rank's progress says more than its group's wait for it. */
static void count_workers(const Shoal__V1__StatusResponse *status, ProtobufCBinaryData version,
                          bool wants_whole, struct tally *tally)
{
    for (size_t i = 0; i < status->n_workers; i++) {
        const Shoal__V1__WorkerStatus *worker = status->workers[i];
        for (size_t at = 0; at < worker->n_replicas; at++) {
            const Shoal__V1__ReplicaStatus *replica = worker->replicas[at];
            const bool whole = replica->group.len == 0;
            if (field_compare(replica->version, version) != 0)
                continue;
            if (replica->hosts_experts) {
                tally->paged |= replica->paged != 0;
                tally->hosts += replica->state == SHOAL__V1__REPLICA_STATUS__STATE__READY;
                continue;
            }
            if (whole != wants_whole)
                continue;
            tally->paged |= replica->paged != 0;
            tally->ready += whole && replica->state == SHOAL__V1__REPLICA_STATUS__STATE__READY;
            if (replica->state != SHOAL__V1__REPLICA_STATUS__STATE__LOADING)
                continue;
            tally->coming += whole;
            if (tally->load[0] != '\0' || (!whole && replica->progress_total == 0))
                continue;
            char work[sizeof tally->load / 2];
            replica_describe_load(replica, work, sizeof work);
            snprintf(tally->load, sizeof tally->load, "%.*s: %s", FIELD_ARGS(worker->id), work);
        }
    }
}

static struct tally count_replicas(const Shoal__V1__StatusResponse *status,
                                   const Shoal__V1__ModelStatus *model, ProtobufCBinaryData version)
{
    struct tally tally = {0};
    count_workers(status, version, model->tp <= 1 && model->pp <= 1, &tally);
    for (size_t i = 0; i < model->n_groups; i++) {
        const Shoal__V1__GroupStatus *group = model->groups[i];
        if (field_compare(group->version, version) != 0 || group->tp != model->tp ||
            group->pp != model->pp)
            continue;
        tally.ready += group->state == SHOAL__V1__GROUP_STATUS__STATE__READY;
        tally.coming += group->state == SHOAL__V1__GROUP_STATUS__STATE__FORMING;
        if (group->state == SHOAL__V1__GROUP_STATUS__STATE__FORMING && tally.load[0] == '\0')
            snprintf(tally.load, sizeof tally.load, "%.*s", FIELD_ARGS(group->detail));
    }
    return tally;
}

static bool is_wanted(const Shoal__V1__ModelStatus *model, ProtobufCBinaryData version)
{
    for (size_t i = 0; i < model->n_versions; i++)
        if (field_compare(model->versions[i]->id, version) == 0)
            return model->versions[i]->role != SHOAL__V1__MODEL_VERSION__ROLE__OLD;
    return false;
}

static enum wait_verdict judge(void *context, const Shoal__V1__StatusResponse *status,
                               char account[ERROR_MESSAGE_BYTES])
{
    struct addition *addition = context;
    const Shoal__V1__ModelStatus *model = status->n_models > 0 ? status->models[0] : NULL;
    addition->superseded = model == NULL || !is_wanted(model, addition->version);
    if (addition->superseded) {
        snprintf(account, ERROR_MESSAGE_BYTES, "it was removed or replaced meanwhile");
        return WAIT_FAILED;
    }
    const struct tally tally = count_replicas(status, model, addition->version);
    const bool changing_layout = model->state == SHOAL__V1__MODEL_STATUS__STATE__REPLACING ||
                                 (addition->updated && tally.ready == 0);
    if (field_compare(model->serving_version, addition->version) == 0 && !changing_layout) {
        const bool grouped = model->tp > 1 || model->pp > 1;
        snprintf(account, ERROR_MESSAGE_BYTES, "%u of %s%s%s%s%s%s%s%.*s", model->ready_replicas,
                 count_format(model->wanted_replicas, "replica").text, grouped ? " of " : "",
                 grouped ? layout_format(model->tp, model->pp).text : "",
                 tally.hosts > 0 ? ", with " : "",
                 tally.hosts > 0 ? count_format(tally.hosts, "expert host").text : "",
                 tally.paged ? ", paged from disk for want of memory, which is slow" : "",
                 model->problem.len > 0 ? ": " : "", FIELD_ARGS(model->problem));
        return WAIT_DONE;
    }
    if (model->stuck && tally.coming == 0) {
        snprintf(account, ERROR_MESSAGE_BYTES, "%.*s", FIELD_ARGS(model->problem));
        return WAIT_FAILED;
    }
    ProtobufCBinaryData news = tally.coming > 0 ? wire_string(tally.load) : model->problem;
    snprintf(account, ERROR_MESSAGE_BYTES, "%u of %s loaded%s%.*s", tally.ready,
             count_format(model->wanted_replicas, "replica").text, news.len > 0 ? "; " : "",
             FIELD_ARGS(news));
    return WAIT_GOING;
}

static const char *change_words(Shoal__V1__AddModelResponse__Change change)
{
    switch (change) {
    case SHOAL__V1__ADD_MODEL_RESPONSE__CHANGE__UNCHANGED:
        return "Kept";
    case SHOAL__V1__ADD_MODEL_RESPONSE__CHANGE__ADDED:
        return "Added";
    case SHOAL__V1__ADD_MODEL_RESPONSE__CHANGE__REPLACED:
        return "Replaced";
    default:
        return "Updated";
    }
}

static enum status follow(struct admin_client *admin, struct addition *addition,
                          const Shoal__V1__AddModelResponse *reply, uint64_t deadline_ms,
                          struct error *err)
{
    const char *name = addition->model.name;
    if (!addition->wait)
        return admin_report(admin, &reply->base, err, "%s %s. `shoal status` shows how it loads.",
                            change_words(reply->change), name);
    addition->version = reply->version;
    addition->updated = reply->change == SHOAL__V1__ADD_MODEL_RESPONSE__CHANGE__UPDATED;
    struct admin_wait wait = {SHOAL__V1__STATUS_REQUEST__INIT, deadline_ms, judge,
                              .context = addition};
    wait.request.model = reply->name;
    enum status status = admin_wait(admin, &wait, err);
    if (status == STATUS_OK)
        return admin_report(admin, &reply->base, err, "%s %s. It serves on %s.",
                            change_words(reply->change), name, wait.account);
    if (addition->superseded)
        return error_prefix(err, "%s", name);
    if (status == STATUS_DEADLINE)
        return error_set(err, status, "%s stays declared, but does not serve after %g s: %s", name,
                         addition->timeout_s, wait.account);
    return error_set(err, status, "%s stays declared, but cannot serve as asked: %s", name,
                     wait.account);
}

static enum status add_model(struct admin_client *admin, void *context, struct error *err)
{
    struct addition *addition = context;
    const struct served_model_options *model = &addition->model;
    /* The daemons have other working folders. */
    struct path absolute;
    bool relative = model->model[0] != '/' && hub_is_local(model->model);
    if (relative)
        TRY(hub_absolute_path(model->model, &absolute, err));

    Shoal__V1__AddModelRequest request = SHOAL__V1__ADD_MODEL_REQUEST__INIT;
    request.model = wire_string(relative ? absolute.text : model->model);
    request.name = wire_string(model->name);
    request.quant = wire_string(served_model_quant(model));
    request.kv_type = wire_string(kv_type_names[model->kv_type]);
    request.max_context = model->max_context;
    request.replicas = model->replicas;
    request.selector = wire_string(model->selector);
    request.tp = model->parallel.tp;
    request.pp = model->parallel.pp;
    request.auto_layout = model->parallel.automatic;
    request.ep = model->pool.ep;
    request.expert_replicas = model->pool.copies;
    request.expert_dispatch = wire_string(expert_dispatch_choices[model->relay]);

    uint32_t timeout_ms = (uint32_t)(addition->timeout_s * 1000);
    uint64_t deadline_ms = clock_now_ms() + timeout_ms;
    struct admin_change change = {&admin_add_model_method, &request.base,
                                  MAX_OF(timeout_ms, ADMIN_CALL_TIMEOUT_MS),
                                  .needs_registry = true};
    ProtobufCMessage *reply = NULL;
    enum status status = admin_change(admin, &change, &reply, err);
    if (status == STATUS_DEADLINE)
        return error_set(err, status,
                         "the coordinator did not answer in %u s, and may still be fetching the "
                         "model's config; see `shoal model list`, or raise --timeout",
                         change.timeout_ms / 1000);
    TRY(status);
    status = follow(admin, addition, (const Shoal__V1__AddModelResponse *)reply, deadline_ms, err);
    admin_free(reply);
    return status;
}

enum status command_model_add(struct invocation *call, struct error *err)
{
    struct admin_client admin = {0};
    struct addition addition = {.wait = true, .timeout_s = 3600};
    const struct option_spec options[] = {
        MODEL_ARGUMENT(&addition.model.model),
        SERVED_MODEL_OPTIONS(&addition.model),
        ADMIN_OPTIONS(&admin),
        {"wait", .help = "wait until it serves, as by default; --no-wait returns at once",
         .flag = &addition.wait},
        {"timeout", "SECONDS", "how long to wait; the model stays declared afterwards",
         .real = &addition.timeout_s, .max = ADMIN_MAX_WAIT_S},
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));
    TRY(served_model_options_resolve(call, &addition.model, err));
    return admin_run(call, &admin, add_model, &addition, err);
}
