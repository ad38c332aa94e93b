/* checkpoints.c: the targets that size a model from its config, and then pack its weights. */
#include "base/macros.h"
#include "input.h"
#include "model/load/config_shape.h"
#include "model/load/model.h"
#include "model/load/parameter_count.h"
#include "sketch.h"
#include "targets.h"

#define PADDING_UNIT_BYTES (16 * KIB)

/* As `model add` and `plan` do, which go by the config alone. */
static void size_from_config(const struct model_config *config)
{
    struct model_shape shape;
    struct parameter_count count;
    struct error err;
    (void)model_config_parameters(config, &count, &err);
    if (model_config_shape(config, "", &shape, &err) != STATUS_OK)
        return;
    const struct model_share whole = model_shape_whole(&shape);
    assert(model_shape_weight_bytes(&shape, &whole) > 0);
}

static bool try_model(const char *folder, const char *path)
{
    struct model_config config;
    struct error err;
    if (model_config_read(path, &config, &err) != STATUS_OK)
        return false;
    size_from_config(&config);
    /* With this limit, each pack removes the one before. */
    const struct model_options options = {.cache_dir = folder, .cache_limit_bytes = 1};
    struct model *model = NULL;
    if (model_open(path, &options, &model, &err) != STATUS_OK)
        return false;
    model_close(model);
    return true;
}

bool fuzz_safetensors(const char *folder, const uint8_t *data, size_t size)
{
    struct input input = {(const char *)data, size};
    input_write(folder, "config.json", input_take_part(&input), 0);
    struct bytes expanded = {0};
    if (sketch_expand(input, &expanded))
        input = (struct input){expanded.data, expanded.size};
    input_write(folder, "model.safetensors", input, 0);
    bytes_free(&expanded);
    return try_model(folder, folder);
}

bool fuzz_gguf(const char *folder, const uint8_t *data, size_t size)
{
    if (size == 0)
        return false;
    const struct input input = {(const char *)data + 1, size - 1};
    const struct path path = input_write(folder, "model.gguf", input, data[0] * PADDING_UNIT_BYTES);
    return try_model(folder, path.text);
}
