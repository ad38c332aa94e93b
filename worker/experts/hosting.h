/* hosting.h: a worker's part of one pool: the keeper of its experts, their service, and its door.
 * It belongs to the loop's thread. */
#pragma once

#include "worker/experts/door.h"
#include "worker/experts/keeper.h"
#include "worker/worker.h"

/* The members may be read. The last three are NULL until it serves. */
struct hosting {
    struct expert_keeper *keeper;
    struct shared_backend *device; /* The service's own. */
    struct expert_service *service;
    struct expert_door *door;
};

enum status hosting_start(const struct keeper_config *config, struct hosting **out,
                          struct error *err);

/* Once the keeper has its store. It waits paging_ms longer for callers, which may be reading
 * experts of their own from disk. After a failure, stop it. */
enum status hosting_serve(struct hosting *hosting, const struct keeper_view *kept,
                          const struct expert_terms *terms, const struct worker_options *options,
                          uint32_t paging_ms, struct expert_doors *doors, struct error *err);

/* Dispatchers lose it at once, and no callback follows. NULL is fine for both. */
void hosting_stop(struct hosting *hosting);
/* Then, on any thread. It waits at most that long for each of its threads. */
void hosting_destroy(struct hosting *hosting, uint64_t wait_ms);
