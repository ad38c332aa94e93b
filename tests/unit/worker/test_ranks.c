/* test_ranks.c: an engine on a lead and its followers, over real channels, against one alone. */
#include <stdatomic.h>

#include "engine/mover.h"
#include "engine/seeded.h"
#include "model/generated.h"
#include "model/thread_group.h"
#include "net/channel_collective.h"
#include "net/channel_pair.h"
#include "worker/group/follower.h"
#include "worker/group/lead.h"
#include "worker/group/step_wire.h"

enum {
    RANKS = THREAD_GROUP_MAX_RANKS,
    TIMEOUT_MS = 60000,
    PROMPT_TOKENS = 70,
    REQUESTS = 4,
};

static const struct group_layout layouts[] = {{2, 1}, {3, 1}, {1, 2}, {2, 2}, {4, 2}};
static const struct engine_options options = {
    .kv_block_count = 24, .max_batch = REQUESTS, .prefill_tokens = 48};

static struct error err;
static struct model_weights *weights;
static uint32_t rank_count;
static struct rank_links *links[RANKS];
static struct backend *backends[RANKS];
static struct follower *followers[RANKS];
static atomic_bool damaged;
static uint32_t prompts[REQUESTS][PROMPT_TOKENS];

static void connect_pair(bool shared_memory, struct channel **a, struct channel **b)
{
    struct channel *ends[2];
    channel_pair(shared_memory, ends);
    *a = ends[0];
    *b = ends[1];
}

static void wire(const struct thread_group_plan *plan, bool shared_memory)
{
    static struct rank_links parts[RANKS];
    static struct channel *tensors[RANKS][GROUP_MAX_RANKS];
    memset(parts, 0, sizeof parts);
    memset((void *)tensors, 0, sizeof tensors);
    for (uint32_t rank = 0; rank < rank_count; rank++) {
        struct rank_links *own = &parts[rank];
        own->layout = plan->layout;
        own->rank = rank;
        own->timeout_ms = TIMEOUT_MS;
        memcpy(own->shares, plan->shares, sizeof plan->shares);
        assert_ok(engine_forward_options(&weights->description, &options, &own->limits, &err), err);
        const struct collective_shape shape = {
            rank, rank_count, layout_team_of(plan->layout, rank), TIMEOUT_MS,
            forward_gather_floats(&weights->description, &own->limits)};
        for (uint32_t peer = rank + 1; peer < rank_count; peer++) {
            if (channel_collective_needs(&shape, peer))
                connect_pair(shared_memory, &tensors[rank][peer], &tensors[peer][rank]);
            if (rank == 0) {
                connect_pair(shared_memory, &own->steps[peer], &parts[peer].steps[0]);
                connect_pair(shared_memory, &own->blocks[peer], &parts[peer].blocks[0]);
            }
        }
        assert_ok(channel_collective_create(&shape, tensors[rank], &own->collective, &err), err);
        links[rank] = rank_links_create(own);
    }
}

static enum status check_weights(const void *context, struct error *cause)
{
    return context != NULL && damaged ? error_set(cause, STATUS_CORRUPT, "damaged") : STATUS_OK;
}

/* Only the last rank's weights can be damaged. */
static void start_followers(struct group_layout layout, uint64_t seed)
{
    const struct thread_group_plan plan = thread_group_plan(weights, layout, seed);
    rank_count = layout_rank_count(layout);
    wire(&plan, seed % 2 == 0);
    for (uint32_t rank = 1; rank < rank_count; rank++) {
        backends[rank] = rig_cpu(ISA_AUTO, 1, false);
        const struct follower_config config = {backends[rank], weights, links[rank], check_weights,
                                               .check_context =
                                                   rank + 1 == rank_count ? &damaged : NULL};
        assert_ok(follower_start(&config, &followers[rank], &err), err);
    }
}

static struct rig *start_group(struct group_layout layout, uint64_t seed)
{
    start_followers(layout, seed);
    struct rig *rig = calloc(1, sizeof *rig);
    struct executor *executor;
    rig->backend = rig_cpu(ISA_AUTO, 1, false);
    assert_ok(lead_executor_create(rig->backend, weights, links[0], NULL, &executor, &err), err);
    assert_ok(engine_create_on(executor, &weights->description, &options, &rig->engine, &err), err);
    return rig;
}

static void stop_followers(void)
{
    for (uint32_t rank = 1; rank < rank_count; rank++) {
        ck_assert(follower_destroy(followers[rank], TIMEOUT_MS));
        backend_destroy(backends[rank]);
    }
    for (uint32_t rank = 0; rank < rank_count; rank++)
        rank_links_release(links[rank]);
}

static struct engine_request request_of(uint32_t id)
{
    static const struct logit_bias bias = {7, 2};
    fill_tokens(prompts[id], PROMPT_TOKENS, weights->description.vocab_size, id);
    struct engine_request request = {.id = id,
                                     .prompt = prompts[id],
                                     .prompt_count = PROMPT_TOKENS - 9 * id,
                                     .want_digest = true,
                                     .max_tokens = 6 + id,
                                     .sampling = sampling_defaults(),
                                     .credits = ENGINE_UNLIMITED_CREDITS};
    request.sampling.logprobs = true;
    request.sampling.seed = id;
    request.sampling.repetition_penalty = id % 2 == 0 ? 1.5F : 1;
    request.sampling.biases = &bias;
    request.sampling.bias_count = id / 2;
    return request;
}

static void assert_exact(const struct rig *rig, uint32_t id)
{
    static struct transcript expected;
    const struct engine_request request = request_of(id);
    transcribe_on(rig->backend, weights, &request, &expected);
    ck_assert(transcripts_equal(&rig->transcripts[id], &expected));
}

static void add(struct rig *rig, uint32_t id)
{
    const struct engine_request request = request_of(id);
    rig_add(rig, &request);
}

START_TEST(a_group_gives_the_bits_of_one_engine)
{
    weights = rig_model(generated_shape_name(_i % LAYOUT_FP8), (enum layout)_i);
    for (uint32_t i = 0; i < COUNT_OF(layouts); i++) {
        struct rig *rig = start_group(layouts[i], (uint64_t)_i + i);
        for (uint32_t id = 0; id < REQUESTS; id++) {
            add(rig, id);
            rig_step(rig);
        }
        rig_run(rig);
        for (uint32_t id = 0; id < REQUESTS; id++)
            assert_exact(rig, id);
        for (uint32_t rank = 0; rank < rank_count; rank++)
            ck_assert_uint_gt(rank_links_times(links[0], rank).compute_ns, 0);
        rig_destroy(rig);
        stop_followers();
    }
    generated_destroy(weights);
}
END_TEST

struct two_blocks {
    struct block_info infos[2];
    uint32_t count;
};

static void note_block(void *context, enum device_change change, const struct block_info *info)
{
    struct two_blocks *seen = context;
    if (change == DEVICE_BLOCK_ADDED && seen->count < COUNT_OF(seen->infos))
        seen->infos[seen->count++] = *info;
}

static char *read_blocks(const struct rig *rig, const struct two_blocks *blocks)
{
    const size_t bytes = engine_block_bytes(&weights->description);
    char *both = calloc(2, bytes);
    const struct block_id ids[] = {blocks->infos[0].id, blocks->infos[1].id};
    ck_assert_uint_eq(
        device_tier_read(engine_device_tier(rig->engine), ids, (void *[]){both, both + bytes}, 2),
        2);
    return both;
}

START_TEST(a_group_reads_and_writes_the_blocks_of_one_engine)
{
    weights = rig_model(generated_shape_name(_i), LAYOUT_Q8);
    const size_t bytes = engine_block_bytes(&weights->description);
    struct two_blocks blocks = {0};
    struct rig *alone = rig_on(rig_cpu(ISA_AUTO, 1, false), weights, options);
    device_tier_observe(engine_device_tier(alone->engine), note_block, &blocks);
    add(alone, 0);
    rig_run(alone);
    char *expected = read_blocks(alone, &blocks);

    struct rig *rig = start_group(layouts[_i], _i);
    struct device_tier *tier = engine_device_tier(rig->engine);
    add(rig, 0);
    rig_run(rig);
    char *gathered = read_blocks(rig, &blocks);
    ck_assert(memcmp(gathered, expected, 2 * bytes) == 0);

    /* Another prompt first, so that no rank has the right bytes from before. */
    ck_assert_uint_eq(device_tier_flush(tier), 2);
    add(rig, 1);
    rig_run(rig);
    device_tier_flush(tier);
    ck_assert_uint_eq(
        device_tier_write(tier, blocks.infos, (const void *[]){expected, expected + bytes}, 2), 2);
    add(rig, 0);
    rig_run(rig);
    ck_assert_uint_eq(rig->transcripts[0].last.cached_tokens, 2ULL * KV_BLOCK_TOKENS);
    assert_exact(rig, 0);

    free(expected);
    free(gathered);
    rig_destroy(alone);
    rig_destroy(rig);
    stop_followers();
    generated_destroy(weights);
}
END_TEST

/* Every rank with heads keeps all the latents of its layers; at tp 4 one rank has none. */
START_TEST(a_stream_of_latents_moves_between_a_group_and_one_engine_with_its_tail)
{
    weights = rig_model("tiny-latent", LAYOUT_Q8);
    struct rig *rigs[] = {start_group(layouts[_i], _i),
                          rig_on(rig_cpu(ISA_AUTO, 1, false), weights, options)};
    const struct engine_request request = request_of(0);
    add(rigs[0], 0);
    for (uint32_t move = 0; move < 2; move++) {
        struct rig *from = rigs[move], *to = rigs[1 - move];
        while (from->transcripts[0].count <= move)
            rig_step(from);
        ck_assert(rig_hand_over(from, 0));
        const struct chain chain = chain_of(from, &request);
        ck_assert_uint_eq(copy_chain(from, to, &chain, 0), DIV_UP(PROMPT_TOKENS, KV_BLOCK_TOKENS));
        resume_on(to, from, request);
    }
    const uint64_t computed = engine_stats(rigs[0]->engine).computed_tokens;
    const uint32_t left = request.max_tokens - rigs[0]->transcripts[0].count;
    rig_run(rigs[0]);
    ck_assert_uint_eq(engine_stats(rigs[0]->engine).computed_tokens - computed, left);
    assert_exact(rigs[0], 0);
    rig_destroy(rigs[1]);
    rig_destroy(rigs[0]);
    stop_followers();
    generated_destroy(weights);
}
END_TEST

START_TEST(no_token_leaves_once_a_rank_is_lost_or_damaged)
{
    weights = rig_model("tiny-llama", LAYOUT_F16);
    damaged = false;
    struct rig *rig = start_group(layouts[_i / 2], _i / 2);
    add(rig, 0);
    while (rig->transcripts[0].count == 0)
        rig_step(rig);
    rig_drain(rig);
    if (_i % 2 == 0)
        damaged = true;
    else
        rank_links_abort(links[rank_count - 1], &(struct error){STATUS_UNAVAILABLE, "lost"});
    struct engine_events events;
    ck_assert_int_eq(engine_step(rig->engine, &events, &err), STATUS_UNAVAILABLE);
    ck_assert_uint_eq(events.count, 1);
    ck_assert_int_eq(events.items[0].finish, ENGINE_FINISH_ERROR);
    ck_assert_int_eq(rank_links_check(links[rank_count - 1], &err),
                     _i % 2 == 0 ? STATUS_CORRUPT : STATUS_UNAVAILABLE);
    rig_destroy(rig);
    stop_followers();
    generated_destroy(weights);
}
END_TEST

START_TEST(a_rank_refuses_a_step_that_does_not_fit)
{
    static const uint32_t zeros[200];
    const struct forward_sequence wrong[] = {
        {(const uint32_t[]){300}, 1, 0, 1, zeros},
        {zeros, 1, 0, 1, &options.kv_block_count},
        {zeros, 0, 1, 0, zeros},
        {zeros, 1, 0, 2, zeros},
        {zeros, 1, 2048, 1, zeros},
        {zeros, COUNT_OF(zeros), 0, 1, zeros},
        {zeros, REQUESTS + 1, 0, REQUESTS + 1, zeros},
    };
    weights = rig_model("tiny-llama", LAYOUT_F16);
    for (uint32_t i = 0; i < COUNT_OF(wrong); i++) {
        start_followers(layouts[i % 2 == 0 ? 0 : 2], 0);
        struct wire_step step = {0};
        assert_ok(wire_step_copy(&step, &(struct forward_step){&wrong[i], 1, NULL}, &err), err);
        assert_ok(wire_step_send(&step, links[0], (struct range){1, 2}, &err), err);
        ck_assert_int_eq(channel_receive(links[0]->steps[1], &(struct rank_times){0},
                                         sizeof(struct rank_times), TIMEOUT_MS, &err),
                         STATUS_UNAVAILABLE);
        assert_fails(rank_links_check(links[1], &err), STATUS_INVALID, err, "does not fit");
        wire_step_free(&step);
        stop_followers();
    }
    generated_destroy(weights);
}
END_TEST

SUITE(ranks)
{
    tcase_add_loop_test(tests, a_group_gives_the_bits_of_one_engine, 0, LAYOUT_FP8 + 1);
    tcase_add_loop_test(tests, a_group_reads_and_writes_the_blocks_of_one_engine, 0,
                        COUNT_OF(layouts));
    tcase_add_loop_test(tests,
                        a_stream_of_latents_moves_between_a_group_and_one_engine_with_its_tail, 0,
                        COUNT_OF(layouts));
    tcase_add_loop_test(tests, no_token_leaves_once_a_rank_is_lost_or_damaged, 0,
                        2 * COUNT_OF(layouts));
    tcase_add_test(tests, a_rank_refuses_a_step_that_does_not_fit);
}
