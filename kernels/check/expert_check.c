/* expert_check.c: group_routes() and expert_matmul() against float64, and against themselves among
 * other routes and in shards.
 *
 * As in matmul_check.c, a few distinct inputs and experts repeat, and each repeat must have the
 * bits of the first. */
#include <math.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/check/trial.h"
#include "kernels/expert_ops.h"

enum {
    DISTINCT_INPUTS = 7,
    NAN_INPUT = 5,
    DISTINCT_EXPERTS = 5,
    ABSENT_PERIOD = 4, /* Of every so many experts, the second is absent. */
    MAX_BATCHES = 8,
    ROTATION_COUNT = 2,
};

struct expert_case {
    enum check_size size;
    bool expanding;
    uint32_t expert_count, rows, columns;
    uint32_t batches[MAX_BATCHES]; /* Counts of routes, the largest first. */
    bool mixed;                    /* Ups take the next layout. */
    bool ordered;     /* Every matrix has its own column order, but the first expert's. */
    uint8_t rotation; /* As trial_takes() has it. */
};

static const struct expert_case cases[] = {
    {CHECK_SMALL, true, 7, 70, 72, .batches = {210, 19, 1}},
    {CHECK_SMALL, false, 7, 72, 70, .batches = {210, 19, 1}},
    {CHECK_SMALL, true, MAX_EXPERTS, 32, 32, .batches = {11}},
    {CHECK_SMALL, false, 3, 32, 2100, .batches = {23, 2}},
    {CHECK_SMALL, true, 3, 32, 72, {5}, .mixed = true, .rotation = 1},
    {CHECK_SMALL, false, 3, 32, 136, {18, 3}, .ordered = true, .rotation = 2},
    {CHECK_LARGE, true, 128, 768, 2048, {8192, 1024, 129, 8, 1}, .rotation = 1},
    {CHECK_LARGE, false, 128, 2048, 768, .batches = {8192, 1024, 129, 8, 1}},
    {CHECK_LARGE, true, 16, 768, 2048, {1024, 129, 8}, .ordered = true, .rotation = 2},
    {CHECK_LARGE, true, 8, 14336, 4096, .batches = {1100, 65, 2}},
    {CHECK_LARGE, false, 8, 4096, 14336, .batches = {1100, 65, 2}},
};

struct expert_check {
    struct trial trial;
    const struct expert_case *shape;
    struct trial_rows in, out;
    struct device_expert *experts;
    struct expert_route *routes;
    struct buffer *device_routes;
    double *inputs; /* DISTINCT_INPUTS rows, with the stride of `in`. */
    float *weight_row;
    struct trial_cell (*cells)[DISTINCT_INPUTS][TRIAL_DISTINCT_ROWS]; /* By distinct expert. */
};

static void draw_inputs(struct expert_check *check)
{
    uint64_t *random = &check->trial.run->random;
    const uint32_t columns = check->shape->columns;
    for (size_t row = 0; row < DISTINCT_INPUTS; row++) {
        double *input = check->inputs + row * check->in.device.stride;
        for (uint32_t i = 0; i < columns; i++)
            input[i] = (float)(1U << row) / 16 * random_signed(random);
        input[random_below(random, columns)] *= row == NAN_INPUT ? NAN : 8;
    }
}

static void expect_products(struct expert_check *check, uint32_t expert, enum expert_matrix which,
                            const struct packed_matrix *weights)
{
    for (uint32_t row = 0; row < MIN_OF(weights->rows, (uint32_t)TRIAL_DISTINCT_ROWS); row++) {
        layout_unpack_row(weights, row, check->weight_row);
        for (size_t input = 0; input < DISTINCT_INPUTS; input++) {
            struct expected *cell = &check->cells[expert][input][row].expected;
            const struct expected sum =
                reference_dot(check->weight_row, check->inputs + input * check->in.device.stride,
                              weights->columns, weights->layout);
            *cell = which == EXPERT_GATE ? reference_activate(ACTIVATION_SILU, sum)
                    : which == EXPERT_UP ? reference_multiply(*cell, sum)
                                         : sum;
            cell->tolerance += 8 * F32_ROUNDING * fabs(cell->value);
        }
    }
}

static bool is_absent(uint32_t expert)
{
    return expert % ABSENT_PERIOD == 1;
}

static enum status make_experts(struct expert_check *check, enum layout layout)
{
    const struct expert_case *shape = check->shape;
    for (uint32_t distinct = 0; distinct < DISTINCT_EXPERTS; distinct++) {
        struct device_expert expert = {0};
        for (enum expert_matrix i = 0; i < EXPERT_MATRIX_COUNT; i++) {
            if (shape->expanding == (i == EXPERT_DOWN))
                continue;
            const struct trial_matrix matrix = trial_ordered_matrix(
                &check->trial, trial_later_layout(layout, shape->mixed && i == EXPERT_UP),
                shape->rows, shape->columns,
                shape->ordered && distinct > 0 ? distinct * EXPERT_MATRIX_COUNT + i : 0);
            TRY(check->trial.status);
            expect_products(check, distinct, i, &matrix.host);
            expert.matrices[i] = matrix.device;
        }
        for (uint32_t id = distinct; id < shape->expert_count; id += DISTINCT_EXPERTS)
            if (!is_absent(id))
                check->experts[id] = expert;
    }
    return STATUS_OK;
}

static enum status set_up(struct expert_check *check, enum layout layout)
{
    struct trial *trial = &check->trial;
    const struct expert_case *shape = check->shape;
    const uint32_t most = shape->batches[0];
    trial_reserve(trial, &(struct backend_limits){.rows = DIV_UP(most, 2),
                                                  .columns = MAX_OF(shape->rows, shape->columns),
                                                  .experts = shape->expert_count,
                                                  .routes = most});
    check->in = trial_rows(trial, most, shape->columns);
    check->out = trial_rows(trial, most, shape->rows);
    check->experts = trial_host(trial, shape->expert_count, sizeof *check->experts);
    check->routes = trial_host(trial, most, sizeof *check->routes);
    check->device_routes = trial_buffer(trial, most * sizeof *check->routes);
    check->inputs = trial_host(trial, check->in.device.stride, DISTINCT_INPUTS * sizeof(double));
    check->weight_row = trial_host(trial, shape->columns, sizeof *check->weight_row);
    check->cells = trial_host(trial, DISTINCT_EXPERTS, sizeof *check->cells);
    TRY(trial->status);
    draw_inputs(check);
    return make_experts(check, layout);
}

/* Routes come in no order, and half of them go to the last expert. */
static void load_batch(struct expert_check *check, uint32_t count)
{
    struct check_run *run = check->trial.run;
    const uint32_t tokens = DIV_UP(count, 2), experts = check->shape->expert_count;
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t drawn = random_below(&run->random, 2 * experts);
        const uint32_t wanted = MIN_OF(drawn, experts - 1);
        check->routes[i] = (struct expert_route){random_below(&run->random, tokens),
                                                 wanted - is_absent(wanted), NAN};
    }
    check->in.count = check->shape->expanding ? tokens : count;
    check->out.count = count;
    trial_poison(&check->in);
    trial_poison(&check->out);
    const uint32_t stride = check->in.device.stride;
    for (uint32_t row = 0; row < check->in.count; row++)
        for (uint32_t i = 0; i < stride; i++)
            trial_row(&check->in, row)[i] =
                (float)check->inputs[row % DISTINCT_INPUTS * stride + i];
    trial_upload(&check->trial, &check->in);
    trial_upload(&check->trial, &check->out);
    run->backend->ops->write(run->backend, check->device_routes, 0, check->routes,
                             count * sizeof *check->routes);
}

static enum status compare_result(struct expert_check *check, struct range columns)
{
    const float *got = NULL;
    TRY(trial_download(&check->trial, &check->out, check->out.count, &got));
    for (uint32_t i = 0; i < check->out.count; i++) {
        const struct expert_route *route = &check->routes[i];
        const uint32_t input = (check->shape->expanding ? route->row : i) % DISTINCT_INPUTS;
        struct trial_cell *cells = check->cells[route->expert % DISTINCT_EXPERTS][input];
        /* Padding is zero, unless a NaN has reached it. */
        const uint32_t end =
            input == NAN_INPUT ? MIN_OF(columns.end, check->shape->rows) : columns.end;
        for (uint32_t column = columns.begin; column < end; column++)
            TRY(trial_expect_cell(&check->trial, i, column,
                                  got[(size_t)i * check->out.device.stride + column],
                                  &cells[column % TRIAL_DISTINCT_ROWS]));
    }
    return trial_expect_untouched(&check->trial, &check->out, got, check->out.count, columns);
}

static enum status run_batch(struct expert_check *check, uint32_t count, struct range columns)
{
    struct backend *backend = check->trial.run->backend;
    load_batch(check, count);
    const struct expert_matmul_op op = {
        .in = check->in.device,
        .out = check->out.device,
        .in_rows = check->in.count,
        .experts = check->experts,
        .columns = columns,
        .expanding = check->shape->expanding,
        .activation = ACTIVATION_SILU,
    };
    backend->ops->group_routes(backend, check->device_routes, count, check->shape->expert_count);
    backend->ops->expert_matmul(backend, &op);
    if (compare_result(check, columns) != STATUS_OK)
        return error_prefix(check->trial.err, "%u routes, columns %u to %u", count, columns.begin,
                            columns.end);
    return STATUS_OK;
}

static enum status run_case(struct expert_check *check, enum layout layout)
{
    const uint32_t *batches = check->shape->batches;
    TRY(set_up(check, layout));
    const uint32_t tiles = check->out.device.stride / TILE_ROWS;
    for (const uint32_t *count = batches; *count > 0; count++)
        TRY(run_batch(check, *count, (struct range){0, tiles * TILE_ROWS}));
    if (tiles < 3)
        return STATUS_OK;
    return run_batch(check, batches[1],
                     (struct range){tiles / 2 * TILE_ROWS, (tiles - 1) * TILE_ROWS});
}

enum status check_expert_matmul(struct check_run *run, enum layout layout, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const struct expert_case *shape = &cases[i];
        if (shape->size != run->size || !trial_takes(run, shape->rotation, ROTATION_COUNT))
            continue;
        struct expert_check check = {.trial = {.run = run, .err = err}, .shape = shape};
        const enum status status = run_case(&check, layout);
        trial_close(&check.trial);
        if (status != STATUS_OK)
            return error_prefix(err, "expert_matmul (%s) by %u experts of %s, %u x %u",
                                shape->expanding ? "expanding" : "down", shape->expert_count,
                                layout_text(layout).text, shape->rows, shape->columns);
    }
    return STATUS_OK;
}
