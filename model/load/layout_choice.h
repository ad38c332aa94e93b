/* layout_choice.h: the layout that a stored matrix is packed in, with or without --quant. */
#pragma once

#include "model/load/family.h"
#include "model/quantise/recipe.h"

/* It borrows all three. */
struct layout_choice {
    const struct model_config *config;
    const struct family *family;
    const struct quantisation *quant; /* NULL keeps every weight's value. */
};

struct model_traits layout_choice_traits(const struct layout_choice *choice);

enum layout layout_choice_of(const struct layout_choice *choice, struct matrix_place place,
                             enum layout stored);
