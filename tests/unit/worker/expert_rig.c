/* expert_rig.c: see expert_rig.h. */
#include "worker/expert_rig.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/random.h"
#include "kernels/nccl_collective.h"
#include "net/channel_pair.h"

enum {
    HIDDEN_SIZE = 72, /* Rows have padding. */
    STRIDE = 96,
    EXPERT_SIZE = 32,
};

void rig_pause(void)
{
    (void)usleep(500);
}

static struct backend *open_backend(const struct expert_rig *rig, uint32_t gpu)
{
    struct backend *backend = NULL;
    struct error err;
    assert_ok(rig->options.gpus ? backend_create_cuda(gpu, &backend, &err)
                                : backend_create_cpu(ISA_AUTO, 1, &backend, &err),
              err);
    return backend;
}

static struct packed_matrix draw_matrix(uint64_t *random, uint32_t rows, uint32_t columns)
{
    const size_t tile_bytes = layout_tile_bytes(LAYOUT_Q8, columns);
    char *data = aligned_alloc(MATRIX_ALIGNMENT, layout_matrix_bytes(LAYOUT_Q8, rows, columns));
    ck_assert_ptr_nonnull(data);
    float values[TILE_ROWS * HIDDEN_SIZE];
    for (uint32_t row = 0; row < rows; row += TILE_ROWS) {
        for (size_t i = 0; i < COUNT_OF(values); i++)
            values[i] = random_signed(random);
        ck_assert(layout_pack_tile(LAYOUT_Q8, values, MIN_OF(rows - row, (uint32_t)TILE_ROWS),
                                   columns, data + row / TILE_ROWS * tile_bytes));
    }
    return (struct packed_matrix){LAYOUT_Q8, rows, columns, data, 0, NULL};
}

static void let_go(void *rig)
{
    atomic_fetch_sub(&((struct expert_rig *)rig)->held, 1);
}

void rig_add_expert(struct expert_rig *rig, uint32_t host, struct expert_id id)
{
    struct error err;
    const struct stored_expert expert = {&rig->weights[id.layer][id.expert], let_go, rig};
    atomic_fetch_add(&rig->held, 1);
    assert_ok(expert_store_add(rig->hosts[host].store, id, expert, &err), err);
}

static uint32_t or_else(uint32_t value, uint32_t fallback)
{
    return value != 0 ? value : fallback;
}

static void open_host(struct expert_rig *rig, uint32_t index)
{
    struct rig_host *host = &rig->hosts[index];
    host->backend = open_backend(rig, index);
    host->store = expert_store_create(host->backend, &rig->shape);
    ck_assert_ptr_nonnull(host->store);
    const struct expert_service_config config = {host->backend, rig->shape, host->store,
                                                 or_else(rig->options.timeout_ms, RIG_PATIENT_MS),
                                                 or_else(rig->options.service_rows, 64)};
    struct error err;
    assert_ok(expert_service_start(&config, &host->service, &err), err);
}

void expert_rig_open(struct expert_rig *rig, struct rig_options options)
{
    setenv("SHOAL_SIM_GPUS", "5", 1);
    options.max_rows = or_else(options.max_rows, 16);
    *rig = (struct expert_rig){
        .options = options,
        .shape = {RIG_LAYERS, RIG_EXPERTS, RIG_TOP_K, HIDDEN_SIZE, EXPERT_SIZE, ACTIVATION_SILU},
        .table = expert_table_create(RIG_LAYERS, RIG_EXPERTS, options.hosts),
    };
    ck_assert_ptr_nonnull(rig->table);
    for (uint32_t host = 0; host < options.hosts; host++)
        open_host(rig, host);
    uint64_t random = 1;
    for (uint32_t i = 0; i < RIG_LAYERS * RIG_EXPERTS; i++) {
        const struct expert_id id = {i / RIG_EXPERTS, i % RIG_EXPERTS};
        struct packed_matrix *matrices = rig->weights[id.layer][id.expert].matrices;
        matrices[EXPERT_GATE] = draw_matrix(&random, EXPERT_SIZE, HIDDEN_SIZE);
        matrices[EXPERT_UP] = draw_matrix(&random, EXPERT_SIZE, HIDDEN_SIZE);
        matrices[EXPERT_DOWN] = draw_matrix(&random, HIDDEN_SIZE, EXPERT_SIZE);
        struct expert_copies *copies = &rig->table->copies[i];
        copies->held = copies->served = options.copies;
        for (uint32_t copy = 0; copy < options.copies; copy++) {
            copies->hosts[copy] = (id.expert + copy) % options.hosts;
            rig_add_expert(rig, copies->hosts[copy], id);
        }
    }
}

void rig_kill_host(struct expert_rig *rig, uint32_t host)
{
    if (rig->hosts[host].service != NULL)
        ck_assert(expert_service_destroy(rig->hosts[host].service, RIG_PATIENT_MS));
    rig->hosts[host].service = NULL;
}

void expert_rig_close(struct expert_rig *rig)
{
    for (uint32_t host = 0; host < rig->options.hosts; host++) {
        rig_kill_host(rig, host);
        expert_store_release(rig->hosts[host].store);
        backend_destroy(rig->hosts[host].backend);
    }
    ck_assert_uint_eq(atomic_load(&rig->held), 0);
    for (uint32_t i = 0; i < RIG_LAYERS * RIG_EXPERTS; i++)
        for (int which = 0; which < EXPERT_MATRIX_COUNT; which++)
            free((void *)rig->weights[i / RIG_EXPERTS][i % RIG_EXPERTS].matrices[which].data);
    free(rig->table);
}

struct expert_service_stats rig_stats(const struct expert_rig *rig, uint32_t host)
{
    return expert_service_stats(rig->hosts[host].service);
}

struct joiner {
    struct backend *gpu;
    const struct nccl_group_id *id;
    uint32_t rank;
    struct collective **out;
};

static void *join_nccl(void *argument)
{
    const struct joiner *joiner = argument;
    const struct collective_shape shape = {joiner->rank, 2, {0, 2}, RIG_PATIENT_MS, 0};
    struct error err;
    assert_ok(collective_create_nccl(joiner->gpu, joiner->id, &shape, NULL, joiner->out, &err),
              err);
    return NULL;
}

static void link_pair(const struct rig_replica *replica, uint32_t host, struct expert_link ends[2])
{
    const enum rig_transport transport = replica->rig->options.transport;
    struct channel *channels[2];
    channel_pair(transport == RIG_SHARED_MEMORY, channels);
    ends[0] = (struct expert_link){channels[0], NULL};
    ends[1] = (struct expert_link){channels[1], NULL};
    if (transport != RIG_NCCL)
        return;
    struct nccl_group_id id;
    struct error err;
    assert_ok(nccl_group_id_create(&id, &err), err);
    struct joiner joiners[2] = {{replica->backend, &id, 0, &ends[0].collective},
                                {replica->rig->hosts[host].backend, &id, 1, &ends[1].collective}};
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, join_nccl, &joiners[1]), 0);
    join_nccl(&joiners[0]);
    pthread_join(thread, NULL);
}

struct expert_link rig_link_by_hand(struct rig_replica *replica, uint32_t host)
{
    struct expert_link ends[2];
    link_pair(replica, host, ends);
    expert_dispatcher_set_link(replica->dispatcher, host, ends[0]);
    return ends[1];
}

struct expert_link rig_ask_by_hand(struct rig_replica *replica, uint32_t host)
{
    struct expert_link ends[2];
    struct error err;
    link_pair(replica, host, ends);
    assert_ok(expert_service_add(replica->rig->hosts[host].service, ends[1], &err), err);
    return ends[0];
}

void rig_link(struct rig_replica *replica, uint32_t host)
{
    expert_dispatcher_set_link(replica->dispatcher, host, rig_ask_by_hand(replica, host));
}

void rig_set_table(struct rig_replica *replica)
{
    const struct expert_rig *rig = replica->rig;
    const uint32_t own = replica->own_host;
    expert_dispatcher_set_table(replica->dispatcher, expert_table_copy(rig->table), own,
                                own != POOL_NO_HOST ? rig->hosts[own].store : NULL);
}

static void count_change(void *replica)
{
    atomic_fetch_add(&((struct rig_replica *)replica)->changes, 1);
}

static struct activations allocate_rows(struct backend *backend, size_t rows)
{
    struct activations values = {.stride = STRIDE};
    struct error err;
    assert_ok(backend->ops->allocate(backend, rows * STRIDE * sizeof(float), &values.buffer, &err),
              err);
    return values;
}

void rig_replica_open(struct rig_replica *replica, struct expert_rig *rig, uint32_t own_host)
{
    const struct rig_options *options = &rig->options;
    const size_t routes = (size_t)options->max_rows * RIG_TOP_K;
    struct backend *backend = open_backend(rig, MIN_OF(own_host, (uint32_t)RIG_MAX_HOSTS));
    *replica = (struct rig_replica){
        .rig = rig,
        .own_host = own_host,
        .backend = backend,
        .random = own_host,
        .batch = {.in = allocate_rows(backend, options->max_rows),
                  .outputs = allocate_rows(backend, routes)},
        .routes = calloc(routes, sizeof *replica->routes),
        .tokens = calloc((size_t)options->max_rows * STRIDE, sizeof(float)),
        .places = calloc(routes, sizeof *replica->places),
        .expected = allocate_rows(backend, routes),
    };
    struct error err;
    assert_ok(expert_bench_create(backend, &rig->shape, options->max_rows, &replica->bench, &err),
              err);
    for (uint32_t layer = 0; layer < RIG_LAYERS; layer++)
        for (uint32_t expert = 0; expert < RIG_EXPERTS; expert++)
            assert_ok(device_expert_share(backend, &rig->weights[layer][expert],
                                          &replica->experts[layer][expert], &err),
                      err);
    const struct expert_dispatcher_config config = {
        .backend = backend,
        .shape = rig->shape,
        .max_rows = options->max_rows,
        .answer_ms = or_else(options->answer_ms, RIG_PATIENT_MS),
        .wait_ms = or_else(options->wait_ms, RIG_PATIENT_MS),
        .changed = count_change,
        .owner = replica,
    };
    assert_ok(expert_dispatcher_create(&config, &replica->dispatcher, &err), err);
    rig_set_table(replica);
    for (uint32_t host = 0; host < options->hosts; host++)
        if (host != own_host)
            rig_link(replica, host);
}

void rig_replica_close(struct rig_replica *replica)
{
    struct backend *backend = replica->backend;
    expert_dispatcher_destroy(replica->dispatcher);
    expert_bench_destroy(replica->bench);
    for (uint32_t i = 0; i < RIG_LAYERS * RIG_EXPERTS; i++)
        device_expert_drop(backend, &replica->experts[i / RIG_EXPERTS][i % RIG_EXPERTS]);
    backend->ops->release(backend, replica->batch.in.buffer);
    backend->ops->release(backend, replica->batch.outputs.buffer);
    backend->ops->release(backend, replica->expected.buffer);
    backend_destroy(backend);
    free(replica->routes);
    free(replica->tokens);
    free(replica->places);
}

static void await_backend(struct backend *backend)
{
    struct error err;
    assert_ok(backend->ops->wait(backend, backend->ops->fence(backend), &err), err);
}

void rig_draw_batch(struct rig_replica *replica, uint32_t layer, uint32_t rows)
{
    struct expert_route *route = replica->routes;
    for (uint32_t row = 0; row < rows; row++) {
        for (uint32_t i = 0; i < HIDDEN_SIZE; i++)
            replica->tokens[row * STRIDE + i] = random_signed(&replica->random);
        uint32_t chosen = 0;
        for (uint32_t i = row * RIG_TOP_K; __builtin_popcount(chosen) < RIG_TOP_K; i++)
            chosen |= 1U << (i < RIG_EXPERTS ? i : random_below(&replica->random, RIG_EXPERTS));
        for (uint32_t expert = 0; expert < RIG_EXPERTS; expert++)
            if ((chosen >> expert & 1) != 0)
                *route++ = (struct expert_route){row, expert, 1};
    }
    replica->batch.layer = layer;
    replica->batch.rows = rows;
    replica->batch.routes = replica->routes;
    replica->backend->ops->write(replica->backend, replica->batch.in.buffer, 0, replica->tokens,
                                 (size_t)rows * STRIDE * sizeof(float));
    await_backend(replica->backend);
}

enum status rig_begin_batch(struct rig_replica *replica)
{
    struct expert_exchange *exchange = expert_dispatcher_exchange(replica->dispatcher);
    return exchange->ops->begin(exchange, &replica->batch, &replica->err);
}

enum status rig_finish_batch(struct rig_replica *replica)
{
    struct expert_exchange *exchange = expert_dispatcher_exchange(replica->dispatcher);
    TRY(exchange->ops->finish(exchange, replica->places, &replica->err));
    struct backend *backend = replica->backend;
    const struct expert_batch *batch = &replica->batch;
    const size_t count = (size_t)batch->rows * RIG_TOP_K, row_bytes = STRIDE * sizeof(float);
    expert_bench_compute(replica->bench, replica->experts[batch->layer], batch->in, batch->rows,
                         batch->routes, count, replica->expected);
    const char *got = backend->ops->read(backend, batch->outputs.buffer, 0, count * row_bytes);
    const char *wanted =
        backend->ops->read(backend, replica->expected.buffer, 0, count * row_bytes);
    await_backend(backend);
    ck_assert_msg(memcmp(wanted, wanted + row_bytes, row_bytes) != 0, "outputs are all alike");
    for (size_t i = 0; i < count; i++)
        if (replica->places[i] >= count ||
            memcmp(got + replica->places[i] * row_bytes, wanted + i * row_bytes, row_bytes) != 0)
            ck_abort_msg("route %zu, at place %u, has the wrong output", i, replica->places[i]);
    return STATUS_OK;
}

enum status rig_run_batch(struct rig_replica *replica, uint32_t layer, uint32_t rows)
{
    rig_draw_batch(replica, layer, rows);
    TRY(rig_begin_batch(replica));
    return rig_finish_batch(replica);
}

static void *run_batches(void *argument)
{
    struct rig_replica *replica = argument;
    replica->status = STATUS_OK;
    for (uint32_t i = 0; i < replica->batches && replica->status == STATUS_OK; i++)
        replica->status = rig_run_batch(replica, i % RIG_LAYERS, replica->batch.rows);
    return NULL;
}

void rig_start_batches(struct rig_replica *replica, uint32_t batches, uint32_t rows)
{
    replica->batches = batches;
    replica->batch.rows = rows;
    ck_assert_int_eq(pthread_create(&replica->thread, NULL, run_batches, replica), 0);
}

enum status rig_join_batches(struct rig_replica *replica)
{
    pthread_join(replica->thread, NULL);
    return replica->status;
}
