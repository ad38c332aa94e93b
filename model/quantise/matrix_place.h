/* matrix_place.h: which matrix of a model is meant, and what a quantiser knows of that model. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "model/description.h"
#include "model/matrix_role.h"

struct matrix_place {
    enum matrix_role role;
    uint32_t layer;
    uint32_t expert; /* 0 but for routed experts. */
};

struct model_traits {
    const struct model_description *description;
    bool tied_embeddings;
    bool fused_qkv;      /* One tensor holds the query, key and value, which so share a layout. */
    bool fragile_output; /* As in struct family. */
};

/* A small error in a router picks another expert, and the others are also used transposed. */
static inline bool matrix_stays_float(enum matrix_role role)
{
    return role == ROLE_ROUTER || role == ROLE_KEY_UP || role == ROLE_VALUE_UP;
}
