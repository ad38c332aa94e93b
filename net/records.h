/* records.h: what the registry holds, as plain data, and its JSON form.
 *
 *     models/NAME       model_record        written by `model add` and by the leader
 *     placement/ID/     placement_record    written by the leader, watched by worker ID
 *     experts/VERSION   expert_record       written by the leader; see net/expert_record.h
 *     drains/ID         drain_record        written by `drain`
 *     workers/ID        worker_record       under the worker's lease
 *     coordinators/ID   coordinator_record  under the coordinator's lease
 *     leader            leader_record       under the leader's lease */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/sha256.h"
#include "model/shape.h"
#include "net/address.h"
#include "net/labels.h"

#define RECORD_KEY_MODELS "models/"
#define RECORD_KEY_PLACEMENT "placement/"
#define RECORD_KEY_EXPERTS "experts/"
#define RECORD_KEY_DRAINS "drains/"
#define RECORD_KEY_WORKERS "workers/"
#define RECORD_KEY_COORDINATORS "coordinators/"
#define RECORD_KEY_LEADER "leader"

/* Sizes of text count its NUL. */
enum {
    RECORD_FORMAT = 1,         /* Raised when a reader that ignores a change would go wrong. */
    RECORD_FORMAT_GROUPS = 2,  /* Of a model or a placement, but only if it has groups. */
    RECORD_FORMAT_EXPERTS = 3, /* Of those or a worker, but only if it has to do with a pool. */
    MEMBER_ID_BYTES = 128,
    MODEL_NAME_BYTES = 1024,
    MODEL_SOURCE_BYTES = 1024,
    VERSION_ID_BYTES = 17,
    RECORD_WORD_BYTES = 64,
    RECORD_REASON_BYTES = 512,
    CLUSTER_MAX_WORKERS = 4096,
    CLUSTER_MAX_COORDINATORS = 64,
    CLUSTER_MAX_MODELS = 256,
    MODEL_MAX_VERSIONS = 4,
    WORKER_MAX_REPLICAS = 8,
    POOL_MAX_REPLICAS = 4, /* `--expert-replicas`. The table has room for as many to be moving. */
};

/* With two hosts or more, a version has a pool of expert hosts, which all its replicas use. */
struct pool_spec {
    uint32_t hosts;  /* `--ep`; 0 for no pool. */
    uint32_t copies; /* `--expert-replicas`: of each expert, at least. */
    bool relay;
};

static inline bool pool_spec_equal(struct pool_spec a, struct pool_spec b)
{
    return a.hosts == b.hosts && a.copies == b.copies && a.relay == b.relay;
}

/* One set of weights, with the way to load it. Only the fingerprint, weight_bytes and the pool
 * change, and it never gains or loses a pool: that takes a new version. */
struct model_version {
    char id[VERSION_ID_BYTES];          /* 16 hexadecimal digits, never used again. */
    char source[MODEL_SOURCE_BYTES];    /* A hub id with no revision, or an absolute folder. */
    char revision[RECORD_WORD_BYTES];   /* The pinned commit; empty for a folder. */
    char quant[RECORD_WORD_BYTES];      /* Empty to keep the checkpoint's types. */
    char kv_type[RECORD_WORD_BYTES];    /* One of kv_type_names. */
    uint32_t max_context;               /* 0 for what the model and KV memory allow. */
    char text_digest[SHA256_HEX_BYTES]; /* Of the config and tokenizer files. */
    char fingerprint[SHA256_HEX_BYTES]; /* Empty until the leader pins the first one reported. */
    uint64_t weight_bytes;              /* Estimated from the config until then. */
    uint64_t kv_block_bytes;
    uint32_t model_context; /* The most tokens that its config allows. */
    /* Tells whether adding it again asks for the same files: a digest of the branch or tag that was
     * given, or of a folder's weights. */
    char source_stamp[RECORD_WORD_BYTES];
    struct model_shape shape; /* Zeros in a record from before groups. */
    struct pool_spec pool;    /* With one, weight_bytes leaves out the routed experts. */
};

enum version_role {
    VERSION_NEXT,    /* Loading; it becomes current when enough replicas are ready. */
    VERSION_CURRENT, /* Takes new requests. */
    VERSION_OLD,     /* Stays placed until no coordinator uses it. */
};

/* What a worker is given of a version. */
enum placed_part {
    PLACED_WHOLE,     /* A replica or a seat, with any experts of its own. */
    PLACED_ATTENTION, /* The same, but it uses the version's pool. */
    PLACED_EXPERTS,   /* What the version's expert_record says. It has no seat and no KV. */
};

/* A removed model is one whose versions are all old. */
struct model_record {
    char name[MODEL_NAME_BYTES];
    uint32_t replicas; /* 0 for as many as the workers allow. */
    struct selector selector;
    uint32_t tp, pp; /* Of each replica; 0 lets placement choose. Absent from JSON means 1. */
    /* What the leader has chosen, if either is 0, and for how many workers. Zeros until then. */
    struct group_layout chosen;
    uint32_t chosen_workers;
    uint32_t version_count;
    struct model_version versions[MODEL_MAX_VERSIONS];
    enum version_role roles[MODEL_MAX_VERSIONS]; /* At most one next, and one current. */
};

/* One worker's place in a replica of several. The ranks find each other through the lead. */
struct group_seat {
    char group[VERSION_ID_BYTES]; /* Empty where one worker holds the whole model. */
    uint32_t epoch;               /* From 1; raised whenever any seat of the group changes. */
    struct group_layout layout;
    uint32_t rank;
    struct model_share share;
    uint64_t weight_bytes;                 /* Of the share; estimated. */
    char lead[MEMBER_ID_BYTES];            /* The worker of rank 0. */
    char lead_address[ADDRESS_TEXT_BYTES]; /* Its data address. */
};

/* All that a worker should hold. With no record it holds nothing. Of one version it has at most one
 * replica that is whole or that it leads, at most one seat in each group, and one part of the
 * pool. */
struct placement_record {
    uint32_t count;
    struct placed_replica {
        char model[MODEL_NAME_BYTES];
        struct model_version version;
        uint64_t kv_memory_bytes; /* What placement left room for; the worker may take less. */
        enum placed_part part;
        uint64_t expert_bytes; /* Of PLACED_EXPERTS: what placement left room for. */
        struct group_seat seat;
        struct group_layout stands_in_for; /* Zeros unless it has shrunk for want of workers. */
    } replicas[WORKER_MAX_REPLICAS];
};

struct drain_record {
    uint64_t since_unix_ms;
};

enum replica_state {
    REPLICA_LOADING,
    REPLICA_READY,
    REPLICA_FAILED,   /* The worker tries again, ever less often. */
    REPLICA_RETIRING, /* No longer placed; unloaded once its requests have ended. */
};

struct replica_report {
    char version_id[VERSION_ID_BYTES];
    enum replica_state state;
    char fingerprint[SHA256_HEX_BYTES]; /* Once known. */
    uint64_t weight_bytes;
    uint64_t kv_memory_bytes;
    char reason[RECORD_REASON_BYTES]; /* Why it failed. */
    /* Of its seat, if it has one; the sizes above are then those of its share. A rank is ready only
     * while its whole group is, and has failed only if the fault is, or may be, its own. */
    char group[VERSION_ID_BYTES];
    uint32_t epoch;
    uint32_t rank;
    uint64_t model_weight_bytes; /* What one worker would hold of the whole model, once known. */
    enum placed_part part;
    /* Of PLACED_EXPERTS: the latest table whose `held` it has loaded. It is ready once there is
     * one. Of PLACED_ATTENTION: the table that it dispatches by. */
    uint64_t table_generation;
};

/* As `--role` says. */
enum worker_role {
    WORKER_ROLE_BOTH,
    WORKER_ROLE_PREFILL,
    WORKER_ROLE_DECODE,
};

/* Rewritten only when something here changes. Load and progress travel in sessions. */
struct worker_record {
    char id[MEMBER_ID_BYTES];
    char address[ADDRESS_TEXT_BYTES];
    char data_address[ADDRESS_TEXT_BYTES]; /* Without one it is given no seat. */
    enum worker_role role;
    bool experts_only; /* `--experts-only`: it is given no replica and no seat. */
    char host[MEMBER_ID_BYTES];
    char incarnation[VERSION_ID_BYTES]; /* Random for each process. */
    uint32_t pid;
    struct labels labels;
    char device[RECORD_WORD_BYTES]; /* "cpu", or a GPU such as "cuda:0". */
    char numerics_class[RECORD_WORD_BYTES];
    uint32_t threads;
    uint32_t speed;    /* Of all its threads: only its ratio to others' counts. 0 if unknown. */
    uint32_t hardware; /* Unless 0, workers with the same are as fast, whatever they measured. */
    uint32_t max_batch;
    uint64_t memory_bytes;    /* For the weights and KV of all its replicas. */
    uint64_t kv_memory_bytes; /* For each replica, if the operator chose it; otherwise 0. */
    uint32_t memory_pool;     /* Unless 0, its host's workers in this pool count the same memory. */
    bool leaving;             /* It was told to stop, and is draining. */
    uint32_t replica_count;
    struct replica_report replicas[WORKER_MAX_REPLICAS];
};

struct coordinator_record {
    char id[MEMBER_ID_BYTES];
    char address[ADDRESS_TEXT_BYTES];
    char relay_address[ADDRESS_TEXT_BYTES]; /* Empty unless it relays tokens to experts. */
    char host[MEMBER_ID_BYTES];
    uint32_t pid;
    bool leaving;
    /* Versions that it gives new requests to, or has requests on. */
    uint32_t used_count;
    char used[CLUSTER_MAX_MODELS * MODEL_MAX_VERSIONS][VERSION_ID_BYTES];
};

struct leader_record {
    char id[MEMBER_ID_BYTES];
};

/* An id is 1 to 127 of the characters A-Z a-z 0-9 . _ : and -, and does not begin with -. */
enum status member_id_check(const char *id, struct error *err);

/* Each encoder returns JSON that the caller frees, or NULL for want of memory. Each decoder ignores
 * unknown fields, and fails with STATUS_UNSUPPORTED for a newer format, or STATUS_CORRUPT. */
char *model_record_encode(const struct model_record *record);
enum status model_record_decode(const char *text, struct model_record *out, struct error *err);
char *placement_record_encode(const struct placement_record *record);
enum status placement_record_decode(const char *text, struct placement_record *out,
                                    struct error *err);
char *drain_record_encode(const struct drain_record *record);
enum status drain_record_decode(const char *text, struct drain_record *out, struct error *err);
char *worker_record_encode(const struct worker_record *record);
enum status worker_record_decode(const char *text, struct worker_record *out, struct error *err);
char *coordinator_record_encode(const struct coordinator_record *record);
enum status coordinator_record_decode(const char *text, struct coordinator_record *out,
                                      struct error *err);
char *leader_record_encode(const struct leader_record *record);
enum status leader_record_decode(const char *text, struct leader_record *out, struct error *err);
