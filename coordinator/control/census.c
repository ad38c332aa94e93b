/* census.c: counts a version's replicas. */
#include "coordinator/control/census.h"

#include <stdlib.h>
#include <string.h>

#include "coordinator/control/pool_census.h"

bool holding_is_live(enum holding holding)
{
    return holding == HOLDING_LOADING || holding == HOLDING_READY || holding == HOLDING_AWAITED;
}

bool holding_serves(enum holding holding)
{
    return holding == HOLDING_READY || holding == HOLDING_MISPLACED || holding == HOLDING_INTERIM;
}

const struct placed_replica *census_placed(const struct census *census, const struct member *member)
{
    return placement_find_seat(census->fleet->seats[member->seat].placement, census->version->id,
                               member->group);
}

bool census_is_stand_in(const struct census *census, const struct census_row *row)
{
    return (row->holding == HOLDING_INTERIM || row->holding == HOLDING_INTERIM_PENDING) &&
           layout_equal(row->members->stands_in_for, census->layout);
}

/* A worker that fails keeps its part, so that it is not chosen again. */
static bool is_barred_by(const struct census *census, const struct member *member)
{
    return member->holding == HOLDING_FAILED &&
           layout_equal(member->group[0] != '\0' ? member_intent(member) : member->layout,
                        census->layout);
}

static void tally(struct census *census, size_t index, int change)
{
    const struct census_row *row = &census->rows[index];
    census->counts[row->holding] += (uint32_t)change;
    if (census_is_stand_in(census, row))
        census->stand_ins += (uint32_t)change;
    for (uint32_t i = 0; i < row->member_count && holding_is_live(row->holding); i++) {
        const struct seat *seat = &census->fleet->seats[row->members[i].seat];
        census->live_on_host[seat->host] += (uint32_t)change;
        census->live_in_class[seat->numerics_class] += (uint32_t)change;
    }
}

static void take_replica(struct census *census, const struct member *members, uint32_t count,
                         enum holding holding)
{
    struct census_row *row = &census->rows[members->seat];
    if (holding_is_live(holding) && !layout_equal(members->layout, census->layout))
        holding = holding == HOLDING_READY ? HOLDING_INTERIM : HOLDING_INTERIM_PENDING;
    row->holding = holding;
    row->members = members;
    row->member_count = count;
    for (uint32_t i = 0; i < count; i++) {
        struct census_row *part = &census->rows[members[i].seat];
        part->parts_in |= 1U << holding;
        part->stands_in |= census_is_stand_in(census, row);
        part->open &= !holding_is_live(holding) && !is_barred_by(census, &members[i]);
    }
}

static void begin_row(struct census *census, size_t index)
{
    const struct seat *seat = &census->fleet->seats[index];
    const struct selector *selector = &census->model->selector;
    struct census_row *row = &census->rows[index];
    *row = (struct census_row){.open = census->admits && seat->standing == STANDING_ACTIVE &&
                                       seat_matches(seat, selector) &&
                                       seat_suits(census->fleet, seat, census->version)};
    const struct placed_replica *whole =
        placement_find_seat(seat->placement, census->version->id, "");
    if (whole == NULL)
        return;
    row->whole = member_judge(census->fleet, index, selector, census->version, whole);
    if (census->paging == PAGING_NEEDLESS && row->whole.holding == HOLDING_READY &&
        seat_would_page(seat, census->version))
        row->whole.holding = HOLDING_MISPLACED;
    take_replica(census, &row->whole, 1, row->whole.holding);
}

static void end_row(struct census *census, size_t index)
{
    struct census_row *row = &census->rows[index];
    if (row->members == NULL)
        row->holding = row->open ? HOLDING_OPEN : HOLDING_BARRED;
    if (row->open && !census_wants_groups(census)) {
        const struct seat *seat = &census->fleet->seats[index];
        struct demand demand = demand_whole(census->model->name, census->version);
        demand.paged = census->paging == PAGING_ALLOWED && seat_would_page(seat, census->version);
        row->offer = fleet_offer(census->fleet, seat, &demand);
    }
    tally(census, index, 1);
}

static void list_ranks(struct census *census)
{
    census->rank_count = 0;
    for (size_t i = 0; i < census->fleet->count; i++) {
        const struct placement_record *placement = census->fleet->seats[i].placement;
        for (uint32_t k = 0; placement != NULL && k < placement->count; k++) {
            const struct placed_replica *placed = &placement->replicas[k];
            if (placed->seat.group[0] != '\0' &&
                placed == placement_find_seat(placement, census->version->id, placed->seat.group))
                census->ranks[census->rank_count++] = member_judge(
                    census->fleet, i, &census->model->selector, census->version, placed);
        }
    }
    qsort(census->ranks, census->rank_count, sizeof *census->ranks, member_compare);
}

/* A rank whose lead has gone may be failing for that reason alone. */
static bool can_reach_lead(const struct census *census, const struct member *member)
{
    const struct group_seat *place = &census_placed(census, member)->seat;
    const struct view_worker *lead = view_find_worker(census->fleet->view, place->lead);
    return lead != NULL && lead->registered && lead->record != NULL &&
           strcmp(lead->record->data_address, place->lead_address) == 0;
}

static void take_stray(struct census *census, struct member *member)
{
    member->stray = true;
    member->benched = is_barred_by(census, member) && can_reach_lead(census, member);
    census->rows[member->seat].open &= !member->benched;
    census->benched += member->benched;
}

static void take_groups(struct census *census)
{
    for (size_t i = 0; i < census->rank_count;) {
        struct member *first = &census->ranks[i];
        bool latest = i == 0 || strcmp(first[-1].group, first->group) != 0;
        uint32_t count = latest && census->rows[first->seat].members == NULL
                             ? members_complete(first, census->rank_count - i)
                             : 0;
        if (count > 0)
            take_replica(census, first, count, members_holding(census->fleet, first, count));
        else
            take_stray(census, first);
        i += count > 0 ? count : 1;
    }
}

void census_recount_all(struct census *census)
{
    size_t count = census->fleet->count;
    memset(census->live_on_host, 0, count * sizeof *census->live_on_host);
    memset(census->live_in_class, 0, count * sizeof *census->live_in_class);
    memset(census->counts, 0, sizeof census->counts);
    census->stand_ins = census->benched = 0;
    for (size_t i = 0; i < count; i++)
        begin_row(census, i);
    list_ranks(census);
    take_groups(census);
    for (size_t i = 0; i < count; i++)
        end_row(census, i);
}

void census_recount(struct census *census, size_t seat)
{
    if (census->rank_count > 0) {
        census_recount_all(census);
        return;
    }
    tally(census, seat, -1);
    begin_row(census, seat);
    end_row(census, seat);
}

/* The record's layout is for the newest version. Others keep the one that they have, as does the
 * newest until its layout has been chosen. */
static struct group_layout find_layout(const struct census *census)
{
    const struct model_version *version = census->version;
    struct group_layout asked = model_layout(census->model);
    if (asked.tp != 0 && version == model_newest(census->model))
        return asked;
    struct group_layout found = {0};
    for (size_t i = 0; i < census->fleet->count; i++) {
        const struct placed_replica *placed =
            placement_find(census->fleet->seats[i].placement, version->id);
        if (placed == NULL)
            continue;
        struct member member =
            member_judge(census->fleet, i, &census->model->selector, version, placed);
        if (found.tp == 0 || layout_equal(member_intent(&member), asked))
            found = member_intent(&member);
    }
    if (found.tp != 0)
        return found;
    return asked.pp <= version->shape.layer_count ? asked : (struct group_layout){1, 1};
}

enum status census_open(struct census *census, const struct fleet *fleet,
                        const struct model_record *model, const struct model_version *version,
                        struct error *err)
{
    *census = (struct census){
        .fleet = fleet,
        .model = model,
        .version = version,
        .admits = pool_is_placed(fleet->view, version),
        .paging = paging_judge(fleet, model, version),
        .rows = calloc(fleet->count + 1, sizeof *census->rows),
        .ranks = malloc((fleet->count * WORKER_MAX_REPLICAS + 1) * sizeof *census->ranks),
        .live_on_host = calloc(fleet->count + 1, sizeof *census->live_on_host),
        .live_in_class = calloc(fleet->count + 1, sizeof *census->live_in_class),
    };
    if (census->rows == NULL || census->ranks == NULL || census->live_on_host == NULL ||
        census->live_in_class == NULL)
        return error_no_memory(err);
    census->layout = find_layout(census);
    census_recount_all(census);
    return STATUS_OK;
}

void census_close(struct census *census)
{
    free(census->rows);
    free(census->ranks);
    free(census->live_on_host);
    free(census->live_in_class);
}

uint32_t census_live(const struct census *census)
{
    return census->counts[HOLDING_LOADING] + census->counts[HOLDING_READY] +
           census->counts[HOLDING_AWAITED];
}

uint32_t census_serving(const struct census *census)
{
    return census->counts[HOLDING_READY] + census->counts[HOLDING_MISPLACED] +
           census->counts[HOLDING_INTERIM];
}

uint32_t census_interim(const struct census *census)
{
    return census->counts[HOLDING_INTERIM] + census->counts[HOLDING_INTERIM_PENDING];
}

bool census_is_failing(const struct census *census)
{
    return census->counts[HOLDING_FAILED] + census->benched > 0;
}

bool census_wants_more(const struct census *census)
{
    return census->model->replicas == 0 || census_live(census) < census->model->replicas;
}

const struct member *census_find_member(const struct census_row *row, size_t seat)
{
    for (uint32_t i = 0; row != NULL && i < row->member_count; i++)
        if (row->members[i].seat == seat)
            return &row->members[i];
    return NULL;
}

bool census_overlaps(const struct census *census, const struct census_row *row,
                     enum holding holding)
{
    for (uint32_t i = 0; i < row->member_count; i++)
        if ((census->rows[row->members[i].seat].parts_in & 1U << holding) != 0)
            return true;
    return false;
}

bool census_is_frozen(const struct census *census, const struct census_row *row)
{
    for (uint32_t i = 0; i < row->member_count; i++)
        if (census->fleet->seats[row->members[i].seat].frozen)
            return true;
    return false;
}
