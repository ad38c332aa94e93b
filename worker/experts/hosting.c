/* hosting.c: starts a host's parts in order, and stops them. */
#include "worker/experts/hosting.h"

#include <stdlib.h>

#include "base/log.h"
#include "worker/resources.h"

enum {
    GPU_ROWS = 2048 /* A replica's longest step there; a GPU may have no room for it later. */
};

enum status hosting_start(const struct keeper_config *config, struct hosting **out,
                          struct error *err)
{
    struct hosting *hosting = calloc(1, sizeof *hosting);
    if (hosting == NULL)
        return error_no_memory(err);
    const enum status status = expert_keeper_start(config, &hosting->keeper, err);
    if (status == STATUS_OK)
        *out = hosting;
    else
        free(hosting);
    return status;
}

/* On the runner's backend, two workers would each wait for the other's step to end. */
enum status hosting_serve(struct hosting *hosting, const struct keeper_view *kept,
                          const struct expert_terms *terms, const struct worker_options *options,
                          uint32_t paging_ms, struct expert_doors *doors, struct error *err)
{
    struct backend *backend = NULL;
    TRY(resources_create_another_backend(options, &backend, err));
    TRY(shared_backend_create(backend, &hosting->device, err));
    const struct expert_service_config service = {
        .backend = backend,
        .shape = kept->shape,
        .store = kept->store,
        .timeout_ms = worker_peer_timeout_ms(options) + paging_ms,
        .max_rows = backend->device.kind != DEVICE_CPU ? GPU_ROWS + options->max_batch : 0,
    };
    TRY(expert_service_start(&service, &hosting->service, err));
    const struct expert_door_config door = {*terms, hosting->service, hosting->device,
                                            service.timeout_ms};
    hosting->door = expert_door_create(doors, &door);
    return hosting->door != NULL ? STATUS_OK : error_no_memory(err);
}

void hosting_stop(struct hosting *hosting)
{
    if (hosting == NULL)
        return;
    expert_door_destroy(hosting->door);
    hosting->door = NULL;
    expert_keeper_stop(hosting->keeper);
}

void hosting_destroy(struct hosting *hosting, uint64_t wait_ms)
{
    if (hosting == NULL)
        return;
    if (hosting->service != NULL && !expert_service_destroy(hosting->service, wait_ms)) {
        log_warn("a batch of experts does not end; leaving it behind, with their memory");
    } else {
        shared_backend_release(hosting->device);
        expert_keeper_destroy(hosting->keeper, wait_ms);
    }
    free(hosting);
}
