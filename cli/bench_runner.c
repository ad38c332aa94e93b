/* bench_runner.c: feeds a case's random tokens to the forward pass. */
#include "cli/bench_runner.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/progress.h"
#include "base/random.h"
#include "model/forward.h"

enum {
    MAX_STEP_ROWS = 512 /* No case's step is larger. */
};

struct bench_runner {
    const struct bench_case *bench_case;
    struct forward *forward;
    uint32_t vocab_size;
    uint32_t stream_blocks;
    uint32_t *blocks;
    uint64_t random_state;
    struct forward_result result; /* Of the latest step. */
    uint32_t tokens[MAX_STEP_ROWS];
    struct forward_sequence sequences[MAX_STEP_ROWS];
};

/* Gives every stream `count` tokens from `position` on. */
static enum status run_step(struct bench_runner *runner, uint32_t position, uint32_t count,
                            struct error *err)
{
    const uint32_t streams = runner->bench_case->streams;
    for (uint32_t row = 0; row < streams * count; row++)
        runner->tokens[row] = random_below(&runner->random_state, runner->vocab_size);
    for (uint32_t stream = 0; stream < streams; stream++)
        runner->sequences[stream] = (struct forward_sequence){
            .tokens = runner->tokens + stream * count,
            .token_count = count,
            .first_position = position,
            .logit_count = 1,
            .blocks = runner->blocks + stream * runner->stream_blocks,
        };
    const struct forward_step step = {.sequences = runner->sequences, .sequence_count = streams};
    forward_submit(runner->forward, &step);
    return forward_collect(runner->forward, &runner->result, err);
}

static enum status prefill_depth(struct bench_runner *runner, struct error *err)
{
    const uint32_t depth = runner->bench_case->depth;
    const uint32_t chunk = MAX_STEP_ROWS / runner->bench_case->streams;
    struct progress progress;
    progress_start(&progress, "prefilling the context", depth, "tokens");
    enum status status = STATUS_OK;
    for (uint32_t position = 0; position < depth && status == STATUS_OK; position += chunk) {
        status = run_step(runner, position, MIN_OF(chunk, depth - position), err);
        progress_update(&progress, MIN_OF(position + chunk, depth));
    }
    progress_finish(&progress);
    return status;
}

static enum status prepare(struct bench_runner *runner, struct backend *backend,
                           const struct model_weights *weights, struct error *err)
{
    const struct bench_case *bench_case = runner->bench_case;
    const struct forward_options options = {
        .max_rows = MAX_STEP_ROWS,
        .max_logit_rows = bench_case->streams,
        .kv_block_count = bench_case->streams * runner->stream_blocks,
    };
    runner->blocks = calloc(options.kv_block_count, sizeof *runner->blocks);
    if (runner->blocks == NULL)
        return error_no_memory(err);
    for (uint32_t block = 0; block < options.kv_block_count; block++)
        runner->blocks[block] = block;
    TRY(forward_create(backend, weights, &options, &runner->forward, err));
    TRY(prefill_depth(runner, err));
    return run_step(runner, bench_case->depth, bench_case->step_tokens, err);
}

enum status bench_runner_create(struct backend *backend, const struct model_weights *weights,
                                const struct bench_case *bench_case, struct bench_runner **out,
                                struct error *err)
{
    const uint32_t length = bench_case->depth + bench_case->tokens;
    if (length > weights->description.max_context)
        return error_set(err, STATUS_OUT_OF_RANGE,
                         "the %s case needs a context of %u tokens, and this model has %u",
                         bench_case->name, length, weights->description.max_context);
    struct bench_runner *runner = calloc(1, sizeof *runner);
    if (runner == NULL)
        return error_no_memory(err);
    runner->bench_case = bench_case;
    runner->vocab_size = weights->description.vocab_size;
    runner->stream_blocks = DIV_UP(length, KV_BLOCK_TOKENS);
    const enum status status = prepare(runner, backend, weights, err);
    if (status != STATUS_OK) {
        bench_runner_destroy(runner);
        return status;
    }
    *out = runner;
    return STATUS_OK;
}

void bench_runner_destroy(struct bench_runner *runner)
{
    if (runner == NULL)
        return;
    forward_destroy(runner->forward);
    free(runner->blocks);
    free(runner);
}

enum status bench_runner_time(struct bench_runner *runner, double *tokens_per_s, struct error *err)
{
    const struct bench_case *bench_case = runner->bench_case;
    const uint64_t start_ns = clock_now_ns();
    for (uint32_t done = 0; done < bench_case->tokens; done += bench_case->step_tokens)
        TRY(run_step(runner, bench_case->depth + done, bench_case->step_tokens, err));
    const double seconds = (double)(clock_now_ns() - start_ns) / 1e9;
    if (!isfinite(runner->result.values[0]))
        return error_set(err, STATUS_INTERNAL,
                         "the model's logits are not finite, so its timing would mislead");
    *tokens_per_s = (double)bench_case->streams * bench_case->tokens / seconds;
    return STATUS_OK;
}
