/* self_check_device.c: compares a device's logits with the CPU's, and with its own. */
#include "model/self_check_device.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/half.h"
#include "model/generated.h"
#include "model/self_check_shards.h"

/* Each family takes another layout. INT4 with parameters is generated with column orders. */
static const struct model_check small_models[] = {
    {"tiny-llama", LAYOUT_Q4, {37, 5, 14}, .rank_count = 3},
    {"tiny-mistral", LAYOUT_BF16, {84, 5, 9}, .rank_count = 0},
    {"tiny-qwen2", LAYOUT_Q8, {37, 5, 9}, .rank_count = 0},
    {"tiny-qwen3", LAYOUT_F16, {37, 5, 9}, .rank_count = 0},
    {"tiny-gpt2", LAYOUT_F32, {37, 5, 9}, .rank_count = 0},
    {"tiny-moe", LAYOUT_FP8, {14, 5, 9}, .rank_count = 2},
    {"tiny-llama", LAYOUT_INT4, {14, 5, 9}, .rank_count = 2, {64, LAYOUT_F16, true}},
};

static const struct model_check large_models[] = {
    {"tiny-llama", LAYOUT_F32, {2048, 5, 700}, .rank_count = 2},
    {"tiny-mistral", LAYOUT_Q8, {2048, 5, 700}, .rank_count = 3},
    {"tiny-qwen2", LAYOUT_F16, {2048, 5, 700}, .rank_count = 4},
    {"tiny-qwen3", LAYOUT_Q4, {2048, 5, 700}, .rank_count = 2},
    {"tiny-gpt2", LAYOUT_BF16, {2048, 5, 700}, .rank_count = 3},
    {"llama-3-8b-slice", LAYOUT_BF16, {300, 5, 70}, .rank_count = 3},
    {"llama-3-8b-slice", LAYOUT_Q4, {300, 5, 70}, .rank_count = 8},
    {"tiny-moe-shared", LAYOUT_BF16, {700, 5, 300}, .rank_count = 2},
    {"tiny-latent", LAYOUT_FP8, {700, 5, 300}, .rank_count = 3},
    {"qwen3-30b-a3b-slice", LAYOUT_Q4, {300, 5, 70}, .rank_count = 3},
    {"llama-3-8b-slice", LAYOUT_Q4_K, {300, 5, 70}, .rank_count = 2},
    {"tiny-moe", LAYOUT_INT4, {700, 5, 300}, .rank_count = 3, {64, LAYOUT_F16, true}},
};

/* The first, in which no step is replayed as a graph, is compared with the CPU. Steps that decode
 * the same count of sequences are launched one by one at first, and then as graphs. */
static const struct self_check_script small_divisions[] = {
    {.chunk_tokens = 96, .together = true},
    {.chunk_tokens = 19, .decoded_tokens = 7, .together = true, .overlapped = true},
    {.chunk_tokens = 33, .decoded_tokens = 1},
};

static const struct self_check_script large_divisions[] = {
    {.chunk_tokens = 512, .together = true},
    {.chunk_tokens = 1, .together = true, .overlapped = true},
    {.chunk_tokens = 37, .decoded_tokens = 40, .together = true, .overlapped = true},
    {.chunk_tokens = 2048},
    {.chunk_tokens = 7, .decoded_tokens = 20},
};

struct comparison {
    struct check_run *run;
    const struct model_check *model;
    struct model_weights *weights, *widened; /* For the device, and for the CPU. */
    float *expected, *got;
};

const struct model_check *model_check_at(enum check_size size, uint32_t index)
{
    if (size == CHECK_SMALL)
        return index < COUNT_OF(small_models) ? &small_models[index] : NULL;
    return index < COUNT_OF(large_models) ? &large_models[index] : NULL;
}

enum layout model_check_layout(const struct model_check *model)
{
    return model->parameters.group_columns != 0 ? layout_with(model->layout, model->parameters)
                                                : model->layout;
}

/* Of the error in one position's logits, relative to their size. Two layers compound about ten
 * roundings, to BF16 or to F16. Each tolerance is about three times the most that those give. */
static double tolerance_of(enum layout layout)
{
    return layout == LAYOUT_BF16 ? 0.06 : 0.015;
}

static double relative_error(const float *got, const float *expected, uint32_t count)
{
    double errors = 0, squares = 0;
    for (uint32_t i = 0; i < count; i++) {
        errors += ((double)got[i] - expected[i]) * ((double)got[i] - expected[i]);
        squares += (double)expected[i] * expected[i];
    }
    return sqrt(errors / squares);
}

static enum status compare_near(struct comparison *comparison, const float *got,
                                const float *expected, struct error *err)
{
    const double tolerance = tolerance_of(comparison->model->layout);
    const double error = relative_error(got, expected, comparison->weights->description.vocab_size);
    comparison->run->worst_share = fmax(comparison->run->worst_share, error / tolerance);
    if (error <= tolerance)
        return STATUS_OK;
    return error_set(err, STATUS_INTERNAL,
                     "the logits differ from the CPU's by %.2g of their size, and may by %g", error,
                     tolerance);
}

static enum status compare_bits(struct comparison *comparison, const float *got,
                                const float *expected, struct error *err)
{
    for (uint32_t i = 0; i < comparison->weights->description.vocab_size; i++)
        if (float_bits(got[i]) != float_bits(expected[i]))
            return error_set(err, STATUS_INTERNAL, "logit %u is %.9g, but was %.9g", i, got[i],
                             expected[i]);
    return STATUS_OK;
}

/* Afterwards, what was got is what is expected. */
static enum status compare(struct comparison *comparison, bool exactly, struct error *err)
{
    size_t offset = 0;
    for (uint32_t sequence = 0; sequence < SELF_CHECK_SEQUENCES; sequence++) {
        for (uint32_t position = 0; position < comparison->model->lengths[sequence]; position++) {
            if ((exactly ? compare_bits : compare_near)(comparison, comparison->got + offset,
                                                        comparison->expected + offset,
                                                        err) != STATUS_OK)
                return error_prefix(err, "position %u of sequence %u", position, sequence);
            offset += comparison->weights->description.vocab_size;
        }
    }
    free(comparison->expected);
    comparison->expected = comparison->got;
    comparison->got = NULL;
    return STATUS_OK;
}

static struct self_check_script script_of(const struct model_check *model,
                                          struct self_check_script division)
{
    for (uint32_t s = 0; s < SELF_CHECK_SEQUENCES; s++)
        division.lengths[s] = model->lengths[s];
    return division;
}

/* A close call may take another expert on the device than on the CPU, after which the logits are
 * far apart. So they are compared with only as many experts as each token takes. */
static enum status compare_with_cpu(struct comparison *comparison, struct backend *cpu,
                                    const struct self_check_script *script, struct error *err)
{
    struct gating *gating = &comparison->weights->description.moe.gating;
    const struct gating whole = *gating;
    gating->expert_count = gating->top_k;
    gating->group_count = gating->top_groups = 0;
    comparison->widened->description.moe.gating = *gating;
    struct backend *device = comparison->run->backend;
    enum status status =
        self_check_logits(cpu, comparison->widened, script, &comparison->expected, err);
    if (status == STATUS_OK)
        status = self_check_logits(device, comparison->weights, script, &comparison->got, err);
    comparison->widened->description.moe.gating = *gating = whole;
    TRY(status);
    TRY(compare(comparison, false, err));
    if (whole.expert_count == 0)
        return STATUS_OK;
    free(comparison->expected);
    comparison->expected = NULL;
    return self_check_logits(device, comparison->weights, script, &comparison->expected, err);
}

static enum status compare_divisions(struct comparison *comparison, struct backend *cpu,
                                     struct error *err)
{
    struct check_run *run = comparison->run;
    const struct model_weights *weights = comparison->weights;
    const bool small = run->size == CHECK_SMALL;
    const struct self_check_script *divisions = small ? small_divisions : large_divisions;
    const struct self_check_script first = script_of(comparison->model, divisions[0]);
    TRY(compare_with_cpu(comparison, cpu, &first, err));
    run->digest = random_mix(run->digest + self_check_hash(&first, weights->description.vocab_size,
                                                           comparison->expected));
    for (size_t i = 1; i < (small ? COUNT_OF(small_divisions) : COUNT_OF(large_divisions)); i++) {
        const struct self_check_script script = script_of(comparison->model, divisions[i]);
        if (self_check_logits(run->backend, weights, &script, &comparison->got, err) != STATUS_OK ||
            compare(comparison, true, err) != STATUS_OK)
            return error_prefix(err, "in chunks of %u and then %u single tokens, %s",
                                script.chunk_tokens, script.decoded_tokens,
                                script.together ? "together" : "one sequence at a time");
    }
    if (comparison->model->rank_count == 0)
        return STATUS_OK;
    struct self_check_script sharded = first;
    sharded.decoded_tokens = 1;
    TRY(self_check_shards(run->backend, weights, &sharded, comparison->model->rank_count,
                          &comparison->got, err));
    return compare(comparison, true, err);
}

enum status check_model_on_device(struct check_run *run, struct backend *cpu,
                                  const struct model_check *model, struct error *err)
{
    const uint64_t seed = random_next(&run->random);
    struct comparison comparison = {.run = run, .model = model};
    const enum layout layout = model_check_layout(model);
    TRY(generated_create(model->shape, layout, seed, &comparison.weights, err));
    enum status status =
        generated_create_widened(model->shape, layout, seed, &comparison.widened, err);
    if (status == STATUS_OK)
        status = compare_divisions(&comparison, cpu, err);
    free(comparison.expected);
    free(comparison.got);
    generated_destroy(comparison.weights);
    generated_destroy(comparison.widened);
    if (status != STATUS_OK)
        return error_prefix(err, "%s at %s", model->shape, layout_text(layout).text);
    return STATUS_OK;
}
