#include <math.h>

#include "base/random.h"
#include "kernels/exact_math.h"
#include "kernels/half.h"
#include "support/suite.h"

enum {
    SAMPLES = 200000
};

static double ulps_off(float value, double exact)
{
    float rounded = fabsf((float)exact);
    return fabs(value - exact) / (nextafterf(rounded, INFINITY) - rounded);
}

START_TEST(float_functions_are_within_two_ulps_of_libm)
{
    uint64_t random = 1;
    double worst = 0;
    for (int i = 0; i < SAMPLES; i++) {
        float x = random_signed(&random) * (i % 2 == 0 ? 87.0F : 1.0F);
        worst = fmax(worst, ulps_off(exact_expf(x), exp((double)x)));
        float positive =
            i % 3 == 0 ? 1.0F + x * 1e-3F : float_from_bits(1 + random_below(&random, 0x7f7fffffU));
        worst = fmax(worst, ulps_off(exact_logf(positive), log((double)positive)));
    }
    ck_assert_double_le(worst, 2.0);
}
END_TEST

START_TEST(expf_is_never_denormal_or_infinite)
{
    ck_assert(exact_expf(0.0F) == 1.0F);
    ck_assert(isnormal(exact_expf(-87.0F)));
    ck_assert(exact_expf(nextafterf(-87.0F, -INFINITY)) == 0.0F);
    ck_assert(exact_expf(-INFINITY) == 0.0F);
    ck_assert(isfinite(exact_expf(INFINITY)));
    ck_assert(isnan(exact_expf(NAN)));
}
END_TEST

START_TEST(double_functions_match_libm)
{
    uint64_t random = 2;
    double worst = 0;
    for (int i = 0; i < SAMPLES; i++) {
        double x = (double)random_signed(&random) * 699.9;
        worst = fmax(worst, fabs(exact_exp(x) / exp(x) - 1));
        worst = fmax(worst, fabs(exact_log(exp(x)) - x) / fmax(fabs(x), 1));
        double angle = i % 2 == 0 ? x : x * 3e5;
        double sine;
        double cosine;
        exact_sincos(angle, &sine, &cosine);
        worst = fmax(worst, fmax(fabs(sine - sin(angle)), fabs(cosine - cos(angle))));
    }
    ck_assert_double_le(worst, 1e-15);
}
END_TEST

START_TEST(f16_rounds_to_nearest_even_between_every_pair_of_values)
{
    int wrong = 0;
    for (uint16_t half = 0; half < 0x7bff; half++) {
        int exponent = half >> 10;
        float value = ldexpf((float)((half & 0x3ff) | (exponent > 0 ? 0x400 : 0)),
                             (exponent > 0 ? exponent : 1) - 25);
        float middle = (value + f16_to_float(half + 1)) / 2;
        wrong += f16_to_float(half) != value || f16_from_float(-value) != (half | 0x8000);
        wrong += f16_from_float(nextafterf(middle, 0)) != half;
        wrong += f16_from_float(middle) != half + half % 2;
        wrong += f16_from_float(nextafterf(middle, INFINITY)) != half + 1;
    }
    ck_assert_int_eq(wrong, 0);
}
END_TEST

START_TEST(f16_saturates_and_keeps_nan)
{
    ck_assert(f16_to_float(f16_from_float(1e9F)) == F16_MAX);
    ck_assert(f16_to_float(f16_from_float(-INFINITY)) == -F16_MAX);
    ck_assert(isnan(f16_to_float(f16_from_float(NAN))));
}
END_TEST

SUITE(exact_math)
{
    tcase_add_test(tests, float_functions_are_within_two_ulps_of_libm);
    tcase_add_test(tests, expf_is_never_denormal_or_infinite);
    tcase_add_test(tests, double_functions_match_libm);
    tcase_add_test(tests, f16_rounds_to_nearest_even_between_every_pair_of_values);
    tcase_add_test(tests, f16_saturates_and_keeps_nan);
}
