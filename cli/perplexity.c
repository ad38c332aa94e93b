/* perplexity.c: measures how well a model predicts a text, straight on the forward pass. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/progress.h"
#include "cli/commands.h"
#include "cli/corpus_windows.h"
#include "cli/perplexity_tally.h"
#include "cli/shared_options.h"
#include "model/forward.h"
#include "model/load/model.h"
#include "net/hub.h"

enum {
    DEFAULT_CONTEXT = 512,
    STEP_TOKENS = 128, /* Each has a row of logits, which a large vocabulary makes long. */
};

static const char *const scoring_choices[] = {
    [SCORING_ALL] = "all",
    [SCORING_LLAMA_CPP] = "llama.cpp",
    NULL,
};

struct arguments {
    const char *model, *file, *base;
    uint32_t context; /* 0 until the user or the model decides. */
    uint32_t max_windows;
    int scoring;
    bool json;
    struct device_options device;
    struct weight_options weights;
};

/* The model that is measured, or its base. */
struct predictor {
    struct path path;
    struct model_config config;
    struct tokenizer *tokenizer;
    struct model *model;
    struct forward *forward;
    struct forward_result result;
};

struct evaluation {
    struct predictor measured, base; /* Without --base, that stays zero. */
    struct corpus corpus;
    struct windows windows;
    struct token_ids window;
    struct backend *backend;
    uint32_t *blocks;
    struct tally *tally;
};

static enum status describe(struct predictor *predictor, const char *model, struct error *err)
{
    TRY(hub_resolve(&(struct hub_request){.model = model, .files = HUB_FILES_ALL}, &predictor->path,
                    err));
    TRY(model_config_read(predictor->path.text, &predictor->config, err));
    return tokenizer_load(predictor->path.text, &predictor->tokenizer, err);
}

static void release(struct predictor *predictor)
{
    forward_destroy(predictor->forward);
    model_close(predictor->model);
    tokenizer_destroy(predictor->tokenizer);
}

static enum status describe_base(struct evaluation *run, const char *model, struct error *err)
{
    TRY(describe(&run->base, model, err));
    uint32_t count = run->measured.config.description.vocab_size;
    if (run->base.config.description.vocab_size != count)
        return error_set(err, STATUS_INVALID,
                         "its vocabulary has %u tokens and the model's %u; they must be the same",
                         run->base.config.description.vocab_size, count);
    for (uint32_t id = 0; id < count; id++) {
        size_t size = 0, base_size = 0;
        const char *token = tokenizer_token_bytes(run->measured.tokenizer, id, &size);
        const char *base_token = tokenizer_token_bytes(run->base.tokenizer, id, &base_size);
        /* Converters invent names for the ids that pad a vocabulary. */
        if (size > 0 && base_size > 0 &&
            (size != base_size || memcmp(token, base_token, size) != 0))
            return error_set(err, STATUS_INVALID,
                             "its vocabulary differs from the model's at token %u; they must be "
                             "the same",
                             id);
    }
    return STATUS_OK;
}

/* Everything that can be refused without packing any weights. */
static enum status prepare_text(struct evaluation *run, struct arguments *args, struct error *err)
{
    TRY(describe(&run->measured, args->model, err));
    const struct model_description *model = &run->measured.config.description;
    uint32_t max_context = model->max_context;
    if (args->base != NULL) {
        if (describe_base(run, args->base, err) != STATUS_OK)
            return error_prefix(err, "--base");
        max_context = MIN_OF(max_context, run->base.config.description.max_context);
    }
    if (args->context > max_context)
        return error_set(
            err, STATUS_OUT_OF_RANGE, "--context is %u, but %s limit is %u", args->context,
            max_context < model->max_context ? "the base's" : "this model's", max_context);
    if (args->context == 0)
        args->context = MIN_OF(DEFAULT_CONTEXT, max_context);
    const struct corpus_source source = {
        .file = args->file,
        .drops_last_line_end = args->scoring == SCORING_LLAMA_CPP,
    };
    TRY(corpus_read(&run->corpus, source, run->measured.tokenizer, model->vocab_size, err));
    TRY(windows_plan(&run->corpus, args->file, (enum scoring)args->scoring, args->context,
                     &run->windows, err));
    if (args->max_windows > 0)
        run->windows.count = MIN_OF(run->windows.count, args->max_windows);
    return STATUS_OK;
}

static enum status load(struct predictor *predictor, const struct model_options *options,
                        struct backend *backend, const struct forward_options *limits,
                        struct error *err)
{
    TRY(model_open(predictor->path.text, options, &predictor->model, err));
    return forward_create(backend, &predictor->model->weights, limits, &predictor->forward, err);
}

static enum status prepare_models(struct evaluation *run, const struct arguments *args,
                                  struct error *err)
{
    struct model_options options = {
        .cache_dir = args->weights.cache_dir,
        .cache_limit_bytes = args->weights.cache_limit_bytes,
        .thread_count = args->device.threads,
    };
    const struct forward_options limits = {
        .max_rows = STEP_TOKENS,
        .max_logit_rows = STEP_TOKENS,
        .kv_block_count = DIV_UP(run->windows.longest, KV_BLOCK_TOKENS),
    };
    run->blocks = calloc(limits.kv_block_count, sizeof *run->blocks);
    if (run->blocks == NULL)
        return error_no_memory(err);
    for (uint32_t i = 0; i < limits.kv_block_count; i++)
        run->blocks[i] = i;
    TRY(tally_create(run->measured.config.description.vocab_size, &run->tally, err));
    TRY(device_options_create_backend(&args->device, &run->backend, err));
    if (args->base != NULL && load(&run->base, &options, run->backend, &limits, err) != STATUS_OK)
        return error_prefix(err, "--base");

    /* What loses precision is for the measured model alone. */
    options.quantise = args->weights.quantise;
    options.quant.recipe = (enum recipe)args->weights.recipe;
    options.kv_type = (enum kv_type)args->weights.kv_type;
    return load(&run->measured, &options, run->backend, &limits, err);
}

static enum status predict(struct predictor *predictor, const struct forward_sequence *sequence,
                           struct error *err)
{
    if (predictor->forward == NULL)
        return STATUS_OK;
    const struct forward_step step = {.sequences = sequence, .sequence_count = 1};
    forward_submit(predictor->forward, &step);
    return forward_collect(predictor->forward, &predictor->result, err);
}

static const float *logits_of(const struct predictor *predictor, uint32_t row)
{
    const struct forward_result *result = &predictor->result;
    return predictor->forward == NULL ? NULL : result->values + (size_t)row * result->stride;
}

/* Feeds the window's tokens from first to end, and scores the token after each, where it counts. */
static enum status score_step(struct evaluation *run, uint32_t first, uint32_t end,
                              struct error *err)
{
    uint32_t first_predicting = MIN_OF(MAX_OF(first, run->windows.first_scored - 1), end);
    const struct forward_sequence sequence = {
        .tokens = run->window.data + first,
        .token_count = end - first,
        .first_position = first,
        .logit_count = end - first_predicting,
        .blocks = run->blocks,
    };
    TRY(predict(&run->measured, &sequence, err));
    TRY(predict(&run->base, &sequence, err));
    for (uint32_t row = 0; row < sequence.logit_count; row++)
        TRY(tally_add(run->tally, logits_of(&run->measured, row), logits_of(&run->base, row),
                      run->window.data[first_predicting + row + 1], err));
    return STATUS_OK;
}

static enum status score_windows(struct evaluation *run, struct progress *progress,
                                 struct error *err)
{
    for (size_t index = 0; index < run->windows.count; index++) {
        TRY(windows_take(&run->windows, index, &run->window, err));
        uint32_t fed_count = (uint32_t)run->window.count - 1;
        for (uint32_t first = 0; first < fed_count; first += STEP_TOKENS) {
            if (score_step(run, first, MIN_OF(first + STEP_TOKENS, fed_count), err) != STATUS_OK)
                return error_prefix(err, "window %zu", index + 1);
            progress_update(progress, index * run->windows.longest + first);
        }
    }
    return STATUS_OK;
}

static void print_json(const struct evaluation *run, const struct tally_figures *figures)
{
    printf("{\"perplexity\": %.17g, \"mean_loss\": %.17g, \"tokens\": %zu, "
           "\"scored_tokens\": %zu, \"windows\": %zu, \"context\": %u",
           figures->perplexity, figures->mean_loss, run->corpus.text.count, figures->count,
           run->windows.count, run->windows.context);
    if (run->base.model != NULL)
        printf(", \"base_perplexity\": %.17g, \"kl_divergence\": %.17g, "
               "\"kl_divergence_error\": %.17g, \"kl_divergence_p99\": %.17g, "
               "\"kl_divergence_max\": %.17g, \"top_token_agreement\": %.17g",
               figures->base_perplexity, figures->divergence, figures->divergence_error,
               figures->divergence_p99, figures->divergence_max, figures->top_agreement);
    printf("}\n");
}

static void print_text(const struct evaluation *run, const struct tally_figures *figures)
{
    printf("perplexity %.4f over %zu tokens, with a context of %u\n", figures->perplexity,
           figures->count, run->windows.context);
    if (run->base.model == NULL)
        return;
    printf("base perplexity %.4f (the model's is %+.2f%%)\n", figures->base_perplexity,
           (figures->perplexity / figures->base_perplexity - 1) * 100);
    printf("KL divergence %.6f +/- %.6f nats; 99th percentile %.4g, largest %.4g\n",
           figures->divergence, figures->divergence_error, figures->divergence_p99,
           figures->divergence_max);
    printf("same top token %.2f%%\n", figures->top_agreement * 100);
}

static enum status evaluate(struct evaluation *run, struct arguments *args, struct error *err)
{
    TRY(prepare_text(run, args, err));
    TRY(prepare_models(run, args, err));
    struct progress progress;
    progress_start(&progress, "scoring", run->windows.count * run->windows.longest, "tokens");
    enum status status = score_windows(run, &progress, err);
    progress_finish(&progress);
    /* First: damaged weights would explain any failure. */
    TRY(model_verify(run->measured.model, err));
    if (run->base.model != NULL)
        TRY(model_verify(run->base.model, err));
    TRY(status);
    const struct tally_figures figures = tally_figures(run->tally);
    if (args->json)
        print_json(run, &figures);
    else
        print_text(run, &figures);
    return STATUS_OK;
}

enum status command_perplexity(struct invocation *call, struct error *err)
{
    struct arguments args = {0};
    const struct option_spec options[] = {
        MODEL_ARGUMENT(&args.model),
        {"FILE", .help = "the text to score, or - for standard input", .text = &args.file},
        {"base", "MODEL", "also give the KL divergence from this model, which is run as it is",
         .text = &args.base},
        {"context", "N", "tokens in each window (default: 512, or the model's limit if lower)",
         .integer = &args.context, .min = 2},
        {"windows", "N", "score only the first N windows", .integer = &args.max_windows, .min = 1},
        {"scoring", .help = "which tokens count: all, or those that llama-perplexity scores",
         .choice = &args.scoring, .choices = scoring_choices},
        {"json", .help = "print one JSON object", .flag = &args.json},
        WEIGHT_OPTIONS(&args.weights),
        KV_TYPE_OPTION(&args.weights),
        DEVICE_OPTIONS(&args.device),
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));
    TRY(device_options_resolve(call, &args.device, err));

    struct evaluation run = {0};
    enum status status = evaluate(&run, &args, err);
    release(&run.measured);
    release(&run.base);
    backend_destroy(run.backend);
    tally_destroy(run.tally);
    corpus_free(&run.corpus);
    token_ids_free(&run.window);
    free(run.blocks);
    return status;
}
