/* exact_math.h: elementary functions that give the same bits on every host, as libm's do not. */
#pragma once

/* Within 2 ulp. 0 below -87, so never denormal; finite above 88. NaN stays NaN. */
float exact_expf(float x);

/* Within 2 ulp, for finite x > 0. */
float exact_logf(float x);

/* Double precision, to about 1e-15, for tables and sums off the hot path. */
double exact_exp(double x);                                /* 0 below -700; x <= 700. */
double exact_log(double x);                                /* Finite, normal x > 0. */
void exact_sincos(double x, double *sine, double *cosine); /* |x| < 2^28. */
