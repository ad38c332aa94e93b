/* reference_sampler.h: sampling as the manual states it: sort everything, score everything. */
#pragma once

#include "engine/sampler.h"

struct ranked {
    float logit;
    uint32_t token;
};

/* All tokens, best first. The caller frees the result. */
struct ranked *reference_rank(const float *logits, uint32_t count);

uint32_t reference_pick(const float *logits, uint32_t count, const struct sampling_params *params,
                        const struct token_history *history);
