/* assignments.c: two chained hash tables over the same entries. */
#include "worker/assignments.h"

#include <stdlib.h>

#include "base/random.h"

static size_t handle_bucket(const struct session *session, uint64_t handle)
{
    return random_mix(handle ^ (uintptr_t)session) % ASSIGNMENT_BUCKETS;
}

struct assignment *assignments_add(struct assignments *all, struct session *session,
                                   struct assignment_list *of_session, uint64_t handle)
{
    struct assignment *assignment = calloc(1, sizeof *assignment);
    if (assignment == NULL)
        return NULL;
    assignment->session = session;
    assignment->handle = handle;
    assignment->request_id = ++all->last_request_id;
    struct assignment_list *same_handle = &all->by_handle[handle_bucket(session, handle)];
    struct assignment_list *same_id = &all->by_id[assignment->request_id % ASSIGNMENT_BUCKETS];
    LIST_INSERT_HEAD(same_handle, assignment, by_handle);
    LIST_INSERT_HEAD(same_id, assignment, by_id);
    LIST_INSERT_HEAD(of_session, assignment, in_session);
    return assignment;
}

void assignments_remove(struct assignment *assignment)
{
    LIST_REMOVE(assignment, by_handle);
    LIST_REMOVE(assignment, by_id);
    LIST_REMOVE(assignment, in_session);
    free(assignment);
}

struct assignment *assignments_by_handle(const struct assignments *all,
                                         const struct session *session, uint64_t handle)
{
    struct assignment *each = LIST_FIRST(&all->by_handle[handle_bucket(session, handle)]);
    while (each != NULL && (each->session != session || each->handle != handle))
        each = LIST_NEXT(each, by_handle);
    return each;
}

struct assignment *assignments_by_id(const struct assignments *all, uint64_t request_id)
{
    struct assignment *each = LIST_FIRST(&all->by_id[request_id % ASSIGNMENT_BUCKETS]);
    while (each != NULL && each->request_id != request_id)
        each = LIST_NEXT(each, by_id);
    return each;
}
