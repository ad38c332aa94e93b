/* expert_groups.cuh: routes sorted by expert, as they lie on the device between group_routes() and
 * the matmuls that follow it.
 *
 * A route's place in that order is its slot. An expert's slots are cut into tasks, each of which
 * fills one block's tokens at most. The host never learns the counts, so it launches blocks for the
 * most tasks that there can be, and those past the last are empty. */
#pragma once

#include <assert.h>

#include "base/macros.h"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/operations.h"

struct alignas(16) ExpertTask {
    uint32_t expert;
    uint32_t first_slot, end_slot;
};

/* The matmul's shape is not known yet when routes are sorted, so there is a list for each. */
constexpr uint32_t TASK_LISTS = 4;

__host__ DEVICE_INLINE constexpr uint32_t task_tokens(uint32_t list)
{
    return list == 0 ? 8 : 16 << list;
}

/* Each expert that has a route starts one task, and any more take a whole task's routes each. */
__host__ DEVICE_INLINE uint32_t most_tasks(uint32_t routes, uint32_t experts, uint32_t tokens)
{
    return routes <= experts ? routes : experts + (routes - experts) / tokens;
}

struct GroupTables {
    ExpertTask *tasks; /* [TASK_LISTS][list_stride] */
    uint32_t *routes;  /* Of each slot. */
    uint32_t *rows;    /* Likewise: its route's row. */
    uint32_t *experts; /* And its expert. */
    size_t list_stride;
};

inline GroupTables tables_of(const struct cuda_groups *groups)
{
    const size_t stride = most_tasks(groups->count, groups->expert_count, task_tokens(0));
    ExpertTask *tasks = (ExpertTask *)groups->memory;
    uint32_t *routes = (uint32_t *)(tasks + TASK_LISTS * stride);
    return {tasks, routes, routes + groups->count, routes + 2 * (size_t)groups->count, stride};
}

inline const ExpertTask *tasks_of(const struct cuda_groups *groups, uint32_t tokens)
{
    uint32_t list = 0;
    while (list < TASK_LISTS && task_tokens(list) != tokens)
        list++;
    assert(list < TASK_LISTS);
    const GroupTables tables = tables_of(groups);
    return tables.tasks + list * tables.list_stride;
}
