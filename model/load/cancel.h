/* cancel.h: lets the long steps of opening a model give up. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "base/error.h"

/* cancel may be NULL. */
static inline enum status cancel_check(const atomic_bool *cancel, struct error *err)
{
    if (cancel != NULL && atomic_load(cancel))
        return error_set(err, STATUS_CANCELLED, "loading the model was cancelled");
    return STATUS_OK;
}
