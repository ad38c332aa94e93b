/* replica_set.c: chooses which workers gain a replica, and which lose one. */
#include "coordinator/control/replica_set.h"

#include "coordinator/control/mending.h"
#include "coordinator/control/preference.h"
#include "coordinator/control/seating.h"

static void place_whole(struct plan *plan, struct census *census, size_t seat)
{
    struct draft draft;
    draft.layout = census->layout;
    draft.ranks[0] = (struct draft_rank){.seat = seat,
                                         .weight_bytes = census->version->weight_bytes,
                                         .kv_bytes = census->rows[seat].offer.kv_bytes};
    seating_place(plan, census, &draft, NULL, NULL);
}

/* Streams fail over only within a numerics class. The version's is that of most of its replicas;
 * before it has any, the one with most room. */
static uint32_t main_class(const struct census *census)
{
    const struct fleet *fleet = census->fleet;
    uint32_t class_count = 0;
    for (size_t i = 0; i < fleet->count; i++)
        class_count = MAX_OF(class_count, fleet->seats[i].numerics_class + 1);
    struct choice choice = {.seat = NO_SEAT};
    for (uint32_t numerics = 0; numerics < class_count; numerics++) {
        uint32_t room = 0;
        for (size_t i = 0; census_live(census) == 0 && i < fleet->count; i++)
            room += fleet->seats[i].numerics_class == numerics &&
                    census->rows[i].offer.fits[HORIZON_NOW];
        consider(&choice, numerics, (struct merit){{census->live_in_class[numerics], room}});
    }
    return (uint32_t)choice.seat;
}

static bool is_available(const struct census *census, size_t seat, const bool *reserved)
{
    return census->rows[seat].offer.fits[HORIZON_NOW] && (reserved == NULL || !reserved[seat]);
}

static size_t best_to_gain(const struct census *census, const bool *reserved)
{
    uint32_t numerics = main_class(census);
    struct choice choice = {.seat = NO_SEAT};
    for (size_t i = 0; i < census->fleet->count; i++) {
        const struct seat *seat = &census->fleet->seats[i];
        if (is_available(census, i, reserved))
            consider(&choice, i,
                     (struct merit){{seat->numerics_class == numerics,
                                     UINT32_MAX - census->live_on_host[seat->host],
                                     WORKER_MAX_REPLICAS - seat_replica_count(seat),
                                     census->rows[i].offer.free_bytes[HORIZON_NOW]}});
    }
    return choice.seat;
}

static void grow_whole(struct plan *plan, struct census *census, uint32_t wanted,
                       const bool *reserved)
{
    for (size_t i = 0; wanted == 0 && i < census->fleet->count && !plan_is_full(plan); i++)
        if (is_available(census, i, reserved))
            place_whole(plan, census, i);
    while (census_live(census) < wanted && !plan_is_full(plan)) {
        size_t seat = best_to_gain(census, reserved);
        if (seat == NO_SEAT)
            return;
        place_whole(plan, census, seat);
    }
}

static void grow_groups(struct plan *plan, struct census *census, uint32_t wanted,
                        const bool *reserved)
{
    const struct draft_terms terms = {.layout = census->layout, .reserved = reserved};
    struct draft draft;
    while ((wanted == 0 || census_live(census) < wanted) && !plan_is_full(plan) &&
           draft_choose(census, &terms, &draft))
        seating_place(plan, census, &draft, NULL, NULL);
}

void replica_set_grow(struct plan *plan, struct census *census, uint32_t wanted,
                      const bool *reserved)
{
    seating_tidy(plan, census, wanted);
    mending_replace_members(plan, census, wanted);
    if (census_wants_groups(census))
        grow_groups(plan, census, wanted, reserved);
    else
        grow_whole(plan, census, wanted, reserved);
    mending_shrink(plan, census, wanted);
}

/* A stand-in that is loading may be the model's nearest hope. */
static bool matters(const struct census_row *row)
{
    return holding_serves(row->holding) || row->holding == HOLDING_INTERIM_PENDING;
}

/* The replica that costs least to give up, of those that have a worker of the draft. */
static size_t best_to_clear(const struct census *census, const struct draft *draft, bool any)
{
    struct choice choice = {.seat = NO_SEAT};
    for (size_t i = 0; i < census->fleet->count; i++) {
        const struct census_row *row = &census->rows[i];
        bool serves = holding_serves(row->holding);
        if (draft_includes(draft, row) && !census_is_frozen(census, row) && (any || !matters(row)))
            consider(
                &choice, i,
                (struct merit){{!matters(row), !serves, census_overlaps(census, row, HOLDING_READY),
                                row->member_count == 1 && i == draft->ranks[0].seat}});
    }
    return choice.seat;
}

/* The last replica goes only in the write that places its successor, so that nothing else can take
 * the room. Workers load the one when they have unloaded the other. */
static void give_way(struct plan *plan, struct census *census, const struct census_row *row)
{
    const struct draft_terms terms = {.layout = census->layout, .replaces = row};
    struct draft draft;
    bool is_last =
        census_serving(census) + census->counts[HOLDING_INTERIM_PENDING] == 1 && matters(row);
    if (row->holding != HOLDING_FAILED && draft_choose(census, &terms, &draft))
        seating_place(plan, census, &draft, row,
                      "it takes the place of a replica that it does not fit beside");
    else if (!is_last)
        seating_retire(plan, census, row, "its successor does not fit beside it");
}

void replica_set_make_room(struct plan *plan, struct census *census, uint32_t wanted, bool boldly)
{
    const struct draft_terms terms = {.layout = census->layout, .horizon = HORIZON_CLEARED};
    struct draft draft;
    if ((census->rank_count == 0 && !census_wants_groups(census)) || plan_is_full(plan) ||
        (wanted > 0 && census_live(census) >= wanted) || census_has_room(census, HORIZON_SOON) ||
        !draft_choose(census, &terms, &draft))
        return;
    bool settled =
        census_live(census) == census->counts[HOLDING_READY] && !census_is_failing(census);
    size_t seat = best_to_clear(census, &draft, boldly && settled);
    if (seat != NO_SEAT)
        give_way(plan, census, &census->rows[seat]);
}

static size_t best_to_lose(const struct census *census)
{
    uint32_t numerics = main_class(census);
    struct choice choice = {.seat = NO_SEAT};
    for (size_t i = 0; i < census->fleet->count; i++) {
        const struct seat *seat = &census->fleet->seats[i];
        if (census->rows[i].holding == HOLDING_READY && !census_is_frozen(census, &census->rows[i]))
            consider(
                &choice, i,
                (struct merit){{seat->numerics_class != numerics, census->live_on_host[seat->host],
                                seat->standing == STANDING_UNLISTED, seat_replica_count(seat), i}});
    }
    return choice.seat;
}

/* Whether a replica here, in place of the one that would go, spreads the version more evenly. */
static bool spreads_better(const struct census *census, size_t gainer, size_t loser)
{
    if (gainer == NO_SEAT || loser == NO_SEAT || census_wants_groups(census) ||
        census->rows[gainer].member_count > 1)
        return false;
    const struct seat *to = &census->fleet->seats[gainer];
    const struct seat *from = &census->fleet->seats[loser];
    uint32_t others =
        census->live_on_host[to->host] - holding_is_live(census->rows[gainer].holding);
    return to->host != from->host && others + 1 < census->live_on_host[from->host] &&
           to->numerics_class == main_class(census);
}

void replica_set_spread(struct plan *plan, struct census *census, uint32_t wanted)
{
    if (wanted < 2 || census->counts[HOLDING_READY] != wanted || census_live(census) != wanted ||
        plan_is_full(plan))
        return;
    size_t gainer = best_to_gain(census, NULL);
    if (spreads_better(census, gainer, best_to_lose(census)))
        place_whole(plan, census, gainer);
}

static const char *why_outdated(const struct census *census, const struct census_row *row,
                                uint32_t wanted)
{
    static const char *const reason = "a replica in the model's layout has taken its place";
    uint32_t ready = census->counts[HOLDING_READY];
    if (wanted > 0 && (ready >= wanted || census_serving(census) > wanted))
        return ready > 0 ? reason : "the model has more replicas than it needs";
    if (ready == 0 || census->counts[HOLDING_LOADING] > 0)
        return NULL;
    if (census_overlaps(census, row, HOLDING_READY))
        return reason;
    /* Workers that are too few for another group become spares. */
    return wanted == 0 && !census_is_stand_in(census, row) &&
                   !census_has_room(census, HORIZON_CLEARED)
               ? reason
               : NULL;
}

static bool has_ready_heir(const struct census *census, const struct census_row *row)
{
    return census_overlaps(census, row, HOLDING_READY) ||
           census_overlaps(census, row, HOLDING_INTERIM);
}

/* NULL if the replica should stay. One that would spread the version better stays even if it has
 * failed, or it would be placed again at once; that is judged only once all loads have ended. */
static const char *why_needless(const struct census *census, size_t seat, uint32_t wanted,
                                size_t loser)
{
    uint32_t ready = census->counts[HOLDING_READY];
    bool enough = wanted > 0 && ready >= wanted;
    const struct census_row *row = &census->rows[seat];
    switch (row->holding) {
    case HOLDING_INTERIM:
    case HOLDING_INTERIM_PENDING:
        return why_outdated(census, row, wanted);
    case HOLDING_UNWANTED:
        return "it does not match the selector, or is not that kind of worker";
    case HOLDING_MISPLACED:
        if ((wanted == 0 || census_serving(census) <= wanted) &&
            (ready == 0 || census->counts[HOLDING_LOADING] > 0))
            return NULL;
        return row->member_count == 1 &&
                       seat_would_page(&census->fleet->seats[seat], census->version)
                   ? "another worker has the memory for its weights"
                   : "it no longer matches the selector";
    case HOLDING_FAILED:
    case HOLDING_LOADING:
        if (row->holding == HOLDING_FAILED && census->counts[HOLDING_LOADING] > 0)
            return NULL;
        return enough && !spreads_better(census, seat, loser) ? "enough others are ready" : NULL;
    case HOLDING_WITHDRAWN:
    case HOLDING_LOST:
        return enough || has_ready_heir(census, row) ? "another replica has taken its place" : NULL;
    default:
        return NULL;
    }
}

void replica_set_trim(struct plan *plan, struct census *census, uint32_t wanted)
{
    /* Until the pin, a ready replica may yet turn out to have other weights. */
    if (census->version->fingerprint[0] == '\0' && census->counts[HOLDING_READY] > 0)
        return;
    size_t loser = best_to_lose(census);
    for (size_t i = 0; i < census->fleet->count && !plan_is_full(plan); i++) {
        const char *reason = why_needless(census, i, wanted, loser);
        if (reason != NULL && !census_is_frozen(census, &census->rows[i]))
            seating_retire(plan, census, &census->rows[i], reason);
    }
    while (wanted > 0 && census->counts[HOLDING_READY] > wanted && !plan_is_full(plan) &&
           (loser = best_to_lose(census)) != NO_SEAT)
        seating_retire(plan, census, &census->rows[loser],
                       "the model has more replicas than it needs");
}
