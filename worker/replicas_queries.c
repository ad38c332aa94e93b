/* replicas_queries.c: what the rest of a worker may ask about its replicas. */
#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "worker/replica_steps.h"

enum {
    PAGED_READ_BYTES_PER_MS = 50 * 1000, /* A step on a slower disk may pass for a hang. */
    PAGED_MAX_PATIENCE_MS = 24 * 3600 * 1000,
};

bool replicas_parted(const struct replicas *replicas)
{
    for (uint32_t slot = 0; slot < WORKER_MAX_REPLICAS; slot++) {
        const struct replica *replica = &replicas->items[slot];
        if (replica->phase == REPLICA_PHASE_ASSISTING ||
            (replica->phase == REPLICA_PHASE_HOSTING && replica_experts_are_used(replica)))
            return false;
        if (replica->phase == REPLICA_PHASE_SERVING &&
            (replica->request_count > 0 || !replica_kv_has_parted(&replica->kv)))
            return false;
    }
    return true;
}

enum status replicas_check_devices(const struct replicas *replicas, struct error *err)
{
    for (uint32_t slot = 0; slot < WORKER_MAX_REPLICAS; slot++) {
        const struct replica *replica = &replicas->items[slot];
        const struct shared_backend *own =
            replica->hosting != NULL ? replica->hosting->device : NULL;
        if (replica->loaded != NULL && !replica_takes_requests(replica))
            own = replica->loaded->device;
        if (own != NULL)
            TRY(own->backend->ops->check(own->backend, err));
    }
    return STATUS_OK;
}

bool replicas_share_group(const struct replica *a, const struct replica *b)
{
    return replica_is_seat(a) && strcmp(a->placement.seat.group, b->placement.seat.group) == 0 &&
           strcmp(a->placement.version.id, b->placement.version.id) == 0;
}

struct replica *replicas_find_serving(struct replicas *replicas, const char *version_id,
                                      size_t id_bytes)
{
    for (uint32_t slot = 0; slot < WORKER_MAX_REPLICAS; slot++) {
        struct replica *replica = &replicas->items[slot];
        const char *id = replica->placement.version.id;
        if (replica->phase == REPLICA_PHASE_SERVING && id_bytes > 0 && strlen(id) == id_bytes &&
            memcmp(id, version_id, id_bytes) == 0)
            return replica;
    }
    return NULL;
}

/* A message may quote a path or a server, in any encoding. */
static void copy_reason(const char *message, char out[RECORD_REASON_BYTES])
{
    struct bytes text = {0};
    if (utf8_append_repaired(&text, message, strlen(message)) && text.size > 0)
        (void)snprintf(out, RECORD_REASON_BYTES, "%.*s",
                       (int)utf8_truncate(text.data, text.size, RECORD_REASON_BYTES - 1),
                       text.data);
    bytes_free(&text);
}

struct replica_report replica_report(const struct replica *replica)
{
    const struct group_seat *seat = &replica->placement.seat;
    const struct error *failure = &replica->failure;
    if (failure->status == STATUS_OK && replica->group != NULL && !replica_is_ready(replica))
        failure = &group_view(replica->group)->fault;
    struct replica_report report = {
        .state = replica_is_ready(replica) ? REPLICA_READY : REPLICA_LOADING,
        .weight_bytes = replica->facts.weight_bytes,
        .kv_memory_bytes = replica_holds_memory(replica) ? replica->facts.kv_memory_bytes : 0,
        .epoch = seat->epoch,
        .rank = seat->rank,
        .model_weight_bytes = replica->facts.model_weight_bytes,
        .part = replica->placement.part,
        .table_generation = replica->table_generation,
    };
    memcpy(report.group, seat->group, sizeof report.group);
    memcpy(report.version_id, replica->placement.version.id, sizeof report.version_id);
    memcpy(report.fingerprint, replica->facts.fingerprint, sizeof report.fingerprint);
    if (!replica->placed) {
        report.state = REPLICA_RETIRING;
    } else if (failure->status != STATUS_OK) {
        report.state = REPLICA_FAILED;
        copy_reason(failure->message, report.reason);
    }
    return report;
}

const char *replica_activity(const struct replica *replica)
{
    const char *problem = replica->reach != NULL ? expert_reach_view(replica->reach)->problem : "";
    if (problem[0] != '\0' && (replica->phase == REPLICA_PHASE_LOADED || replica_is_ready(replica)))
        return problem;
    if (replica->group == NULL || replica->progress.activity[0] != '\0')
        return replica->progress.activity;
    return group_view(replica->group)->activity;
}

static uint64_t routed_expert_bytes(const struct model_version *version)
{
    return model_shape_expert_total(&version->shape) * model_shape_expert_bytes(&version->shape);
}

/* Only `serve` overfills hosts, and its workers all have the same options. */
bool replica_pool_is_paged(const struct replica *replica)
{
    const struct worker_options *options = replica->all->options;
    const struct model_version *version = &replica->placement.version;
    if (options->serve_workers == 0 || options->device.kind != DEVICE_CPU ||
        version->pool.hosts == 0)
        return false;
    const uint64_t expert_bytes = routed_expert_bytes(version);
    const uint64_t borne_bytes =
        options->memory_is_divided
            ? (version->weight_bytes + expert_bytes) / options->serve_workers
            : version->weight_bytes + expert_bytes / version->pool.hosts * version->pool.copies;
    return borne_bytes + options->kv_memory_bytes > options->memory_bytes;
}

/* The whole model's time: ranks wait for each other's reads, and under `serve` share a disk. */
uint32_t replica_paging_ms(const struct replica *replica)
{
    const struct model_version *version = &replica->placement.version;
    uint64_t bytes = replica->facts.paged ? replica->facts.model_weight_bytes : 0;
    if (replica_pool_is_paged(replica))
        bytes = version->weight_bytes + routed_expert_bytes(version);
    return (uint32_t)MIN_OF(bytes / PAGED_READ_BYTES_PER_MS, (uint64_t)PAGED_MAX_PATIENCE_MS);
}

uint32_t replica_patience_ms(const struct replica *replica)
{
    const struct worker_options *options = replica->all->options;
    uint64_t patience_ms = 0;
    if (replica->placement.part == PLACED_ATTENTION && replica_is_seat(replica))
        patience_ms = worker_peer_timeout_ms(options) + options->expert_wait_ms;
    return (uint32_t)patience_ms + replica_paging_ms(replica);
}

struct replica_label replica_label(const struct replica *replica)
{
    const struct placed_replica *placed = &replica->placement;
    struct replica_label label;
    const int used = snprintf(label.text, sizeof label.text, "model=%s version=%s", placed->model,
                              placed->version.id);
    if (placed->part == PLACED_EXPERTS)
        (void)snprintf(label.text + used, sizeof label.text - (size_t)used, " part=experts");
    else if (replica_is_seat(replica))
        (void)snprintf(label.text + used, sizeof label.text - (size_t)used,
                       " group=%s epoch=%u rank=%u", placed->seat.group, placed->seat.epoch,
                       placed->seat.rank);
    return label;
}
