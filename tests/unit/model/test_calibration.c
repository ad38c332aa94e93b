/* test_calibration.c: what a calibration records, in how much memory, and what it is worth. */
#include <math.h>

#include "base/random.h"
#include "folders.h"
#include "model/generated.h"
#include "model/quantise/calibration.h"
#include "reference_logits.h"

enum {
    TOKEN_COUNT = 4000,
    CONTEXT = 300,
};

static const char *const shapes[] = {"tiny-gpt2", "tiny-moe-shared", "tiny-latent"};
static uint32_t tokens[TOKEN_COUNT];
static struct error err;

static struct calibration_options text_for(const struct model_weights *weights)
{
    uint64_t random = 3;
    for (size_t i = 0; i < TOKEN_COUNT; i++)
        tokens[i] = random_below(&random, weights->description.vocab_size);
    return (struct calibration_options){tokens, TOKEN_COUNT, .context = CONTEXT};
}

static struct calibration *calibrate(const struct model_weights *weights,
                                     struct calibration_options options)
{
    struct calibration *calibration = NULL;
    assert_ok(calibration_create(weights, &options, &calibration, &err), err);
    return calibration;
}

static struct model_weights *generate(const char *shape)
{
    struct model_weights *weights = NULL;
    assert_ok(generated_create(shape, LAYOUT_F32, 7, &weights, &err), err);
    return weights;
}

static void check_measured(const struct calibration *calibration, struct matrix_place place,
                           const struct packed_matrix *matrix)
{
    if (matrix->data == NULL)
        return;
    const struct input_moments *moments = calibration_inputs(calibration, place);
    ck_assert_ptr_nonnull(moments);
    ck_assert_uint_eq(moments->columns, ROUND_UP(matrix->columns, BLOCK_COLUMNS));
    for (uint32_t column = 0; column < moments->columns; column++)
        ck_assert(isnormal(*moments_diagonal(moments, column)));
}

START_TEST(every_matrix_is_measured_alike_on_any_thread_count)
{
    struct model_weights *weights = generate(shapes[_i]);
    struct calibration_options options = text_for(weights);
    struct calibration *one = calibrate(weights, options);
    options.thread_count = 3;
    struct calibration *three = calibrate(weights, options);
    size_t size_bytes = 0;
    const void *bytes = calibration_bytes(one, &size_bytes);
    ck_assert_mem_eq(bytes, calibration_bytes(three, &(size_t){0}), size_bytes);

    for (uint32_t index = 0; index < weights->description.layer_count; index++) {
        const struct layer_weights *layer = &weights->layers[index];
        for (enum matrix_role role = ROLE_QUERY; role <= ROLE_DOWN; role++)
            check_measured(one, (struct matrix_place){role, index, 0},
                           &layer->linears[role].matrix);
        check_measured(one, (struct matrix_place){ROLE_QUERY_DOWN, index, 0},
                       &layer->latent.matrices[LATENT_QUERY_DOWN]);
    }
    check_measured(one, (struct matrix_place){.role = ROLE_OUTPUT}, &weights->output);
    ck_assert_ptr_null(calibration_inputs(one, (struct matrix_place){.role = ROLE_EMBEDDING}));
    calibration_destroy(three);
    calibration_destroy(one);
    generated_destroy(weights);
}
END_TEST

START_TEST(an_expert_is_measured_on_its_own_tokens)
{
    struct model_weights *weights = generate("tiny-moe-shared");
    const struct gating *gating = &weights->description.moe.gating;
    struct calibration_options options = text_for(weights);
    options.token_count = 1;
    options.memory_bytes = 64 * KIB;
    struct calibration *calibration = calibrate(weights, options);
    const struct input_moments *shared =
        calibration_inputs(calibration, (struct matrix_place){ROLE_UP, 2, 0});
    uint32_t measured = 0;
    for (uint32_t expert = 0; expert < gating->expert_count; expert++) {
        const struct input_moments *up =
            calibration_inputs(calibration, (struct matrix_place){ROLE_EXPERT_UP, 2, expert});
        if (up == NULL)
            continue;
        measured++;
        ck_assert_uint_eq(up->span, 1);
        ck_assert_mem_eq(up->values, shared->values, up->columns * sizeof(float));
        check_measured(calibration, (struct matrix_place){ROLE_EXPERT_DOWN, 2, expert},
                       &weights->layers[2].moe.experts[expert].matrices[EXPERT_DOWN]);
    }
    ck_assert_uint_eq(measured, gating->top_k);
    calibration_destroy(calibration);
    generated_destroy(weights);
}
END_TEST

START_TEST(the_statistics_stay_within_their_memory)
{
    struct model_weights *weights = generate("tiny-moe-shared");
    struct calibration_options options = text_for(weights);
    options.token_count = 8;
    for (options.memory_bytes = MIB; options.memory_bytes >= 64 * KIB; options.memory_bytes /= 2) {
        struct calibration *calibration = calibrate(weights, options);
        size_t size_bytes = 0;
        calibration_bytes(calibration, &size_bytes);
        ck_assert_uint_le(size_bytes, options.memory_bytes);
        calibration_destroy(calibration);
    }
    struct calibration *none = NULL;
    assert_fails(calibration_create(weights, &options, &none, &err), STATUS_EXHAUSTED, err,
                 "takes at least");
    generated_destroy(weights);
}
END_TEST

START_TEST(a_bad_text_or_model_is_refused)
{
    struct model_weights *weights = generate("tiny-gpt2");
    struct calibration *none = NULL;
    struct calibration_options options = text_for(weights);
    options.context = weights->description.max_context + 1;
    assert_fails(calibration_create(weights, &options, &none, &err), STATUS_OUT_OF_RANGE, err,
                 "context");
    options = (struct calibration_options){tokens, 0, .context = CONTEXT};
    assert_fails(calibration_create(weights, &options, &none, &err), STATUS_INVALID, err,
                 "no tokens");
    options.token_count = 4;
    weights->description.embedding_scale = INFINITY;
    assert_fails(calibration_create(weights, &options, &none, &err), STATUS_OUT_OF_RANGE, err,
                 "not finite");
    tokens[3] = weights->description.vocab_size;
    assert_fails(calibration_create(weights, &options, &none, &err), STATUS_INVALID, err, "id 261");
    generated_destroy(weights);
}
END_TEST

START_TEST(calibrated_weights_give_closer_logits_and_another_fingerprint)
{
    const struct path folder = tiny_model("llama3");
    struct model *exact = open_model(folder.text, (struct model_options){0});
    struct calibration *calibration = calibrate(&exact->weights, text_for(&exact->weights));
    struct backend *backend = NULL;
    assert_ok(backend_create_cpu(isa_best(), 1, &backend, &err), err);
    struct model *models[2];
    double errors[2];
    for (int i = 0; i < 2; i++) {
        const struct quantisation quant = {RECIPE_Q2_K, .calibration = i ? calibration : NULL};
        models[i] = open_model(folder.text, (struct model_options){true, .quant = quant});
        errors[i] = compare_with_reference(backend, "llama3", i ? "calibrated q2_k" : "q2_k",
                                           &models[i]->weights)
                        .relative_rms;
    }
    ck_assert_double_lt(errors[1], 0.9 * errors[0]);
    ck_assert_mem_ne(models[0]->fingerprint, models[1]->fingerprint, MODEL_FINGERPRINT_BYTES);
    model_close(models[0]);
    model_close(models[1]);
    backend_destroy(backend);
    calibration_destroy(calibration);
    model_close(exact);
}
END_TEST

SUITE(calibration)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, every_matrix_is_measured_alike_on_any_thread_count, 0,
                        COUNT_OF(shapes));
    tcase_add_test(tests, an_expert_is_measured_on_its_own_tokens);
    tcase_add_test(tests, the_statistics_stay_within_their_memory);
    tcase_add_test(tests, a_bad_text_or_model_is_refused);
    tcase_add_test(tests, calibrated_weights_give_closer_logits_and_another_fingerprint);
}
