/* replicas.h: loads and retires a worker's replicas, until they match its placement.
 * Functions and callbacks belong to the loop's thread. */
#pragma once

#include "worker/experts/hosting.h"
#include "worker/experts/reach.h"
#include "worker/group/follower.h"
#include "worker/group/group.h"
#include "worker/loader.h"
#include "worker/replica_kv.h"
#include "worker/runner.h"
#include "worker/worker.h"

enum {
    REPLICA_FIRST_RETRY_MS = 1000, /* Doubles with each failure. */
    REPLICA_LAST_RETRY_MS = 60000,
    REPLICA_RETIRING_WAIT_MS = 5000, /* For an expert that is out of reach. */
};

enum replica_phase {
    REPLICA_PHASE_VACANT,
    REPLICA_PHASE_WAITING, /* For its next attempt, for memory, or for a purge. */
    REPLICA_PHASE_LOADING,
    REPLICA_PHASE_LOADED,    /* It waits for its turn or its pool, or is about to be unloaded. */
    REPLICA_PHASE_FORMING,   /* A seat waits for its group. */
    REPLICA_PHASE_OPENING,   /* It has an engine or a follower, from here until it has closed. */
    REPLICA_PHASE_SERVING,   /* It takes requests: it is whole, or leads a ready group. */
    REPLICA_PHASE_ASSISTING, /* It is a follower in a ready group. */
    REPLICA_PHASE_CLOSING,
    REPLICA_PHASE_HOSTING, /* A part of a pool has only this between WAITING and UNLOADING. */
    REPLICA_PHASE_UNLOADING,
};

/* While it is hosting. */
struct hosted_experts {
    struct expert_store *store; /* The keeper's, once it has one. */
    uint64_t serial;            /* Of the table that the keeper was last given. */
    uint32_t failure_count;     /* The keeper's, as last seen. */
    bool must_retry;
    bool stalled; /* Kept by the worker. */
    uint64_t retire_ms;
};

/* A whole model, one seat in one epoch of a group, or a part of a pool. */
struct replica {
    struct replicas *all;
    uint32_t slot; /* Its index here, and in the runner. */
    enum replica_phase phase;
    uint64_t phase_start_ms;
    struct placed_replica placement;
    bool placed; /* If not, it is retiring. */

    struct loader *loader;
    struct load_progress progress;
    struct loaded_model *loaded; /* From LOADED to CLOSING. */
    struct unloading *unloading;
    struct model_facts facts; /* Zero until a load has found them. */
    struct engine_options engine;
    struct device_tier *tier; /* The runner's, while its engine is open. */
    struct engine_stats stats;
    float prefill_tokens_per_s;
    struct replica_kv kv;     /* Open while it serves. */
    uint32_t request_count;   /* Kept by assignments.c. */
    uint32_t arriving_count;  /* Of those, the ones that the engine has yet to get; by intake.c. */
    uint64_t arriving_tokens; /* What they are expected to compute. */

    struct group *group; /* From FORMING on, until it leaves that. */
    struct follower *follower;
    bool follower_opened, told_leaving;
    bool may_have_cached; /* The tiers may hold blocks that its group computed. */

    struct pool_watch *pool;    /* Unless it is PLACED_WHOLE. */
    uint64_t table_generation;  /* As in its report. */
    struct expert_reach *reach; /* If it dispatches, while it has its weights. */
    uint64_t hopeful_ms;        /* When it last was placed, or lacked no expert. */
    struct hosting *hosting;
    struct hosted_experts hosted;

    struct error failure; /* Of the last attempt, for as long as it is shown. */
    uint32_t failure_count;
    bool broke_down;  /* Its pack is no longer taken on trust: it may not have been replaced. */
    bool must_unload; /* Once it has closed. */
    uint64_t retry_ms;
};

static inline bool replica_holds_memory(const struct replica *replica)
{
    return replica->phase >= REPLICA_PHASE_LOADED;
}

static inline bool replica_is_seat(const struct replica *replica)
{
    return replica->placement.seat.group[0] != '\0';
}

/* It is whole, or a lead. */
static inline bool replica_takes_requests(const struct replica *replica)
{
    return replica->placement.seat.rank == 0 && replica->placement.part != PLACED_EXPERTS;
}

static inline bool replica_is_open(const struct replica *replica)
{
    return replica->phase >= REPLICA_PHASE_OPENING && replica->phase <= REPLICA_PHASE_CLOSING;
}

static inline bool replica_has_engine(const struct replica *replica)
{
    return replica_is_open(replica) && replica_takes_requests(replica);
}

static inline bool replica_is_ready(const struct replica *replica)
{
    return replica->phase == REPLICA_PHASE_SERVING || replica->phase == REPLICA_PHASE_ASSISTING ||
           (replica->phase == REPLICA_PHASE_HOSTING && replica->table_generation != 0);
}

struct replicas_callbacks {
    /* What a replica reports has changed. Call replicas_advance() soon, but not from here. */
    void (*changed)(void *owner);
    /* It has stopped serving. End its requests and followings now. */
    void (*lost)(void *owner, struct replica *replica, const struct error *cause);
    /* From any thread, until replicas_stop(): call replicas_advance() soon. */
    void (*wake)(void *owner);
};

/* Starts zeroed. The worker sets the first ten, and fills in every default of the options. */
struct replicas {
    uv_loop_t *loop;
    const struct worker_options *options;
    const struct worker_record *identity; /* For its id and host. */
    struct membership *membership;
    struct expert_doors doors;
    struct runner *runner;
    struct backend *backend; /* The runner's: only for what any thread may call. */
    struct kv_service *kv;
    const struct replicas_callbacks *callbacks;
    void *owner;
    bool leaving;
    struct placement_record placement;
    struct replica items[WORKER_MAX_REPLICAS];
};

/* Takes every step that is due. To follow a change of the placement, or the end of a retiring
 * replica's last request. */
void replicas_advance(struct replicas *replicas);

/* Also looks at progress, checksums and the time. To be called several times a second. */
void replicas_tick(struct replicas *replicas);

void replicas_take_news(struct replicas *replicas, const struct runner_news *news);

/* Whether a leaving worker's replicas hold no request, and owe nothing to peers, the disk, a
 * group or a replica that uses its experts. */
bool replicas_parted(const struct replicas *replicas);

/* Abandons the loads, waits at most spill_ms for blocks to reach the disk, leaves the groups,
 * closes the stores, and waits at most step_ms for each follower. End the sessions first. The
 * runner frees the rest. */
void replicas_stop(struct replicas *replicas, uint64_t spill_ms, uint64_t step_ms);

/* Fails once the GPU stream of any follower or expert host has. */
enum status replicas_check_devices(const struct replicas *replicas, struct error *err);

/* NULL unless that version can take a request. */
struct replica *replicas_find_serving(struct replicas *replicas, const char *version_id,
                                      size_t id_bytes);

/* Whether both are seats of one group, in whatever epochs. */
bool replicas_share_group(const struct replica *a, const struct replica *b);

/* The rest are of a replica that is not vacant. */
struct replica_report replica_report(const struct replica *replica);

/* What it is doing or waits for; once it is ready, only what has to do with a pool. Borrowed for
 * this turn of the loop. */
const char *replica_activity(const struct replica *replica);

/* Whether it is a part, or a user, of a pool whose experts exceed their hosts' memory. All of them
 * give one answer, so that callers wait as long as hosts may take. */
bool replica_pool_is_paged(const struct replica *replica);

/* How long it, or its pool, may take to read paged weights; 0 if none are. */
uint32_t replica_paging_ms(const struct replica *replica);

/* How much longer than usual its step may last, since it reads its weights from disk, or another
 * rank's wait for an expert holds it. */
uint32_t replica_patience_ms(const struct replica *replica);

/* Its fields in a line of the log. */
struct replica_label {
    char text[MODEL_NAME_BYTES + 128];
};

struct replica_label replica_label(const struct replica *replica);
