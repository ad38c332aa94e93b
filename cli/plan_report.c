/* plan_report.c: prints a model's sizes, its layouts and the shares of the best. */
#include "cli/plan_report.h"

#include "base/macros.h"
#include "base/size.h"
#include "cli/message_json.h"
#include "cli/table.h"

enum {
    LISTED_LAYOUTS = 20
};

struct totals {
    uint64_t weight_bytes;
    uint64_t token_kv_bytes;
    uint64_t kv_bytes;
};

static struct totals totals_in(const struct layout_plan *plan, const struct model_shape *shape,
                               const struct model_share *share)
{
    const uint64_t block_bytes = model_shape_block_bytes(shape, share);
    return (struct totals){
        .weight_bytes = model_shape_weight_bytes(shape, share),
        .token_kv_bytes = block_bytes / KV_BLOCK_TOKENS,
        .kv_bytes = block_bytes * plan->workers.kv_blocks,
    };
}

static struct totals totals_of(const struct layout_plan *plan, const struct model_share *share)
{
    return totals_in(plan, &plan->shape, share);
}

static struct totals totals_of_model(const struct layout_plan *plan)
{
    const struct model_share whole = model_shape_whole(&plan->whole);
    return totals_in(plan, &plan->whole, &whole);
}

/* To three digits, as models are named: "46.7B". */
static struct short_text parameters_format(uint64_t count)
{
    const size_t unit = count >= 999500000 ? 2 : count >= 999500;
    const double value = (double)count / (const double[]){1e3, 1e6, 1e9}[unit];
    const int decimals = (value < 99.95) + (value < 9.995);
    struct short_text out;
    snprintf(out.text, sizeof out.text, "%.*f%c", decimals, value, "KMB"[unit]);
    return out;
}

static void print_attention(struct screen *screen, const struct layout_plan *plan)
{
    const struct model_shape *shape = &plan->whole;
    const struct short_text layers = count_format(shape->layer_count, "layer");
    const struct short_text heads = count_format(shape->head_count, "head");
    if (shape->latent.kv_rank != 0)
        screen_say(screen, 9, "Model:   %s: %s, %s, %s that share a latent of size %u + %u",
                   plan->model, plan->family, layers.text, heads.text, shape->latent.kv_rank,
                   shape->latent.rope_dim);
    else
        screen_say(screen, 9, "Model:   %s: %s, %s, %s and %s of size %u", plan->model,
                   plan->family, layers.text, heads.text,
                   count_format(shape->kv_head_count, "KV head").text, shape->head_dim);
}

static void print_experts(struct screen *screen, const struct layout_plan *plan)
{
    const struct model_shape *shape = &plan->whole;
    const uint32_t total = model_shape_expert_total(shape);
    const uint64_t bytes = model_shape_expert_bytes(shape);
    screen_say(screen, 9, "Size:    %s parameters, of which %s are active for each token",
               parameters_format(plan->parameters.total).text,
               parameters_format(plan->parameters.active).text);
    screen_say(screen, 9,
               "Experts: %u in each of %s, of which a token takes %u: %s each, %s in all",
               shape->moe.expert_count, count_format(total / shape->moe.expert_count, "layer").text,
               shape->moe.top_k, size_format(bytes).text, size_format(total * bytes).text);
}

static void print_pool(struct screen *screen, const struct pool_estimate *pool)
{
    screen_say(screen, 9,
               "Pool:    %u hosts with %u %s of each expert: %s each for %u slots, and up to %s a "
               "token on the wire. The table is of the replicas, which %s.",
               pool->hosts, pool->copies, pool->copies == 1 ? "copy" : "copies",
               size_format(pool->host_bytes).text, pool->slots, size_format(pool->wire_bytes).text,
               pool->apart ? "take the other workers; give the hosts --experts-only"
                           : "take the rest of the same workers");
    if (pool->huddled)
        screen_say(screen, 9,
                   "Warning: with these slots, some experts have copies on one machine, and would "
                   "be lost with it. Put the hosts on %u or more machines, as many on each.",
                   pool->copies);
}

static void print_model(struct screen *screen, const struct layout_plan *plan)
{
    const struct layout_question *question = &plan->workers;
    const struct totals totals = totals_of_model(plan);
    print_attention(screen, plan);
    if (plan->whole.moe.expert_count != 0)
        print_experts(screen, plan);
    screen_say(screen, 9, "Weights: %s in %s%s", size_format(totals.weight_bytes).text,
               plan->weight_type,
               plan->assumes_f32 ? ", since the config names no smaller type; see --quant" : "");
    screen_say(screen, 9, "KV:      %s in %s for %s of %u tokens, at %s a token",
               size_format(totals.kv_bytes).text, kv_type_names[plan->whole.kv_type],
               count_format(plan->batch, "request").text, plan->context,
               size_format(totals.token_kv_bytes).text);
    const bool limited = question->memory_bytes != UINT64_MAX;
    screen_say(screen, 9, "Workers: %u on %s, %u to a host, %s%s", question->worker_count,
               question->gpu ? "GPUs" : "CPUs", question->workers_per_host,
               limited ? "each with " : "of any size; give --memory to see what fits",
               limited ? size_format(question->memory_bytes).text : "");
    if (plan->pool.hosts > 0)
        print_pool(screen, &plan->pool);
}

static const char *remark_on(const struct layout_estimate *estimate)
{
    if (!estimate->fits)
        return "does not fit";
    if (estimate->replicas == 0)
        return "too few workers share a host";
    return estimate->crosses_hosts ? "fits, with tp across hosts" : "fits";
}

static void print_layouts(struct screen *screen, const struct layout_plan *plan)
{
    static const struct table_column columns[] = {
        {"TP", .right = true},         {"PP", .right = true},
        {"REPLICAS", .right = true},   {"WEIGHTS/WORKER", .right = true},
        {"KV/WORKER", .right = true},  {"WIRE/TOKEN", .right = true},
        {"VERDICT", .elastic = false},
    };
    struct table table = {.columns = columns, .column_count = COUNT_OF(columns)};
    for (uint32_t i = 0; i < MIN_OF(plan->layout_count, LISTED_LAYOUTS); i++) {
        const struct layout_estimate *each = &plan->layouts[i];
        table_cell(&table, "%u", each->layout.tp);
        table_cell(&table, "%u", each->layout.pp);
        table_cell(&table, "%u", each->replicas);
        table_cell(&table, "%s", size_format(each->weight_bytes).text);
        table_cell(&table, "%s", size_format(each->kv_bytes).text);
        table_cell(&table, "%s", size_format(each->wire_bytes).text);
        table_cell(&table, "%s", remark_on(each));
    }
    table_print(&table, screen);
    if (plan->layout_count > LISTED_LAYOUTS)
        screen_say(screen, 0, "And %u worse: --json lists all, and --tp with --pp shows one.",
                   plan->layout_count - LISTED_LAYOUTS);
}

static void print_shares(struct screen *screen, const struct layout_plan *plan)
{
    static const struct table_column columns[] = {
        {"RANK", .right = true}, {"STAGE", .right = true}, {.title = "LAYERS"},
        {.title = "HEADS"},      {.title = "KV-HEADS"},    {"WEIGHTS", .right = true},
        {"KV", .right = true},
    };
    const struct group_layout layout = plan->advice.best.layout;
    struct table table = {.columns = columns, .column_count = COUNT_OF(columns)};
    for (uint32_t rank = 0; rank < layout_rank_count(layout); rank++) {
        const struct model_share *share = &plan->shares[rank];
        const struct range kv_heads = model_shape_kv_heads(&plan->shape, share);
        const struct totals totals = totals_of(plan, share);
        table_cell(&table, "%u", rank);
        table_cell(&table, "%u", layout_stage_of(layout, rank));
        table_cell(&table, "%s", range_format(share->layers.begin, share->layers.end).text);
        table_cell(&table, "%s", range_format(share->heads.begin, share->heads.end).text);
        table_cell(&table, "%s", range_format(kv_heads.begin, kv_heads.end).text);
        table_cell(&table, "%s", size_format(totals.weight_bytes).text);
        table_cell(&table, "%s", size_format(totals.kv_bytes).text);
    }
    table_print(&table, screen);
}

void plan_print(struct screen *screen, const struct layout_plan *plan)
{
    print_model(screen, plan);
    fputc('\n', screen->out);
    print_layouts(screen, plan);
    if (!plan->fits)
        return;
    const struct layout_estimate *best = &plan->advice.best;
    fputc('\n', screen->out);
    char pool[sizeof ", with ep 4294967295"] = "";
    if (plan->pool.hosts > 0)
        snprintf(pool, sizeof pool, ", with ep %u", plan->pool.hosts);
    screen_say(screen, 0, "Recommended: %s of tp %u x pp %u%s: %s.",
               count_format(best->replicas, "replica").text, best->layout.tp, best->layout.pp, pool,
               plan->advice.reason);
    fputc('\n', screen->out);
    if (layout_rank_count(best->layout) > 1) {
        print_shares(screen, plan);
        fputc('\n', screen->out);
    }
    /* Unbroken, so that it can be copied. */
    struct screen plain = {.out = screen->out};
    screen_say(&plain, 0, "  %s", plan->command);
    screen->failed |= plain.failed;
}

static json_t *layout_json(const struct layout_estimate *estimate)
{
    return json_pack("{sIsIsIsbsbsIsIsI}", "tp", (json_int_t)estimate->layout.tp, "pp",
                     (json_int_t)estimate->layout.pp, "replicas", (json_int_t)estimate->replicas,
                     "fits", estimate->fits, "crosses_hosts", estimate->crosses_hosts,
                     "weight_bytes", (json_int_t)estimate->weight_bytes, "kv_bytes",
                     (json_int_t)estimate->kv_bytes, "wire_bytes_per_token",
                     (json_int_t)estimate->wire_bytes);
}

static json_t *range_json(struct range range)
{
    return json_pack("{sIsI}", "begin", (json_int_t)range.begin, "end", (json_int_t)range.end);
}

static json_t *rank_json(const struct layout_plan *plan, uint32_t rank)
{
    const struct model_share *share = &plan->shares[rank];
    const struct totals totals = totals_of(plan, share);
    return json_pack("{sIsIsososososososIsI}", "rank", (json_int_t)rank, "stage",
                     (json_int_t)layout_stage_of(plan->advice.best.layout, rank), "layers",
                     range_json(share->layers), "heads", range_json(share->heads), "kv_heads",
                     range_json(model_shape_kv_heads(&plan->shape, share)), "hidden",
                     range_json(share->hidden), "mlp", range_json(share->mlp), "vocab",
                     range_json(share->vocab), "weight_bytes", (json_int_t)totals.weight_bytes,
                     "kv_bytes", (json_int_t)totals.kv_bytes);
}

/* Each of these two takes its arguments' references, and gives NULL if any is NULL. */
static json_t *with_item(json_t *list, json_t *item)
{
    if (json_array_append_new(list, item) == 0)
        return list;
    json_decref(list);
    return NULL;
}

static json_t *with_members(json_t *object, json_t *members)
{
    if (json_object_update_new(object, members) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static json_t *advice_json(const struct layout_plan *plan)
{
    if (!plan->fits)
        return json_null();
    json_t *ranks = json_array();
    for (uint32_t rank = 0; rank < layout_rank_count(plan->advice.best.layout); rank++)
        ranks = with_item(ranks, rank_json(plan, rank));
    return with_members(layout_json(&plan->advice.best),
                        json_pack("{sssoso}", "reason", plan->advice.reason, "command",
                                  json_of_text(plan->command), "ranks", ranks));
}

static json_t *experts_json(const struct model_shape *shape)
{
    const struct moe_shape *moe = &shape->moe;
    if (moe->expert_count == 0)
        return json_null();
    return json_pack("{sIsIsIsI}", "layers",
                     (json_int_t)(model_shape_expert_total(shape) / moe->expert_count), "per_layer",
                     (json_int_t)moe->expert_count, "per_token", (json_int_t)moe->top_k,
                     "bytes_each", (json_int_t)model_shape_expert_bytes(shape));
}

static json_t *pool_json(const struct pool_estimate *pool)
{
    if (pool->hosts == 0)
        return json_null();
    return json_pack("{sIsIsIsIsIsbsb}", "ep", (json_int_t)pool->hosts, "expert_replicas",
                     (json_int_t)pool->copies, "slots", (json_int_t)pool->slots, "host_bytes",
                     (json_int_t)pool->host_bytes, "wire_bytes_per_token",
                     (json_int_t)pool->wire_bytes, "experts_only", pool->apart,
                     "copies_share_a_machine", pool->huddled);
}

static json_t *mixture_json(const struct layout_plan *plan)
{
    return json_pack("{sIsIsIsoso}", "parameters", (json_int_t)plan->parameters.total,
                     "active_parameters", (json_int_t)plan->parameters.active, "latent_size",
                     (json_int_t)plan->whole.latent.kv_rank + plan->whole.latent.rope_dim,
                     "experts", experts_json(&plan->whole), "pool", pool_json(&plan->pool));
}

enum status plan_print_json(FILE *out, const struct layout_plan *plan, struct error *err)
{
    const struct layout_question *question = &plan->workers;
    const struct totals totals = totals_of_model(plan);
    json_t *layouts = json_array();
    for (uint32_t i = 0; i < plan->layout_count; i++)
        layouts = with_item(layouts, layout_json(&plan->layouts[i]));
    json_t *model = json_pack(
        "{sosssssssIsIsIsIsIsIsIsIsI}", "model", json_of_text(plan->model), "family", plan->family,
        "weight_type", plan->weight_type, "kv_type", kv_type_names[plan->whole.kv_type], "layers",
        (json_int_t)plan->shape.layer_count, "heads", (json_int_t)plan->shape.head_count,
        "kv_heads", (json_int_t)plan->shape.kv_head_count, "head_size",
        (json_int_t)plan->shape.head_dim, "context", (json_int_t)plan->context, "batch",
        (json_int_t)plan->batch, "weight_bytes", (json_int_t)totals.weight_bytes, "kv_bytes",
        (json_int_t)totals.kv_bytes, "kv_bytes_per_token", (json_int_t)totals.token_kv_bytes);
    json_t *rest = json_pack(
        "{sIsIsbsososo}", "workers", (json_int_t)question->worker_count, "workers_per_host",
        (json_int_t)question->workers_per_host, "gpu", question->gpu, "memory_bytes",
        question->memory_bytes > INT64_MAX ? json_null()
                                           : json_integer((json_int_t)question->memory_bytes),
        "layouts", layouts, "recommended", advice_json(plan));
    return json_print_line(with_members(with_members(model, mixture_json(plan)), rest), out, err);
}
