/* lead.c: submitting a step starts it on the earlier stages. Collecting it computes the last stage,
 * while those go on with the next steps. */
#include "worker/group/lead.h"

#include <assert.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/macros.h"
#include "kvstore/device_tier_owner.h"
#include "model/kv_geometry.h"
#include "worker/group/block_parts.h"
#include "worker/group/rank.h"
#include "worker/group/step_sampling.h"
#include "worker/group/step_wire.h"

struct held_step {
    struct wire_step wire;
    struct step_sampling sampling;
};

struct lead {
    struct executor executor;
    struct backend *backend;
    const struct model_description *model;
    struct rank_links *links;
    struct forward *forward;
    struct block_parts parts;
    struct held_step steps[GROUP_MAX_RANKS];
    uint64_t submitted, collected;
};

static struct lead *lead_of(struct executor *executor)
{
    return CONTAINER_OF(executor, struct lead, executor);
}

static enum status start_step(const struct lead *lead, struct held_step *held,
                              const struct forward_step *step, struct error *err)
{
    const struct group_layout layout = lead->links->layout;
    TRY(wire_step_copy(&held->wire, step, err));
    TRY(wire_step_send(&held->wire, lead->links,
                       (struct range){layout.tp, layout_rank_count(layout)}, err));
    return step_sampling_copy(&held->sampling, step, err);
}

static void submit(struct executor *executor, const struct forward_step *step)
{
    struct lead *lead = lead_of(executor);
    struct error err;
    assert(lead->submitted - lead->collected < executor->depth);
    struct held_step *held = &lead->steps[lead->submitted++ % executor->depth];
    if (start_step(lead, held, step, &err) != STATUS_OK)
        rank_links_abort(lead->links, &err);
}

static enum status take_receipts(struct rank_links *links, struct error *err)
{
    for (uint32_t rank = 1; rank < layout_rank_count(links->layout); rank++) {
        struct rank_times times;
        TRY(channel_receive(links->steps[rank], &times, sizeof times, links->timeout_ms, err));
        rank_links_add_times(links, rank, times);
    }
    return STATUS_OK;
}

static enum status finish_step(const struct lead *lead, const struct held_step *held,
                               struct forward_result *out, struct error *err)
{
    struct rank_links *links = lead->links;
    TRY(rank_links_check(links, err));
    TRY(wire_step_send(&held->wire, links, (struct range){1, links->layout.tp}, err));
    struct forward_step step = held->wire.step;
    step.sampling = held->sampling.rows;
    struct rank_times times;
    TRY(rank_compute(lead->forward, links, &step, out, &times, err));
    const uint64_t computed_ns = clock_now_ns();
    TRY(take_receipts(links, err));
    times.wait_ns += clock_now_ns() - computed_ns;
    rank_links_add_times(links, 0, times);
    return STATUS_OK;
}

static enum status collect(struct executor *executor, struct forward_result *out, struct error *err)
{
    struct lead *lead = lead_of(executor);
    assert(lead->collected < lead->submitted);
    const struct held_step *held = &lead->steps[lead->collected++ % executor->depth];
    if (finish_step(lead, held, out, err) == STATUS_OK)
        return STATUS_OK;
    rank_links_abort(lead->links, err);
    (void)rank_links_check(lead->links, err); /* The first cause, of which this may be an echo. */
    return err->status = STATUS_UNAVAILABLE;
}

static enum status copy_blocks(void *parts, const struct block_copy *copy, struct error *err)
{
    return block_parts_copy(parts, copy, err);
}

static enum status create_tier(struct executor *executor, struct device_tier **out,
                               struct error *err)
{
    struct lead *lead = lead_of(executor);
    const struct model_share whole = model_share_whole(lead->model);
    const struct spread_blocks blocks = {
        .block_bytes = model_share_block_bytes(lead->model, &whole),
        .format = model_kv_format(lead->model),
        .copy = copy_blocks,
        .context = &lead->parts,
    };
    return device_tier_create_spread(lead->backend, &blocks, lead->links->limits.kv_block_count,
                                     out, err);
}

static void destroy(struct executor *executor)
{
    struct lead *lead = lead_of(executor);
    rank_links_abort(lead->links, &(struct error){STATUS_CANCELLED, "the lead has closed"});
    block_parts_close(&lead->parts);
    forward_destroy(lead->forward);
    for (uint32_t i = 0; i < executor->depth; i++) {
        wire_step_free(&lead->steps[i].wire);
        step_sampling_free(&lead->steps[i].sampling);
    }
    rank_links_release(lead->links);
    free(lead);
}

static enum status set_up(struct lead *lead, const struct model_weights *weights,
                          struct expert_exchange *experts, struct error *err)
{
    TRY(rank_forward_create(lead->backend, weights, lead->links, experts != NULL, experts,
                            &lead->forward, err));
    return block_parts_open(&lead->parts, lead->links, lead->model, lead->backend,
                            forward_kv(lead->forward), err);
}

enum status lead_executor_create(struct backend *backend, const struct model_weights *weights,
                                 struct rank_links *links, struct expert_exchange *experts,
                                 struct executor **out, struct error *err)
{
    static const struct executor_ops ops = {submit, collect, create_tier, destroy};
    struct lead *lead = calloc(1, sizeof *lead);
    if (lead == NULL)
        return error_no_memory(err);
    lead->executor = (struct executor){.ops = &ops,
                                       .numerics_class = backend->numerics_class,
                                       .depth = links->layout.pp,
                                       .computes_later = true};
    lead->backend = backend;
    lead->model = &weights->description;
    lead->links = rank_links_retain(links);
    const enum status status = set_up(lead, weights, experts, err);
    if (status != STATUS_OK) {
        rank_links_abort(links, err);
        destroy(&lead->executor);
        return status;
    }
    *out = &lead->executor;
    return STATUS_OK;
}
