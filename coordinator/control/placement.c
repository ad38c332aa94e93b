/* placement.c: one step: judge the absent, tidy each worker, then plan for pools and models. */
#include "coordinator/control/placement.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "coordinator/control/auto_layout.h"
#include "coordinator/control/draft.h"
#include "coordinator/control/model_edit.h"
#include "coordinator/control/paging.h"
#include "coordinator/control/pool_census.h"
#include "coordinator/control/pools.h"
#include "coordinator/control/replica_set.h"
#include "coordinator/control/rollout.h"

/* Since when some things have been so. One that a step does not ask about is forgotten. */
struct watches {
    struct watch {
        char id[MEMBER_ID_BYTES];
        uint64_t since_ms;
    } * items;
    size_t count;
};

struct placement {
    struct placement_options options;
    uint64_t term_settled_ms; /* No wait is counted from before it. */
    struct watches absent_workers, unused_versions, worker_counts;
    struct pools pools;
};

struct step {
    struct placement *placement;
    const struct cluster_facts *facts;
    struct plan *plan;
    struct fleet fleet;
    uint64_t now_ms;
};

enum status placement_create(const struct placement_options *options, struct placement **out,
                             struct error *err)
{
    struct placement *placement = calloc(1, sizeof *placement);
    if (placement == NULL)
        return error_no_memory(err);
    placement->options = *options;
    placement->pools.balance_interval_ms = options->balance_interval_ms;
    *out = placement;
    return STATUS_OK;
}

void placement_destroy(struct placement *placement)
{
    if (placement == NULL)
        return;
    free(placement->absent_workers.items);
    free(placement->unused_versions.items);
    free(placement->worker_counts.items);
    pools_free(&placement->pools);
    free(placement);
}

void placement_begin_term(struct placement *placement, uint64_t now_ms)
{
    placement->term_settled_ms = now_ms + placement->options.rejoin_ms;
}

static int compare_watches(const void *a, const void *b)
{
    return strcmp(a, b); /* Each begins with its id. */
}

static const struct watch *watches_find(const struct watches *watches, const char *id)
{
    if (watches->count == 0)
        return NULL;
    return bsearch(id, watches->items, watches->count, sizeof *watches->items, compare_watches);
}

static void watches_keep(struct watches *fresh, const struct watches *old, const char *id,
                         uint64_t now_ms)
{
    const struct watch *known = watches_find(old, id);
    struct watch *watch = &fresh->items[fresh->count++];
    memcpy(watch->id, id, strlen(id) + 1);
    watch->since_ms = known != NULL ? known->since_ms : now_ms;
}

static void watches_replace(struct watches *old, struct watches fresh)
{
    qsort(fresh.items, fresh.count, sizeof *fresh.items, compare_watches);
    free(old->items);
    *old = fresh;
}

static bool has_lasted(struct step *step, const struct watches *watches, const char *id,
                       uint64_t duration_ms)
{
    const struct watch *watch = watches_find(watches, id);
    if (watch == NULL)
        return false;
    uint64_t due_ms = MAX_OF(watch->since_ms, step->placement->term_settled_ms) + duration_ms;
    if (due_ms > step->now_ms)
        plan_wake_by(step->plan, due_ms);
    return due_ms <= step->now_ms;
}

static bool has_left(const struct view_worker *worker)
{
    return worker->record != NULL && worker->record->leaving;
}

static enum status await_absent_workers(struct step *step, struct error *err)
{
    struct placement *placement = step->placement;
    struct watches fresh = {calloc(step->fleet.count + 1, sizeof *fresh.items), 0};
    if (fresh.items == NULL)
        return error_no_memory(err);
    for (size_t i = 0; i < step->fleet.count; i++) {
        const struct seat *seat = &step->fleet.seats[i];
        if (seat->absent && seat->placement != NULL)
            watches_keep(&fresh, &placement->absent_workers, seat->worker->id, step->now_ms);
    }
    watches_replace(&placement->absent_workers, fresh);
    for (size_t i = 0; i < step->fleet.count; i++) {
        struct seat *seat = &step->fleet.seats[i];
        if (seat->absent && !seat->worker->drained && !has_left(seat->worker) &&
            !has_lasted(step, &placement->absent_workers, seat->worker->id,
                        placement->options.replace_after_ms))
            seat->standing = STANDING_AWAITED;
    }
    return STATUS_OK;
}

/* A coordinator whose record cannot be read may be using anything. */
static bool is_used(const struct cluster_view *view, const char *version_id)
{
    for (size_t i = 0; i < view->coordinator_count; i++) {
        const struct view_coordinator *coordinator = view->coordinators[i];
        if (coordinator->unreadable)
            return true;
        for (uint32_t k = 0; k < coordinator->record.used_count; k++)
            if (strcmp(coordinator->record.used[k], version_id) == 0)
                return true;
    }
    return false;
}

static enum status watch_unused_versions(struct step *step, struct error *err)
{
    const struct cluster_view *view = step->fleet.view;
    struct watches *watches = &step->placement->unused_versions;
    struct watches fresh = {calloc(view->model_count * MODEL_MAX_VERSIONS + 1, sizeof *fresh.items),
                            0};
    if (fresh.items == NULL)
        return error_no_memory(err);
    for (size_t i = 0; i < view->model_count; i++) {
        const struct model_record *model = &view->models[i]->record;
        for (uint32_t k = 0; k < model->version_count; k++)
            if (model->roles[k] == VERSION_OLD && !is_used(view, model->versions[k].id))
                watches_keep(&fresh, watches, model->versions[k].id, step->now_ms);
    }
    watches_replace(watches, fresh);
    return STATUS_OK;
}

static void collect_if_stale(struct step *step, struct seat *seat)
{
    uint64_t wait_ms = step->placement->options.replace_after_ms;
    if (!has_lasted(step, &step->placement->absent_workers, seat->worker->id,
                    has_left(seat->worker) ? wait_ms : wait_ms + PLACEMENT_STALE_MS))
        return;
    plan_edit_seat(step->plan, seat)->count = 0;
    plan_note(step->plan, LOG_LEVEL_INFO, "placement_collected", seat->worker->id,
              "%s has not come back, so nothing is placed on it any more", seat->worker->id);
}

/* Retires it if its version has gone, and otherwise tells the worker of the pin. */
static void follow_model(struct step *step, struct seat *seat, uint32_t index)
{
    const struct placed_replica *replica = &seat->placement->replicas[index];
    const struct view_model *model = view_find_model(step->fleet.view, replica->model);
    if (model != NULL && model->unreadable)
        return;
    int found = model != NULL ? model_version_index(&model->record, replica->version.id) : -1;
    if (found < 0)
        plan_retire(step->plan, seat, replica, "that version is no longer served");
    else if (strcmp(model->record.versions[found].fingerprint, replica->version.fingerprint) != 0)
        plan_edit_seat(step->plan, seat)->replicas[index].version = model->record.versions[found];
}

static bool is_overfull(const struct fleet *fleet, const struct seat *seat)
{
    uint32_t replicas = 0;
    for (uint32_t i = 0; i < seat->placement->count; i++)
        replicas += seat->placement->replicas[i].part != PLACED_EXPERTS;
    if (fleet->standalone && replicas == 1)
        return false;
    uint64_t free_bytes = seat->worker->record->memory_bytes;
    for (uint32_t i = 0; i < seat->placement->count; i++) {
        uint64_t bytes = seat_replica_bytes(seat, &seat->placement->replicas[i]);
        if (bytes > free_bytes)
            return true;
        free_bytes -= bytes;
    }
    return false;
}

static bool may_stay_paged(const struct fleet *fleet, const struct seat *seat,
                           const struct model_record *model)
{
    const struct placed_replica *replica = seat->placement->replicas;
    const int index = model_version_index(model, replica->version.id);
    if (seat->placement->count > 1 || replica->seat.group[0] != '\0' || index < 0 ||
        !seat_would_page(seat, &model->versions[index]) ||
        seat_replica_bytes(seat, replica) - replica->version.weight_bytes >
            seat->worker->record->memory_bytes / 2)
        return false;
    const enum paging paging = paging_judge(fleet, model, &model->versions[index]);
    return paging == PAGING_ALLOWED || paging == PAGING_PENDING;
}

/* A worker may come back with less memory, and weights may outgrow their estimate. */
static void shed_if_overfull(struct step *step, struct seat *seat, uint32_t index)
{
    const struct placed_replica *replica = &seat->placement->replicas[index];
    const struct replica_report *report =
        view_reported_seat(seat->worker, replica->version.id, replica->seat.group);
    const struct view_model *model = view_find_model(step->fleet.view, replica->model);
    if (replica->part != PLACED_EXPERTS && (report == NULL || report->state != REPLICA_READY) &&
        model != NULL && !model->unreadable && is_overfull(&step->fleet, seat) &&
        !may_stay_paged(&step->fleet, seat, &model->record))
        plan_retire(step->plan, seat, replica, "the worker lacks the memory");
}

static void tidy_seat(struct step *step, struct seat *seat)
{
    if (seat->placement == NULL || seat->frozen)
        return;
    if (seat->absent)
        collect_if_stale(step, seat);
    for (uint32_t i = seat->placement->count; i-- > 0 && !plan_is_full(step->plan);)
        follow_model(step, seat, i);
    if (!seat->worker->registered)
        return;
    for (uint32_t i = seat->placement->count; i-- > 0 && !plan_is_full(step->plan);)
        shed_if_overfull(step, seat, i);
}

/* Streams on an old version still need a replica to fail over to. */
static enum status keep_alive(struct step *step, const struct model_record *model,
                              const struct model_version *version, struct error *err)
{
    struct census census;
    enum status status = census_open(&census, &step->fleet, model, version, err);
    if (status == STATUS_OK && census.counts[HOLDING_MISPLACED] + census_interim(&census) == 0 &&
        !census_is_failing(&census))
        replica_set_grow(step->plan, &census, 1, NULL);
    census_close(&census);
    return status;
}

static enum status plan_old_versions(struct step *step, const struct view_model *model,
                                     struct error *err)
{
    const struct watches *unused = &step->placement->unused_versions;
    const struct model_record *record = &model->record;
    for (uint32_t i = 0; i < record->version_count && !plan_is_full(step->plan); i++) {
        const struct model_version *version = &record->versions[i];
        if (record->roles[i] != VERSION_OLD)
            continue;
        if (watches_find(unused, version->id) == NULL) {
            TRY(keep_alive(step, record, version, err));
        } else if (has_lasted(step, unused, version->id, PLACEMENT_OLD_GRACE_MS)) {
            model_edit_drop(plan_edit_model(step->plan, model), version->id);
            plan_note(step->plan, LOG_LEVEL_INFO, "version_dropped", record->name,
                      "the last stream on version %s of %s has ended", version->id, record->name);
        }
    }
    return STATUS_OK;
}

/* A layout is chosen again for more workers, or once it can have no replica at all. */
static enum status check_layout_due(const struct step *step, const struct model_record *model,
                                    uint32_t worker_count, bool *due, struct error *err)
{
    *due = worker_count > model->chosen_workers;
    if (*due || worker_count == 0)
        return STATUS_OK;
    struct census census;
    enum status status = census_open(&census, &step->fleet, model, model_newest(model), err);
    *due = status == STATUS_OK && !census_is_failing(&census) &&
           census_live(&census) + census_interim(&census) + census.counts[HOLDING_WITHDRAWN] == 0 &&
           worker_count < model->chosen_workers && !census_has_room(&census, HORIZON_ALONE);
    census_close(&census);
    return status;
}

static void choose_layout(struct step *step, const struct view_model *model, uint32_t worker_count)
{
    struct group_layout layout;
    struct error err;
    if (plan_is_full(step->plan) ||
        auto_layout_choose(&step->fleet, &model->record, &layout, &err) != STATUS_OK)
        return;
    struct model_record *record = plan_edit_model(step->plan, model);
    if (!layout_equal(layout, record->chosen))
        plan_note(step->plan, LOG_LEVEL_INFO, "layout_chosen", record->name,
                  "%.200s is to run as tp %u x pp %u, which suits its %u worker%s best",
                  record->name, layout.tp, layout.pp, worker_count, worker_count == 1 ? "" : "s");
    record->chosen = layout;
    record->chosen_workers = worker_count;
}

/* Workers start one by one, so their number must have stood for a while. */
static enum status choose_layouts(struct step *step, struct error *err)
{
    const struct cluster_view *view = step->fleet.view;
    struct watches *watches = &step->placement->worker_counts;
    struct watches fresh = {calloc(view->model_count + 1, sizeof *fresh.items), 0};
    if (fresh.items == NULL)
        return error_no_memory(err);
    enum status status = STATUS_OK;
    for (size_t i = 0; i < view->model_count && status == STATUS_OK; i++) {
        const struct model_record *record = &view->models[i]->record;
        const struct model_version *newest = model_newest(record);
        if (view->models[i]->unreadable || newest == NULL || newest->shape.layer_count == 0 ||
            (record->tp != 0 && record->pp != 0) || !pool_is_placed(view, newest))
            continue;
        uint32_t count = auto_layout_count_workers(&step->fleet, record);
        bool due = false;
        status = check_layout_due(step, record, count, &due, err);
        if (!due)
            continue;
        char id[MEMBER_ID_BYTES];
        snprintf(id, sizeof id, "%s/%u", newest->id, count);
        watches_keep(&fresh, watches, id, step->now_ms);
        if (has_lasted(step, &(struct watches){&fresh.items[fresh.count - 1], 1}, id,
                       PLACEMENT_SETTLE_MS))
            choose_layout(step, view->models[i], count);
    }
    watches_replace(watches, fresh);
    return status;
}

static enum status run_step(struct step *step, struct error *err)
{
    const struct cluster_view *view = step->fleet.view;
    TRY(await_absent_workers(step, err));
    TRY(watch_unused_versions(step, err));
    TRY(choose_layouts(step, err));
    for (size_t i = 0; i < step->fleet.count && !plan_is_full(step->plan); i++)
        tidy_seat(step, &step->fleet.seats[i]);
    TRY(pools_step(&step->placement->pools, step->facts, &step->fleet, step->plan, err));
    /* Models with a number of replicas choose first: the others take every worker they fit on. */
    for (int greedy = 0; greedy < 2; greedy++) {
        for (size_t i = 0; i < view->model_count && !plan_is_full(step->plan); i++) {
            const struct view_model *model = view->models[i];
            if (model->unreadable || (model->record.replicas == 0) != greedy)
                continue;
            TRY(rollout_step(step->plan, &step->fleet, model, err));
            TRY(plan_old_versions(step, model, err));
        }
    }
    return STATUS_OK;
}

enum status placement_step(struct placement *placement, const struct cluster_facts *facts,
                           uint64_t now_ms, struct plan *plan, struct error *err)
{
    struct step step = {.placement = placement, .facts = facts, .plan = plan, .now_ms = now_ms};
    plan_clear(plan, now_ms);
    TRY(fleet_open(&step.fleet, facts, err));
    enum status status = run_step(&step, err);
    fleet_close(&step.fleet);
    return status;
}
