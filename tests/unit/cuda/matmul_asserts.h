/* matmul_asserts.h: what the tests demand of a matmul_rig's results. */
#pragma once

#include "cuda/matmul_rig.h"

enum {
    H100_SMS = 132
};

void assert_same(const struct matmul_results *a, const struct matmul_results *b,
                 struct range tokens);

/* The whole batch is accurate, and each of the runs repeats its bits. The simulator draws new
 * orders of blocks, warps and lanes for every launch. */
void assert_runs_agree(struct matmul_rig *rig, const struct matmul_run *runs, size_t count);
