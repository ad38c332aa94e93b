/* corpus_windows.c: our windows, and llama-perplexity's. */
#include "cli/corpus_windows.h"

#include "base/macros.h"

enum status windows_plan(const struct corpus *corpus, const char *name, enum scoring scoring,
                         uint32_t context, struct windows *out, struct error *err)
{
    size_t opening_count = corpus->opening.count, total = opening_count + corpus->text.count;
    bool halves = scoring == SCORING_LLAMA_CPP;
    size_t first_scored = MAX_OF(opening_count, halves ? context / 2 + 1 : 1);
    if (context <= first_scored)
        return error_set(err, STATUS_OUT_OF_RANGE, "a context of %u leaves no token to predict",
                         context);
    if (halves && total < context)
        return error_set(err, STATUS_INVALID,
                         "%s is too short: its %zu tokens do not fill a window; lower --context",
                         name, total);
    if (total <= first_scored)
        return error_set(err, STATUS_INVALID, "%s is too short: it has no token to predict", name);
    *out = (struct windows){
        .corpus = corpus,
        .scoring = scoring,
        .context = context,
        .count = halves ? total / context : DIV_UP(corpus->text.count, context - opening_count),
        .longest = (uint32_t)MIN_OF(context, total),
        .first_scored = (uint32_t)first_scored,
    };
    return STATUS_OK;
}

enum status windows_take(const struct windows *windows, size_t index, struct token_ids *tokens,
                         struct error *err)
{
    const struct token_ids *opening = &windows->corpus->opening, *text = &windows->corpus->text;
    size_t room = windows->context - opening->count;
    /* llama-perplexity writes BOS over each window's first token, which is then never read. */
    size_t start = index * (windows->scoring == SCORING_LLAMA_CPP ? windows->context : room);
    tokens->count = 0;
    if ((opening->count > 0 && !token_ids_append(tokens, opening->data, opening->count)) ||
        !token_ids_append(tokens, text->data + start, MIN_OF(room, text->count - start)))
        return error_no_memory(err);
    return STATUS_OK;
}
