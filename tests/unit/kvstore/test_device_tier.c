/* test_device_tier.c: reads, writes and claims, against a pool that the test drives as an engine.
 */
#include <pthread.h>
#include <sched.h>

#include "kvstore/block_pool_state.h"
#include "kvstore/device_tier_owner.h"
#include "support/suite.h"

enum {
    BLOCKS = 3,
    BLOCK_BYTES = 256,
};

static struct backend *backend;
static struct backend_ops ops;
static struct kv_layer kv;
static struct device_tier *tier;
static struct block_pool *pool;
static char heard[64];

/* Letters name blocks. Each is the child of the one before, and 'a' and 'x' are roots. */
static struct block_info info_of(char name)
{
    const uint32_t index = (uint32_t)(name - (name < 'x' ? 'a' : 'x'));
    return (struct block_info){{{(uint8_t)name}}, {{index > 0 ? name - 1 : 0}}, index, false};
}

static void observe(void *context, enum device_change change, const struct block_info *info)
{
    (void)context;
    char *end = heard + strlen(heard);
    end[0] = "+*-"[change];
    end[1] = (char)info->id.bytes[0];
}

static void start(bool staged)
{
    struct error err;
    assert_ok(backend_create_cpu(ISA_AUTO, 1, &backend, &err), err);
    ops = *backend->ops;
    backend->ops = &ops;
    backend->device.kind = staged ? DEVICE_CUDA : DEVICE_CPU;
    kv = (struct kv_layer){.block_stride_bytes = BLOCK_BYTES};
    assert_ok(ops.allocate(backend, (size_t)BLOCKS * BLOCK_BYTES, &kv.buffer, &err), err);
    assert_ok(
        device_tier_create(backend, &kv, (struct kv_format){.rope_dim = 1}, BLOCKS, &tier, &err),
        err);
    pool = device_tier_pool(tier);
    memset(heard, 0, sizeof heard);
    device_tier_observe(tier, observe, NULL);
}

static void tear_down(void)
{
    device_tier_close(tier);
    device_tier_release(tier);
    ops.release(backend, kv.buffer);
    backend_destroy(backend);
}

static uint32_t write_blocks(const char *names)
{
    struct block_info infos[8];
    char bytes[8][BLOCK_BYTES];
    const void *sources[8];
    uint32_t count = 0;
    for (; names[count] != '\0'; count++) {
        infos[count] = info_of(names[count]);
        sources[count] = memset(bytes[count], names[count], BLOCK_BYTES);
    }
    return device_tier_write(tier, infos, sources, count);
}

static uint32_t read_blocks(const char *names)
{
    struct block_id ids[8];
    char bytes[8][BLOCK_BYTES];
    void *targets[8];
    uint32_t count = 0;
    for (; names[count] != '\0'; count++) {
        ids[count] = info_of(names[count]).id;
        targets[count] = bytes[count];
    }
    count = device_tier_read(tier, ids, targets, count);
    for (uint32_t i = 0; i < count; i++)
        ck_assert(bytes[i][0] == names[i] && bytes[i][BLOCK_BYTES - 1] == names[i]);
    return count;
}

static void claim(char name, enum block_claim kind)
{
    const struct block_id id = info_of(name).id;
    ck_assert(device_tier_claim(tier, &id, kind));
}

static uint32_t pin(char name)
{
    const struct block_id id = info_of(name).id;
    return block_pool_pin(pool, &id);
}

START_TEST(a_chain_stops_where_it_would_evict_its_own_ancestors)
{
    start(_i == 1);
    ck_assert_uint_eq(write_blocks("xy"), 2);
    ck_assert_uint_eq(write_blocks("b"), 1);
    ck_assert_uint_eq(write_blocks("abcd"), 3);
    ck_assert_uint_eq(read_blocks("cabxa"), 3);
    ck_assert_str_eq(heard, _i == 1 ? "+x+y+b-y-x+a+c" : "+x+y+b-y+a-x+c");
}
END_TEST

START_TEST(used_and_claimed_blocks_withstand_writes_and_flushes_but_claims_yield_to_the_engine)
{
    start(_i == 1);
    claim('b', CLAIM_PINNED);
    ck_assert_uint_eq(write_blocks("abx"), 3);
    const uint32_t used = pin('x');
    ck_assert_uint_eq(write_blocks("y"), 0);
    ck_assert_uint_eq(device_tier_flush(tier), 0);
    const struct device_tier_counts expected = {BLOCKS, .used = 1, .cached = 2, .pinned = 1};
    const struct device_tier_counts counts = device_tier_counts(tier);
    ck_assert_mem_eq(&counts, &expected, sizeof counts);
    block_pool_hit(pool, &used, 1);
    ck_assert_uint_ne(block_pool_allocate(pool), NO_BLOCK);
    ck_assert_uint_eq(device_tier_flush(tier), 1);
    ck_assert_str_eq(heard, "+a+b+x*x-b-a");
}
END_TEST

START_TEST(the_engine_gets_a_block_whose_used_child_named_it_by_mistake)
{
    start(false);
    ck_assert_uint_eq(write_blocks("abc"), 3);
    pin('c');
    ck_assert_uint_ne(block_pool_allocate(pool), NO_BLOCK);
    ck_assert_uint_ne(block_pool_allocate(pool), NO_BLOCK);
    ck_assert_uint_eq(read_blocks("c"), 1);
}
END_TEST

static bool engine_waits(void)
{
    pthread_mutex_lock(&pool->lock);
    const bool waits = pool->engine_waits;
    pthread_mutex_unlock(&pool->lock);
    return waits;
}

static void *allocate(void *out)
{
    *(uint32_t *)out = block_pool_allocate(pool);
    return NULL;
}

START_TEST(the_engine_passes_over_a_block_that_is_being_read_and_waits_only_for_the_last)
{
    start(false);
    ck_assert_uint_eq(write_blocks("abc"), 3);
    const struct block_id id = info_of('c').id;
    uint32_t being_read, token_count, last;
    ck_assert_uint_eq(block_pool_begin_read(pool, &id, 1, &being_read, &token_count), 1);
    ck_assert_uint_eq(block_pool_take_tail(pool, &id), NO_BLOCK);
    ck_assert_uint_ne(block_pool_allocate(pool), being_read);
    ck_assert_uint_ne(block_pool_allocate(pool), being_read);
    pthread_t engine;
    ck_assert_int_eq(pthread_create(&engine, NULL, allocate, &last), 0);
    while (!engine_waits())
        sched_yield();
    block_pool_end_read(pool, &being_read, 1);
    pthread_join(engine, NULL);
    ck_assert_uint_eq(last, being_read);
}
END_TEST

START_TEST(a_write_keeps_clear_of_blocks_that_a_queued_step_may_touch)
{
    start(true);
    const uint32_t released = block_pool_allocate(pool);
    block_pool_step_queued(pool);
    block_pool_release(pool, released);
    ck_assert_uint_eq(write_blocks("abx"), 3);
    ck_assert_str_eq(heard, "+a+b-b+x");
    block_pool_step_settled(pool);
    ck_assert_uint_eq(write_blocks("b"), 1);
    ck_assert_uint_eq(pin('b'), released);
}
END_TEST

static enum status fail_copy(struct backend *device, const struct block_copy *copy,
                             struct error *err)
{
    (void)device;
    (void)copy;
    return error_set(err, STATUS_UNAVAILABLE, "the device is gone");
}

START_TEST(a_failed_copy_gives_nothing_and_leaks_nothing)
{
    start(true);
    ck_assert_uint_eq(write_blocks("a"), 1);
    ops.copy_blocks = fail_copy;
    ck_assert_uint_eq(read_blocks("a"), 0);
    ck_assert_uint_eq(write_blocks("abc"), 1);
    for (int i = 0; i < BLOCKS; i++)
        ck_assert_uint_ne(block_pool_allocate(pool), NO_BLOCK);
    ck_assert_str_eq(heard, "+a-a");
}
END_TEST

START_TEST(a_closed_tier_is_empty_and_has_no_room)
{
    start(_i == 1);
    ck_assert_uint_eq(write_blocks("a"), 1);
    device_tier_close(tier);
    claim('a', CLAIM_AWAITED);
    ck_assert_uint_eq(read_blocks("a") + write_blocks("a") + device_tier_flush(tier), 0);
    const struct device_tier_counts counts = device_tier_counts(tier);
    ck_assert_uint_eq(counts.capacity + counts.cached + counts.awaited, 0);
    ck_assert_str_eq(heard, "+a-a");
}
END_TEST

SUITE(device_tier)
{
    tcase_add_checked_fixture(tests, NULL, tear_down);
    tcase_add_loop_test(tests, a_chain_stops_where_it_would_evict_its_own_ancestors, 0, 2);
    tcase_add_loop_test(
        tests, used_and_claimed_blocks_withstand_writes_and_flushes_but_claims_yield_to_the_engine,
        0, 2);
    tcase_add_test(tests, the_engine_gets_a_block_whose_used_child_named_it_by_mistake);
    tcase_add_test(tests,
                   the_engine_passes_over_a_block_that_is_being_read_and_waits_only_for_the_last);
    tcase_add_test(tests, a_write_keeps_clear_of_blocks_that_a_queued_step_may_touch);
    tcase_add_test(tests, a_failed_copy_gives_nothing_and_leaks_nothing);
    tcase_add_loop_test(tests, a_closed_tier_is_empty_and_has_no_room, 0, 2);
}
