/* hub_walk.c: lists the config, tokenizer and weight files, reading the index for shards. */
#include "net/hub_walk.h"

#include <string.h>

#include "base/json.h"
#include "base/macros.h"

#define CONFIG "config.json"
#define TOKENIZER "tokenizer.json"
#define WEIGHTS "model.safetensors"
#define INDEX "model.safetensors.index.json"
#define SHARD_SUFFIX ".safetensors"

enum {
    TEXT_NAME_COUNT = 5,
    MAX_INDEX_BYTES = 128 << 20,
    MAX_SHARDS = 4096,
    MAX_SHARD_NAME_BYTES = 255,
};

const char *const hub_fixed_names[] = {
    CONFIG,
    TOKENIZER,
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    WEIGHTS,
    INDEX,
    NULL,
};

const char *hub_first_name(enum hub_files files)
{
    return files == HUB_FILES_ALL ? CONFIG : TOKENIZER;
}

static enum status visit_needed(const struct hub_walk *walk, const char *name, struct error *err)
{
    bool present = false;
    TRY(walk->visit(walk->context, name, &present, err));
    if (!present)
        return error_set(err, STATUS_NOT_FOUND, "%s has no %s, which shoal needs", walk->model,
                         name);
    return STATUS_OK;
}

static bool is_shard_name(const json_t *value)
{
    const char *name = json_string_value(value);
    size_t length = json_string_length(value);
    return name != NULL && strlen(name) == length && length > strlen(SHARD_SUFFIX) &&
           length <= MAX_SHARD_NAME_BYTES && path_stays_inside(name) &&
           strcmp(name + length - strlen(SHARD_SUFFIX), SHARD_SUFFIX) == 0;
}

/* The names become the keys of shards, so that each appears once. */
static enum status collect_shards(const json_t *index, json_t *shards, struct error *err)
{
    json_t *weight_map = json_member(index, "weight_map");
    if (json_object_size(weight_map) == 0)
        return error_set(err, STATUS_INVALID, "\"weight_map\" is missing or empty");
    for (void *entry = json_object_iter(weight_map); entry != NULL;
         entry = json_object_iter_next(weight_map, entry)) {
        const json_t *shard = json_object_iter_value(entry);
        if (!is_shard_name(shard))
            return error_set(err, STATUS_INVALID,
                             "tensor %.200s is not in a " SHARD_SUFFIX
                             " file inside the model's folder",
                             json_object_iter_key(entry));
        if (json_object_set_new(shards, json_string_value(shard), json_null()) != 0)
            return error_no_memory(err);
        if (json_object_size(shards) > MAX_SHARDS)
            return error_set(err, STATUS_INVALID, "it lists more than %d shards", MAX_SHARDS);
    }
    return STATUS_OK;
}

static enum status visit_shards(const struct hub_walk *walk, const char *index_path,
                                struct error *err)
{
    json_t *index = NULL;
    TRY(json_read_file(index_path, MAX_INDEX_BYTES, &index, err));
    json_t *shards = json_object();
    enum status status = collect_shards(index, shards, err);
    json_decref(index);
    if (status != STATUS_OK)
        error_prefix(err, "%s", index_path);
    for (void *entry = json_object_iter(shards); entry != NULL && status == STATUS_OK;
         entry = json_object_iter_next(shards, entry))
        status = visit_needed(walk, json_object_iter_key(entry), err);
    json_decref(shards);
    return status;
}

static enum status visit_weights(const struct hub_walk *walk, struct error *err)
{
    struct path single;
    struct path index;
    TRY(path_join(&single, walk->folder, WEIGHTS, err));
    TRY(path_join(&index, walk->folder, INDEX, err));
    bool present = false;
    bool begun_in_shards = file_is_regular(index.text) && !file_is_regular(single.text);
    if (!begun_in_shards)
        TRY(walk->visit(walk->context, WEIGHTS, &present, err));
    if (present)
        return STATUS_OK;
    TRY(walk->visit(walk->context, INDEX, &present, err));
    if (!present)
        return error_set(err, STATUS_NOT_FOUND,
                         "%s has no safetensors weights (" WEIGHTS " or " INDEX
                         "); shoal does not read .bin, ONNX or GGUF files",
                         walk->model);
    return visit_shards(walk, index.text, err);
}

enum status hub_walk(const struct hub_walk *walk, struct error *err)
{
    for (size_t i = 0; i < TEXT_NAME_COUNT; i++) {
        const char *name = hub_fixed_names[i];
        bool present = false;
        if (strcmp(name, TOKENIZER) == 0 || strcmp(name, hub_first_name(walk->files)) == 0)
            TRY(visit_needed(walk, name, err));
        else
            TRY(walk->visit(walk->context, name, &present, err));
    }
    return walk->files == HUB_FILES_ALL ? visit_weights(walk, err) : STATUS_OK;
}
