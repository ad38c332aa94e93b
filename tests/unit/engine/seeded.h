/* seeded.h: what the seeded property tests share. */
#pragma once

#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/random.h"
#include "support/suite.h"

/* As ck_assert, but it names the seed, and writes nothing to Check's pipe when it passes. */
#define require(seed, condition)                                                        \
    do {                                                                                \
        if (!(condition))                                                               \
            ck_abort_msg("seed %" PRIu64 ": not so: %s", (uint64_t)(seed), #condition); \
    } while (0)

/* Any one element of an array. */
#define pick_from(random, array) ((array)[random_below((random), COUNT_OF(array))])

static inline bool is_full_run(void)
{
    const char *setting = getenv("SHOAL_TEST_FULL");
    return setting != NULL && strcmp(setting, "1") == 0;
}

static inline uint32_t rounds(uint32_t usual, uint32_t full)
{
    return is_full_run() ? full : usual;
}

/* The same seed gives the same tokens, so two counts give a prefix and its extension. */
static inline void fill_tokens(uint32_t *tokens, uint32_t count, uint32_t vocab_size, uint64_t seed)
{
    for (uint32_t i = 0; i < count; i++)
        tokens[i] = random_below(&seed, vocab_size);
}
