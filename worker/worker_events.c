/* worker_events.c: passes what one part of a worker reports to those that must hear of it.
 *
 * The parts only note that something has changed. settle() then runs from the loop, and tells the
 * registry, the coordinators and the owner. */
#include "base/log.h"
#include "base/macros.h"
#include "worker/worker_state.h"

enum {
    /* A longer gap between ticks means that the process stood still, and does not count. */
    LONGEST_TICK_MS = 2 * SESSION_TICK_MS
};

/* To coordinators it is a stall, so they move its requests and suspect those that bring it on. */
static bool has_fault(struct worker *worker)
{
    if (worker->fault.status != STATUS_OK)
        return true;
    if (worker->backend->ops->check(worker->backend, &worker->fault) == STATUS_OK &&
        replicas_check_devices(&worker->replicas, &worker->fault) == STATUS_OK)
        return false;
    log_error("going out of service: %s", worker->fault.message);
    worker->fault_ms = uv_now(worker->tick_timer.loop);
    worker->sessions.stalled = true;
    worker->sessions.fault = worker->fault.message;
    worker_on_status_changed(worker);
    return true;
}

/* Telling others. */

static void update_record(struct worker *worker)
{
    struct worker_record *record = &worker->membership.record;
    record->leaving = worker->sessions.leaving;
    record->replica_count = 0;
    for (uint32_t slot = 0; slot < WORKER_MAX_REPLICAS; slot++) {
        const struct replica *replica = &worker->replicas.items[slot];
        if (replica->phase != REPLICA_PHASE_VACANT)
            record->replicas[record->replica_count++] = replica_report(replica);
    }
    struct error err;
    worker->record_stale = membership_publish(&worker->membership, &err) != STATUS_OK;
    if (worker->record_stale)
        log_warn("cannot update this worker's record: %s", err.message);
}

/* The callback may close the worker, whose memory lasts until its timers have closed. */
static void tell_owner(struct worker *worker)
{
    const struct worker_options *options = &worker->options;
    struct error reason;
    struct condition before = worker->told;
    struct condition now = {worker_check_ready(worker, &reason) == STATUS_OK,
                            worker->sessions.stalled, worker_drained(worker)};
    if (now.ready == before.ready && now.stalled == before.stalled && now.drained == before.drained)
        return;
    worker->told = now;
    rpc_server_set_serving(worker->server, now.ready);
    if (options->changed != NULL)
        options->changed(options->context);
}

static void settle(uv_timer_t *timer)
{
    struct worker *worker = timer->data;
    if (!has_fault(worker))
        replicas_advance(&worker->replicas);
    sessions_flush(&worker->sessions);
    if (worker->record_stale)
        update_record(worker);
    tell_owner(worker);
}

void worker_settle_soon(void *owner)
{
    struct worker *worker = owner;
    if (!worker->closing)
        (void)uv_timer_start(&worker->settle_timer, settle, 0, 0);
}

void worker_on_status_changed(void *owner)
{
    struct worker *worker = owner;
    worker->record_stale = true;
    sessions_announce(&worker->sessions);
    worker_settle_soon(worker);
}

/* What the parts report. */

void worker_on_replica_lost(void *owner, struct replica *replica, const struct error *cause)
{
    struct worker *worker = owner;
    sessions_evict(&worker->sessions, replica, cause);
}

void worker_wake(void *owner)
{
    struct worker *worker = owner;
    loop_signal_send(&worker->wake);
}

void worker_on_news(void *owner, const struct runner_news *news)
{
    struct worker *worker = owner;
    if (has_fault(worker))
        return;
    sessions_take_news(&worker->sessions, news);
    replicas_take_news(&worker->replicas, news);
    sessions_flush(&worker->sessions);
}

/* Returns for how long the present step has lasted. */
static uint64_t watch_step(struct step_watch *watch, uint64_t activity, uint64_t elapsed_ms)
{
    bool same_step = activity != 0 && activity == watch->activity;
    *watch = (struct step_watch){activity, same_step ? watch->same_ms + elapsed_ms : 0};
    return watch->same_ms;
}

/* Of a follower or an expert host. A follower that hangs between two steps shows only by not ending
 * when its group has broken. */
static uint64_t own_thread_activity(const struct replica *replica)
{
    if (replica->hosting != NULL && replica->hosting->service != NULL)
        return expert_service_stats(replica->hosting->service).activity;
    if (replica->follower == NULL)
        return 0;
    uint64_t step = follower_activity(replica->follower);
    return step == 0 && replica->phase == REPLICA_PHASE_CLOSING ? UINT64_MAX : step;
}

/* The longest step so far, less any time for which it may have waited for an expert or the disk. */
static uint64_t time_steps(struct worker *worker, uint64_t elapsed_ms)
{
    uint64_t engines_activity = runner_activity(worker->replicas.runner);
    uint64_t longest_ms = 0, engines_patience_ms = 0;
    for (uint32_t slot = 0; slot < WORKER_MAX_REPLICAS; slot++) {
        struct replica *replica = &worker->replicas.items[slot];
        const bool waits = replica->reach != NULL && expert_reach_waits(replica->reach);
        const bool steps = replica_is_open(replica) || replica->phase == REPLICA_PHASE_HOSTING;
        const uint64_t patience_ms = steps ? replica_patience_ms(replica) : 0;
        const uint64_t step_ms = watch_step(&worker->follower_watches[slot],
                                            waits ? 0 : own_thread_activity(replica), elapsed_ms);
        longest_ms = MAX_OF(longest_ms, step_ms - MIN_OF(patience_ms, step_ms));
        replica->hosted.stalled = step_ms >= worker->options.step_timeout_ms + patience_ms;
        if (replica_has_engine(replica)) {
            engines_activity = waits ? 0 : engines_activity;
            engines_patience_ms = MAX_OF(engines_patience_ms, patience_ms);
        }
    }
    const uint64_t step_ms = watch_step(&worker->runner_watch, engines_activity, elapsed_ms);
    return MAX_OF(longest_ms, step_ms - MIN_OF(engines_patience_ms, step_ms));
}

static void watch_steps(struct worker *worker, uint64_t elapsed_ms)
{
    const uint64_t longest_ms = time_steps(worker, elapsed_ms);
    bool stalled = longest_ms >= worker->options.step_timeout_ms;
    if (stalled == worker->sessions.stalled)
        return;
    worker->sessions.stalled = stalled;
    struct error reason;
    if (worker_check_progress(worker, &reason) != STATUS_OK)
        log_error("%s", reason.message);
    else
        log_warn("the engine's step has ended; serving again");
    worker_on_status_changed(worker);
}

void worker_tick(uv_timer_t *timer)
{
    struct worker *worker = timer->data;
    uint64_t now_ms = uv_now(timer->loop);
    uint64_t elapsed_ms = MIN_OF(now_ms - worker->ticked_ms, (uint64_t)LONGEST_TICK_MS);
    worker->ticked_ms = now_ms;
    bool faulty = has_fault(worker);
    if (!faulty) {
        watch_steps(worker, elapsed_ms);
        replicas_tick(&worker->replicas);
    }
    sessions_tick(&worker->sessions, elapsed_ms);
    if (worker->record_stale || worker->sessions.leaving)
        worker_settle_soon(worker);
    if (faulty && now_ms - worker->fault_ms >= WORKER_FAULT_NOTICE_MS &&
        worker->options.device_failed != NULL)
        worker->options.device_failed(worker->options.context, &worker->fault);
}
