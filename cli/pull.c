/* pull.c: downloads or refreshes a model, and prints its folder. */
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

    struct path folder;
    TRY(hub_resolve(&request, &folder, err));
    if (target != NULL)
        TRY(hub_export(folder.text, target, err));
    puts(target != NULL ? target : folder.text);
    return STATUS_OK;
}
