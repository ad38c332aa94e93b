/* generation.c: orders a request's tokens, decodes them, cuts them at the stop, and meters credit.
 */
#include "coordinator/generation.h"

#include "base/macros.h"

enum {
    CREDIT_STEP_TOKENS = GENERATION_WINDOW_TOKENS / 4
};

enum status generation_init(struct generation *generation, struct request_record *record,
                            const struct tokenizer *tokenizer, bool streamed, struct error *err)
{
    *generation = (struct generation){.record = record, .streamed = streamed};
    struct text_stream_options options = {
        .stops = record->stops,
        .stop_count = record->stop_count,
        .prompt_ids = record->prompt.data,
        .prompt_count = record->prompt.count,
        .skip_special = true,
    };
    return text_stream_create(tokenizer, &options, &generation->decoder, err);
}

void generation_free(struct generation *generation)
{
    text_stream_destroy(generation->decoder);
    bytes_free(&generation->text);
    bytes_free(&generation->logprobs);
}

static uint32_t affordable_limit(const struct generation *generation)
{
    uint32_t max_tokens = generation->record->max_tokens;
    if (!generation->streamed)
        return max_tokens;
    return MIN_OF(max_tokens, generation->taken_tokens + GENERATION_WINDOW_TOKENS);
}

void generation_assign(struct generation *generation)
{
    generation->epoch++;
    generation->position_limit = affordable_limit(generation);
}

bool generation_renew_credit(struct generation *generation)
{
    uint32_t limit = affordable_limit(generation);
    uint32_t gain = limit - generation->position_limit;
    bool is_last = limit == generation->record->max_tokens;
    if (generation->finish != FINISH_REASON_NONE || gain < (is_last ? 1 : CREDIT_STEP_TOKENS))
        return false;
    generation->position_limit = limit;
    return true;
}

static enum status store_token(struct generation *generation, const struct worker_token *token,
                               struct error *err)
{
    struct request_record *record = generation->record;
    if (!token_ids_append(&record->output, &token->id, 1))
        return error_no_memory(err);
    if (record->sampling.logprobs &&
        !bytes_append(&generation->logprobs, &token->logprobs, sizeof token->logprobs))
        return error_no_memory(err);
    if (record->want_digest)
        record->digest = token->digest;
    if (token->position == 0)
        generation->cached_tokens = token->cached_tokens;
    return STATUS_OK;
}

static enum status decode_token(struct generation *generation, const struct worker_token *token,
                                struct error *err)
{
    if (token->finish != FINISH_REASON_STOP)
        TRY(text_stream_push(generation->decoder, token->id, &generation->text, err));
    if (token->finish != FINISH_REASON_NONE)
        TRY(text_stream_flush(generation->decoder, &generation->text, err));
    generation->finish =
        text_stream_stopped(generation->decoder) ? FINISH_REASON_STOP : token->finish;
    return STATUS_OK;
}

enum status generation_accept(struct generation *generation, const struct worker_token *token,
                              struct error *err)
{
    size_t expected = generation->record->output.count;
    if (generation->finish != FINISH_REASON_NONE || token->epoch != generation->epoch ||
        token->position < expected)
        return STATUS_OK;
    if (token->position > expected)
        return error_set(err, STATUS_INTERNAL, "the worker sent position %u where %zu was due",
                         token->position, expected);
    if (token->position >= generation->position_limit)
        return error_set(err, STATUS_INTERNAL, "the worker overran its credit of %u tokens",
                         generation->position_limit);
    generation->worker_finished = token->finish != FINISH_REASON_NONE;
    TRY(store_token(generation, token, err));
    return decode_token(generation, token, err);
}

bool generation_has_chunk(const struct generation *generation)
{
    return generation->record->output.count > generation->taken_tokens &&
           (generation->streamed || generation->finish != FINISH_REASON_NONE);
}

struct generation_chunk generation_take(struct generation *generation)
{
    struct request_record *record = generation->record;
    struct generation_chunk chunk = {
        .position = generation->taken_tokens,
        .token_count = (uint32_t)record->output.count - generation->taken_tokens,
        .ids = record->output.data + generation->taken_tokens,
        .logprobs = (const struct logprobs *)generation->logprobs.data,
        .digest = record->want_digest ? &record->digest : NULL,
        .text = generation->text.data,
        .text_bytes = generation->text.size,
        .finish = generation->finish,
        .prompt_tokens = (uint32_t)record->prompt.count,
        .cached_tokens = generation->cached_tokens,
    };
    generation->taken_tokens += chunk.token_count;
    record->text_bytes_delivered += chunk.text_bytes;
    generation->text.size = 0;
    generation->logprobs.size = 0;
    return chunk;
}
