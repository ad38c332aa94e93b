/* probes.h: the tightest loops that read memory or multiply, for each instruction set. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    LINE_BYTES = 64,
#if defined(__aarch64__)
    CHAINS = 24 /* Independent sums: enough to hide any latency, few enough to stay in registers. */
#else
    CHAINS = 12
#endif
};

/* Processors differ in how many sequences they prefetch at once, and in whether hints help. */
struct read_pattern {
    uint32_t streams;        /* The span is cut into this many parts, which are read in step. */
    uint32_t prefetch_bytes; /* How far ahead to hint; 0 for no hints. */
};

struct probes {
    const char *int8_instruction;
    /* Loads every byte. data is aligned to a line, and bytes is a multiple of streams lines. */
    void (*read)(const uint8_t *data, size_t bytes, struct read_pattern pattern);
    /* These return the operations done, a multiply-add counting as two. */
    uint64_t (*fp32)(uint64_t rounds);
    uint64_t (*int8)(uint64_t rounds);
};

extern const struct probes probes_avx2, probes_avx512, probes_neon;

/* Makes the compiler believe that a vector register is read and changed, at no cost. */
#if defined(__x86_64__)
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#endif

#define UNROLL _Pragma("GCC unroll 32")
