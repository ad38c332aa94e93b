/* matrix_role.h: what a weight matrix is for. With its layer, that decides its layout. */
#pragma once

enum matrix_role {
    ROLE_QUERY, /* These seven are numbered as enum layer_linear. */
    ROLE_KEY,
    ROLE_VALUE,
    ROLE_ATTENTION_OUT,
    ROLE_GATE, /* Of a dense MLP, or of a layer's shared experts. */
    ROLE_UP,
    ROLE_DOWN,
    ROLE_EXPERT_GATE, /* Of all the routed experts of a layer, in the order of enum expert_matrix.
                       */
    ROLE_EXPERT_UP,
    ROLE_EXPERT_DOWN,
    ROLE_ROUTER,
    ROLE_QUERY_DOWN, /* Of latent attention, whose ROLE_QUERY is the last matrix of the queries. */
    ROLE_KV_DOWN,
    ROLE_KEY_UP,
    ROLE_VALUE_UP,
    ROLE_EMBEDDING, /* These three count as of layer 0. A tied embedding is ROLE_OUTPUT. */
    ROLE_POSITIONS,
    ROLE_OUTPUT,
    MATRIX_ROLE_COUNT,
};
