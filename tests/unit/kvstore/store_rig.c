/* store_rig.c: makes chains and their bytes, runs jobs to their end, and checks what they bring. */
#include "store_rig.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/random.h"
#include "kvstore/tiers/disk_file.h"

static void wake(void *context)
{
    sem_post(&((struct rig *)context)->wakes);
}

static void open_tiers(struct rig *rig)
{
    struct error err;
    const struct block_tiers_config config = {
        .ram_bytes = rig->options.ram_blocks * rig->options.block_bytes,
        .disk_folder = rig->options.disk ? RIG_FOLDER : NULL,
        .disk_bytes = rig->options.disk_bytes,
        .wake = wake,
        .context = rig,
    };
    assert_ok(block_tiers_open(&config, &rig->tiers, &err), err);
}

void rig_open(struct rig *rig, struct rig_options options)
{
    struct error err;
    options.device_blocks = options.device_blocks > 0 ? options.device_blocks : RIG_CHAIN_BLOCKS;
    options.block_bytes = options.block_bytes > 0 ? options.block_bytes : RIG_BLOCK_BYTES;
    *rig = (struct rig){.options = options, .kv.block_stride_bytes = options.block_bytes};
    log_set_level(LOG_LEVEL_ERROR);
    sem_init(&rig->wakes, 0, 0);
    if (options.beside != NULL)
        rig->tiers = options.beside->tiers;
    else
        open_tiers(rig);
    assert_ok(backend_create_cpu(ISA_AUTO, 1, &rig->backend, &err), err);
    const size_t bytes = options.device_blocks * options.block_bytes;
    assert_ok(rig->backend->ops->allocate(rig->backend, bytes, &rig->kv.buffer, &err), err);
    assert_ok(device_tier_create(rig->backend, &rig->kv, RIG_KV_FORMAT, options.device_blocks,
                                 &rig->device, &err),
              err);
    const struct block_id model = {{options.model}};
    assert_ok(block_store_open(rig->tiers, rig->device, &model, &rig->store, &err), err);
    WAIT_UNTIL(!block_store_stats(rig->store).indexing);
}

void rig_close(struct rig *rig)
{
    block_store_close(rig->store);
    device_tier_close(rig->device);
    device_tier_release(rig->device);
    rig->backend->ops->release(rig->backend, rig->kv.buffer);
    backend_destroy(rig->backend);
    if (rig->options.beside == NULL)
        block_tiers_close(rig->tiers, UINT32_MAX);
    sem_destroy(&rig->wakes);
}

void rig_restart(struct rig *rig)
{
    rig_close(rig);
    rig_open(rig, rig->options);
}

static void fill(void *bytes, size_t size, uint64_t seed)
{
    for (size_t at = 0; at < size; at += sizeof seed) {
        const uint64_t word = random_next(&seed);
        memcpy((char *)bytes + at, &word, sizeof word);
    }
}

struct chain chain_of(const struct rig *rig, uint32_t number)
{
    struct chain chain;
    fill(chain.ids, sizeof chain.ids, random_mix((uint64_t)number << 8 | rig->options.model));
    for (uint32_t i = 0; i < RIG_CHAIN_BLOCKS; i++) {
        chain.infos[i] = (struct block_info){.id = chain.ids[i], .index = i};
        if (i > 0)
            chain.infos[i].parent = chain.ids[i - 1];
    }
    return chain;
}

struct block_buffer *buffer_of(const struct rig *rig, const struct block_info *info)
{
    struct block_buffer *buffer = block_buffer_create(rig->options.block_bytes);
    if (buffer == NULL)
        abort();
    buffer->info = *info;
    fill(buffer->bytes, buffer->size, block_id_key(&info->id));
    buffer->checksum = block_checksum(&info->id, buffer->bytes, buffer->size);
    return buffer;
}

struct path file_of(const struct block_id *id)
{
    struct error err;
    struct path path;
    assert_ok(path_join(&path, RIG_PART, disk_file_name(id).text, &err), err);
    return path;
}

static void check_bytes(const struct block_id *id, const uint8_t *bytes, size_t size)
{
    uint64_t seed = block_id_key(id);
    for (size_t at = 0; at < size; at += sizeof seed) {
        const uint64_t word = random_next(&seed);
        if (memcmp(bytes + at, &word, sizeof word) != 0)
            ck_abort_msg("a block differs at byte %zu", at);
    }
}

void note_ending(void *context, const struct block_result *result)
{
    struct ending *ending = context;
    ending->calls++;
    ending->result = *result;
    for (uint32_t i = 0; i < result->count && result->prefixes != NULL; i++)
        ending->prefixes[i] = result->prefixes[i];
    for (uint32_t i = 0; i < result->count && result->buffers != NULL; i++) {
        const struct block_buffer *buffer = result->buffers[i];
        check_bytes(&buffer->info.id, buffer->bytes, buffer->size);
        if (buffer->checksum != block_checksum(&buffer->info.id, buffer->bytes, buffer->size))
            ck_abort_msg("a buffer has the wrong checksum");
        if (i > 0 && !block_id_equal(&buffer->info.parent, &result->buffers[i - 1]->info.id))
            ck_abort_msg("a buffer has the wrong parent");
    }
}

struct block_result rig_await(struct rig *rig, const struct ending *ending)
{
    struct rig *owner = rig->options.beside != NULL ? rig->options.beside : rig;
    while (ending->calls == 0) {
        sem_wait(&owner->wakes);
        block_tiers_dispatch(rig->tiers);
    }
    ck_assert_uint_eq(ending->calls, 1);
    return ending->result;
}

void rig_compute(struct rig *rig, uint32_t number, uint32_t count)
{
    const struct chain chain = chain_of(rig, number);
    for (uint32_t i = 0; i < count; i++) {
        struct block_buffer *buffer = buffer_of(rig, &chain.infos[i]);
        const void *bytes = buffer->bytes;
        /* A block that is being copied out cannot be evicted just then. */
        WAIT_UNTIL(device_tier_write(rig->device, &buffer->info, &bytes, 1) == 1);
        block_buffer_release(buffer);
    }
}

void rig_spill(struct rig *rig)
{
    struct ending ending = {0};
    block_store_spill(rig->store, note_ending, &ending);
    ck_assert_int_eq(rig_await(rig, &ending).outcome, BLOCKS_DONE);
}

void rig_keep(struct rig *rig, uint32_t number, uint32_t count)
{
    rig_compute(rig, number, count);
    rig_spill(rig);
}

void rig_hit(struct rig *rig, uint32_t number, uint32_t count)
{
    const struct chain chain = chain_of(rig, number);
    struct block_pool *pool = device_tier_pool(rig->device);
    uint32_t blocks[RIG_CHAIN_BLOCKS];
    for (uint32_t i = 0; i < count; i++)
        ck_assert_uint_ne(blocks[i] = block_pool_pin(pool, &chain.ids[i]), NO_BLOCK);
    block_pool_hit(pool, blocks, count);
    while (count > 0)
        block_pool_release(pool, blocks[--count]);
}

struct block_result rig_load(struct rig *rig, uint32_t number, uint32_t count)
{
    const struct chain chain = chain_of(rig, number);
    struct ending ending = {0};
    block_store_load(rig->store, chain.ids, count, note_ending, &ending);
    const struct block_result result = rig_await(rig, &ending);
    void *bytes = malloc(rig->options.block_bytes);
    for (uint32_t i = 0; i < result.count; i++) {
        ck_assert_uint_eq(device_tier_read(rig->device, &chain.ids[i], &bytes, 1), 1);
        check_bytes(&chain.ids[i], bytes, rig->options.block_bytes);
    }
    free(bytes);
    return result;
}

struct block_result rig_read(struct rig *rig, uint32_t number, uint32_t count)
{
    const struct chain chain = chain_of(rig, number);
    struct ending ending = {0};
    block_store_read(rig->store, chain.ids, count, note_ending, &ending);
    return rig_await(rig, &ending);
}

struct block_result rig_flush(struct rig *rig, unsigned tier_set)
{
    struct ending ending = {0};
    block_tiers_flush(rig->tiers, rig->store, tier_set, note_ending, &ending);
    return rig_await(rig, &ending);
}

uint32_t rig_held(struct rig *rig, uint32_t number, enum block_tier tier)
{
    const struct chain chain = chain_of(rig, number);
    uint8_t tiers[RIG_CHAIN_BLOCKS];
    block_store_locate(rig->store, chain.ids, RIG_CHAIN_BLOCKS, tiers);
    uint32_t held = 0;
    for (uint32_t i = 0; i < RIG_CHAIN_BLOCKS; i++) {
        if ((tiers[i] & TIER_BIT(tier)) != 0 && held++ != i)
            ck_abort_msg("tier %d has block %u of chain %u, but not its parent", tier, i, number);
    }
    return held;
}

struct tier_stats rig_stats(struct rig *rig, enum block_tier tier)
{
    return block_store_stats(rig->store).tiers[tier];
}
