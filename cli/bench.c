/* bench.c: `shoal bench`, which times the forward pass. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/macros.h"
#include "cli/bench_model.h"
#include "cli/bench_report.h"
#include "cli/bench_runner.h"
#include "cli/commands.h"
#include "cli/streams.h"
#include "model/generated.h"

#define CASE_NAMES "prefill, decode, depth or streams"

enum {
    MAX_SHAPES = 32,
    REQUEST_BYTES = 64,
};

struct bench_options {
    const char *model;
    const char *shape;
    struct option_list cases; /* Empty for all that fit the model's context. */
    uint32_t repetitions;
    bool json;
    bool paced;
    struct device_options device;
    struct weight_options weights;
};

struct bench {
    const struct bench_options *options;
    struct backend *backend;
    struct bench_model model;
    const struct bench_case *prepared; /* The runner's case. */
    struct bench_runner *runner;
};

static enum status check_options(struct invocation *call, const struct bench_options *options,
                                 struct error *err)
{
    if ((options->model == NULL) == (options->shape == NULL))
        return usage_error(call, err, "give either MODEL or --shape");
    for (size_t i = 0; i < options->cases.count; i++)
        if (bench_case_find(options->cases.items[i]) == NULL)
            return usage_error(call, err, "--case must be " CASE_NAMES ", not '%s'",
                               options->cases.items[i]);
    if (options->paced && (options->cases.count > 0 || !options->json))
        return usage_error(call, err, "--paced needs --json, and takes no --case");
    return STATUS_OK;
}

static enum status parse(struct invocation *call, struct bench_options *options, struct error *err)
{
    const char *shapes[MAX_SHAPES + 1] = {0};
    for (uint32_t i = 0; i < MAX_SHAPES && generated_shape_name(i) != NULL; i++)
        shapes[i] = generated_shape_name(i);
    int shape = 0;
    bool model_given = false, shape_given = false;
    const struct option_spec specs[] = {
        {"MODEL", .help = "a folder, a GGUF file or a Hugging Face id; leave it out to use --shape",
         .text = &options->model, .given = &model_given},
        {"shape", .help = "time generated weights of this shape, bf16 unless --quant is given",
         .choice = &shape, .choices = shapes, .given = &shape_given},
        {"case", "NAME", CASE_NAMES "; may be repeated (default: all that fit the context)",
         .list = &options->cases},
        {"repetitions", "N", "timings of each case, after a warm-up",
         .integer = &options->repetitions, .min = 1, .max = BENCH_MAX_REPETITIONS},
        {"json", .help = "print one object for each case, with every timing",
         .flag = &options->json},
        {"paced", .help = "run a case for each line 'CASE REPETITIONS' on standard input",
         .flag = &options->paced},
        WEIGHT_OPTIONS(&options->weights),
        KV_TYPE_OPTION(&options->weights),
        DEVICE_OPTIONS(&options->device),
    };
    TRY(options_parse(call, specs, COUNT_OF(specs), err));
    options->shape = shape_given ? shapes[shape] : NULL;
    TRY(check_options(call, options, err));
    return device_options_resolve(call, &options->device, err);
}

/* The same case twice running keeps its runner, and so its prefilled context. */
static enum status prepare_case(struct bench *bench, const struct bench_case *bench_case,
                                struct error *err)
{
    if (bench->prepared == bench_case)
        return STATUS_OK;
    bench_runner_destroy(bench->runner);
    bench->runner = NULL;
    bench->prepared = NULL;
    TRY(bench_runner_create(bench->backend, bench->model.weights, bench_case, &bench->runner, err));
    bench->prepared = bench_case;
    return STATUS_OK;
}

static enum status run_case(struct bench *bench, const struct bench_case *bench_case,
                            uint32_t repetitions, struct error *err)
{
    TRY(prepare_case(bench, bench_case, err));
    struct bench_result result = {
        .bench_case = bench_case,
        .work = bench_case_work(bench_case, bench->model.weights),
        .repetitions = repetitions,
    };
    for (uint32_t i = 0; i < repetitions; i++)
        TRY(bench_runner_time(bench->runner, &result.tokens_per_s[i], err));
    if (bench->options->json)
        bench_print_json(bench->backend, &bench->model, &result);
    else
        bench_print_row(&result);
    return flush_output(err);
}

static enum status run_all_that_fit(struct bench *bench, struct error *err)
{
    for (uint32_t i = 0; bench_case_at(i) != NULL; i++) {
        enum status status = run_case(bench, bench_case_at(i), bench->options->repetitions, err);
        if (status == STATUS_OUT_OF_RANGE)
            log_warn("left out: %s", err->message);
        else if (status != STATUS_OK)
            return status;
    }
    return STATUS_OK;
}

static enum status run_request(struct bench *bench, char *line, struct error *err)
{
    char *rest = NULL, *end = NULL;
    const char *name = strtok_r(line, " \t\r\n", &rest);
    if (name == NULL)
        return STATUS_OK;
    const struct bench_case *bench_case = bench_case_find(name);
    const long repetitions = strtol(rest, &end, 10);
    if (bench_case == NULL || end == rest || end[strspn(end, " \t\r\n")] != '\0' ||
        repetitions < 0 || repetitions > BENCH_MAX_REPETITIONS)
        return error_set(err, STATUS_INVALID,
                         "a line of input must be " CASE_NAMES ", then 0 to %d repetitions",
                         BENCH_MAX_REPETITIONS);
    return run_case(bench, bench_case, (uint32_t)repetitions, err);
}

/* Lets another program alternate shoal with a rival, paying for loading and prefill only once. */
static enum status run_paced(struct bench *bench, struct error *err)
{
    char line[REQUEST_BYTES];
    while (fgets(line, sizeof line, stdin) != NULL)
        TRY(run_request(bench, line, err));
    return STATUS_OK;
}

static enum status run(struct bench *bench, struct error *err)
{
    const struct bench_options *options = bench->options;
    if (options->shape != NULL)
        TRY(bench_model_generate(options->shape, &options->weights, &bench->model, err));
    else
        TRY(bench_model_load(options->model, &options->weights, options->device.threads,
                             &bench->model, err));
    TRY(device_options_create_backend(&options->device, &bench->backend, err));
    if (options->paced)
        return run_paced(bench, err);
    if (!options->json)
        bench_print_heading(bench->backend, &bench->model);
    if (options->cases.count == 0)
        return run_all_that_fit(bench, err);
    for (size_t i = 0; i < options->cases.count; i++)
        TRY(run_case(bench, bench_case_find(options->cases.items[i]), options->repetitions, err));
    return STATUS_OK;
}

enum status command_bench(struct invocation *call, struct error *err)
{
    struct bench_options options = {.repetitions = 3};
    TRY(parse(call, &options, err));
    struct bench bench = {.options = &options};
    const enum status status = run(&bench, err);
    bench_runner_destroy(bench.runner);
    backend_destroy(bench.backend);
    bench_model_close(&bench.model);
    return status;
}
