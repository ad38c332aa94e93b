/* sampler.h: picks a token from a row of logits. It keeps nothing between calls: the result follows
 * from the logits, the parameters and the tokens so far, on any host. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/sampling.h"

struct sampler; /* Opaque scratch memory; one thread at a time. Only creation allocates. */

struct token_history {
    const uint32_t *tokens; /* The prompt, then the output. */
    uint32_t prompt_count;
    uint32_t count; /* Also the position that keys the noise. */
};

struct sampler *sampler_create(uint32_t vocab_size); /* NULL when memory runs out. */
void sampler_destroy(struct sampler *sampler);       /* NULL is fine. */

/* params are valid. Returns false if a logit is not finite, before or after penalties. */
bool sampler_pick(struct sampler *sampler, const float *logits,
                  const struct sampling_params *params, const struct token_history *history,
                  uint32_t *token);

/* logits are finite. */
void sampler_logprobs(struct sampler *sampler, const float *logits, uint32_t token,
                      uint32_t top_count, struct logprobs *out);
