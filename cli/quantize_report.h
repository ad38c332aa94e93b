/* quantize_report.h: the size and error of a file that `shoal quantize` has written. */
#pragma once

#include "model/export/tensor_list.h"

struct quantize_result {
    const char *path, *type;
    uint64_t file_bytes;
    size_t calibration_tokens; /* 0 without calibration. */
    const struct tensor_list *list;
};

/* Prints it by role and in total, as a table or as one JSON object. */
enum status quantize_report_print(const struct quantize_result *result, bool json,
                                  struct error *err);
