/* rope.c: frequencies and angles are rounded to float, as they were when the models were trained.
 */
#include "model/rope.h"

#include <math.h>

#include "kernels/exact_math.h"

static double clamp_to_unit(double x)
{
    return fmin(fmax(x, 0.0), 1.0);
}

/* The pair that turns `turns` times over the original context. */
static double yarn_pair_at(const struct rope_description *rope, uint32_t head_dim, double turns)
{
    return head_dim * exact_log(rope->original_context / (turns * 2 * M_PI)) /
           (2 * exact_log(rope->theta));
}

/* How much of a pair's frequency is slowed by the factor: none for fast pairs, all for slow. */
static double slowed_share(const struct rope_description *rope, uint32_t head_dim, uint32_t pair,
                           double frequency)
{
    if (rope->kind == ROPE_LLAMA3) {
        double turns = rope->original_context * frequency / (2 * M_PI);
        return 1.0 - clamp_to_unit((turns - rope->low_freq_factor) /
                                   (rope->high_freq_factor - rope->low_freq_factor));
    }
    if (rope->kind == ROPE_YARN) {
        double low = yarn_pair_at(rope, head_dim, rope->beta_fast);
        double high = yarn_pair_at(rope, head_dim, rope->beta_slow);
        low = fmax(rope->truncate ? floor(low) : low, 0.0);
        high = fmin(rope->truncate ? ceil(high) : high, head_dim - 1.0);
        return clamp_to_unit((pair - low) / (high == low ? 0.001 : high - low));
    }
    return 1.0;
}

void rope_table_init(struct rope_table *table, const struct rope_description *rope,
                     uint32_t head_dim)
{
    table->pair_count = head_dim / 2;
    table->amplitude = rope->kind == ROPE_YARN ? (float)rope->attention_factor : 1.0F;
    for (uint32_t pair = 0; pair < table->pair_count; pair++) {
        float exponent = (float)(2 * pair) / (float)head_dim;
        double frequency = 1.0F / (float)exact_exp(exponent * exact_log(rope->theta));
        if (rope->kind != ROPE_PLAIN) {
            double share = slowed_share(rope, head_dim, pair, frequency);
            frequency = frequency / rope->factor * share + frequency * (1.0 - share);
        }
        if (rope->has_divisors)
            frequency /= rope->divisors[pair];
        table->frequencies[pair] = (float)frequency;
    }
}

void rope_rotation(const struct rope_table *table, uint32_t position, float *out)
{
    for (uint32_t pair = 0; pair < table->pair_count; pair++) {
        double sine;
        double cosine;
        exact_sincos((float)position * table->frequencies[pair], &sine, &cosine);
        out[pair] = (float)cosine * table->amplitude;
        out[table->pair_count + pair] = (float)sine * table->amplitude;
    }
}
