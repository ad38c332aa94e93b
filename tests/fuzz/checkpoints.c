/* checkpoints.c: the targets that size a model from its config, and then pack its weights. */
#include "input.h"
#include "model/load/config_shape.h"
#include "model/load/model.h"
#include "model/load/parameter_count.h"
#include "sketch.h"
#include "targets.h"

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

static enum status try_model(const char *folder, const char *path, struct error *err)
{
    struct model_config config;
    TRY(model_config_read(path, &config, err));
    size_from_config(&config);
    /* With this limit, each pack removes the one before. */
    const struct model_options options = {.cache_dir = folder, .cache_limit_bytes = 1};
    struct model *model = NULL;
    TRY(model_open(path, &options, &model, err));
    model_close(model);
    return STATUS_OK;
}

enum status fuzz_safetensors(const char *folder, const uint8_t *data, size_t size,
                             struct error *err)
{
    struct input input = {(const char *)data, size};
    input_write(folder, "config.json", input_take_part(&input));
    struct bytes expanded = {0};
    if (sketch_expand(input, &expanded))
        input = (struct input){expanded.data, expanded.size};
    input_write(folder, "model.safetensors", input);
    bytes_free(&expanded);
    return try_model(folder, folder, err);
}

enum status fuzz_gguf(const char *folder, const uint8_t *data, size_t size, struct error *err)
{
    const struct path path = input_write_gguf(folder, (struct input){(const char *)data, size});
    return try_model(folder, path.text, err);
}
