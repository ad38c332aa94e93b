/* generated.h: models with seeded random weights, for checks and timings that need no files. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "model/quantise/recipe.h"
#include "model/weights.h"

/* Shape names by index, then NULL. The tiny ones come first: five dense families, and then mixtures
 * of experts. A "-slice" has two of a real model's layers, and a small vocabulary. */
const char *generated_shape_name(uint32_t index);

/* Every matrix gets the layout, but those that are never quantised. With INT4 or INT8 and
 * parameters, the layers' matrices have column orders too. The caller releases *out with
 * generated_destroy(). */
enum status generated_create(const char *name, enum layout layout, uint64_t seed,
                             struct model_weights **out, struct error *err);
/* Each matrix gets the layout that the recipe would give it. */
enum status generated_create_by_recipe(const char *name, enum recipe recipe, uint64_t seed,
                                       struct model_weights **out, struct error *err);
/* As generated_create(), with integer weights widened to F16, for which a CPU does not quantise
 * inputs. */
enum status generated_create_widened(const char *name, enum layout layout, uint64_t seed,
                                     struct model_weights **out, struct error *err);
void generated_destroy(struct model_weights *weights); /* NULL is fine. */
