/* test_operation_checks.c: the checks of a GPU find each planted fault, and say where it is. The
 * device here is the CPU, with one operation replaced. */
#include <math.h>

#include "base/macros.h"
#include "kernels/check/operation_checks.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/expert_ops.h"
#include "support/suite.h"

static struct backend_ops sound;

static float *first_result(const struct matmul_op *op, uint32_t row)
{
    return cpu_row(op->outputs[0].out, row) + op->outputs[0].columns.begin;
}

static void matmul_without_epsilon(struct backend *backend, const struct matmul_op *op)
{
    struct matmul_op changed = *op;
    changed.norm.epsilon = 0;
    sound.matmul(backend, &changed);
}

/* One input of 2100 is the least that a wrong bound can lose. */
static void matmul_losing_a_column(struct backend *backend, const struct matmul_op *op)
{
    for (uint32_t row = 0; row < op->rows && op->outputs[0].weights.columns == 2100; row++)
        cpu_row(op->in, row)[2099] = 0;
    sound.matmul(backend, op);
}

static void matmul_with_the_wrong_activation(struct backend *backend, const struct matmul_op *op)
{
    struct matmul_op changed = *op;
    if (op->activation == ACTIVATION_GELU_TANH)
        changed.activation = ACTIVATION_SILU;
    sound.matmul(backend, &changed);
}

static void matmul_losing_a_row(struct backend *backend, const struct matmul_op *op)
{
    struct matmul_op changed = *op;
    changed.rows = MIN_OF(op->rows, 64U);
    sound.matmul(backend, &changed);
}

static void matmul_ignoring_the_shard(struct backend *backend, const struct matmul_op *op)
{
    struct matmul_op changed = *op;
    changed.outputs[0].columns.begin = 0;
    sound.matmul(backend, &changed);
}

static void matmul_drifting_when_alone(struct backend *backend, const struct matmul_op *op)
{
    sound.matmul(backend, op);
    if (op->rows == 1)
        *first_result(op, 0) = nextafterf(*first_result(op, 0), INFINITY);
}

static void kv_write_without_key_norm(struct backend *backend, const struct kv_write_op *op)
{
    struct kv_write_op changed = *op;
    changed.key_norm.kind = NORM_NONE;
    sound.kv_write(backend, &changed);
}

static void kv_write_without_rotation(struct backend *backend, const struct kv_write_op *op)
{
    struct kv_write_op changed = *op;
    changed.rotation = NULL;
    sound.kv_write(backend, &changed);
}

static void attention_with_a_wider_window(struct backend *backend, const struct attention_op *op)
{
    struct attention_op changed = *op;
    changed.window += op->window > 0;
    sound.attention(backend, &changed);
}

static void attention_losing_a_far_key(struct backend *backend, const struct attention_op *op)
{
    struct attention_op changed = *op;
    changed.window = op->window > 0 ? op->window : 1060;
    sound.attention(backend, &changed);
}

static void attention_scaled_wrongly(struct backend *backend, const struct attention_op *op)
{
    struct attention_op changed = *op;
    changed.scale *= 1.01F;
    sound.attention(backend, &changed);
}

static void attention_in_the_wrong_layer(struct backend *backend, const struct attention_op *op)
{
    struct attention_op changed = *op;
    changed.kv.offset_bytes = 0;
    sound.attention(backend, &changed);
}

static void attention_drifting_when_alone(struct backend *backend, const struct attention_op *op)
{
    sound.attention(backend, op);
    float *first = cpu_row(op->out, 0);
    if (cpu_of(backend)->spans[0].row_count == 1)
        *first = nextafterf(*first, INFINITY);
}

static void embed_without_adding(struct backend *backend, const struct embed_op *op)
{
    struct embed_op changed = *op;
    changed.accumulate = false;
    sound.embed(backend, &changed);
}

static void gather_ignoring_the_list(struct backend *backend, struct activations from,
                                     const uint32_t *rows, uint32_t count, struct activations to)
{
    (void)rows;
    sound.gather_rows(backend, from, NULL, count, to);
}

static void sample_with_another_seed(struct backend *backend, const struct sample_op *op)
{
    for (uint32_t row = 0; row < op->rows; row++)
        ((struct sample_row *)op->requests->data)[row].seed++;
    sound.sample(backend, op);
}

static void sample_missing_a_logit(struct backend *backend, const struct sample_op *op)
{
    struct sample_op changed = *op;
    changed.vocab_size--;
    sound.sample(backend, &changed);
}

static void embed_without_scale(struct backend *backend, const struct embed_op *op)
{
    struct embed_op changed = *op;
    changed.scale = 0;
    sound.embed(backend, &changed);
}

static void normalise_without_epsilon(struct backend *backend, const struct normalise_op *op)
{
    struct normalise_op changed = *op;
    changed.norm.epsilon = 0;
    sound.normalise(backend, &changed);
}

static void route_without_bias(struct backend *backend, const struct route_op *op)
{
    struct route_op changed = *op;
    changed.bias = NULL;
    sound.route(backend, &changed);
}

static void route_without_groups(struct backend *backend, const struct route_op *op)
{
    struct route_op changed = *op;
    changed.gating.group_count = 0;
    sound.route(backend, &changed);
}

static void route_always_normalising(struct backend *backend, const struct route_op *op)
{
    struct route_op changed = *op;
    changed.gating.normalise = true;
    sound.route(backend, &changed);
}

static void route_with_ties_to_the_last(struct backend *backend, const struct route_op *op)
{
    for (uint32_t i = 0; i < op->gating.expert_count; i++)
        cpu_row(op->logits, 1)[i] += (float)i * 3e-7F;
    sound.route(backend, op);
}

static void group_dropping_a_route(struct backend *backend, struct buffer *routes, uint32_t count,
                                   uint32_t expert_count)
{
    sound.group_routes(backend, routes, count - 1, expert_count);
}

static void group_taking_another_expert(struct backend *backend, struct buffer *routes,
                                        uint32_t count, uint32_t expert_count)
{
    struct expert_route *first = (struct expert_route *)routes->data;
    first->expert = first->expert == 0 ? 2 : 0;
    sound.group_routes(backend, routes, count, expert_count);
}

static void combine_ignoring_places(struct backend *backend, const struct combine_op *op)
{
    struct combine_op changed = *op;
    changed.places = NULL;
    sound.combine(backend, &changed);
}

static const struct {
    struct backend_ops planted;
    const char *place, *complaint;
} faults[] = {
    {{.matmul = matmul_without_epsilon}, "(three outputs) of 33 rows by bf16", "the reference"},
    {{.matmul = matmul_losing_a_column}, "(deep) of 66 rows by bf16 weights of 32 x", "reference"},
    {{.matmul = matmul_with_the_wrong_activation}, "matmul (GELU)", "the reference"},
    {{.matmul = matmul_losing_a_row}, "(gated) of 65 rows", "row 64, column 0 is -nan (the poison"},
    {{.matmul = matmul_ignoring_the_shard}, "columns 81 to 140", "column 0 is no part of"},
    {{.matmul = matmul_drifting_when_alone}, "of 1 rows", "in another place or batch"},
    {{.kv_write = kv_write_without_key_norm}, "attention with 4 heads of 128", "the reference"},
    {{.kv_write = kv_write_without_rotation}, "kv_write with 4 heads of 128", "row 0, column 0"},
    {{.attention = attention_with_a_wider_window}, "window 75", "the reference"},
    {{.attention = attention_losing_a_far_key}, "at position 106", "the reference"},
    {{.attention = attention_scaled_wrongly}, "attention with 4 heads of 128", "the reference"},
    {{.attention = attention_in_the_wrong_layer}, "head 0 at position 30", "nan"},
    {{.attention = attention_drifting_when_alone}, "1 rows of 1 sequences", "batch of all queries"},
    {{.embed = embed_without_adding}, "embed of 9 rows from a bf16 table", "row 0, column 0"},
    {{.gather_rows = gather_ignoring_the_list}, "from 40 x 96, in place", "its source"},
    {{.sample = sample_with_another_seed}, "sample from 13 rows of 77", "but the CPU gives"},
    {{.sample = sample_missing_a_logit}, "sample from 13 rows of 77", "the CPU"},
    {{.embed = embed_without_scale}, "embed of 9 rows from a bf16 table", "row 0, column 0"},
    {{.normalise = normalise_without_epsilon}, "normalise of 11 x 40", "the reference"},
    {{.route = route_without_bias}, "3 of 36 experts in 4 groups", "the reference"},
    {{.route = route_without_groups}, "3 of 36 experts in 4 groups", "the reference"},
    {{.route = route_always_normalising}, "8 of 70 experts", "the reference gives"},
    {{.route = route_with_ties_to_the_last}, "2 of 8 experts", "route 0 of row 1 takes"},
    {{.group_routes = group_dropping_a_route}, "(expanding) by 7 experts", "row 209, column"},
    {{.group_routes = group_taking_another_expert}, "210 routes", "row 0, column"},
    {{.combine = combine_ignoring_places}, "2 routes for each of 3 x 1120", "the reference"},
};

#define PLANT(ops, planted, name) ((ops).name = (planted)->name ? (planted)->name : (ops).name)

/* BF16 has the widest tolerance. */
static enum status check_with(const struct backend_ops *planted, struct error *err)
{
    struct check_run run = {.size = CHECK_SMALL, .random = 1};
    assert_ok(backend_create_cpu(ISA_AUTO, 1, &run.backend, err), *err);
    struct backend_ops ops = sound = *run.backend->ops;
    PLANT(ops, planted, embed);
    PLANT(ops, planted, gather_rows);
    PLANT(ops, planted, matmul);
    PLANT(ops, planted, kv_write);
    PLANT(ops, planted, attention);
    PLANT(ops, planted, sample);
    PLANT(ops, planted, normalise);
    PLANT(ops, planted, route);
    PLANT(ops, planted, group_routes);
    PLANT(ops, planted, combine);
    run.backend->ops = &ops;
    enum status status = planted->matmul         ? check_matmul(&run, LAYOUT_BF16, err)
                         : planted->embed        ? check_embed(&run, LAYOUT_BF16, err)
                         : planted->gather_rows  ? check_gather(&run, err)
                         : planted->sample       ? check_sampling(&run, err)
                         : planted->normalise    ? check_normalise(&run, err)
                         : planted->route        ? check_route(&run, err)
                         : planted->group_routes ? check_expert_matmul(&run, LAYOUT_BF16, err)
                         : planted->combine      ? check_combine(&run, err)
                                                 : check_attention(&run, KV_F16, err);
    backend_destroy(run.backend);
    return status;
}

START_TEST(a_planted_fault_is_found_and_located)
{
    struct error err;
    assert_fails(check_with(&faults[_i].planted, &err), STATUS_INTERNAL, err, faults[_i].place);
    ck_assert_msg(strstr(err.message, faults[_i].complaint), "%s", err.message);
}
END_TEST

/* Not with integer weights, for which the CPU rounds its inputs further than a GPU may. */
START_TEST(the_cpu_passes)
{
    struct error err;
    struct check_run run = {.size = CHECK_SMALL, .random = 1};
    assert_ok(backend_create_cpu(ISA_AUTO, 1, &run.backend, &err), err);
    assert_ok(check_embed(&run, LAYOUT_Q4, &err), err);
    assert_ok(check_gather(&run, &err), err);
    assert_ok(check_matmul(&run, LAYOUT_F32, &err), err);
    for (enum kv_type type = 0; type < KV_TYPE_COUNT; type++)
        assert_ok(check_attention(&run, type, &err), err);
    assert_ok(check_sampling(&run, &err), err);
    assert_ok(check_normalise(&run, &err), err);
    assert_ok(check_route(&run, &err), err);
    assert_ok(check_expert_matmul(&run, LAYOUT_F32, &err), err);
    assert_ok(check_combine(&run, &err), err);
    backend_destroy(run.backend);
}
END_TEST

SUITE(operation_checks)
{
    tcase_add_test(tests, the_cpu_passes);
    tcase_add_loop_test(tests, a_planted_fault_is_found_and_located, 0, COUNT_OF(faults));
}
