/* replica_fit.c: turns the worker's budget into a KV plan, and that into an engine's options. */
#include "worker/replica_fit.h"

#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/size.h"
#include "kernels/nccl_collective.h"
#include "worker/kv_plan.h"

enum {
    /* A step must be this long to fill a GPU, which still takes it in tens of milliseconds. */
    GPU_PREFILL_TOKENS = 2048,
    GPU_MIXED_PREFILL_TOKENS = 512,
    GPU_DRIVER_SHARE = 50, /* 1 byte in 50 stays free for graphs, kernels' code and rounding. */
};

/* A CPU's experts are mapped, and may exceed memory: they count for 3/4 of it at most. */
static struct host_memory budget_left(const struct worker_options *options,
                                      const struct other_memory *others, bool on_gpu)
{
    uint64_t held_bytes = others->held_bytes;
    if (!on_gpu)
        held_bytes -=
            others->expert_bytes - MIN_OF(others->expert_bytes, options->memory_bytes / 4 * 3);
    struct host_memory budget = {
        .total_bytes = options->memory_bytes,
        .available_bytes = options->memory_bytes - MIN_OF(held_bytes, options->memory_bytes),
    };
    (void)snprintf(budget.reason, sizeof budget.reason,
                   "the worker's --memory is %s, and its other replicas hold %s",
                   size_format(options->memory_bytes).text, size_format(held_bytes).text);
    return budget;
}

static enum status deduct_weights(uint64_t weight_bytes, struct host_memory *budget,
                                  struct error *err)
{
    TRY(host_check_memory(budget, "the model", weight_bytes, err));
    budget->available_bytes -= weight_bytes;
    size_t used = strlen(budget->reason);
    (void)snprintf(budget->reason + used, sizeof budget->reason - used, "; the weights take %s",
                   size_format(weight_bytes).text);
    return STATUS_OK;
}

/* Other processes may have taken memory since the budget was set. A rank's collective, which is
 * made later, gathers up to `gather_floats`; that is 0 with no group or pool. */
static enum status leave_room_for_steps(struct backend *gpu, uint64_t working_bytes,
                                        uint64_t promised_bytes, uint64_t gather_floats,
                                        uint32_t max_batch, struct host_memory *budget,
                                        struct error *err)
{
    struct device_memory memory;
    TRY(gpu->ops->memory(gpu, &memory, err));
    memory.free_bytes -= MIN_OF(promised_bytes, memory.free_bytes);
    const uint64_t kept_bytes =
        working_bytes + memory.total_bytes / GPU_DRIVER_SHARE +
        (gather_floats > 0 ? nccl_collective_bytes(memory.total_bytes, gather_floats) : 0);
    const uint64_t usable_bytes = memory.free_bytes - MIN_OF(kept_bytes, memory.free_bytes);
    if (usable_bytes >= budget->available_bytes)
        return STATUS_OK;
    budget->available_bytes = usable_bytes;
    (void)snprintf(budget->reason, sizeof budget->reason,
                   "with the weights loaded, the GPU has %s free of %s, and steps%s need %s at "
                   "--max-batch %u",
                   size_format(memory.free_bytes).text, size_format(memory.total_bytes).text,
                   gather_floats > 0 ? " and NCCL" : "", size_format(kept_bytes).text, max_batch);
    return STATUS_OK;
}

static struct engine_options options_for(const struct kv_demand *demand, const struct kv_plan *plan)
{
    return (struct engine_options){
        .kv_block_count = plan->block_count,
        .max_context = plan->max_context,
        .max_batch = demand->max_batch,
        .prefill_tokens = demand->on_gpu ? GPU_PREFILL_TOKENS : 0,
        .mixed_prefill_tokens = demand->on_gpu ? GPU_MIXED_PREFILL_TOKENS : 0,
    };
}

/* Steps need more for a longer context, so they are sized for the largest plan in the budget. */
static enum status
leave_gpu_memory(struct backend *gpu, const struct model_description *description,
                 const struct kv_demand *demand, const struct placed_replica *placement,
                 const struct other_memory *others, struct host_memory *budget, struct error *err)
{
    TRY(deduct_weights(demand->weight_bytes, budget, err));
    struct kv_plan largest;
    TRY(kv_plan_make(demand, budget, &largest, err));
    const struct engine_options options = options_for(demand, &largest);
    uint64_t working_bytes = 0;
    TRY(engine_working_bytes(gpu, description, &options, &working_bytes, err));
    struct forward_options sizes;
    TRY(engine_forward_options(description, &options, &sizes, err));
    const bool pooled = placement->part == PLACED_ATTENTION;
    const bool uses_nccl = pooled || placement->seat.group[0] != '\0';
    const uint64_t gather_floats = uses_nccl ? forward_gather_floats(description, &sizes) : 0;
    /* A dispatcher or a host computes experts in room of its own, which is less than a step's. */
    working_bytes *= 1 + pooled + others->starting_hosts;
    return leave_room_for_steps(gpu, working_bytes, others->promised_bytes, gather_floats,
                                demand->max_batch, budget, err);
}

static void log_plan(const struct kv_demand *demand, const struct kv_plan *plan)
{
    uint64_t kv_bytes = plan->block_count * demand->block_bytes;
    if (kv_bytes == 0) {
        log_info("weights take %s; this rank has no KV", size_format(demand->weight_bytes).text);
        return;
    }
    log_info("weights take %s; the KV cache takes up to %s, for %llu tokens",
             size_format(demand->weight_bytes).text, size_format(kv_bytes).text,
             (unsigned long long)plan->block_count * KV_BLOCK_TOKENS);
    if (demand->max_context == 0 && plan->max_context < demand->model_context)
        log_warn("the context shrinks from the model's %u tokens to %u, to fit KV memory; raise "
                 "--kv-memory for more",
                 demand->model_context, plan->max_context);
}

/* Workers that divide a host's memory map the same packs, so each bears a part of one copy. */
static uint64_t borne_weight_bytes(const struct model *model, const struct group_seat *seat,
                                   const struct worker_options *options)
{
    const uint32_t ranks = seat->group[0] != '\0' ? layout_rank_count(seat->layout) : 1;
    if (!options->memory_is_divided || options->serve_workers <= ranks)
        return model->packed_bytes;
    return model->packed_bytes / options->serve_workers * ranks;
}

static void warn_of_paging(const struct model_facts *facts, const struct host_memory *budget)
{
    struct host_memory host;
    struct error err;
    if (facts->paged)
        log_warn("%s of weights do not fit beside %s of KV (%s), so each step will read them from "
                 "disk, which is slow; add memory, or load the model afresh with --quant",
                 size_format(facts->weight_bytes).text, size_format(facts->kv_memory_bytes).text,
                 budget->reason);
    else if (host_read_memory(HOST_ROOT, &host, &err) == STATUS_OK &&
             facts->kv_memory_bytes + facts->weight_bytes > host.available_bytes)
        log_warn("the weights may not stay in memory beside a full KV cache, which would be slow "
                 "(%s)",
                 host.reason);
}

enum status replica_fit(const struct model *model, const struct placed_replica *placement,
                        const struct worker_options *options, struct backend *backend,
                        const struct other_memory *others, struct model_facts *facts,
                        struct engine_options *out, struct error *err)
{
    const struct model_description *description = &model->weights.description;
    const bool in_group = placement->seat.group[0] != '\0';
    struct kv_demand demand = {
        .block_bytes = in_group ? model_share_block_bytes(description, &placement->seat.share)
                                : engine_block_bytes(description),
        .weight_bytes = model->packed_bytes,
        .on_gpu = backend->device.kind != DEVICE_CPU,
        .model_context = description->max_context,
        .max_batch = options->max_batch,
        .kv_memory_bytes = options->kv_memory_bytes,
        .placed_bytes = placement->kv_memory_bytes,
        .max_context = placement->version.max_context,
    };
    struct host_memory budget = budget_left(options, others, demand.on_gpu);
    if (demand.on_gpu)
        TRY(leave_gpu_memory(backend, description, &demand, placement, others, &budget, err));
    struct kv_plan plan;
    TRY(kv_plan_make(&demand, &budget, &plan, err));
    log_plan(&demand, &plan);

    *out = options_for(&demand, &plan);
    out->max_queue = options->max_queue;
    memcpy(out->fingerprint, model->fingerprint, sizeof out->fingerprint);
    facts->max_context = plan.max_context;
    facts->vocab_size = description->vocab_size;
    facts->max_batch = options->max_batch;
    facts->kv_blocks = plan.block_count;
    facts->kv_memory_bytes = plan.block_count * demand.block_bytes;
    facts->paged = !demand.on_gpu &&
                   borne_weight_bytes(model, &placement->seat, options) + facts->kv_memory_bytes >
                       budget.available_bytes;
    if (!demand.on_gpu)
        warn_of_paging(facts, &budget);
    return STATUS_OK;
}

void replica_fit_group(const struct model_description *description,
                       const struct placed_replica *placement, uint32_t kv_blocks,
                       struct model_facts *facts, struct engine_options *options)
{
    const struct kv_plan plan =
        kv_plan_of(kv_blocks, description->max_context, placement->version.max_context);
    if (plan.max_context < options->max_context)
        log_warn(
            "the context shrinks to %u tokens, to fit the KV memory of another rank; raise its "
            "--kv-memory for more",
            plan.max_context);
    facts->kv_blocks = options->kv_block_count = plan.block_count;
    facts->max_context = options->max_context = plan.max_context;
}
