/* replica_hosting.c: the life of a part of a pool, which has no engine, seat or KV. */
#include <string.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/size.h"
#include "worker/replica_steps.h"

enum {
    /* For replicas that have yet to read the table that leaves it out. */
    LONGEST_RETIREMENT_MS = 10000
};

enum status replica_start_hosting(struct replica *replica, uint32_t thread_count, struct error *err)
{
    const struct replicas *all = replica->all;
    const struct keeper_config config = {
        .version = replica->placement.version,
        .cache_dir = all->options->cache_dir,
        .cache_limit_bytes = all->options->cache_limit_bytes,
        .thread_count = thread_count,
        .device = runner_device(all->runner),
        .changed = all->callbacks->wake,
        .owner = all->owner,
    };
    TRY(hosting_start(&config, &replica->hosting, err));
    replica->hosted = (struct hosted_experts){0};
    replica->facts = (struct model_facts){.numerics_class = all->backend->numerics_class,
                                          .paged = replica_pool_is_paged(replica)};
    log_info("loading experts %s", replica_label(replica).text);
    if (replica->facts.paged)
        log_warn("the experts do not fit in memory, so steps will read them from disk, which is "
                 "slow, and get %u ms longer; add memory, or load the model afresh with --quant",
                 replica_paging_ms(replica));
    replica_enter(replica, REPLICA_PHASE_HOSTING);
    return STATUS_OK;
}

bool replica_experts_are_used(const struct replica *replica)
{
    if (replica->hosting->door != NULL && expert_door_has_callers(replica->hosting->door))
        return true;
    for (uint32_t slot = 0; slot < WORKER_MAX_REPLICAS; slot++) {
        const struct replica *each = &replica->all->items[slot];
        if (each->reach != NULL && expert_reach_view(each->reach)->uses_own &&
            strcmp(each->placement.version.id, replica->placement.version.id) == 0)
            return true;
    }
    return false;
}

struct other_memory replica_measure_others(const struct replica *replica)
{
    struct other_memory others = {.held_bytes = replica_others_bytes(replica, false)};
    for (uint32_t slot = 0; slot < WORKER_MAX_REPLICAS; slot++) {
        const struct replica *host = &replica->all->items[slot];
        if (host->phase == REPLICA_PHASE_VACANT || host->placement.part != PLACED_EXPERTS)
            continue;
        if (replica_holds_memory(host))
            others.expert_bytes += host->facts.weight_bytes;
        if (!host->placed)
            continue;
        struct keeper_view kept = {0};
        if (host->hosting != NULL)
            expert_keeper_view(host->hosting->keeper, &kept);
        const uint64_t granted_bytes =
            MIN_OF(host->placement.expert_bytes, replica->all->options->memory_bytes);
        others.promised_bytes += granted_bytes - MIN_OF(kept.bytes_now, granted_bytes);
        others.starting_hosts += host->hosting == NULL || host->hosting->service == NULL;
    }
    return others;
}

static enum status check_and_serve(struct replica *replica, const struct keeper_view *kept,
                                   struct error *err)
{
    struct hosting *hosting = replica->hosting;
    if (replica->hosted.store == NULL) {
        replica->hosted.store = kept->store;
        memcpy(replica->facts.fingerprint, kept->fingerprint, sizeof kept->fingerprint);
        replica_announce(replica);
    }
    TRY(replica_check_fingerprint(replica, err));
    if (hosting->service == NULL) {
        const struct expert_terms terms = replica_terms(replica);
        TRY(hosting_serve(hosting, kept, &terms, replica->all->options, replica_paging_ms(replica),
                          &replica->all->doors, err));
    }
    *err = expert_service_stats(hosting->service).fault;
    return err->status;
}

/* After a load has failed it serves what it has, and tries again later or with the next table. */
static void take_outcome(struct replica *replica, const struct keeper_view *kept)
{
    struct hosted_experts *hosted = &replica->hosted;
    if (kept->failure_count != hosted->failure_count) {
        hosted->failure_count = kept->failure_count;
        hosted->must_retry = kept->failure.status != STATUS_OK;
        if (hosted->must_retry)
            replica_fail(replica, &kept->failure);
    }
    const bool has_recovered = replica->failure.status != STATUS_OK && kept->generation != 0 &&
                               kept->failure.status == STATUS_OK;
    if (kept->generation == replica->table_generation && !has_recovered &&
        kept->bytes == replica->facts.weight_bytes)
        return;
    if (kept->failure.status == STATUS_OK) {
        log_write(replica->table_generation == 0 ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG,
                  "hosting %s of experts %s generation=%llu", size_format(kept->bytes).text,
                  replica_label(replica).text, (unsigned long long)kept->generation);
        replica->failure.status = STATUS_OK;
        replica->failure_count = 0;
    }
    replica->table_generation = kept->generation;
    replica->facts.weight_bytes = kept->bytes;
    replica_announce(replica);
}

static enum status follow_table(struct replica *replica, const struct keeper_view *kept,
                                struct error *err)
{
    const struct pool_watch *pool = replica->pool;
    struct hosted_experts *hosted = &replica->hosted;
    if (pool->serial == hosted->serial &&
        !(hosted->must_retry && replica_now_ms(replica) >= replica->retry_ms))
        return STATUS_OK;
    TRY(pool_watch_check(pool, &kept->shape, replica->facts.numerics_class, err));
    struct expert_table *table = expert_table_copy(pool->record.table);
    if (table == NULL)
        return STATUS_OK; /* Until the next advance. */
    expert_keeper_want(replica->hosting->keeper, table,
                       expert_record_find_host(&pool->record, replica->all->identity->id));
    hosted->serial = pool->serial;
    hosted->must_retry = false;
    return STATUS_OK;
}

static enum status keep_hosting(struct replica *replica, struct error *err)
{
    static const struct load_progress no_table = {.activity = "waiting for the table of experts"};
    struct keeper_view kept;
    expert_keeper_view(replica->hosting->keeper, &kept);
    if (kept.store == NULL) {
        *err = kept.failure;
        return err->status;
    }
    TRY(check_and_serve(replica, &kept, err));
    take_outcome(replica, &kept);
    TRY(follow_table(replica, &kept, err));
    expert_door_advance(replica->hosting->door,
                        replica_is_ready(replica) && !replica->hosted.stalled);
    if (replica->pool->record.table == NULL)
        replica_show(replica, &no_table);
    else if (kept.progress.activity[0] == '\0')
        replica_show(replica, &kept.progress);
    return STATUS_OK;
}

void replica_watch_hosting(struct replica *replica)
{
    struct keeper_view kept;
    expert_keeper_view(replica->hosting->keeper, &kept);
    if (kept.progress.activity[0] != '\0')
        replica_show(replica, &kept.progress);
}

void replica_advance_hosting(struct replica *replica)
{
    const uint64_t now_ms = replica_now_ms(replica);
    struct error err;
    if (replica->placed)
        replica->hosted.retire_ms = now_ms + LONGEST_RETIREMENT_MS;
    if (keep_hosting(replica, &err) != STATUS_OK)
        replica_fail(replica, &err);
    else if (replica->placed ||
             (replica_experts_are_used(replica) && now_ms < replica->hosted.retire_ms))
        return;
    replica->table_generation = 0;
    replica_unload(replica);
}
