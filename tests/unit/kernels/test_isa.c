#include <math.h>
#include <stdio.h>
#include <string.h>

#include "kernels/cpu/kernel_check.h"
#include "support/suite.h"

enum {
    SEEDS = 3
};

static void assert_equals_scalar(const struct cpu_kernels *kernels)
{
    struct error err = {0};
    for (uint64_t seed = 0; seed < SEEDS; seed++)
        assert_ok(kernel_check(kernels, seed, &err), err);
}

START_TEST(simd_kernels_give_the_scalar_bits)
{
    const enum isa isa = (enum isa)_i;
    if (isa_available(isa))
        assert_equals_scalar(cpu_kernels_for(isa));
    else
        printf("skipped: this CPU cannot run the %s kernels\n", isa_name(isa));
}
END_TEST

#if defined(__x86_64__)
extern const struct cpu_kernels cpu_kernels_avx512_emulated;

START_TEST(emulated_avx512_kernels_give_the_scalar_bits)
{
    if (isa_available(ISA_AVX2))
        assert_equals_scalar(&cpu_kernels_avx512_emulated);
    else
        puts("skipped: emulating AVX-512 needs AVX2");
}
END_TEST
#endif

static void multiply_one_bit_off(enum layout layout, const void *tile, uint32_t block_count,
                                 const void *inputs, uint32_t tokens, float *sums)
{
    cpu_kernels_scalar.matmul[LAYOUT_Q4].multiply(layout, tile, block_count, inputs, tokens, sums);
    if (tokens == 13)
        sums[tokens * TILE_ROWS - 1] = nextafterf(sums[tokens * TILE_ROWS - 1], INFINITY);
}

START_TEST(the_check_sees_one_wrong_bit)
{
    struct cpu_kernels faulty = cpu_kernels_scalar;
    faulty.matmul[LAYOUT_Q4].multiply = multiply_one_bit_off;
    struct error err = {0};
    ck_assert_int_eq(kernel_check(&faulty, 0, &err), STATUS_INTERNAL);
    ck_assert_ptr_nonnull(strstr(err.message, "matmul"));
}
END_TEST

START_TEST(an_isa_that_the_cpu_lacks_is_refused_with_a_remedy)
{
    const enum isa foreign = isa_available(ISA_NEON) ? ISA_AVX2 : ISA_NEON;
    struct backend *backend = NULL;
    struct error err = {0};
    ck_assert_int_eq(backend_create_cpu(foreign, 1, &backend, &err), STATUS_UNSUPPORTED);
    ck_assert_ptr_nonnull(strstr(err.message, isa_name(foreign)));
    ck_assert_ptr_nonnull(strstr(err.message, isa_name(isa_best())));
}
END_TEST

SUITE(isa)
{
    tcase_add_loop_test(tests, simd_kernels_give_the_scalar_bits, ISA_SCALAR + 1, ISA_COUNT);
#if defined(__x86_64__)
    tcase_add_test(tests, emulated_avx512_kernels_give_the_scalar_bits);
#endif
    tcase_add_test(tests, the_check_sees_one_wrong_bit);
    tcase_add_test(tests, an_isa_that_the_cpu_lacks_is_refused_with_a_remedy);
}
