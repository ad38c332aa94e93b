/* replica_pool.c: what its version's pool adds to the life of a replica or seat that uses it. */
#include <stdio.h>
#include <string.h>

#include "worker/replica_steps.h"

struct expert_terms replica_terms(const struct replica *replica)
{
    struct expert_terms terms = {0};
    memcpy(terms.version_id, replica->placement.version.id, sizeof terms.version_id);
    memcpy(terms.fingerprint, replica->facts.fingerprint, sizeof terms.fingerprint);
    (void)snprintf(terms.numerics_class, sizeof terms.numerics_class, "%s",
                   replica->facts.numerics_class);
    return terms;
}

void replica_watch_pool(struct replica *replica)
{
    const struct replicas *all = replica->all;
    struct error err;
    if (replica->placement.part != PLACED_WHOLE && replica->pool == NULL &&
        replica_now_ms(replica) >= replica->retry_ms &&
        pool_watch_create(all->membership, replica->placement.version.id, all->callbacks->wake,
                          all->owner, &replica->pool, &err) != STATUS_OK)
        replica_fail(replica, &err);
}

/* The first rank of each team does. */
static bool dispatches(const struct replica *replica)
{
    const struct group_seat *seat = &replica->placement.seat;
    return replica->placement.part == PLACED_ATTENTION &&
           (!replica_is_seat(replica) || seat->rank % seat->layout.tp == 0);
}

static struct expert_reach *create_reach(const struct replica *replica)
{
    const struct replicas *all = replica->all;
    const struct model_description *model = &replica->loaded->model->weights.description;
    const struct reach_config config = {
        .lines = {.loop = all->loop,
                  .key = all->options->key,
                  .terms = replica_terms(replica),
                  .own_host = all->identity->host,
                  .device = replica->loaded->device,
                  .tcp_only = all->options->group_transport == GROUP_TRANSPORT_TCP,
                  .answer_ms = worker_peer_timeout_ms(all->options) + replica_paging_ms(replica),
                  .changed = all->callbacks->wake,
                  .owner = all->owner},
        .membership = all->membership,
        .pool = replica->pool,
        .model = model,
        .layers = replica_is_seat(replica) ? replica->placement.seat.share.layers
                                           : (struct range){0, model->layer_count},
        .wait_ms = all->options->expert_wait_ms,
    };
    return expert_reach_create(&config);
}

static struct expert_store *find_own_experts(const struct replica *replica)
{
    for (uint32_t slot = 0; slot < WORKER_MAX_REPLICAS; slot++) {
        const struct replica *host = &replica->all->items[slot];
        if (host->phase == REPLICA_PHASE_HOSTING && replica_is_ready(host) &&
            strcmp(host->placement.version.id, replica->placement.version.id) == 0 &&
            strcmp(host->facts.fingerprint, replica->facts.fingerprint) == 0)
            return host->hosted.store;
    }
    return NULL;
}

/* A leaving host waits for its callers, so those that leave too must not wait for it. */
static bool may_rest(const struct replica *replica)
{
    return replica->all->leaving && replica->phase != REPLICA_PHASE_ASSISTING &&
           replica->request_count == 0;
}

void replica_advance_attention(struct replica *replica)
{
    if (replica->pool == NULL)
        return;
    if (replica->reach == NULL && replica->loaded != NULL && dispatches(replica))
        replica->reach = create_reach(replica); /* Without memory, it tries again. */
    if (replica->reach != NULL &&
        expert_reach_advance(replica->reach, find_own_experts(replica), may_rest(replica)))
        replica_announce(replica);
    if (replica->placed || may_rest(replica) || replica_reaches_experts(replica))
        replica->hopeful_ms = replica_now_ms(replica);
    const struct expert_table *table = replica->pool->record.table;
    if (table != NULL && table->generation != replica->table_generation) {
        replica->table_generation = table->generation;
        replica_announce(replica);
    }
}

bool replica_reaches_experts(const struct replica *replica)
{
    return !dispatches(replica) ||
           (replica->reach != NULL && expert_reach_view(replica->reach)->complete);
}

enum status replica_connect_pool(struct replica *replica, struct expert_outlet **out,
                                 struct error *err)
{
    *out = NULL;
    return replica->reach != NULL ? expert_reach_connect(replica->reach, out, err) : STATUS_OK;
}

void replica_end_reach(struct replica *replica)
{
    expert_reach_destroy(replica->reach);
    replica->reach = NULL;
}
