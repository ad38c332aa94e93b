/* collective.h: how the ranks of a tensor-parallel group exchange activations. */
#pragma once

#include "kernels/backend.h"

/* One rank's end of a group. Whoever owns the transport implements it. */
struct collective {
    /* Queued like a backend operation. columns[rank] are those that each rank computed; afterwards
     * every rank holds them all, for the first `rows` rows. */
    enum status (*all_gather)(struct collective *collective, struct activations values,
                              uint32_t rows, const struct range *columns, struct error *err);
};
