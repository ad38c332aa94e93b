/* random.h: seeded pseudo-random numbers (SplitMix64), for generated data. Not for secrets. */
#pragma once

#include <stdint.h>

/* A bijection in which every input bit affects every output bit. */
static inline uint64_t random_mix(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

static inline uint64_t random_next(uint64_t *state)
{
    *state += 0x9e3779b97f4a7c15U;
    return random_mix(*state);
}

/* In [0, bound). */
static inline uint32_t random_below(uint64_t *state, uint32_t bound)
{
    return (uint32_t)(((random_next(state) >> 32) * bound) >> 32);
}

/* In [-1, 1). */
static inline float random_signed(uint64_t *state)
{
    return (float)(random_next(state) >> 40) * 0x1p-23F - 1.0F;
}
