/* planner.h: the steps that a pack's plan is made of. Private to pack_plan.c and plan_*.c. */
#pragma once

#include "model/load/layout_choice.h"
#include "model/load/pack_plan.h"

enum {
    NAME_BYTES = 160,
};

struct planner {
    struct pack_plan *plan;
    const struct checkpoint *checkpoint;
    const struct model_options *options;
    const struct model_config *config;
    struct model_share share;
    const struct family *family;
    struct family renamed;   /* What `family` points at for a GGUF model. */
    const char *config_name; /* For messages. */
    const char *prefix;
    bool *used;                 /* For each of the checkpoint's tensors; may be NULL. */
    uint64_t matched_overrides; /* A bit for each. */
    /* Of the matrices that --quant finds quantised, in another layout than it would give them. */
    uint32_t kept_count, rounded_again_count;
    struct error *err;
};

struct name {
    char text[NAME_BYTES];
};

/* Without a stack, a matrix; without columns either, a vector. */
struct tensor_shape {
    uint32_t stack, rows, columns;
};

/* Each part is one of our own, so the whole fits. */
__attribute__((format(printf, 1, 2))) struct name name_of(const char *format, ...);

/* Fills all but the plan and `used`. */
enum status planner_start(struct planner *planner, const struct checkpoint *checkpoint,
                          const struct model_options *options, const struct model_config *config,
                          struct error *err);

struct name planner_layer_stem(const struct planner *planner, uint32_t layer); /* Ends in a dot. */
bool planner_has_layer(const struct planner *planner, uint32_t layer);
/* The rows if the share has that layer, and otherwise none. */
struct range planner_rows_in(const struct planner *planner, uint32_t layer, struct range rows);

bool planner_has_tensor(const struct planner *planner, struct name name);

/* Finds a tensor, checks its type and shape, and counts it as used. */
enum status planner_take(struct planner *planner, struct name name, struct tensor_shape shape,
                         const struct stored_tensor **out);

/* Says which matrix an entry with a source is, and so chooses its layout and rounding. */
void planner_place(const struct planner *planner, struct pack_entry *entry,
                   struct matrix_place place);

/* Once a whole model is planned: refuses an override that matched nothing, and warns of matrices
 * that were quantised already. */
enum status planner_review(const struct planner *planner);

/* Adds the `kept` rows, which are whole tiles, of an entry that describes a whole matrix or vector.
 */
void planner_append(struct planner *planner, struct pack_entry entry, struct range kept);

/* These take and add a tensor that is one entry. A matrix's name gets ".weight". */
enum status planner_add_vector(struct planner *planner, struct name name, uint32_t size,
                               struct range kept, const float **vector);
enum status planner_add_matrix(struct planner *planner, struct name stem, struct matrix_place place,
                               uint32_t rows, uint32_t columns, struct range kept,
                               struct packed_matrix *matrix);

/* In plan_latent.c: all of a layer's attention but its output. */
enum status plan_latent_attention(struct planner *planner, uint32_t index,
                                  struct layer_weights *layer);

/* In plan_experts.c: a layer's router, shared experts and, into `experts`, its routed ones; */
enum status plan_expert_layer(struct planner *planner, uint32_t index, struct layer_weights *layer,
                              struct expert_weights *experts);
/* and one routed expert. */
enum status plan_expert(struct planner *planner, struct expert_id id, struct expert_weights *out);
