/* worker.h: a member of the cluster that holds the replicas placed on it, and runs their requests
 * for every coordinator. It serves shoal.internal.Worker on a port of its own.
 *
 * Its functions and callbacks belong to the loop's thread. Callbacks come from the loop, never from
 * inside a function here, and may call any of them, worker_close() included. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "kernels/device.h"
#include "kernels/isa.h"
#include "net/cluster_key.h"
#include "net/labels.h"
#include "net/registry.h"
#include "net/rpc.h"
#include "proto/shoal/internal/worker.pb-c.h"

enum {
    WORKER_MAX_SESSIONS = 128, /* Of coordinators that have shown the cluster's key. */
    WORKER_MAX_SPEED = 2000000000,
    WORKER_DEFAULT_STEP_TIMEOUT_S = 60,
    WORKER_DEFAULT_EXPERT_WAIT_S = 120,
    WORKER_DEFAULT_FETCH_TIMEOUT_S = 2,
    WORKER_FAULT_NOTICE_MS = 2000, /* For coordinators to hear why, before the process ends. */
};

enum group_transport {
    GROUP_TRANSPORT_AUTO, /* Shared memory between CPU ranks of one host, where it opens. */
    GROUP_TRANSPORT_TCP,
};

struct worker; /* Opaque. */

/* Zero or NULL picks each default. The strings are copied. */
struct worker_options {
    const char *id, *host; /* Required, and as member_id_check() allows. */
    const char *address;   /* HOST:PORT to listen on; port 0 picks a free one. Required. */
    const char *advertise; /* HOST[:PORT] for coordinators to dial. Default: where it listens. */
    const char *data_address, *data_advertise; /* Likewise, for peers and other ranks. */
    Shoal__Internal__Role role;
    bool experts_only; /* It asks for parts of pools, and for no replica or seat. */
    struct labels labels;
    struct cluster_key key;
    struct registry_source registry; /* Its context is borrowed for the worker's life. Required. */

    struct device_spec device; /* The CPU, or one GPU. */
    uint32_t gpu_sharers;      /* The workers that divide that GPU's memory, this one included. */
    enum isa isa;
    uint32_t thread_count; /* Default: the cores that affinity and the cgroup allow. */
    uint32_t speed;        /* As in struct worker_record. Default: measured. */
    bool picks_numa_node;  /* Binds the calling thread, and later ones, as numa_settle() decides. */
    /* For all weights and KV. Default: worker_default_memory(), or most of a GPU's free memory. */
    uint64_t memory_bytes;
    uint32_t serve_workers;   /* Under `serve`, how many there are; 0 in a cluster. */
    bool memory_is_divided;   /* memory_bytes is one of their equal parts of the host's memory. */
    uint64_t kv_memory_bytes; /* For each replica. Default: what placement left room for. */
    uint32_t max_batch;       /* For each replica. */
    uint32_t max_queue;       /* Requests beyond max_batch, for each replica. */
    uint64_t step_timeout_ms;
    uint32_t expert_wait_ms; /* For a step whose expert has no host within reach. */
    enum group_transport group_transport;
    const char *cache_dir; /* Of packs; as in struct model_options. */
    uint64_t cache_limit_bytes;

    uint64_t kv_ram_bytes;  /* Default: no RAM tier. It comes on top of memory_bytes. */
    const char *kv_disk;    /* A folder. Default: no disk tier. */
    uint64_t kv_disk_bytes; /* This and the next are as in struct block_tiers_config. */
    uint32_t kv_disk_sharers;
    uint32_t kv_fetch_timeout_ms;

    /* Each may be NULL. */
    /* worker_check_ready(), worker_check_progress() or worker_drained() has a new answer. */
    void (*changed)(void *context);
    /* The device has failed for good, and the coordinators have been told. End the process. */
    void (*device_failed)(void *context, const struct error *cause);
    void *context;
};

/* For a wait on another worker in a step: so that it gives up before it counts as stalled itself.
 */
static inline uint32_t worker_peer_timeout_ms(const struct worker_options *options)
{
    return (uint32_t)(options->step_timeout_ms / 2);
}

/* For a process that will hold a worker, before it starts a thread. Each of its heaps then keeps up
 * to 64 MiB of freed memory. */
void worker_tune_heaps(void);

/* For the weights and KV of each of a host's CPU workers, which each have a RAM tier of that size.
 */
uint64_t worker_default_memory(uint32_t worker_count, uint64_t kv_ram_bytes);

/* For each of a host's GPU workers, of which there are that many. */
uint64_t worker_default_kv_ram(uint32_t worker_count);

/* STATUS_EXHAUSTED, with the figures, unless the host has room for that many workers' RAM tiers,
 * and on a CPU for their memory_bytes too. */
enum status worker_check_kv_ram(const struct worker_options *options, uint32_t worker_count,
                                struct error *err);

/* Listens and opens the registry. The worker starts empty, and loads what is placed on it. */
enum status worker_create(struct rpc_runtime *runtime, const struct worker_options *options,
                          struct worker **out, struct error *err);

/* Ends the sessions, abandons loads, waits briefly for blocks to reach the disk and for the step in
 * progress (unless it has stalled), and closes the registry, which gives up the lease. Then
 * `closed`, which may be NULL, is called from the loop; no other callback follows. The runtime may
 * be destroyed as soon as this returns. A NULL worker is fine, and then nothing is called. */
void worker_close(struct worker *worker, void (*closed)(void *context), void *context);

const char *worker_address(const struct worker *worker); /* With the real port. */

/* For /readyz: it has registered once, even if it is empty, loading or has since lost the registry,
 * and is neither leaving nor stalled, and its device works. Otherwise STATUS_UNAVAILABLE, with the
 * reason. */
enum status worker_check_ready(const struct worker *worker, struct error *reason);

/* For /loadedz: it is ready, and every replica that is placed on it serves, as does the
 * whole group of every seat. */
enum status worker_check_loaded(const struct worker *worker, struct error *reason);

/* For /healthz and a watchdog: fails only while a step has outlasted the step timeout. */
enum status worker_check_progress(const struct worker *worker, struct error *reason);

/* Tells the registry and every coordinator to start nothing here, and to move what runs here. */
void worker_begin_leaving(struct worker *worker);

/* It is leaving, holds no request, and has sent every coordinator all it had for them. Peers have
 * fetched what it handed over and its blocks are on disk, or a few seconds have passed. The leads
 * of its groups have dissolved them, and no replica uses its experts any more. */
bool worker_drained(const struct worker *worker);

uint32_t worker_request_count(const struct worker *worker);
