/* bench_report.h: prints a case's timings on standard output, for people or as JSON. */
#pragma once

#include "cli/bench_case.h"
#include "cli/bench_model.h"
#include "kernels/backend.h"

enum {
    BENCH_MAX_REPETITIONS = 1000
};

struct bench_result {
    const struct bench_case *bench_case;
    struct bench_work work;
    uint32_t repetitions;
    double tokens_per_s[BENCH_MAX_REPETITIONS];
};

void bench_print_heading(const struct backend *backend, const struct bench_model *model);
void bench_print_row(const struct bench_result *result); /* Needs at least one repetition. */

/* One object on one line. */
void bench_print_json(const struct backend *backend, const struct bench_model *model,
                      const struct bench_result *result);
