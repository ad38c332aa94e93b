/* offer.h: what a worker's memory could give to a replica, or to a rank of one. */
#pragma once

#include "coordinator/control/fleet.h"

enum {
    FLEET_MIN_CONTEXT = 1024, /* Tokens of KV that a replica needs, without --max-context. */
};

/* In KV blocks: a full context, and the least that a replica needs. */
uint32_t version_context_blocks(const struct model_version *version);
uint32_t version_least_blocks(const struct model_version *version);

/* Of a whole replica. The seat has a record. */
uint64_t seat_least_kv_bytes(const struct seat *seat, const struct model_version *version);

/* What a placed replica may take of the worker's memory. */
uint64_t seat_replica_bytes(const struct seat *seat, const struct placed_replica *replica);

enum horizon {
    HORIZON_NOW,
    HORIZON_SOON,    /* Once retiring replicas and old versions have gone. */
    HORIZON_CLEARED, /* And the version's other replicas. */
    HORIZON_ALONE,   /* And the model's other versions too. */
    HORIZON_COUNT
};

struct demand {
    const char *model;
    const struct model_version *version;
    uint64_t weight_bytes;
    uint64_t block_bytes;
    bool leads;           /* Or is whole. A worker has one such of a version. */
    const char *replaces; /* The group whose seat it takes over; "" for a whole replica; or NULL. */
    bool hosts_experts;   /* It takes over the worker's part of the version's pool. */
    bool paged;           /* It fits, whatever its weights, where it has the memory to itself. */
};

/* A whole replica that is retiring is simply kept. */
static inline struct demand demand_whole(const char *model, const struct model_version *version)
{
    return (struct demand){.model = model,
                           .version = version,
                           .weight_bytes = version->weight_bytes,
                           .block_bytes = version->kv_block_bytes,
                           .leads = true,
                           .replaces = ""};
}

struct offer {
    bool fits[HORIZON_COUNT];
    bool full[HORIZON_COUNT]; /* It holds as many replicas as a worker can. */
    bool can_lead[HORIZON_COUNT];
    uint64_t free_bytes[HORIZON_COUNT];
    uint64_t min_kv_bytes; /* With less, it does not fit. */
    uint64_t kv_bytes;     /* If it fits now. */
    /* Or NULL. It shares the worker's memory and holds another model, and one of the two would be
     * paged. */
    const struct seat *rival;
};

/* The seat has a record. */
struct offer fleet_offer(const struct fleet *fleet, const struct seat *seat,
                         const struct demand *demand);

/* The bytes that its part of the version's pool could have by then, in all. Likewise. */
uint64_t fleet_expert_room(const struct fleet *fleet, const struct seat *seat, const char *model,
                           const struct model_version *version, enum horizon horizon);
