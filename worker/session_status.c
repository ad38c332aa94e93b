/* session_status.c: what coordinators are told of the worker, its replicas and its seats. */
#include <string.h>

#include "proto/wire.h"
#include "worker/session.h"

static void add_facts(Shoal__Internal__Replica *out, const struct model_facts *facts)
{
    out->fingerprint = wire_string(facts->fingerprint);
    out->numerics_class = wire_string(facts->numerics_class);
    out->max_context = facts->max_context;
    out->vocab_size = facts->vocab_size;
    out->max_batch = facts->max_batch;
    out->kv_blocks = facts->kv_blocks;
    out->weight_bytes = facts->weight_bytes;
    out->paged = facts->paged;
}

static void add_ranks(struct replica_draft *draft, const struct replica *replica)
{
    const struct group_view *view = group_view(replica->group);
    Shoal__Internal__Replica *out = &draft->told;
    out->lost_worker = wire_string(view->lost_worker);
    out->ranks = draft->rank_list;
    for (uint32_t rank = 0; rank < layout_rank_count(replica->placement.seat.layout); rank++) {
        const struct group_rank_view *seen = &view->ranks[rank];
        if (!seen->joined)
            continue;
        Shoal__Internal__Rank *told = draft->rank_list[out->n_ranks++] = &draft->ranks[rank];
        shoal__internal__rank__init(told);
        told->rank = rank;
        told->worker_id = wire_string(seen->worker_id);
        told->leaving = seen->leaving;
        told->transport = wire_string(seen->transport);
    }
}

static Shoal__Internal__Replica *describe(struct replica_draft *draft,
                                          const struct replica *replica)
{
    static const Shoal__Internal__ReplicaState states[] = {
        [REPLICA_LOADING] = SHOAL__INTERNAL__REPLICA_STATE__REPLICA_STATE_LOADING,
        [REPLICA_READY] = SHOAL__INTERNAL__REPLICA_STATE__REPLICA_STATE_READY,
        [REPLICA_FAILED] = SHOAL__INTERNAL__REPLICA_STATE__REPLICA_STATE_FAILED,
        [REPLICA_RETIRING] = SHOAL__INTERNAL__REPLICA_STATE__REPLICA_STATE_RETIRING,
    };
    const struct replica_report *report = &draft->report;
    Shoal__Internal__Replica *out = &draft->told;
    draft->report = replica_report(replica);
    shoal__internal__replica__init(out);
    out->version_id = wire_string(report->version_id);
    out->state = states[report->state];
    out->group = wire_string(report->group);
    out->epoch = report->epoch;
    out->rank = report->rank;
    if (replica->group != NULL && replica_takes_requests(replica))
        add_ranks(draft, replica);
    out->hosts_experts = report->part == PLACED_EXPERTS;
    if (replica_is_ready(replica))
        add_facts(out, &replica->facts);
    if (replica_is_ready(replica) && !out->hosts_experts)
        out->kv_block_bytes = engine_block_bytes(&replica->loaded->model->weights.description);
    if (report->state == REPLICA_FAILED) {
        out->detail = wire_string(report->reason);
    } else {
        out->detail = wire_string(replica_activity(replica));
        out->progress_done = replica->progress.done;
        out->progress_total = replica->progress.total;
    }
    return out;
}

/* A retiring replica is listed only while it is ready, and then in place of its successor. */
static bool is_listed(const struct replica *replica)
{
    if (replica_is_ready(replica))
        return true;
    const char *id = replica->placement.version.id;
    return replica->placed && (!replica_takes_requests(replica) ||
                               replicas_find_serving(replica->all, id, strlen(id)) == NULL);
}

void sessions_draft_status(const struct sessions *sessions, struct status_draft *draft)
{
    Shoal__Internal__WorkerStatus *status = &draft->status;
    shoal__internal__worker_status__init(status);
    status->leaving = sessions->leaving;
    status->stalled = sessions->stalled;
    if (sessions->fault != NULL)
        status->fault = wire_string(sessions->fault);
    status->replicas = draft->replica_list;
    status->shards = draft->shard_list;
    for (uint32_t slot = 0; slot < WORKER_MAX_REPLICAS; slot++) {
        const struct replica *replica = &sessions->replicas->items[slot];
        if (!is_listed(replica))
            continue;
        Shoal__Internal__Replica *told = describe(&draft->replicas[slot], replica);
        if (replica_takes_requests(replica))
            status->replicas[status->n_replicas++] = told;
        else
            status->shards[status->n_shards++] = told;
    }
}
