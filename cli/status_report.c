/* status_report.c: prints the tables of a status, and its notes. */
#include "cli/status_report.h"

#include <stdarg.h>
#include <string.h>

#include "base/macros.h"
#include "base/size.h"
#include "cli/experts_report.h"
#include "cli/group_report.h"
#include "cli/message_json.h"
#include "cli/table.h"
#include "coordinator/admin/fields.h"
#include "kernels/kv_format.h"

enum {
    SHORT_REVISION_DIGITS = 8
};

static void print_coordinators(struct screen *screen, const Shoal__V1__StatusResponse *status)
{
    static const struct table_column columns[] = {
        {.title = "COORDINATOR"},
        {.title = "STATE"},
        {.title = "ROLE"},
        {"RUNNING", .right = true},
        {"QUEUED", .right = true},
        {"HOST", .expendable = 2},
        {"ADDRESS", .expendable = 1},
        {"PID", .right = true, .expendable = 3},
    };
    struct table table = {.columns = columns, .column_count = COUNT_OF(columns)};
    for (size_t i = 0; i < status->n_coordinators; i++) {
        const Shoal__V1__CoordinatorStatus *coordinator = status->coordinators[i];
        bool answered = coordinator->state != SHOAL__V1__COORDINATOR_STATUS__STATE__UNREACHABLE;
        table_cell(&table, "%.*s", FIELD_ARGS(coordinator->id));
        table_cell(
            &table, "%s",
            enum_word(&shoal__v1__coordinator_status__state__descriptor, coordinator->state).text);
        table_cell(&table, "%s", coordinator->leader ? "leader" : "");
        table_cell(&table, answered ? "%u" : "-", coordinator->running);
        table_cell(&table, answered ? "%u" : "-", coordinator->queued);
        table_cell(&table, "%.*s", FIELD_ARGS(coordinator->host));
        table_cell(&table, "%.*s", FIELD_ARGS(coordinator->address));
        table_cell(&table, "%u", coordinator->pid);
    }
    table_print(&table, screen);
}

static void add_size(struct table *table, uint64_t bytes)
{
    table_cell(table, "%s", bytes > 0 ? size_format(bytes).text : "");
}

static void add_count(struct table *table, uint32_t count)
{
    table_cell(table, count > 0 ? "%u" : "-", count);
}

/* The one that serves, or else the one that will or did. */
static Shoal__V1__ModelVersion main_version(const Shoal__V1__ModelStatus *model)
{
    Shoal__V1__ModelVersion best = SHOAL__V1__MODEL_VERSION__INIT;
    for (size_t i = 0; i < model->n_versions; i++) {
        const Shoal__V1__ModelVersion *version = model->versions[i];
        if (version->role == SHOAL__V1__MODEL_VERSION__ROLE__CURRENT)
            return *version;
        if (best.role != SHOAL__V1__MODEL_VERSION__ROLE__NEXT)
            best = *version;
    }
    return best;
}

static bool any_layout(const Shoal__V1__StatusResponse *status)
{
    for (size_t i = 0; i < status->n_models; i++)
        if (status->models[i]->auto_layout || status->models[i]->tp > 1 ||
            status->models[i]->pp > 1 || main_version(status->models[i]).ep > 0)
            return true;
    return false;
}

static void add_layout(struct table *table, const Shoal__V1__ModelStatus *model)
{
    const uint32_t ep = main_version(model).ep;
    char pool[sizeof ", ep 4294967295"] = "";
    if (ep > 0)
        snprintf(pool, sizeof pool, ", ep %u", ep);
    if (model->tp == 0)
        table_cell(table, "%s%s", model->auto_layout ? "auto" : "-", pool);
    else if (ep > 0 && model->tp * model->pp == 1 && !model->auto_layout)
        table_cell(table, "ep %u", ep);
    else
        table_cell(table, "%s%s%s", layout_format(model->tp, model->pp).text,
                   model->auto_layout ? " (auto)" : "", pool);
}

/* The default is left out, and with it the column where no model has another. */
static void add_kv_type(struct table *table, ProtobufCBinaryData name)
{
    const char *usual = kv_type_names[KV_F16];
    if (name.data != NULL && name.len == strlen(usual) && memcmp(name.data, usual, name.len) == 0)
        name.len = 0;
    table_cell(table, "%.*s", FIELD_ARGS(name));
}

static void print_models(struct screen *screen, const Shoal__V1__StatusResponse *status,
                         bool narrowed)
{
    static const struct table_column columns[] = {
        {"MODEL", .elastic = true},
        {.title = "STATE"},
        {"REPLICAS", .right = true},
        {"RUNNING", .right = true},
        {"QUEUED", .right = true},
        {"CONTEXT", .right = true, .expendable = 3},
        {"WEIGHTS", .right = true, .expendable = 2},
        {"QUANT", .expendable = 1},
        {"KV", .expendable = 1},
        {"SELECTOR", .expendable = 5},
        {"SOURCE", .elastic = true, .expendable = 4},
        {"LAYOUT", .expendable = 1}, /* Last, since a cluster without groups does without it. */
    };
    if (status->n_models == 0) {
        screen_say(screen, 0,
                   narrowed ? "No models match."
                            : "No models to show. `shoal model add MODEL` adds one.");
        return;
    }
    const bool layouts = any_layout(status);
    struct table table = {.columns = columns, .column_count = COUNT_OF(columns) - !layouts};
    for (size_t i = 0; i < status->n_models; i++) {
        const Shoal__V1__ModelStatus *model = status->models[i];
        Shoal__V1__ModelVersion version = main_version(model);
        version.revision.len = MIN_OF(version.revision.len, SHORT_REVISION_DIGITS);
        table_cell(&table, "%.*s", FIELD_ARGS(model->name));
        table_cell(&table, "%s",
                   enum_word(&shoal__v1__model_status__state__descriptor, model->state).text);
        table_cell(&table, "%u/%u", model->ready_replicas, model->wanted_replicas);
        table_cell(&table, "%u", model->running);
        table_cell(&table, "%u", model->queued);
        add_count(&table, model->max_context);
        add_size(&table, version.weight_bytes + version.expert_bytes);
        table_cell(&table, "%.*s", FIELD_ARGS(version.quant));
        add_kv_type(&table, version.kv_type);
        table_cell(&table, "%.*s", FIELD_ARGS(model->selector));
        table_cell(&table, "%.*s%s%.*s", FIELD_ARGS(version.source),
                   version.revision.len > 0 ? "@" : "", FIELD_ARGS(version.revision));
        if (layouts)
            add_layout(&table, model);
    }
    table_print(&table, screen);
}

/* Adds an item to a list with commas. */
__attribute__((format(printf, 2, 3))) static void list_add(char list[SCREEN_TEXT_BYTES],
                                                           const char *format, ...)
{
    size_t used = strlen(list);
    if (used > 0 && used + 1 < SCREEN_TEXT_BYTES)
        list[used++] = ',';
    va_list args;
    va_start(args, format);
    (void)vsnprintf(list + used, SCREEN_TEXT_BYTES - used, format, args);
    va_end(args);
}

static bool any_gpu(const Shoal__V1__StatusResponse *status)
{
    for (size_t i = 0; i < status->n_workers; i++)
        if (status->workers[i]->device.len > 0 &&
            field_compare(status->workers[i]->device, wire_string("cpu")) != 0)
            return true;
    return false;
}

static bool any_role(const Shoal__V1__StatusResponse *status)
{
    for (size_t i = 0; i < status->n_workers; i++)
        if (status->workers[i]->experts_only ||
            (status->workers[i]->role.len > 0 && !field_is(status->workers[i]->role, "both")))
            return true;
    return false;
}

static void add_worker_row(struct table *table, const Shoal__V1__WorkerStatus *worker, bool devices)
{
    char models[SCREEN_TEXT_BYTES] = "", labels[SCREEN_TEXT_BYTES] = "";
    for (size_t i = 0; i < worker->n_replicas; i++) {
        bool listed = false;
        for (size_t at = 0; at < i; at++)
            listed |= field_compare(worker->replicas[at]->model, worker->replicas[i]->model) == 0;
        if (!listed && worker->replicas[i]->model.len > 0)
            list_add(models, "%.*s", FIELD_ARGS(worker->replicas[i]->model));
    }
    for (size_t i = 0; i < worker->n_labels; i++)
        list_add(labels, "%.*s=%.*s", FIELD_ARGS(worker->labels[i]->key),
                 FIELD_ARGS(worker->labels[i]->value));

    table_cell(table, "%.*s", FIELD_ARGS(worker->id));
    table_cell(table, "%s",
               enum_word(&shoal__v1__worker_status__state__descriptor, worker->state).text);
    table_cell(table, "%s", models);
    table_cell(table, "%u", worker->running);
    table_cell(table, "%u", worker->waiting);
    table_cell(table, worker->kv_blocks_total > 0 ? "%u/%u" : "-", worker->kv_blocks_used,
               worker->kv_blocks_total);
    add_size(table, worker->weight_bytes);
    add_size(table, worker->memory_bytes);
    table_cell(table, "%.*s", FIELD_ARGS(worker->host));
    table_cell(table, "%.*s", FIELD_ARGS(worker->address));
    add_count(table, worker->pid);
    const ProtobufCBinaryData role = worker->experts_only ? wire_string("experts") : worker->role;
    table_cell(table, "%.*s", FIELD_ARGS(role));
    table_cell(table, "%.*s", FIELD_ARGS(worker->data_address));
    table_cell(table, "%s", labels);
    if (devices)
        table_cell(table, "%.*s", FIELD_ARGS(worker->device));
}

static void print_workers(struct screen *screen, const Shoal__V1__StatusResponse *status,
                          bool narrowed)
{
    const struct table_column columns[] = {
        {.title = "WORKER"},
        {.title = "STATE"},
        {"MODELS", .elastic = true},
        {"RUNNING", .right = true},
        {"WAITING", .right = true, .expendable = 1},
        {"KV-BLOCKS", .right = true, .expendable = 2},
        {"WEIGHTS", .right = true, .expendable = 5},
        {"MEMORY", .right = true, .expendable = 7},
        {"HOST", .expendable = 3},
        {"ADDRESS", .expendable = 6},
        {"PID", .right = true, .expendable = 4},
        {"ROLE", .expendable = any_role(status) ? 1 : 9},
        {"DATA", .expendable = 10},
        {"LABELS", .elastic = true, .expendable = 8},
        {"DEVICE", .expendable = 2}, /* Last, since a cluster of CPUs does without it. */
    };
    if (status->n_workers == 0) {
        screen_say(screen, 0,
                   narrowed ? "No workers match."
                            : "No workers to show. `shoal worker --etcd URLS` starts one.");
        return;
    }
    const bool devices = any_gpu(status);
    struct table table = {.columns = columns, .column_count = COUNT_OF(columns) - !devices};
    for (size_t i = 0; i < status->n_workers; i++)
        add_worker_row(&table, status->workers[i], devices);
    table_print(&table, screen);
    if (status->omitted_workers > 0)
        screen_say(screen, 0, "And %u more: narrow the list with --only-model or --only-worker.",
                   status->omitted_workers);
}

/* A heading, which is printed with its first note. */
struct notes {
    struct screen *screen;
    const char *heading;
};

__attribute__((format(printf, 2, 3))) static void note(struct notes *notes, const char *format, ...)
{
    char text[SCREEN_TEXT_BYTES];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (notes->heading != NULL)
        fprintf(notes->screen->out, "\n%s\n", notes->heading);
    notes->heading = NULL;
    screen_say(notes->screen, 4, "  %s", text);
}

void replica_describe_load(const Shoal__V1__ReplicaStatus *replica, char *out, size_t out_bytes)
{
    ProtobufCBinaryData work = replica->detail.len > 0 ? replica->detail : wire_string("starting");
    if (replica->progress_total == 0) {
        snprintf(out, out_bytes, "%.*s", FIELD_ARGS(work));
        return;
    }
    double share = (double)replica->progress_done / (double)replica->progress_total;
    snprintf(out, out_bytes, "%.*s, %d%%", FIELD_ARGS(work), (int)(100 * MIN_OF(share, 1)));
}

static void note_loads(struct notes *notes, const Shoal__V1__WorkerStatus *worker)
{
    for (size_t i = 0; i < worker->n_replicas; i++) {
        const Shoal__V1__ReplicaStatus *replica = worker->replicas[i];
        if (replica->state != SHOAL__V1__REPLICA_STATUS__STATE__LOADING)
            continue;
        char load[ERROR_MESSAGE_BYTES];
        replica_describe_load(replica, load, sizeof load);
        note(notes, "%s%.*s on %.*s: %s", replica->hosts_experts ? "experts of " : "",
             FIELD_ARGS(replica->model), FIELD_ARGS(worker->id), load);
    }
}

static void print_loads(struct screen *screen, const Shoal__V1__StatusResponse *status)
{
    struct notes notes = {screen, "Loading:"};
    for (size_t i = 0; i < status->n_workers; i++)
        note_loads(&notes, status->workers[i]);
}

static void note_registry(struct notes *notes, const Shoal__V1__StatusResponse *status)
{
    const Shoal__V1__RegistryStatus *registry = status->registry;
    if (registry == NULL)
        return;
    if (!registry->connected)
        note(notes,
             "etcd is out of reach, so members, models and the leader are as last read, and "
             "nothing can be changed; what runs goes on. %.*s",
             FIELD_ARGS(registry->problem));
    else if (registry->leader.len == 0)
        note(notes, "no coordinator leads, so nothing is placed for now");
    for (size_t i = 0; i < registry->n_unreadable; i++)
        note(notes, "the record %.*s is unreadable: %.*s", FIELD_ARGS(registry->unreadable[i]->key),
             FIELD_ARGS(registry->unreadable[i]->problem));
}

static void note_models(struct notes *notes, const Shoal__V1__StatusResponse *status)
{
    for (size_t i = 0; i < status->n_models; i++)
        if (status->models[i]->problem.len > 0)
            note(notes, "model %.*s: %.*s", FIELD_ARGS(status->models[i]->name),
                 FIELD_ARGS(status->models[i]->problem));
}

static void note_coordinator(struct notes *notes, const Shoal__V1__StatusResponse *status,
                             const Shoal__V1__CoordinatorStatus *coordinator)
{
    bool said = status->registry != NULL && !status->registry->connected &&
                field_compare(coordinator->problem, status->registry->problem) == 0;
    if (coordinator->state == SHOAL__V1__COORDINATOR_STATUS__STATE__UNREACHABLE)
        note(notes, "%.*s cannot reach %.*s, whose requests are not counted: %.*s",
             FIELD_ARGS(status->coordinator), FIELD_ARGS(coordinator->id),
             FIELD_ARGS(coordinator->problem));
    else if (coordinator->problem.len > 0 && !said)
        note(notes, "coordinator %.*s: %.*s", FIELD_ARGS(coordinator->id),
             FIELD_ARGS(coordinator->problem));
}

/* Neighbours with the same problem share a note. */
static void note_broken_links(struct notes *notes, const Shoal__V1__WorkerStatus *worker,
                              uint64_t now_ms)
{
    char names[SCREEN_TEXT_BYTES] = "";
    for (size_t i = 0; i < worker->n_unreachable_from; i++) {
        const Shoal__V1__BrokenLink *link = worker->unreachable_from[i];
        list_add(names, "%s%.*s", names[0] != '\0' ? " " : "", FIELD_ARGS(link->coordinator));
        if (i + 1 < worker->n_unreachable_from &&
            field_compare(link->problem, worker->unreachable_from[i + 1]->problem) == 0)
            continue;
        note(notes, "%.*s has no session with %s (for %s): %.*s", FIELD_ARGS(worker->id), names,
             duration_format((now_ms - MIN_OF(link->since_unix_ms, now_ms)) * 1000).text,
             FIELD_ARGS(link->problem));
        names[0] = '\0';
    }
}

static void note_worker(struct notes *notes, const Shoal__V1__WorkerStatus *worker, uint64_t now_ms)
{
    if (worker->state == SHOAL__V1__WORKER_STATUS__STATE__GONE) {
        if (worker->drained_unix_ms != 0)
            note(notes, "%.*s is gone, and will still be drained if it returns",
                 FIELD_ARGS(worker->id));
        return;
    }
    note_broken_links(notes, worker, now_ms);
    if (!worker->registered)
        note(notes, "%.*s has lost its lease in etcd, and is used while its session lasts",
             FIELD_ARGS(worker->id));
    if (worker->problem.len > 0)
        note(notes, "worker %.*s: %.*s", FIELD_ARGS(worker->id), FIELD_ARGS(worker->problem));
    for (size_t i = 0; i < worker->n_replicas; i++) {
        const Shoal__V1__ReplicaStatus *replica = worker->replicas[i];
        if (replica->state == SHOAL__V1__REPLICA_STATUS__STATE__FAILED)
            note(notes, "%.*s cannot load %s%.*s: %.*s", FIELD_ARGS(worker->id),
                 replica->hosts_experts ? "experts of " : "", FIELD_ARGS(replica->model),
                 FIELD_ARGS(replica->detail));
        else if (replica->state == SHOAL__V1__REPLICA_STATUS__STATE__READY &&
                 !replica->hosts_experts && replica->detail.len > 0)
            note(notes, "%.*s on %.*s: %.*s", FIELD_ARGS(replica->model), FIELD_ARGS(worker->id),
                 FIELD_ARGS(replica->detail));
        if (replica->paged)
            note(notes,
                 "%.*s on %.*s is paged: its %s of %s, so each step reads them from disk; for "
                 "speed add memory, use --tp auto over more hosts, or remove the model and add it "
                 "again with --quant",
                 FIELD_ARGS(replica->model), FIELD_ARGS(worker->id),
                 size_format(replica->weight_bytes).text,
                 replica->hosts_experts ? "experts do not fit in memory"
                                        : "weights do not fit in memory beside its KV");
    }
}

void status_print(struct screen *screen, const Shoal__V1__StatusResponse *status, bool narrowed)
{
    print_coordinators(screen, status);
    fputc('\n', screen->out);
    print_models(screen, status, narrowed);
    fputc('\n', screen->out);
    print_workers(screen, status, narrowed);
    groups_print(screen, status);
    pools_print(screen, status);
    print_loads(screen, status);

    struct notes problems = {screen, "Problems:"};
    note_registry(&problems, status);
    for (size_t i = 0; i < status->n_coordinators; i++)
        note_coordinator(&problems, status, status->coordinators[i]);
    note_models(&problems, status);
    for (size_t i = 0; i < status->n_workers; i++)
        note_worker(&problems, status->workers[i], status->now_unix_ms);
}

void status_print_models(struct screen *screen, const Shoal__V1__StatusResponse *status)
{
    print_models(screen, status, false);
    pools_print(screen, status);
    print_loads(screen, status);
    struct notes problems = {screen, "Problems:"};
    note_registry(&problems, status);
    note_models(&problems, status);
}
