/* main.c: measures read bandwidth and peak arithmetic on N threads, and prints them as JSON. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/pages.h"
#include "base/thread_pool.h"
#include "kernels/isa.h"
#include "probes.h"

#define READ_BYTES GIB
#define ALLOCATED_BYTES (READ_BYTES + 2 * MIB) /* With room for prefetches past the end. */

enum {
    SAMPLES = 9,
    TRIALS_PER_PATTERN = 2,
    ARITHMETIC_ROUNDS = 1 << 24,
};

/* Odd counts keep the streams from sharing cache sets. */
static const struct read_pattern patterns[] = {
    {1, 0}, {1, 1024}, {1, 4096}, {2, 0}, {2, 1024}, {3, 0}, {3, 1024}, {5, 0}, {5, 512}, {9, 0},
};

struct machine {
    const struct probes *probes;
    struct thread_pool *pool;
    uint8_t *memory;
    size_t share_bytes; /* Of memory, for each thread. */
    struct read_pattern pattern;
    uint64_t (*arithmetic)(uint64_t rounds);
};

static const struct probes *best_probes(void)
{
#if defined(__x86_64__)
    if (isa_available(ISA_AVX512))
        return &probes_avx512;
    if (isa_available(ISA_AVX2))
        return &probes_avx2;
#elif defined(__aarch64__)
    if (isa_available(ISA_NEON))
        return &probes_neon;
#endif
    return NULL;
}

static size_t pattern_bytes(const struct machine *machine)
{
    const size_t unit = (size_t)machine->pattern.streams * LINE_BYTES;
    return machine->share_bytes / unit * unit;
}

/* Unwritten pages would all be the kernel's one page of zeros, which stays in cache. */
static void fill_task(void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct machine *machine = context;
    memset(machine->memory + task * machine->share_bytes, 1, machine->share_bytes);
}

static void read_task(void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct machine *machine = context;
    machine->probes->read(machine->memory + task * machine->share_bytes, pattern_bytes(machine),
                          machine->pattern);
}

static void arithmetic_task(void *context, uint32_t task, uint32_t thread)
{
    (void)task, (void)thread;
    const struct machine *machine = context;
    machine->arithmetic(ARITHMETIC_ROUNDS);
}

/* Runs the task once on every thread, and gives their total work per second. */
static double rate(struct machine *machine, thread_pool_task *task, uint64_t work_per_task)
{
    const uint32_t threads = thread_pool_size(machine->pool);
    const uint64_t start_ns = clock_now_ns();
    thread_pool_run(machine->pool, threads, task, machine);
    return (double)work_per_task * threads * 1e9 / (double)(clock_now_ns() - start_ns);
}

static void choose_pattern(struct machine *machine)
{
    struct read_pattern best = patterns[0];
    double best_rate = 0;
    for (size_t trial = 0; trial < TRIALS_PER_PATTERN * COUNT_OF(patterns); trial++) {
        machine->pattern = patterns[trial % COUNT_OF(patterns)];
        const double trial_rate = rate(machine, read_task, pattern_bytes(machine));
        if (trial_rate > best_rate) {
            best_rate = trial_rate;
            best = machine->pattern;
        }
    }
    machine->pattern = best;
}

static void print_samples(const char *name, struct machine *machine, thread_pool_task *task,
                          uint64_t work_per_task)
{
    printf(", \"%s\": [", name);
    for (int i = 0; i < SAMPLES; i++)
        printf("%s%.4g", i > 0 ? ", " : "", rate(machine, task, work_per_task));
    printf("]");
}

static void print_peak(const char *name, struct machine *machine, uint64_t (*probe)(uint64_t))
{
    machine->arithmetic = probe;
    print_samples(name, machine, arithmetic_task, probe(1) * ARITHMETIC_ROUNDS);
}

static enum status measure(struct machine *machine, struct error *err)
{
    const uint32_t threads = thread_pool_size(machine->pool);
    machine->share_bytes = READ_BYTES / threads / LINE_BYTES * LINE_BYTES;
    machine->memory = pages_allocate(ALLOCATED_BYTES);
    if (machine->memory == NULL)
        return error_set(err, STATUS_EXHAUSTED, "cannot allocate 1 GiB to read");
    thread_pool_run(machine->pool, threads, fill_task, machine);
    choose_pattern(machine);

    printf("{\"int8_instruction\": \"%s\", \"read_streams\": %u, \"read_prefetch_bytes\": %u",
           machine->probes->int8_instruction, machine->pattern.streams,
           machine->pattern.prefetch_bytes);
    print_samples("read_bytes_per_s", machine, read_task, pattern_bytes(machine));
    print_peak("fp32_operations_per_s", machine, machine->probes->fp32);
    print_peak("int8_operations_per_s", machine, machine->probes->int8);
    printf("}\n");
    pages_free(machine->memory, ALLOCATED_BYTES);
    return STATUS_OK;
}

static enum status run(uint32_t threads, struct error *err)
{
    struct machine machine = {.probes = best_probes()};
    if (machine.probes == NULL)
        return error_set(err, STATUS_UNSUPPORTED, "this CPU has neither AVX2 nor NEON dot product");
    TRY(thread_pool_create(threads, &machine.pool, err));
    const enum status status = measure(&machine, err);
    thread_pool_destroy(machine.pool);
    return status;
}

int main(int argc, char **argv)
{
    char *end = NULL;
    const long threads = argc == 2 ? strtol(argv[1], &end, 10) : 0;
    if (threads < 1 || threads > THREAD_POOL_MAX_THREADS || *end != '\0') {
        fprintf(stderr, "usage: bench-limits THREADS (1 to %d)\n", THREAD_POOL_MAX_THREADS);
        return 2;
    }
    struct error err;
    if (run((uint32_t)threads, &err) != STATUS_OK) {
        fprintf(stderr, "bench-limits: %s\n", err.message);
        return 1;
    }
    return 0;
}
