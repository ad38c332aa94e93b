/* test_latent.c: the CPU's latent attention is near float64, with one result on every ISA and
 * thread count; and the checks that say so find planted faults. */
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/check/operation_checks.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/latent_ops.h"
#include "support/suite.h"

#define PLANT(ops, planted, name) ((ops).name = (planted)->name ? (planted)->name : (ops).name)

static enum status check_on(enum isa isa, uint32_t threads, const struct backend_ops *planted,
                            uint64_t *digest, struct error *err)
{
    struct check_run run = {.size = CHECK_SMALL, .random = 1};
    assert_ok(backend_create_cpu(isa, threads, &run.backend, err), *err);
    struct backend_ops ops = *run.backend->ops;
    if (planted != NULL) {
        PLANT(ops, planted, head_matmul);
        PLANT(ops, planted, latent_write);
        PLANT(ops, planted, latent_attention);
    }
    run.backend->ops = &ops;
    enum status status = check_head_matmul(&run, err);
    for (enum kv_type type = 0; type < KV_TYPE_COUNT && status == STATUS_OK; type++)
        status = check_latent_attention(&run, type, err);
    backend_destroy(run.backend);
    *digest = run.digest;
    return status;
}

/* With several threads, long contexts are split among them. */
START_TEST(every_isa_and_thread_count_gives_one_result)
{
    struct error err;
    uint64_t expected = 0, digest = 0;
    assert_ok(check_on(ISA_AUTO, 1, NULL, &expected, &err), err);
    for (enum isa isa = ISA_SCALAR; isa < ISA_COUNT; isa++) {
        if (!isa_available(isa))
            continue;
        assert_ok(check_on(isa, 2 + (uint32_t)isa, NULL, &digest, &err), err);
        ck_assert_uint_eq(digest, expected);
    }
}
END_TEST

static void write_with_a_large_epsilon(struct backend *backend, const struct latent_write_op *op)
{
    struct latent_write_op changed = *op;
    changed.norm.epsilon = 1;
    cpu_latent_write(backend, &changed);
}

static void write_without_queries(struct backend *backend, const struct latent_write_op *op)
{
    struct latent_write_op changed = *op;
    changed.query_heads.end = changed.query_heads.begin;
    cpu_latent_write(backend, &changed);
}

static void attend_drifting_in_a_shard(struct backend *backend,
                                       const struct latent_attention_op *op)
{
    struct latent_attention_op changed = *op;
    if (op->query_heads.begin > 0)
        changed.scale = nextafterf(op->scale, 1);
    cpu_latent_attention(backend, &changed);
}

static void multiply_every_head(struct backend *backend, const struct head_matmul_op *op)
{
    struct head_matmul_op changed = *op;
    changed.heads.begin = 0;
    cpu_head_matmul(backend, &changed);
}

static const struct {
    struct backend_ops planted;
    const char *complaint;
} faults[] = {
    {{.latent_write = write_with_a_large_epsilon}, "the reference"},
    {{.latent_write = write_without_queries}, "the reference"},
    {{.latent_attention = attend_drifting_in_a_shard}, "the batch of all queries"},
    {{.head_matmul = multiply_every_head}, "no part of the result"},
};

START_TEST(a_planted_fault_is_found)
{
    struct error err;
    assert_fails(check_on(ISA_AUTO, 1, &faults[_i].planted, &(uint64_t){0}, &err), STATUS_INTERNAL,
                 err, faults[_i].complaint);
}
END_TEST

SUITE(latent)
{
    tcase_add_test(tests, every_isa_and_thread_count_gives_one_result);
    tcase_add_loop_test(tests, a_planted_fault_is_found, 0, COUNT_OF(faults));
}
