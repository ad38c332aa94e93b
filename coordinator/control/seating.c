/* seating.c: the placement records of a replica's workers, and the events that tell of them. */
#include "coordinator/control/seating.h"

#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "base/size.h"

/* Another leader's clock, or this one's count, differs. */
static void name_group(struct plan *plan, const struct census *census, const char *lead,
                       char out[VERSION_ID_BYTES])
{
    const uint64_t numbers[] = {plan->now_ms, ++plan->groups_named};
    struct sha256 hash;
    uint8_t digest[SHA256_BYTES];
    sha256_init(&hash);
    sha256_field(&hash, census->version->id, strlen(census->version->id));
    sha256_field(&hash, lead, strlen(lead));
    sha256_field(&hash, numbers, sizeof numbers);
    sha256_final(&hash, digest);
    hex_encode(digest, VERSION_ID_BYTES / 2, out);
}

static void unseat(struct plan *plan, const struct census *census, const struct member *member)
{
    const struct placed_replica *placed = census_placed(census, member);
    if (placed != NULL)
        plan_remove(plan, &census->fleet->seats[member->seat], placed);
}

/* One that the plan has no room for is a stray in the next step. */
static void dismiss(struct plan *plan, const struct census *census, const struct member *member)
{
    if (member->holding != HOLDING_FAILED && plan_make_room(plan, 1))
        unseat(plan, census, member);
}

static bool is_broken(const struct census_row *replica)
{
    return replica->member_count > 1 &&
           (replica->holding == HOLDING_LOST || replica->holding == HOLDING_FAILED);
}

static struct group_seat begin_seat(struct plan *plan, const struct census *census,
                                    const struct draft *draft, const struct census_row *replaces)
{
    struct group_seat seat = {0};
    if (layout_rank_count(draft->layout) == 1)
        return seat;
    const struct worker_record *lead = census->fleet->seats[draft->ranks[0].seat].worker->record;
    seat.layout = draft->layout;
    memcpy(seat.lead, lead->id, sizeof seat.lead);
    memcpy(seat.lead_address, lead->data_address, sizeof seat.lead_address);
    if (replaces != NULL && is_broken(replaces)) {
        memcpy(seat.group, replaces->members->group, sizeof seat.group);
        seat.epoch = replaces->members->epoch;
    } else {
        name_group(plan, census, lead->id, seat.group);
    }
    seat.epoch++;
    return seat;
}

static void seat_rank(struct plan *plan, const struct census *census, const struct draft *draft,
                      const struct group_seat *common, uint32_t rank)
{
    const struct draft_rank *drafted = &draft->ranks[rank];
    struct seat *seat = &census->fleet->seats[drafted->seat];
    const struct placed_replica *stray =
        placement_find_seat(seat->placement, census->version->id, common->group);
    if (stray != NULL)
        plan_remove(plan, seat, stray);
    struct placement_record *record = plan_edit_seat(plan, seat);
    struct placed_replica *placed = &record->replicas[record->count++];
    *placed = (struct placed_replica){.version = *census->version,
                                      .kv_memory_bytes = drafted->kv_bytes,
                                      .part = census->version->pool.hosts != 0 ? PLACED_ATTENTION
                                                                               : PLACED_WHOLE,
                                      .seat = *common};
    memcpy(placed->model, census->model->name, sizeof placed->model);
    if (!layout_equal(draft->layout, census->layout))
        placed->stands_in_for = census->layout;
    if (common->group[0] == '\0')
        return;
    placed->seat.rank = rank;
    placed->seat.share = drafted->share;
    placed->seat.weight_bytes = drafted->weight_bytes;
}

static void note_placed(struct plan *plan, const struct census *census, const struct draft *draft,
                        const struct group_seat *seat, const char *reason)
{
    const struct seat *seats = census->fleet->seats;
    const char *lead = seats[draft->ranks[0].seat].worker->id;
    const char *separator = reason != NULL ? ": " : "";
    reason = reason != NULL ? reason : "";
    /* Under `serve` only the worker can tell, since it may share the pages of its weights. */
    if (seat->group[0] == '\0' && !census->fleet->standalone &&
        seat_would_page(&seats[draft->ranks[0].seat], census->version)) {
        plan_note(plan, LOG_LEVEL_WARN, "replica_placed", lead,
                  "%s is to load %.200s (version %s), though its %s cannot hold %s of weights "
                  "beside %s of KV: it will read them from disk as it runs%s%s",
                  lead, census->model->name, census->version->id,
                  size_format(seats[draft->ranks[0].seat].worker->record->memory_bytes).text,
                  size_format(draft->ranks[0].weight_bytes).text,
                  size_format(draft->ranks[0].kv_bytes).text, separator, reason);
        return;
    }
    if (seat->group[0] == '\0') {
        plan_note(plan, LOG_LEVEL_INFO, "replica_placed", lead,
                  "%s is to load %s (version %s), with room for %s of weights and %s of KV%s%s",
                  lead, census->model->name, census->version->id,
                  size_format(draft->ranks[0].weight_bytes).text,
                  size_format(draft->ranks[0].kv_bytes).text, separator, reason);
        return;
    }
    char workers[EVENT_MESSAGE_BYTES / 2] = "";
    uint32_t count = layout_rank_count(draft->layout);
    uint32_t named = 0;
    for (size_t length = 0; named < count && length + MEMBER_ID_BYTES + 2 < sizeof workers; named++)
        length +=
            (size_t)snprintf(workers + length, sizeof workers - length, "%s%s",
                             named > 0 ? ", " : "", seats[draft->ranks[named].seat].worker->id);
    plan_note(plan, LOG_LEVEL_INFO, seat->epoch == 1 ? "group_placed" : "group_reseated", lead,
              "%s%s are to run %.200s (version %s) as tp %u x pp %u, in group %s, epoch %u%s%s",
              workers, named < count ? " and others" : "", census->model->name, census->version->id,
              draft->layout.tp, draft->layout.pp, seat->group, seat->epoch, separator, reason);
}

void seating_place(struct plan *plan, struct census *census, const struct draft *draft,
                   const struct census_row *replaces, const char *reason)
{
    const uint32_t count = layout_rank_count(draft->layout);
    if (!plan_make_room(plan, count))
        return;
    const struct group_seat seat = begin_seat(plan, census, draft, replaces);
    for (uint32_t i = 0; i < count; i++) {
        const struct member *former = census_find_member(replaces, draft->ranks[i].seat);
        if (former != NULL)
            unseat(plan, census, former);
        seat_rank(plan, census, draft, &seat, i);
    }
    for (uint32_t i = 0; replaces != NULL && i < replaces->member_count; i++)
        if (!draft_has_seat(draft, replaces->members[i].seat))
            dismiss(plan, census, &replaces->members[i]);
    note_placed(plan, census, draft, &seat, reason);
    if (count == 1 && replaces == NULL)
        census_recount(census, draft->ranks[0].seat);
    else
        census_recount_all(census);
}

void seating_retire(struct plan *plan, struct census *census, const struct census_row *replica,
                    const char *reason)
{
    const struct member *lead = replica->members;
    struct seat *seat = &census->fleet->seats[lead->seat];
    if (replica->member_count == 1) {
        plan_retire(plan, seat, census_placed(census, lead), reason);
    } else {
        plan_note(plan, LOG_LEVEL_INFO, "group_retired", seat->worker->id,
                  "group %s, which %s leads, is to unload %.200s (version %s): %s", lead->group,
                  seat->worker->id, census->model->name, census->version->id, reason);
        uint32_t failing = 0;
        for (uint32_t i = 0; i < replica->member_count; i++)
            failing += replica->members[i].holding == HOLDING_FAILED;
        if (failing == replica->member_count) /* Or it would still be a group. */
            unseat(plan, census, lead);
        for (uint32_t i = 0; i < replica->member_count; i++)
            dismiss(plan, census, &replica->members[i]);
    }
    census_recount(census, lead->seat);
}

static void readdress(struct plan *plan, struct census *census, const struct census_row *group)
{
    const struct view_worker *lead = census->fleet->seats[group->members->seat].worker;
    if (!lead->registered || lead->record == NULL || lead->record->data_address[0] == '\0' ||
        strcmp(lead->record->data_address,
               census_placed(census, group->members)->seat.lead_address) == 0 ||
        census_is_frozen(census, group) || !plan_make_room(plan, group->member_count))
        return;
    for (uint32_t i = 0; i < group->member_count; i++) {
        const struct member *member = &group->members[i];
        struct placement_record *record = plan_edit_seat(plan, &census->fleet->seats[member->seat]);
        struct group_seat *seat =
            &record->replicas[census_placed(census, member) - record->replicas].seat;
        memcpy(seat->lead_address, lead->record->data_address, sizeof seat->lead_address);
        seat->epoch++;
    }
    plan_note(plan, LOG_LEVEL_INFO, "group_reseated", lead->id,
              "group %s of %.200s is to form again, in epoch %u: its lead, %s, is now at %s",
              group->members->group, census->model->name, group->members->epoch + 1, lead->id,
              lead->record->data_address);
    census_recount_all(census);
}

/* A lead's placement that cannot be read may well have the seat that its group seems to lack. */
static bool may_sweep(const struct census *census, const struct member *stray)
{
    const struct view_worker *lead =
        view_find_worker(census->fleet->view, census_placed(census, stray)->seat.lead);
    return !census->fleet->seats[stray->seat].frozen &&
           (lead == NULL || !lead->placement_unreadable);
}

void seating_tidy(struct plan *plan, struct census *census, uint32_t wanted)
{
    bool enough = wanted > 0 && census->counts[HOLDING_READY] >= wanted;
    bool swept = false;
    for (size_t i = 0; i < census->rank_count && !plan_is_full(plan); i++) {
        const struct member *member = &census->ranks[i];
        if (!member->stray || (member->benched && !enough) || !may_sweep(census, member))
            continue;
        plan_retire(plan, &census->fleet->seats[member->seat], census_placed(census, member),
                    "its group has gone on without it, or is no longer whole");
        swept = true;
    }
    if (swept)
        census_recount_all(census);
    for (size_t i = 0; i < census->fleet->count && !plan_is_full(plan); i++)
        if (census->rows[i].member_count > 1)
            readdress(plan, census, &census->rows[i]);
}
