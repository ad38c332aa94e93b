/* test_experts.c: whatever the kernel's shape, a route's result has the bits of a plain matmul; and
 * experts come and go cheaply. kernels/check compares the operations with float64. */
#include <stdlib.h>

#include "base/macros.h"
#include "base/random.h"
#include "cuda/matmul_rig.h"
#include "cuda_sim/control.h"
#include "kernels/cuda/backend_state.h"
#include "kernels/cuda/cuda_backend.h"

#include "support/suite.h"

enum {
    TOKENS = 5,
    COLUMNS = 150,
    ROWS = 90,
    STRIDE = ROUND_UP(ROWS, TILE_ROWS),
    KINDS = 3, /* Of weights. Expert e has those of e % KINDS. */
    EXPERTS = 301,
    MAX_ROUTES = 300,
    FIRST_COLUMN = TILE_ROWS, /* Of the shard that is computed. */
};

static struct layer {
    struct backend *backend;
    struct host_rows tokens;
    struct device_expert kinds[KINDS], experts[EXPERTS];
    const float *expanded[KINDS], *projected[KINDS]; /* [token][STRIDE], from plain matmuls. */
    struct expert_route routes[MAX_ROUTES];
    struct buffer *device_routes;
    struct activations in, route_in, outs[2];
} layer;

static struct activations upload(struct host_rows rows, uint32_t count)
{
    return (struct activations){matmul_rig_upload(rows.values, sizeof(float) * count * rows.stride),
                                rows.stride};
}

static const float *plain_matmul(const struct matrix *weights, bool gated)
{
    const struct activations out = upload(matmul_rig_random_rows(TOKENS, ROWS), TOKENS);
    const struct matmul_op op = {
        .in = layer.in,
        .rows = TOKENS,
        .outputs = {{weights[0], NULL, {0, ROWS}, out}, {weights[gated], NULL, {0, ROWS}, out}},
        .output_count = 1 + gated,
        .activation = gated ? ACTIVATION_SILU : ACTIVATION_NONE,
        .gated = gated,
    };
    layer.backend->ops->matmul(layer.backend, &op);
    return matmul_rig_download(out.buffer, (size_t)TOKENS * STRIDE);
}

/* `orders` has seeds for matmul_rig_order(), or is NULL. */
static void make_mixed_layer(const enum layout layouts[EXPERT_MATRIX_COUNT],
                             const uint8_t (*orders)[EXPERT_MATRIX_COUNT])
{
    struct error err;
    layer = (struct layer){.backend = matmul_rig_backend(),
                           .tokens = matmul_rig_random_rows(TOKENS, COLUMNS)};
    const struct backend_limits limits = {.experts = EXPERTS, .routes = MAX_ROUTES};
    assert_ok(layer.backend->ops->reserve(layer.backend, &limits, &err), err);
    layer.in = upload(layer.tokens, TOKENS);
    layer.route_in = upload(matmul_rig_random_rows(MAX_ROUTES, COLUMNS), MAX_ROUTES);
    layer.device_routes = matmul_rig_upload(layer.routes, sizeof layer.routes);
    for (int i = 0; i < 2; i++)
        layer.outs[i] = upload(matmul_rig_random_rows(MAX_ROUTES + 1, ROWS), MAX_ROUTES + 1);
    for (int kind = 0; kind < KINDS; kind++) {
        struct matrix *matrices = layer.kinds[kind].matrices;
        for (int i = 0; i < EXPERT_MATRIX_COUNT; i++) {
            struct packed_matrix packed = matmul_rig_pack(
                layouts[i], matmul_rig_random_rows(1, ROWS * COLUMNS).values, ROWS, COLUMNS);
            packed.column_order = matmul_rig_order(COLUMNS, orders != NULL ? orders[kind][i] : 0);
            matrices[i] = matmul_rig_share(&packed);
        }
        layer.expanded[kind] = plain_matmul(&matrices[EXPERT_GATE], true);
        layer.projected[kind] = plain_matmul(&matrices[EXPERT_DOWN], false);
    }
}

static void make_layer(enum layout layout)
{
    make_mixed_layer((const enum layout[]){layout, layout, layout}, NULL);
}

/* Only `present` experts are there. The first takes about half of the routes, or more. */
static void draw_routes(uint32_t count, uint32_t present, uint64_t random)
{
    const struct backend_ops *ops = layer.backend->ops;
    uint32_t ids[EXPERTS] = {0};
    memset(layer.experts, 0, sizeof layer.experts);
    for (uint32_t i = 0, id = random_below(&random, EXPERTS); i < present; i++, id += 100) {
        ids[i] = id % EXPERTS;
        layer.experts[ids[i]] = layer.kinds[ids[i] % KINDS];
    }
    const size_t row_bytes = layer.tokens.stride * sizeof(float);
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t expert = ids[random_below(&random, 2) * random_below(&random, present)];
        layer.routes[i] = (struct expert_route){random_below(&random, TOKENS), expert, 1};
        ops->write(layer.backend, layer.route_in.buffer, i * row_bytes,
                   host_row(layer.tokens, layer.routes[i].row), row_bytes);
    }
    ops->write(layer.backend, layer.device_routes, 0, layer.routes, sizeof layer.routes);
}

static void assert_routes_match(uint32_t count)
{
    static const float zeros[(MAX_ROUTES + 1) * STRIDE];
    const struct backend_ops *ops = layer.backend->ops;
    for (int i = 0; i < 2; i++)
        ops->write(layer.backend, layer.outs[i].buffer, 0, zeros, sizeof zeros);
    ops->group_routes(layer.backend, layer.device_routes, count, EXPERTS);
    for (int expanding = 0; expanding < 2; expanding++)
        ops->expert_matmul(layer.backend, &(struct expert_matmul_op){
                                              .in = expanding ? layer.in : layer.route_in,
                                              .out = layer.outs[expanding],
                                              .in_rows = expanding ? TOKENS : count,
                                              .experts = layer.experts,
                                              .columns = {FIRST_COLUMN, STRIDE},
                                              .expanding = expanding,
                                              .activation = ACTIVATION_SILU,
                                          });
    for (int expanding = 0; expanding < 2; expanding++) {
        const float *got = matmul_rig_download(layer.outs[expanding].buffer, COUNT_OF(zeros));
        for (uint32_t i = 0; i <= count; i++, got += STRIDE) {
            float expected[STRIDE] = {0};
            if (i < count) {
                const struct expert_route route = layer.routes[i];
                const float *plain =
                    (expanding ? layer.expanded : layer.projected)[route.expert % KINDS];
                memcpy(expected + FIRST_COLUMN, plain + (size_t)route.row * STRIDE + FIRST_COLUMN,
                       (STRIDE - FIRST_COLUMN) * sizeof(float));
            }
            ck_assert_msg(memcmp((const char *)got, (const char *)expected, sizeof expected) == 0,
                          "route %u of %u differs", i, count);
        }
    }
}

/* The mean count of an expert's routes picks the shape: these take each one. */
static void assert_every_shape_matches(void)
{
    static const uint32_t loads[][2] = {{1, 1}, {24, 4}, {20, 2}, {40, 1}, {70, 1}};
    for (size_t i = 0; i < COUNT_OF(loads); i++) {
        draw_routes(loads[i][0], loads[i][1], i);
        assert_routes_match(loads[i][0]);
    }
}

START_TEST(every_shape_gives_the_bits_of_a_plain_matmul)
{
    make_layer(layout_sample(_i));
    assert_every_shape_matches();
}
END_TEST

/* A warp of the sort takes its routes in two rounds, and one expert's fill several tasks. */
START_TEST(many_routes_find_their_experts)
{
    make_layer(LAYOUT_Q4);
    draw_routes(MAX_ROUTES, _i == 0 ? 40 : 2, 1);
    assert_routes_match(MAX_ROUTES);
}
END_TEST

/* Between them, these take the kernels of each kind of code. */
START_TEST(the_three_matrices_may_differ_in_layout)
{
    const enum layout fp8 =
        layout_with(LAYOUT_FP8, (struct layout_parameters){128, LAYOUT_F32, false});
    const enum layout mixes[][EXPERT_MATRIX_COUNT] = {
        {LAYOUT_Q2_K, LAYOUT_F32, LAYOUT_Q3_K},
        {LAYOUT_Q4_K, LAYOUT_Q5_K, LAYOUT_Q6_K},
        {LAYOUT_NF4, LAYOUT_INT8, fp8},
    };
    make_mixed_layer(mixes[_i], NULL);
    assert_every_shape_matches();
}
END_TEST

/* Gates and ups share their launches only where every expert's two orders are equal. */
START_TEST(each_matrix_may_have_a_column_order_of_its_own)
{
    static const uint8_t orders[][KINDS][EXPERT_MATRIX_COUNT] = {
        {{1, 1, 2}, {0, 0, 3}, {4, 4, 0}},
        {{1, 1, 2}, {0, 3, 4}, {5, 6, 7}},
    };
    make_mixed_layer((const enum layout[]){LAYOUT_INT4, LAYOUT_INT4, LAYOUT_INT4}, orders[_i]);
    cuda_of(layer.backend)->scratch_bytes = 8192; /* Two turns. */
    draw_routes(24, 6, 1);
    const uint64_t before = sim_read_counters().kernels_run;
    assert_routes_match(24);
    ck_assert_uint_eq(sim_read_counters().kernels_run - before, 1 + 2 * 2 * (2 + _i));
}
END_TEST

START_TEST(routes_that_overflow_the_scratch_take_turns)
{
    make_layer(LAYOUT_Q8);
    cuda_of(layer.backend)->scratch_bytes = 4096; /* Seven routes. */
    draw_routes(30, 4, 1);
    const uint64_t before = sim_read_counters().kernels_run;
    assert_routes_match(30);
    ck_assert_uint_eq(sim_read_counters().kernels_run - before, 1 + 2 * 2 * DIV_UP(30, 7));
}
END_TEST

START_TEST(one_graph_serves_while_routes_and_experts_change)
{
    make_layer(LAYOUT_Q4);
    const struct cuda_graph_counts before = cuda_backend_graph_counts(layer.backend);
    for (uint64_t step = 0; step < 4; step++) {
        draw_routes(6, 2, step);
        assert_routes_match(6);
    }
    const struct cuda_graph_counts after = cuda_backend_graph_counts(layer.backend);
    ck_assert_uint_eq(after.built - before.built, 1);
    ck_assert_uint_eq(after.replayed - before.replayed, 3);
}
END_TEST

static void assert_first_weight(struct matrix matrix, float expected)
{
    struct backend *backend = matmul_rig_backend();
    const struct activations out = upload(matmul_rig_random_rows(1, 1), 1);
    backend->ops->embed(backend, &(struct embed_op){matrix, &(uint32_t){0}, 1, .out = out});
    ck_assert(*matmul_rig_download(out.buffer, 1) == expected);
}

START_TEST(many_matrices_share_allocations_and_reuse_their_room)
{
    enum {
        COUNT = 600
    };
    _Alignas(MATRIX_ALIGNMENT) static float tiles[COUNT][TILE_ROWS * BLOCK_COLUMNS];
    static struct matrix matrices[COUNT];
    struct error err;
    struct backend *backend = matmul_rig_backend();
    const struct sim_counters empty = sim_read_counters();
    struct sim_counters full = empty;
    for (int step = 1; step <= 2; step++) { /* All of them, and then every other one again. */
        for (int i = 0; i < COUNT && step == 2; i += step)
            backend->ops->drop_matrix(backend, matrices[i].buffer);
        for (int i = 0; i < COUNT; i += step) {
            tiles[i][0] = (float)(i * step);
            const struct packed_matrix packed = {LAYOUT_F32, 1, 1, tiles[i], 0, NULL};
            assert_ok(backend->ops->share_matrix(backend, &packed, &matrices[i], &err), err);
        }
        full = step == 1 ? sim_read_counters() : full;
    }
    ck_assert_uint_le(full.allocations - empty.allocations, COUNT / 5);
    ck_assert_uint_le(full.device_bytes - empty.device_bytes, sizeof tiles + sizeof tiles / 16);
    const uint64_t held_bytes = sim_read_counters().device_bytes;
    ck_assert_uint_le(held_bytes, full.device_bytes);
    for (int i = 0; i < COUNT; i += 37)
        assert_first_weight(matrices[i], tiles[i][0]);
    const uint64_t with_outputs = sim_read_counters().device_bytes;
    for (int i = 0; i < COUNT; i++)
        backend->ops->drop_matrix(backend, matrices[i].buffer);
    ck_assert_uint_eq(with_outputs - sim_read_counters().device_bytes,
                      held_bytes - empty.device_bytes);
}
END_TEST

/* The first 32 matrices of a size have allocations of their own, and the next two share one. */
START_TEST(a_dropped_matrix_lasts_for_the_work_that_was_issued)
{
    enum {
        COUNT = 34
    };
    _Alignas(MATRIX_ALIGNMENT) static float tiles[COUNT][TILE_ROWS * BLOCK_COLUMNS];
    struct matrix matrices[COUNT], *last = &matrices[COUNT - 1];
    struct error err;
    struct backend *backend = matmul_rig_backend();
    const struct activations out = upload(matmul_rig_random_rows(1, 1), 1);
    struct packed_matrix packed = {LAYOUT_F32, 1, 1, NULL, 0, NULL};
    tiles[COUNT - 1][0] = 0;
    for (int i = 0; i < COUNT; i++) {
        packed.data = tiles[i];
        assert_ok(backend->ops->share_matrix(backend, &packed, &matrices[i], &err), err);
    }
    const void *slot = cuda_address(last->buffer);
    for (int round = 0; round < 8; round++) {
        backend->ops->embed(backend, &(struct embed_op){*last, &(uint32_t){0}, 1, .out = out});
        (void)backend->ops->fence(backend);
        backend->ops->drop_matrix(backend, last->buffer);
        tiles[COUNT - 1][0]++;
        assert_ok(backend->ops->share_matrix(backend, &packed, last, &err), err);
        ck_assert_ptr_eq(cuda_address(last->buffer), slot);
        ck_assert(*matmul_rig_download(out.buffer, 1) == (float)round);
    }
    for (int i = 0; i < COUNT; i++)
        backend->ops->drop_matrix(backend, matrices[i].buffer);
}
END_TEST

SUITE(experts)
{
    tcase_add_checked_fixture(tests, matmul_rig_start, matmul_rig_stop);
    tcase_add_loop_test(tests, every_shape_gives_the_bits_of_a_plain_matmul, 0,
                        matmul_rig_sample_count());
    tcase_add_loop_test(tests, many_routes_find_their_experts, 0, 2);
    tcase_add_loop_test(tests, the_three_matrices_may_differ_in_layout, 0, 3);
    tcase_add_loop_test(tests, each_matrix_may_have_a_column_order_of_its_own, 0, 2);
    tcase_add_test(tests, routes_that_overflow_the_scratch_take_turns);
    tcase_add_test(tests, one_graph_serves_while_routes_and_experts_change);
    tcase_add_test(tests, many_matrices_share_allocations_and_reuse_their_room);
    tcase_add_test(tests, a_dropped_matrix_lasts_for_the_work_that_was_issued);
}
