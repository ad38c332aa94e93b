/* test_matmul.c: the CUDA matmul is accurate, and its bits do not depend on how it is launched. */
#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "cuda/matmul_rig.h"
#include "kernels/cuda/buffer.h"
#include "kernels/cuda/operations.h"
#include "support/suite.h"

enum {
    H100_SMS = 132
};

/* Twice the largest relative error of rounding one operand: to 16, 11 or 8 bits. */
static const double tolerances[LAYOUT_DEVICE_COUNT] = {
    [LAYOUT_F32] = 0x1p-15, [LAYOUT_F16] = 0x1p-10, [LAYOUT_BF16] = 0x1p-7,
    [LAYOUT_Q8] = 0x1p-10,  [LAYOUT_Q4] = 0x1p-10,  [LAYOUT_FP8] = 0x1p-10,
};

static void assert_accurate(const struct matmul_rig *rig, const struct matmul_results *results,
                            uint32_t token)
{
    const struct matmul_shape *shape = &rig->shape;
    for (uint32_t i = 0; i < MATMUL_MAX_OUTPUTS && results->outputs[i].values != NULL; i++) {
        const double tolerance =
            tolerances[shape->layouts[i]] + (shape->gated ? tolerances[shape->layouts[1]] : 0);
        const double error = matmul_rig_error(rig, results, i, token);
        ck_assert_msg(error < tolerance, "output %u of token %u is off by %g", i, token, error);
        const float *row = host_row(results->outputs[i], token);
        for (uint32_t column = shape->rows[i]; column < results->outputs[i].stride; column++)
            ck_assert(row[column] == 0.0F);
    }
}

static void assert_same(const struct matmul_results *a, const struct matmul_results *b,
                        struct range tokens)
{
    for (uint32_t i = 0; i < MATMUL_MAX_OUTPUTS && a->outputs[i].values != NULL; i++) {
        const size_t bytes = sizeof(float) * a->outputs[i].stride * (tokens.end - tokens.begin);
        ck_assert_msg(memcmp((const char *)host_row(a->outputs[i], tokens.begin),
                             (const char *)host_row(b->outputs[i], tokens.begin), bytes) == 0,
                      "output %u differs in tokens %u to %u", i, tokens.begin, tokens.end);
    }
}

/* The whole batch is accurate, and each of the runs repeats its bits. The simulator draws new
 * orders of blocks, warps and lanes for every launch. */
static void assert_runs_agree(struct matmul_rig *rig, const struct matmul_run *runs, size_t count)
{
    const struct matmul_results whole = matmul_rig_run(rig, (struct matmul_run){0});
    const uint32_t tokens = rig->shape.tokens;
    for (uint32_t token = 0; token < tokens; token += DIV_UP(tokens, 8))
        assert_accurate(rig, &whole, token);
    assert_accurate(rig, &whole, tokens - 1);
    for (size_t i = 0; i < count; i++) {
        const struct matmul_results part = matmul_rig_run(rig, runs[i]);
        assert_same(&whole, &part, runs[i].tokens);
    }
}

/* Between them, these take every kernel of every layout. */
static const struct matmul_run every_kernel[] = {
    {.tokens = {66, 67}, .sm_count = 2},       {.tokens = {60, 63}, .sm_count = H100_SMS},
    {.tokens = {5, 18}, .sm_count = 3},        {.tokens = {30, 67}, .sm_count = 1},
    {.tokens = {0, 35}, .sm_count = H100_SMS}, {.tokens = {13, 32}, .sm_count = 1},
};

START_TEST(every_kernel_gives_the_same_bits)
{
    static const uint32_t kernel_counts[LAYOUT_DEVICE_COUNT] = {3, 4, 4, 6, 6, 6};
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 67, .columns = 270, .layouts = {_i}, .rows = {75}, .accumulate = true});
    assert_runs_agree(rig, every_kernel, COUNT_OF(every_kernel));
    ck_assert_uint_eq(rig->kernel_count, kernel_counts[_i]);
}
END_TEST

START_TEST(every_kernel_gates_alike)
{
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 67,
        .columns = 40,
        .layouts = {_i, _i},
        .rows = {140, 140},
        .activation = _i % 2 ? ACTIVATION_GELU_TANH : ACTIVATION_SILU,
        .biased = true,
        .gated = true,
        .accumulate = _i % 2,
    });
    assert_runs_agree(rig, every_kernel, COUNT_OF(every_kernel));
}
END_TEST

/* Rings wrap, a warp's part outlasts its registers, and the last part and run are short. */
START_TEST(long_rows_give_the_same_bits)
{
    const struct matmul_run runs[] = {
        {.tokens = {16, 17}}, {.tokens = {2, 4}}, {.tokens = {7, 17}}};
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 17,
        .columns = _i >= LAYOUT_Q8 ? 4400 : 1100,
        .layouts = {_i},
        .rows = {40},
        .norm = _i % 2 ? NORM_LAYER : NORM_RMS,
    });
    assert_runs_agree(rig, runs, COUNT_OF(runs));
}
END_TEST

START_TEST(a_row_too_long_for_shared_memory_is_prepared_apart)
{
    struct matmul_rig *rig = matmul_rig_create(
        (struct matmul_shape){.tokens = 1, .columns = 41600, .layouts = {LAYOUT_Q4}, .rows = {9}});
    assert_runs_agree(rig, NULL, 0);
    ck_assert_uint_eq(rig->launch_count, 2);
}
END_TEST

/* More tokens than one band of blocks, which the next band does not fill. */
START_TEST(many_tokens_give_the_same_bits)
{
    const struct matmul_run runs[] = {{.tokens = {0, 290}, .sm_count = 1000}};
    struct matmul_rig *rig = matmul_rig_create(
        (struct matmul_shape){.tokens = 290, .columns = 8, .layouts = {LAYOUT_BF16}, .rows = {33}});
    assert_runs_agree(rig, runs, COUNT_OF(runs));
}
END_TEST

static const struct {
    enum layout layouts[MATMUL_MAX_OUTPUTS];
    bool gated;
    uint32_t decode_launches;
} mixes[] = {
    {{LAYOUT_Q4, LAYOUT_Q4, LAYOUT_Q4}, false, 1},
    {{LAYOUT_BF16, LAYOUT_BF16, LAYOUT_BF16}, false, 2},
    {{LAYOUT_Q4, LAYOUT_F32, LAYOUT_Q4}, false, 3},
    {{LAYOUT_Q8, LAYOUT_F16, LAYOUT_BF16}, false, 5},
    {{LAYOUT_Q4, LAYOUT_Q8}, true, 2},
    {{LAYOUT_F16, LAYOUT_F32}, true, 4},
};

START_TEST(outputs_may_differ_in_layout_and_size)
{
    const struct matmul_run runs[] = {{.tokens = {3, 6}, .sm_count = 2}, {.tokens = {17, 18}}};
    const bool gated = mixes[_i].gated;
    struct matmul_shape shape = {
        .tokens = 18,
        .columns = 50,
        .rows = {70, gated ? 70 : 20, gated ? 0 : 33},
        .norm = NORM_RMS,
        .activation = ACTIVATION_SILU,
        .biased = true,
        .gated = gated,
    };
    memcpy(shape.layouts, mixes[_i].layouts, sizeof shape.layouts);
    struct matmul_rig *rig = matmul_rig_create(shape);
    assert_runs_agree(rig, runs, COUNT_OF(runs));
    ck_assert_uint_eq(rig->launch_count, mixes[_i].decode_launches);
}
END_TEST

/* The second output ends before the shard begins. */
START_TEST(a_shard_gives_the_same_bits_in_its_own_tiles_alone)
{
    const bool gated = _i & 1;
    const enum layout layout = _i & 2 ? LAYOUT_Q4 : LAYOUT_F16;
    const uint32_t tokens = _i & 4 ? 17 : 2;
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = tokens,
        .columns = 33,
        .layouts = {layout, layout, layout},
        .rows = {150, gated ? 150 : 20, gated ? 0 : 90},
        .biased = true,
        .gated = gated,
    });
    const struct matmul_results whole = matmul_rig_run(rig, (struct matmul_run){0});
    const struct matmul_results shard =
        matmul_rig_run(rig, (struct matmul_run){.columns = {40, 100}});
    for (uint32_t i = 0; i < (gated ? 1 : 3); i++) {
        const uint32_t stride = whole.outputs[i].stride;
        for (size_t at = 0; at < (size_t)tokens * stride; at++)
            if (at % stride < 32 || at % stride >= 128)
                whole.outputs[i].values[at] = rig->before.outputs[i].values[at];
    }
    assert_same(&whole, &shard, (struct range){0, tokens});
}
END_TEST

START_TEST(inputs_far_outside_the_range_of_f16_stay_accurate)
{
    static const float sizes[] = {1e30F, 3e5F, 1e-9F, 1e-33F};
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = COUNT_OF(sizes), .columns = 64, .layouts = {_i}, .rows = {32}});
    for (uint32_t token = 0; token < COUNT_OF(sizes); token++)
        for (uint32_t column = 0; column < 64; column++)
            host_row(rig->inputs, token)[column] *= sizes[token];
    const struct matmul_run runs[] = {{.tokens = {0, 1}}, {.tokens = {3, 4}}};
    assert_runs_agree(rig, runs, COUNT_OF(runs));
}
END_TEST

START_TEST(a_value_that_is_not_finite_reaches_its_own_row_alone)
{
    const uint32_t tokens = _i / LAYOUT_DEVICE_COUNT ? 17 : 4;
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = tokens, .columns = 40, .layouts = {_i % LAYOUT_DEVICE_COUNT}, .rows = {20}});
    const struct matmul_results clean = matmul_rig_run(rig, (struct matmul_run){0});
    host_row(rig->inputs, 0)[39] = NAN;
    host_row(rig->inputs, tokens - 1)[0] = -INFINITY;
    const struct matmul_results spoilt = matmul_rig_run(rig, (struct matmul_run){0});
    assert_same(&clean, &spoilt, (struct range){1, tokens - 1});
    for (uint32_t column = 0; column < TILE_ROWS; column++) {
        const float first = host_row(spoilt.outputs[0], 0)[column];
        const float last = host_row(spoilt.outputs[0], tokens - 1)[column];
        ck_assert(column < 20 ? isnan(first) && !isfinite(last) : first == 0.0F && last == 0.0F);
    }
}
END_TEST

START_TEST(a_row_of_zeros_gives_zeros)
{
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 1, .columns = 32, .layouts = {_i}, .rows = {32}, .norm = NORM_RMS});
    memset(rig->inputs.values, 0, 32 * sizeof(float));
    const struct matmul_results results = matmul_rig_run(rig, (struct matmul_run){0});
    for (uint32_t column = 0; column < 32; column++)
        ck_assert(results.outputs[0].values[column] == 0.0F);
}
END_TEST

struct counting_queue {
    struct cuda_queue queue;
    uint32_t blocks; /* Of the last launch. */
};

static void count_blocks(struct cuda_queue *queue, const struct cuda_launch *launch)
{
    ck_assert(launch->grid[0] <= INT32_MAX && launch->grid[1] == 1 && launch->grid[2] == 1);
    ck_assert_uint_le(launch->shared_bytes, CUDA_MAX_SHARED_BYTES);
    ((struct counting_queue *)queue)->blocks = launch->grid[0];
}

/* Nothing runs, so the buffers need no memory. */
START_TEST(real_sizes_fill_an_h100_within_its_limits)
{
    static const uint32_t sizes[][2] = {{4096, 4096}, {4096, 14336}, {128256, 8192}};
    static const uint32_t batches[] = {1, 8, 16, 64, 128, 512, 2048, 65536};
    _Alignas(256) char memory[512];
    struct cuda_buffer in = {.address = memory};
    struct cuda_buffer other = {.address = memory};
    for (size_t i = 0; i < COUNT_OF(sizes) * COUNT_OF(batches); i++) {
        const uint32_t *size = sizes[i % COUNT_OF(sizes)];
        const struct matmul_op op = {
            .in = {(struct buffer *)&in, size[1]},
            .rows = batches[i / COUNT_OF(sizes)],
            .outputs = {{.weights = {(struct buffer *)&other, _i, size[0], size[1], 0},
                         .columns = {0, size[0]},
                         .out = {(struct buffer *)&other, size[0]}}},
            .output_count = 1,
        };
        struct counting_queue counting = {{count_blocks, H100_SMS}, 0};
        cuda_matmul(&counting.queue, &op, memory);
        ck_assert_uint_ge(counting.blocks, 128);
    }
}
END_TEST

/* Several blocks each way in the largest shapes, whose rings wrap. */
START_TEST(one_token_alone_and_in_a_large_batch_agree)
{
    const struct matmul_run runs[] = {
        {.tokens = {499, 500}, .sm_count = H100_SMS},
        {.tokens = {250, 266}, .sm_count = 7},
        {.tokens = {100, 164}},
        {.tokens = {120, 160}, .sm_count = H100_SMS},
    };
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 500, .columns = 2200, .layouts = {_i}, .rows = {300}, .norm = NORM_RMS});
    assert_runs_agree(rig, runs, COUNT_OF(runs));
}
END_TEST

SUITE(matmul)
{
    tcase_add_checked_fixture(tests, matmul_rig_start, matmul_rig_stop);
    tcase_add_loop_test(tests, every_kernel_gives_the_same_bits, 0, LAYOUT_DEVICE_COUNT);
    tcase_add_loop_test(tests, every_kernel_gates_alike, 0, LAYOUT_DEVICE_COUNT);
    tcase_add_loop_test(tests, long_rows_give_the_same_bits, 0, LAYOUT_DEVICE_COUNT);
    tcase_add_test(tests, a_row_too_long_for_shared_memory_is_prepared_apart);
    tcase_add_test(tests, many_tokens_give_the_same_bits);
    tcase_add_loop_test(tests, outputs_may_differ_in_layout_and_size, 0, COUNT_OF(mixes));
    tcase_add_loop_test(tests, a_shard_gives_the_same_bits_in_its_own_tiles_alone, 0, 8);
    tcase_add_loop_test(tests, inputs_far_outside_the_range_of_f16_stay_accurate, 0,
                        LAYOUT_DEVICE_COUNT);
    tcase_add_loop_test(tests, a_value_that_is_not_finite_reaches_its_own_row_alone, 0,
                        2 * LAYOUT_DEVICE_COUNT);
    tcase_add_loop_test(tests, a_row_of_zeros_gives_zeros, 0, LAYOUT_DEVICE_COUNT);
    tcase_add_loop_test(tests, real_sizes_fill_an_h100_within_its_limits, 0, LAYOUT_DEVICE_COUNT);
    const char *full = getenv("SHOAL_TEST_FULL");
    if (full != NULL && strcmp(full, "1") == 0)
        tcase_add_loop_test(tests, one_token_alone_and_in_a_large_batch_agree, 0,
                            LAYOUT_DEVICE_COUNT);
}
