/* recipe.h: which layout each matrix gets under --quant, or in `shoal quantize`. Any thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/layout.h"
#include "model/quantise/matrix_place.h"

enum recipe {
    RECIPE_F32,
    RECIPE_F16,
    RECIPE_BF16,
    RECIPE_Q8_0,
    RECIPE_Q6_K,
    RECIPE_Q5_K_M,
    RECIPE_Q4_K_M,
    RECIPE_Q4_0,
    RECIPE_Q3_K_M,
    RECIPE_Q2_K,
    RECIPE_COUNT
};

extern const char *const recipe_names[RECIPE_COUNT + 1]; /* Ends with NULL. */

/* Ignores letter case. The error lists the names. */
enum status recipe_parse(const char *name, enum recipe *out, struct error *err);

struct calibration;
struct overrides;

/* How a model's matrices are converted. It borrows what it points to. */
struct quantisation {
    enum recipe recipe;
    const struct overrides *overrides;     /* May be NULL. */
    const struct calibration *calibration; /* May be NULL. */
    bool for_gguf;                         /* Only layouts and widths that GGUF can store. */
};

/* Whether scales are searched for. They are not under a float recipe, or under q8_0 or q4_0, with
 * neither overrides nor calibration: each block's scale then comes from its largest weight. */
bool quantisation_searches(const struct quantisation *quant);

/* The layout that most matrices get. */
enum layout recipe_main_layout(enum recipe recipe);

/* For a matrix of that many inputs, unless matrix_stays_float(). A gate and its up matrix get one
 * layout, as do all of a layer's experts. */
enum layout quantisation_layout(const struct quantisation *quant, struct model_traits model,
                                struct matrix_place place, uint32_t columns);

/* The same for a matrix that is stored in that layout. One that is quantised already stays as it is
 * unless rounding it again would save space. */
enum layout quantisation_layout_from(const struct quantisation *quant, struct model_traits model,
                                     struct matrix_place place, uint32_t columns,
                                     enum layout stored);
