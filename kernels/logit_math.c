/* logit_math.c: lends the CPU kernels' row passes to code outside a backend. */
#include "kernels/logit_math.h"

#include "kernels/cpu/kernels.h"

float logits_max(const float *logits, uint32_t count, bool *finite)
{
    return cpu_kernels_for(ISA_AUTO)->max(logits, count, finite);
}

uint32_t logits_find(const float *logits, uint32_t start, uint32_t count, float threshold)
{
    return cpu_kernels_for(ISA_AUTO)->find(logits, start, count, threshold);
}

float logits_exp_sum(const float *logits, uint32_t count, float max, float scale, float *out)
{
    return cpu_kernels_for(ISA_AUTO)->exp_sum(logits, count, max, scale, out);
}
