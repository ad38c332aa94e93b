/* records.c: the fields of each record. A member's name in C is its name in JSON. */
#include "net/records.h"

#include <string.h>

#include "base/json.h"
#include "base/macros.h"
#include "moe/table.h"
#include "net/record_codec.h"

#define MEMBER_ID(type) FIELD(type, id, FIELD_TEXT), .required = true, .check = member_id_check
#define LIST(type, member, count, item) \
    FIELD(type, member, FIELD_LIST), .count_offset = offsetof(struct type, count), .inner = &(item)
#define OBJECT_ITEM(type, table) .kind = FIELD_OBJECT, .size = sizeof(struct type), .inner = (table)

static const char *const role_words[] = {"next", "current", "old", NULL};
static const char *const state_words[] = {"loading", "ready", "failed", "retiring", NULL};
static const char *const worker_role_words[] = {"both", "prefill", "decode", NULL};
static const char *const part_words[] = {"whole", "attention", "experts", NULL};

static const struct field layout_fields[] = {
    {FIELD(group_layout, tp, FIELD_NUMBER)},
    {FIELD(group_layout, pp, FIELD_NUMBER)},
    {0},
};

static const struct field word_item = {.kind = FIELD_NUMBER, .size = sizeof(uint32_t)};

static const struct field moe_fields[] = {
    {FIELD(moe_shape, expert_count, FIELD_NUMBER)},
    {FIELD(moe_shape, top_k, FIELD_NUMBER)},
    {FIELD(moe_shape, expert_size, FIELD_NUMBER)},
    {FIELD(moe_shape, shared_size, FIELD_NUMBER)},
    {FIELD(moe_shape, router_bytes, FIELD_NUMBER)},
    {FIELD(moe_shape, hidden_tile_bytes, FIELD_NUMBER)},
    {FIELD(moe_shape, down_tile_bytes, FIELD_NUMBER)},
    {FIELD(moe_shape, expansion_tile_bytes, FIELD_NUMBER), .sparse = true},
    {FIELD(moe_shape, pooled, FIELD_NUMBER)},
    {LIST(moe_shape, layer_bits, layer_word_count, word_item)},
    {0},
};

static const struct field latent_fields[] = {
    {FIELD(latent_shape, kv_rank, FIELD_NUMBER)},
    {FIELD(latent_shape, plain_dim, FIELD_NUMBER)},
    {FIELD(latent_shape, rope_dim, FIELD_NUMBER)},
    {FIELD(latent_shape, down_bytes, FIELD_NUMBER)},
    {FIELD(latent_shape, head_bytes, FIELD_NUMBER)},
    {0},
};

static const struct field shape_fields[] = {
    {FIELD(model_shape, layer_count, FIELD_NUMBER)},
    {FIELD(model_shape, head_count, FIELD_NUMBER)},
    {FIELD(model_shape, kv_head_count, FIELD_NUMBER)},
    {FIELD(model_shape, head_dim, FIELD_NUMBER)},
    {FIELD(model_shape, hidden_size, FIELD_NUMBER)},
    {FIELD(model_shape, mlp_size, FIELD_NUMBER)},
    {FIELD(model_shape, vocab_size, FIELD_NUMBER)},
    {FIELD(model_shape, attention_tile_bytes, FIELD_NUMBER)},
    {FIELD(model_shape, hidden_tile_bytes, FIELD_NUMBER)},
    {FIELD(model_shape, mlp_tile_bytes, FIELD_NUMBER)},
    {FIELD(model_shape, layer_norm_bytes, FIELD_NUMBER)},
    {FIELD(model_shape, final_norm_bytes, FIELD_NUMBER)},
    {FIELD(model_shape, output_tile_bytes, FIELD_NUMBER)},
    {FIELD(model_shape, embedding_tile_bytes, FIELD_NUMBER)},
    {FIELD(model_shape, position_tile_bytes, FIELD_NUMBER)},
    {FIELD(model_shape, position_count, FIELD_NUMBER)},
    {FIELD(model_shape, kv_type, FIELD_NUMBER), .sparse = true},
    {FIELD(model_shape, moe, FIELD_OBJECT), .sparse = true, .inner = moe_fields},
    {FIELD(model_shape, latent, FIELD_OBJECT), .sparse = true, .inner = latent_fields},
    {0},
};

static const struct field pool_fields[] = {
    {FIELD(pool_spec, hosts, FIELD_NUMBER)},
    {FIELD(pool_spec, copies, FIELD_NUMBER)},
    {FIELD(pool_spec, relay, FIELD_BOOL)},
    {0},
};

static const struct field version_fields[] = {
    {FIELD(model_version, id, FIELD_TEXT), .required = true},
    {FIELD(model_version, source, FIELD_TEXT)},
    {FIELD(model_version, revision, FIELD_TEXT)},
    {FIELD(model_version, quant, FIELD_TEXT)},
    {FIELD(model_version, kv_type, FIELD_TEXT)},
    {FIELD(model_version, max_context, FIELD_NUMBER)},
    {FIELD(model_version, text_digest, FIELD_TEXT)},
    {FIELD(model_version, fingerprint, FIELD_TEXT)},
    {FIELD(model_version, weight_bytes, FIELD_NUMBER)},
    {FIELD(model_version, kv_block_bytes, FIELD_NUMBER)},
    {FIELD(model_version, model_context, FIELD_NUMBER)},
    {FIELD(model_version, source_stamp, FIELD_TEXT)},
    {FIELD(model_version, shape, FIELD_OBJECT), .sparse = true, .inner = shape_fields},
    {FIELD(model_version, pool, FIELD_OBJECT), .sparse = true, .inner = pool_fields},
    {0},
};
static const struct field version_item = {OBJECT_ITEM(model_version, version_fields)};
static const struct field role_item = {
    .kind = FIELD_ENUM, .size = sizeof(enum version_role), .words = role_words};

static const struct field model_fields[] = {
    {FIELD(model_record, name, FIELD_TEXT), .required = true},
    {FIELD(model_record, replicas, FIELD_NUMBER)},
    {FIELD(model_record, selector, FIELD_SELECTOR)},
    {FIELD(model_record, tp, FIELD_NUMBER), .fallback = 1},
    {FIELD(model_record, pp, FIELD_NUMBER), .fallback = 1},
    {FIELD(model_record, chosen, FIELD_OBJECT), .sparse = true, .inner = layout_fields},
    {FIELD(model_record, chosen_workers, FIELD_NUMBER), .sparse = true},
    {LIST(model_record, roles, version_count, role_item)},
    {LIST(model_record, versions, version_count, version_item)},
    {0},
};

static const struct field range_fields[] = {
    {FIELD(range, begin, FIELD_NUMBER)},
    {FIELD(range, end, FIELD_NUMBER)},
    {0},
};

static const struct field share_fields[] = {
    {FIELD(model_share, layers, FIELD_OBJECT), .inner = range_fields},
    {FIELD(model_share, heads, FIELD_OBJECT), .inner = range_fields},
    {FIELD(model_share, hidden, FIELD_OBJECT), .inner = range_fields},
    {FIELD(model_share, mlp, FIELD_OBJECT), .inner = range_fields},
    {FIELD(model_share, vocab, FIELD_OBJECT), .inner = range_fields},
    {0},
};

static const struct field seat_fields[] = {
    {FIELD(group_seat, group, FIELD_TEXT), .required = true},
    {FIELD(group_seat, epoch, FIELD_NUMBER), .required = true},
    {FIELD(group_seat, layout, FIELD_OBJECT), .required = true, .inner = layout_fields},
    {FIELD(group_seat, rank, FIELD_NUMBER), .required = true},
    {FIELD(group_seat, share, FIELD_OBJECT), .required = true, .inner = share_fields},
    {FIELD(group_seat, weight_bytes, FIELD_NUMBER)},
    {FIELD(group_seat, lead, FIELD_TEXT), .required = true, .check = member_id_check},
    {FIELD(group_seat, lead_address, FIELD_TEXT)},
    {0},
};

static const struct field placed_fields[] = {
    {FIELD(placed_replica, model, FIELD_TEXT), .required = true},
    {FIELD(placed_replica, version, FIELD_OBJECT), .required = true, .inner = version_fields},
    {FIELD(placed_replica, kv_memory_bytes, FIELD_NUMBER)},
    {FIELD(placed_replica, part, FIELD_ENUM), .sparse = true, .words = part_words},
    {FIELD(placed_replica, expert_bytes, FIELD_NUMBER), .sparse = true},
    {FIELD(placed_replica, seat, FIELD_OBJECT), .sparse = true, .inner = seat_fields},
    {FIELD(placed_replica, stands_in_for, FIELD_OBJECT), .sparse = true, .inner = layout_fields},
    {0},
};
static const struct field placed_item = {OBJECT_ITEM(placed_replica, placed_fields)};

static const struct field placement_fields[] = {
    {LIST(placement_record, replicas, count, placed_item), .required = true},
    {0},
};

static const struct field drain_fields[] = {
    {FIELD(drain_record, since_unix_ms, FIELD_NUMBER)},
    {0},
};

static const struct field report_fields[] = {
    {FIELD(replica_report, version_id, FIELD_TEXT), .required = true},
    {FIELD(replica_report, state, FIELD_ENUM), .required = true, .words = state_words},
    {FIELD(replica_report, fingerprint, FIELD_TEXT)},
    {FIELD(replica_report, weight_bytes, FIELD_NUMBER)},
    {FIELD(replica_report, kv_memory_bytes, FIELD_NUMBER)},
    {FIELD(replica_report, reason, FIELD_TEXT)},
    {FIELD(replica_report, group, FIELD_TEXT)},
    {FIELD(replica_report, epoch, FIELD_NUMBER)},
    {FIELD(replica_report, rank, FIELD_NUMBER)},
    {FIELD(replica_report, model_weight_bytes, FIELD_NUMBER)},
    {FIELD(replica_report, part, FIELD_ENUM), .sparse = true, .words = part_words},
    {FIELD(replica_report, table_generation, FIELD_NUMBER), .sparse = true},
    {0},
};
static const struct field report_item = {OBJECT_ITEM(replica_report, report_fields)};

static const struct field worker_fields[] = {
    {MEMBER_ID(worker_record)},
    {FIELD(worker_record, address, FIELD_TEXT)},
    {FIELD(worker_record, data_address, FIELD_TEXT)},
    {FIELD(worker_record, role, FIELD_ENUM), .words = worker_role_words},
    {FIELD(worker_record, experts_only, FIELD_BOOL), .sparse = true},
    {FIELD(worker_record, host, FIELD_TEXT)},
    {FIELD(worker_record, incarnation, FIELD_TEXT)},
    {FIELD(worker_record, pid, FIELD_NUMBER)},
    {FIELD(worker_record, labels, FIELD_LABELS)},
    {FIELD(worker_record, device, FIELD_TEXT)},
    {FIELD(worker_record, numerics_class, FIELD_TEXT)},
    {FIELD(worker_record, threads, FIELD_NUMBER)},
    {FIELD(worker_record, speed, FIELD_NUMBER)},
    {FIELD(worker_record, hardware, FIELD_NUMBER)},
    {FIELD(worker_record, max_batch, FIELD_NUMBER)},
    {FIELD(worker_record, memory_bytes, FIELD_NUMBER)},
    {FIELD(worker_record, kv_memory_bytes, FIELD_NUMBER)},
    {FIELD(worker_record, memory_pool, FIELD_NUMBER)},
    {FIELD(worker_record, leaving, FIELD_BOOL)},
    {LIST(worker_record, replicas, replica_count, report_item)},
    {0},
};

static const struct field used_item = {.kind = FIELD_TEXT, .size = VERSION_ID_BYTES};

static const struct field coordinator_fields[] = {
    {MEMBER_ID(coordinator_record)},
    {FIELD(coordinator_record, address, FIELD_TEXT)},
    {FIELD(coordinator_record, relay_address, FIELD_TEXT), .sparse = true},
    {FIELD(coordinator_record, host, FIELD_TEXT)},
    {FIELD(coordinator_record, pid, FIELD_NUMBER)},
    {FIELD(coordinator_record, leaving, FIELD_BOOL)},
    {LIST(coordinator_record, used, used_count, used_item)},
    {0},
};

static const struct field leader_fields[] = {
    {MEMBER_ID(leader_record)},
    {0},
};

enum status member_id_check(const char *id, struct error *err)
{
    size_t size = strspn(id, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._:-");
    if (size == 0 || size >= MEMBER_ID_BYTES || id[size] != '\0' || id[0] == '-')
        return error_set(err, STATUS_INVALID,
                         "'%.200s' is not an id; use 1 to %d letters, digits and . _ : -, with no "
                         "- at the start",
                         id, MEMBER_ID_BYTES - 1);
    return STATUS_OK;
}

static bool concerns_pool(const struct field *table, const void *record)
{
    const struct model_record *model = record;
    const struct placement_record *placement = record;
    const struct worker_record *worker = record;
    bool pooled = table == worker_fields && worker->experts_only;
    for (uint32_t i = 0; table == model_fields && i < model->version_count; i++)
        pooled |= model->versions[i].pool.hosts != 0;
    for (uint32_t i = 0; table == placement_fields && i < placement->count; i++)
        pooled |= placement->replicas[i].part != PLACED_WHOLE;
    for (uint32_t i = 0; table == worker_fields && i < worker->replica_count; i++)
        pooled |= worker->replicas[i].part != PLACED_WHOLE;
    return pooled;
}

/* A release that knows nothing of groups, or pools, must leave alone the records that have them. */
static int format_of(const struct field *table, const void *record)
{
    if (concerns_pool(table, record))
        return RECORD_FORMAT_EXPERTS;
    const struct model_record *model = record;
    const struct placement_record *placement = record;
    if (table == model_fields && (model->tp != 1 || model->pp != 1))
        return RECORD_FORMAT_GROUPS;
    for (uint32_t i = 0; table == placement_fields && i < placement->count; i++)
        if (placement->replicas[i].seat.group[0] != '\0')
            return RECORD_FORMAT_GROUPS;
    return RECORD_FORMAT;
}

static char *encode(const struct field *table, const void *record)
{
    json_t *object = json_pack("{si}", "format", format_of(table, record));
    char *text = NULL;
    if (json_object_update_new(object, fields_encode(table, record)) == 0)
        text = json_dumps(object, 0);
    json_decref(object);
    return text;
}

static enum status check_ranks(uint32_t tp, uint32_t pp, struct error *err)
{
    if (tp > 0 && pp > 0 && (uint64_t)tp * pp <= GROUP_MAX_RANKS)
        return STATUS_OK;
    return error_set(err, STATUS_CORRUPT, "\"tp\" times \"pp\" must be from 1 to %d",
                     GROUP_MAX_RANKS);
}

static enum status check_seats(const struct placement_record *placement, struct error *err)
{
    for (uint32_t i = 0; i < placement->count; i++) {
        const struct group_seat *seat = &placement->replicas[i].seat;
        const struct group_layout *intent = &placement->replicas[i].stands_in_for;
        if (intent->tp != 0)
            TRY(check_ranks(intent->tp, intent->pp, err));
        if (seat->group[0] == '\0')
            continue;
        if (placement->replicas[i].part == PLACED_EXPERTS)
            return error_set(err, STATUS_CORRUPT, "a part of a pool has no \"seat\"");
        TRY(check_ranks(seat->layout.tp, seat->layout.pp, err));
        if (seat->rank >= layout_rank_count(seat->layout))
            return error_set(err, STATUS_CORRUPT, "\"rank\" must be below \"tp\" times \"pp\"");
    }
    return STATUS_OK;
}

static enum status check_version(const struct model_version *version, struct error *err)
{
    const struct pool_spec *pool = &version->pool;
    if (version->shape.layer_count != 0)
        TRY(model_shape_check(&version->shape, err));
    if (pool->hosts != 0 && (pool->hosts > POOL_MAX_HOSTS || pool->copies == 0 ||
                             pool->copies > MIN_OF(pool->hosts, POOL_MAX_REPLICAS)))
        return error_set(err, STATUS_CORRUPT,
                         "a \"pool\" has up to %d \"hosts\", and 1 to %d \"copies\" that do not "
                         "outnumber them",
                         POOL_MAX_HOSTS, POOL_MAX_REPLICAS);
    return STATUS_OK;
}

static enum status check_model(const json_t *object, const struct model_record *model,
                               struct error *err)
{
    TRY(check_ranks(MAX_OF(model->tp, 1), MAX_OF(model->pp, 1), err));
    if (model->chosen.tp != 0)
        TRY(check_ranks(model->chosen.tp, model->chosen.pp, err));
    for (uint32_t i = 0; i < model->version_count; i++)
        TRY(check_version(&model->versions[i], err));
    if (json_array_size(json_member(object, "roles")) !=
        json_array_size(json_member(object, "versions")))
        return error_set(err, STATUS_CORRUPT, "\"roles\" and \"versions\" differ in length");
    uint32_t seen[VERSION_OLD + 1] = {0};
    for (uint32_t i = 0; i < model->version_count; i++)
        if (++seen[model->roles[i]] > 1 && model->roles[i] != VERSION_OLD)
            return error_set(err, STATUS_CORRUPT, "two versions are %s",
                             role_words[model->roles[i]]);
    return STATUS_OK;
}

static enum status decode_object(const struct field *table, const json_t *object, void *out,
                                 struct error *err)
{
    bool has_pools = table == model_fields || table == placement_fields || table == worker_fields;
    TRY(record_format_check(object, has_pools ? RECORD_FORMAT_EXPERTS : RECORD_FORMAT, err));
    TRY(fields_decode(table, object, out, err));
    if (table == placement_fields)
        return check_seats(out, err);
    return table == model_fields ? check_model(object, out, err) : STATUS_OK;
}

static enum status decode(const char *what, const struct field *table, const char *text, void *out,
                          size_t size, struct error *err)
{
    memset(out, 0, size);
    json_t *object = NULL;
    enum status status = json_parse("its value", text, strlen(text), &object, err);
    if (status == STATUS_OK)
        status = decode_object(table, object, out, err);
    json_decref(object);
    if (status == STATUS_OK)
        return STATUS_OK;
    if (status == STATUS_INVALID)
        err->status = STATUS_CORRUPT;
    return error_prefix(err, "cannot read a %s record", what);
}

#define DEFINE_CODEC(what)                                                        \
    char *what##_record_encode(const struct what##_record *record)                \
    {                                                                             \
        return encode(what##_fields, record);                                     \
    }                                                                             \
    enum status what##_record_decode(const char *text, struct what##_record *out, \
                                     struct error *err)                           \
    {                                                                             \
        return decode(#what, what##_fields, text, out, sizeof *out, err);         \
    }

DEFINE_CODEC(model)
DEFINE_CODEC(placement)
DEFINE_CODEC(drain)
DEFINE_CODEC(worker)
DEFINE_CODEC(coordinator)
DEFINE_CODEC(leader)
