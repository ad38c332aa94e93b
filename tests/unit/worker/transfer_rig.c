/* transfer_rig.c: real stores over a CPU's memory, with no engine. */
#include "worker/transfer_rig.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/macros.h"
#include "kvstore/device_tier_owner.h"
#include "support/temp_folder.h"

struct transfer_rig transfer;

static struct node nodes[4];
static struct fake_peer fakes[2];
static size_t node_count, fake_count;

void transfer_enter(void)
{
    temp_folder_enter();
    log_set_level(LOG_LEVEL_ERROR);
    transfer = (struct transfer_rig){.key = {{9}},
                                     .model = {{1}},
                                     .scope = {{2}},
                                     .block_bytes = SMALL_BLOCK_BYTES,
                                     .timeout_ms = NEVER_MS};
    uv_loop_init(&transfer.loop);
    for (uint32_t i = 0; i < CHAIN_BLOCKS; i++)
        transfer.ids[i] = block_id_next(i == 0 ? &transfer.scope : &transfer.ids[i - 1],
                                        (uint32_t[KV_BLOCK_TOKENS]){i});
}

static void on_signal_closed(void *node)
{
    (void)node;
}

static void node_close(struct node *node)
{
    node->frozen = false;
    ck_assert_uint_eq(gatherer_stats(node->gatherer).gathers, 0);
    ck_assert_uint_eq(device_tier_counts(node->device).awaited, 0);
    gatherer_destroy(node->gatherer);
    block_fetcher_destroy(node->fetcher);
    block_server_destroy(node->server);
    data_port_destroy(node->port);
    block_store_close(node->store);
    block_tiers_close(node->tiers, NEVER_MS);
    loop_signal_close(&node->signal, on_signal_closed);
    device_tier_close(node->device);
    device_tier_release(node->device);
    node->backend->ops->release(node->backend, node->memory);
    backend_destroy(node->backend);
}

void transfer_leave(void)
{
    for (; node_count > 0; node_count--)
        node_close(&nodes[node_count - 1]);
    for (; fake_count > 0; fake_count--)
        close(fakes[fake_count - 1].listening);
    finish_loop(&transfer.loop);
    temp_folder_leave();
}

static void wake(void *node)
{
    loop_signal_send(&((struct node *)node)->signal);
}

static void dispatch(void *node)
{
    block_tiers_dispatch(((struct node *)node)->tiers);
}

static enum status copy_unless_frozen(struct backend *backend, const struct block_copy *copy,
                                      struct error *err)
{
    struct node *node = CONTAINER_OF(backend->ops, struct node, ops);
    while (!copy->to_host && node->frozen)
        usleep(1000);
    return node->cpu_ops->copy_blocks(backend, copy, err);
}

static void open_device(struct node *node, uint32_t blocks)
{
    struct error err;
    assert_ok(backend_create_cpu(ISA_SCALAR, 1, &node->backend, &err), err);
    node->cpu_ops = node->backend->ops;
    node->ops = *node->cpu_ops;
    node->ops.copy_blocks = copy_unless_frozen;
    node->backend->ops = &node->ops;
    assert_ok(node->ops.allocate(node->backend, blocks * transfer.block_bytes, &node->memory, &err),
              err);
    struct kv_layer kv = {.buffer = node->memory, .block_stride_bytes = transfer.block_bytes};
    assert_ok(device_tier_create(node->backend, &kv, (struct kv_format){.rope_dim = 1}, blocks,
                                 &node->device, &err),
              err);
}

struct node *node_open(uint32_t device_blocks, uint32_t ram_blocks, const char *disk_folder)
{
    ck_assert_uint_lt(node_count, COUNT_OF(nodes));
    struct node *node = &nodes[node_count++];
    *node = (struct node){.address = {.host = "127.0.0.1"}};
    open_device(node, device_blocks);
    struct error err;
    assert_ok(loop_signal_init(&node->signal, &transfer.loop, dispatch, node, &err), err);
    struct block_tiers_config config = {.ram_bytes = ram_blocks * transfer.block_bytes,
                                        .disk_folder = disk_folder,
                                        .disk_bytes = 64 * MIB,
                                        .wake = wake,
                                        .context = node};
    assert_ok(block_tiers_open(&config, &node->tiers, &err), err);
    assert_ok(block_store_open(node->tiers, node->device, &transfer.model, &node->store, &err),
              err);
    assert_ok(data_port_create(&transfer.loop, &transfer.key, &node->address, &node->port, &err),
              err);
    node->server = block_server_create(&transfer.loop, node->port);
    ck_assert(block_server_add_store(node->server, node->store));
    address_format(&node->address, node->address_text);
    node->fetcher = block_fetcher_create(&transfer.loop, &transfer.key);
    node->gatherer = gatherer_create(node->fetcher, node->store, transfer.timeout_ms);
    return node;
}

uint8_t *chain_block(uint32_t index)
{
    uint8_t *bytes = malloc(transfer.block_bytes);
    memset(bytes, (int)index, transfer.block_bytes);
    for (size_t at = 0; at < transfer.block_bytes; at += SMALL_BLOCK_BYTES / 2)
        frame_put_u64(bytes + at, block_id_key(&transfer.ids[index]) + at);
    return bytes;
}

static void add(struct node *node, uint32_t index, bool tail)
{
    struct block_info info = {transfer.ids[index],
                              index == 0 ? transfer.scope : transfer.ids[index - 1], index, tail};
    uint8_t *bytes = chain_block(index);
    ck_assert_uint_eq(device_tier_write(node->device, &info, (const void *[]){bytes}, 1), 1);
    free(bytes);
}

void node_add(struct node *node, uint32_t first, uint32_t end)
{
    for (uint32_t i = first; i < end; i++)
        add(node, i, false);
}

void node_add_tail(struct node *node, uint32_t index)
{
    add(node, index, true);
}

static void set_flag(void *flag, const struct block_result *result)
{
    ck_assert_int_eq(result->outcome, BLOCKS_DONE);
    *(bool *)flag = true;
}

void node_demote(struct node *node)
{
    bool spilled = false;
    AWAIT(!block_store_stats(node->store).indexing);
    ck_assert_ptr_nonnull(block_store_spill(node->store, set_flag, &spilled));
    AWAIT(spilled);
    device_tier_flush(node->device);
    ck_assert_uint_eq(device_tier_counts(node->device).cached, 0);
}

void node_assert_holds(struct node *node, uint32_t count)
{
    void *held = malloc(transfer.block_bytes);
    for (uint32_t i = 0; i < count; i++) {
        uint8_t *wanted = chain_block(i);
        ck_assert_msg(device_tier_read(node->device, &transfer.ids[i], &held, 1) == 1 &&
                          memcmp(held, wanted, transfer.block_bytes) == 0,
                      "block %u is missing or wrong", i);
        free(wanted);
    }
    free(held);
}

struct gather_source node_source(const struct node *node, uint32_t block_count)
{
    return (struct gather_source){"real", node->address_text, block_count, false};
}

struct fake_peer *fake_open(void)
{
    ck_assert_uint_lt(fake_count, COUNT_OF(fakes));
    struct fake_peer *fake = &fakes[fake_count++];
    struct address address;
    fake->listening = raw_listen(&address);
    address_format(&address, fake->address_text);
    return fake;
}

struct gather_source fake_source(const struct fake_peer *fake, uint32_t block_count)
{
    return (struct gather_source){"fake", fake->address_text, block_count, false};
}

struct raw_peer fake_accept(const struct fake_peer *fake)
{
    struct raw_peer peer = raw_accept(&transfer.loop, fake->listening);
    struct error err;
    assert_ok(raw_shake_hands(&peer, &transfer.key, FRAME_ACCEPTOR, &err), err);
    return peer;
}

void message_send(struct raw_peer *peer, const struct block_message *message)
{
    struct frame_head head = block_message_encode(message, 0);
    raw_send(peer, &head, NULL);
}

struct block_message message_expect(struct raw_peer *peer, enum block_message_type type)
{
    void *payload = malloc(transfer.block_bytes);
    struct frame_head head = raw_receive(peer, payload, transfer.block_bytes);
    free(payload);
    ck_assert_int_eq(head.type, type);
    return block_message_decode(&head);
}

struct block_message ask_expect(struct raw_peer *peer, uint32_t index)
{
    struct block_message ask = message_expect(peer, MESSAGE_ASK);
    ck_assert(block_id_equal(&ask.model, &transfer.model));
    ck_assert_msg(block_id_equal(&ask.id, &transfer.ids[index]), "block %u was not next", index);
    return ask;
}

uint8_t *answer_seal(struct raw_peer *peer, uint64_t number, uint32_t index, size_t *size)
{
    uint8_t *bytes = chain_block(index);
    struct block_message message = {
        .type = MESSAGE_BLOCK,
        .number = number,
        .checksum = block_checksum(&transfer.ids[index], bytes, transfer.block_bytes)};
    struct frame_head head = block_message_encode(&message, transfer.block_bytes);
    uint8_t *frame = raw_seal(peer, &head, bytes, size);
    free(bytes);
    return frame;
}

void answer_send(struct raw_peer *peer, uint64_t number, uint32_t index)
{
    size_t size;
    uint8_t *frame = answer_seal(peer, number, index, &size);
    raw_write(peer, frame, size);
    free(frame);
}
