/* test_replica_fit.c: when a replica counts as paged. */
#include <string.h>

#include "base/macros.h"
#include "support/suite.h"
#include "worker/replica_fit.h"

/* Two workers of `serve`, with 12 GiB each. */
static const struct {
    uint64_t weight_gib; /* Of a rank. */
    uint32_t tp;
    bool divided, paged;
} cases[] = {
    {15, 1, .divided = true, .paged = false},
    {25, 1, .divided = true, .paged = true},
    {15, 1, .divided = false, .paged = true},
    {15, 2, .divided = true, .paged = true},
};

START_TEST(weights_that_workers_share_count_once)
{
    static struct model model = {.weights.description = {.layer_count = 2,
                                                         .head_count = 2,
                                                         .kv_head_count = 2,
                                                         .head_dim = 32,
                                                         .max_context = 1024}};
    model.packed_bytes = cases[_i].weight_gib * GIB;
    struct placed_replica placement = {.seat.layout = {.tp = cases[_i].tp, .pp = 1}};
    if (cases[_i].tp > 1)
        strcpy(placement.seat.group, "g");
    const struct worker_options options = {.memory_bytes = 12 * GIB,
                                           .serve_workers = 2,
                                           .memory_is_divided = cases[_i].divided,
                                           .max_batch = 4};
    struct backend backend = {.device.kind = DEVICE_CPU};
    struct model_facts facts = {0};
    struct engine_options engine;
    struct error err;
    assert_ok(replica_fit(&model, &placement, &options, &backend, &(struct other_memory){0}, &facts,
                          &engine, &err),
              err);
    ck_assert_int_eq(facts.paged, cases[_i].paged);
}
END_TEST

SUITE(replica_fit)
{
    tcase_add_loop_test(tests, weights_that_workers_share_count_once, 0, COUNT_OF(cases));
}
