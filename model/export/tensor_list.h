/* tensor_list.h: the tensors of a model's GGUF file, and the entries of its plan that fill each. */
#pragma once

#include "model/load/gguf/ggml_type.h"
#include "model/load/gguf/names.h"
#include "model/load/pack_plan.h"

/* Where an entry's rows go in a tensor: in runs, one for every run_stride rows. A vector's rows are
 * its values. */
struct tensor_part {
    const struct pack_entry *entry;
    uint32_t tensor; /* Its index. */
    uint32_t first_row, run_rows, run_stride;
    bool interleaved; /* A run's first half goes to its even rows, and the rest to the odd ones. */
};

struct listed_tensor {
    struct gguf_tensor_name name;
    const struct ggml_type *type;
    uint32_t stack, rows, columns; /* A vector has no columns, and a single matrix no stack. */
    uint64_t offset_bytes;         /* From the start of the data; for whoever lays the file out. */
    /* Once written: the sums of the squares of its source's values, and of their errors. */
    double squared_values, squared_errors;
};

/* Starts as {0}. */
struct tensor_list {
    struct listed_tensor *tensors; /* In the order of the forward pass. */
    uint32_t tensor_count;
    struct tensor_part *parts; /* In the order of their tensors. */
    size_t part_count;
    /* Unless the count is 0, the values of the first tensor, which has no parts. */
    float rope_divisors[MAX_HEAD_DIM / 2];
    uint32_t rope_divisor_count;
};

/* Takes the plan of a whole model, made with quant.for_gguf, and borrows it. Release the list with
 * tensor_list_free(), after a failure too. */
enum status tensor_list_make(struct tensor_list *list, const struct pack_plan *plan,
                             const struct model *model, struct error *err);
void tensor_list_free(struct tensor_list *list);

static inline uint64_t listed_tensor_values(const struct listed_tensor *tensor)
{
    return (uint64_t)(tensor->stack != 0 ? tensor->stack : 1) * tensor->rows *
           (tensor->columns != 0 ? tensor->columns : 1);
}

static inline uint64_t listed_tensor_bytes(const struct listed_tensor *tensor)
{
    return ggml_bytes(tensor->type, listed_tensor_values(tensor));
}

/* The tensor's row for a row of the part's entry. */
static inline uint64_t tensor_part_row(const struct tensor_part *part, uint32_t row)
{
    const uint32_t place = row % part->run_rows, half = part->run_rows / 2;
    return part->first_row + (uint64_t)(row / part->run_rows) * part->run_stride +
           (part->interleaved ? place % half * 2 + place / half : place);
}
