/* model_source.c: finds a model's small files, pins them, and describes the version. */
#include "coordinator/control/model_source.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/random.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "coordinator/control/model_weighing.h"
#include "engine/engine.h"
#include "model/load/text_digest.h"
#include "model/quantise/recipe.h"
#include "net/expert_record.h"
#include "net/hub.h"

_Static_assert((int)RECORD_WORD_BYTES > (int)HUB_COMMIT_DIGITS, "a revision holds a commit");

static bool is_given(const char *text)
{
    return text != NULL && text[0] != '\0';
}

static enum status copy_text(char *out, size_t capacity, const char *text, const char *what,
                             struct error *err)
{
    size_t length = strlen(text);
    bool plain = length < capacity && utf8_validate(text, length, NULL);
    for (size_t i = 0; plain && i < length; i++)
        plain = (unsigned char)text[i] >= ' ' && text[i] != '\x7f';
    if (!plain)
        return error_set(err, STATUS_INVALID,
                         "%s must be UTF-8 text of at most %zu bytes, with no control character",
                         what, capacity - 1);
    memcpy(out, text, length + 1);
    return STATUS_OK;
}

static enum status prepare_options(struct model_version *version, const struct model_spec *spec,
                                   struct error *err)
{
    if (is_given(spec->quant)) {
        enum recipe recipe = RECIPE_F32;
        TRY(recipe_parse(spec->quant, &recipe, err));
        snprintf(version->quant, sizeof version->quant, "%s", recipe_names[recipe]);
    }
    enum kv_type kv_type = KV_F16;
    if (is_given(spec->kv_type) && !kv_type_parse(spec->kv_type, &kv_type))
        return error_set(err, STATUS_INVALID, "--kv-type must be " KV_TYPE_LIST ", not '%.64s'",
                         spec->kv_type);
    snprintf(version->kv_type, sizeof version->kv_type, "%s", kv_type_names[kv_type]);
    if (spec->max_context == 1)
        return error_set(err, STATUS_INVALID, "--max-context must be at least 2");
    version->max_context = spec->max_context;
    return STATUS_OK;
}

static enum status prepare_layout(struct model_wish *wish, const struct model_spec *spec,
                                  struct error *err)
{
    uint64_t ranks = (uint64_t)MAX_OF(spec->tp, 1) * MAX_OF(spec->pp, 1);
    if (ranks > GROUP_MAX_RANKS)
        return error_set(err, STATUS_INVALID,
                         "--tp times --pp is %" PRIu64 ", but a replica spans at most %d workers; "
                         "lower them",
                         ranks, GROUP_MAX_RANKS);
    wish->tp = spec->auto_layout ? 0 : MAX_OF(spec->tp, 1);
    wish->pp = spec->auto_layout ? spec->pp : MAX_OF(spec->pp, 1);
    return STATUS_OK;
}

static enum status prepare_pool(struct pool_spec *pool, const struct model_spec *spec,
                                struct error *err)
{
    const uint32_t copies = MAX_OF(spec->expert_replicas, 1);
    if (spec->ep > POOL_MAX_HOSTS)
        return error_set(err, STATUS_INVALID, "--ep must be at most %d", POOL_MAX_HOSTS);
    if (copies > POOL_MAX_REPLICAS)
        return error_set(err, STATUS_INVALID, "--expert-replicas must be at most %d",
                         POOL_MAX_REPLICAS);
    if (copies > MAX_OF(spec->ep, 1))
        return error_set(err, STATUS_INVALID,
                         "--expert-replicas is %u, but each copy needs a host of its own; raise "
                         "--ep to at least %u",
                         copies, copies);
    if (spec->ep < 2 && spec->expert_relay)
        return error_set(err, STATUS_INVALID,
                         "--expert-dispatch relay needs expert hosts; give --ep 2 or more");
    if (spec->ep >= 2) {
        pool->hosts = spec->ep;
        pool->copies = copies;
        pool->relay = spec->expert_relay;
    }
    return STATUS_OK;
}

static void assume_hub_id(struct model_version *version, const char *model)
{
    const struct hub_name name = hub_name_split(model);
    snprintf(version->source, sizeof version->source, "%.*s%.*s", name.id_bytes, model,
             name.tag_bytes, name.tag);
    struct sha256 hash;
    uint8_t digest[SHA256_BYTES];
    sha256_init(&hash);
    sha256_update(&hash, name.revision, (size_t)name.revision_bytes);
    sha256_final(&hash, digest);
    hex_encode(digest, SOURCE_STAMP_CONTENT_DIGITS / 2, version->source_stamp);
}

enum status model_order_prepare(struct model_order *order, const struct model_spec *spec,
                                struct error *err)
{
    *order = (struct model_order){.follow_branch = true, .try_tokenizer = true};
    struct model_wish *wish = &order->wish;
    if (!is_given(spec->model))
        return error_set(err, STATUS_INVALID,
                         "give a model: a Hugging Face id, a folder or a GGUF file");
    TRY(copy_text(order->model, sizeof order->model, spec->model, "MODEL", err));
    TRY(copy_text(wish->name, sizeof wish->name, is_given(spec->name) ? spec->name : spec->model,
                  "the model's name", err));
    if (spec->replicas > CLUSTER_MAX_WORKERS)
        return error_set(err, STATUS_INVALID, "--replicas must be at most %d", CLUSTER_MAX_WORKERS);
    wish->replicas = spec->replicas;
    if (is_given(spec->selector))
        TRY(selector_parse(spec->selector, &wish->selector, err));
    TRY(prepare_layout(wish, spec, err));
    TRY(prepare_pool(&wish->version.pool, spec, err));
    assume_hub_id(&wish->version, order->model);
    return prepare_options(&wish->version, spec, err);
}

/* Links in an absolute path stay, since they may lead elsewhere on another host. */
static enum status name_folder(struct model_version *version, const char *folder, struct error *err)
{
    struct path absolute;
    if (folder[0] == '/')
        TRY(path_format(&absolute, err, "%s", folder));
    else
        TRY(hub_absolute_path(folder, &absolute, err));
    for (size_t end = strlen(absolute.text); end > 1 && absolute.text[end - 1] == '/'; end--)
        absolute.text[end - 1] = '\0';
    return copy_text(version->source, sizeof version->source, absolute.text, "the model's path",
                     err);
}

static enum status draw_id(struct model_version *version, struct error *err)
{
    uint8_t random[VERSION_ID_BYTES / 2];
    if (getrandom(random, sizeof random, 0) != (ssize_t)sizeof random)
        return error_errno(err, errno, "cannot draw a version's id");
    hex_encode(random, sizeof random, version->id);
    return STATUS_OK;
}

static enum status try_tokenizer(const char *folder, struct error *err)
{
    struct tokenizer *tokenizer = NULL;
    TRY(tokenizer_load(folder, &tokenizer, err));
    tokenizer_destroy(tokenizer);
    return STATUS_OK;
}

enum status model_order_resolve(struct model_order *order, const atomic_bool *cancel,
                                struct error *err)
{
    struct model_version *version = &order->wish.version;
    struct hub_request request = {
        .model = order->model,
        .files = HUB_FILES_TEXT,
        .refresh = order->follow_branch,
        .cancel = cancel,
        .commit = version->revision,
    };
    struct path folder;
    struct model_config config;
    TRY(hub_resolve(&request, &folder, err));
    TRY(model_config_read(folder.text, &config, err));
    if (version->pool.hosts != 0 && config.description.moe.gating.expert_count == 0)
        return error_set(err, STATUS_INVALID,
                         "--ep is %u, but %.200s is a dense model and has no experts; split it "
                         "with --tp or --pp instead",
                         version->pool.hosts, order->model);
    kv_type_parse(version->kv_type, &config.description.kv_type);
    version->model_context = config.description.max_context;
    version->kv_block_bytes = engine_block_bytes(&config.description);
    if (version->max_context > version->model_context)
        return error_set(err, STATUS_INVALID,
                         "--max-context is %u, but the model's context is %u tokens; lower it",
                         version->max_context, version->model_context);
    if (strcmp(folder.text, order->model) == 0) {
        TRY(name_folder(version, folder.text, err));
        TRY(model_weigh_folder(folder.text, &config, version, err));
    } else {
        TRY(model_weigh_config(&config, version, err));
    }
    TRY(text_digest_compute(folder.text, version->text_digest, err));
    if (order->try_tokenizer)
        TRY(try_tokenizer(folder.text, err));
    return draw_id(version, err);
}

enum status model_source_load_text(const struct model_version *version, const atomic_bool *cancel,
                                   struct model_text **out, struct error *err)
{
    struct path model;
    struct path folder;
    TRY(path_format(&model, err, "%s%s%s", version->source, version->revision[0] != '\0' ? "@" : "",
                    version->revision));
    struct hub_request request = {.model = model.text,
                                  .files = HUB_FILES_TEXT,
                                  .cancel = cancel,
                                  .text_digest = version->text_digest};
    TRY(hub_resolve(&request, &folder, err));
    struct model_text *text = NULL;
    TRY(model_text_load(folder.text, &text, err));
    /* Afterwards, so that a file that was replaced during the load is caught. */
    enum status status = text_digest_check(folder.text, version->text_digest, err);
    if (status != STATUS_OK) {
        model_text_release(text);
        return status;
    }
    *out = text;
    return STATUS_OK;
}
