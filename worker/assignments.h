/* assignments.h: the requests that a worker holds, by the coordinator's name and by the engine's.
 */
#pragma once

#include <stdint.h>
#include <sys/queue.h>

enum {
    ASSIGNMENT_BUCKETS = 4096
};

struct session;

struct assignment {
    struct session *session;
    uint64_t handle;
    uint64_t request_id; /* The engine's. Never reused, so a late output finds nothing. */
    uint32_t epoch;
    uint32_t position_limit;
    LIST_ENTRY(assignment) by_handle, by_id, in_session;
};

LIST_HEAD(assignment_list, assignment);

/* Starts as {0}. */
struct assignments {
    struct assignment_list by_handle[ASSIGNMENT_BUCKETS];
    struct assignment_list by_id[ASSIGNMENT_BUCKETS];
    uint64_t last_request_id;
};

/* Gives it a request id, and also puts it in the session's own list. NULL when memory runs out. */
struct assignment *assignments_add(struct assignments *all, struct session *session,
                                   struct assignment_list *of_session, uint64_t handle);
void assignments_remove(struct assignment *assignment); /* Frees it. */

/* These return NULL if there is none. */
struct assignment *assignments_by_handle(const struct assignments *all,
                                         const struct session *session, uint64_t handle);
struct assignment *assignments_by_id(const struct assignments *all, uint64_t request_id);
