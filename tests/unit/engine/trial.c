/* trial.c: makes the requests, and the conditions to run them under. */
#include "trial.h"

#include <stdio.h>

#include "mover.h"
#include "seeded.h"

enum {
    ROOMY_BLOCKS = TRIAL_REQUESTS * RIG_TOKENS / KV_BLOCK_TOKENS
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

void trial_prepare(struct trial *trial, const struct trial_lengths lengths[TRIAL_REQUESTS],
                   struct backend *backend)
{
    trial->random = random_mix(trial->seed);
    const uint32_t vocab_size = trial->weights->description.vocab_size;
    for (uint32_t id = 0; id < TRIAL_REQUESTS; id++) {
        fill_tokens(trial->prompts[id], RIG_TOKENS, vocab_size, random_next(&trial->random));
        if (id == 1)
            memcpy(trial->prompts[1], trial->prompts[0], lengths[1].prompt[0] * sizeof(uint32_t));
        struct engine_request *request = &trial->requests[id];
        *request =
            (struct engine_request){.id = id, .prompt = trial->prompts[id], .want_digest = true};
        request->prompt_count = between(trial, lengths[id].prompt[0], lengths[id].prompt[1]);
        request->max_tokens = between(trial, lengths[id].output[0], lengths[id].output[1]);
        request->sampling = random_sampling(trial);
        transcribe_on(backend, trial->weights, request, &trial->expected[id]);
    }
}

static struct rig *random_rig(struct trial *trial, struct backend *backend,
                              enum condition condition)
{
    const uint32_t chunks[] = {1, 5, 17, 32, 33, 100, 512};
    const uint32_t longest = trial->requests[0].prompt_count + trial->requests[0].max_tokens;
    struct engine_options options = {0};
    options.kv_block_count =
        condition >= PREEMPTED ? DIV_UP(longest, KV_BLOCK_TOKENS) : ROOMY_BLOCKS;
    options.max_batch = between(trial, 1, TRIAL_REQUESTS + 2);
    options.prefill_tokens = pick_from(&trial->random, chunks);
    options.mixed_prefill_tokens = pick_from(&trial->random, chunks);
    snprintf(trial->setting, sizeof trial->setting,
             "seed %" PRIu64
             ", %s, %s, %s KV, %s%s, %u stages, condition %d, batch %u, chunks %u and %u",
             trial->seed, trial->shape, layout_name(trial->layout),
             kv_type_names[trial->weights->description.kv_type], backend->description,
             backend->asynchronous ? ", overlapped" : "", trial->stages, condition,
             options.max_batch, options.prefill_tokens, options.mixed_prefill_tokens);
    return rig_in_stages(backend, trial->weights, options, trial->stages);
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
    uint32_t order[TRIAL_REQUESTS] = {0};
    for (uint32_t i = 0; i < TRIAL_REQUESTS; i++) {
        const uint32_t place = between(trial, 0, i);
        order[i] = order[place];
        order[place] = i;
    }
    for (uint32_t i = 0; i < TRIAL_REQUESTS; i++) {
        submit(trial, rig, order[i], condition);
        for (uint32_t steps = between(trial, 0, 3); steps > 0; steps--)
            rig_step(rig);
    }
    for (rig_run(rig); engine_stats(rig->engine).stalled > 0; rig_run(rig))
        for (uint32_t id = 0; id < TRIAL_REQUESTS; id++)
            engine_grant(rig->engine, id, between(trial, 0, 40));
    for (uint32_t id = 0; id < TRIAL_REQUESTS; id++)
        ck_assert_msg(transcripts_equal(&rig->transcripts[id], &trial->expected[id]),
                      "request %u differs: %s", id, trial->setting);
}

/* What a request gets if it stops at that id, and wants no digest unless it says so. */
static struct transcript cut_short(const struct transcript *whole,
                                   const struct engine_request *request)
{
    struct transcript part = *whole;
    for (part.count = 1; part.tokens[part.count - 1] != request->stop_ids[0];)
        part.count++;
    if (!request->want_digest)
        memset(part.digests, 0, sizeof part.digests);
    return part;
}

/* Under the same id, so that a token still in flight for the old one must not reach the new. */
static void cancel_and_resume(struct rig *rig, struct engine_request request)
{
    const struct transcript *got = &rig->transcripts[request.id];
    if (!engine_cancel(rig->engine, request.id))
        return;
    request.output = got->tokens;
    request.output_count = got->count;
    if (got->count > 0)
        request.digest = got->digests[got->count - 1];
    rig_add(rig, &request);
}

static void disturb(struct trial *trial, struct rig *rig, const struct engine_request *request)
{
    const uint32_t action = between(trial, 0, 99);
    if (action < 3)
        cancel_and_resume(rig, *request);
    else if (action < 6)
        engine_isolate(rig->engine, request->id);
    else if (action < 20)
        engine_end_isolation(rig->engine);
    else if (action < 25)
        rig_drain(rig);
    else if (action < 45)
        engine_grant(rig->engine, request->id, between(trial, 0, 8));
    else
        rig_step(rig);
}

static void run_disturbed(struct trial *trial, struct rig *rig)
{
    struct engine_request requests[TRIAL_REQUESTS];
    for (uint32_t id = 0; id < TRIAL_REQUESTS; id++) {
        const struct transcript *whole = &trial->expected[id];
        requests[id] = trial->requests[id];
        requests[id].stop_ids = &whole->tokens[between(trial, 0, whole->count - 1)];
        requests[id].stop_id_count = 1;
        requests[id].want_digest = between(trial, 0, 1);
        requests[id].priority = (int32_t)between(trial, 0, 1);
        requests[id].credits = between(trial, 0, 4);
        rig_add(rig, &requests[id]);
    }
    while (engine_stats(rig->engine).running + engine_stats(rig->engine).waiting > 0)
        disturb(trial, rig, &pick_from(&trial->random, requests));
    for (uint32_t id = 0; id < TRIAL_REQUESTS; id++) {
        const struct transcript expected = cut_short(&trial->expected[id], &requests[id]);
        ck_assert_msg(transcripts_equal(&rig->transcripts[id], &expected) &&
                          rig->transcripts[id].last.finish == ENGINE_FINISH_STOP,
                      "request %u differs: %s", id, trial->setting);
    }
}

static void move_at_random(struct trial *trial, struct rig *rigs[2],
                           uint32_t places[TRIAL_REQUESTS])
{
    const uint32_t id = between(trial, 0, TRIAL_REQUESTS - 1);
    struct rig *from = rigs[places[id]];
    if (!rig_hand_over(from, id))
        return;
    places[id] = 1 - places[id];
    const struct chain chain = chain_of(from, &trial->requests[id]);
    const uint32_t first = between(trial, 0, 3) == 0 ? between(trial, 0, chain.count) : 0;
    (void)copy_chain(from, rigs[places[id]], &chain, first);
    resume_on(rigs[places[id]], from, trial->requests[id]);
}

/* The first engine is short of blocks, and the second is not. Their stages differ too. */
static void run_moved(struct trial *trial, struct rig *rig)
{
    const struct engine_options options = {.kv_block_count = ROOMY_BLOCKS, .prefill_tokens = 40};
    const uint32_t stages = trial->stages > 0 ? LATE_MAX_DEPTH - trial->stages : 0;
    struct rig *rigs[2] = {rig, rig_in_stages(rig->backend, trial->weights, options, stages)};
    rigs[1]->borrows_backend = true;
    uint32_t places[TRIAL_REQUESTS] = {0};
    for (uint32_t id = 0; id < TRIAL_REQUESTS; id++)
        submit(trial, rig, id, MOVED);
    while (engine_has_work(rigs[0]->engine) || engine_has_work(rigs[1]->engine)) {
        if (between(trial, 0, 2) == 0)
            move_at_random(trial, rigs, places);
        else
            rig_step(rigs[between(trial, 0, 1)]);
    }
    for (uint32_t id = 0; id < TRIAL_REQUESTS; id++)
        ck_assert_msg(transcripts_equal(&rigs[places[id]]->transcripts[id], &trial->expected[id]),
                      "request %u differs: %s", id, trial->setting);
    ck_assert_msg(engine_stats(rigs[1]->engine).generated_tokens > 0, "no move: %s",
                  trial->setting);
    rig_destroy(rigs[1]);
}

void trial_run(struct trial *trial, struct backend *backend, enum condition condition)
{
    struct rig *rig = random_rig(trial, backend, condition);
    if (condition == DISTURBED)
        run_disturbed(trial, rig);
    else if (condition == MOVED)
        run_moved(trial, rig);
    else
        run_all(trial, rig, condition);
    if (condition == PREEMPTED)
        ck_assert_msg(engine_stats(rig->engine).preemptions > 0, "no preemption: %s",
                      trial->setting);
    if (condition == COLD_THEN_WARM) {
        run_all(trial, rig, condition);
        for (uint32_t id = 0; id < TRIAL_REQUESTS; id++)
            ck_assert_msg(rig->transcripts[id].last.cached_tokens ==
                              (trial->requests[id].prompt_count - 1) / KV_BLOCK_TOKENS *
                                  KV_BLOCK_TOKENS,
                          "request %u missed the cache: %s", id, trial->setting);
    }
    rig_destroy(rig);
}
