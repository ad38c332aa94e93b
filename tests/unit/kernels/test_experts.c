/* test_experts.c: an expert gives a token the bits that a dense matmul would. */
#include "base/macros.h"
#include "base/random.h"
#include "kernels/expert_ops.h"
#include "rig.h"
#include "support/suite.h"

enum {
    EXPERTS = 3,
    SIZE = 77, /* Of inputs and outputs. */
    TOKENS = 130,
    ROUTES = 400,
};

static struct matrix make_matrix(enum layout layout, uint64_t *random)
{
    float rows[TILE_ROWS * SIZE];
    struct buffer *buffer = rig_buffer(layout_matrix_bytes(layout, SIZE, SIZE));
    for (uint32_t first = 0; first < SIZE; first += TILE_ROWS) {
        for (size_t i = 0; i < COUNT_OF(rows); i++)
            rows[i] = random_signed(random);
        ck_assert(layout_pack_tile(layout, rows, MIN_OF(SIZE - first, (uint32_t)TILE_ROWS), SIZE,
                                   buffer->data + layout_matrix_bytes(layout, first, SIZE)));
    }
    return (struct matrix){buffer, layout, SIZE, SIZE, 0};
}

static void compare_with_dense(struct backend *backend, const struct expert_matmul_op *op,
                               const struct expert_route *routes, uint32_t count,
                               struct activations dense)
{
    backend->ops->expert_matmul(backend, op);
    for (uint32_t expert = 0; expert < EXPERTS; expert++) {
        const struct matrix *own = op->experts[expert].matrices;
        const struct matmul_op product = {
            .in = op->in,
            .rows = op->in_rows,
            .outputs = {{own[op->expanding ? EXPERT_GATE : EXPERT_DOWN], NULL, op->columns, dense},
                        {own[EXPERT_UP], NULL, op->columns, dense}},
            .output_count = 1 + op->expanding,
            .activation = op->expanding ? op->activation : ACTIVATION_NONE,
            .gated = op->expanding,
        };
        backend->ops->matmul(backend, &product);
        for (uint32_t i = 0; i < count; i++)
            if (routes[i].expert == expert)
                ck_assert_msg(memcmp(cpu_row(op->out, i),
                                     cpu_row(dense, op->expanding ? routes[i].row : i),
                                     dense.stride * sizeof(float)) == 0,
                              "route %u of %u", i, count);
    }
}

START_TEST(any_number_of_routes_gives_the_bits_of_a_dense_matmul)
{
    const struct backend_limits limits = {
        .rows = ROUTES, .columns = SIZE, .experts = EXPERTS, .routes = ROUTES};
    struct backend *backend = rig_start(3, limits);
    uint64_t random = (uint64_t)_i;
    struct device_expert experts[EXPERTS]; /* Odd cases give their matrices different layouts. */
    for (int i = 0; i < EXPERTS * EXPERT_MATRIX_COUNT; i++)
        experts[i % EXPERTS].matrices[i / EXPERTS] = make_matrix(
            layout_sample((_i + (_i % 2 == 0 ? 0 : i / EXPERTS)) % LAYOUT_SAMPLE_COUNT), &random);
    const struct activations in = rig_random_rows(TOKENS, SIZE, 1),
                             expanded = rig_random_rows(ROUTES, SIZE, 1),
                             out = rig_random_rows(ROUTES, SIZE, 1),
                             dense = rig_random_rows(ROUTES, SIZE, 1);
    struct buffer *buffer = rig_buffer(ROUTES * sizeof(struct expert_route));
    struct expert_route *routes = (struct expert_route *)buffer->data;
    const struct range all = {0, out.stride};
    for (uint32_t count = 1; count <= ROUTES; count = 3 * count + 1) {
        for (uint32_t i = 0; i < count; i++)
            routes[i] = (struct expert_route){random_below(&random, TOKENS),
                                              random_below(&random, 2 * EXPERTS - 1) / 2, 1};
        backend->ops->group_routes(backend, buffer, count, EXPERTS);
        compare_with_dense(
            backend,
            &(struct expert_matmul_op){in, expanded, TOKENS, experts, all, true, ACTIVATION_SILU},
            routes, count, dense);
        compare_with_dense(
            backend,
            &(struct expert_matmul_op){expanded, out, count, experts, all, .expanding = false},
            routes, count, dense);
    }
    rig_stop();
}
END_TEST

SUITE(experts)
{
    tcase_add_loop_test(tests, any_number_of_routes_gives_the_bits_of_a_dense_matmul, 0,
                        LAYOUT_SAMPLE_COUNT);
}
