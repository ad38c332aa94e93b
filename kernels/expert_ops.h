/* expert_ops.h: a backend's operations for a mixture of experts.
 *
 * A route takes one token to one expert. Its result depends on that token and that expert alone,
 * never on the other routes, so any worker of the numerics class computes the same bits. */
#pragma once

#include "kernels/backend.h"

enum {
    MAX_EXPERTS = 1024, /* Of a layer. */
    MAX_TOP_K = 32,
};

enum gating_kind {
    GATING_SOFTMAX, /* Over all experts. */
    GATING_SIGMOID,
};

/* Experts are chosen by score plus bias, and ties go to the lowest id. Weights are the scores. */
struct gating {
    enum gating_kind kind;
    uint32_t expert_count;
    uint32_t top_k;
    /* Unless 0, experts form this many equal runs, and only those of the `top_groups` runs whose
     * two best have the highest sum may be chosen. */
    uint32_t group_count, top_groups;
    bool normalise; /* Divides the weights by their sum. */
    float scale;    /* Then multiplies them. */
};

struct expert_route {
    uint32_t row; /* The token's. */
    uint32_t expert;
    float weight;
};

/* Gives each row top_k routes, by ascending expert. A row whose logits are not finite gets distinct
 * experts all the same, with weights that are NaN. */
struct route_op {
    struct activations logits;
    uint32_t rows;
    struct gating gating;
    struct buffer *bias; /* May be NULL. */
    struct buffer *routes;
};

enum expert_matrix {
    EXPERT_GATE,
    EXPERT_UP,
    EXPERT_DOWN,
    EXPERT_MATRIX_COUNT,
};

/* The experts of a layer that are present have the same rows, and one layout for each of their
 * three matrices. Any matrix may have a column order of its own. */
struct device_expert {
    struct matrix matrices[EXPERT_MATRIX_COUNT]; /* Their buffers are NULL where it is absent. */
};

/* Writes row i of `out` for each route i of the last group_routes(), and reads only the weights of
 * those routes' experts, which are present.
 *
 *     expanding   out[i] = activation(gate * in[routes[i].row]) * (up * in[routes[i].row])
 *     otherwise   out[i] = down * in[i] */
struct expert_matmul_op {
    struct activations in, out;
    uint32_t in_rows;
    const struct device_expert *experts; /* Host memory: one for each expert of the layer. */
    struct range columns;                /* Whole tiles, and not empty. */
    bool expanding;
    enum activation activation;
};

/* For each row, sums weight * output over its top_k routes in their order, starting from zero with
 * fused multiply-adds, and then adds that to `out`. */
struct combine_op {
    struct activations outputs, out;
    uint32_t rows;
    uint32_t top_k;
    struct buffer *routes;
    struct buffer
        *places;          /* A uint32_t for each route: its row of `outputs`. NULL for its index. */
    struct range columns; /* Whole tiles. */
};
