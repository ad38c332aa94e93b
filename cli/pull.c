/* pull.c: downloads or refreshes a model, and prints its path. */
#include <stdio.h>

#include "base/macros.h"
#include "cli/commands.h"
#include "cli/shared_options.h"
#include "net/hub.h"

enum status command_pull(struct invocation *call, struct error *err)
{
    struct hub_request request = {.files = HUB_FILES_ALL, .refresh = true};
    const char *target = NULL;
    const struct option_spec options[] = {
        MODEL_ARGUMENT(&request.model),
        {"to", "DIR", "also copy the model into this folder, as real files", .text = &target},
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));
    if (target != NULL && target[0] == '\0')
        return usage_error(call, err, "--to needs the name of a folder");

    struct path path;
    struct path copy;
    TRY(hub_resolve(&request, &path, err));
    if (target != NULL)
        TRY(hub_export(path.text, target, &copy, err));
    puts(target != NULL ? copy.text : path.text);
    return STATUS_OK;
}
