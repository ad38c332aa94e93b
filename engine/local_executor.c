/* local_executor.c: one forward pass, behind the executor's interface. */
#include "engine/local_executor.h"

#include <stdlib.h>

#include "kvstore/device_tier_owner.h"
#include "model/kv_geometry.h"

struct local_executor {
    struct executor base;
    struct backend *backend;
    struct forward *forward;
    struct kv_format format;
    uint32_t block_count;
};

static void submit(struct executor *executor, const struct forward_step *step)
{
    forward_submit(((struct local_executor *)executor)->forward, step);
}

static enum status collect(struct executor *executor, struct forward_result *out, struct error *err)
{
    return forward_collect(((struct local_executor *)executor)->forward, out, err);
}

static enum status create_tier(struct executor *executor, struct device_tier **out,
                               struct error *err)
{
    const struct local_executor *local = (struct local_executor *)executor;
    return device_tier_create(local->backend, forward_kv(local->forward), local->format,
                              local->block_count, out, err);
}

static void destroy(struct executor *executor)
{
    forward_destroy(((struct local_executor *)executor)->forward);
    free(executor);
}

enum status local_executor_create(struct backend *backend, const struct model_weights *weights,
                                  const struct forward_options *options, struct executor **out,
                                  struct error *err)
{
    static const struct executor_ops ops = {submit, collect, create_tier, destroy};
    struct local_executor *local = malloc(sizeof *local);
    if (local == NULL)
        return error_no_memory(err);
    *local = (struct local_executor){
        .base = {.ops = &ops,
                 .numerics_class = backend->numerics_class,
                 .depth = backend->asynchronous ? FORWARD_MAX_IN_FLIGHT : 1,
                 .feeds_tokens = backend->asynchronous,
                 .computes_later = backend->device.kind != DEVICE_CPU},
        .backend = backend,
        .format = model_kv_format(&weights->description),
        .block_count = options->kv_block_count,
    };
    const enum status status = forward_create(backend, weights, options, &local->forward, err);
    if (status != STATUS_OK) {
        free(local);
        return status;
    }
    *out = &local->base;
    return STATUS_OK;
}
