/* quantize.c: writes a model as one GGUF file, with the weights that --quant would give it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/gguf_path.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/quantize_calibration.h"
#include "cli/quantize_output.h"
#include "cli/quantize_report.h"
#include "cli/shared_options.h"
#include "model/export/metadata.h"
#include "model/export/tensor_write.h"
#include "model/load/model_files.h"
#include "model/load/pack_write.h"
#include "model/quantise/overrides.h"
#include "net/hub.h"
#include "text/gguf_export.h"

struct arguments {
    const char *model;
    struct output_target output;
    struct option_list overrides;
    struct calibration_request calibration;
    struct device_options device;
    struct weight_options weights;
    bool json;
};

struct conversion {
    struct path source;
    struct model model; /* Planned, but never packed. */
    struct tokenizer *tokenizer;
    struct overrides overrides;
    struct model_options options;
    struct token_ids calibration_tokens;
    struct calibration *calibration;
    struct model_files files;
    struct pack_plan plan;
    struct tensor_list list;
    struct gguf_writer writer;
    struct bytes header;
};

static void forget_plan(struct conversion *run)
{
    pack_plan_free(&run->plan);
    model_files_close(&run->files);
    free(run->model.experts);
    run->model.experts = NULL;
}

/* The last part of a hub id, or of a folder's real path. */
static void put_name(struct conversion *run, const char *model)
{
    struct path real;
    const bool is_folder = file_is_folder(model) && realpath(model, real.text) != NULL;
    const char *whole = is_folder ? real.text : model;
    const size_t end = is_folder ? strlen(whole) : (size_t)hub_name_split(model).id_bytes;
    const char *slash = memrchr(whole, '/', end);
    const char *start = slash != NULL ? slash + 1 : whole;
    char name[NAME_MAX + 1];
    snprintf(name, sizeof name, "%.*s", (int)(whole + end - start), start);
    if (name[0] != '\0' && utf8_validate(name, strlen(name), NULL))
        gguf_put_text(&run->writer, "general.name", name);
}

static enum status put_keys(struct conversion *run, const struct arguments *args, struct error *err)
{
    const struct model_config *config = &run->model.config;
    export_general_keys(config, run->options.quant.recipe, &run->writer);
    if (args->calibration.file != NULL)
        gguf_put_u32(&run->writer, EXPORT_CALIBRATION_KEY, (uint32_t)run->calibration_tokens.count);
    if (config->is_gguf)
        return export_copied_keys(run->source.text, &run->writer, err);
    put_name(run, args->model);
    TRY(export_folder_keys(config, run->source.text, &run->writer, err));
    const struct tokenizer_model_facts facts = {config->description.vocab_size, config->end_tokens,
                                                config->end_token_count};
    return tokenizer_export_gguf(run->tokenizer, run->source.text, facts, &run->writer, err);
}

/* Everything that can be refused before the long work starts. */
static enum status prepare(struct conversion *run, const struct arguments *args, struct error *err)
{
    const struct model_config *config = &run->model.config;
    TRY(output_check_target(args->output, err));
    TRY(hub_resolve(&(struct hub_request){.model = args->model, .files = HUB_FILES_ALL},
                    &run->source, err));
    TRY(model_config_read(run->source.text, &run->model.config, err));
    if (!config->is_gguf || args->calibration.file != NULL)
        TRY(tokenizer_load(run->source.text, &run->tokenizer, err));
    if (args->calibration.file != NULL)
        TRY(calibration_read_text(&args->calibration, run->tokenizer, &config->description,
                                  &run->calibration_tokens, err));
    TRY(model_files_plan(&run->files, run->source.text, &run->options, &run->model, &run->plan,
                         err));
    TRY(output_check_apart(args->output, run->files.checkpoint, err));
    TRY(pack_check_tied(&run->plan, err));
    return put_keys(run, args, err);
}

static enum status calibrate(struct conversion *run, const struct arguments *args,
                             struct error *err)
{
    TRY(output_check_room(args->output, run->plan.size_bytes, err)); /* Nearly the file's size. */
    forget_plan(run);
    TRY(calibration_run(&args->calibration, run->source.text, &run->options,
                        &run->calibration_tokens, &run->calibration, err));
    run->options.quant.calibration = run->calibration;

    /* The first plan has given all the warnings that this one would. */
    const enum log_level level = log_get_level();
    log_set_level(LOG_LEVEL_ERROR);
    const enum status status = model_files_plan(&run->files, run->source.text, &run->options,
                                                &run->model, &run->plan, err);
    log_set_level(level);
    return status;
}

static enum status convert(struct conversion *run, const struct arguments *args, struct error *err)
{
    TRY(prepare(run, args, err));
    if (args->calibration.file != NULL)
        TRY(calibrate(run, args, err));
    TRY(tensor_list_make(&run->list, &run->plan, &run->model, err));
    tensors_describe(&run->list, &run->writer);
    TRY(gguf_writer_finish(&run->writer, &run->header, err));
    const struct quantize_result result = {
        .path = args->output.path,
        .type = recipe_names[run->options.quant.recipe],
        .file_bytes = run->header.size + run->writer.data_bytes,
        .calibration_tokens = run->calibration_tokens.count,
        .list = &run->list,
    };

    struct file_draft draft;
    TRY(output_check_room(args->output, result.file_bytes, err));
    TRY(output_open(args->output, result.file_bytes, &draft, err));
    const struct tensor_file file = {draft.fd, args->output.path, &run->header};
    enum status status = tensors_write(&run->list, file, args->device.threads, err);
    if (status == STATUS_OK)
        status = checkpoint_check_unchanged(run->files.checkpoint, err);
    TRY(output_close(args->output, &draft, status, err));
    return quantize_report_print(&result, args->json, err);
}

static enum status check_usage(struct invocation *call, const struct arguments *args,
                               struct overrides *overrides, struct error *err)
{
    struct gguf_name name;
    if (!args->weights.quantise)
        return usage_error(call, err, "missing --type, such as --type q4_k_m");
    if (args->output.path == NULL)
        return usage_error(call, err, "missing -o FILE.gguf");
    if (!gguf_name_parse(args->output.path, &name))
        return usage_error(call, err, "-o must name a file that ends in .gguf, not '%.200s'",
                           args->output.path);
    if (name.part_count > 1)
        return usage_error(call, err,
                           "-o names one part of a split model, but one file is written");
    for (size_t i = 0; i < args->overrides.count; i++)
        TRY(blame_option(call, "--override",
                         overrides_add(overrides, args->overrides.items[i], err), err));
    if (args->calibration.file != NULL && overrides->count == 0 &&
        layout_is_float(recipe_main_layout((enum recipe)args->weights.recipe)))
        return usage_error(call, err, "--calibration does nothing for %s; leave it out",
                           recipe_names[args->weights.recipe]);
    return STATUS_OK;
}

static enum status run_conversion(struct invocation *call, struct arguments *args,
                                  struct conversion *run, struct error *err)
{
    TRY(check_usage(call, args, &run->overrides, err));
    TRY(device_options_resolve(call, &args->device, err));
    run->options = (struct model_options){
        .quantise = true,
        .quant = {(enum recipe)args->weights.recipe, &run->overrides, .for_gguf = true},
        .cache_dir = args->weights.cache_dir,
        .cache_limit_bytes = args->weights.cache_limit_bytes,
        .thread_count = args->device.threads,
    };
    return convert(run, args, err);
}

enum status command_quantize(struct invocation *call, struct error *err)
{
    struct arguments args = {
        .calibration.max_tokens = CALIBRATION_DEFAULT_TOKENS,
        .device.device = "cpu",
    };
    const struct option_spec options[] = {
        MODEL_ARGUMENT(&args.model),
        {"type", .help = "how to store the weights", .choice = &args.weights.recipe,
         .choices = recipe_names, .given = &args.weights.quantise},
        {"output", "FILE", "the GGUF file to write", .text = &args.output.path, .letter = 'o'},
        {"force", .help = "replace that file if it exists", .flag = &args.output.replaces},
        {"override", "NAME=TYPE", "another type for some matrices, as in attention=f16",
         .list = &args.overrides},
        {"calibration", "FILE", "a typical text, or -, for activation-aware rounding",
         .text = &args.calibration.file},
        {"calibration-tokens", "N", "the most tokens of that text to use",
         .integer = &args.calibration.max_tokens, .min = CALIBRATION_MIN_TOKENS},
        {"calibration-memory", "SIZE",
         "room for its statistics, which are coarser with less (default 2 GiB)",
         .size = &args.calibration.memory_bytes, .min = 1},
        {"json", .help = "print one JSON object", .flag = &args.json},
        THREADS_OPTION(&args.device),
        CACHE_OPTIONS(&args.weights),
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));

    struct conversion *run = calloc(1, sizeof *run);
    if (run == NULL)
        return error_no_memory(err);
    const enum status status = run_conversion(call, &args, run, err);
    bytes_free(&run->header);
    gguf_writer_free(&run->writer);
    tensor_list_free(&run->list);
    forget_plan(run);
    calibration_destroy(run->calibration);
    token_ids_free(&run->calibration_tokens);
    tokenizer_destroy(run->tokenizer);
    free(run);
    return status;
}
