/* selftest.c: `shoal selftest` proves, without any file, that this host computes the right bits. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/macros.h"
#include "base/random.h"
#include "cli/commands.h"
#include "cli/selftest_gpu.h"
#include "cli/selftest_group.h"
#include "kernels/cpu/kernel_check.h"
#include "model/generated.h"
#include "model/self_check_shards.h"

enum {
    SEED = 1,
    RANKS = 3, /* It divides few of the sizes, and exceeds some. */
};

struct division {
    enum isa isa;
    uint32_t threads;
    uint32_t chunk_tokens;
    bool together;
};

static enum status check_kernels(struct error *err)
{
    for (enum isa isa = ISA_SCALAR + 1; isa < ISA_COUNT; isa++) {
        if (!isa_available(isa)) {
            printf("skipped  %s kernels: this CPU cannot run them\n", isa_name(isa));
            continue;
        }
        if (kernel_check(cpu_kernels_for(isa), SEED, err) != STATUS_OK)
            return error_prefix(err,
                                "the %s kernels are wrong on this host; serve with another --isa",
                                isa_name(isa));
        printf("ok       %s kernels equal the scalar ones\n", isa_name(isa));
    }
    return STATUS_OK;
}

static enum status digest_of(const struct model_weights *weights, struct division division,
                             uint64_t *digest, struct error *err)
{
    struct backend *backend = NULL;
    TRY(backend_create_cpu(division.isa, division.threads, &backend, err));
    enum status status = self_check_digest(backend, weights, NULL, division.chunk_tokens,
                                           division.together, digest, err);
    backend_destroy(backend);
    return status;
}

static enum status check_shards(const struct model_weights *weights, struct error *err)
{
    const struct self_check_script script = {{37, 5, 9}, 20, .decoded_tokens = 1, .together = true};
    struct backend *backend = NULL;
    float *logits = NULL;
    TRY(backend_create_cpu(ISA_AUTO, 1, &backend, err));
    enum status status = self_check_shards(backend, weights, &script, RANKS, &logits, err);
    free(logits);
    backend_destroy(backend);
    return status;
}

static enum status check_model(const struct model_weights *weights, uint64_t *digest,
                               struct error *err)
{
    TRY(digest_of(weights, (struct division){ISA_SCALAR, 1, 64, false}, digest, err));
    for (enum isa isa = ISA_SCALAR; isa < ISA_COUNT; isa++) {
        if (!isa_available(isa) || (isa == ISA_SCALAR && isa_best() != ISA_SCALAR))
            continue;
        const struct division divisions[] = {{isa, 2, 1, true}, {isa, 3, 37, true}};
        for (size_t i = 0; i < COUNT_OF(divisions); i++) {
            uint64_t other = 0;
            TRY(digest_of(weights, divisions[i], &other, err));
            if (other != *digest)
                return error_set(err, STATUS_INTERNAL,
                                 "logits change with %s, %u threads and chunks of %u tokens",
                                 isa_name(isa), divisions[i].threads, divisions[i].chunk_tokens);
        }
    }
    return check_shards(weights, err);
}

struct family {
    const char *shape;
    enum layout layout;
    enum kv_type kv_type;
};

/* Each family takes another layout, which covers them all in little time. */
static const struct family dense_families[] = {
    {"tiny-llama", LAYOUT_Q4, KV_F16},   {"tiny-mistral", LAYOUT_Q8, KV_F16},
    {"tiny-qwen2", LAYOUT_BF16, KV_F16}, {"tiny-qwen3", LAYOUT_F16, KV_F16},
    {"tiny-gpt2", LAYOUT_F32, KV_F16},
};

static const struct family mixtures[] = {
    {"tiny-moe", LAYOUT_Q4, KV_F16},
    {"tiny-moe-shared", LAYOUT_FP8, KV_F16},
    {"tiny-latent", LAYOUT_Q8, KV_F16},
};

static const struct family kv_types[] = {
    {"tiny-qwen2", LAYOUT_Q8, KV_BF16},
    {"tiny-latent", LAYOUT_Q4, KV_Q8},
    {"tiny-mistral", LAYOUT_Q4, KV_Q4},
};

static enum status check_families(const struct family *families, size_t count, uint64_t recorded,
                                  struct error *err)
{
    uint64_t total = 0;
    for (const struct family *family = families; family < families + count; family++) {
        struct model_weights *weights = NULL;
        TRY(generated_create(family->shape, family->layout, SEED, &weights, err));
        weights->description.kv_type = family->kv_type;
        char subject[80];
        (void)snprintf(subject, sizeof subject,
                       family->kv_type == KV_F16 ? "%s at %s" : "%s at %s, with %s KV",
                       family->shape, layout_name(family->layout), kv_type_names[family->kv_type]);
        uint64_t digest = 0;
        enum status status = check_model(weights, &digest, err);
        generated_destroy(weights);
        if (status != STATUS_OK)
            return error_prefix(err, "%s", subject);
        printf("ok       %s: one result across ISAs, threads, batches and shards\n", subject);
        (void)fflush(stdout);
        total = random_mix(total + digest);
    }
    if (total != recorded)
        return error_set(err, STATUS_INTERNAL,
                         "this host computes the digest %016" PRIx64 ", not that of numerics class "
                         "%s; rebuild without floating-point compiler flags",
                         total, CPU_NUMERICS_CLASS);
    return STATUS_OK;
}

static enum status selftest_cpu(struct error *err)
{
    TRY(check_kernels(err));
    TRY(check_families(dense_families, COUNT_OF(dense_families), CPU_SELFTEST_DIGEST, err));
    TRY(check_families(mixtures, COUNT_OF(mixtures), CPU_MIXTURE_DIGEST, err));
    TRY(check_families(kv_types, COUNT_OF(kv_types), CPU_KV_DIGEST, err));
    printf("digest %016" PRIx64 " %016" PRIx64 " %016" PRIx64 "\n", (uint64_t)CPU_SELFTEST_DIGEST,
           (uint64_t)CPU_MIXTURE_DIGEST, (uint64_t)CPU_KV_DIGEST);
    return STATUS_OK;
}

enum status command_selftest(struct invocation *call, struct error *err)
{
    static const char *const sizes[] = {[CHECK_SMALL] = "small", [CHECK_LARGE] = "large", NULL};
    struct gpu_selftest_options options = {.device.device = "cpu", .seed = SEED};
    const struct option_spec specs[] = {
        {"device", "DEVICE",
         "what to check: cpu, cuda:N, auto, or cuda:all for the GPUs as a group",
         .text = &options.device.device},
        {"size", .help = "of a GPU's checks; large has an 8B model's widths, and long contexts",
         .choice = &options.size, .choices = sizes},
        {"check", "NAME", "of a GPU: " GPU_CHECK_NAMES "; may be repeated (default: all)",
         .list = &options.checks},
        {"seed", "N", "of the inputs of a GPU's checks", .uint64 = &options.seed},
    };
    TRY(options_parse(call, specs, COUNT_OF(specs), err));
    for (size_t i = 0; i < options.checks.count; i++)
        if (!gpu_check_exists(options.checks.items[i]))
            return usage_error(call, err, "--check must be " GPU_CHECK_NAMES ", not '%s'",
                               options.checks.items[i]);
    if (strcasecmp(options.device.device, "cuda:all") == 0)
        return options.checks.count == 0
                   ? selftest_group((enum check_size)options.size, options.seed, err)
                   : usage_error(call, err, "--check is for one GPU; use --device cuda:N");
    if (strcasecmp(options.device.device, "cpu") != 0)
        TRY(device_options_resolve(call, &options.device, err));
    else if (options.checks.count > 0 || options.size != CHECK_SMALL)
        return usage_error(call, err, "--check and --size are for a GPU; add --device cuda:N");
    return options.device.gpu_count > 0 ? selftest_gpu(&options, err) : selftest_cpu(err);
}
