/* test_exactness.c: a request gets the same tokens, logprobs and digests however it is run. */
#include "model/generated.h"
#include "seeded.h"
#include "trial.h"

enum {
    DENSE_SHAPES = 5
};

/* The third to fifth prompts end around a block's edge. */
static const struct trial_lengths LENGTHS[TRIAL_REQUESTS] = {
    {{300, 400}, {4, 24}}, {{70, 130}, {4, 24}}, {{31, 33}, {4, 24}},
    {{63, 65}, {4, 24}},   {{1, 3}, {35, 70}},   {{4, 120}, {4, 24}},
};

/* The scalar kernels take most of the time, so the default run gives them one condition a trial. */
static bool is_wanted(const struct trial *trial, enum isa isa, enum condition condition)
{
    return isa_available(isa) &&
           (isa != ISA_SCALAR || is_full_run() || condition == trial->seed % CONDITION_COUNT);
}

static void run_under(struct trial *trial, enum isa isa, enum condition condition)
{
    const uint64_t turn = trial->seed / CONDITION_COUNT + isa + condition;
    trial_run(trial, rig_cpu(isa, 1 + (uint32_t)(turn % 3), turn % 2 == 1), condition);
}

static void run_in_stages(struct trial *trial, enum condition condition)
{
    trial->stages = 1 + (uint32_t)((trial->seed + trial->seed / 1000 + condition) % LATE_MAX_DEPTH);
    trial_run(trial, rig_cpu(ISA_AUTO, 1, false), condition);
    trial->stages = 0;
}

static void run_trial(struct trial *trial)
{
    struct backend *backend = rig_cpu(ISA_AUTO, 1, false);
    trial_prepare(trial, LENGTHS, backend);
    backend_destroy(backend);
    for (enum isa isa = ISA_SCALAR; isa < ISA_COUNT; isa++)
        for (enum condition condition = 0; condition < CONDITION_COUNT; condition++)
            if (is_wanted(trial, isa, condition))
                run_under(trial, isa, condition);
    for (enum condition condition = 0; condition < CONDITION_COUNT; condition++)
        run_in_stages(trial, condition);
}

/* Tiny shapes come first in the list. */
static uint32_t tiny_shape_count(void)
{
    uint32_t count = 0;
    while (generated_shape_name(count) != NULL &&
           strncmp(generated_shape_name(count), "tiny-", 5) == 0)
        count++;
    return count;
}

enum {
    FIRST_LAYOUTS = LAYOUT_FP8 + 1
};

/* A full run gives each shape each of the first layouts. By default they take turns: a dense shape
 * has two, and each of the later mixtures one. */
static uint32_t shape_layout_pair(uint32_t index)
{
    if (is_full_run())
        return index;
    const uint32_t shape = index < 2 * DENSE_SHAPES ? index / 2 : index - DENSE_SHAPES;
    return shape * FIRST_LAYOUTS + index % FIRST_LAYOUTS;
}

static int pair_count(void)
{
    const uint32_t mixtures = tiny_shape_count() - DENSE_SHAPES;
    return (int)(DENSE_SHAPES * rounds(2, FIRST_LAYOUTS) + mixtures * rounds(1, FIRST_LAYOUTS));
}

static void try_model(uint32_t shape, enum layout layout, uint64_t round_count, uint64_t seed)
{
    struct trial *trial = calloc(1, sizeof *trial);
    trial->shape = generated_shape_name(shape);
    trial->layout = layout;
    trial->weights = rig_model(trial->shape, trial->layout);
    for (uint64_t round = 0; round < round_count; round++) {
        trial->seed = round * 1000 + seed;
        /* KV types take turns, so that a shape's two layouts have different ones. */
        trial->weights->description.kv_type = (seed + seed / KV_TYPE_COUNT + round) % KV_TYPE_COUNT;
        run_trial(trial);
    }
    generated_destroy(trial->weights);
    free(trial);
}

START_TEST(one_digest_across_batches_chunks_threads_isas_overlap_caches_resumes_and_preemptions)
{
    const uint32_t pair = shape_layout_pair((uint32_t)_i);
    try_model(pair / FIRST_LAYOUTS, (enum layout)(pair % FIRST_LAYOUTS), rounds(1, 6),
              (uint64_t)_i);
}
END_TEST

/* By default only the first with a column order; test_shares.c runs them all more briefly. */
START_TEST(the_layouts_of_quantised_checkpoints_give_one_digest_too)
{
    try_model((uint32_t)_i % tiny_shape_count(), layout_sample((uint32_t)_i), 1, (uint64_t)_i);
}
END_TEST

/* Or the test above could pass with a digest that sees too little. */
START_TEST(the_digest_shows_a_tiny_change_that_leaves_the_tokens_alone)
{
    ck_assert_uint_ge(tiny_shape_count(), 5);
    struct model_weights *weights = rig_model("tiny-llama", LAYOUT_F32);
    const struct engine_request request = {
        .prompt = (uint32_t[]){1, 2, 3},
        .prompt_count = 3,
        .max_tokens = 4,
        .want_digest = true,
        .sampling = sampling_defaults(),
        .credits = 4,
    };
    struct transcript runs[2];
    for (int run = 0; run < 2; run++) {
        struct rig *rig = rig_on(rig_cpu(ISA_AUTO, 1, false), weights,
                                 (struct engine_options){.kv_block_count = 1});
        rig_add(rig, &request);
        rig_run(rig);
        runs[run] = rig->transcripts[0];
        rig_destroy(rig);
        weights->description.attention_scales[0] *= 1.00001F;
    }
    for (uint32_t i = 0; i < request.max_tokens; i++) {
        ck_assert_uint_eq(runs[0].tokens[i], runs[1].tokens[i]);
        ck_assert_mem_ne(&runs[0].digests[i], &runs[1].digests[i], LOGITS_DIGEST_BYTES);
    }
    generated_destroy(weights);
}
END_TEST

SUITE(exactness)
{
    tcase_add_loop_test(tests, the_layouts_of_quantised_checkpoints_give_one_digest_too,
                        is_full_run() ? FIRST_LAYOUTS : LAYOUT_COUNT,
                        is_full_run() ? LAYOUT_SAMPLE_COUNT : LAYOUT_COUNT + 1);
    tcase_add_loop_test(
        tests, one_digest_across_batches_chunks_threads_isas_overlap_caches_resumes_and_preemptions,
        0, pair_count());
    tcase_add_test(tests, the_digest_shows_a_tiny_change_that_leaves_the_tokens_alone);
}
