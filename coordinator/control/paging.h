/* paging.h: when a cluster lets a version's weights exceed a worker's memory. A CPU maps them, so
 * such a paged replica works, but each of its steps reads the disk. Under `serve` any may. */
#pragma once

#include "coordinator/control/fleet.h"

enum paging {
    PAGING_BARRED,   /* The model has, or has asked for, something else. */
    PAGING_NEEDLESS, /* Some worker could hold it: paged replicas give way to one there. */
    PAGING_PENDING,  /* It has a group, or an awaited replica: paged ones stay; no more come. */
    PAGING_ALLOWED,
};

enum paging paging_judge(const struct fleet *fleet, const struct model_record *model,
                         const struct model_version *version);

/* Whether it is a CPU that even alone could hold a whole replica only by paging, and has the memory
 * for that. False for a seat without a record. */
bool seat_would_page(const struct seat *seat, const struct model_version *version);
