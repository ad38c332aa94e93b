/* sampling.h: what a request may ask of the sampler, and what it gets back. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

enum {
    SAMPLING_MAX_TEMPERATURE = 100,
    SAMPLING_MAX_REPETITION_PENALTY = 100, /* The least is its reciprocal. */
    SAMPLING_MAX_ADDITIVE_PENALTY = 2,     /* Presence and frequency, of either sign. */
    SAMPLING_MAX_BIAS = 100,               /* Of either sign. */
    SAMPLING_MAX_BIASES = 1024,
    SAMPLING_MAX_TOP_LOGPROBS = 20,
};

struct logit_bias {
    uint32_t token;
    float bias;
};

/* Start from sampling_defaults(): for top_p and repetition_penalty, zero is not neutral. */
struct sampling_params {
    float temperature;               /* 0 is greedy. */
    uint32_t top_k;                  /* 0 keeps all. */
    float top_p;                     /* 0 to 1; 1 keeps all, 0 only the best. */
    float min_p;                     /* 0 to 1; 0 keeps all. */
    float repetition_penalty;        /* On tokens of the prompt and the output; 1 is none. */
    float presence_penalty;          /* On tokens of the output. */
    float frequency_penalty;         /* On tokens of the output, once for each use. */
    const struct logit_bias *biases; /* Borrowed. A token may appear once. */
    uint32_t bias_count;
    uint64_t seed;
    uint32_t choice; /* Tells apart several completions that share a seed. */
    bool logprobs;
    uint32_t top_logprobs; /* Above 0, it implies logprobs. */
};

struct token_logprob {
    uint32_t token;
    float logprob;
};

/* Natural logarithms of the model's own probabilities: before bias, penalties and temperature. */
struct logprobs {
    float chosen;
    uint32_t top_count;
    struct token_logprob top[SAMPLING_MAX_TOP_LOGPROBS]; /* Likeliest first. */
};

/* Temperature 1, and nothing else in effect. */
struct sampling_params sampling_defaults(void);

/* Fails with STATUS_INVALID, naming the field and its range. Any thread. */
enum status sampling_validate(const struct sampling_params *params, uint32_t vocab_size,
                              struct error *err);
