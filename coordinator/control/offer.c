/* offer.c: the sharing of a worker's memory. */
#include "coordinator/control/offer.h"

#include <string.h>

#include "base/macros.h"

/* Sizes come from records, which may hold anything: these saturate. */
static uint64_t sum(uint64_t a, uint64_t b)
{
    return a + MIN_OF(b, UINT64_MAX - a);
}

static uint64_t less(uint64_t a, uint64_t b)
{
    return a - MIN_OF(a, b);
}

static uint64_t product(uint64_t a, uint64_t b)
{
    return b != 0 && a > UINT64_MAX / b ? UINT64_MAX : a * b;
}

uint64_t seat_replica_bytes(const struct seat *seat, const struct placed_replica *replica)
{
    if (replica->part == PLACED_EXPERTS)
        return replica->expert_bytes;
    uint64_t chosen = seat->worker->record->kv_memory_bytes;
    uint64_t weight_bytes =
        replica->seat.group[0] != '\0' ? replica->seat.weight_bytes : replica->version.weight_bytes;
    return sum(weight_bytes, chosen != 0 ? chosen : replica->kv_memory_bytes);
}

struct usage {
    uint64_t bytes[HORIZON_COUNT];
    uint32_t replicas[HORIZON_COUNT];
    uint32_t pool_parts[HORIZON_COUNT]; /* Of those. */
    bool leads[HORIZON_COUNT];          /* A replica of the version in question. */
    const struct seat *rival;
};

static void use_until(struct usage *usage, enum horizon last, uint64_t bytes, enum placed_part part,
                      bool leads)
{
    for (enum horizon horizon = HORIZON_NOW; horizon <= last; horizon++) {
        usage->bytes[horizon] = sum(usage->bytes[horizon], bytes);
        usage->replicas[horizon]++;
        usage->pool_parts[horizon] += part == PLACED_EXPERTS;
        usage->leads[horizon] |= leads && part != PLACED_EXPERTS;
    }
}

static bool has_no_replica(const struct usage *usage, enum horizon horizon)
{
    return usage->replicas[horizon] == usage->pool_parts[horizon] &&
           usage->replicas[horizon] < WORKER_MAX_REPLICAS;
}

static bool is_old(const struct cluster_view *view, const struct placed_replica *replica)
{
    const struct view_model *model = view_find_model(view, replica->model);
    if (model == NULL || model->unreadable)
        return model == NULL;
    int index = model_version_index(&model->record, replica->version.id);
    return index < 0 || model->record.roles[index] == VERSION_OLD;
}

static bool is_replaced(const struct demand *demand, const char *version_id, enum placed_part part,
                        const char *group)
{
    if (strcmp(version_id, demand->version->id) != 0)
        return false;
    if (part == PLACED_EXPERTS)
        return demand->hosts_experts;
    return demand->replaces != NULL && strcmp(group, demand->replaces) == 0;
}

static enum horizon last_horizon(const struct fleet *fleet, const struct demand *demand,
                                 const struct placed_replica *replica)
{
    const bool is_own = strcmp(replica->version.id, demand->version->id) == 0;
    /* A pool stays whole for as long as its version is served. */
    if (replica->part == PLACED_EXPERTS)
        return !is_own && is_old(fleet->view, replica) ? HORIZON_NOW : HORIZON_ALONE;
    if (is_own)
        return HORIZON_SOON;
    if (is_old(fleet->view, replica))
        return HORIZON_NOW;
    return strcmp(replica->model, demand->model) == 0 ? HORIZON_CLEARED : HORIZON_ALONE;
}

static bool is_paged(const struct seat *seat, const struct placed_replica *replica)
{
    return replica->part == PLACED_WHOLE && replica->seat.group[0] == '\0' &&
           seat_replica_bytes(seat, replica) > seat->worker->record->memory_bytes;
}

/* A paged replica evicts the pages of every worker in its memory pool, so it and another model each
 * count as filling all of those workers. */
static void add_rivals(const struct fleet *fleet, const struct seat *seat,
                       const struct demand *demand, struct usage *usage)
{
    const struct worker_record *record = seat->worker->record;
    for (const struct seat *other = seat->next_on_host; record->memory_pool != 0 && other != seat;
         other = other->next_on_host) {
        if (other->absent || other->worker->record == NULL ||
            other->worker->record->memory_pool != record->memory_pool)
            continue;
        for (uint32_t i = 0; i < seat_replica_count(other); i++) {
            const struct placed_replica *placed = &other->placement->replicas[i];
            if (strcmp(placed->model, demand->model) == 0 ||
                !(demand->paged || is_paged(other, placed)))
                continue;
            use_until(usage, last_horizon(fleet, demand, placed), record->memory_bytes,
                      PLACED_WHOLE, false);
            usage->rival = other;
        }
    }
}

/* A replica holds its memory until its worker stops reporting it. */
static struct usage measure_usage(const struct fleet *fleet, const struct seat *seat,
                                  const struct demand *demand)
{
    const char *version_id = demand->version->id;
    struct usage usage = {0};
    for (uint32_t i = 0; i < seat_replica_count(seat); i++) {
        const struct placed_replica *replica = &seat->placement->replicas[i];
        if (!is_replaced(demand, replica->version.id, replica->part, replica->seat.group))
            use_until(&usage, last_horizon(fleet, demand, replica),
                      seat_replica_bytes(seat, replica), replica->part,
                      replica->seat.rank == 0 && strcmp(replica->version.id, version_id) == 0);
    }
    const struct worker_record *record = seat->worker->record;
    for (uint32_t i = 0; i < record->replica_count; i++) {
        const struct replica_report *report = &record->replicas[i];
        if (report->state != REPLICA_FAILED &&
            !is_replaced(demand, report->version_id, report->part, report->group) &&
            placement_find_reported(seat->placement, report) == NULL)
            use_until(&usage, HORIZON_NOW, sum(report->weight_bytes, report->kv_memory_bytes),
                      report->part,
                      report->rank == 0 && strcmp(report->version_id, version_id) == 0);
    }
    add_rivals(fleet, seat, demand, &usage);
    return usage;
}

uint32_t version_context_blocks(const struct model_version *version)
{
    uint64_t tokens = version->max_context != 0 ? version->max_context : version->model_context;
    return (uint32_t)DIV_UP(tokens, KV_BLOCK_TOKENS);
}

uint32_t version_least_blocks(const struct model_version *version)
{
    uint32_t blocks = version_context_blocks(version);
    return version->max_context != 0 ? blocks : MIN_OF(blocks, FLEET_MIN_CONTEXT / KV_BLOCK_TOKENS);
}

uint64_t seat_least_kv_bytes(const struct seat *seat, const struct model_version *version)
{
    const uint64_t chosen = seat->worker->record->kv_memory_bytes;
    return chosen != 0 ? chosen : product(version_least_blocks(version), version->kv_block_bytes);
}

/* A replica takes half of the free memory, weights included, so that its next version or another
 * model of its size fits beside it on equal terms. Heavier weights would leave little KV that way,
 * so KV gets at least a quarter of what they leave; and half, once no twin could fit. */
static uint64_t shared_kv_bytes(uint64_t free_bytes, uint64_t weight_bytes)
{
    uint64_t spare_bytes = less(free_bytes, weight_bytes);
    if (weight_bytes >= free_bytes / 2)
        return spare_bytes / 2;
    return MAX_OF(free_bytes / 2 - weight_bytes, spare_bytes / 4);
}

/* Weights are mapped, and may be larger than memory: they never count for more than 3/4 of it. */
static uint64_t lone_kv_bytes(uint64_t memory_bytes, uint64_t weight_bytes)
{
    return (memory_bytes - MIN_OF(weight_bytes, memory_bytes / 4 * 3)) / 2;
}

/* A GPU's memory is too dear to keep for a twin. The margin is for weights that were misjudged. */
static uint64_t gpu_kv_bytes(uint64_t free_bytes, uint64_t weight_bytes)
{
    return less(free_bytes, weight_bytes) / 20 * 19;
}

/* Workers in one pool each count all of its memory. They share the pages of their weights, so only
 * KV is divided; and it comes out of what the others' replicas have left. */
static uint64_t pooled_kv_bytes(const struct seat *seat, uint64_t share_bytes, uint64_t spare_bytes)
{
    uint32_t pool = seat->worker->record->memory_pool;
    uint64_t sharers = 1;
    for (const struct seat *other = seat->next_on_host; pool != 0 && other != seat;
         other = other->next_on_host) {
        const struct worker_record *record = other->worker->record;
        if (record == NULL || record->memory_pool != pool)
            continue;
        sharers++;
        for (uint32_t i = 0; other->placement != NULL && i < other->placement->count; i++)
            spare_bytes = less(spare_bytes, sum(other->placement->replicas[i].kv_memory_bytes,
                                                other->placement->replicas[i].expert_bytes));
    }
    return MIN_OF(share_bytes, spare_bytes) / sharers;
}

static uint64_t kv_share_bytes(const struct fleet *fleet, const struct seat *seat,
                               const struct usage *usage, const struct demand *demand)
{
    const uint64_t weight_bytes = demand->weight_bytes;
    uint64_t memory_bytes = seat->worker->record->memory_bytes;
    uint64_t free_bytes = less(memory_bytes, usage->bytes[HORIZON_ALONE]);
    if (seat_has_gpu(seat))
        return gpu_kv_bytes(free_bytes, weight_bytes);
    if (fleet->standalone && has_no_replica(usage, HORIZON_ALONE))
        return lone_kv_bytes(memory_bytes, sum(weight_bytes, usage->bytes[HORIZON_ALONE]));
    if (demand->paged)
        return pooled_kv_bytes(seat, lone_kv_bytes(memory_bytes, weight_bytes), memory_bytes / 4);
    return pooled_kv_bytes(seat, shared_kv_bytes(free_bytes, weight_bytes),
                           less(free_bytes, weight_bytes));
}

struct offer fleet_offer(const struct fleet *fleet, const struct seat *seat,
                         const struct demand *demand)
{
    const struct worker_record *record = seat->worker->record;
    struct usage usage = measure_usage(fleet, seat, demand);
    uint64_t least = product(version_least_blocks(demand->version), demand->block_bytes);
    uint64_t usable = product(product(version_context_blocks(demand->version), demand->block_bytes),
                              record->max_batch);
    uint64_t share = kv_share_bytes(fleet, seat, &usage, demand);
    uint64_t ideal = MAX_OF(MIN_OF(share, usable), least);

    /* KV is sized once, at load: what is about to leave may cost a replica only half of it. */
    struct offer offer = {.min_kv_bytes = MAX_OF(ideal / 2, least), .rival = usage.rival};
    if (record->kv_memory_bytes != 0)
        offer.min_kv_bytes = ideal = record->kv_memory_bytes;
    uint64_t needed_bytes = sum(demand->weight_bytes, offer.min_kv_bytes);
    for (enum horizon horizon = HORIZON_NOW; horizon < HORIZON_COUNT; horizon++) {
        offer.full[horizon] = usage.replicas[horizon] >= WORKER_MAX_REPLICAS;
        offer.can_lead[horizon] = !usage.leads[horizon];
        offer.free_bytes[horizon] = less(record->memory_bytes, usage.bytes[horizon]);
        offer.fits[horizon] =
            (fleet->standalone && has_no_replica(&usage, horizon)) ||
            (demand->paged && usage.replicas[horizon] == 0) ||
            (!offer.full[horizon] && (offer.can_lead[horizon] || !demand->leads) &&
             needed_bytes <= offer.free_bytes[horizon]);
    }
    offer.kv_bytes = usage.replicas[HORIZON_NOW] == 0 ||
                             (fleet->standalone && has_no_replica(&usage, HORIZON_NOW))
                         ? ideal
                         : MIN_OF(ideal, less(offer.free_bytes[HORIZON_NOW], demand->weight_bytes));
    return offer;
}

/* Hosts in one memory pool have different experts, so they have no pages in common. */
uint64_t fleet_expert_room(const struct fleet *fleet, const struct seat *seat, const char *model,
                           const struct model_version *version, enum horizon horizon)
{
    const struct worker_record *record = seat->worker->record;
    const struct demand demand = {.model = model, .version = version, .hosts_experts = true};
    const struct usage usage = measure_usage(fleet, seat, &demand);
    uint64_t free_bytes = less(record->memory_bytes, usage.bytes[horizon]);
    uint64_t sharers = 1;
    for (const struct seat *other = seat->next_on_host; record->memory_pool != 0 && other != seat;
         other = other->next_on_host) {
        if (other->absent || other->worker->record == NULL ||
            other->worker->record->memory_pool != record->memory_pool)
            continue;
        sharers++;
        for (uint32_t i = 0; i < seat_replica_count(other); i++) {
            const struct placed_replica *placed = &other->placement->replicas[i];
            if (!is_replaced(&demand, placed->version.id, placed->part, placed->seat.group) &&
                last_horizon(fleet, &demand, placed) >= horizon)
                free_bytes = less(free_bytes, sum(placed->kv_memory_bytes, placed->expert_bytes));
        }
    }
    return usage.replicas[horizon] < WORKER_MAX_REPLICAS ? free_bytes / sharers : 0;
}
