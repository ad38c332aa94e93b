/* attention_reference.c: plain loops, and how far F16 tensor cores may stray from them. */
#include "kernels/check/attention_reference.h"

#include <math.h>
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/kv_rounding.h"
#include "kernels/latent_ops.h"

void reference_position_head(const struct trial_norm *norm, const float *rotation,
                             uint32_t head_dim, const float *in, double *out)
{
    for (uint32_t i = 0; i < head_dim; i++)
        out[i] = in[i];
    reference_normalize(norm, head_dim, out);
    const uint32_t half = head_dim / 2;
    for (uint32_t i = 0; i < half && rotation != NULL; i++) {
        const double x = out[i], y = out[half + i];
        out[i] = x * rotation[i] - y * rotation[half + i];
        out[half + i] = y * rotation[i] + x * rotation[half + i];
    }
}

void reference_store_head(enum kv_type type, const struct trial_norm *norm, const float *rotation,
                          uint32_t head_dim, const float *in, float *out)
{
    if (type == KV_F16) {
        double exact[MAX_LATENT_RANK];
        reference_position_head(norm, rotation, head_dim, in, exact);
        for (uint32_t i = 0; i < head_dim; i++)
            out[i] = (float)exact[i];
        return;
    }
    float head[MAX_LATENT_RANK] = {0};
    memcpy(head, in, head_dim * sizeof *head);
    if (norm->device.kind != NORM_NONE)
        cpu_kernels_scalar.normalize(&(struct norm_args){norm->device.kind, norm->device.epsilon,
                                                         norm->weight, norm->bias, head_dim},
                                     head, head);
    if (rotation != NULL)
        cpu_kernels_scalar.rotate(head, rotation, head_dim / 2);
    kv_round_trip(type, head, head_dim);
    memcpy(out, head, head_dim * sizeof *out);
}

/* Scores here are small, so float64 needs no running maximum.
 *
 * Rounding the query and a key to F16 moves their score, and so that position's weight, by a share
 * in proportion to the root of the score's summed squares. Rounding the weight and the value adds
 * one share more. Positions err independently, and each moves a result by at most twice that. */
double reference_attend(const float *query, uint32_t head_dim, float scale,
                        struct seen_positions seen, double *out)
{
    double total = 0, variance = 0;
    for (uint32_t i = 0; i < head_dim; i++)
        out[i] = 0;
    for (size_t position = 0; position < seen.count; position++) {
        const float *key = seen.keys + position * seen.stride;
        const float *value = seen.values + position * seen.stride;
        double score = 0, squares = 0;
        for (uint32_t i = 0; i < head_dim; i++) {
            const double term = (double)scale * query[i] * key[i];
            score += term;
            squares += term * term;
        }
        const double weight = exp(score);
        total += weight;
        variance += weight * weight * (1 + squares);
        for (uint32_t i = 0; i < head_dim; i++)
            out[i] += weight * value[i];
    }
    for (uint32_t i = 0; i < head_dim; i++)
        out[i] /= total;
    return 4 * F16_ROUNDING * sqrt(variance) / total;
}
