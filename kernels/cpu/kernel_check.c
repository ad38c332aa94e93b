/* kernel_check.c: each case runs twice from the same seed, once with each table. */
#include "kernels/cpu/kernel_check.h"

#include <math.h>
#include <stdalign.h>
#include <string.h>

#include "base/macros.h"
#include "base/pages.h"
#include "base/random.h"
#include "kernels/cpu/kv_kernels.h"
#include "kernels/half.h"
#include "kernels/layout_form.h"

enum {
    CAPACITY = 4096,
    MAX_BLOCKS = MAX_GROUP_COLUMNS / BLOCK_COLUMNS + 2,
    MATMUL_ROUNDS = 16,
};

struct trial {
    alignas(MATRIX_ALIGNMENT) float out[CAPACITY]; /* What is compared. */
    float a[MAX_BLOCKS * BLOCK_COLUMNS * TILE_ROWS], b[CAPACITY], c[CAPACITY];
    const struct cpu_kernels *kernels;
    uint64_t random;
};

/* Which values fill an array. */
enum filling {
    FILL_PLAIN,
    FILL_WIDE,
    FILL_EXTREME,
    FILL_NEGATIVE_EXTREME,
    FILL_SPECIAL,
    FILL_COUNT
};

static float draw(struct trial *trial, enum filling filling)
{
    static const float special[] = {0.0F,      -0.0F, 0x1p-140F, 0x1p-24F, 65519.0F,  65520.0F,
                                    -0x1p110F, 88.5F, -87.5F,    INFINITY, -INFINITY, NAN};
    float value = random_signed(&trial->random);
    switch (filling) {
    case FILL_WIDE:
        return ldexpf(value, (int)random_below(&trial->random, 36) - 26);
    case FILL_EXTREME:
        return 1.0F;
    case FILL_NEGATIVE_EXTREME:
        return -1.0F;
    case FILL_SPECIAL:
        return fabsf(value) < 0.02F ? special[random_below(&trial->random, COUNT_OF(special))]
                                    : value;
    default:
        return value * 4;
    }
}

static void fill(struct trial *trial, enum filling filling, float *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        values[i] = draw(trial, filling);
}

static enum filling any_filling(struct trial *trial)
{
    return (enum filling)random_below(&trial->random, FILL_COUNT);
}

/* Codes and sub-scales may have any value, though no rounding gives them all. */
static void make_tile(struct trial *trial, enum layout layout, uint32_t blocks, uint8_t *tile)
{
    static const int constant_bytes[] = {0x00, 0xff, 0x80};
    const struct layout_form form = layout_form_of(layout);
    const uint32_t columns = blocks * BLOCK_COLUMNS;
    fill(trial, FILL_WIDE, trial->a, (size_t)TILE_ROWS * columns);
    layout_pack_tile(layout, trial->a, TILE_ROWS, columns, tile);
    const uint32_t style = random_below(&trial->random, 6);
    if (layout_is_float(layout) || layout_kind(layout) == LAYOUT_FP8)
        return;
    const size_t scales_end = form.has_zeros ? form_zeros_offset(form) : form_subs_offset(form);
    for (size_t span = 0, size = layout_tile_bytes(layout, columns); span < size;
         span += form_span_bytes(form)) {
        for (size_t i = scales_end; i < form_span_bytes(form) && span + i < size; i++) {
            const bool is_code = i >= form_header_bytes(form);
            int byte = style < COUNT_OF(constant_bytes) && is_code
                           ? constant_bytes[style]
                           : (int)random_below(&trial->random, 256);
            if (!is_code && form.sub_columns != 0 && layout != LAYOUT_Q2_K && layout != LAYOUT_Q6_K)
                byte = byte % 64 - (form.has_min ? 0 : 32);
            tile[span + i] = (uint8_t)byte;
        }
    }
}

static void try_matmul(struct trial *trial, uint32_t index)
{
    static const uint8_t token_counts[MATMUL_ROUNDS] = {1, 1, 1, 2,  3,  4,  5,  6,
                                                        7, 8, 9, 11, 12, 13, 16, 27};
    const enum layout layout = layout_sample(index / MATMUL_ROUNDS);
    const uint32_t tokens = token_counts[index % MATMUL_ROUNDS];
    /* Few tokens leave time to go beyond a whole span. */
    const uint32_t blocks = random_below(&trial->random, 2) + 1 +
                            (tokens <= 3 ? form_span_blocks(layout_form_of(layout)) : 0);
    const struct matmul_kernel *kernel = cpu_matmul_kernel(trial->kernels, layout);
    make_tile(trial, layout, blocks, (uint8_t *)trial->b);
    for (size_t t = 0; t < tokens; t++) {
        /* One value that is not finite would hide all others, so only later tokens have them. */
        const enum filling filling =
            (enum filling)random_below(&trial->random, t < 2 ? FILL_SPECIAL : FILL_COUNT);
        fill(trial, filling, trial->a, (size_t)blocks * BLOCK_COLUMNS);
        kernel->prepare(trial->a, blocks, (char *)trial->c + t * kernel->input_block_bytes,
                        tokens * kernel->input_block_bytes);
    }
    kernel->multiply(layout, trial->b, blocks, trial->c, tokens, trial->out);
}

static void try_finish(struct trial *trial, uint32_t index)
{
    const uint32_t tokens = 1 + index % 5;
    fill(trial, any_filling(trial), trial->a, (size_t)tokens * TILE_ROWS);
    fill(trial, FILL_PLAIN, trial->b, (size_t)tokens * TILE_ROWS);
    fill(trial, FILL_PLAIN, trial->c, 2 * (size_t)TILE_ROWS);
    const uint64_t choices = random_next(&trial->random);
    trial->kernels->finish(&(struct finish_args){
        .sums = trial->a,
        .bias = choices & 1 ? trial->c : NULL,
        .factors = choices & 2 ? trial->b : NULL,
        .factor_bias = choices & 4 ? trial->c + TILE_ROWS : NULL,
        .activation = (enum activation)(index % 3),
        .accumulate = (choices & 8) != 0,
        .tokens = tokens,
        .out = trial->out,
        .out_stride = 3 * (size_t)TILE_ROWS,
        .out_rows = choices & 16 ? (const uint32_t[]){7, 0, 3, 9, 2} : NULL,
    });
}

static void try_panel(struct trial *trial, uint32_t index)
{
    enum {
        MAX_DEPTH = 67
    };
    const uint32_t rows = 1 + index % 14;
    const uint32_t depth = 1 + random_below(&trial->random, MAX_DEPTH);
    fill(trial, FILL_WIDE, trial->a, (size_t)depth * PANEL_COLUMNS);
    uint16_t *panel = (uint16_t *)trial->b;
    cpu_kernels_scalar.to_f16(trial->a, depth * PANEL_COLUMNS, panel);
    fill(trial, FILL_PLAIN, trial->c, (size_t)rows * MAX_DEPTH);
    trial->kernels->panel_f16(&(struct panel_args){
        panel, depth, trial->c, MAX_DEPTH, rows, trial->out, 2 * (size_t)PANEL_COLUMNS,
        .from_zero = index % 3 == 0, .upcoming = {panel, panel, panel, panel}});
}

/* Levels may be any bytes. */
static void try_kv_product(struct trial *trial, uint32_t index)
{
    const struct kv_kernels *kv = trial->kernels->kv;
    const enum kv_type type = KV_BF16 + index % 3;
    const uint32_t first = random_below(&trial->random, KV_BLOCK_TOKENS), form = index / 3 % 3;
    uint16_t *group = (uint16_t *)trial->b, *turned = group + KV_GROUP_LEVELS;
    fill(trial, FILL_WIDE, trial->a, KV_GROUP_LEVELS);
    for (size_t i = 0; i < KV_GROUP_LEVELS; i++)
        group[i] = type == KV_BF16       ? bf16_from_float(trial->a[i])
                   : i < KV_BLOCK_TOKENS ? f16_from_float(trial->a[i])
                                         : (uint16_t)random_next(&trial->random);
    struct panel_args args = {group,
                              1 + random_below(&trial->random, KV_BLOCK_TOKENS - first),
                              trial->c,
                              KV_BLOCK_TOKENS + 3,
                              1 + index / 9 % 14,
                              trial->out,
                              2 * (size_t)PANEL_COLUMNS,
                              .from_zero = index % 4 == 0,
                              .upcoming = {group, group, group, group}};
    fill(trial, FILL_PLAIN, trial->c, args.rows * args.in_stride);
    if (type == KV_BF16) {
        kv->panel_bf16(&args);
    } else if (form == 0) {
        kv->score_group(type, &args);
    } else if (form == 1) {
        kv->weigh_group(type, &args, first);
    } else {
        kv->turn_group(type, group, turned);
        args.panel = turned;
        kv->weigh_group(KV_Q8, &args, first);
    }
}

static void try_transpose(struct trial *trial, uint32_t index)
{
    (void)index;
    const size_t count = (size_t)PANEL_COLUMNS * PANEL_COLUMNS;
    uint16_t *halves = (uint16_t *)trial->b;
    fill(trial, FILL_PLAIN, trial->a, count);
    cpu_kernels_scalar.to_f16(trial->a, count, halves);
    trial->kernels->transpose_f16(halves, halves + count);
    for (size_t i = 0; i < count; i++)
        trial->out[i] = f16_to_float(halves[count + i]);
}

static void try_normalize(struct trial *trial, uint32_t index)
{
    const uint32_t count = 1 + index;
    memset(trial->a, 0, ROUND_UP(count, SUM_LANES) * sizeof(float));
    memset(trial->b, 0, ROUND_UP(count, SUM_LANES) * sizeof(float));
    memset(trial->c, 0, ROUND_UP(count, SUM_LANES) * sizeof(float));
    fill(trial, any_filling(trial), trial->a, count);
    fill(trial, FILL_PLAIN, trial->b, count);
    fill(trial, FILL_PLAIN, trial->c, count);
    const struct norm_args args = {random_next(&trial->random) & 1 ? NORM_RMS : NORM_LAYER, 1e-5F,
                                   trial->b, index % 3 == 0 ? trial->c : NULL, count};
    trial->kernels->normalize(&args, trial->a, trial->out);
}

static void try_rotate(struct trial *trial, uint32_t index)
{
    const uint32_t half = 1 + index % (MAX_HEAD_DIM / 2);
    fill(trial, FILL_PLAIN, trial->a, 2 * (size_t)half);
    trial->kernels->rotate(trial->out, trial->a, half);
}

static void try_to_f16(struct trial *trial, uint32_t index)
{
    const uint32_t count = PANEL_COLUMNS * (1 + index % 4);
    uint16_t *halves = (uint16_t *)trial->b;
    fill(trial, index % 2 == 0 ? FILL_WIDE : FILL_SPECIAL, trial->a, count);
    trial->kernels->to_f16(trial->a, count, halves);
    for (size_t i = 0; i < count; i++)
        trial->out[i] = f16_to_float(halves[i]);
}

static void try_merge(struct trial *trial, uint32_t index)
{
    const uint32_t count = PANEL_COLUMNS * (1 + index % 4);
    fill(trial, FILL_PLAIN, trial->a, count);
    fill(trial, FILL_WIDE, trial->b, 4);
    struct softmax_state total = {trial->b[0], trial->b[1]};
    trial->kernels->merge(&total, trial->out, (struct softmax_state){trial->b[2], trial->b[3]},
                          trial->a, count, 0.125F);
    trial->out[count] = total.max;
    trial->out[count + 1] = total.sum;
}

static void try_add_weighted(struct trial *trial, uint32_t index)
{
    enum {
        MAX_TERMS = 9
    };
    const uint32_t count = SUM_LANES * (1 + index % 4), term_count = 1 + index % MAX_TERMS;
    const float *terms[MAX_TERMS];
    for (size_t i = 0; i < term_count; i++)
        terms[i] = trial->a + (term_count - 1 - i) * count;
    fill(trial, any_filling(trial), trial->a, (size_t)term_count * count);
    fill(trial, FILL_PLAIN, trial->b, term_count);
    trial->kernels->add_weighted(terms, trial->b, term_count, count, trial->out);
}

static void try_logit_passes(struct trial *trial, uint32_t index)
{
    const uint32_t count = 1 + index;
    float *results = trial->out + count;
    fill(trial, any_filling(trial), trial->a, count);
    bool finite;
    float max = trial->kernels->max(trial->a, count, &finite);
    results[0] = finite ? max : NAN;
    const uint32_t start = random_below(&trial->random, count);
    const float threshold = trial->a[random_below(&trial->random, count)];
    results[1] = (float)trial->kernels->find(trial->a, start, count, threshold);
    results[2] = trial->kernels->exp_sum(trial->a, count, finite ? max : 1.0F, 7.0F,
                                         index % 3 == 0 ? NULL : trial->out);
}

static const struct {
    const char *name;
    void (*run)(struct trial *, uint32_t index);
    uint32_t count;
} cases[] = {
    {"matmul", try_matmul, MATMUL_ROUNDS *LAYOUT_SAMPLE_COUNT},
    {"finish", try_finish, 120},
    {"attention panel", try_panel, 84},
    {"KV product", try_kv_product, 126},
    {"transpose", try_transpose, 2},
    {"normalize", try_normalize, 140},
    {"rotate", try_rotate, MAX_HEAD_DIM / 2},
    {"F16 store", try_to_f16, 120},
    {"merge", try_merge, 40},
    {"weighted sum", try_add_weighted, 36},
    {"logit pass", try_logit_passes, 140},
};

/* A NaN's sign and payload differ between CPUs, and mean nothing. */
static bool same_bits(float a, float b)
{
    return float_bits(a) == float_bits(b) || (isnan(a) && isnan(b));
}

static enum status compare_case(struct trial *trials, size_t kind, uint32_t index,
                                struct error *err)
{
    fill(&trials[0], FILL_PLAIN, trials[0].out, CAPACITY / 2);
    memcpy(trials[1].out, trials[0].out, sizeof trials[0].out);
    trials[1].random = trials[0].random;
    cases[kind].run(&trials[0], index);
    cases[kind].run(&trials[1], index);
    for (size_t i = 0; i < CAPACITY; i++)
        if (!same_bits(trials[0].out[i], trials[1].out[i]))
            return error_set(err, STATUS_INTERNAL,
                             "%s case %u gives %a at element %zu, and the scalar kernel %a",
                             cases[kind].name, index, trials[1].out[i], i, trials[0].out[i]);
    return STATUS_OK;
}

enum status kernel_check(const struct cpu_kernels *kernels, uint64_t seed, struct error *err)
{
    struct trial *trials = pages_allocate(2 * sizeof *trials);
    if (trials == NULL)
        return error_no_memory(err);
    trials[0].kernels = &cpu_kernels_scalar;
    trials[0].random = seed;
    trials[1].kernels = kernels;
    enum status status = STATUS_OK;
    for (size_t kind = 0; kind < COUNT_OF(cases); kind++)
        for (uint32_t index = 0; index < cases[kind].count && status == STATUS_OK; index++)
            status = compare_case(trials, kind, index, err);
    pages_free(trials, 2 * sizeof *trials);
    return status;
}
