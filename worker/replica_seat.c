/* replica_seat.c: keeps a seat's engine or follower in step with its group. */
#include "base/log.h"
#include "worker/replica_fit.h"
#include "worker/replica_steps.h"

/* The work waits for replicas_advance(), which a worker whose device has failed leaves out. */
static void on_group_changed(void *replica)
{
    replica_announce(replica);
}

static void on_follower_changed(void *owner)
{
    const struct replicas *all = owner;
    all->callbacks->wake(all->owner);
}

static enum status plan_steps(void *owner, uint32_t kv_blocks, struct forward_options *limits,
                              struct error *err)
{
    struct replica *replica = owner;
    const struct model_description *description = &replica->loaded->model->weights.description;
    replica_fit_group(description, &replica->placement, kv_blocks, &replica->facts,
                      &replica->engine);
    return engine_forward_options(description, &replica->engine, limits, err);
}

enum status replica_join_group(struct replica *replica, struct error *err)
{
    const struct replicas *all = replica->all;
    struct backend *backend = replica->loaded->device->backend;
    const struct group_config config = {
        .seat = replica->placement.seat,
        .model = replica->placement.model,
        .worker_id = all->identity->id,
        .host = all->identity->host,
        .data_address = all->kv->advertised,
        .fingerprint = replica->facts.fingerprint,
        .description = &replica->loaded->model->weights.description,
        .backend = backend,
        .on_gpu = backend->device.kind != DEVICE_CPU,
        .tcp_only = all->options->group_transport == GROUP_TRANSPORT_TCP,
        .kv_blocks = replica->engine.kv_block_count,
        .timeout_ms = worker_peer_timeout_ms(all->options) + replica_patience_ms(replica),
        .plan = plan_steps,
        .changed = on_group_changed,
        .owner = replica,
    };
    TRY(group_create(all->kv->groups, &config, &replica->group, err));
    replica_enter(replica, REPLICA_PHASE_FORMING);
    return STATUS_OK;
}

void replica_leave_group(struct replica *replica)
{
    if (!group_destroy(replica->group)) {
        log_warn("NCCL does not return; leaving its thread behind %s", replica_label(replica).text);
        (void)shared_backend_retain(replica->loaded->device);
    }
    replica->group = NULL;
}

void replica_end_follower(struct replica *replica, uint64_t wait_ms)
{
    if (replica->follower != NULL && !follower_destroy(replica->follower, wait_ms)) {
        log_warn("a rank's step does not end; leaving it behind %s", replica_label(replica).text);
        (void)loaded_model_retain(replica->loaded);
    }
    replica->follower = NULL;
}

bool replica_has_leaving_rank(const struct replica *replica)
{
    if (replica->group == NULL)
        return false;
    const struct group_view *view = group_view(replica->group);
    for (uint32_t rank = 1; rank < layout_rank_count(replica->placement.seat.layout); rank++)
        if (view->ranks[rank].joined && view->ranks[rank].leaving)
            return true;
    return false;
}

static enum status open_rank(struct replica *replica, struct error *err)
{
    struct rank_links *links = group_links(replica->group);
    struct loaded_model *loaded = replica->loaded;
    struct expert_outlet *outlet = NULL;
    TRY(replica_connect_pool(replica, &outlet, err));
    if (replica_takes_requests(replica)) {
        runner_open(replica->all->runner, replica->slot, loaded, &replica->engine, links, outlet);
        return STATUS_OK;
    }
    const struct follower_config config = {
        .backend = loaded->device->backend,
        .weights = &loaded->model->weights,
        .links = links,
        .pooled_experts = replica->placement.part == PLACED_ATTENTION,
        .outlet = outlet,
        .check_weights = loaded_model_check,
        .check_context = loaded,
        .changed = on_follower_changed,
        .owner = replica->all,
    };
    replica->follower_opened = false;
    replica_fit_group(&loaded->model->weights.description, &replica->placement,
                      links->limits.kv_block_count, &replica->facts, &replica->engine);
    return follower_start(&config, &replica->follower, err);
}

static void advance_forming(struct replica *replica, enum group_phase phase)
{
    struct error err;
    if (!replica_may_use_tiers(replica))
        return;
    if (replica->failure.status != STATUS_OK || replica->progress.activity[0] != '\0') {
        replica->failure.status = STATUS_OK; /* From here on the group says what is wrong. */
        replica_enter(replica, REPLICA_PHASE_FORMING);
    }
    if (phase == GROUP_BROKEN) {
        group_closed(replica->group);
        replica_announce(replica);
    } else if (phase == GROUP_OPENING) {
        if (open_rank(replica, &err) != STATUS_OK)
            group_fail(replica->group, &err);
        replica_enter(replica, replica_takes_requests(replica) || replica->follower != NULL
                                   ? REPLICA_PHASE_OPENING
                                   : REPLICA_PHASE_FORMING);
    }
}

static void advance_opening(struct replica *replica, enum group_phase phase)
{
    if (replica->follower == NULL) {
        if (phase == GROUP_READY && replica->tier != NULL)
            replica_begin_serving(replica);
    } else if (phase == GROUP_READY) {
        replica_enter(replica, REPLICA_PHASE_ASSISTING);
        log_info("a rank is ready %s", replica_label(replica).text);
    } else if (!replica->follower_opened && follower_state(replica->follower) == FOLLOWER_RUNNING) {
        replica->follower_opened = true;
        group_opened(replica->group);
    }
}

/* Damage may become known only after the break. */
static void purge_after_damage(struct replica *replica, const struct group_view *view)
{
    if (!replica->may_have_cached || !view->damaged || replica->phase == REPLICA_PHASE_SERVING)
        return;
    replica->may_have_cached = false;
    kv_service_purge(replica->all->kv);
}

static void follow_group(struct replica *replica)
{
    const struct group_view *view = group_view(replica->group);
    if (view->phase == GROUP_BROKEN && replica_is_open(replica) &&
        replica->phase != REPLICA_PHASE_CLOSING)
        replica_close(replica, &view->cause);
    purge_after_damage(replica, view);
    if (replica->all->leaving && !replica->told_leaving) {
        replica->told_leaving = true;
        group_set_leaving(replica->group, true);
    }
    if (replica->phase == REPLICA_PHASE_FORMING)
        advance_forming(replica, view->phase);
    else if (replica->phase == REPLICA_PHASE_OPENING)
        advance_opening(replica, view->phase);
}

void replica_advance_seat(struct replica *replica)
{
    if (replica->group != NULL)
        follow_group(replica);
    if (replica->phase == REPLICA_PHASE_CLOSING && replica->follower != NULL &&
        follower_state(replica->follower) == FOLLOWER_ENDED) {
        replica_end_follower(replica, REPLICA_STOP_WAIT_MS);
        replica_closed(replica);
    }
}
