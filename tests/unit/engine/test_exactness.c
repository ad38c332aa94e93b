/* test_exactness.c: a request gets the same tokens, logprobs and digests however it is run. */
#include <stdio.h>

#include "model/generated.h"
#include "rig.h"
#include "seeded.h"

enum {
    REQUESTS = 6,
    ROOMY_BLOCKS = REQUESTS * RIG_TOKENS / KV_BLOCK_TOKENS,
};

enum condition {
    COLD_THEN_WARM,
    RESUMED,
    PREEMPTED,
    CONDITION_COUNT
};

struct trial {
    uint64_t seed;
    uint64_t random;
    const char *shape;
    enum layout layout;
    struct model_weights *weights;
    uint32_t prompts[REQUESTS][RIG_TOKENS];
    struct engine_request requests[REQUESTS];
    struct transcript expected[REQUESTS];
    char setting[200]; /* For the message of a failure. */
};

static uint32_t between(struct trial *trial, uint32_t least, uint32_t most)
{
    return least + random_below(&trial->random, most - least + 1);
}

static struct sampling_params random_sampling(struct trial *trial)
{
    struct sampling_params params = sampling_defaults();
    params.seed = random_next(&trial->random);
    params.temperature = (float)between(trial, 0, 3) * 0.5F;
    params.top_k = between(trial, 0, 1) * 40;
    params.top_p = between(trial, 0, 1) ? 0.9F : 1;
    params.repetition_penalty = between(trial, 0, 1) ? 1.2F : 1;
    params.frequency_penalty = between(trial, 0, 1) ? 0.3F : 0;
    params.logprobs = true;
    return params;
}

/* The first is long, the second shares its start, and the next three end around a block's edge. */
static void make_requests(struct trial *trial)
{
    const uint32_t prompt_ranges[REQUESTS][2] = {{300, 400}, {70, 130}, {31, 33},
                                                 {63, 65},   {1, 3},    {4, 120}};
    const uint32_t vocab_size = trial->weights->description.vocab_size;
    for (uint32_t id = 0; id < REQUESTS; id++) {
        fill_tokens(trial->prompts[id], RIG_TOKENS, vocab_size, random_next(&trial->random));
        if (id == 1)
            memcpy(trial->prompts[1], trial->prompts[0], 70 * sizeof(uint32_t));
        struct engine_request *request = &trial->requests[id];
        *request =
            (struct engine_request){.id = id, .prompt = trial->prompts[id], .want_digest = true};
        request->prompt_count = between(trial, prompt_ranges[id][0], prompt_ranges[id][1]);
        request->max_tokens = id == 4 ? between(trial, 35, 70) : between(trial, 4, 24);
        request->sampling = random_sampling(trial);
        transcribe_alone(trial->weights, request, &trial->expected[id]);
    }
}

static struct rig *random_rig(struct trial *trial, enum isa isa, enum condition condition)
{
    const uint32_t chunks[] = {1, 5, 17, 32, 33, 100, 512};
    const uint32_t longest = trial->requests[0].prompt_count + trial->requests[0].max_tokens;
    struct engine_options options = {0};
    options.kv_block_count =
        condition == PREEMPTED ? DIV_UP(longest, KV_BLOCK_TOKENS) : ROOMY_BLOCKS;
    options.max_batch = between(trial, 1, REQUESTS + 2);
    options.prefill_tokens = pick_from(&trial->random, chunks);
    options.mixed_prefill_tokens = pick_from(&trial->random, chunks);
    const uint32_t threads = 1 + (uint32_t)((trial->seed / CONDITION_COUNT + isa + condition) % 3);
    snprintf(trial->setting, sizeof trial->setting,
             "seed %" PRIu64 ", %s, %s, %s, condition %d, %u threads, batch %u, chunks %u and %u",
             trial->seed, trial->shape, layout_name(trial->layout), isa_name(isa), condition,
             threads, options.max_batch, options.prefill_tokens, options.mixed_prefill_tokens);
    return rig_create(trial->weights, options, isa, threads);
}

static void submit(struct trial *trial, struct rig *rig, uint32_t id, enum condition condition)
{
    struct engine_request request = trial->requests[id];
    request.credits = ENGINE_UNLIMITED_CREDITS;
    if (condition == PREEMPTED) {
        /* All stall while holding blocks, and the first alone fills the pool: some must go.
         * Priorities also preempt in the middle of a prompt. */
        request.credits = between(trial, 1, 3);
        request.priority = (int32_t)between(trial, 0, 2);
    }
    if (condition == RESUMED) {
        const struct transcript *expected = &trial->expected[id];
        struct transcript *got = &rig->transcripts[id];
        request.output = expected->tokens;
        request.output_count = between(trial, 1, expected->count - 1);
        request.digest = expected->digests[request.output_count - 1];
        *got = *expected; /* rig_add() cuts it back to what was resumed from. */
    }
    rig_add(rig, &request);
}

/* Requests arrive in a random order, a few steps apart. */
static void run_all(struct trial *trial, struct rig *rig, enum condition condition)
{
    uint32_t order[REQUESTS] = {0};
    for (uint32_t i = 0; i < REQUESTS; i++) {
        const uint32_t place = between(trial, 0, i);
        order[i] = order[place];
        order[place] = i;
    }
    for (uint32_t i = 0; i < REQUESTS; i++) {
        submit(trial, rig, order[i], condition);
        for (uint32_t steps = between(trial, 0, 3); steps > 0; steps--)
            rig_step(rig);
    }
    for (rig_run(rig); engine_stats(rig->engine).stalled > 0; rig_run(rig))
        for (uint32_t id = 0; id < REQUESTS; id++)
            engine_grant(rig->engine, id, between(trial, 0, 40));
    for (uint32_t id = 0; id < REQUESTS; id++)
        ck_assert_msg(transcripts_equal(&rig->transcripts[id], &trial->expected[id]),
                      "request %u differs: %s", id, trial->setting);
}

static void run_under(struct trial *trial, enum isa isa, enum condition condition)
{
    struct rig *rig = random_rig(trial, isa, condition);
    run_all(trial, rig, condition);
    if (condition == PREEMPTED)
        ck_assert_msg(engine_stats(rig->engine).preemptions > 0, "no preemption: %s",
                      trial->setting);
    if (condition == COLD_THEN_WARM) {
        run_all(trial, rig, condition);
        for (uint32_t id = 0; id < REQUESTS; id++)
            ck_assert_msg(rig->transcripts[id].last.cached_tokens ==
                              (trial->requests[id].prompt_count - 1) / KV_BLOCK_TOKENS *
                                  KV_BLOCK_TOKENS,
                          "request %u missed the cache: %s", id, trial->setting);
    }
    rig_destroy(rig);
}

/* The scalar kernels take most of the time, so the default run gives them one condition a trial. */
static bool is_wanted(const struct trial *trial, enum isa isa, enum condition condition)
{
    return isa_available(isa) &&
           (isa != ISA_SCALAR || is_full_run() || condition == trial->seed % CONDITION_COUNT);
}

static void run_trial(struct trial *trial)
{
    trial->random = random_mix(trial->seed);
    make_requests(trial);
    for (enum isa isa = ISA_SCALAR; isa < ISA_COUNT; isa++)
        for (enum condition condition = 0; condition < CONDITION_COUNT; condition++)
            if (is_wanted(trial, isa, condition))
                run_under(trial, isa, condition);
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

START_TEST(one_digest_across_batches_chunks_threads_isas_caches_resumes_and_preemptions)
{
    struct trial *trial = calloc(1, sizeof *trial);
    trial->shape = generated_shape_name((uint32_t)_i / LAYOUT_COUNT);
    trial->layout = (enum layout)(_i % LAYOUT_COUNT);
    trial->weights = rig_model(trial->shape, trial->layout);
    for (uint64_t round = 0; round < rounds(1, 6); round++) {
        trial->seed = round * 1000 + (uint64_t)_i;
        run_trial(trial);
    }
    generated_destroy(trial->weights);
    free(trial);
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
        struct rig *rig =
            rig_create(weights, (struct engine_options){.kv_block_count = 1}, ISA_AUTO, 1);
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
    tcase_add_loop_test(
        tests, one_digest_across_batches_chunks_threads_isas_caches_resumes_and_preemptions, 0,
        (int)tiny_shape_count() * LAYOUT_COUNT);
    tcase_add_test(tests, the_digest_shows_a_tiny_change_that_leaves_the_tokens_alone);
}
