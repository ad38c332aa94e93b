/* grid.c: each trial rounds a run on one grid, and then solves for the grid that suits those levels
 * best. The cost of that follows from three sums, so a trial is one pass. */
#include "model/quantise/simd/grid.h"

#include "kernels/codebooks.h"

static const float uneven_levels[CODEBOOK_SIZE] = {IQ4_LEVELS};

struct search {
    const struct levels *levels;
    const struct run *run;
    lanes total_cost, mean;       /* The mean is 0 without a base. */
    lanes moments[BLOCK_COLUMNS]; /* cost * (value - mean) */
    struct fit best;
    lanes best_gain; /* How much less it costs than to store the mean alone. */
};

/* Each is weighted by cost. */
struct level_sums {
    lanes levels, squares, products;
};

LANES_INLINE lanes nearest_level(lanes place, lanes low, lanes high, bool uneven)
{
    if (!uneven)
        return lanes_round_within(place, low, high);
    lanes level = low;
#pragma GCC unroll 16
    for (int i = 1; i < CODEBOOK_SIZE; i++) {
        const float below = uneven_levels[i - 1], above = uneven_levels[i];
        level += lanes_if(place > (below + above) / 2, lanes_of(above - below), lanes_of(0));
    }
    return level;
}

LANES_INLINE struct level_sums sum_levels(const struct search *search, struct grid grid,
                                          bool has_base, bool uneven)
{
    const struct run *run = search->run;
    const lanes low = lanes_of(search->levels->low), high = lanes_of(search->levels->high);
    const lanes inverse = lanes_ratio(lanes_of(1), grid.step);
    struct level_sums sums = {0};
    for (uint32_t k = 0; k < run->count; k++) {
        const lanes value = has_base ? run->values[k] - grid.base : run->values[k];
        const lanes level = nearest_level(value * inverse, low, high, uneven);
        const lanes weighted = run->costs[k] * level;
        if (has_base)
            sums.levels += weighted;
        sums.squares += weighted * level;
        sums.products += search->moments[k] * level;
    }
    return sums;
}

static void keep_if_better(struct search *search, struct fit fit, lanes gain)
{
    const lane_bits better = gain > search->best_gain;
    search->best.grid = grid_if(better, fit.grid, search->best.grid);
    search->best.mean_level = lanes_if(better, fit.mean_level, search->best.mean_level);
    search->best_gain = lanes_max(gain, search->best_gain);
}

static void try_step(struct search *search, lanes step)
{
    const struct grid grid = {.step = step};
    const struct level_sums sums = search->levels->uneven ? sum_levels(search, grid, false, true)
                                                          : sum_levels(search, grid, false, false);
    const struct fit fit = {.grid.step = lanes_ratio(sums.products, sums.squares)};
    keep_if_better(search, fit, fit.grid.step * sums.products);
}

static void try_grid(struct search *search, struct grid grid)
{
    const struct level_sums sums = sum_levels(search, grid, true, false);
    struct fit fit = {.mean_level = sums.levels / search->total_cost};
    /* Where all levels are equal, what is left of their spread is rounding noise. */
    const lanes spread = sums.squares - sums.levels * fit.mean_level;
    fit.grid.step =
        lanes_if(spread > sums.squares * 0x1p-16F, lanes_ratio(sums.products, spread), grid.step);
    fit.grid.base = search->mean - fit.grid.step * fit.mean_level;
    lanes gain = fit.grid.step * sums.products;
    const lane_bits raised = fit.grid.base > 0;
    if (search->levels->sunken) {
        const lanes products = sums.products + search->mean * sums.levels;
        const struct grid from_zero = {.step = lanes_ratio(products, sums.squares)};
        const lanes mean_gain = search->total_cost * search->mean * search->mean;
        fit.grid = grid_if(raised, from_zero, fit.grid);
        gain = lanes_if(raised, from_zero.step * products - mean_gain, gain);
    }
    keep_if_better(search, fit, gain);
}

static float overhang(struct sweep sweep, uint32_t index)
{
    return sweep.beyond - sweep.stride * (float)index;
}

/* The weight of the largest size goes near the lowest level, which is the furthest from 0. Even
 * levels are otherwise their own mirror image, so only uneven ones need the other end tried. */
static void sweep_steps(struct search *search, lanes least, lanes most)
{
    const struct levels *levels = search->levels;
    const lanes extreme = lanes_if(most > -least, most, least);
    for (uint32_t i = 0; i < levels->sweep.count; i++) {
        try_step(search, extreme / (levels->low - overhang(levels->sweep, i)));
        if (levels->uneven)
            try_step(search, extreme / (levels->high + overhang(levels->sweep, i)));
    }
    try_step(search, search->best.grid.step);
}

static void sweep_grids(struct search *search, lanes least, lanes most)
{
    const struct levels *levels = search->levels;
    if (levels->sunken)
        least = lanes_min(least, lanes_of(0));
    for (uint32_t i = 0; i < levels->sweep.count; i++) {
        const float below = overhang(levels->sweep, i);
        for (uint32_t j = 0; j < levels->sweep.count; j++) {
            const lanes step = (most - least) / (below + levels->high + overhang(levels->sweep, j));
            try_grid(search, (struct grid){step, least + step * below});
        }
    }
    try_grid(search, search->best.grid);
    try_grid(search, search->best.grid);
}

struct fit LANES_NAME(grid_search)(const struct levels *levels, const struct run *run)
{
    struct search search;
    search.levels = levels;
    search.run = run;
    search.best = (struct fit){0};
    search.best_gain = lanes_of(-0x1p127F);
    lanes least = run->values[0], most = least, total_cost = {0}, sum = {0};
    for (uint32_t k = 0; k < run->count; k++) {
        least = lanes_min(least, run->values[k]);
        most = lanes_max(most, run->values[k]);
        total_cost += run->costs[k];
        sum += run->costs[k] * run->values[k];
    }
    search.total_cost = total_cost;
    search.mean = levels->has_base ? sum / total_cost : lanes_of(0);
    for (uint32_t k = 0; k < run->count; k++)
        search.moments[k] = run->costs[k] * (run->values[k] - search.mean);
    (levels->has_base ? sweep_grids : sweep_steps)(&search, least, most);
    return search.best;
}

LANES_INLINE lanes round_run(const struct levels *levels, const struct run *run, struct grid grid,
                             bool feeds_back, lanes *out)
{
    const lanes low = lanes_of(levels->low), high = lanes_of(levels->high);
    const lanes inverse = lanes_ratio(lanes_of(1), grid.step);
    const bool uneven = levels->uneven;
    lanes cost = {0}, errors[BLOCK_COLUMNS];
    for (uint32_t k = 0; k < run->count; k++) {
        const lanes value = run->values[k] - grid.base;
        lanes target = value;
        for (uint32_t i = 0; feeds_back && i < k; i++)
            target += errors[i] * run->feedback[k][i];
        const lanes level = nearest_level(target * inverse, low, high, uneven);
        const lanes miss = target - level * grid.step;
        if (feeds_back)
            errors[k] = value - level * grid.step;
        cost += run->costs[k] * miss * miss;
        out[k] = level;
    }
    return cost;
}

lanes LANES_NAME(grid_round)(const struct levels *levels, const struct run *run, struct grid grid,
                             lanes *out)
{
    return run->feedback[0] != NULL ? round_run(levels, run, grid, true, out)
                                    : round_run(levels, run, grid, false, out);
}
