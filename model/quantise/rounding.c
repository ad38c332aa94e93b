/* rounding.c: see rounding.h. */
#include "model/quantise/rounding.h"

#include <assert.h>
#include <string.h>

#include "kernels/half.h"

bool rounding_searches(enum layout layout)
{
    return layout == LAYOUT_Q8 || layout == LAYOUT_Q4 ||
           (layout >= LAYOUT_Q4_1 && layout <= LAYOUT_IQ4_NL);
}

/* No layout reaches this far, and below it the search's squares are finite. */
static bool are_in_reach(const float *values, size_t count)
{
    uint32_t largest_bits = 0;
    for (size_t i = 0; i < count; i++)
        largest_bits = MAX_OF(largest_bits, float_bits(values[i]) & 0x7fffffffU);
    return largest_bits < float_bits(0x1p30F);
}

bool rounding_pack_tile(const struct rounding_job *job)
{
    if (!rounding_searches(job->layout))
        return layout_pack_tile(job->layout, job->rows, job->row_count, job->columns, job->tile);
    assert(job->row_count >= 1 && job->row_count <= TILE_ROWS);
    assert(job->inputs == NULL || job->inputs->columns == ROUND_UP(job->columns, BLOCK_COLUMNS));
    memset(job->tile, 0, layout_tile_bytes(job->layout, job->columns));
    return are_in_reach(job->rows, (size_t)job->row_count * job->columns) &&
           lane_kernels_best()->round(job);
}
