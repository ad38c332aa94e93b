/* worker_status.h: what a worker says of itself in its session, as plain data. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "net/records.h"

/* One that has joined its lead. */
struct rank_status {
    uint32_t rank;
    char worker_id[MEMBER_ID_BYTES];
    bool leaving;
    char transport[8]; /* "shm", "tcp" or "nccl"; empty for the lead. */
};

struct replica_status {
    char version_id[VERSION_ID_BYTES];
    enum replica_state state;
    char detail[RECORD_REASON_BYTES]; /* What a load is doing, or why it failed. */
    uint64_t progress_done;
    uint64_t progress_total; /* 0 if unknown. */

    /* Once loaded. */
    char fingerprint[SHA256_HEX_BYTES];
    char numerics_class[RECORD_WORD_BYTES];
    uint32_t max_context;
    uint32_t max_batch;
    uint32_t kv_blocks;
    uint64_t weight_bytes;
    uint64_t kv_block_bytes;
    bool paged; /* Its steps read its weights from disk. */

    bool hosts_experts;           /* Of a shard: it is a part of the version's pool. */
    char group[VERSION_ID_BYTES]; /* Empty unless it is a rank of a group. */
    uint32_t epoch;
    uint32_t rank;
    /* From a lead. */
    uint32_t rank_count;
    struct rank_status *ranks;         /* In order, itself included. Whoever keeps it copies. */
    char lost_worker[MEMBER_ID_BYTES]; /* A rank that has died or hung; may be empty. */
};

/* In a group's steps, since it formed. */
struct rank_time {
    uint64_t compute_us, wait_us;
};

/* Of one replica, over all coordinators. */
struct replica_load {
    uint32_t running_requests;
    uint32_t waiting_requests;
    uint32_t other_requests; /* Of those two, other coordinators'. */
    uint32_t kv_blocks_used;
    uint32_t kv_blocks_cached;
    uint64_t generated_tokens;
    uint64_t preemptions;
    uint64_t pending_tokens; /* To be computed before each of its requests can sample. */

    /* Measured lately; 0 if not yet. */
    float prefill_tokens_per_s;
    float ram_bytes_per_s, disk_bytes_per_s, peer_bytes_per_s;

    uint32_t rank_count; /* 0 unless it is a group. */
    struct rank_time rank_times[GROUP_MAX_RANKS];
};

enum {
    /* Retiring replicas come on top of those placed. */
    WORKER_STATUS_MAX_REPLICAS = 2 * WORKER_MAX_REPLICAS
};

/* From its hello. */
struct worker_offer {
    enum worker_role role;
    char data_address[ADDRESS_TEXT_BYTES]; /* Empty if it serves no blocks. */
};

struct worker_status {
    struct worker_offer offer;
    bool leaving;
    bool stalled;
    char fault[RECORD_REASON_BYTES]; /* Empty unless it has stalled because its device failed. */
    uint32_t replica_count;
    struct replica_status replicas[WORKER_STATUS_MAX_REPLICAS]; /* Whole, or led by it. */
    uint32_t shard_count;
    struct replica_status shards[WORKER_STATUS_MAX_REPLICAS]; /* Of pools, and others' groups. */
};
