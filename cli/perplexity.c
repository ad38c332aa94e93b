/* perplexity.c: measures how well a model predicts a text, straight on the forward pass. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/progress.h"
#include "base/unicode_file.h"
#include "cli/commands.h"
#include "cli/shared_options.h"
#include "cli/streams.h"
#include "kernels/exact_math.h"
#include "kernels/logit_math.h"
#include "model/forward.h"
#include "model/load/model.h"
#include "net/hub.h"
#include "text/tokenizer.h"

enum {
    DEFAULT_CONTEXT = 512,
    STEP_TOKENS = 128,  /* Each has a row of logits, which a large vocabulary makes long. */
    MAX_MEAN_LOSS = 700 /* Beyond it, the perplexity is no double. */
};

struct arguments {
    const char *model, *file;
    uint32_t context; /* 0 until the user or the model decides. */
    bool json;
    struct device_options device;
    struct weight_options weights;
};

struct evaluation {
    struct tokenizer *tokenizer;
    struct token_ids text;
    struct token_ids window; /* The first opening_count stay: what the model expects, as BOS. */
    size_t opening_count;
    struct model *model;
    struct backend *backend;
    struct forward *forward;
    uint32_t *blocks;
    double loss; /* In nats, summed. */
    size_t scored_count, window_count;
};

static void unify_line_ends(struct bytes *text)
{
    size_t kept = 0;
    for (size_t i = 0; i < text->size; i++) {
        char byte = text->data[i];
        if (byte != '\r' || text->data[i + 1] != '\n')
            text->data[kept++] = byte == '\r' ? '\n' : byte;
    }
    text->size = kept;
}

static enum status encode_text(struct evaluation *run, struct bytes *text, struct error *err)
{
    /* UTF-16 with no byte order mark is often valid UTF-8, and would get a meaningless score. */
    const char *nul = memchr(text->data, '\0', text->size);
    if (nul != NULL)
        return error_set(
            err, STATUS_INVALID,
            "it has a NUL byte at offset %td, so it is not plain text; save it as UTF-8",
            nul - text->data);
    unify_line_ends(text);
    return tokenizer_encode(run->tokenizer, text->data, text->size, &(struct encode_options){0},
                            &run->text, err);
}

static enum status read_tokens(struct evaluation *run, const char *file, struct error *err)
{
    struct bytes text;
    bool piped = strcmp(file, "-") == 0;
    TRY(piped ? read_text_argument(file, TOKENIZER_MAX_TEXT_BYTES, &text, err)
              : unicode_file_read(file, TOKENIZER_MAX_TEXT_BYTES, &text, err));
    enum status status = encode_text(run, &text, err);
    bytes_free(&text);
    if (status != STATUS_OK)
        error_prefix(err, "%s", piped ? "standard input" : file);
    return status;
}

/* The special tokens that the tokenizer puts before a text. */
static enum status find_opening(struct evaluation *run, struct error *err)
{
    const struct encode_options options = {.add_special = true};
    TRY(tokenizer_encode(run->tokenizer, "a", 1, &options, &run->window, err));
    while (run->opening_count + 1 < run->window.count &&
           tokenizer_is_special(run->tokenizer, run->window.data[run->opening_count]))
        run->opening_count++;
    return STATUS_OK;
}

static enum status check_vocabulary(const struct token_ids *ids, uint32_t vocab_size,
                                    struct error *err)
{
    for (size_t i = 0; i < ids->count; i++)
        if (ids->data[i] >= vocab_size)
            return error_set(err, STATUS_INVALID,
                             "tokenizer.json gives the id %u, but the model has only %u tokens",
                             ids->data[i], vocab_size);
    return STATUS_OK;
}

/* Everything that can be refused without packing any weights. */
static enum status prepare_text(struct evaluation *run, const char *folder, struct arguments *args,
                                struct error *err)
{
    struct model_config config;
    TRY(model_config_read(folder, &config, err));
    uint32_t max_context = config.description.max_context;
    if (args->context > max_context)
        return error_set(err, STATUS_OUT_OF_RANGE, "--context is %u, but this model's limit is %u",
                         args->context, max_context);
    if (args->context == 0)
        args->context = MIN_OF(DEFAULT_CONTEXT, max_context);
    TRY(tokenizer_load(folder, &run->tokenizer, err));
    TRY(find_opening(run, err));
    if (args->context <= MAX_OF(run->opening_count, 1))
        return error_set(err, STATUS_OUT_OF_RANGE, "a context of %u leaves no token to predict",
                         args->context);
    TRY(read_tokens(run, args->file, err));
    if (run->text.count == 0 || run->opening_count + run->text.count < 2)
        return error_set(err, STATUS_INVALID, "%s is too short: it has no token to predict",
                         args->file);
    TRY(check_vocabulary(&run->window, config.description.vocab_size, err));
    return check_vocabulary(&run->text, config.description.vocab_size, err);
}

static enum status prepare_model(struct evaluation *run, const char *folder,
                                 const struct arguments *args, struct error *err)
{
    const struct model_options options = {
        .quantise = args->weights.quantise,
        .layout = (enum layout)args->weights.layout,
        .cache_dir = args->weights.cache_dir,
        .cache_limit_bytes = args->weights.cache_limit_bytes,
        .thread_count = args->device.threads,
    };
    TRY(model_open(folder, &options, &run->model, err));
    TRY(device_options_create_backend(&args->device, &run->backend, err));
    size_t longest = MIN_OF(args->context, run->opening_count + run->text.count);
    const struct forward_options limits = {
        .max_rows = STEP_TOKENS,
        .max_logit_rows = STEP_TOKENS,
        .kv_block_count = (uint32_t)DIV_UP(longest, KV_BLOCK_TOKENS),
    };
    run->blocks = calloc(limits.kv_block_count, sizeof *run->blocks);
    if (run->blocks == NULL)
        return error_no_memory(err);
    for (uint32_t i = 0; i < limits.kv_block_count; i++)
        run->blocks[i] = i;
    return forward_create(run->backend, &run->model->weights, &limits, &run->forward, err);
}

/* Feeds count tokens of the window, and scores the token after each, if it is of the text. */
static enum status score_step(struct evaluation *run, uint32_t first, uint32_t count,
                              struct error *err)
{
    const struct forward_sequence sequence = {
        .tokens = run->window.data + first,
        .token_count = count,
        .first_position = first,
        .logit_count = count,
        .blocks = run->blocks,
    };
    const struct forward_step step = {.sequences = &sequence, .sequence_count = 1};
    struct forward_result result;
    forward_submit(run->forward, &step);
    TRY(forward_collect(run->forward, &result, err));
    uint32_t vocab_size = run->model->weights.description.vocab_size;
    for (uint32_t row = 0; row < count; row++) {
        size_t next = (size_t)first + row + 1;
        if (next < run->opening_count)
            continue;
        const float *logits = result.values + (size_t)row * result.stride;
        bool finite = false;
        float max = logits_max(logits, vocab_size, &finite);
        if (!finite)
            return error_set(err, STATUS_INTERNAL,
                             "the model's logits are not finite in window %zu",
                             run->window_count + 1);
        float sum = logits_exp_sum(logits, vocab_size, max, 1, NULL);
        run->loss += exact_log(sum) + max - logits[run->window.data[next]];
        run->scored_count++;
    }
    return STATUS_OK;
}

static enum status score_windows(struct evaluation *run, uint32_t context,
                                 struct progress *progress, struct error *err)
{
    size_t stride = context - run->opening_count;
    for (size_t start = 0; start < run->text.count; start += stride) {
        run->window.count = run->opening_count;
        if (!token_ids_append(&run->window, run->text.data + start,
                              MIN_OF(stride, run->text.count - start)))
            return error_no_memory(err);
        uint32_t fed_count = (uint32_t)run->window.count - 1;
        for (uint32_t first = 0; first < fed_count; first += STEP_TOKENS) {
            TRY(score_step(run, first, MIN_OF(STEP_TOKENS, fed_count - first), err));
            progress_update(progress, start + first);
        }
        run->window_count++;
    }
    return STATUS_OK;
}

static void print_result(const struct evaluation *run, const struct arguments *args)
{
    double mean_loss = run->loss / (double)run->scored_count;
    double perplexity = exact_exp(MIN_OF(mean_loss, MAX_MEAN_LOSS));
    if (args->json)
        printf("{\"perplexity\": %.17g, \"mean_loss\": %.17g, \"tokens\": %zu, "
               "\"scored_tokens\": %zu, \"windows\": %zu, \"context\": %u}\n",
               perplexity, mean_loss, run->text.count, run->scored_count, run->window_count,
               args->context);
    else
        printf("perplexity %.4f over %zu tokens, with a context of %u\n", perplexity,
               run->scored_count, args->context);
}

static enum status evaluate(struct evaluation *run, struct arguments *args, struct error *err)
{
    struct path folder;
    TRY(hub_resolve(&(struct hub_request){.model = args->model, .files = HUB_FILES_ALL}, &folder,
                    err));
    TRY(prepare_text(run, folder.text, args, err));
    TRY(prepare_model(run, folder.text, args, err));
    struct progress progress;
    progress_start(&progress, "scoring", run->text.count, "tokens");
    enum status status = score_windows(run, args->context, &progress, err);
    progress_finish(&progress);
    TRY(model_verify(run->model, err)); /* First: damaged weights would explain any failure. */
    TRY(status);
    print_result(run, args);
    return STATUS_OK;
}

enum status command_perplexity(struct invocation *call, struct error *err)
{
    struct arguments args = {0};
    const struct option_spec options[] = {
        MODEL_ARGUMENT(&args.model),
        {"FILE", .help = "the text to score, or - for standard input", .text = &args.file},
        {"context", "N", "tokens in each window (default: 512, or the model's limit if lower)",
         .integer = &args.context, .min = 2},
        {"json", .help = "print one JSON object", .flag = &args.json},
        WEIGHT_OPTIONS(&args.weights),
        DEVICE_OPTIONS(&args.device),
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));
    TRY(device_options_resolve(call, &args.device, err));

    struct evaluation run = {0};
    enum status status = evaluate(&run, &args, err);
    forward_destroy(run.forward);
    backend_destroy(run.backend);
    model_close(run.model);
    tokenizer_destroy(run.tokenizer);
    token_ids_free(&run.text);
    token_ids_free(&run.window);
    free(run.blocks);
    return status;
}
