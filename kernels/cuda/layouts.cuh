/* layouts.cuh: from a layout to the struct by which kernels are compiled for it. */
#pragma once

#include "kernels/cuda/coded_weights.cuh"

/* These call visit() with an empty object of that struct. */
template <typename Visit> void with_block_layout(enum layout layout, Visit visit)
{
    switch (layout) {
    case LAYOUT_F32:
        return visit(F32Weights{});
    case LAYOUT_F16:
        return visit(F16Weights{});
    case LAYOUT_BF16:
        return visit(Bf16Weights{});
    case LAYOUT_Q8:
        return visit(Q8Weights{});
    case LAYOUT_Q4:
        return visit(Q4Weights{});
    default:
        assert(layout == LAYOUT_FP8);
        return visit(Fp8Weights{});
    }
}

template <typename Visit> void with_layout(enum layout layout, Visit visit)
{
    if (!is_coded(layout))
        return with_block_layout(layout, visit);
    const Coding coding = coding_of(layout, 0);
    const auto take = [&](auto weights) {
        using Weights = decltype(weights);
        if (coding.codes != Weights::CODES || coding.bits != Weights::BITS)
            return false;
        assert((coding.features & ~Weights::FEATURES) == 0);
        assert((Weights::SURE_FEATURES & ~coding.features) == 0);
        visit(weights);
        return true;
    };
    const bool known = take(Int2Weights{}) || take(Int3Weights{}) || take(Int4Weights{}) ||
                       take(Int5Weights{}) || take(Int6Weights{}) || take(Int8Weights{}) ||
                       take(CodebookWeights{}) || take(GroupedFp8Weights{});
    assert(known);
    (void)known;
}
