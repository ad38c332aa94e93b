/* toy_cluster.c: the registry is the view itself, and a worker does one thing a turn. */
#include "toy_cluster.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/macros.h"
#include "support/suite.h"
#include "toy_pools.h"

enum {
    MAX_ROUNDS = 2000
};

enum status toy_put(struct toy_cluster *toy, const char *key, const char *value)
{
    struct error err;
    return view_apply(&toy->view, &(struct registry_entry){key, value, ++toy->revision}, &err);
}

/* It frees the value. */
static void put(struct toy_cluster *toy, const char *prefix, const char *name, char *value)
{
    char key[REGISTRY_MAX_KEY_BYTES];
    snprintf(key, sizeof key, "%s%s%s", prefix, name,
             strcmp(prefix, RECORD_KEY_PLACEMENT) == 0 ? "/" : "");
    require(toy_put(toy, key, value) == STATUS_OK);
    free(value);
}

void toy_elect(struct toy_cluster *toy)
{
    struct placement_options options = {TOY_REPLACE_AFTER_MS, TOY_REJOIN_MS, TOY_BALANCE_MS};
    struct error err;
    placement_destroy(toy->placement);
    assert_ok(placement_create(&options, &toy->placement, &err), err);
}

struct toy_cluster *toy_open(void)
{
    struct toy_cluster *toy = calloc(1, sizeof *toy);
    ck_assert_ptr_nonnull(toy);
    toy_elect(toy);
    toy->now_ms = 1;
    put(toy, RECORD_KEY_LEADER, "", leader_record_encode(&(struct leader_record){"c"}));
    return toy;
}

void toy_close(struct toy_cluster *toy)
{
    placement_destroy(toy->placement);
    plan_clear(&toy->plan, 0);
    toy_pools_close(toy);
    view_free(&toy->view);
    free(toy);
}

void toy_register(struct toy_cluster *toy, struct toy_worker *worker)
{
    worker->registered = true;
    put(toy, RECORD_KEY_WORKERS, worker->record.id, worker_record_encode(&worker->record));
}

void toy_unregister(struct toy_cluster *toy, struct toy_worker *worker)
{
    worker->registered = false;
    put(toy, RECORD_KEY_WORKERS, worker->record.id, NULL);
}

struct toy_worker *toy_add_worker(struct toy_cluster *toy, const char *host, uint64_t memory_bytes)
{
    struct toy_worker *worker = &toy->workers[toy->worker_count];
    *worker = (struct toy_worker){
        .record = {.device = "cpu",
                   .numerics_class = "cpu-1",
                   .max_batch = TOY_BATCH,
                   .memory_bytes = memory_bytes},
        .session = SESSION_HEALTHY,
        .fingerprint = TOY_FINGERPRINT,
    };
    snprintf(worker->record.id, MEMBER_ID_BYTES, "w%04zu", toy->worker_count++);
    snprintf(worker->record.host, MEMBER_ID_BYTES, "%s", host);
    snprintf(worker->record.data_address, ADDRESS_TEXT_BYTES, "%s:%zu", host, toy->worker_count);
    toy_register(toy, worker);
    return worker;
}

void toy_kill(struct toy_cluster *toy, struct toy_worker *worker)
{
    worker->session = SESSION_NONE;
    toy_unregister(toy, worker);
}

void toy_restart(struct toy_cluster *toy, struct toy_worker *worker)
{
    worker->session = SESSION_HEALTHY;
    worker->record.replica_count = 0;
    worker->record.leaving = false;
    toy_register(toy, worker);
}

void toy_drain(struct toy_cluster *toy, const struct toy_worker *worker, bool drained)
{
    put(toy, RECORD_KEY_DRAINS, worker->record.id,
        drained ? drain_record_encode(&(struct drain_record){1}) : NULL);
}

static void put_model(struct toy_cluster *toy, const struct model_record *record)
{
    put(toy, RECORD_KEY_MODELS, record->name,
        record->version_count > 0 ? model_record_encode(record) : NULL);
}

/* It has about those weights, and blocks of TOY_BLOCK_BYTES. */
static struct model_shape shape_of(uint64_t weight_bytes)
{
    struct model_shape shape = {
        .layer_count = TOY_LAYERS,
        .head_count = 16,
        .kv_head_count = 8,
        .head_dim = TOY_BLOCK_BYTES / (TOY_LAYERS * 8 * KV_BLOCK_TOKENS * 4),
        .hidden_size = 1024,
        .mlp_size = 4096,
        .vocab_size = 4096,
        .attention_tile_bytes = 1,
        .hidden_tile_bytes = 1,
        .mlp_tile_bytes = 1,
        .output_tile_bytes = 1,
    };
    const struct model_share whole = model_shape_whole(&shape);
    shape.attention_tile_bytes = shape.hidden_tile_bytes = shape.mlp_tile_bytes =
        shape.output_tile_bytes =
            (uint32_t)MAX_OF(weight_bytes / model_shape_weight_bytes(&shape, &whole), 1);
    return shape;
}

static void add_experts(struct model_version *version, const struct toy_model *model)
{
    struct model_shape *shape = &version->shape;
    version->pool = model->pool;
    shape->moe = (struct moe_shape){
        .expert_count = model->experts,
        .top_k = 1,
        .expert_size = TILE_ROWS,
        .shared_size = shape->mlp_size,
        .router_bytes = 1,
        .hidden_tile_bytes = shape->hidden_tile_bytes,
        .down_tile_bytes = (uint32_t)((model->expert_bytes - shape->mlp_tile_bytes) /
                                      (shape->hidden_size / TILE_ROWS)),
        .pooled = 1,
        .layer_word_count = 1,
        .layer_bits = {(1U << TOY_LAYERS) - 2},
    };
}

struct model_version toy_add_model(struct toy_cluster *toy, struct toy_model model)
{
    struct model_wish wish = {
        .replicas = model.replicas,
        .tp = model.auto_layout ? 0 : MAX_OF(model.tp, 1),
        .pp = model.auto_layout ? model.pp : MAX_OF(model.pp, 1),
        .version = {.weight_bytes = model.weight_bytes,
                    .kv_block_bytes = TOY_BLOCK_BYTES,
                    .model_context = TOY_CONTEXT,
                    .shape = shape_of(model.weight_bytes)},
    };
    struct error err;
    if (model.pool.hosts != 0)
        add_experts(&wish.version, &model);
    snprintf(wish.name, sizeof wish.name, "%s", model.name);
    snprintf(wish.version.source, MODEL_SOURCE_BYTES, "%s", model.source ? model.source : "/first");
    snprintf(wish.version.id, VERSION_ID_BYTES, "%016llx", (unsigned long long)toy->revision);
    if (model.selector != NULL)
        assert_ok(selector_parse(model.selector, &wish.selector, &err), err);
    const struct view_model *seen = view_find_model(&toy->view, model.name);
    struct model_record record = seen != NULL ? seen->record : (struct model_record){0};
    enum control_change change;
    if (model_edit_add(&record, &wish, &change, &err) != STATUS_OK)
        return (struct model_version){0};
    put_model(toy, &record);
    return *model_newest(&record);
}

void toy_remove_model(struct toy_cluster *toy, const char *name)
{
    struct model_record record = view_find_model(&toy->view, name)->record;
    model_edit_remove(&record);
    put_model(toy, &record);
}

void toy_use(struct toy_cluster *toy, const char *version_id)
{
    struct coordinator_record record = {.id = "c", .used_count = version_id != NULL};
    if (version_id != NULL)
        memcpy(record.used[0], version_id, VERSION_ID_BYTES);
    put(toy, RECORD_KEY_COORDINATORS, record.id, coordinator_record_encode(&record));
}

static enum session_health session_of(void *context, const char *worker_id)
{
    const struct toy_cluster *toy = context;
    return toy->workers[strtoul(worker_id + 1, NULL, 10)].session;
}

static const float *loads_of(void *context, const char *version_id, uint32_t count)
{
    (void)version_id;
    (void)count;
    return ((const struct toy_cluster *)context)->loads;
}

struct cluster_facts toy_facts(struct toy_cluster *toy)
{
    return (struct cluster_facts){&toy->view, session_of, toy, toy->standalone, loads_of};
}

static uint64_t weight_bytes_of(const struct placed_replica *placed)
{
    if (placed->part == PLACED_EXPERTS)
        return placed->expert_bytes;
    return placed->seat.group[0] != '\0' ? placed->seat.weight_bytes : placed->version.weight_bytes;
}

/* What the worker is told to hold, and what it has yet to let go of. A replica that gives way to
 * another of its version in one write does not count. */
static uint64_t bytes_held(const struct view_worker *worker, const struct placement_record *placed)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < placed->count; i++)
        bytes += weight_bytes_of(&placed->replicas[i]) + placed->replicas[i].kv_memory_bytes;
    for (uint32_t i = 0; i < worker->record->replica_count; i++) {
        const struct replica_report *report = &worker->record->replicas[i];
        bool gives_way = false;
        for (uint32_t k = 0; k < placed->count; k++)
            gives_way |=
                strcmp(placed->replicas[k].version.id, report->version_id) == 0 &&
                placement_find_seat(worker->placement, report->version_id, report->group) != NULL;
        if (report->state != REPLICA_FAILED && !gives_way &&
            placement_find_reported(placed, report) == NULL)
            bytes += report->weight_bytes + report->kv_memory_bytes;
    }
    return bytes;
}

/* Alone on a CPU, and too large for every worker that it could be given. */
static bool is_rightly_paged(const struct toy_cluster *toy, const struct plan_worker *write,
                             const struct selector *selector)
{
    const struct placed_replica *placed = write->record.replicas;
    for (size_t i = 0; i < toy->view.worker_count; i++) {
        const struct view_worker *other = toy->view.workers[i];
        if (other->registered && other->record != NULL && !other->record->experts_only &&
            seat_matches(&(struct seat){.worker = other}, selector) &&
            other->record->memory_bytes >= placed->version.weight_bytes + 32ULL * TOY_BLOCK_BYTES)
            return false;
    }
    const struct worker_record *record = write->worker->record;
    return placed->seat.group[0] == '\0' && strcmp(record->device, "cpu") == 0 &&
           bytes_held(write->worker, &write->record) ==
               placed->version.weight_bytes + placed->kv_memory_bytes &&
           placed->kv_memory_bytes <= record->memory_bytes / 2;
}

static void check_write(const struct toy_cluster *toy, const struct plan_worker *write)
{
    const struct view_worker *worker = write->worker;
    require(!worker->placement_unreadable);
    for (uint32_t i = 0; i < write->record.count; i++) {
        const struct placed_replica *replica = &write->record.replicas[i];
        const char *version_id = replica->version.id;
        if (replica->part == PLACED_EXPERTS) {
            const struct placed_replica *was =
                placement_find_experts(worker->placement, version_id);
            require(replica == placement_find_experts(&write->record, version_id));
            require(toy->standalone ||
                    (was != NULL && was->expert_bytes >= replica->expert_bytes) ||
                    bytes_held(worker, &write->record) <= worker->record->memory_bytes);
            continue;
        }
        require((replica->part == PLACED_ATTENTION) == (replica->version.pool.hosts != 0));
        require(replica == placement_find_seat(&write->record, version_id, replica->seat.group));
        require(replica->seat.rank > 0 || replica == placement_find(&write->record, version_id));
        if (placement_find_seat(worker->placement, version_id, replica->seat.group) != NULL)
            continue;
        const struct selector *selector =
            &view_find_model(&toy->view, replica->model)->record.selector;
        require(worker->registered && !worker->drained && !worker->record->leaving &&
                !worker->record->experts_only);
        require(seat_matches(&(struct seat){.worker = worker}, selector));
        require(toy->standalone ||
                bytes_held(worker, &write->record) <= worker->record->memory_bytes ||
                is_rightly_paged(toy, write, selector));
    }
}

static size_t roster_index(const struct toy_cluster *toy, const char *group)
{
    size_t index = strtoull(group, NULL, 16) % TOY_MAX_GROUPS;
    for (size_t tries = 0;
         toy->rosters[index].group[0] != '\0' && strcmp(toy->rosters[index].group, group) != 0;
         tries++) {
        require(tries < TOY_MAX_GROUPS);
        index = (index + 1) % TOY_MAX_GROUPS;
    }
    return index;
}

static void take_seats(struct toy_cluster *toy, const struct plan_worker *write)
{
    for (uint32_t i = 0; i < write->record.count; i++) {
        const struct placed_replica *placed = &write->record.replicas[i];
        const struct placed_replica *was =
            placement_find_seat(write->worker->placement, placed->version.id, placed->seat.group);
        if (placed->seat.group[0] == '\0' || (was != NULL && was->seat.epoch == placed->seat.epoch))
            continue;
        require(was == NULL || was->seat.epoch < placed->seat.epoch);
        struct toy_roster *roster = &toy->rosters[roster_index(toy, placed->seat.group)];
        memcpy(roster->group, placed->seat.group, sizeof roster->group);
        roster->workers[placed->seat.rank] = (uint16_t)strtoul(write->worker->id + 1, NULL, 10);
    }
}

bool toy_step(struct toy_cluster *toy)
{
    struct cluster_facts facts = toy_facts(toy);
    const struct plan *plan = &toy->plan;
    struct error err;
    require(placement_step(toy->placement, &facts, toy->now_ms, &toy->plan, &err) == STATUS_OK);
    require(plan->wake_at_ms == 0 || plan->wake_at_ms > toy->now_ms);
    require(plan_write_count(plan) <= REGISTRY_MAX_CHANGES);
    for (uint32_t i = 0; i < plan->worker_count; i++) {
        const struct plan_worker *write = &plan->workers[i];
        check_write(toy, write);
        take_seats(toy, write);
        put(toy, RECORD_KEY_PLACEMENT, write->worker->id,
            write->record.count > 0 ? placement_record_encode(&write->record) : NULL);
    }
    for (uint32_t i = 0; i < plan->model_count; i++) {
        require(!plan->models[i].model->unreadable);
        put_model(toy, &plan->models[i].record);
    }
    for (uint32_t i = 0; i < plan->pool_count; i++)
        toy_pools_write(toy, &plan->pools[i]);
    toy->write_count += plan_write_count(plan);
    return plan_write_count(plan) > 0;
}

static bool fails(const struct toy_worker *worker, const struct placed_replica *placed)
{
    return worker->fails != NULL && strcmp(worker->fails, placed->version.source) == 0;
}

/* Whether every rank is up, has loaded its share for this epoch, and can reach the lead. */
static bool can_form(const struct toy_cluster *toy, const struct placed_replica *placed,
                     bool undrained)
{
    const struct group_seat *seat = &placed->seat;
    if (seat->group[0] == '\0')
        return true;
    const struct toy_roster *roster = &toy->rosters[roster_index(toy, seat->group)];
    const struct worker_record *lead = &toy->workers[roster->workers[0]].record;
    for (uint32_t rank = 0; rank < layout_rank_count(seat->layout); rank++) {
        const struct toy_worker *worker = &toy->workers[roster->workers[rank]];
        const struct view_worker *seen = view_find_worker(&toy->view, worker->record.id);
        const struct replica_report *report =
            seen != NULL ? view_reported_seat(seen, placed->version.id, seat->group) : NULL;
        if (report == NULL || report->epoch != seat->epoch || report->state > REPLICA_READY ||
            worker->session != SESSION_HEALTHY ||
            (worker->slow && report->state != REPLICA_READY) || fails(worker, placed) ||
            (undrained && seen->drained))
            return false;
        require(strcmp(worker->record.numerics_class, lead->numerics_class) == 0 &&
                worker->record.role == lead->role);
    }
    return strcmp(lead->id, seat->lead) == 0 && strcmp(lead->data_address, seat->lead_address) == 0;
}

static bool advance_replica(const struct toy_cluster *toy, struct toy_worker *worker,
                            struct replica_report *report, const struct placed_replica *placed)
{
    enum replica_state before = report->state;
    if (before == REPLICA_RETIRING && worker->busy)
        return false;
    if (placed == NULL && before == REPLICA_READY) {
        report->state = REPLICA_RETIRING;
    } else if (placed == NULL || before == REPLICA_RETIRING ||
               report->epoch != placed->seat.epoch) {
        *report = worker->record.replicas[--worker->record.replica_count];
        return true;
    } else if (report->part == PLACED_EXPERTS && report->table_generation != 0 &&
               (worker->full || before == REPLICA_FAILED)) {
        return toy_pools_follow_if_full(toy, worker, report);
    } else if (before == REPLICA_READY) {
        if (toy_pools_follow(toy, worker, report))
            return true;
        report->state = can_form(toy, placed, false) ? REPLICA_READY : REPLICA_LOADING;
    } else if (before == REPLICA_FAILED || worker->slow) {
        return false;
    } else if (fails(worker, placed)) {
        report->state = REPLICA_FAILED;
        strcpy(report->reason, "the disk is full");
    } else if (report->part == PLACED_ATTENTION && toy_pools_refuse(toy, worker, report)) {
        const bool is_news = report->fingerprint[0] == '\0';
        snprintf(report->fingerprint, sizeof report->fingerprint, "%s", worker->fingerprint);
        return is_news;
    } else if (can_form(toy, placed, false)) {
        report->state = REPLICA_READY;
        toy_pools_follow(toy, worker, report);
        snprintf(report->fingerprint, sizeof report->fingerprint, "%s", worker->fingerprint);
    }
    return report->state != before;
}

static bool is_reported(const struct view_worker *seen, const struct placed_replica *placed)
{
    if (placed->part == PLACED_EXPERTS)
        return view_reported_experts(seen, placed->version.id) != NULL;
    return view_reported_seat(seen, placed->version.id, placed->seat.group) != NULL ||
           (placed->seat.rank == 0 && view_reported(seen, placed->version.id) != NULL);
}

bool toy_work(struct toy_cluster *toy, struct toy_worker *worker)
{
    if (!worker->registered)
        return false;
    struct worker_record *record = &worker->record;
    const struct view_worker *seen = view_find_worker(&toy->view, record->id);
    bool changed = false;
    for (uint32_t i = record->replica_count; i-- > 0;) {
        struct replica_report *report = &record->replicas[i];
        changed |=
            advance_replica(toy, worker, report, placement_find_reported(seen->placement, report));
    }
    for (uint32_t i = 0; !changed && seen->placement != NULL && i < seen->placement->count; i++) {
        const struct placed_replica *placed = &seen->placement->replicas[i];
        if (is_reported(seen, placed))
            continue;
        require(record->replica_count < WORKER_MAX_REPLICAS);
        struct replica_report *report = &record->replicas[record->replica_count++];
        *report = (struct replica_report){.weight_bytes = weight_bytes_of(placed),
                                          .kv_memory_bytes = placed->kv_memory_bytes,
                                          .epoch = placed->seat.epoch,
                                          .rank = placed->seat.rank,
                                          .part = placed->part,
                                          .model_weight_bytes = placed->version.weight_bytes};
        memcpy(report->version_id, placed->version.id, VERSION_ID_BYTES);
        memcpy(report->group, placed->seat.group, VERSION_ID_BYTES);
        changed = true;
    }
    if (changed)
        toy_register(toy, worker);
    return changed;
}

bool toy_round(struct toy_cluster *toy)
{
    bool changed = toy_step(toy);
    for (size_t i = 0; i < toy->worker_count; i++)
        changed |= toy_work(toy, &toy->workers[i]);
    return changed;
}

void toy_settle(struct toy_cluster *toy)
{
    for (int round = 0; toy_round(toy); round++)
        if (round == MAX_ROUNDS)
            ck_abort_msg("placement does not settle; it last said: %s", toy->plan.notes[0].message);
}

void toy_wait(struct toy_cluster *toy, uint64_t duration_ms)
{
    uint64_t end_ms = toy->now_ms + duration_ms;
    for (toy_settle(toy); toy->plan.wake_at_ms != 0 && toy->plan.wake_at_ms <= end_ms;
         toy_settle(toy))
        toy->now_ms = toy->plan.wake_at_ms;
    toy->now_ms = end_ms;
}

const struct placed_replica *toy_placed(const struct toy_cluster *toy,
                                        const struct toy_worker *worker, const char *version_id)
{
    const struct view_worker *seen = view_find_worker(&toy->view, worker->record.id);
    return seen != NULL ? view_placed(seen, version_id) : NULL;
}

struct toy_map toy_map(const struct toy_cluster *toy, const char *version_id)
{
    struct toy_map map = {0};
    for (size_t i = 0; i < toy->worker_count; i++)
        map.text[i] = toy_placed(toy, &toy->workers[i], version_id) != NULL ? 'x' : '.';
    return map;
}

struct toy_map toy_ranks(const struct toy_cluster *toy, const char *version_id)
{
    struct toy_map map = {0};
    for (size_t i = 0; i < toy->worker_count; i++) {
        const struct view_worker *seen = view_find_worker(&toy->view, toy->workers[i].record.id);
        map.text[i] = '.';
        for (uint32_t k = 0; seen != NULL && seen->placement != NULL && k < seen->placement->count;
             k++) {
            const struct placed_replica *placed = &seen->placement->replicas[k];
            if (strcmp(placed->version.id, version_id) != 0 || placed->part == PLACED_EXPERTS)
                continue;
            const char *mark =
                placed->seat.group[0] != '\0' ? &"0123456789"[placed->seat.rank % 10] : "x";
            map.text[i] = *(map.text[i] == '.' ? mark : "*");
        }
    }
    return map;
}

const struct group_seat *toy_seat(const struct toy_cluster *toy, size_t worker)
{
    return &view_find_worker(&toy->view, toy->workers[worker].record.id)
                ->placement->replicas[0]
                .seat;
}

uint32_t toy_count_serving(const struct toy_cluster *toy, const char *version_id)
{
    uint32_t count = 0;
    for (size_t i = 0; i < toy->worker_count; i++) {
        const struct toy_worker *worker = &toy->workers[i];
        const struct placed_replica *placed = toy_placed(toy, worker, version_id);
        if (placed == NULL || worker->session != SESSION_HEALTHY)
            continue;
        const struct view_worker *seen = view_find_worker(&toy->view, worker->record.id);
        const struct replica_report *report =
            view_reported_seat(seen, version_id, placed->seat.group);
        count += report != NULL && report->state == REPLICA_READY && !seen->drained &&
                 can_form(toy, placed, true);
    }
    return count;
}

struct model_status toy_status(struct toy_cluster *toy, const char *name)
{
    struct cluster_facts facts = toy_facts(toy);
    struct fleet fleet;
    struct model_status status;
    struct error err;
    require(fleet_open(&fleet, &facts, &err) == STATUS_OK);
    require(model_status_assess(&fleet, view_find_model(&toy->view, name), &status, &err) ==
            STATUS_OK);
    fleet_close(&fleet);
    return status;
}

const struct model_version *toy_current(const struct toy_cluster *toy, const char *name)
{
    return model_with_role(&view_find_model(&toy->view, name)->record, VERSION_CURRENT);
}
