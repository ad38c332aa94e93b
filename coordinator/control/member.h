/* member.h: one worker's part in a replica, and what its state makes of the replica. */
#pragma once

#include "coordinator/control/fleet.h"

/* Of a worker, by the replica that it leads or holds whole. */
enum holding {
    HOLDING_BARRED, /* It has no replica, and may not be given one. */
    HOLDING_OPEN,   /* It has none; its offer says whether one fits. */
    HOLDING_LOADING,
    HOLDING_READY,
    HOLDING_AWAITED,   /* A worker of it is, or cannot tell. */
    HOLDING_FAILED,    /* It did not load, or loaded other weights than the pinned ones. */
    HOLDING_MISPLACED, /* Ready, but it no longer matches the selector, or is paged needlessly. */
    HOLDING_UNWANTED,  /* Likewise, and not ready. */
    HOLDING_WITHDRAWN,
    HOLDING_LOST,
    HOLDING_INTERIM,         /* Ready, in another layout than the version should have. */
    HOLDING_INTERIM_PENDING, /* Likewise, and loading or awaited. */
    HOLDING_COUNT
};

/* It points to nothing, since placements change under it. */
struct member {
    size_t seat;
    char group[VERSION_ID_BYTES]; /* Empty if it holds the replica whole. */
    uint32_t epoch, rank;
    struct group_layout layout, stands_in_for;
    enum holding holding; /* As if it were the replica's only worker. */
    bool stray;           /* Its group has gone on without it, or lacks a rank. */
    bool benched;         /* A stray that stays, to mark its worker as one that fails. */
};

struct member member_judge(const struct fleet *fleet, size_t seat, const struct selector *selector,
                           const struct model_version *version,
                           const struct placed_replica *placed);

/* By group, then the latest epoch first, then by rank. For qsort(). */
int member_compare(const void *a, const void *b);

/* How many of these sorted members, from the first on, make a whole group; or 0. */
uint32_t members_complete(const struct member *members, size_t count);

/* Of a whole group. It also marks the members that cannot work with their lead as lost. */
enum holding members_holding(const struct fleet *fleet, struct member *members, uint32_t count);

/* Whether it can stay when its group forms again. */
static inline bool member_is_sound(const struct member *member)
{
    return member->holding == HOLDING_LOADING || member->holding == HOLDING_READY;
}

/* The layout that it has, or stands in for. */
static inline struct group_layout member_intent(const struct member *member)
{
    return member->stands_in_for.tp != 0 ? member->stands_in_for : member->layout;
}

static inline bool layout_equal(struct group_layout a, struct group_layout b)
{
    return a.tp == b.tp && a.pp == b.pp;
}
