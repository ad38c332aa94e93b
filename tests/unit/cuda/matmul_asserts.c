/* matmul_asserts.c: compares results with double precision, and with each other. */
#include "cuda/matmul_asserts.h"

#include "base/macros.h"
#include "support/suite.h"

/* Twice the largest relative error of rounding one operand: to 16, 11 or 8 bits. Where a rounded
 * min is subtracted, the operands are twice the size of the weights. */
static double tolerance_of(enum layout layout)
{
    if (layout == LAYOUT_Q2_K || layout == LAYOUT_Q4_K || layout == LAYOUT_Q5_K)
        return 0x1p-9;
    return layout == LAYOUT_F32 ? 0x1p-15 : layout == LAYOUT_BF16 ? 0x1p-7 : 0x1p-10;
}

static void assert_accurate(const struct matmul_rig *rig, const struct matmul_results *results,
                            uint32_t token)
{
    const struct matmul_shape *shape = &rig->shape;
    for (uint32_t i = 0; i < MATMUL_MAX_OUTPUTS && results->outputs[i].values != NULL; i++) {
        const double tolerance =
            tolerance_of(shape->layouts[i]) + (shape->gated ? tolerance_of(shape->layouts[1]) : 0);
        const double error = matmul_rig_error(rig, results, i, token);
        ck_assert_msg(error < tolerance, "output %u of token %u is off by %g", i, token, error);
        const float *row = host_row(results->outputs[i], token);
        for (uint32_t column = shape->rows[i]; column < results->outputs[i].stride; column++)
            ck_assert(row[column] == 0.0F);
    }
}

void assert_same(const struct matmul_results *a, const struct matmul_results *b,
                 struct range tokens)
{
    for (uint32_t i = 0; i < MATMUL_MAX_OUTPUTS && a->outputs[i].values != NULL; i++) {
        const size_t bytes = sizeof(float) * a->outputs[i].stride * (tokens.end - tokens.begin);
        ck_assert_msg(memcmp((const char *)host_row(a->outputs[i], tokens.begin),
                             (const char *)host_row(b->outputs[i], tokens.begin), bytes) == 0,
                      "output %u differs in tokens %u to %u", i, tokens.begin, tokens.end);
    }
}

void assert_runs_agree(struct matmul_rig *rig, const struct matmul_run *runs, size_t count)
{
    const struct matmul_results whole = matmul_rig_run(rig, (struct matmul_run){0});
    const uint32_t tokens = rig->shape.tokens;
    for (uint32_t token = 0; token < tokens; token += DIV_UP(tokens, 8))
        assert_accurate(rig, &whole, token);
    assert_accurate(rig, &whole, tokens - 1);
    for (size_t i = 0; i < count; i++) {
        const struct matmul_results part = matmul_rig_run(rig, runs[i]);
        assert_same(&whole, &part, runs[i].tokens);
    }
}
