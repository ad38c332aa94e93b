/* selftest_gpu.c: runs the checks of a GPU, from single instructions up to whole models. */
#include "cli/selftest_gpu.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/cuda/cuda_backend.h"
#include "model/self_check_device.h"

struct selftest {
    const struct gpu_selftest_options *options;
    struct backend *gpu, *cpu;
    struct check_run run; /* Of the current part. */
    char subject[80];     /* Likewise: what sets it apart from the check's other parts. */
    uint64_t digest;
    uint32_t part_count, failure_count;
};

static enum status run_wrappers(struct selftest *test, uint32_t part, struct error *err)
{
    (void)part;
    return cuda_check_wrappers(test->gpu, test->run.random, err);
}

/* The later layouts share their kernels, and so their cases too. */
static enum layout take_layout(struct selftest *test, uint32_t part)
{
    const enum layout layout = layout_sample(part);
    (void)snprintf(test->subject, sizeof test->subject, " at %s", layout_text(layout).text);
    test->run.turn = layout > LAYOUT_FP8 ? part : 0;
    return layout;
}

static enum status run_embed(struct selftest *test, uint32_t part, struct error *err)
{
    return check_embed(&test->run, take_layout(test, part), err);
}

static enum status run_gather(struct selftest *test, uint32_t part, struct error *err)
{
    (void)part;
    return check_gather(&test->run, err);
}

static enum status run_matmul(struct selftest *test, uint32_t part, struct error *err)
{
    return check_matmul(&test->run, take_layout(test, part), err);
}

static enum status run_attention(struct selftest *test, uint32_t part, struct error *err)
{
    if (part != KV_F16)
        (void)snprintf(test->subject, sizeof test->subject, " over %s", kv_type_names[part]);
    return check_attention(&test->run, part, err);
}

/* The matmul, and then each KV type. */
static enum status run_latent(struct selftest *test, uint32_t part, struct error *err)
{
    if (part == 0) {
        (void)snprintf(test->subject, sizeof test->subject, " matmul");
        return check_head_matmul(&test->run, err);
    }
    const enum kv_type type = part - 1;
    (void)snprintf(test->subject, sizeof test->subject,
                   type == KV_F16 ? " attention" : " attention over %s", kv_type_names[type]);
    return check_latent_attention(&test->run, type, err);
}

static enum status run_normalise(struct selftest *test, uint32_t part, struct error *err)
{
    (void)part;
    return check_normalise(&test->run, err);
}

static enum status run_routes(struct selftest *test, uint32_t part, struct error *err)
{
    enum status (*check)(struct check_run *, struct error *) =
        part == 0 ? check_route : check_combine;
    (void)snprintf(test->subject, sizeof test->subject, part == 0 ? ", gating" : ", combining");
    struct check_run on_cpu = test->run;
    on_cpu.backend = test->cpu;
    TRY(check(&test->run, err));
    TRY(check(&on_cpu, err));
    if (test->run.digest != on_cpu.digest)
        return error_set(err, STATUS_INTERNAL, "routes%s: near float64, but not the CPU's bits",
                         test->subject);
    return STATUS_OK;
}

static enum status run_experts(struct selftest *test, uint32_t part, struct error *err)
{
    return check_expert_matmul(&test->run, take_layout(test, part), err);
}

static enum status run_sampling(struct selftest *test, uint32_t part, struct error *err)
{
    (void)part;
    return check_sampling(&test->run, err);
}

static enum status run_model(struct selftest *test, uint32_t part, struct error *err)
{
    const struct model_check *model = model_check_at(test->run.size, part);
    (void)snprintf(test->subject, sizeof test->subject, ", %s at %s", model->shape,
                   layout_text(model_check_layout(model)).text);
    const uint64_t replayed = cuda_backend_graph_counts(test->gpu).replayed;
    TRY(check_model_on_device(&test->run, test->cpu, model, err));
    if (cuda_backend_graph_counts(test->gpu).replayed == replayed)
        return error_set(err, STATUS_INTERNAL, "no decoding step was replayed as a graph");
    return STATUS_OK;
}

static const struct gpu_check {
    const char *name, *claim;
    uint32_t parts; /* 0 for one for each model. */
    enum status (*run)(struct selftest *test, uint32_t part, struct error *err);
} checks[] = {
    {"wrappers", "as the PTX manual says", 1, run_wrappers},
    {"embed", "exact", LAYOUT_SAMPLE_COUNT, run_embed},
    {"gather", "exact", 1, run_gather},
    {"matmul", "near float64; one result across batches and shards", LAYOUT_SAMPLE_COUNT,
     run_matmul},
    {"attention", "near float64; one result across batches", KV_TYPE_COUNT, run_attention},
    {"latent", "near float64; one result across batches and shards", 1 + KV_TYPE_COUNT, run_latent},
    {"normalise", "near float64", 1, run_normalise},
    {"routes", "the bits of the CPU", 2, run_routes},
    {"experts", "near float64; one result across routes and shards", LAYOUT_SAMPLE_COUNT,
     run_experts},
    {"sampling", "the bits of the CPU", 1, run_sampling},
    {"models", "near the CPU; one result across batches, chunks and graphs", 0, run_model},
};

bool gpu_check_exists(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(checks); i++)
        if (strcasecmp(checks[i].name, name) == 0)
            return true;
    return false;
}

static bool is_chosen(const struct option_list *chosen, const char *name)
{
    for (size_t i = 0; i < chosen->count; i++)
        if (strcasecmp(chosen->items[i], name) == 0)
            return true;
    return chosen->count == 0;
}

/* A part's inputs depend on no other part, so that it fails the same way when run alone. */
static enum status run_part(struct selftest *test, const struct gpu_check *check, uint32_t part,
                            struct error *err)
{
    const uint64_t place = (uint64_t)(check - checks) << 32 | part;
    test->run = (struct check_run){test->gpu, test->options->size,
                                   .random = random_mix(test->options->seed) + random_mix(place)};
    test->subject[0] = '\0';
    test->part_count++;
    if (check->run(test, part, err) == STATUS_OK) {
        printf("ok       %s%s: %s", check->name, test->subject, check->claim);
        if (test->run.worst_share > 0)
            printf(" (%.0f%% of the tolerance)", 100 * test->run.worst_share);
        putchar('\n');
        test->digest = random_mix(test->digest + test->run.digest);
    } else {
        printf("FAILED   %s\n         last kernels: %s\n", err->message,
               cuda_backend_last_kernels(test->gpu).text);
        test->failure_count++;
    }
    (void)fflush(stdout);
    return test->gpu->ops->check(test->gpu, err);
}

static bool has_part(const struct selftest *test, const struct gpu_check *check, uint32_t part)
{
    return check->parts > 0 ? part < check->parts
                            : model_check_at(test->options->size, part) != NULL;
}

static enum status run_checks(struct selftest *test, struct error *err)
{
    const struct gpu_selftest_options *options = test->options;
    TRY(device_options_create_backend(&options->device, &test->gpu, err));
    TRY(backend_create_cpu(ISA_AUTO, options->device.threads, &test->cpu, err));
    printf("checking %s, numerics class %s, with seed %" PRIu64 "\n", test->gpu->description,
           test->gpu->numerics_class, options->seed);
    (void)fflush(stdout);
    for (const struct gpu_check *check = checks; check < checks + COUNT_OF(checks); check++)
        for (uint32_t part = 0; has_part(test, check, part); part++)
            if (is_chosen(&options->checks, check->name))
                TRY(run_part(test, check, part, err));
    if (test->failure_count > 0)
        return error_set(err, STATUS_INTERNAL, "%u of %u checks failed; do not serve with this GPU",
                         test->failure_count, test->part_count);
    printf("digest %016" PRIx64 "\n", test->digest);
    return STATUS_OK;
}

enum status selftest_gpu(const struct gpu_selftest_options *options, struct error *err)
{
    struct selftest test = {.options = options};
    const enum status status = run_checks(&test, err);
    backend_destroy(test.gpu);
    backend_destroy(test.cpu);
    return status;
}
