/* test_engine.c: on the CUDA backend too, a request gets the same tokens, logprobs and digests
 * however it is run, with or without overlap. */
#include "cuda_sim/control.h"
#include "engine/meddler.h"
#include "engine/seeded.h"
#include "engine/trial.h"
#include "model/generated.h"

/* Short, for the simulator's sake: the first two share a block, and two outputs fill one. */
static const struct trial_lengths LENGTHS[TRIAL_REQUESTS] = {
    {{62, 63}, {4, 5}}, {{33, 36}, {4, 5}}, {{30, 31}, {4, 5}},
    {{8, 12}, {4, 5}},  {{1, 3}, {5, 7}},   {{2, 6}, {4, 5}},
};

static struct backend *new_cuda(void)
{
    struct backend *backend;
    struct error err;
    assert_ok(backend_create_cuda(0, &backend, &err), err);
    ck_assert(backend->asynchronous);
    return backend;
}

START_TEST(one_digest_across_batches_chunks_overlap_caches_resumes_and_preemptions)
{
    const char *shapes[] = {"tiny-llama",   "tiny-latent", "tiny-gpt2", "tiny-qwen3",
                            "tiny-mistral", "tiny-qwen2",  "tiny-moe",  "tiny-moe-shared"};
    struct trial *trial = calloc(1, sizeof *trial);
    trial->seed = (uint64_t)_i;
    trial->shape = shapes[(size_t)_i % COUNT_OF(shapes)];
    const enum layout act_order =
        layout_with(LAYOUT_INT4, (struct layout_parameters){64, LAYOUT_F16, true});
    const enum layout layouts[] = {LAYOUT_Q4, LAYOUT_FP8, LAYOUT_F32,  LAYOUT_F16, LAYOUT_BF16,
                                   LAYOUT_Q8, act_order,  LAYOUT_Q4_K, LAYOUT_NF4};
    trial->layout = layouts[(size_t)_i % COUNT_OF(layouts)];
    trial->weights = rig_model(trial->shape, trial->layout);
    trial->weights->description.kv_type = (_i + _i / KV_TYPE_COUNT) % KV_TYPE_COUNT;
    struct backend *backend = new_cuda();
    trial_prepare(trial, LENGTHS, backend);
    backend_destroy(backend);
    for (enum condition condition = 0; condition < CONDITION_COUNT; condition++) {
        backend = new_cuda();
        backend->asynchronous = (trial->seed + condition) % CONDITION_COUNT != RESUMED;
        trial_run(trial, backend, condition);
    }
    generated_destroy(trial->weights);
    free(trial);
}
END_TEST

START_TEST(an_engine_takes_the_memory_that_was_foretold)
{
    struct model_weights *weights = rig_model(_i == 0 ? "tiny-llama" : "tiny-latent", LAYOUT_F16);
    const struct model_description *description = &weights->description;
    struct backend *backend = new_cuda();
    const struct engine_options options[] = {
        {.kv_block_count = 2, .max_batch = 1, .prefill_tokens = 1},
        {.kv_block_count = 64, .max_batch = 1024, .prefill_tokens = 2048},
    };
    uint64_t unforetold_bytes[COUNT_OF(options)];
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        struct engine *engine;
        struct error err;
        uint64_t working_bytes;
        assert_ok(engine_working_bytes(backend, description, &options[i], &working_bytes, &err),
                  err);
        assert_ok(engine_create(backend, weights, &options[i], &engine, &err), err);
        unforetold_bytes[i] = sim_read_counters().device_bytes - working_bytes -
                              options[i].kv_block_count * engine_block_bytes(description);
        engine_destroy(engine);
    }
    /* The weights and the backend's own, whatever the options. */
    ck_assert_uint_eq(unforetold_bytes[0], unforetold_bytes[1]);
    backend_destroy(backend);
    generated_destroy(weights);
}
END_TEST

START_TEST(transfers_beside_the_steps_change_no_answer_and_outlast_the_engine)
{
    run_with_meddlers(new_cuda(), 0, rounds(2, 20));
}
END_TEST

SUITE(engine)
{
    tcase_add_test(tests, transfers_beside_the_steps_change_no_answer_and_outlast_the_engine);
    tcase_add_loop_test(tests, an_engine_takes_the_memory_that_was_foretold, 0, 2);
    tcase_add_loop_test(tests,
                        one_digest_across_batches_chunks_overlap_caches_resumes_and_preemptions, 0,
                        (int)rounds(1, 12));
}
