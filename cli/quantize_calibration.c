/* quantize_calibration.c: see quantize_calibration.h. */
#include "cli/quantize_calibration.h"

#include "base/log.h"
#include "base/macros.h"
#include "cli/corpus_windows.h"

enum {
    CONTEXT = 512
};

static enum status join_windows(const struct calibration_request *request,
                                const struct corpus *corpus, uint32_t context,
                                struct token_ids *tokens, struct error *err)
{
    if (corpus->text.count < CALIBRATION_MIN_TOKENS)
        return error_set(err, STATUS_INVALID,
                         "%s has %zu tokens; it needs at least %d, and does better with thousands",
                         request->file, corpus->text.count, CALIBRATION_MIN_TOKENS);
    if (corpus->text.count > request->max_tokens)
        log_info("calibrating on %u of the text's %zu tokens; --calibration-tokens takes more",
                 request->max_tokens, corpus->text.count);
    struct windows windows;
    TRY(windows_plan(corpus, request->file, SCORING_ALL, context, &windows, err));
    struct token_ids window = {0};
    enum status status = STATUS_OK;
    for (size_t i = 0;
         status == STATUS_OK && i < windows.count && tokens->count < request->max_tokens; i++) {
        status = windows_take(&windows, i, &window, err);
        if (status == STATUS_OK &&
            !token_ids_append(tokens, window.data,
                              MIN_OF(window.count, request->max_tokens - tokens->count)))
            status = error_no_memory(err);
    }
    token_ids_free(&window);
    return status;
}

enum status calibration_read_text(const struct calibration_request *request,
                                  const struct tokenizer *tokenizer,
                                  const struct model_description *model, struct token_ids *tokens,
                                  struct error *err)
{
    struct corpus corpus = {0};
    enum status status = corpus_read(&corpus, (struct corpus_source){.file = request->file},
                                     tokenizer, model->vocab_size, err);
    if (status == STATUS_OK)
        status = join_windows(request, &corpus, MIN_OF(CONTEXT, model->max_context), tokens, err);
    corpus_free(&corpus);
    return status == STATUS_OK ? STATUS_OK : error_prefix(err, "--calibration");
}

enum status calibration_run(const struct calibration_request *request, const char *source,
                            const struct model_options *options, const struct token_ids *tokens,
                            struct calibration **out, struct error *err)
{
    const struct model_options as_stored = {
        .cache_dir = options->cache_dir,
        .cache_limit_bytes = options->cache_limit_bytes,
        .thread_count = options->thread_count,
    };
    struct model *model = NULL;
    TRY(model_open(source, &as_stored, &model, err));
    const struct calibration_options text = {
        .tokens = tokens->data,
        .token_count = tokens->count,
        .context = MIN_OF(CONTEXT, model->config.description.max_context),
        .thread_count = options->thread_count,
        .memory_bytes = request->memory_bytes,
    };
    enum status status = calibration_create(&model->weights, &text, out, err);
    if (status == STATUS_OK)
        status = model_verify(model, err);
    model_close(model);
    return status;
}
