/* round_rows.c: rounds rows group by group, with a lane for each row.
 *
 * A group is one run of weights with an F16 step and base, or several runs whose steps and bases
 * are small multiples of two F16 units. The search finds each run's ideal grid, from which the
 * units follow. Each run then tries the storable grids around its ideal one. Last, without
 * feedback, the units are solved for again, given all the levels and multiples. */
#include <assert.h>

#include "kernels/codebooks.h"
#include "kernels/layout_form.h"
#include "kernels/weight_group.h"
#include "model/quantise/simd/grid.h"
#include "model/quantise/simd/kernels.h"

enum {
    MAX_RUNS = MAX_GROUP_COLUMNS / MIN_GROUP_COLUMNS,
    FEEDBACK_STEP_TRIALS = 6,
};

#define FEEDBACK_STRIDE_LEVELS 0.4F /* How much the range grows from one trial to the next. */

static const struct scheme {
    struct sweep sweep;
    float low_multiple, high_multiple; /* Of a unit; zeros for a group of one run. */
} schemes[LAYOUT_COUNT] = {
    [LAYOUT_Q8] = {{0.0F, 0.75F, 8}},
    [LAYOUT_Q4] = {{0.9F, 0.25F, 10}},
    [LAYOUT_Q5_0] = {{0.8F, 0.33F, 11}},
    [LAYOUT_IQ4_NL] = {{16.0F, 5.0F, 8}},
    [LAYOUT_Q4_1] = {{0.5F, 0.33F, 4}},
    [LAYOUT_Q5_1] = {{0.4F, 0.33F, 4}},
    [LAYOUT_Q2_K] = {{0.7F, 0.3F, 4}, 0, 15},
    [LAYOUT_Q3_K] = {{0.9F, 0.22F, 10}, -32, 31},
    [LAYOUT_Q4_K] = {{0.6F, 0.3F, 5}, 0, 63},
    [LAYOUT_Q5_K] = {{0.45F, 0.3F, 5}, 0, 63},
    [LAYOUT_Q6_K] = {{0.6F, 0.4F, 14}, -128, 127},
};

struct rounder {
    const struct rounding_job *job;
    struct scheme scheme;
    struct levels levels;
    uint32_t group_columns, run_columns, run_count;
    bool feeds_back;
    uint8_t codes[256]; /* Of each level, from the lowest. */

    /* Of the group in hand. */
    uint32_t first_column;
    lanes values[MAX_GROUP_COLUMNS], chosen_levels[MAX_GROUP_COLUMNS];
    struct grid units, grids[MAX_RUNS];

    lanes errors[MOMENTS_MAX_SPAN]; /* Of the columns of the span so far. */
};

static void set_up(struct rounder *rounder, const struct rounding_job *job)
{
    const struct layout_form form = layout_form_of(job->layout);
    const float *codebook = weight_group_codebook(job->layout);
    const uint32_t top_code = (1U << (form.low_bits + form.high_bits)) - 1;
    rounder->job = job;
    rounder->scheme = schemes[job->layout];
    rounder->levels = (struct levels){
        /* Other programs' Q8_0 kernels negate weights, which -128 would not survive. */
        .low = codebook != NULL ? codebook[0] : -(float)MIN_OF(form.bias, 127),
        .high = codebook != NULL ? codebook[top_code] : (float)(top_code - form.bias),
        .has_base = form.has_min,
        .sunken = form.sub_columns != 0,
        .uneven = codebook != NULL,
        .sweep = rounder->scheme.sweep,
    };
    rounder->group_columns = form.group_columns;
    rounder->run_columns = form.sub_columns != 0 ? form.sub_columns : form.group_columns;
    rounder->run_count = form.group_columns / rounder->run_columns;
    rounder->feeds_back = job->inputs != NULL && job->inputs->span > 1;
    for (uint32_t code = 0; code <= top_code; code++) {
        const float level = codebook != NULL ? codebook[code] : (float)code - (float)form.bias;
        if (level >= rounder->levels.low)
            rounder->codes[(int)(level - rounder->levels.low)] = (uint8_t)code;
    }
}

static void load_group(struct rounder *rounder, uint32_t first_row, uint32_t row_count)
{
    const struct rounding_job *job = rounder->job;
    const uint32_t width = rounder->group_columns;
    const uint32_t count = MIN_OF(width, job->columns - rounder->first_column);
    if (count < width || row_count < LANE_COUNT)
        memset(rounder->values, 0, width * sizeof(lanes));
    for (uint32_t lane = 0; lane < row_count; lane++) {
        const float *row =
            job->rows + (size_t)(first_row + lane) * job->columns + rounder->first_column;
        for (uint32_t k = 0; k < count; k++)
            rounder->values[k][lane] = row[k];
    }
}

/* Whether the inputs' moments reach that run, as they do but in a short last group. */
static bool has_moments(const struct rounder *rounder, uint32_t index)
{
    const struct input_moments *inputs = rounder->job->inputs;
    return inputs != NULL && rounder->first_column + index * rounder->run_columns < inputs->columns;
}

static void load_run(const struct rounder *rounder, uint32_t index, struct run *run)
{
    const uint32_t first = index * rounder->run_columns;
    const bool known = has_moments(rounder, index);
    run->count = rounder->run_columns;
    run->feedback[0] = NULL;
    for (uint32_t k = 0; k < run->count; k++) {
        const uint32_t column = rounder->first_column + first + k;
        run->values[k] = rounder->values[first + k];
        run->costs[k] = lanes_of(known ? *moments_diagonal(rounder->job->inputs, column) : 1);
    }
}

/* Moves a run's weights to where they best make up for the errors before them in their span. */
static void feed_back(struct rounder *rounder, uint32_t index, struct run *run)
{
    const struct input_moments *inputs = rounder->job->inputs;
    const uint32_t first = rounder->first_column + index * run->count;
    const uint32_t earlier = first % inputs->span;
    lanes moves[BLOCK_COLUMNS];
    for (uint32_t k = 0; k < run->count; k += MOMENTS_GRAIN) {
        const float *rows = moments_row(inputs, first + k);
        const size_t length = earlier + k + MOMENTS_GRAIN;
        lanes sums[MOMENTS_GRAIN] = {0};
        for (uint32_t i = 0; i < earlier; i++) {
#pragma GCC unroll 8
            for (size_t j = 0; j < MOMENTS_GRAIN; j++)
                sums[j] += rounder->errors[i] * rows[j * length + i];
        }
#pragma GCC unroll 8
        for (size_t j = 0; j < MOMENTS_GRAIN; j++) {
            moves[k + j] = sums[j];
            run->feedback[k + j] = rows + j * length + earlier;
        }
    }
    for (uint32_t k = 0; k < run->count; k++) {
        for (uint32_t i = 0; i < k; i++)
            moves[k] -= moves[i] * run->feedback[k][i];
        run->values[k] += moves[k];
    }
}

static void note_errors(struct rounder *rounder, uint32_t index)
{
    const uint32_t first = index * rounder->run_columns;
    const struct grid grid = rounder->grids[index];
    lanes *errors = rounder->errors + (rounder->first_column + first) % rounder->job->inputs->span;
    for (uint32_t k = 0; k < rounder->run_columns; k++)
        errors[k] = rounder->values[first + k] -
                    (grid.step * rounder->chosen_levels[first + k] + grid.base);
}

/* Never 0, so that the smallest weights keep what F16 can give them. */
static lanes storable_unit(lanes unit)
{
    return lanes_with_sign(lanes_max(lanes_round_to_f16(lanes_abs(unit)), lanes_of(0x1p-24F)),
                           unit);
}

/* The largest step and the deepest base take the multiple that is furthest from 0. */
static struct grid units_for(const struct rounder *rounder, const struct fit *ideals)
{
    const struct scheme *scheme = &rounder->scheme;
    const float furthest = scheme->low_multiple < 0 ? scheme->low_multiple : scheme->high_multiple;
    struct grid extreme = {0};
    for (uint32_t i = 0; i < rounder->run_count; i++) {
        const struct grid grid = ideals[i].grid;
        extreme.step =
            lanes_if(lanes_abs(grid.step) > lanes_abs(extreme.step), grid.step, extreme.step);
        extreme.base = lanes_min(grid.base, extreme.base);
    }
    return (struct grid){storable_unit(extreme.step / furthest),
                         -storable_unit(lanes_abs(extreme.base) / furthest)};
}

static lanes multiple_of(const struct rounder *rounder, lanes value, lanes unit)
{
    return lanes_round_within(value / unit, lanes_of(rounder->scheme.low_multiple),
                              lanes_of(rounder->scheme.high_multiple));
}

static lanes storable(const struct rounder *rounder, lanes value, lanes unit)
{
    return rounder->run_count == 1 ? lanes_round_to_f16(value)
                                   : multiple_of(rounder, value, unit) * unit;
}

/* Without feedback it tries the multiples on either side of the ideal. Feedback moves the weights
 * while they are rounded, so it tries a wider choice of steps, and more of them larger. */
static void round_run(struct rounder *rounder, uint32_t index, const struct run *run,
                      struct fit ideal)
{
    const struct levels *levels = &rounder->levels;
    const struct grid units = rounder->units;
    const uint32_t sides = rounder->run_count > 1 ? 2 : 1;
    const uint32_t step_count = rounder->feeds_back ? FEEDBACK_STEP_TRIALS : sides;
    const uint32_t base_count = levels->has_base ? sides : 1;
    const float first_step = rounder->feeds_back ? -2 : (float)(sides - 1) / -2;
    const float first_base = (float)(base_count - 1) / -2;
    const float level_count = levels->uneven ? CODEBOOK_SIZE : levels->high - levels->low + 1;
    const lanes wide = lanes_abs(ideal.grid.step) *
                       (rounder->feeds_back ? FEEDBACK_STRIDE_LEVELS / level_count : 0);
    const lanes stride = lanes_with_sign(lanes_max(wide, lanes_abs(units.step)), ideal.grid.step);
    lanes *out = rounder->chosen_levels + (size_t)index * run->count;
    lanes least_cost = lanes_of(0x1p127F);
    struct grid best = {0};
    for (uint32_t i = 0; i < step_count; i++) {
        struct grid grid = {
            .step =
                storable(rounder, ideal.grid.step + stride * (first_step + (float)i), units.step)};
        const lanes base = ideal.grid.base + (ideal.grid.step - grid.step) * ideal.mean_level;
        for (uint32_t j = 0; j < base_count; j++) {
            if (levels->has_base)
                grid.base =
                    storable(rounder, base + units.base * (first_base + (float)j), units.base);
            const lanes cost =
                step_count > 1 ? LANES_NAME(grid_round)(levels, run, grid, out) : lanes_of(0);
            best = grid_if((cost < least_cost) | (i + j == 0 ? -1 : 0), grid, best);
            least_cost = lanes_min(cost, least_cost);
        }
    }
    rounder->grids[index] = best;
    LANES_NAME(grid_round)(levels, run, best, out);
}

/* Least squares for how much to stretch all steps, and all bases. */
static void refit_units(struct rounder *rounder, const struct run *runs)
{
    lanes steps_steps = {0}, steps_bases = {0}, bases_bases = {0};
    lanes steps_misses = {0}, bases_misses = {0};
    for (uint32_t i = 0; i < rounder->run_count; i++) {
        const struct grid grid = rounder->grids[i];
        for (uint32_t k = 0; k < runs[i].count; k++) {
            const lanes steps = grid.step * rounder->chosen_levels[i * runs[i].count + k];
            const lanes miss = runs[i].values[k] - (steps + grid.base);
            const lanes of_steps = runs[i].costs[k] * steps, of_base = runs[i].costs[k] * grid.base;
            steps_steps += of_steps * steps;
            steps_bases += of_steps * grid.base;
            bases_bases += of_base * grid.base;
            steps_misses += of_steps * miss;
            bases_misses += of_base * miss;
        }
    }
    const lanes overlap = lanes_ratio(steps_bases, bases_bases);
    const lanes apart = steps_steps - overlap * steps_bases;
    const lanes step_stretch =
        lanes_if(apart > steps_steps * 0x1p-10F,
                 lanes_ratio(steps_misses - overlap * bases_misses, apart), lanes_of(0));
    const lanes base_stretch = lanes_ratio(bases_misses, bases_bases) - overlap * step_stretch;
    const struct grid old = rounder->units;
    const struct grid units = {storable_unit(old.step + old.step * step_stretch),
                               storable_unit(old.base + old.base * base_stretch)};
    rounder->units = units;
    for (uint32_t i = 0; i < rounder->run_count; i++) {
        struct grid *grid = &rounder->grids[i];
        grid->step = multiple_of(rounder, grid->step, old.step) * units.step;
        grid->base = multiple_of(rounder, grid->base, old.base) * units.base;
        LANES_NAME(grid_round)
        (&rounder->levels, &runs[i], *grid, rounder->chosen_levels + (size_t)i * runs[i].count);
    }
}

static void round_group(struct rounder *rounder)
{
    const bool has_units = rounder->run_count > 1;
    struct run runs[MAX_RUNS];
    struct fit ideals[MAX_RUNS];
    for (uint32_t i = 0; i < rounder->run_count; i++) {
        load_run(rounder, i, &runs[i]);
        if (has_units)
            ideals[i] = LANES_NAME(grid_search)(&rounder->levels, &runs[i]);
    }
    rounder->units = has_units ? units_for(rounder, ideals) : (struct grid){0};
    for (uint32_t i = 0; i < rounder->run_count; i++) {
        const bool feeds_back = rounder->feeds_back && has_moments(rounder, i);
        if (feeds_back)
            feed_back(rounder, i, &runs[i]);
        if (feeds_back || !has_units)
            ideals[i] = LANES_NAME(grid_search)(&rounder->levels, &runs[i]);
        round_run(rounder, i, &runs[i], ideals[i]);
        if (feeds_back)
            note_errors(rounder, i);
    }
    if (has_units && !rounder->feeds_back)
        refit_units(rounder, runs);
}

static bool store_group(const struct rounder *rounder, uint32_t first_row, uint32_t row_count)
{
    const struct rounding_job *job = rounder->job;
    const bool has_units = rounder->run_count > 1;
    const uint32_t width = rounder->group_columns;
    assert(width >= BLOCK_COLUMNS);
    struct weight_group groups[LANE_COUNT];
    for (uint32_t i = 0; has_units && i < rounder->run_count; i++) {
        const lanes steps = multiple_of(rounder, rounder->grids[i].step, rounder->units.step);
        const lanes bases = multiple_of(rounder, rounder->grids[i].base, rounder->units.base);
        for (uint32_t lane = 0; lane < row_count; lane++) {
            groups[lane].sub_scales[i] = (int8_t)steps[lane];
            groups[lane].sub_mins[i] = (uint8_t)bases[lane];
        }
    }
    lane_bits places[MAX_GROUP_COLUMNS];
    for (uint32_t k = 0; k < width; k++)
        places[k] =
            __builtin_convertvector(rounder->chosen_levels[k] - rounder->levels.low, lane_bits);
    bool valid = true;
    for (uint32_t lane = 0; lane < row_count; lane++) {
        struct weight_group *group = &groups[lane];
        group->scale = has_units ? rounder->units.step[lane] : rounder->grids[0].step[lane];
        group->min_scale = has_units ? -rounder->units.base[lane] : rounder->grids[0].base[lane];
        for (uint32_t k = 0; k < width; k++)
            group->codes[k] = rounder->codes[places[k][lane]];
        valid &= weight_group_store(job->layout, group, job->tile, job->columns, first_row + lane,
                                    rounder->first_column / width);
    }
    return valid;
}

bool LANES_NAME(round_rows)(const struct rounding_job *job)
{
    struct rounder rounder;
    set_up(&rounder, job);
    const uint32_t width = rounder.group_columns;
    for (uint32_t row = 0; row < job->row_count; row += LANE_COUNT) {
        const uint32_t row_count = MIN_OF(job->row_count - row, LANE_COUNT);
        for (uint32_t column = 0; column < job->columns; column += width) {
            rounder.first_column = column;
            load_group(&rounder, row, row_count);
            round_group(&rounder);
            if (!store_group(&rounder, row, row_count))
                return false;
        }
    }
    return true;
}
