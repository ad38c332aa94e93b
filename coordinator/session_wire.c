/* session_wire.c: reads what a worker sends, distrusting it, and writes commands. */
#include "coordinator/session_wire.h"

#include <string.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "net/expert_record.h"
#include "proto/wire.h"

/* Text that is too long is cut, and text that is not UTF-8 is dropped. True if neither was so. */
static bool read_text(ProtobufCBinaryData field, char *out, size_t capacity)
{
    const char *text = (const char *)field.data;
    size_t size = 0;
    if (field.len > 0 && utf8_validate(text, field.len, NULL)) {
        size = utf8_truncate(text, field.len, capacity - 1);
        memcpy(out, text, size);
    }
    out[size] = '\0';
    return size == field.len;
}

static bool read_word(ProtobufCBinaryData field, char *out, size_t capacity)
{
    return read_text(field, out, capacity) && out[0] != '\0';
}

enum status session_read_hello(const Shoal__Internal__WorkerHello *hello,
                               const struct cluster_key *key, const char *worker_id,
                               struct cluster_challenge *challenge,
                               char incarnation[VERSION_ID_BYTES], struct error *err)
{
    if (hello == NULL)
        return error_set(err, STATUS_INTERNAL, "the worker did not begin with a hello");
    if (hello->protocol_version != SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL)
        return error_set(err, STATUS_PRECONDITION,
                         "the worker speaks protocol %u, not %d; run the same release on both",
                         hello->protocol_version, SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL);
    char id[MEMBER_ID_BYTES];
    if (hello->nonce.len != CLUSTER_NONCE_BYTES || !read_word(hello->worker_id, id, sizeof id) ||
        !read_word(hello->incarnation, incarnation, VERSION_ID_BYTES))
        return error_set(err, STATUS_INTERNAL, "the worker's hello is incomplete");
    memcpy(challenge->worker_nonce, hello->nonce.data, CLUSTER_NONCE_BYTES);
    if (!cluster_key_verify(key, CLUSTER_ROLE_WORKER, challenge, hello->proof.data,
                            hello->proof.len))
        return error_set(err, STATUS_UNAUTHENTICATED,
                         "the worker has another cluster key; give every daemon the same "
                         "--cluster-key-file");
    if (strcmp(id, worker_id) != 0)
        return error_set(err, STATUS_NOT_FOUND,
                         "the worker there is %s; check this one's --advertise", id);
    return STATUS_OK;
}

void session_read_offer(const Shoal__Internal__WorkerHello *hello, struct worker_offer *out)
{
    out->role = WORKER_ROLE_BOTH;
    if (hello->role == SHOAL__INTERNAL__ROLE__ROLE_PREFILL)
        out->role = WORKER_ROLE_PREFILL;
    else if (hello->role == SHOAL__INTERNAL__ROLE__ROLE_DECODE)
        out->role = WORKER_ROLE_DECODE;
    struct address address;
    struct error err;
    if (!read_word(hello->data_address, out->data_address, sizeof out->data_address) ||
        address_parse(out->data_address, &address, &err) != STATUS_OK)
        out->data_address[0] = '\0';
}

static enum replica_state read_state(Shoal__Internal__ReplicaState state)
{
    switch (state) {
    case SHOAL__INTERNAL__REPLICA_STATE__REPLICA_STATE_READY:
        return REPLICA_READY;
    case SHOAL__INTERNAL__REPLICA_STATE__REPLICA_STATE_FAILED:
        return REPLICA_FAILED;
    case SHOAL__INTERNAL__REPLICA_STATE__REPLICA_STATE_RETIRING:
        return REPLICA_RETIRING;
    default:
        return REPLICA_LOADING;
    }
}

static bool read_replica(const Shoal__Internal__Replica *wire, struct replica_status *out)
{
    *out = (struct replica_status){
        .state = read_state(wire->state),
        .progress_done = wire->progress_done,
        .progress_total = wire->progress_total,
        .max_context = wire->max_context,
        .max_batch = wire->max_batch,
        .kv_blocks = wire->kv_blocks,
        .weight_bytes = wire->weight_bytes,
        .kv_block_bytes = wire->kv_block_bytes,
        .paged = wire->paged,
        .hosts_experts = wire->hosts_experts,
        .epoch = wire->epoch,
        .rank = wire->rank,
    };
    (void)read_text(wire->group, out->group, sizeof out->group);
    (void)read_text(wire->lost_worker, out->lost_worker, sizeof out->lost_worker);
    (void)read_text(wire->detail, out->detail, sizeof out->detail);
    bool loaded =
        read_word(wire->fingerprint, out->fingerprint, sizeof out->fingerprint) &&
        read_word(wire->numerics_class, out->numerics_class, sizeof out->numerics_class) &&
        out->max_context > 0 && out->max_batch > 0 && out->kv_blocks > 0;
    return read_word(wire->version_id, out->version_id, sizeof out->version_id) &&
           (loaded || out->state != REPLICA_READY || out->rank > 0 || out->hosts_experts);
}

static bool read_ranks(const Shoal__Internal__Replica *wire, struct rank_status *ranks,
                       struct replica_status *out)
{
    if (wire->n_ranks > GROUP_MAX_RANKS)
        return false;
    for (size_t i = 0; i < wire->n_ranks; i++) {
        const Shoal__Internal__Rank *rank = wire->ranks[i];
        ranks[i] = (struct rank_status){.rank = rank->rank, .leaving = rank->leaving};
        (void)read_text(rank->transport, ranks[i].transport, sizeof ranks[i].transport);
        if (rank->rank >= GROUP_MAX_RANKS ||
            !read_word(rank->worker_id, ranks[i].worker_id, sizeof ranks[i].worker_id))
            return false;
    }
    out->ranks = ranks;
    out->rank_count = (uint32_t)wire->n_ranks;
    return true;
}

enum status session_read_status(const Shoal__Internal__WorkerStatus *wire, struct rank_room *room,
                                struct worker_status *out, struct error *err)
{
    size_t most = MAX_OF(wire->n_replicas, wire->n_shards);
    if (most > WORKER_STATUS_MAX_REPLICAS)
        return error_set(err, STATUS_INTERNAL, "it reported %zu replicas, over the limit of %d",
                         most, WORKER_STATUS_MAX_REPLICAS);
    out->leaving = wire->leaving;
    out->stalled = wire->stalled;
    (void)read_text(wire->fault, out->fault, sizeof out->fault);
    out->replica_count = (uint32_t)wire->n_replicas;
    for (size_t i = 0; i < wire->n_replicas; i++)
        if (!read_replica(wire->replicas[i], &out->replicas[i]) || out->replicas[i].rank > 0 ||
            out->replicas[i].hosts_experts ||
            !read_ranks(wire->replicas[i], room->ranks[i], &out->replicas[i]))
            return error_set(err, STATUS_INTERNAL, "its report of a replica is incomplete");
    out->shard_count = (uint32_t)wire->n_shards;
    for (size_t i = 0; i < wire->n_shards; i++)
        if (!read_replica(wire->shards[i], &out->shards[i]))
            return error_set(err, STATUS_INTERNAL, "its report of a shard is incomplete");
    return STATUS_OK;
}

/* What cannot be a measurement, such as NaN, counts as none. */
static float read_rate(float per_s)
{
    return per_s >= 1e-3F && per_s <= 1e15F ? per_s : 0;
}

bool session_read_load(const Shoal__Internal__Load *wire, char version_id[VERSION_ID_BYTES],
                       struct replica_load *out)
{
    *out = (struct replica_load){
        .running_requests = wire->running_requests,
        .waiting_requests = wire->waiting_requests,
        .other_requests = wire->other_requests,
        .kv_blocks_used = wire->kv_blocks_used,
        .kv_blocks_cached = wire->kv_blocks_cached,
        .generated_tokens = wire->generated_tokens,
        .preemptions = wire->preemptions,
        .pending_tokens = wire->pending_tokens,
        .prefill_tokens_per_s = read_rate(wire->prefill_tokens_per_s),
        .ram_bytes_per_s = read_rate(wire->ram_bytes_per_s),
        .disk_bytes_per_s = read_rate(wire->disk_bytes_per_s),
        .peer_bytes_per_s = read_rate(wire->peer_bytes_per_s),
    };
    size_t timed = MIN_OF(wire->n_rank_compute_us, wire->n_rank_wait_us);
    out->rank_count = (uint32_t)MIN_OF(timed, GROUP_MAX_RANKS);
    for (uint32_t i = 0; i < out->rank_count; i++)
        out->rank_times[i] = (struct rank_time){wire->rank_compute_us[i], wire->rank_wait_us[i]};
    return read_word(wire->version_id, version_id, VERSION_ID_BYTES);
}

bool session_read_expert_load(const Shoal__Internal__ExpertLoad *wire, struct expert_routes *out)
{
    *out = (struct expert_routes){.totals = wire->expert_routes,
                                  .count = (uint32_t)wire->n_expert_routes};
    return wire->n_expert_routes <= POOL_MAX_EXPERTS &&
           read_word(wire->version_id, out->version_id, sizeof out->version_id) &&
           read_text(wire->group, out->group, sizeof out->group);
}

bool session_read_block_report(const Shoal__Internal__BlockReport *wire,
                               char version_id[VERSION_ID_BYTES], struct directory_report *out)
{
    *out = (struct directory_report){
        .sequence = wire->sequence,
        .reset = wire->reset,
        .count = (uint32_t)wire->n_keys,
        .keys = wire->keys,
        .tiers = wire->tiers.data,
    };
    return wire->n_keys <= DIRECTORY_MAX_REPORT_KEYS && wire->tiers.len == wire->n_keys &&
           read_word(wire->version_id, version_id, VERSION_ID_BYTES);
}

void session_read_token(const Shoal__Internal__RequestOutput *wire, struct worker_token *out)
{
    *out = (struct worker_token){
        .epoch = wire->epoch,
        .position = wire->position,
        .id = wire->token_id,
        .cached_tokens = wire->cached_tokens,
        .work = {wire->ram_blocks, wire->disk_blocks, wire->peer_blocks, wire->computed_tokens},
        .logprobs.chosen = wire->logprob,
    };
    if (wire->finish == SHOAL__INTERNAL__FINISH__FINISH_STOP)
        out->finish = FINISH_REASON_STOP;
    else if (wire->finish != SHOAL__INTERNAL__FINISH__FINISH_NONE)
        out->finish = FINISH_REASON_LENGTH;
    size_t top_count = MIN_OF(wire->n_top_ids, wire->n_top_logprobs);
    out->logprobs.top_count = (uint32_t)MIN_OF(top_count, SAMPLING_MAX_TOP_LOGPROBS);
    for (uint32_t i = 0; i < out->logprobs.top_count; i++)
        out->logprobs.top[i] = (struct token_logprob){wire->top_ids[i], wire->top_logprobs[i]};
    if (wire->digest.len == sizeof out->digest.bytes)
        memcpy(out->digest.bytes, wire->digest.data, sizeof out->digest.bytes);
}

void session_read_failure(const Shoal__Internal__RequestOutput *wire, struct error *out)
{
    uint32_t code = wire->error_status;
    bool known = code > STATUS_OK && code <= STATUS_UNAUTHENTICATED;
    out->status = known ? (enum status)code : STATUS_INTERNAL;
    (void)read_text(wire->error_message, out->message, sizeof out->message);
}

bool session_read_follow_failure(const Shoal__Internal__FollowProgress *wire,
                                 char failure[RECORD_REASON_BYTES])
{
    if (wire->failure.len > 0)
        (void)read_text(wire->failure, failure, RECORD_REASON_BYTES);
    return wire->failure.len > 0;
}

static bool write_message(struct bytes *out, const Shoal__Internal__CoordinatorMessage *message)
{
    if (!bytes_reserve(out, protobuf_c_message_get_packed_size(&message->base)))
        return false;
    out->size += protobuf_c_message_pack(&message->base, (uint8_t *)out->data + out->size);
    return true;
}

bool session_write_resync(struct bytes *out, const char *version_id)
{
    ProtobufCBinaryData id = wire_string(version_id);
    Shoal__Internal__CoordinatorMessage message = SHOAL__INTERNAL__COORDINATOR_MESSAGE__INIT;
    message.n_resyncs = 1;
    message.resyncs = &id;
    return write_message(out, &message);
}

static bool write_command(struct bytes *out, uint64_t handle, uint32_t epoch,
                          Shoal__Internal__Command *command)
{
    command->handle = handle;
    command->epoch = epoch;
    Shoal__Internal__CoordinatorMessage message = SHOAL__INTERNAL__COORDINATOR_MESSAGE__INIT;
    message.n_commands = 1;
    message.commands = &command;
    return write_message(out, &message);
}

/* A record's parameters as a message, and the arrays that it points to. */
struct wire_parameters {
    Shoal__Internal__Parameters message;
    uint32_t bias_ids[SAMPLING_MAX_BIASES];
    float bias_values[SAMPLING_MAX_BIASES];
    ProtobufCBinaryData stops[TEXT_STREAM_MAX_STOPS];
};

static void write_parameters(const struct request_record *record, struct wire_parameters *out)
{
    const struct sampling_params *sampling = &record->sampling;
    for (uint32_t i = 0; i < sampling->bias_count; i++) {
        out->bias_ids[i] = sampling->biases[i].token;
        out->bias_values[i] = sampling->biases[i].bias;
    }
    for (size_t i = 0; i < record->stop_count; i++)
        out->stops[i] = wire_bytes(record->stops[i].data, record->stops[i].size);
    out->message = (Shoal__Internal__Parameters){
        .base = PROTOBUF_C_MESSAGE_INIT(&shoal__internal__parameters__descriptor),
        .max_tokens = record->max_tokens,
        .temperature = sampling->temperature,
        .top_k = sampling->top_k,
        .top_p = sampling->top_p,
        .min_p = sampling->min_p,
        .repetition_penalty = sampling->repetition_penalty,
        .presence_penalty = sampling->presence_penalty,
        .frequency_penalty = sampling->frequency_penalty,
        .n_bias_ids = sampling->bias_count,
        .bias_ids = out->bias_ids,
        .n_bias_values = sampling->bias_count,
        .bias_values = out->bias_values,
        .n_stop_ids = record->stop_ids.count,
        .stop_ids = record->stop_ids.data,
        .n_stop_strings = record->stop_count,
        .stop_strings = out->stops,
        .logprobs = sampling->logprobs,
        .top_logprobs = sampling->top_logprobs,
        .digest = record->want_digest,
        .cache_salt = wire_bytes(record->cache_salt.data, record->cache_salt.size),
        .priority = record->priority,
    };
}

static Shoal__Internal__RequestRecord write_record(const struct request_record *record,
                                                   struct wire_parameters *parameters)
{
    write_parameters(record, parameters);
    bool has_digest = record->want_digest && record->output.count > 0;
    return (Shoal__Internal__RequestRecord){
        .base = PROTOBUF_C_MESSAGE_INIT(&shoal__internal__request_record__descriptor),
        .version = SHOAL__INTERNAL__VERSION__VERSION_REQUEST_RECORD,
        .request_id = wire_string(record->id),
        .fingerprint = wire_string(record->fingerprint),
        .numerics_class = wire_string(record->numerics_class),
        .parameters = &parameters->message,
        .seed = record->sampling.seed,
        .n_prompt_ids = record->prompt.count,
        .prompt_ids = record->prompt.data,
        .n_output_ids = record->output.count,
        .output_ids = record->output.data,
        .digest = wire_bytes(record->digest.bytes, has_digest ? sizeof record->digest.bytes : 0),
        .text_bytes_delivered = record->text_bytes_delivered,
    };
}

static Shoal__Internal__BlockSource write_source(struct block_source source)
{
    Shoal__Internal__BlockSource wire = SHOAL__INTERNAL__BLOCK_SOURCE__INIT;
    wire.worker_id = wire_string(source.worker->record.id);
    wire.data_address = wire_string(source.worker->data_address);
    wire.block_count = source.block_count;
    wire.has_tail = source.has_tail;
    return wire;
}

bool session_write_start(struct bytes *out, uint64_t handle, const struct generation *generation,
                         const struct start_terms *terms)
{
    struct wire_parameters parameters;
    Shoal__Internal__RequestRecord record = write_record(generation->record, &parameters);
    parameters.message.max_tokens = terms->max_tokens;
    Shoal__Internal__Start start = SHOAL__INTERNAL__START__INIT;
    start.record = &record;
    start.position_limit = generation->position_limit;
    start.version_id = wire_string(terms->version_id);
    start.alone_tokens = terms->alone_tokens;
    Shoal__Internal__BlockSource sources[ROUTER_MAX_SOURCES];
    Shoal__Internal__BlockSource *pointers[ROUTER_MAX_SOURCES];
    for (uint32_t i = 0; i < terms->source_count; i++) {
        sources[i] = write_source(terms->sources[i]);
        pointers[i] = &sources[i];
    }
    start.n_sources = terms->source_count;
    start.sources = pointers;
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.action_case = SHOAL__INTERNAL__COMMAND__ACTION_START;
    command.start = &start;
    return write_command(out, handle, generation->epoch, &command);
}

bool session_write_credit(struct bytes *out, uint64_t handle, const struct generation *generation)
{
    Shoal__Internal__Credit credit = SHOAL__INTERNAL__CREDIT__INIT;
    credit.position_limit = generation->position_limit;
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.action_case = SHOAL__INTERNAL__COMMAND__ACTION_CREDIT;
    command.credit = &credit;
    return write_command(out, handle, generation->epoch, &command);
}

bool session_write_cancel(struct bytes *out, uint64_t handle, const struct generation *generation)
{
    Shoal__Internal__Cancel cancel = SHOAL__INTERNAL__CANCEL__INIT;
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.action_case = SHOAL__INTERNAL__COMMAND__ACTION_CANCEL;
    command.cancel = &cancel;
    return write_command(out, handle, generation->epoch, &command);
}

bool session_write_hand_over(struct bytes *out, uint64_t handle,
                             const struct generation *generation)
{
    Shoal__Internal__HandOver hand_over = SHOAL__INTERNAL__HAND_OVER__INIT;
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.action_case = SHOAL__INTERNAL__COMMAND__ACTION_HAND_OVER;
    command.hand_over = &hand_over;
    return write_command(out, handle, generation->epoch, &command);
}

bool session_write_follow(struct bytes *out, uint64_t handle, const struct route *route,
                          uint32_t first_block, uint32_t end_block)
{
    const struct block_chain *chain = &route->chain;
    Shoal__Internal__BlockSource source = write_source(
        (struct block_source){.worker = route->replica->worker, .block_count = chain->count});
    Shoal__Internal__Follow follow = SHOAL__INTERNAL__FOLLOW__INIT;
    follow.version_id = wire_string(route->version->id);
    follow.source = &source;
    /* A worker that has refused the first blocks must not take later ones for a chain's start. */
    if (first_block == 0)
        follow.scope = wire_bytes(chain->scope.bytes, sizeof chain->scope.bytes);
    follow.block_ids =
        wire_bytes(chain->ids + first_block, (end_block - first_block) * sizeof *chain->ids);
    follow.request_id = wire_string(route->id);
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.action_case = SHOAL__INTERNAL__COMMAND__ACTION_FOLLOW;
    command.follow = &follow;
    return write_command(out, handle, route->follower.epoch, &command);
}

bool session_write_unfollow(struct bytes *out, uint64_t handle, const struct route *route)
{
    Shoal__Internal__Unfollow unfollow = SHOAL__INTERNAL__UNFOLLOW__INIT;
    Shoal__Internal__Command command = SHOAL__INTERNAL__COMMAND__INIT;
    command.action_case = SHOAL__INTERNAL__COMMAND__ACTION_UNFOLLOW;
    command.unfollow = &unfollow;
    return write_command(out, handle, route->follower.epoch, &command);
}
