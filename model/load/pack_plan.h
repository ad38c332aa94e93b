/* pack_plan.h: matches a checkpoint's tensors to a model's config, and places each in the pack. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "model/load/checkpoint.h"
#include "model/load/model.h"
#include "model/quantise/input_moments.h"

/* A matrix or a vector of the pack, and where its values come from. */
struct pack_entry {
    const struct stored_tensor *source;
    uint32_t first_row; /* In the source, which may hold several entries. */
    uint32_t rows;      /* A vector's length. */
    uint32_t columns;
    uint32_t skipped_rows; /* Of the whole matrix or vector, before those of the share. */
    bool transposed;       /* The source, or each run of it, is [columns, rows]. */
    /* Unless 0, rows come in runs of this many, one from every run_stride rows of the source.
     * first_row then counts from the start of each. */
    uint32_t run_rows, run_stride;
    bool interleaved; /* Each run takes its even rows, then its odd ones. */
    float divisor;    /* Of a vector's values; 0 for none. */
    enum layout layout;
    struct matrix_place place;          /* Of a matrix, as are the next three. */
    bool searched;                      /* It is rounded by rounding_pack_tile(), */
    const struct input_moments *inputs; /* with these, */
    /* or else with the weight and the bias of the norm before it. Any of them may be NULL. */
    const struct stored_tensor *input_norm[2];
    uint64_t offset_bytes, size_bytes;
    struct packed_matrix *matrix; /* What to point at the packed bytes; two of these are NULL. */
    const float **vector;
    const uint32_t **column_order; /* Packed like a vector, after its matrix. */
};

/* Whether a matrix takes its source's quantised weights as they are. */
static inline bool pack_entry_is_copied(const struct pack_entry *entry)
{
    return entry->source->pack_rows != NULL && entry->layout == entry->source->layout &&
           !entry->transposed;
}

/* It borrows the checkpoint and the model. */
struct pack_plan {
    struct pack_entry *entries; /* Back to back, in the order that the forward pass reads them. */
    size_t entry_count;
    uint64_t size_bytes;
    uint64_t whole_size_bytes; /* Without a share. */
    uint64_t checksum;         /* Of the entries' places and shapes. */
    /* With tied embeddings stored twice: the two tensors, which must be equal. Otherwise NULL. */
    const struct stored_tensor *tied_pair[2];
    struct range tied_rows; /* Those that the share has. */
};

/* Fails unless the checkpoint has exactly the tensors, shapes and types that model->config calls
 * for, whatever share the options name. Release the plan with pack_plan_free(), after a failure
 * too. It allocates model->experts. */
enum status pack_plan_make(struct pack_plan *plan, const struct checkpoint *checkpoint,
                           const struct model_options *options, struct model *model,
                           struct error *err);
/* Likewise for one expert, which the model has. The options name no share. */
enum status pack_plan_make_expert(struct pack_plan *plan, const struct checkpoint *checkpoint,
                                  const struct model_options *options,
                                  const struct model_config *config, struct expert_id id,
                                  struct expert_weights *weights, struct error *err);
void pack_plan_free(struct pack_plan *plan);

/* Whether a pack's column orders name only columns that exist. Kernels index by them, so damage
 * there cannot wait for the checksum. */
bool pack_plan_orders_fit(const struct pack_plan *plan, const uint8_t *data);

/* Points the planned weights into a pack that was written by this plan. */
void pack_plan_bind(const struct pack_plan *plan, const uint8_t *data);
