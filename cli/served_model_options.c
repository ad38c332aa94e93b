/* served_model_options.c: checks what the table of options cannot. */
#include "cli/served_model_options.h"

#include <string.h>

#include "base/utf8.h"

const char *const expert_dispatch_choices[] = {"direct", "relay", NULL};

enum status served_model_options_resolve(struct invocation *call,
                                         struct served_model_options *options, struct error *err)
{
    if (options->name == NULL)
        options->name = options->model;
    size_t name_bytes = strlen(options->name);
    if (name_bytes == 0 || name_bytes >= MODEL_NAME_BYTES ||
        !utf8_validate(options->name, name_bytes, NULL))
        return usage_error(
            call, err,
            "the model's name, from --name or MODEL, must be 1 to %d bytes of UTF-8 text",
            MODEL_NAME_BYTES - 1);
    TRY(layout_options_check(call, &options->parallel, err));
    TRY(pool_options_check(call, &options->pool, err));
    if (options->relay && options->pool.ep < 2)
        return usage_error(call, err,
                           "--expert-dispatch relay needs expert hosts; give --ep 2 or more");
    if (options->selector == NULL)
        options->selector = "";
    struct selector selector;
    if (options->selector[0] == '\0')
        return STATUS_OK;
    return blame_option(call, "--selector", selector_parse(options->selector, &selector, err), err);
}

const char *served_model_quant(const struct served_model_options *options)
{
    return options->quantise ? recipe_names[options->recipe] : "";
}

struct model_spec served_model_spec(const struct served_model_options *options)
{
    return (struct model_spec){
        .model = options->model,
        .name = options->name,
        .quant = served_model_quant(options),
        .kv_type = kv_type_names[options->kv_type],
        .max_context = options->max_context,
        .replicas = options->replicas,
        .selector = options->selector,
        .tp = options->parallel.tp,
        .pp = options->parallel.pp,
        .auto_layout = options->parallel.automatic,
        .ep = options->pool.ep,
        .expert_replicas = options->pool.copies,
        .expert_relay = options->relay != 0,
    };
}
