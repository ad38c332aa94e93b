/* hub.c: tells a path from an id, and a repository of GGUF models from a transformers one. */
#include "net/hub.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/gguf_path.h"
#include "net/hub_listing.h"
#include "net/hub_resolution.h"

/* Listing a repository costs a request that not every mirror answers, so it comes first only where
 * something hints at GGUF. It must then: such repositories often have a stub of a config.json. */
static enum status resolve_id(struct hub_resolution *resolution, struct error *err)
{
    struct hub_repo *repo = &resolution->repo;
    TRY(hub_settings_read(&resolution->settings, err));
    TRY(hub_repo_open(repo, resolution->settings.cache.text, resolution->request->model, err));
    char commit[HUB_COMMIT_DIGITS + 1];
    const bool hinted = repo->tag[0] != '\0' || strcasestr(repo->id, "gguf") != NULL ||
                        hub_listing_is_cached(repo) || hub_repo_read_tag_ref(repo, commit);
    const bool refreshes = resolution->request->refresh && !resolution->settings.offline;
    bool is_gguf = false;
    if (hinted)
        TRY(hub_resolve_gguf(resolution, &is_gguf, err));
    if (is_gguf)
        return STATUS_OK;
    const enum status status = hub_resolve_folder(resolution, err);
    if (status != STATUS_NOT_FOUND || (hinted && !(refreshes && hub_listing_is_cached(repo))))
        return status;
    if (hinted)
        hub_listing_forget(repo); /* It may promise safetensors that are not there. */
    const struct error cause = *err;
    TRY(hub_resolve_gguf(resolution, &is_gguf, err));
    *err = cause;
    return is_gguf ? STATUS_OK : status;
}

bool hub_is_local(const char *model)
{
    return file_is_folder(model) || (file_is_regular(model) && gguf_path_is_model(model));
}

enum status hub_absolute_path(const char *model, struct path *out, struct error *err)
{
    const char *slash = strrchr(model, '/');
    const char *name = file_is_folder(model) ? "" : slash != NULL ? slash + 1 : model;
    struct path folder;
    TRY(path_format(&folder, err, "./%.*s", (int)(strlen(model) - strlen(name)), model));
    if (realpath(folder.text, out->text) == NULL)
        return error_errno(err, errno, "cannot find the absolute path of %s", model);
    return name[0] == '\0' ? STATUS_OK : path_join(out, out->text, name, err);
}

static enum status refuse_paths(const char *model, struct error *err)
{
    if (file_is_regular(model))
        return error_set(err, STATUS_INVALID,
                         "%s is a file, but not GGUF; give the folder that holds the model", model);
    const bool is_path = model[0] == '/' || model[0] == '.' || model[0] == '~';
    if (gguf_path_is_model(model) && (is_path || strchr(model, ':') == NULL))
        return error_set(err, STATUS_NOT_FOUND, "there is no file %s that this user can open%s",
                         model, is_path ? "" : "; for one on the hub give OWNER/NAME:FILE");
    if (is_path)
        return error_set(err, STATUS_NOT_FOUND, "there is no folder %s that this user can open",
                         model);
    return STATUS_OK;
}

enum status hub_resolve(const struct hub_request *request, struct path *path, struct error *err)
{
    if (hub_is_local(request->model))
        return path_format(path, err, "%s", request->model);
    TRY(refuse_paths(request->model, err));
    struct hub_resolution resolution = {.request = request};
    enum status status = resolve_id(&resolution, err);
    hub_http_destroy(resolution.http);
    TRY(status);
    *path = resolution.result;
    if (request->commit != NULL)
        memcpy(request->commit, resolution.repo.commit, sizeof resolution.repo.commit);
    return STATUS_OK;
}
