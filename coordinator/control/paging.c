/* paging.c: compares a version with each worker as if that were empty, so that the verdict does not
 * follow what other models come and go. */
#include "coordinator/control/paging.h"

#include "coordinator/control/model_edit.h"
#include "coordinator/control/offer.h"

static bool could_hold(const struct seat *seat, const struct model_version *version)
{
    const uint64_t memory_bytes = seat->worker->record->memory_bytes;
    return version->weight_bytes <= memory_bytes &&
           seat_least_kv_bytes(seat, version) <= memory_bytes - version->weight_bytes;
}

/* KV cannot be paged, and must leave room for the weights to pass through. */
bool seat_would_page(const struct seat *seat, const struct model_version *version)
{
    const struct worker_record *record = seat->worker->record;
    return record != NULL && !seat_has_gpu(seat) && !could_hold(seat, version) &&
           seat_least_kv_bytes(seat, version) <= record->memory_bytes / 2;
}

/* Whether it has, or leads, a replica that is not paged. */
static bool has_resident(const struct seat *seat, const struct model_version *version)
{
    const struct placed_replica *placed = placement_find(seat->placement, version->id);
    return placed != NULL && (placed->seat.group[0] != '\0' || seat->worker->record == NULL ||
                              could_hold(seat, version));
}

enum paging paging_judge(const struct fleet *fleet, const struct model_record *model,
                         const struct model_version *version)
{
    if (fleet->standalone || model->tp != 1 || model->pp != 1 || version->pool.hosts != 0)
        return PAGING_BARRED;
    /* A version that serves from memory is not replaced by one that would crawl. */
    const struct model_version *current = model_with_role(model, VERSION_CURRENT);
    const bool is_next = current != NULL && version == model_with_role(model, VERSION_NEXT);
    enum paging paging = PAGING_ALLOWED;
    for (const struct seat *seat = fleet->seats; seat < fleet->seats + fleet->count; seat++) {
        if (seat->standing == STANDING_GONE)
            continue;
        if (seat->worker->record != NULL && seat_matches(seat, &model->selector) &&
            seat_suits(fleet, seat, version) && could_hold(seat, version))
            return PAGING_NEEDLESS;
        if (is_next && has_resident(seat, current))
            paging = PAGING_BARRED;
        else if (paging == PAGING_ALLOWED && has_resident(seat, version))
            paging = PAGING_PENDING;
    }
    return paging;
}
