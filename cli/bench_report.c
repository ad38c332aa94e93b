/* bench_report.c: the table and the JSON of `shoal bench`. */
#include "cli/bench_report.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int compare_doubles(const void *left, const void *right)
{
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

void bench_print_heading(const struct backend *backend, const struct bench_model *model)
{
    printf("%s weights on %s", model->type, backend->description);
    if (model->weights->description.kv_type != KV_F16)
        printf(", with %s KV", kv_type_names[model->weights->description.kv_type]);
    printf("\n\n");
    printf("%-8s %7s %6s %6s %10s %10s %10s %7s %7s\n", "case", "streams", "depth", "tokens",
           "tokens/s", "lowest", "highest", "GB/s", "GOP/s");
}

void bench_print_row(const struct bench_result *result)
{
    const uint32_t count = result->repetitions;
    assert(count > 0);
    double sorted[BENCH_MAX_REPETITIONS];
    memcpy(sorted, result->tokens_per_s, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, compare_doubles);
    const double median = (sorted[(count - 1) / 2] + sorted[count / 2]) / 2;
    const double operations = result->work.matmul_operations + result->work.attention_operations;
    const struct bench_case *bench_case = result->bench_case;
    printf("%-8s %7u %6u %6u %10.1f %10.1f %10.1f %7.1f %7.1f\n", bench_case->name,
           bench_case->streams, bench_case->depth, bench_case->tokens, median, sorted[0],
           sorted[count - 1], median * result->work.bytes / 1e9, median * operations / 1e9);
}

void bench_print_json(const struct backend *backend, const struct bench_model *model,
                      const struct bench_result *result)
{
    const struct bench_case *bench_case = result->bench_case;
    printf("{\"case\": \"%s\", \"backend\": \"%s\", \"type\": \"%s\", \"streams\": %u, "
           "\"depth\": %u, \"tokens\": %u, ",
           bench_case->name, backend->description, model->type, bench_case->streams,
           bench_case->depth, bench_case->tokens);
    printf("\"kv_type\": \"%s\", ", kv_type_names[model->weights->description.kv_type]);
    printf("\"bytes_per_token\": %.1f, \"matmul_operations_per_token\": %.1f, "
           "\"attention_operations_per_token\": %.1f, \"tokens_per_s\": [",
           result->work.bytes, result->work.matmul_operations, result->work.attention_operations);
    for (uint32_t i = 0; i < result->repetitions; i++)
        printf("%s%.6g", i > 0 ? ", " : "", result->tokens_per_s[i]);
    printf("]}\n");
}
