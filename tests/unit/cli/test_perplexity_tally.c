/* test_perplexity_tally.c: losses and divergences, against their definitions. */
#include <math.h>

#include "cli/perplexity_tally.h"
#include "support/suite.h"

/* Logits that give the first of two tokens that probability, moved by a constant. */
static void add(struct tally *tally, double model, double base)
{
    const float logits[] = {(float)log(model) + 3, (float)log(1 - model) + 3};
    const float base_logits[] = {(float)log(base) - 2, (float)log(1 - base) - 2};
    struct error err;
    assert_ok(tally_add(tally, logits, base_logits, 0, &err), err);
}

static double divergence(double model, double base)
{
    return base * log(base / model) + (1 - base) * log((1 - base) / (1 - model));
}

START_TEST(figures_follow_their_definitions)
{
    struct tally *tally = NULL;
    struct error err;
    assert_ok(tally_create(2, &tally, &err), err);
    for (int i = 0; i < 197; i++)
        add(tally, 0.8, 0.8);
    add(tally, 0.6, 0.8);
    add(tally, 0.3, 0.8);
    add(tally, 0.1, 0.8);
    const struct tally_figures figures = tally_figures(tally);
    tally_destroy(tally);

    const double low = divergence(0.6, 0.8), middle = divergence(0.3, 0.8);
    const double high = divergence(0.1, 0.8), mean = (low + middle + high) / 200;
    const double squares = low * low + middle * middle + high * high - 200 * mean * mean;
    ck_assert_double_eq_tol(figures.mean_loss, -(197 * log(0.8) + log(0.018)) / 200, 1e-6);
    ck_assert_double_eq_tol(figures.base_perplexity, 1.25, 1e-6);
    ck_assert_double_eq_tol(figures.divergence, mean, 1e-6);
    ck_assert_double_eq_tol(figures.divergence_error, sqrt(squares / 199 / 200), 1e-6);
    ck_assert_double_eq_tol(figures.divergence_p99, low * 1.002, low * 0.0021);
    ck_assert_double_eq_tol(figures.divergence_max, high, 1e-6);
    ck_assert_double_eq_tol(figures.top_agreement, 0.99, 1e-12);
}
END_TEST

START_TEST(logits_that_are_not_finite_are_blamed_on_their_model)
{
    const float good[] = {0, 1}, bad[] = {0, NAN};
    struct tally *tally = NULL;
    struct error err;
    assert_ok(tally_create(2, &tally, &err), err);
    assert_fails(tally_add(tally, bad, good, 0, &err), STATUS_INTERNAL, err, "the model's");
    assert_fails(tally_add(tally, good, bad, 0, &err), STATUS_INTERNAL, err, "the base model's");
    tally_destroy(tally);
}
END_TEST

SUITE(perplexity_tally)
{
    tcase_add_test(tests, figures_follow_their_definitions);
    tcase_add_test(tests, logits_that_are_not_finite_are_blamed_on_their_model);
}
