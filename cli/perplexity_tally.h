/* perplexity_tally.h: sums up a model's predictions, and how far they are from a base model's.
 * Its size does not depend on how many there are. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

struct tally; /* Opaque; one thread at a time. */

struct tally_figures {
    size_t count;
    double mean_loss, perplexity; /* Losses and divergences are in nats. */
    /* The rest need a base. The divergence is KL(base || model). */
    double base_perplexity;
    double divergence, divergence_error; /* The mean, and its standard error. */
    double divergence_p99;               /* At most 0.4% too high. */
    double divergence_max;
    double top_agreement; /* The share of predictions with the same likeliest token. */
};

enum status tally_create(uint32_t vocab_size, struct tally **out, struct error *err);
void tally_destroy(struct tally *tally); /* NULL is fine. */

/* Adds one prediction of `token`. base_logits is always NULL, or never. Fails if a logit is not
 * finite. */
enum status tally_add(struct tally *tally, const float *logits, const float *base_logits,
                      uint32_t token, struct error *err);

struct tally_figures tally_figures(const struct tally *tally); /* After at least one. */
