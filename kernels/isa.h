/* isa.h: the CPU instruction sets that have kernels. All give the same bits. */
#pragma once

#include <stdbool.h>

enum isa {
    ISA_AUTO,
    ISA_SCALAR,
    ISA_AVX2,
    ISA_AVX512,
    ISA_NEON,
    ISA_COUNT
};

/* "auto", "scalar", "avx2", "avx512" or "neon". Parsing ignores letter case. */
const char *isa_name(enum isa isa);
bool isa_parse(const char *name, enum isa *out);

bool isa_available(enum isa isa); /* Built in, and this CPU has it. */
enum isa isa_best(void);
