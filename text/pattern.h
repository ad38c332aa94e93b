/* pattern.h: finds a string or a regular expression in valid UTF-8. */
#pragma once

#include "base/error.h"
#include "text/span.h"

enum {
    PATTERN_MAX_BYTES = 1 << 16
};

struct pattern; /* Opaque; any number of threads may search with it. */

/* Working memory that one thread reuses between searches. Starts as {0}. */
struct pattern_scratch {
    struct pcre2_real_match_data_8 *match;
    struct pcre2_real_match_context_8 *context;
    struct pcre2_real_jit_stack_8 *stack;
};

/* Start it as {.text = ..., .scratch = ...}; pattern_next() keeps the rest. */
struct pattern_search {
    struct span text;
    struct pattern_scratch *scratch;
    bool found;
    size_t start, end;
};

/* An expression is in Oniguruma's dialect. Fails with STATUS_INVALID or STATUS_UNSUPPORTED,
 * quoting it. The caller releases *out with pattern_destroy(). */
enum status pattern_create(struct span source, bool is_regex, struct pattern **out,
                           struct error *err);
void pattern_destroy(struct pattern *pattern); /* NULL is fine. */

const char *pattern_expression(const struct pattern *pattern); /* As given; NULL for a string. */

/* Moves to the next match, or clears search->found, which ends the search. An empty match right
 * after another match is skipped. STATUS_EXHAUSTED if an expression backtracks past its limits. */
enum status pattern_next(const struct pattern *pattern, struct pattern_search *search,
                         struct error *err);

void pattern_scratch_free(struct pattern_scratch *scratch);
