/* version_files.c: the small files come first, so that the wrong model is refused before its
 * weights move. */
#include "worker/version_files.h"

#include <stdio.h>
#include <string.h>

#include "base/progress.h"
#include "model/load/text_digest.h"
#include "net/hub.h"

static enum status read_options(const struct model_version *version, struct model_options *options,
                                struct error *err)
{
    options->quantise = version->quant[0] != '\0';
    if (options->quantise && recipe_parse(version->quant, &options->quant.recipe, err) != STATUS_OK)
        return error_set(err, STATUS_UNSUPPORTED,
                         "this worker does not know --quant %s; upgrade it", version->quant);
    if (!kv_type_parse(version->kv_type, &options->kv_type))
        return error_set(err, STATUS_UNSUPPORTED,
                         "this worker does not know --kv-type %s; upgrade it", version->kv_type);
    return STATUS_OK;
}

static enum status find(const struct model_version *version, enum hub_files files,
                        const atomic_bool *cancel, struct path *folder, struct error *err)
{
    bool pinned = version->revision[0] != '\0';
    char name[sizeof version->source + sizeof version->revision];
    (void)snprintf(name, sizeof name, "%s%s%s", version->source, pinned ? "@" : "",
                   version->revision);
    struct hub_request request = {
        .model = name, .files = files, .cancel = cancel, .text_digest = version->text_digest};
    enum status status = hub_resolve(&request, folder, err);
    if (status == STATUS_NOT_FOUND && name[0] == '/') {
        struct error cause = *err;
        error_record(err, status,
                     "%s; a model's folder or file must be at the same path on every worker",
                     cause.message);
    }
    return status;
}

enum status version_files_find(const struct model_version *version, struct model_options *options,
                               struct path *folder, struct error *err)
{
    TRY(read_options(version, options, err));
    TRY(find(version, HUB_FILES_TEXT, options->cancel, folder, err));
    TRY(text_digest_check(folder->text, version->text_digest, err));
    progress_mention("finding the weights");
    const struct path checked = *folder;
    TRY(find(version, HUB_FILES_ALL, options->cancel, folder, err));
    /* The headers of a GGUF model come apart from its files, and without the hub's checksum. */
    if (strcmp(checked.text, folder->text) != 0)
        return text_digest_check(folder->text, version->text_digest, err);
    return STATUS_OK;
}
