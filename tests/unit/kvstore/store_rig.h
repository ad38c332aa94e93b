/* store_rig.h: a block store over a real device tier, which the test drives as an engine would.
 *
 * A number names a chain. Its ids and its blocks' bytes follow from that, and from the model. */
#pragma once

#include <semaphore.h>
#include <unistd.h>

#include "base/file.h"
#include "base/macros.h"
#include "kvstore/block_store.h"
#include "kvstore/device_tier_owner.h"
#include "support/suite.h"

enum {
    RIG_BLOCK_BYTES = 32 << 10,
    RIG_CHAIN_BLOCKS = 128,
    ON_DEVICE = TIER_BIT(TIER_DEVICE),
    IN_RAM = TIER_BIT(TIER_RAM),
    ON_DISK = TIER_BIT(TIER_DISK),
};

#define RIG_KV_FORMAT ((struct kv_format){.rope_dim = 1}) /* It fits any multiple of 64 bytes. */
#define RIG_FOLDER "kv"
#define RIG_PART RIG_FOLDER "/shoal-kv-v1-0"

/* Check's limit on a test ends a wait that never would. */
#define WAIT_UNTIL(condition) \
    while (!(condition))      \
    usleep(500)

struct rig_options {
    uint32_t device_blocks; /* RIG_CHAIN_BLOCKS if 0. */
    size_t block_bytes;     /* RIG_BLOCK_BYTES if 0. */
    uint32_t ram_blocks;
    bool disk;
    uint64_t disk_bytes;
    uint8_t model;
    struct rig *beside; /* Share this one's tiers, and open none. */
};

struct rig {
    struct rig_options options;
    struct backend *backend;
    struct kv_layer kv;
    struct device_tier *device;
    struct block_tiers *tiers;
    struct block_store *store;
    sem_t wakes;
};

struct chain {
    struct block_id ids[RIG_CHAIN_BLOCKS];
    struct block_info infos[RIG_CHAIN_BLOCKS];
};

/* What a job ended with. A read's buffers have been compared with what they should hold. */
struct ending {
    unsigned calls;
    struct block_result result;
    struct hot_prefix prefixes[8];
};

void rig_open(struct rig *rig, struct rig_options options); /* Waits for the disk's index. */
void rig_close(struct rig *rig);
void rig_restart(struct rig *rig);

struct chain chain_of(const struct rig *rig, uint32_t number);
struct block_buffer *buffer_of(const struct rig *rig, const struct block_info *info);
struct path file_of(const struct block_id *id);

void note_ending(void *context, const struct block_result *result);
struct block_result rig_await(struct rig *rig, const struct ending *ending);

/* These take a chain's first blocks, and wait for the job. */
void rig_compute(struct rig *rig, uint32_t number, uint32_t count); /* Does not wait. */
void rig_keep(struct rig *rig, uint32_t number, uint32_t count);    /* Computes and spills. */
void rig_hit(struct rig *rig, uint32_t number, uint32_t count);
struct block_result rig_load(struct rig *rig, uint32_t number, uint32_t count); /* Checks bytes. */
struct block_result rig_read(struct rig *rig, uint32_t number, uint32_t count);
struct block_result rig_flush(struct rig *rig, unsigned tier_set);
void rig_spill(struct rig *rig);

/* How many of a chain's blocks the tier has. Fails the test unless they are its first ones. */
uint32_t rig_held(struct rig *rig, uint32_t number, enum block_tier tier);
struct tier_stats rig_stats(struct rig *rig, enum block_tier tier);
