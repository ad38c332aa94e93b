/* lane_kernels.c: picks the widest table that this CPU runs. */
#include "model/quantise/lane_kernels.h"

#include "kernels/isa.h"

#ifdef __x86_64__
extern const struct lane_kernels lane_kernels_avx2;
#endif

const struct lane_kernels *lane_kernels_best(void)
{
#ifdef __x86_64__
    if (isa_available(ISA_AVX2))
        return &lane_kernels_avx2;
#endif
    return &lane_kernels_baseline;
}
