/* shared_options.c: checks the shared options, and turns the device's into a backend. */
#include "cli/shared_options.h"

#include <assert.h>

#include "base/host.h"
#include "base/log.h"
#include "base/macros.h"

const char *const isa_choices[ISA_COUNT + 1] = {
    [ISA_AUTO] = "auto",     [ISA_SCALAR] = "scalar", [ISA_AVX2] = "avx2",
    [ISA_AVX512] = "avx512", [ISA_NEON] = "neon",
};

enum status blame_option(struct invocation *call, const char *option, enum status checked,
                         struct error *err)
{
    if (checked == STATUS_OK)
        return STATUS_OK;
    call->bad_usage = true;
    return error_prefix(err, "%s", option);
}

static enum status find_gpus(struct device_spec spec, struct device_options *options,
                             struct error *err)
{
    struct gpu_list list;
    TRY(gpu_list_read(&list, err));
    if (spec.kind == DEVICE_AUTO && options->auto_is_all)
        spec.kind = DEVICE_CUDA_ALL;
    TRY(gpu_list_select(&list, spec, options->gpus, &options->gpu_count, err));
    for (uint32_t index = 0; options->all && index < list.count; index++)
        if (gpu_list_check(&list, index, err) != STATUS_OK)
            log_warn("leaving out cuda:%u: %s", index, err->message);
    if (spec.kind == DEVICE_AUTO && list.count > 1 && options->takes_all)
        log_info("using one of %u GPUs; --device cuda:all uses them all", list.count);
    return STATUS_OK;
}

static enum status choose_device(struct invocation *call, struct device_options *options,
                                 struct error *err)
{
    struct device_spec spec = {.kind = DEVICE_AUTO};
    if (options->device != NULL && !device_spec_parse(options->device, &spec))
        return usage_error(call, err, "--device must be auto, cpu, cuda:N or cuda:all, not '%s'",
                           options->device);
    options->all = spec.kind == DEVICE_CUDA_ALL;
    if (options->all && !options->takes_all)
        return usage_error(
            call, err, "--device cuda:all: this command uses one device; name it, as in cuda:0");
    /* Whoever names the CPU's instructions means the CPU. */
    if (spec.kind == DEVICE_CPU || (spec.kind == DEVICE_AUTO && options->isa != ISA_AUTO))
        return STATUS_OK;
    if (find_gpus(spec, options, err) == STATUS_OK)
        return STATUS_OK;
    if (spec.kind != DEVICE_AUTO)
        return error_prefix(err, "--device %s", device_spec_format(spec).text);
    log_info("using the CPU: %s", err->message);
    return STATUS_OK;
}

enum status device_options_resolve(struct invocation *call, struct device_options *options,
                                   struct error *err)
{
    TRY(choose_device(call, options, err));
    if (options->isa != ISA_AUTO && !isa_available((enum isa)options->isa))
        return error_set(err, STATUS_UNSUPPORTED,
                         "--isa %s: this CPU lacks those instructions; its best is %s",
                         isa_choices[options->isa], isa_choices[isa_best()]);

    struct host_threads host = host_compute_threads(HOST_ROOT);
    if (options->threads == 0) {
        options->threads = MIN_OF(host.count, THREAD_POOL_MAX_THREADS);
        if (options->gpu_count == 0)
            log_info("using %u compute thread%s: %s", options->threads,
                     options->threads == 1 ? "" : "s", host.reason);
    } else if (options->threads > host.count) {
        log_warn("--threads %u may be slower than the default of %u: %s", options->threads,
                 host.count, host.reason);
    }
    return STATUS_OK;
}

enum status device_options_create_backend(const struct device_options *options,
                                          struct backend **out, struct error *err)
{
    assert(options->threads > 0);
    if (options->gpu_count > 0)
        return backend_create_cuda(options->gpus[0], out, err);
    enum isa isa = options->isa == ISA_AUTO ? isa_best() : (enum isa)options->isa;
    return backend_create_cpu(isa, options->threads, out, err);
}
