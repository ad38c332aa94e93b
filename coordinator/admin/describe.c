/* describe.c: describes a worker from its session, or without one from the registry. */
#include "coordinator/admin/fields.h"
#include "coordinator/admin/internal.h"
#include "coordinator/inspect.h"

static Shoal__V1__ReplicaStatus__State replica_state(enum replica_state state)
{
    static const Shoal__V1__ReplicaStatus__State states[] = {
        [REPLICA_LOADING] = SHOAL__V1__REPLICA_STATUS__STATE__LOADING,
        [REPLICA_READY] = SHOAL__V1__REPLICA_STATUS__STATE__READY,
        [REPLICA_FAILED] = SHOAL__V1__REPLICA_STATUS__STATE__FAILED,
        [REPLICA_RETIRING] = SHOAL__V1__REPLICA_STATUS__STATE__RETIRING,
    };
    return states[state];
}

static const char *const role_names[] = {
    [WORKER_ROLE_BOTH] = "both",
    [WORKER_ROLE_PREFILL] = "prefill",
    [WORKER_ROLE_DECODE] = "decode",
};

struct description {
    struct arena *arena;
    const struct cluster_view *cluster;
    const struct view_worker *recorded; /* NULL if the registry has nothing on it. */
    Shoal__V1__WorkerStatus worker;
};

/* Empty if the registry no longer has the version. */
static const char *model_of(const struct description *description, const char *version_id)
{
    const struct placement_record *placement =
        description->recorded != NULL ? description->recorded->placement : NULL;
    for (uint32_t i = 0; placement != NULL && i < placement->count; i++)
        if (strcmp(placement->replicas[i].version.id, version_id) == 0)
            return placement->replicas[i].model;
    for (size_t i = 0; i < description->cluster->model_count; i++) {
        const struct model_record *model = &description->cluster->models[i]->record;
        for (uint32_t at = 0; at < model->version_count; at++)
            if (strcmp(model->versions[at].id, version_id) == 0)
                return model->name;
    }
    return "";
}

static void add_replica(struct description *description, const char *version_id,
                        Shoal__V1__ReplicaStatus *replica)
{
    struct arena *arena = description->arena;
    Shoal__V1__WorkerStatus *worker = &description->worker;
    replica->model = arena_text(arena, model_of(description, version_id));
    replica->version = arena_text(arena, version_id);
    worker->running += replica->running;
    worker->waiting += replica->waiting;
    worker->weight_bytes += replica->weight_bytes;
    worker->kv_blocks_total += replica->kv_blocks_total;
    worker->kv_blocks_used += replica->kv_blocks_used;
    worker->kv_blocks_cached += replica->kv_blocks_cached;
    ARENA_APPEND(arena, worker, replicas, arena_keep(arena, &replica->base));
}

static void set_seat(struct arena *arena, const char *group, uint32_t epoch, uint32_t rank,
                     Shoal__V1__ReplicaStatus *replica)
{
    replica->group = arena_text(arena, group);
    replica->epoch = epoch;
    replica->rank = rank;
}

static void add_live_replica(struct description *description, const struct replica_view *live)
{
    const struct replica_status *status = live->status;
    Shoal__V1__ReplicaStatus replica = SHOAL__V1__REPLICA_STATUS__INIT;
    replica.state = replica_state(status->state);
    replica.detail = arena_text(description->arena, status->detail);
    if (live->wrong_fingerprint) {
        replica.state = SHOAL__V1__REPLICA_STATUS__STATE__FAILED;
        replica.detail = wire_string("its files differ from those that were pinned");
    }
    replica.progress_done = status->progress_done;
    replica.progress_total = status->progress_total;
    replica.fingerprint = arena_text(description->arena, status->fingerprint);
    replica.max_context = status->max_context;
    replica.hosts_experts = status->hosts_experts;
    replica.paged = status->paged;
    replica.max_batch = status->max_batch;
    replica.weight_bytes = status->weight_bytes;
    replica.running = live->load.running_requests;
    replica.waiting = live->load.waiting_requests;
    replica.kv_blocks_total = status->rank == 0 ? status->kv_blocks : 0;
    replica.kv_blocks_used = live->load.kv_blocks_used;
    replica.kv_blocks_cached = live->load.kv_blocks_cached;
    replica.generated_tokens = live->load.generated_tokens;
    replica.preemptions = live->load.preemptions;
    set_seat(description->arena, status->group, status->epoch, status->rank, &replica);
    add_replica(description, status->version_id, &replica);
}

static void add_reported_replica(struct description *description,
                                 const struct replica_report *report)
{
    Shoal__V1__ReplicaStatus replica = SHOAL__V1__REPLICA_STATUS__INIT;
    replica.state = replica_state(report->state);
    replica.detail = arena_text(description->arena, report->reason);
    replica.fingerprint = arena_text(description->arena, report->fingerprint);
    replica.weight_bytes = report->weight_bytes;
    replica.hosts_experts = report->part == PLACED_EXPERTS;
    set_seat(description->arena, report->group, report->epoch, report->rank, &replica);
    add_replica(description, report->version_id, &replica);
}

static void add_unreported_replicas(struct description *description,
                                    const struct placement_record *placement)
{
    for (uint32_t i = 0; i < placement->count; i++) {
        const char *version_id = placement->replicas[i].version.id;
        const struct group_seat *seat = &placement->replicas[i].seat;
        const bool hosts_experts = placement->replicas[i].part == PLACED_EXPERTS;
        bool listed = false;
        for (size_t at = 0; at < description->worker.n_replicas; at++)
            listed |= field_is(description->worker.replicas[at]->version, version_id) &&
                      field_is(description->worker.replicas[at]->group, seat->group) &&
                      (description->worker.replicas[at]->hosts_experts != 0) == hosts_experts;
        Shoal__V1__ReplicaStatus replica = SHOAL__V1__REPLICA_STATUS__INIT;
        replica.state = SHOAL__V1__REPLICA_STATUS__STATE__PLACED;
        replica.hosts_experts = hosts_experts;
        set_seat(description->arena, seat->group, seat->epoch, seat->rank, &replica);
        if (!listed)
            add_replica(description, version_id, &replica);
    }
}

static void add_record(struct description *description, const struct worker_record *record)
{
    struct arena *arena = description->arena;
    Shoal__V1__WorkerStatus *worker = &description->worker;
    worker->address = arena_text(arena, record->address);
    worker->host = arena_text(arena, record->host);
    worker->pid = record->pid;
    worker->device = arena_text(arena, record->device);
    worker->numerics_class = arena_text(arena, record->numerics_class);
    worker->threads = record->threads;
    worker->experts_only = record->experts_only;
    worker->speed = record->speed;
    worker->memory_bytes = record->memory_bytes;
    for (uint32_t i = 0; i < record->labels.count; i++) {
        Shoal__V1__Label label = SHOAL__V1__LABEL__INIT;
        label.key = arena_text(arena, record->labels.items[i].key);
        label.value = arena_text(arena, record->labels.items[i].value);
        ARENA_APPEND(arena, worker, labels, arena_keep(arena, &label.base));
    }
}

static bool has_replica(const Shoal__V1__WorkerStatus *worker,
                        Shoal__V1__ReplicaStatus__State state)
{
    for (size_t i = 0; i < worker->n_replicas; i++)
        if (worker->replicas[i]->state == state)
            return true;
    return false;
}

static Shoal__V1__WorkerStatus__State worker_state(const Shoal__V1__WorkerStatus *worker,
                                                   const struct worker_view *live)
{
    if (!live->connected)
        return worker->registered ? SHOAL__V1__WORKER_STATUS__STATE__UNREACHABLE
                                  : SHOAL__V1__WORKER_STATUS__STATE__GONE;
    if (live->fault != NULL)
        return SHOAL__V1__WORKER_STATUS__STATE__FAILED;
    if (live->stalled)
        return SHOAL__V1__WORKER_STATUS__STATE__STALLED;
    if (live->leaving)
        return SHOAL__V1__WORKER_STATUS__STATE__LEAVING;
    if (has_replica(worker, SHOAL__V1__REPLICA_STATUS__STATE__READY))
        return SHOAL__V1__WORKER_STATUS__STATE__READY;
    if (has_replica(worker, SHOAL__V1__REPLICA_STATUS__STATE__LOADING) ||
        has_replica(worker, SHOAL__V1__REPLICA_STATUS__STATE__PLACED))
        return SHOAL__V1__WORKER_STATUS__STATE__LOADING;
    if (has_replica(worker, SHOAL__V1__REPLICA_STATUS__STATE__FAILED))
        return SHOAL__V1__WORKER_STATUS__STATE__FAILED;
    return worker->running + worker->waiting + worker->group_requests > 0
               ? SHOAL__V1__WORKER_STATUS__STATE__READY
               : SHOAL__V1__WORKER_STATUS__STATE__IDLE;
}

Shoal__V1__WorkerStatus describe_worker(const struct admin *admin, const char *id,
                                        struct arena *arena)
{
    const struct cluster_view *cluster = control_view(admin->parts.control);
    const struct view_worker *recorded = view_find_worker(cluster, id);
    struct description description = {arena, cluster, recorded, SHOAL__V1__WORKER_STATUS__INIT};
    struct worker_view live;
    if (!coordinator_find_worker(admin->parts.coordinator, id, &live))
        live = (struct worker_view){0};
    const struct worker_record *record =
        recorded != NULL && recorded->record != NULL ? recorded->record : live.record;

    description.worker.id = arena_text(arena, id);
    description.worker.registered = recorded != NULL && recorded->registered;
    if (live.fault != NULL)
        description.worker.problem = arena_text(arena, live.fault);
    if (live.connected) {
        description.worker.role = wire_string(role_names[live.role]);
        description.worker.data_address = arena_text(arena, live.data_address);
    }
    if (record != NULL)
        add_record(&description, record);
    for (uint32_t i = 0; i < live.replica_count; i++)
        add_live_replica(&description, &live.replicas[i]);
    for (uint32_t i = 0; i < live.shard_count; i++)
        add_live_replica(&description, &(struct replica_view){.status = &live.shards[i]});
    description.worker.group_requests = live.shard_requests.running + live.shard_requests.waiting;
    if (!live.connected && description.worker.registered && record != NULL)
        for (uint32_t i = 0; i < record->replica_count; i++)
            add_reported_replica(&description, &record->replicas[i]);
    if (recorded != NULL && recorded->placement != NULL)
        add_unreported_replicas(&description, recorded->placement);
    description.worker.state = worker_state(&description.worker, &live);
    return description.worker;
}
