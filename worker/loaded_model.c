/* loaded_model.c: opens a model and fits it to this host. */
#include "worker/loaded_model.h"

#include <string.h>

#include "base/host.h"
#include "base/log.h"
#include "base/size.h"
#include "worker/kv_plan.h"

static enum status create_backend(struct loaded_model *loaded, const struct worker_options *options,
                                  uint32_t *thread_count, struct error *err)
{
    struct host_threads host = host_compute_threads(HOST_ROOT);
    *thread_count = options->thread_count != 0 ? options->thread_count : host.count;
    TRY(backend_create_cpu(options->isa, *thread_count, &loaded->backend, err));
    if (options->thread_count == 0)
        log_info("computing on %s: %s", loaded->backend->description, host.reason);
    else if (options->thread_count > host.count)
        log_warn("computing on %s, which may be slower than fewer threads: %s",
                 loaded->backend->description, host.reason);
    else
        log_info("computing on %s", loaded->backend->description);
    return STATUS_OK;
}

static void log_plan(const struct kv_demand *demand, const struct host_memory *memory,
                     const struct kv_plan *plan)
{
    uint64_t kv_bytes = plan->block_count * demand->block_bytes;
    log_info("weights take %s; the KV cache takes up to %s, for %llu tokens",
             size_format(demand->weight_bytes).text, size_format(kv_bytes).text,
             (unsigned long long)plan->block_count * KV_BLOCK_TOKENS);
    if (demand->max_context == 0 && plan->max_context < demand->model_context)
        log_warn("the context shrinks from the model's %u tokens to %u, to fit KV memory; raise "
                 "--kv-memory for more",
                 demand->model_context, plan->max_context);
    if (kv_bytes + demand->weight_bytes > memory->available_bytes)
        log_warn("the weights may not stay in memory beside a full KV cache, which would be slow "
                 "(%s)",
                 memory->reason);
}

static enum status create_engine(struct loaded_model *loaded, const struct worker_options *options,
                                 struct error *err)
{
    const struct model *model = loaded->model;
    const struct model_description *description = &model->weights.description;
    struct kv_demand demand = {
        .block_bytes = engine_block_bytes(description),
        .weight_bytes = model->packed_bytes,
        .model_context = description->max_context,
        .max_batch = options->max_batch != 0 ? options->max_batch : ENGINE_DEFAULT_BATCH,
        .kv_memory_bytes = options->kv_memory_bytes,
        .max_context = options->max_context,
    };
    struct host_memory memory;
    struct kv_plan plan;
    TRY(host_read_memory(HOST_ROOT, &memory, err));
    TRY(kv_plan_make(&demand, &memory, &plan, err));

    struct engine_options engine_options = {
        .kv_block_count = plan.block_count,
        .max_context = plan.max_context,
        .max_batch = demand.max_batch,
        .max_queue = options->max_queue,
    };
    memcpy(engine_options.fingerprint, model->fingerprint, sizeof engine_options.fingerprint);
    TRY(engine_create(loaded->backend, &model->weights, &engine_options, &loaded->engine, err));
    log_plan(&demand, &memory, &plan);

    loaded->facts = (struct model_facts){
        .numerics_class = loaded->backend->numerics_class,
        .max_context = engine_max_context(loaded->engine),
        .vocab_size = description->vocab_size,
        .max_batch = demand.max_batch,
        .kv_blocks = plan.block_count,
        .weight_bytes = model->packed_bytes,
    };
    hex_encode(model->fingerprint, sizeof model->fingerprint, loaded->facts.fingerprint);
    return STATUS_OK;
}

enum status loaded_model_open(struct loaded_model *loaded, const struct worker_options *options,
                              const atomic_bool *cancel, struct error *err)
{
    struct model_options model_options = options->model;
    model_options.cancel = cancel;
    TRY(create_backend(loaded, options, &model_options.thread_count, err));
    TRY(model_open(options->model_folder, &model_options, &loaded->model, err));
    return create_engine(loaded, options, err);
}

void loaded_model_close(struct loaded_model *loaded)
{
    engine_destroy(loaded->engine);
    backend_destroy(loaded->backend);
    model_close(loaded->model);
}
