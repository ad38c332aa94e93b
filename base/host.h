/* host.h: how many cores and how much memory this process may really use. Any thread.
 *
 * root is the folder that holds proc/ and sys/: HOST_ROOT, except in tests. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define HOST_ROOT "/"

enum {
    HOST_MAX_CPUS = 8192,
    HOST_REASON_BYTES = 160,
    HOST_WHOLE_POOL = 1, /* The number of a cgroup hierarchy's root, too. */
};

struct host_threads {
    uint32_t count;                 /* At least 1. */
    char reason[HOST_REASON_BYTES]; /* Such as "the cgroup's CPU quota allows 2.0 of 16 cores". */
};

/* One thread for each physical core in the affinity mask, within the tightest CPU quota of the
 * process's cgroup (v1 or v2) and those above it. What cannot be read limits nothing. */
struct host_threads host_compute_threads(const char *root);

/* The same text on hosts with the same model of processor; empty if that is unknown. */
struct host_processor {
    char text[160];
};

struct host_processor host_read_processor(const char *root);

/* Marks the CPUs of a NUMA node that are in the affinity mask, and counts their physical cores. */
uint32_t host_read_node(const char *root, uint32_t node, bool cpus[HOST_MAX_CPUS]);

/* The NUMA node of a device such as "0000:3b:00.0". False if that is unknown. */
bool host_read_pci_node(const char *root, const char *address, uint32_t *node);

struct host_memory {
    uint64_t total_bytes;           /* The host's memory, or the lowest cgroup limit. */
    uint64_t available_bytes;       /* Counts file cache as free; never swap. */
    char reason[HOST_REASON_BYTES]; /* The figures behind available_bytes, for messages. */
    /* The same for this host's processes that are under one limit: the number of the cgroup that
     * sets total_bytes, or HOST_WHOLE_POOL. */
    uint32_t pool;
};

enum status host_read_memory(const char *root, struct host_memory *out, struct error *err);

/* STATUS_EXHAUSTED, with the figures, if `what` (such as "the KV cache") does not fit. */
enum status host_check_memory(const struct host_memory *memory, const char *what,
                              uint64_t needed_bytes, struct error *err);
