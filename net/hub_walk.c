/* hub_walk.c: lists the config, tokenizer and weight files, reading the index for shards. */
#include "net/hub_walk.h"

#include <string.h>

#include "model/load/shard_index.h"
#include "model/load/weights_name.h"

#define CONFIG "config.json"
#define TOKENIZER "tokenizer.json"

enum {
    CONFIG_NAME_COUNT = 3,
    TEXT_NAME_COUNT = 7,
};

const char *const hub_fixed_names[] = {
    CONFIG,
    "quantize_config.json",
    "quant_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    SINGLE_WEIGHTS_NAME,
    SHARD_INDEX_NAME,
    NULL,
};

const char *hub_first_name(enum hub_files files)
{
    return files == HUB_FILES_TEXT ? TOKENIZER : CONFIG;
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

static enum status visit_shards(const struct hub_walk *walk, struct error *err)
{
    struct shard_index index;
    TRY(shard_index_read(walk->folder, &index, err));
    enum status status = STATUS_OK;
    for (uint32_t i = 0; i < index.shard_count && status == STATUS_OK; i++)
        status = visit_needed(walk, index.shards[i], err);
    shard_index_free(&index);
    return status;
}

static enum status visit_otherwise_named(const struct hub_walk *walk, struct error *err)
{
    struct path name;
    bool found = false;
    if (weights_name_from_settings(walk->folder, &name))
        TRY(walk->visit(walk->context, name.text, &found, err));
    if (found)
        return STATUS_OK;
    if (walk->find_only_weights != NULL)
        TRY(walk->find_only_weights(walk->context, &name, &found, err));
    else
        found = weights_name_from_folder(walk->folder, &name);
    if (!found)
        return error_set(err, STATUS_NOT_FOUND,
                         "%s has no safetensors weights (" SINGLE_WEIGHTS_NAME ", " SHARD_INDEX_NAME
                         ", or just one other such file); shoal does not read .bin or ONNX files",
                         walk->model);
    return visit_needed(walk, name.text, err);
}

static enum status visit_weights(const struct hub_walk *walk, struct error *err)
{
    struct path single;
    struct path index;
    TRY(path_join(&single, walk->folder, SINGLE_WEIGHTS_NAME, err));
    TRY(path_join(&index, walk->folder, SHARD_INDEX_NAME, err));
    bool present = false;
    bool begun_in_shards = file_is_regular(index.text) && !file_is_regular(single.text);
    if (!begun_in_shards)
        TRY(walk->visit(walk->context, SINGLE_WEIGHTS_NAME, &present, err));
    if (present)
        return STATUS_OK;
    TRY(walk->visit(walk->context, SHARD_INDEX_NAME, &present, err));
    return present ? visit_shards(walk, err) : visit_otherwise_named(walk, err);
}

enum status hub_walk(const struct hub_walk *walk, struct error *err)
{
    const size_t count = walk->files == HUB_FILES_CONFIG ? CONFIG_NAME_COUNT : TEXT_NAME_COUNT;
    for (size_t i = 0; i < count; i++) {
        const char *name = hub_fixed_names[i];
        bool present = false;
        if (strcmp(name, TOKENIZER) == 0 || strcmp(name, hub_first_name(walk->files)) == 0)
            TRY(visit_needed(walk, name, err));
        else
            TRY(walk->visit(walk->context, name, &present, err));
    }
    return walk->files == HUB_FILES_ALL ? visit_weights(walk, err) : STATUS_OK;
}
