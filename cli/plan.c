/* plan.c: `shoal plan`: sizes a model from its config, and recommends a layout. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "cli/commands.h"
#include "cli/layout_options.h"
#include "cli/plan_report.h"
#include "cli/pool_options.h"
#include "cli/shared_options.h"
#include "engine/engine.h"
#include "model/load/config_shape.h"
#include "model/load/quantised/forecast.h"
#include "net/hub.h"
#include "net/records.h"

enum {
    DEFAULT_CONTEXT = 8192,
    DEFAULT_WORKERS_PER_HOST = 8,
};

struct plan_flags {
    struct layout_options layout;
    struct pool_options pool;
    struct weight_options weights; /* Only its types. */
    bool from_file;
    bool json;
};

static enum status read_config(const char *model, struct plan_flags *flags,
                               struct model_config *config, struct error *err)
{
    const char *extension = strrchr(model, '.');
    flags->from_file = file_is_regular(model) && !hub_is_local(model);
    if (flags->from_file)
        return model_config_read_file(model, config, err);
    if (extension != NULL && strcmp(extension, ".json") == 0 && !file_is_folder(model))
        return error_set(err, STATUS_NOT_FOUND, "there is no file %s that this user can open",
                         model);
    struct path folder;
    TRY(hub_resolve(&(struct hub_request){.model = model, .files = HUB_FILES_CONFIG}, &folder,
                    err));
    return model_config_read(folder.text, config, err);
}

static enum status read_model(struct invocation *call, struct plan_flags *flags,
                              struct layout_plan *plan, struct error *err)
{
    struct model_config config;
    TRY(read_config(plan->model, flags, &config, err));
    config.description.kv_type = (enum kv_type)flags->weights.kv_type;
    const uint32_t max_context = config.description.max_context;
    if (plan->context > max_context)
        return usage_error(call, err,
                           "--context is %u, but the model's context is %u tokens; lower it",
                           plan->context, max_context);
    if (plan->context == 0)
        plan->context = MIN_OF(max_context, DEFAULT_CONTEXT);
    plan->workers.kv_blocks = DIV_UP(plan->context, KV_BLOCK_TOKENS) * plan->batch;
    const enum layout stored = quant_forecast_main_layout(&config);
    plan->assumes_f32 = !flags->weights.quantise && !config.is_gguf && stored == LAYOUT_F32;
    plan->family = config.family;
    plan->weight_type =
        flags->weights.quantise ? recipe_names[flags->weights.recipe] : layout_name(stored);
    if (config.description.moe.gating.expert_count == 0 &&
        (flags->pool.ep > 1 || flags->pool.copies > 1))
        return usage_error(call, err,
                           "%.200s is a dense model, so it has no experts for --ep or "
                           "--expert-replicas; split it with --tp or --pp",
                           plan->model);
    TRY(model_config_parameters(&config, &plan->parameters, err));
    return model_config_shape(&config, flags->weights.quantise ? plan->weight_type : "",
                              &plan->whole, err);
}

/* As on `serve`, either of --tp N and --pp N makes the other 1. With neither, both are chosen. */
static enum status read_layout(struct invocation *call, const struct layout_options *layout,
                               struct layout_question *question, struct error *err)
{
    TRY(layout_options_check(call, layout, err));
    const bool fixed = !layout->automatic && layout->tp + layout->pp > 0;
    question->tp = MAX_OF(layout->tp, fixed);
    question->pp = MAX_OF(layout->pp, fixed);
    const uint32_t needed = layout_options_ranks(layout) * MAX_OF(question->replicas, 1);
    if (needed > CLUSTER_MAX_WORKERS)
        return usage_error(call, err,
                           "--tp, --pp and --replicas need %u workers; a cluster has at most %d",
                           needed, CLUSTER_MAX_WORKERS);
    if (question->worker_count > 0 && question->worker_count < needed)
        return usage_error(call, err, "--tp, --pp and --replicas need %u workers, not %u", needed,
                           question->worker_count);
    return STATUS_OK;
}

/* Where --ep is left to be chosen, copies still need as many hosts. */
static uint32_t fewest_hosts(const struct pool_options *pool)
{
    return MAX_OF(MAX_OF(pool->ep, pool->copies), 1U);
}

static enum status read_pool(struct invocation *call, const struct pool_options *pool,
                             uint32_t worker_count, struct error *err)
{
    if (pool->ep != 0)
        TRY(pool_options_check(call, pool, err));
    if (worker_count > 0 && worker_count < fewest_hosts(pool))
        return usage_error(call, err, "--ep and --expert-replicas need %u workers, not %u",
                           fewest_hosts(pool), worker_count);
    return STATUS_OK;
}

/* With fewer than two hosts there is no pool. */
static enum status advise_with(struct layout_plan *plan, uint32_t hosts, uint32_t copies,
                               struct error *err)
{
    if (hosts < 2) {
        plan->pool = (struct pool_estimate){0};
        plan->shape = plan->whole;
        plan->question = plan->workers;
        return layout_advise(&plan->shape, &plan->question, &plan->advice, err);
    }
    plan->shape = model_shape_without_experts(&plan->whole);
    const enum status status = pool_advise(&plan->shape, &plan->workers, hosts, MAX_OF(copies, 1),
                                           &plan->pool, &plan->advice, err);
    plan->question = plan->pool.rest;
    return status;
}

static bool keeps_to_a_host(const struct layout_plan *plan)
{
    return layout_rank_count(plan->advice.best.layout) <= plan->question.workers_per_host;
}

static bool may_choose_pool(const struct layout_plan *plan, const struct pool_options *pool)
{
    return plan->whole.moe.expert_count != 0 && pool->ep == 0 && plan->workers.tp == 0;
}

/* Unless told, it gives a mixture a pool where that keeps each replica from spanning hosts. */
static enum status advise_for(struct layout_plan *plan, const struct pool_options *pool,
                              uint32_t worker_count, uint32_t per_host, struct error *err)
{
    plan->workers.worker_count = worker_count;
    plan->workers.workers_per_host = MIN_OF(per_host, worker_count);
    const uint32_t all = MIN_OF(worker_count, (uint32_t)POOL_MAX_HOSTS);
    if (fewest_hosts(pool) > 1)
        return advise_with(plan, pool->ep != 0 ? pool->ep : all, pool->copies, err);
    const bool fits = advise_with(plan, 1, 1, err) == STATUS_OK;
    if (!may_choose_pool(plan, pool) || (fits && keeps_to_a_host(plan)))
        return fits ? STATUS_OK : err->status;
    if (advise_with(plan, all, 1, err) == STATUS_OK && (!fits || keeps_to_a_host(plan)))
        return STATUS_OK;
    /* A smaller pool leaves whole workers to the replicas. */
    const uint32_t fewest = pool_fewest_hosts(&plan->whole, plan->workers.memory_bytes);
    if (!fits && fewest < all && advise_with(plan, fewest, 1, err) == STATUS_OK)
        return STATUS_OK;
    /* No replica can use so many workers, so what the pool lacks says more. */
    return advise_with(plan, !fits && all > GROUP_MAX_RANKS ? all : 1, 1, err);
}

/* Of the counts above `too_few`, only a pool can fit; and more workers never make that worse. */
static enum status advise_large_pool(struct layout_plan *plan, const struct pool_options *pool,
                                     uint32_t too_few, uint32_t per_host, struct error *err)
{
    uint32_t enough = MIN_OF(too_few + POOL_MAX_HOSTS, (uint32_t)CLUSTER_MAX_WORKERS);
    TRY(advise_for(plan, pool, enough, per_host, err));
    while (enough - too_few > 1) {
        const uint32_t middle = (too_few + enough) / 2;
        *(advise_for(plan, pool, middle, per_host, err) == STATUS_OK ? &enough : &too_few) = middle;
    }
    return advise_for(plan, pool, enough, per_host, err);
}

/* Without --workers, it takes the fewest that will do. */
static enum status advise(struct layout_plan *plan, const struct plan_flags *flags,
                          struct error *err)
{
    const uint32_t per_host = plan->workers.workers_per_host;
    const uint32_t replicas = MAX_OF(plan->workers.replicas, 1);
    if (plan->workers.worker_count > 0)
        return advise_for(plan, &flags->pool, plan->workers.worker_count, per_host, err);
    const uint32_t fewest = layout_options_ranks(&flags->layout) * replicas;
    const uint32_t hosts = fewest_hosts(&flags->pool);
    const uint32_t step = hosts > 1 ? 1 : replicas;
    uint32_t most = plan->workers.tp > 0 ? fewest : GROUP_MAX_RANKS * replicas;
    if (hosts > 1)
        most += flags->pool.ep != 0 ? flags->pool.ep : POOL_MAX_HOSTS;
    enum status status = STATUS_EXHAUSTED;
    for (uint32_t count = MAX_OF(fewest, hosts);
         count <= MIN_OF(most, CLUSTER_MAX_WORKERS) && status == STATUS_EXHAUSTED; count += step) {
        status = advise_for(plan, &flags->pool, count, per_host, err);
        if (flags->pool.ep > 1 && plan->pool.host_bytes > plan->workers.memory_bytes)
            break; /* Other workers are of no help to these hosts. */
    }
    if (status == STATUS_EXHAUSTED && hosts == 1 && most < CLUSTER_MAX_WORKERS &&
        may_choose_pool(plan, &flags->pool))
        return advise_large_pool(plan, &flags->pool, most, per_host, err);
    return status;
}

static enum status list_layouts(struct layout_plan *plan, struct error *err)
{
    for (struct group_layout layout = {0}; layout_next(&plan->shape, &plan->question, &layout);) {
        struct layout_estimate estimate;
        TRY(layout_estimate(&plan->shape, &plan->question, layout, &estimate, err));
        uint32_t at = plan->layout_count++;
        for (; at > 0 && layout_is_better(&plan->question, &estimate, &plan->layouts[at - 1]); at--)
            plan->layouts[at] = plan->layouts[at - 1];
        plan->layouts[at] = estimate;
    }
    return STATUS_OK;
}

__attribute__((format(printf, 2, 3))) static void extend_command(struct layout_plan *plan,
                                                                 const char *format, ...)
{
    const size_t used = strlen(plan->command);
    va_list args;
    va_start(args, format);
    (void)vsnprintf(plan->command + used, sizeof plan->command - used, format, args);
    va_end(args);
}

static void add_shell_word(struct layout_plan *plan, const char *word)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
                                "@%+=:,./_-";
    const char *quote = word[strspn(word, plain)] == '\0' ? "" : "'";
    extend_command(plan, " %s", quote);
    for (const char *c = word; *c != '\0'; c++)
        extend_command(plan, *c == '\'' ? "'\\%c'" : "%c", *c);
    extend_command(plan, "%s", quote);
}

static void write_command(struct layout_plan *plan, const struct plan_flags *flags)
{
    const struct layout_question *question = &plan->workers;
    const struct layout_estimate *best = &plan->advice.best;
    const bool one_host = question->worker_count <= question->workers_per_host && !plan->pool.apart;
    extend_command(plan, one_host ? "shoal serve" : "shoal model add");
    add_shell_word(plan, flags->from_file ? "MODEL" : plan->model);
    if (one_host && question->worker_count > 1)
        extend_command(plan, " --workers %u", question->worker_count);
    if (best->layout.tp > 1)
        extend_command(plan, " --tp %u", best->layout.tp);
    if (best->layout.pp > 1)
        extend_command(plan, " --pp %u", best->layout.pp);
    if (plan->pool.hosts > 0)
        extend_command(plan, " --ep %u", plan->pool.hosts);
    if (plan->pool.copies > 1)
        extend_command(plan, " --expert-replicas %u", plan->pool.copies);
    if (question->replicas > 0)
        extend_command(plan, " --replicas %u", best->replicas);
    if (flags->weights.quantise)
        extend_command(plan, " --quant %s", plan->weight_type);
    if (plan->whole.kv_type != KV_F16)
        extend_command(plan, " --kv-type %s", kv_type_names[plan->whole.kv_type]);
    extend_command(plan, " --max-context %u", plan->context);
}

static enum status make_plan(struct invocation *call, struct plan_flags *flags,
                             struct layout_plan *plan, struct error *err)
{
    TRY(read_layout(call, &flags->layout, &plan->workers, err));
    TRY(read_pool(call, &flags->pool, plan->workers.worker_count, err));
    TRY(read_model(call, flags, plan, err));
    const struct group_layout least = {MAX_OF(flags->layout.tp, 1), MAX_OF(flags->layout.pp, 1)};
    TRY(model_layout_check(&plan->whole, least, err));
    struct error verdict;
    plan->fits = advise(plan, flags, &verdict) == STATUS_OK;
    TRY(list_layouts(plan, err));
    if (plan->fits) {
        TRY(layout_shares(&plan->shape, &plan->question, plan->advice.best.layout, plan->shares,
                          err));
        write_command(plan, flags);
    }
    struct screen screen = screen_of(stdout);
    if (flags->json)
        TRY(plan_print_json(stdout, plan, err));
    else
        plan_print(&screen, plan);
    if (screen.failed)
        return error_no_memory(err);
    if (plan->fits)
        return STATUS_OK;
    (void)fflush(stdout); /* The report comes before the error. */
    *err = verdict;
    return err->status;
}

enum status command_plan(struct invocation *call, struct error *err)
{
    struct plan_flags flags = {0};
    struct layout_plan plan = {.batch = 1, .workers.workers_per_host = DEFAULT_WORKERS_PER_HOST};
    struct layout_question *question = &plan.workers;
    const struct option_spec options[] = {
        {"MODEL", .help = "a folder, a GGUF file, a config file, or a Hugging Face id",
         .text = &plan.model},
        {"workers", "N", "workers that it may use (default: the fewest that it fits)",
         .integer = &question->worker_count, .min = 1, .max = CLUSTER_MAX_WORKERS},
        {"memory", "SIZE", "each worker's memory for weights and KV (default: no limit)",
         .size = &question->memory_bytes, .min = 1},
        {"workers-per-host", "N", "how many of them share a machine",
         .integer = &question->workers_per_host, .min = 1, .max = CLUSTER_MAX_WORKERS},
        {"gpu", .help = "they are GPUs, beside whose speed an exchange costs more",
         .flag = &question->gpu},
        {"context", "N", "tokens in one request (default: the model's, up to 8192)",
         .integer = &plan.context, .min = 2},
        {"batch", "N", "such requests that a replica must have KV memory for",
         .integer = &plan.batch, .min = 1, .max = ENGINE_MAX_BATCH},
        QUANT_OPTION(&flags.weights),
        KV_TYPE_OPTION(&flags.weights),
        {"replicas", "N", "copies of the model (default: as many as the workers allow)",
         .integer = &question->replicas, .min = 1, .max = CLUSTER_MAX_WORKERS},
        LAYOUT_OPTIONS(&flags.layout),
        POOL_OPTIONS(&flags.pool, "all, where that keeps a replica on one host"),
        {"json", .help = "print one JSON object", .flag = &flags.json},
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));
    if (question->memory_bytes == 0)
        question->memory_bytes = UINT64_MAX;
    return make_plan(call, &flags, &plan, err);
}
