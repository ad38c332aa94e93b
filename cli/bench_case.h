/* bench_case.h: the cases that `shoal bench` times, and the work in each. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "model/weights.h"

/* Each of `streams` sequences holds `depth` tokens. Timed, it gains `tokens` more, in steps of
 * step_tokens; the last token of each step gets logits. */
struct bench_case {
    const char *name;
    uint32_t streams;
    uint32_t depth;
    uint32_t tokens;
    uint32_t step_tokens;
};

/* What a timed token cannot avoid, on average. A multiply-add is two operations. */
struct bench_work {
    double bytes; /* Matrices and KV, each read once in a step. */
    double matmul_operations;
    double attention_operations;
};

const struct bench_case *bench_case_at(uint32_t index);     /* NULL past the last. */
const struct bench_case *bench_case_find(const char *name); /* Ignores letter case; may be NULL. */

struct bench_work bench_case_work(const struct bench_case *bench_case,
                                  const struct model_weights *weights);
