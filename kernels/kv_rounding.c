/* kv_rounding.c: the loops have fixed lengths and no fused steps, so that the compiler makes vector
 * code of them for any CPU. */
#include "kernels/kv_rounding.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/exp_constants.h"
#include "kernels/half.h"

#define UNROLL _Pragma("GCC unroll 32")

enum {
    GROUP = KV_GROUP_ELEMENTS,
    QUADS = GROUP / 4,
};

typedef float quad __attribute__((vector_size(4 * sizeof(float))));

static void mix_piece(float *values, uint32_t size)
{
    for (uint32_t distance = 1; distance < size; distance *= 2) {
        for (uint32_t i = 0; i < size; i++) {
            if ((i & distance) != 0)
                continue;
            const float low = values[i], high = values[i + distance];
            values[i] = low + high;
            values[i + distance] = low - high;
        }
    }
    for (uint32_t i = 0; i < size; i++)
        values[i] *= 1.0F / sqrtf((float)size);
}

/* As mix_piece() of a whole group, in registers. */
static void mix_group(float *values)
{
    quad quads[QUADS];
    UNROLL
    for (size_t i = 0; i < QUADS; i++) {
        quad x;
        memcpy(&x, values + 4 * i, sizeof x);
        x = __builtin_shufflevector(x, x, 1, 0, 3, 2) + x * (quad){1, -1, 1, -1};
        quads[i] = __builtin_shufflevector(x, x, 2, 3, 0, 1) + x * (quad){1, 1, -1, -1};
    }
    UNROLL
    for (size_t stage = 0; stage < 3; stage++) {
        UNROLL
        for (size_t i = 0; i < QUADS; i++) {
            const size_t other = i | (size_t)1 << stage;
            if (other == i)
                continue;
            const quad low = quads[i], high = quads[other];
            quads[i] = low + high;
            quads[other] = low - high;
        }
    }
    UNROLL
    for (size_t i = 0; i < QUADS; i++) {
        const quad x = quads[i] * (1.0F / sqrtf(GROUP));
        memcpy(values + 4 * i, &x, sizeof x);
    }
}

void kv_mix(float *head, uint32_t size)
{
    for (; size >= GROUP; size -= GROUP, head += GROUP)
        mix_group(head);
    for (uint32_t piece = GROUP / 2; size > 0; piece /= 2) {
        if (size < piece)
            continue;
        mix_piece(head, piece);
        head += piece;
        size -= piece;
    }
}

/* Folds the upper half of the products onto the lower until one is left. */
static inline float dot(const float *a, const float *b)
{
    quad sums[QUADS];
    UNROLL
    for (size_t i = 0; i < QUADS; i++) {
        quad x, y;
        memcpy(&x, a + 4 * i, sizeof x);
        memcpy(&y, b + 4 * i, sizeof y);
        sums[i] = x * y;
    }
    const quad sum =
        ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

static inline float clamp(float value, float lowest, float highest)
{
    value = value > lowest ? value : lowest;
    return value < highest ? value : highest;
}

static inline void round_levels(const float *restrict values, float inverse, float lowest,
                                float highest, float *restrict levels)
{
    for (size_t i = 0; i < GROUP; i++)
        levels[i] = clamp((values[i] * inverse + ROUNDING_SHIFT) - ROUNDING_SHIFT, lowest, highest);
}

/* Keeps the levels that point most nearly as the values do. Their scale leaves the error at right
 * angles to the values: least squares would shrink every key, and so the highest scores most. */
static float choose_q4(const float *values, float peak, float *best)
{
    float best_fit = 0.0F, best_dot = 0.0F;
    for (int i = 0; i < KV_Q4_REACHES; i++) {
        float levels[GROUP];
        round_levels(values, -(KV_Q4_FIRST_REACH + (float)i * KV_Q4_REACH_STEP) / peak,
                     -KV_Q4_OFFSET, KV_Q4_OFFSET - 1, levels);
        const float along = dot(values, levels), fit = along * along / dot(levels, levels);
        if (i == 0 || fit > best_fit) {
            best_fit = fit;
            best_dot = along;
            memcpy(best, levels, sizeof levels);
        }
    }
    return dot(values, values) / best_dot;
}

/* The value of the largest magnitude: NaN before all, and the negative one of a tie. */
static float peak_of(const float *values)
{
    uint32_t highest = 0;
    for (size_t i = 0; i < GROUP; i++) {
        const uint32_t bits = float_bits(values[i]), rank = bits << 1 | bits >> 31;
        highest = MAX_OF(highest, rank);
    }
    return float_from_bits(highest >> 1 | highest << 31);
}

void kv_quantise(enum kv_type type, const float *values, struct kv_levels *out)
{
    float peak = peak_of(values);
    if (!isfinite(peak) || fabsf(peak) < KV_SMALLEST) {
        *out = (struct kv_levels){.scale = isfinite(peak) ? 0 : KV_NAN_SCALE};
        return;
    }
    float bounded[GROUP], levels[GROUP];
    for (size_t i = 0; i < GROUP; i++)
        bounded[i] = clamp(values[i], -KV_LARGEST, KV_LARGEST);
    peak = clamp(peak, -KV_LARGEST, KV_LARGEST);
    if (type == KV_Q4) {
        out->scale = f16_from_float(choose_q4(bounded, peak, levels));
    } else {
        out->scale = f16_from_float(fabsf(peak) / INT8_MAX);
        round_levels(bounded, 1.0F / f16_to_float(out->scale), -INT8_MAX, INT8_MAX, levels);
    }
    for (size_t i = 0; i < GROUP; i++)
        out->levels[i] = (int8_t)levels[i];
}

uint16_t kv_round_bf16(float value)
{
    return bf16_from_float(isnan(value) ? NAN : value);
}

void kv_round_trip(enum kv_type type, float *head, uint32_t size)
{
    if (!kv_is_quantised(type)) {
        for (uint32_t i = 0; i < size; i++)
            head[i] = type == KV_F16 ? f16_to_float(f16_from_float(head[i]))
                                     : bf16_to_float(kv_round_bf16(head[i]));
        return;
    }
    kv_mix(head, size);
    for (uint32_t first = 0; first < size; first += GROUP) {
        const uint32_t count = MIN_OF(size - first, (uint32_t)GROUP);
        float padded[GROUP] = {0};
        struct kv_levels group;
        memcpy(padded, head + first, count * sizeof *head);
        kv_quantise(type, padded, &group);
        for (uint32_t i = 0; i < count; i++)
            head[first + i] = (float)group.levels[i] * f16_to_float(group.scale);
    }
    kv_mix(head, size);
}
