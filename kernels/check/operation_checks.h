/* operation_checks.h: checks each operation of a GPU's backend, through backend.h alone.
 *
 * Inputs are drawn from the seed, and outputs are poisoned first. A result must lie within the
 * rounding of a float64 reference, have the same bits in every batch, and leave all other memory
 * alone. A wrong one gives STATUS_INTERNAL, with the shape and the first wrong element. */
#pragma once

#include "kernels/backend.h"

enum check_size {
    CHECK_SMALL, /* Every kernel and its edges, in few enough threads to simulate or sanitize. */
    CHECK_LARGE, /* The widths of an 8B model, and long contexts. */
};

/* Starts zeroed but for the first four. The checks add to the rest. */
struct check_run {
    struct backend *backend;
    enum check_size size;
    uint64_t random;
    /* Unless 0, a check of a layout runs only one case, which successive turns take in rotation. */
    uint32_t turn;
    uint64_t digest;    /* Of every result. */
    double worst_share; /* The largest error, as a share of its tolerance. */
};

/* Its name, with any parameters that it was given. */
struct layout_text {
    char text[48];
};

struct layout_text layout_text(enum layout layout);

enum status check_embed(struct check_run *run, enum layout layout, struct error *err);
enum status check_gather(struct check_run *run, struct error *err);
enum status check_matmul(struct check_run *run, enum layout layout, struct error *err);
/* And kv_write(). */
enum status check_attention(struct check_run *run, enum kv_type type, struct error *err);
enum status check_head_matmul(struct check_run *run, struct error *err);
/* And latent_write(). */
enum status check_latent_attention(struct check_run *run, enum kv_type type, struct error *err);
enum status check_normalise(struct check_run *run, struct error *err);
enum status check_route(struct check_run *run, struct error *err);
/* And group_routes(). */
enum status check_expert_matmul(struct check_run *run, enum layout layout, struct error *err);
enum status check_combine(struct check_run *run, struct error *err);

/* Bit for bit against the scalar CPU backend, and with it the feeding of tokens to embed(). */
enum status check_sampling(struct check_run *run, struct error *err);
