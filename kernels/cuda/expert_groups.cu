/* expert_groups.cu: a stable counting sort of routes by expert, in one block. Each warp takes a run
 * of the routes, and has a counter of its own for each expert. */
#include "kernels/cuda/expert_groups.cuh"

namespace
{

constexpr uint32_t WARPS = 8;
constexpr uint32_t THREADS = WARPS * WARP_LANES;
static_assert(WARPS >= TASK_LISTS, "a warp writes each list");

struct GroupArguments {
    const expert_route *routes;
    GroupTables tables;
    uint32_t count;
    uint32_t expert_count;
};

/* `total` plus the values of the lanes below this one. All the lanes' values are added to it. */
DEVICE_INLINE uint32_t scan_warp(uint32_t value, uint32_t &total)
{
    uint32_t sum = value;
    UNROLL
    for (uint32_t distance = 1; distance < WARP_LANES; distance *= 2) {
        const uint32_t below = shuffle_up(sum, distance);
        sum += lane_index() >= distance ? below : 0;
    }
    const uint32_t before = total + sum - value;
    total += shuffle(sum, WARP_LANES - 1);
    return before;
}

/* This warp writes one list of tasks. The first also notes each expert's first slot. */
DEVICE_INLINE void list_tasks(const GroupArguments &arguments, const uint32_t *counts,
                              uint32_t *first_slots)
{
    const uint32_t experts = arguments.expert_count, tokens = task_tokens(warp_index());
    ExpertTask *tasks = arguments.tables.tasks + warp_index() * arguments.tables.list_stride;
    uint32_t slot_total = 0, task_total = 0;
    for (uint32_t first = 0; first < experts; first += WARP_LANES) {
        const uint32_t expert = first + lane_index();
        uint32_t count = 0;
        for (uint32_t warp = 0; warp < WARPS && expert < experts; warp++)
            count += counts[warp * experts + expert];
        const uint32_t slot = scan_warp(count, slot_total);
        uint32_t task = scan_warp(DIV_UP(count, tokens), task_total);
        if (warp_index() == 0 && expert < experts)
            first_slots[expert] = slot;
        for (uint32_t done = 0; done < count; done += tokens)
            tasks[task++] = {expert, slot + done, slot + min(done + tokens, count)};
    }
    const uint32_t end = most_tasks(arguments.count, experts, tokens);
    for (uint32_t task = task_total + lane_index(); task < end; task += WARP_LANES)
        tasks[task] = {};
}

/* A bit for each lane that has a route to the same expert as this one. */
DEVICE_INLINE uint32_t lanes_alike(bool has_route, uint32_t expert, uint32_t expert_count)
{
    uint32_t lanes = warp_ballot(has_route);
    for (uint32_t bit = 1; bit < expert_count; bit *= 2) {
        const uint32_t set = warp_ballot(expert & bit);
        lanes &= expert & bit ? set : ~set;
    }
    return lanes;
}

DEVICE_INLINE void place_routes(const GroupArguments &arguments, uint32_t begin, uint32_t end,
                                uint32_t *next_slots)
{
    for (uint32_t first = begin; first < end; first += WARP_LANES) {
        const uint32_t index = first + lane_index();
        const expert_route mine = index < end ? arguments.routes[index] : expert_route{};
        const uint32_t alike = lanes_alike(index < end, mine.expert, arguments.expert_count);
        const uint32_t rank = __popc(alike & ((1U << lane_index()) - 1));
        const uint32_t slot = next_slots[mine.expert] + rank;
        warp_barrier();
        if (index < end) {
            arguments.tables.routes[slot] = index;
            arguments.tables.rows[slot] = mine.row;
            arguments.tables.experts[slot] = mine.expert;
            if (rank == 0)
                next_slots[mine.expert] = slot + __popc(alike);
        }
        warp_barrier();
    }
}

/* Shared memory is counters[warp][expert], and then each expert's first slot. */
__global__ void __launch_bounds__(THREADS) group_routes(const GroupArguments arguments)
{
    const uint32_t experts = arguments.expert_count;
    uint32_t *counters = shared_memory<uint32_t>();
    uint32_t *first_slots = counters + WARPS * experts, *mine = counters + warp_index() * experts;
    for (uint32_t i = threadIdx.x; i < WARPS * experts; i += THREADS)
        counters[i] = 0;
    __syncthreads();

    const uint32_t run = DIV_UP(arguments.count, THREADS) * WARP_LANES;
    const uint32_t begin = warp_index() * run, end = min(begin + run, arguments.count);
    for (uint32_t i = begin + lane_index(); i < end; i += WARP_LANES)
        atomic_add(mine + arguments.routes[i].expert, 1);
    __syncthreads();
    if (warp_index() < TASK_LISTS)
        list_tasks(arguments, counters, first_slots);
    __syncthreads();

    /* Each count becomes the slot of that warp's first route to that expert. */
    for (uint32_t expert = threadIdx.x; expert < experts; expert += THREADS) {
        uint32_t slot = first_slots[expert];
        for (uint32_t i = expert; i < WARPS * experts; i += experts) {
            const uint32_t count = counters[i];
            counters[i] = slot;
            slot += count;
        }
    }
    __syncthreads();
    place_routes(arguments, begin, end, mine);
}

} // namespace

size_t cuda_groups_bytes(const struct backend_limits *limits)
{
    const size_t tasks = most_tasks(limits->routes, limits->experts, task_tokens(0));
    return TASK_LISTS * tasks * sizeof(ExpertTask) + 3 * sizeof(uint32_t) * limits->routes;
}

void cuda_group_routes(struct cuda_queue *queue, const struct buffer *routes,
                       const struct cuda_groups *groups)
{
    if (groups->count == 0)
        return;
    const GroupArguments arguments = {(const expert_route *)cuda_address(routes), tables_of(groups),
                                      groups->count, groups->expert_count};
    launch(queue, "group_routes", group_routes, 1, THREADS,
           (uint32_t)((WARPS + 1) * groups->expert_count * sizeof(uint32_t)), arguments);
}
