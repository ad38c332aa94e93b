/* sampling.c: checks sampling parameters. */
#include "engine/sampling.h"

struct sampling_params sampling_defaults(void)
{
    return (struct sampling_params){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
}

static enum status check_range(const char *field, float value, float least, float most,
                               struct error *err)
{
    if (value >= least && value <= most) /* False for NaN. */
        return STATUS_OK;
    return error_set(err, STATUS_INVALID, "%s is %.7g; it must be from %g to %g", field, value,
                     least, most);
}

static enum status check_biases(const struct sampling_params *params, uint32_t vocab_size,
                                struct error *err)
{
    if (params->bias_count > SAMPLING_MAX_BIASES)
        return error_set(err, STATUS_INVALID, "logit_bias has %u entries; the limit is %d",
                         params->bias_count, SAMPLING_MAX_BIASES);
    for (uint32_t i = 0; i < params->bias_count; i++) {
        const struct logit_bias *entry = &params->biases[i];
        if (entry->token >= vocab_size)
            return error_set(err, STATUS_INVALID,
                             "logit_bias names token %u; ids must be from 0 to %u", entry->token,
                             vocab_size - 1);
        if (check_range("logit_bias", entry->bias, -SAMPLING_MAX_BIAS, SAMPLING_MAX_BIAS, err) !=
            STATUS_OK)
            return error_prefix(err, "token %u", entry->token);
        for (uint32_t earlier = 0; earlier < i; earlier++)
            if (params->biases[earlier].token == entry->token)
                return error_set(err, STATUS_INVALID,
                                 "logit_bias names token %u twice; give it one bias", entry->token);
    }
    return STATUS_OK;
}

enum status sampling_validate(const struct sampling_params *params, uint32_t vocab_size,
                              struct error *err)
{
    const float repetition = SAMPLING_MAX_REPETITION_PENALTY;
    const float additive = SAMPLING_MAX_ADDITIVE_PENALTY;
    TRY(check_range("temperature", params->temperature, 0, SAMPLING_MAX_TEMPERATURE, err));
    TRY(check_range("top_p", params->top_p, 0, 1, err));
    TRY(check_range("min_p", params->min_p, 0, 1, err));
    TRY(check_range("repetition_penalty", params->repetition_penalty, 1 / repetition, repetition,
                    err));
    TRY(check_range("presence_penalty", params->presence_penalty, -additive, additive, err));
    TRY(check_range("frequency_penalty", params->frequency_penalty, -additive, additive, err));
    if (params->top_logprobs > SAMPLING_MAX_TOP_LOGPROBS)
        return error_set(err, STATUS_INVALID, "top_logprobs is %u; it must be from 0 to %d",
                         params->top_logprobs, SAMPLING_MAX_TOP_LOGPROBS);
    return check_biases(params, vocab_size, err);
}
