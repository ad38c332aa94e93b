/* test_matmul.c: the CUDA matmul is accurate, and its bits do not depend on how it is launched. */
#include <math.h>

#include "base/macros.h"
#include "cuda/matmul_asserts.h"
#include "engine/seeded.h"
#include "kernels/cuda/buffer.h"
#include "kernels/cuda/operations.h"
#include "support/suite.h"

/* Between them, these take every kernel of every layout. */
static const struct matmul_run every_kernel[] = {
    {.tokens = {66, 67}, .sm_count = 2},       {.tokens = {60, 63}, .sm_count = H100_SMS},
    {.tokens = {5, 18}, .sm_count = 3},        {.tokens = {30, 67}, .sm_count = 1},
    {.tokens = {0, 35}, .sm_count = H100_SMS}, {.tokens = {13, 32}, .sm_count = 1},
};

START_TEST(every_kernel_gives_the_same_bits)
{
    static const uint32_t kernel_counts[BLOCK_LAYOUT_COUNT] = {3, 4, 4, 6, 6, 6};
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){.tokens = 67,
                                                                     .columns = 270,
                                                                     .layouts = {layout_sample(_i)},
                                                                     .rows = {75},
                                                                     .accumulate = true});
    assert_runs_agree(rig, every_kernel, COUNT_OF(every_kernel));
    ck_assert_uint_eq(rig->kernel_count, _i < BLOCK_LAYOUT_COUNT ? kernel_counts[_i] : 4);
}
END_TEST

START_TEST(every_kernel_gates_alike)
{
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 67,
        .columns = 40,
        .layouts = {layout_sample(_i), layout_sample(_i)},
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
        .layouts = {layout_sample(_i)},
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
    {{LAYOUT_Q4_K, LAYOUT_Q4_K, LAYOUT_Q6_K}, false, 2},
    {{LAYOUT_Q4, LAYOUT_Q8}, true, 2},
    {{LAYOUT_Q5_0, LAYOUT_NF4}, true, 2},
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
    const enum layout layout = (const enum layout[]){LAYOUT_F16, LAYOUT_Q4, LAYOUT_INT4}[_i / 4];
    const uint32_t tokens = _i & 2 ? 17 : 2;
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
        .tokens = COUNT_OF(sizes), .columns = 64, .layouts = {layout_sample(_i)}, .rows = {32}});
    for (uint32_t token = 0; token < COUNT_OF(sizes); token++)
        for (uint32_t column = 0; column < 64; column++)
            host_row(rig->inputs, token)[column] *= sizes[token];
    const struct matmul_run runs[] = {{.tokens = {0, 1}}, {.tokens = {3, 4}}};
    assert_runs_agree(rig, runs, COUNT_OF(runs));
}
END_TEST

START_TEST(a_value_that_is_not_finite_reaches_its_own_row_alone)
{
    const uint32_t tokens = _i % 2 ? 17 : 4;
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = tokens, .columns = 40, .layouts = {layout_sample(_i / 2)}, .rows = {20}});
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
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){.tokens = 1,
                                                                     .columns = 32,
                                                                     .layouts = {layout_sample(_i)},
                                                                     .rows = {32},
                                                                     .norm = NORM_RMS});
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
            .outputs = {{.weights = {(struct buffer *)&other, layout_sample(_i), size[0], size[1],
                                     0},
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
    /* The largest shape's ring has four stages at 4 bits, and three at 8. */
    const enum layout layout = _i < BLOCK_LAYOUT_COUNT ? _i : _i % 2 ? LAYOUT_Q4_K : LAYOUT_INT8;
    struct matmul_rig *rig = matmul_rig_create((struct matmul_shape){
        .tokens = 500, .columns = 2200, .layouts = {layout}, .rows = {300}, .norm = NORM_RMS});
    assert_runs_agree(rig, runs, COUNT_OF(runs));
}
END_TEST

SUITE(matmul)
{
    const int layouts = matmul_rig_sample_count();
    tcase_add_checked_fixture(tests, matmul_rig_start, matmul_rig_stop);
    tcase_add_loop_test(tests, every_kernel_gives_the_same_bits, 0, layouts);
    tcase_add_loop_test(tests, every_kernel_gates_alike, 0, layouts);
    tcase_add_loop_test(tests, long_rows_give_the_same_bits, 0, layouts);
    tcase_add_test(tests, a_row_too_long_for_shared_memory_is_prepared_apart);
    tcase_add_test(tests, many_tokens_give_the_same_bits);
    tcase_add_loop_test(tests, outputs_may_differ_in_layout_and_size, 0, COUNT_OF(mixes));
    tcase_add_loop_test(tests, a_shard_gives_the_same_bits_in_its_own_tiles_alone, 0, 12);
    tcase_add_loop_test(tests, inputs_far_outside_the_range_of_f16_stay_accurate, 0, layouts);
    tcase_add_loop_test(tests, a_value_that_is_not_finite_reaches_its_own_row_alone, 0,
                        2 * layouts);
    tcase_add_loop_test(tests, a_row_of_zeros_gives_zeros, 0, layouts);
    tcase_add_loop_test(tests, real_sizes_fill_an_h100_within_its_limits, 0, layouts);
    if (is_full_run())
        tcase_add_loop_test(tests, one_token_alone_and_in_a_large_batch_agree, 0,
                            BLOCK_LAYOUT_COUNT + 2);
}
