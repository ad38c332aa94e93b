/* shortfall.c: puts what stands in a version's way into words. */
#include "coordinator/control/shortfall.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/size.h"
#include "base/utf8.h"
#include "coordinator/control/draft.h"

void status_say(struct model_status *status, const char *format, ...)
{
    size_t length = strlen(status->problem);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(status->problem + length, sizeof status->problem - length, format, arguments);
    va_end(arguments);
    utf8_drop_incomplete_tail(status->problem);
}

static void note_failing(const struct member *member, const struct member **first, uint32_t *count)
{
    if (member->holding != HOLDING_FAILED || (member->stray && !member->benched))
        return;
    if ((*count)++ == 0)
        *first = member;
}

void shortfall_explain_failure(const struct census *census, struct model_status *status)
{
    const struct member *first = NULL;
    uint32_t count = 0;
    for (size_t i = 0; i < census->fleet->count; i++)
        if (census->rows[i].member_count == 1)
            note_failing(census->rows[i].members, &first, &count);
    for (size_t i = 0; i < census->rank_count; i++)
        note_failing(&census->ranks[i], &first, &count);
    if (first == NULL)
        return;
    const struct view_worker *worker = census->fleet->seats[first->seat].worker;
    const struct replica_report *report =
        view_reported_seat(worker, census->version->id, first->group);
    status_say(status, "%s", worker->id);
    if (count > 1)
        status_say(status, " (and %u more)", count - 1);
    if (report->state == REPLICA_FAILED)
        status_say(status, " cannot %s: %s", first->group[0] != '\0' ? "run its share" : "load it",
                   report->reason);
    else
        status_say(status,
                   " has other weights: its fingerprint is %.12s, not the pinned %.12s; give every "
                   "worker the same files",
                   report->fingerprint, census->version->fingerprint);
}

/* An empty worker that gets nothing is what needs explaining most. */
static bool explain_rival(const struct census *census, struct model_status *status)
{
    for (size_t i = 0; i < census->fleet->count; i++) {
        const struct seat *seat = &census->fleet->seats[i];
        const struct census_row *row = &census->rows[i];
        if (!row->open || row->offer.rival == NULL || seat_replica_count(seat) > 0)
            continue;
        status_say(status,
                   "%s shares its memory with %s, which holds another model, and a paged model "
                   "needs it all; add a worker on another host, or give each of these its own "
                   "--memory",
                   seat->worker->id, row->offer.rival->worker->id);
        return true;
    }
    return false;
}

static void explain_memory(const struct census *census, struct model_status *status)
{
    if (explain_rival(census, status))
        return;
    const struct census_row *rows = census->rows;
    size_t best = SIZE_MAX;
    for (size_t i = 0; i < census->fleet->count; i++)
        if (rows[i].open && (best == SIZE_MAX || rows[i].offer.free_bytes[HORIZON_NOW] >
                                                     rows[best].offer.free_bytes[HORIZON_NOW]))
            best = i;
    const struct view_worker *worker = census->fleet->seats[best].worker;
    const struct offer *offer = &rows[best].offer;
    uint64_t weight_bytes = census->version->weight_bytes;
    if (offer->full[HORIZON_NOW])
        status_say(status, "%s already holds %d replicas, which is the limit; add a worker",
                   worker->id, WORKER_MAX_REPLICAS);
    else
        status_say(
            status,
            "a replica needs %s of memory (%s for weights and %s for KV), but the roomiest worker "
            "for it, %s, has %s free of %s; add a worker or raise --memory, or lower the need with "
            "--quant, --max-context or --kv-memory",
            size_format(weight_bytes + offer->min_kv_bytes).text, size_format(weight_bytes).text,
            size_format(offer->min_kv_bytes).text, worker->id,
            size_format(offer->free_bytes[HORIZON_NOW]).text,
            size_format(worker->record->memory_bytes).text);
}

uint32_t shortfall_count_present(const struct fleet *fleet)
{
    uint32_t count = 0;
    for (size_t i = 0; i < fleet->count; i++)
        count += !fleet->seats[i].absent;
    return count;
}

/* With `alike`, the most of them that could be in one group. */
static uint32_t count_open(const struct census *census, bool alike)
{
    const struct seat *seats = census->fleet->seats;
    uint32_t *of_kind = calloc(census->fleet->count + 1, sizeof *of_kind);
    uint32_t most = 0;
    for (size_t i = 0; of_kind != NULL && i < census->fleet->count; i++) {
        if (!census->rows[i].open || (alike && !seat_can_join(&seats[i])))
            continue;
        uint32_t count = ++of_kind[alike ? seats[i].kind : 0];
        most = MAX_OF(most, count);
    }
    free(of_kind);
    return most;
}

bool shortfall_lacks_workers(const struct census *census)
{
    return census_wants_groups(census) &&
           count_open(census, false) < layout_rank_count(census->layout);
}

static void explain_group_memory(const struct census *census, struct model_status *status)
{
    const struct model_version *version = census->version;
    const struct demand whole = demand_whole(census->model->name, version);
    const uint32_t ranks = layout_rank_count(census->layout);
    uint64_t roomiest[GROUP_MAX_RANKS] = {0}; /* In falling order. */
    for (size_t i = 0; i < census->fleet->count; i++) {
        if (!census->rows[i].open)
            continue;
        struct offer offer = fleet_offer(census->fleet, &census->fleet->seats[i], &whole);
        uint64_t bytes = offer.full[HORIZON_CLEARED] ? 0 : offer.free_bytes[HORIZON_CLEARED];
        for (uint32_t k = 0; k < ranks; k++) {
            uint64_t smaller = MIN_OF(bytes, roomiest[k]);
            roomiest[k] = MAX_OF(bytes, roomiest[k]);
            bytes = smaller;
        }
    }
    status_say(
        status,
        "%s of weights and at least %s of KV do not fit as tp %u x pp %u: the %u roomiest "
        "workers for it have from %s to %s free, and those of one host without --memory share "
        "theirs; raise --tp, --pp or --memory, or lower the need with --quant, "
        "--max-context or --kv-memory",
        size_format(version->weight_bytes).text,
        size_format(version_least_blocks(version) * version->kv_block_bytes).text,
        census->layout.tp, census->layout.pp, ranks, size_format(roomiest[ranks - 1]).text,
        size_format(roomiest[0]).text);
}

static void explain_workers(const struct census *census, struct model_status *status)
{
    const struct selector *selector = &census->model->selector;
    uint32_t present = shortfall_count_present(census->fleet);
    uint32_t unmatched = 0;
    uint32_t withdrawn = 0;
    uint32_t unsuited = 0;
    for (size_t i = 0; i < census->fleet->count; i++) {
        const struct seat *seat = &census->fleet->seats[i];
        if (!seat->absent && !seat_matches(seat, selector))
            unmatched++;
        else if (!seat->absent && !seat_suits(census->fleet, seat, census->version))
            unsuited++;
        else if (!seat->absent && seat->standing != STANDING_ACTIVE &&
                 !holding_is_live(census->rows[i].holding))
            withdrawn++;
    }
    if (present == 0) {
        status_say(status, "no worker is registered; start one with `shoal worker`");
        return;
    }
    if (!census_wants_groups(census)) {
        status_say(status, "no free worker among the %u registered", present);
    } else {
        uint32_t ranks = layout_rank_count(census->layout);
        uint32_t open = count_open(census, false);
        status_say(status,
                   "waiting for workers: a replica of tp %u x pp %u takes %u, and %u of the %u "
                   "registered %s free",
                   census->layout.tp, census->layout.pp, ranks, open, present,
                   open == 1 ? "is" : "are");
        if (open >= ranks)
            status_say(status, ", but only %u of one numerics class and --role, with a data port",
                       count_open(census, true));
    }
    if (unmatched > 0)
        status_say(status, "; the selector '%.300s' rules out %u", selector->text, unmatched);
    if (unsuited > 0)
        status_say(status, "; --experts-only%s: %u",
                   census->version->pool.hosts != 0 ? ", or not of its expert hosts' numerics class"
                                                    : "",
                   unsuited);
    if (withdrawn > 0)
        status_say(status, "; drained, leaving or stalled: %u", withdrawn);
    status_say(
        status, "; add a worker%s%s%s%s",
        census_wants_groups(census) ? ", or lower --tp or --pp" : "",
        unmatched > 0 ? ", or change --selector" : "", withdrawn > 0 ? ", or undrain one" : "",
        census_live(census) > 0 && (census->model->replicas > 0 || !census_wants_groups(census))
            ? ", or lower --replicas"
            : "");
}

void shortfall_explain_room(const struct census *newest, const struct census *current,
                            struct model_status *status)
{
    if (census_live(newest) > 0)
        status_say(status, "only %u of %u replicas are placed: ", census_live(newest),
                   status->wanted);
    if (current != NULL && census_has_room(newest, HORIZON_ALONE)) {
        status_say(status,
                   "it does not fit beside the last ready replica of the current version, so "
                   "either remove the model and add it again, or make room: ");
    }
    if (!census_wants_groups(newest) && count_open(newest, false) > 0)
        explain_memory(newest, status);
    else if (census_wants_groups(newest) &&
             count_open(newest, true) >= layout_rank_count(newest->layout))
        explain_group_memory(newest, status);
    else
        explain_workers(newest, status);
}
