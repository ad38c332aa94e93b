/* overrides.h: layouts that the user names for some matrices, in place of a recipe's. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/layout.h"
#include "model/quantise/matrix_place.h"

enum {
    MAX_OVERRIDES = 64,
    OVERRIDE_PATTERN_BYTES = 64,
};

/* {0} has none. Where several match a matrix, the last counts. */
struct overrides {
    uint32_t count;
    struct override {
        char pattern[OVERRIDE_PATTERN_BYTES]; /* In lower case. */
        enum layout layout;
    } items[MAX_OVERRIDES];
};

/* Adds "PATTERN=TYPE", or several with commas between them. A pattern is attention, mlp, experts,
 * embedding or output; or a tensor's name in GGUF, such as ffn_down or blk.3.attn_v, which may have
 * a shell's wildcards. Letter case does not matter. */
enum status overrides_add(struct overrides *overrides, const char *text, struct error *err);

/* Bit i is set if items[i] matches. NULL has no overrides. */
uint64_t overrides_matching(const struct overrides *overrides, struct model_traits model,
                            struct matrix_place place);
