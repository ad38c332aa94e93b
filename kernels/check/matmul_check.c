/* matmul_check.c: matmul() against float64, and against itself in other batches and shards.
 *
 * A batch repeats a few distinct rows of input, and a matrix its first tiles. So the reference is
 * small, and each repeat, wherever it falls, must have the bits of the first. */
#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "base/random.h"
#include "kernels/check/trial.h"

enum {
    DISTINCT_INPUTS = 19,
    NAN_INPUT = 11, /* Its NaN must reach its own results, and no others. */
    MAX_BATCHES = 16,
    ROTATION_COUNT = 3,
};

struct matmul_case {
    enum check_size size;
    const char *name;
    uint32_t columns;
    uint32_t outputs[MATMUL_MAX_OUTPUTS]; /* The rows of each matrix. */
    uint32_t batches[MAX_BATCHES];        /* The largest first. */
    enum norm_kind norm;
    enum activation activation;
    bool bias, gated, accumulate;
    bool mixed;                         /* Each matrix takes the next layout. */
    uint8_t orders[MATMUL_MAX_OUTPUTS]; /* Equal numbers give equal column orders, and 0 none. */
    uint8_t rotation;                   /* As trial_takes() has it. */
};

#define LARGE_BATCHES                                           \
    {                                                           \
        1100, 512, 129, 128, 65, 64, 33, 32, 17, 16, 9, 8, 2, 1 \
    }

static const struct matmul_case cases[] = {
    {CHECK_SMALL, "three outputs", 72, {160, 40, 40}, {33, 16, 1}, NORM_RMS, .bias = true},
    {CHECK_SMALL, "gated", 96, {70, 70}, {65, 9}, NORM_RMS, ACTIVATION_SILU, .gated = true},
    {CHECK_SMALL, "GELU", 36, {100}, {17, 2}, NORM_LAYER, ACTIVATION_GELU_TANH, .bias = true},
    {CHECK_SMALL, "residual", 200, {48}, {131, 32, 8}, .bias = true, .accumulate = true},
    {CHECK_SMALL, "deep", 2100, {32}, {66, 3}, .accumulate = true},
    {CHECK_SMALL, "mixed layouts", 64, {32, 32, 32}, {5}, NORM_RMS, .mixed = true},
    {CHECK_SMALL,
     "mixed layouts, gated",
     64,
     {32, 32},
     {5},
     NORM_RMS,
     ACTIVATION_SILU,
     .gated = true,
     .mixed = true},
    {CHECK_SMALL, "short last group", 300, {32}, {17, 9, 1}, .rotation = 1},
    {CHECK_SMALL,
     "column orders",
     136,
     {32, 8},
     {17, 1},
     NORM_RMS,
     .orders = {1, 2},
     .rotation = 2},
    {CHECK_SMALL,
     "gated, one column order",
     136,
     {32, 32},
     {17, 1},
     NORM_NONE,
     ACTIVATION_SILU,
     .gated = true,
     .orders = {1, 1},
     .rotation = 3},
    {CHECK_SMALL,
     "gated, two column orders",
     72,
     {32, 32},
     {3},
     NORM_LAYER,
     ACTIVATION_SILU,
     .gated = true,
     .orders = {1, 2}},
    {CHECK_LARGE, "three outputs", 4096, {4096, 1024, 1024}, LARGE_BATCHES, NORM_RMS, .bias = true},
    {CHECK_LARGE,
     "column orders",
     4096,
     {4096, 1024, 1024},
     LARGE_BATCHES,
     NORM_RMS,
     .orders = {1, 1, 2},
     .rotation = 1},
    {CHECK_LARGE, "residual", 4096, {4096}, LARGE_BATCHES, .accumulate = true},
    {CHECK_LARGE,
     "gated",
     4096,
     {14336, 14336},
     LARGE_BATCHES,
     NORM_RMS,
     ACTIVATION_SILU,
     .gated = true,
     .rotation = 2},
    {CHECK_LARGE, "deep", 14336, {4096}, LARGE_BATCHES, .accumulate = true, .rotation = 3},
    {CHECK_LARGE, "logits", 4096, {128256}, {130, 32, 1}, .norm = NORM_RMS},
    {CHECK_LARGE,
     "GELU",
     1600,
     {6400},
     LARGE_BATCHES,
     NORM_LAYER,
     ACTIVATION_GELU_TANH,
     .bias = true},
};

/* What a distinct input gives with a distinct row of weights. */
struct cell {
    struct trial_cell result;
    float residual;
};

struct product {
    struct trial_matrix weights;
    const float *bias;
    struct trial_rows out;
    struct cell (*cells)[TRIAL_DISTINCT_ROWS];
};

struct matmul_check {
    struct trial trial;
    const struct matmul_case *shape;
    struct matmul_op op;
    struct trial_rows in;
    struct trial_norm norm;
    struct product products[MATMUL_MAX_OUTPUTS];
    uint32_t result_count;
    float *inputs;      /* DISTINCT_INPUTS rows, with the stride of `in`. */
    double *normalized; /* Likewise. */
    float *weight_row;
};

/* Rows differ in size from 2^-8 to 2^10, and one element of each is far larger than the rest, as
 * in real models. A layer norm gets a mean to remove. */
static void draw_inputs(struct matmul_check *check)
{
    uint64_t *random = &check->trial.run->random;
    const uint32_t columns = check->shape->columns, stride = check->in.device.stride;
    const float mean = check->shape->norm == NORM_LAYER ? 0.5F : 0.0F;
    for (uint32_t row = 0; row < DISTINCT_INPUTS; row++) {
        float *input = check->inputs + row * stride;
        const float size = (float)(1U << row) / 256;
        for (uint32_t i = 0; i < columns; i++)
            input[i] = size * (mean + random_signed(random));
        input[random_below(random, columns)] *= row == NAN_INPUT ? NAN : 8.0F;
        double *normalized = check->normalized + row * stride;
        for (uint32_t i = 0; i < columns; i++)
            normalized[i] = input[i];
        reference_normalize(&check->norm, columns, normalized);
    }
}

static void expect_products(struct matmul_check *check, const struct product *product)
{
    const struct packed_matrix *weights = &product->weights.host;
    for (uint32_t row = 0; row < MIN_OF(weights->rows, (uint32_t)TRIAL_DISTINCT_ROWS); row++) {
        layout_unpack_row(weights, row, check->weight_row);
        for (uint32_t input = 0; input < DISTINCT_INPUTS; input++) {
            struct expected *expected = &product->cells[input][row].result.expected;
            *expected = reference_dot(check->weight_row,
                                      check->normalized + input * check->in.device.stride,
                                      weights->columns, weights->layout);
            expected->value += product->bias != NULL ? product->bias[row] : 0;
        }
    }
}

static void finish_cell(struct matmul_check *check, struct cell *cell, const struct cell *factor)
{
    struct expected *out = &cell->result.expected;
    if (check->shape->activation != ACTIVATION_NONE)
        *out = reference_activate(check->shape->activation, *out);
    if (factor != NULL)
        *out = reference_multiply(*out, factor->result.expected);
    if (check->shape->accumulate) {
        cell->residual = random_signed(&check->trial.run->random);
        out->value += cell->residual;
    }
    out->tolerance += 8 * F32_ROUNDING * (fabs(out->value) + fabsf(cell->residual));
}

static void compute_reference(struct matmul_check *check)
{
    for (uint32_t i = 0; i < check->op.output_count; i++)
        expect_products(check, &check->products[i]);
    for (uint32_t i = 0; i < check->result_count; i++) {
        const uint32_t rows = MIN_OF(check->shape->outputs[i], (uint32_t)TRIAL_DISTINCT_ROWS);
        for (uint32_t input = 0; input < DISTINCT_INPUTS; input++)
            for (uint32_t row = 0; row < rows; row++)
                finish_cell(check, &check->products[i].cells[input][row],
                            check->op.gated ? &check->products[1].cells[input][row] : NULL);
    }
}

static void add_product(struct matmul_check *check, enum layout layout, uint32_t rows)
{
    const struct matmul_case *shape = check->shape;
    const uint32_t index = check->op.output_count++;
    struct product *product = &check->products[index];
    product->weights =
        trial_ordered_matrix(&check->trial, layout, rows, shape->columns, shape->orders[index]);
    product->cells = trial_host(&check->trial, DISTINCT_INPUTS, sizeof *product->cells);
    product->out = shape->gated && index == 1 ? check->products[0].out
                                              : trial_rows(&check->trial, shape->batches[0], rows);
    check->op.outputs[index] = (struct matmul_output){
        .weights = product->weights.device,
        .bias = shape->bias ? trial_vector(&check->trial, rows, 0.0F, &product->bias) : NULL,
        .out = product->out.device,
    };
}

static enum status set_up(struct matmul_check *check, enum layout layout)
{
    struct trial *trial = &check->trial;
    const struct matmul_case *shape = check->shape;
    trial_reserve(trial,
                  &(struct backend_limits){.rows = shape->batches[0], .columns = shape->columns});
    check->in = trial_rows(trial, shape->batches[0], shape->columns);
    check->norm = trial_norm(trial, shape->norm, shape->columns);
    check->op = (struct matmul_op){
        .in = check->in.device,
        .norm = check->norm.device,
        .activation = shape->activation,
        .gated = shape->gated,
        .accumulate = shape->accumulate,
    };
    for (uint32_t i = 0; i < MATMUL_MAX_OUTPUTS && shape->outputs[i] > 0; i++)
        add_product(check, trial_later_layout(layout, shape->mixed ? i : 0), shape->outputs[i]);
    check->result_count = shape->gated ? 1 : check->op.output_count;
    const size_t values = (size_t)DISTINCT_INPUTS * check->in.device.stride;
    check->inputs = trial_host(trial, values, sizeof *check->inputs);
    check->normalized = trial_host(trial, values, sizeof *check->normalized);
    check->weight_row = trial_host(trial, shape->columns, sizeof *check->weight_row);
    TRY(trial->status);
    draw_inputs(check);
    compute_reference(check);
    return STATUS_OK;
}

static void load_batch(struct matmul_check *check, uint32_t first_input)
{
    const uint32_t rows = check->op.rows, stride = check->in.device.stride;
    check->in.count = rows;
    trial_poison(&check->in);
    for (uint32_t row = 0; row < rows; row++)
        memcpy(trial_row(&check->in, row),
               check->inputs + (first_input + row) % DISTINCT_INPUTS * stride,
               stride * sizeof(float));
    trial_upload(&check->trial, &check->in);
    for (uint32_t i = 0; i < check->result_count; i++) {
        struct product *product = &check->products[i];
        product->out.count = rows;
        trial_poison(&product->out);
        for (uint32_t row = 0; row < rows && check->op.accumulate; row++) {
            const struct cell *cells = product->cells[(first_input + row) % DISTINCT_INPUTS];
            for (uint32_t column = 0; column < product->out.device.stride; column++)
                trial_row(&product->out, row)[column] =
                    cells[column % TRIAL_DISTINCT_ROWS].residual;
        }
        trial_upload(&check->trial, &product->out);
    }
}

static enum status compare_result(struct matmul_check *check, uint32_t index, uint32_t first_input)
{
    const struct product *product = &check->products[index];
    const struct range asked = check->op.outputs[index].columns;
    const struct range written = {asked.begin / TILE_ROWS * TILE_ROWS,
                                  ROUND_UP(asked.end, TILE_ROWS)};
    const float *got = NULL;
    TRY(trial_download(&check->trial, &product->out, check->op.rows, &got));
    for (uint32_t row = 0; row < check->op.rows; row++) {
        const uint32_t input = (first_input + row) % DISTINCT_INPUTS;
        /* Padding is zero, unless a NaN has reached it. */
        const uint32_t end =
            input == NAN_INPUT ? MIN_OF(written.end, product->weights.host.rows) : written.end;
        for (uint32_t column = written.begin; column < end; column++)
            TRY(trial_expect_cell(&check->trial, row, column,
                                  got[(size_t)row * product->out.device.stride + column],
                                  &product->cells[input][column % TRIAL_DISTINCT_ROWS].result));
    }
    return trial_expect_untouched(&check->trial, &product->out, got, check->op.rows, written);
}

/* A shard starts and ends inside tiles, and has nothing of a third output. */
static enum status run_batch(struct matmul_check *check, uint32_t rows, bool shard)
{
    struct check_run *run = check->trial.run;
    check->op.rows = rows;
    for (uint32_t i = 0; i < check->op.output_count; i++) {
        const uint32_t width = check->shape->outputs[i];
        const struct range part =
            i < 2 ? (struct range){width / 2 + 1, width - width / 8} : (struct range){0, 0};
        check->op.outputs[i].columns = shard ? part : (struct range){0, width};
    }
    const uint32_t first_input = random_below(&run->random, NAN_INPUT);
    load_batch(check, first_input);
    run->backend->ops->matmul(run->backend, &check->op);
    for (uint32_t i = 0; i < check->result_count; i++) {
        const struct matmul_output *output = &check->op.outputs[i];
        if (compare_result(check, i, first_input) != STATUS_OK)
            return error_prefix(check->trial.err,
                                "matmul (%s) of %u rows by %s weights of %u x %u, output %u, "
                                "columns %u to %u",
                                check->shape->name, rows, layout_text(output->weights.layout).text,
                                output->weights.rows, output->weights.columns, i,
                                output->columns.begin, output->columns.end);
    }
    return STATUS_OK;
}

static enum status run_case(struct matmul_check *check, enum layout layout)
{
    const uint32_t *batches = check->shape->batches;
    TRY(set_up(check, layout));
    uint32_t count = 0;
    for (; batches[count] > 0; count++)
        TRY(run_batch(check, batches[count], false));
    TRY(run_batch(check, batches[count - 1], true));
    return run_batch(check, batches[0], true);
}

enum status check_matmul(struct check_run *run, enum layout layout, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (cases[i].size != run->size || !trial_takes(run, cases[i].rotation, ROTATION_COUNT))
            continue;
        struct matmul_check check = {.trial = {.run = run, .err = err}, .shape = &cases[i]};
        const enum status status = run_case(&check, layout);
        trial_close(&check.trial);
        TRY(status);
    }
    return STATUS_OK;
}
