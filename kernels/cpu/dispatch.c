/* dispatch.c: which kernels this CPU can run. */
#include <strings.h>

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "kernels/cpu/kernels.h"
#include "kernels/isa.h"

static const char *const isa_names[ISA_COUNT] = {"auto", "scalar", "avx2", "avx512", "neon"};

#if defined(__x86_64__)
static bool has_f16c(void)
{
#if defined(__clang__) && __clang_major__ < 19
    return true; /* It cannot ask, and only a hypervisor's mask could hide F16C beside AVX2. */
#else
    return __builtin_cpu_supports("f16c");
#endif
}

static const struct cpu_kernels *simd_kernels(enum isa isa)
{
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    if (isa == ISA_AVX2 && avx2)
        return &cpu_kernels_avx2;
    if (isa == ISA_AVX512 && avx2 && __builtin_cpu_supports("avx512vnni") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return &cpu_kernels_avx512;
    return NULL;
}
#elif defined(__aarch64__)
static const struct cpu_kernels *simd_kernels(enum isa isa)
{
    return isa == ISA_NEON && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? &cpu_kernels_neon : NULL;
}
#else
static const struct cpu_kernels *simd_kernels(enum isa isa)
{
    (void)isa;
    return NULL;
}
#endif

const struct cpu_kernels *cpu_kernels_for(enum isa isa)
{
    if (isa == ISA_AUTO)
        isa = isa_best();
    return isa == ISA_SCALAR ? &cpu_kernels_scalar : simd_kernels(isa);
}

const struct matmul_kernel *cpu_matmul_kernel(const struct cpu_kernels *kernels, enum layout layout)
{
    if (layout_group_columns(layout) < BLOCK_COLUMNS)
        return &kernels->matmul_narrow;
    return &kernels->matmul[layout_kind(layout)];
}

bool isa_available(enum isa isa)
{
    return cpu_kernels_for(isa) != NULL;
}

enum isa isa_best(void)
{
    int isa = ISA_COUNT - 1;
    while (isa > ISA_SCALAR && simd_kernels((enum isa)isa) == NULL)
        isa--;
    return (enum isa)isa;
}

const char *isa_name(enum isa isa)
{
    return isa_names[isa];
}

bool isa_parse(const char *name, enum isa *out)
{
    for (int isa = 0; isa < ISA_COUNT; isa++) {
        if (strcasecmp(name, isa_names[isa]) == 0) {
            *out = (enum isa)isa;
            return true;
        }
    }
    return false;
}
