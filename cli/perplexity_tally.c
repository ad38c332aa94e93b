/* perplexity_tally.c: running sums, and a histogram for the percentile. */
#include "cli/perplexity_tally.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "kernels/exact_math.h"
#include "kernels/half.h"
#include "kernels/logit_math.h"

enum {
    MAX_MEAN_LOSS = 700, /* Beyond it, the perplexity is no double. */
    /* A divergence's bucket is its exponent and first 8 bits of mantissa, as a float. */
    BUCKET_SHIFT = 15,
    BUCKET_COUNT = 1 << (31 - BUCKET_SHIFT),
};

struct tally {
    uint32_t vocab_size;
    size_t count, agreed_count;
    double loss, base_loss;
    double divergence, squared_divergence, max_divergence;
    uint32_t buckets[BUCKET_COUNT];
    float base_odds[]; /* Scratch: the base's probabilities, before they are normalised. */
};

/* A row of logits, with what turns it into probabilities. */
struct prediction {
    const float *logits;
    float max, sum;
};

enum status tally_create(uint32_t vocab_size, struct tally **out, struct error *err)
{
    struct tally *tally = calloc(1, sizeof *tally + vocab_size * sizeof *tally->base_odds);
    if (tally == NULL)
        return error_no_memory(err);
    tally->vocab_size = vocab_size;
    *out = tally;
    return STATUS_OK;
}

void tally_destroy(struct tally *tally)
{
    free(tally);
}

static bool normalise(struct prediction *prediction, uint32_t vocab_size, float *odds)
{
    bool finite = false;
    prediction->max = logits_max(prediction->logits, vocab_size, &finite);
    if (finite)
        prediction->sum = logits_exp_sum(prediction->logits, vocab_size, prediction->max, 1, odds);
    return finite;
}

static double loss_of(const struct prediction *prediction, uint32_t token)
{
    return exact_log(prediction->sum) + prediction->max - prediction->logits[token];
}

static void compare(struct tally *tally, const struct prediction *model,
                    const struct prediction *base)
{
    double shift = (double)model->max - base->max, weighted = 0;
    for (uint32_t i = 0; i < tally->vocab_size; i++)
        weighted += tally->base_odds[i] * ((double)base->logits[i] - model->logits[i] + shift);
    double divergence = weighted / base->sum + exact_log((double)model->sum / base->sum);
    if (divergence <= 0) /* Rounding may take it just below. */
        divergence = 0;
    tally->divergence += divergence;
    tally->squared_divergence += divergence * divergence;
    tally->max_divergence = MAX_OF(tally->max_divergence, divergence);
    tally->buckets[float_bits((float)divergence) >> BUCKET_SHIFT]++;
    tally->agreed_count += logits_find(model->logits, 0, tally->vocab_size, model->max) ==
                           logits_find(base->logits, 0, tally->vocab_size, base->max);
}

enum status tally_add(struct tally *tally, const float *logits, const float *base_logits,
                      uint32_t token, struct error *err)
{
    struct prediction model = {.logits = logits}, base = {.logits = base_logits};
    if (!normalise(&model, tally->vocab_size, NULL))
        return error_set(err, STATUS_INTERNAL, "the model's logits are not finite");
    if (base_logits != NULL) {
        if (!normalise(&base, tally->vocab_size, tally->base_odds))
            return error_set(err, STATUS_INTERNAL, "the base model's logits are not finite");
        tally->base_loss += loss_of(&base, token);
        compare(tally, &model, &base);
    }
    tally->loss += loss_of(&model, token);
    tally->count++;
    return STATUS_OK;
}

/* The upper edge of the bucket that holds it. */
static double percentile_99(const struct tally *tally)
{
    size_t above = 0;
    uint32_t bucket = BUCKET_COUNT - 1;
    while (bucket > 0 && (above += tally->buckets[bucket]) <= tally->count / 100)
        bucket--;
    double edge = bucket == 0 ? 0 : float_from_bits((bucket + 1) << BUCKET_SHIFT);
    return MIN_OF(edge, tally->max_divergence);
}

struct tally_figures tally_figures(const struct tally *tally)
{
    double count = (double)tally->count, mean = tally->divergence / count;
    double variance = tally->squared_divergence / count - mean * mean;
    return (struct tally_figures){
        .count = tally->count,
        .mean_loss = tally->loss / count,
        .perplexity = exact_exp(MIN_OF(tally->loss / count, MAX_MEAN_LOSS)),
        .base_perplexity = exact_exp(MIN_OF(tally->base_loss / count, MAX_MEAN_LOSS)),
        .divergence = mean,
        .divergence_error = variance > 0 && count > 1 ? sqrt(variance / (count - 1)) : 0,
        .divergence_p99 = percentile_99(tally),
        .divergence_max = tally->max_divergence,
        .top_agreement = (double)tally->agreed_count / count,
    };
}
