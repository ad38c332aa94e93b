/* census.h: where one version's replicas are, in what state, and who could take more. */
#pragma once

#include "coordinator/control/member.h"
#include "coordinator/control/offer.h"
#include "coordinator/control/paging.h"

struct census_row {
    enum holding holding;
    /* Of the replica that it leads or holds whole, by rank; or none. */
    const struct member *members;
    uint32_t member_count;
    struct member whole;

    /* It may be given a part in a new replica: any that it has is in one that is on its way out. */
    bool open;
    struct offer offer; /* Of the whole version, if it is open and the layout is one worker. */
    uint32_t parts_in;  /* The holdings of the replicas that it has a part in, as bits. */
    bool stands_in;     /* One of those is a stand-in. */
};

/* A live replica is one in the right layout that is loading, ready or awaited. A stand-in is what
 * was left of one, in a smaller layout. */
struct census {
    const struct fleet *fleet;
    const struct model_record *model;
    const struct model_version *version;
    struct group_layout layout; /* That replicas should have; {0} if there is none yet. */
    bool admits; /* New replicas: it has no pool, or one that can hold its experts. */
    enum paging paging;
    struct census_row *rows; /* One for each seat. */
    struct member *ranks;    /* Every seat in a group, sorted. */
    size_t rank_count;
    uint32_t *live_on_host, *live_in_class; /* In workers. */
    uint32_t counts[HOLDING_COUNT];
    uint32_t stand_ins; /* That are ready or pending. */
    uint32_t benched;
};

/* It borrows the rest. Close it after a failure too; closing {0} is fine. */
enum status census_open(struct census *census, const struct fleet *fleet,
                        const struct model_record *model, const struct model_version *version,
                        struct error *err);
void census_close(struct census *census);

void census_recount(struct census *census, size_t seat); /* After its placement has changed. */
void census_recount_all(struct census *census);

bool holding_is_live(enum holding holding);
bool holding_serves(enum holding holding);
uint32_t census_live(const struct census *census);
uint32_t census_serving(const struct census *census); /* Ready, wherever and in any layout. */
uint32_t census_interim(const struct census *census); /* Ready or pending. */
bool census_is_failing(const struct census *census);  /* On some worker. */
bool census_wants_more(const struct census *census);

static inline bool census_wants_groups(const struct census *census)
{
    return layout_rank_count(census->layout) != 1;
}

/* NULL unless that worker has a part in the row's replica. The row may be NULL. */
const struct member *census_find_member(const struct census_row *row, size_t seat);

/* Whether a worker of the row's replica also has a part in one with that holding. */
bool census_overlaps(const struct census *census, const struct census_row *row,
                     enum holding holding);
bool census_is_stand_in(const struct census *census, const struct census_row *row);
bool census_is_frozen(const struct census *census, const struct census_row *row);

const struct placed_replica *census_placed(const struct census *census,
                                           const struct member *member);
