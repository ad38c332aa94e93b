/* hub.c: chooses between a folder, the cache and the network. */
#include "net/hub.h"

#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "net/hub_blob.h"
#include "net/hub_walk.h"

enum {
    ATTEMPTS = 5,
    ATTEMPTS_WITH_FALLBACK = 2,
};

struct resolution {
    const struct hub_request *request;
    struct hub_settings settings;
    struct hub_repo repo;
    struct hub_http *http;
    uint32_t attempts;
    bool usable;   /* The cached snapshot has every file that serving cannot do without. */
    bool doubtful; /* It lacks an optional file, and nobody has asked whether the hub has it. */
};

static enum status walk_snapshot(struct resolution *resolution,
                                 enum status (*visit)(void *, const char *, bool *, struct error *),
                                 struct error *err)
{
    struct hub_walk walk = {resolution->request->model, resolution->repo.snapshot.text,
                            resolution->request->files, visit, resolution};
    return hub_walk(&walk, err);
}

static enum status visit_cached(void *context, const char *name, bool *present, struct error *err)
{
    (void)err;
    struct resolution *resolution = context;
    *present = hub_repo_has(&resolution->repo, name);
    if (!*present && !hub_repo_lacks(&resolution->repo, name))
        resolution->doubtful = true;
    return STATUS_OK;
}

static enum status visit_remote(void *context, const char *name, bool *present, struct error *err)
{
    struct resolution *resolution = context;
    const struct hub_repo *repo = &resolution->repo;
    *present = hub_repo_has(repo, name);
    if (*present && !resolution->request->refresh)
        return STATUS_OK;
    struct hub_query query = {.id = repo->id, .revision = repo->commit, .name = name};
    struct hub_file file;
    TRY(hub_remote_describe(resolution->http, &query, resolution->attempts, &file, err));
    if (!file.exists)
        return *present ? STATUS_OK : hub_repo_mark_lacking(repo, name, err);
    *present = true;
    return hub_blob_fetch(resolution->http, repo, &file, err);
}

/* Every later request names this commit, so a push in mid-download cannot mix two versions. */
static enum status pin_revision(struct resolution *resolution, const char *revision,
                                struct error *err)
{
    struct hub_repo *repo = &resolution->repo;
    TRY(hub_http_create(&resolution->settings, resolution->request->cancel, &resolution->http,
                        err));
    struct hub_query query = {repo->id, revision,
                              .name = hub_first_name(resolution->request->files)};
    struct hub_file file;
    TRY(hub_remote_describe(resolution->http, &query, resolution->attempts, &file, err));
    if (!file.exists)
        return error_set(err, STATUS_NOT_FOUND,
                         "%s is not a folder here, and %s has no %s for it at '%s'; check the "
                         "spelling, and that the model is in the transformers (safetensors) format",
                         repo->id, hub_http_origin(resolution->http), query.name, revision);
    if (hub_is_hex(revision, HUB_COMMIT_DIGITS) && strcmp(revision, file.commit) != 0)
        return error_set(err, STATUS_PRECONDITION, "%s offered commit %s in place of %s",
                         hub_http_origin(resolution->http), file.commit, revision);
    return hub_repo_pin(repo, file.commit, err);
}

/* Asks for the optional files that another program's download left out. */
static enum status complete_snapshot(struct resolution *resolution, struct error *err)
{
    resolution->attempts = 1;
    enum status status = pin_revision(resolution, resolution->repo.commit, err);
    if (status == STATUS_OK)
        status = walk_snapshot(resolution, visit_remote, err);
    if (status == STATUS_OK || status == STATUS_CANCELLED)
        return status;
    log_warn("using the cached %s as it is: %s", resolution->repo.id, err->message);
    return STATUS_OK;
}

static enum status download_snapshot(struct resolution *resolution, struct error *err)
{
    struct hub_repo *repo = &resolution->repo;
    resolution->attempts = resolution->usable ? ATTEMPTS_WITH_FALLBACK : ATTEMPTS;
    enum status status = pin_revision(resolution, repo->revision, err);
    if (status == STATUS_UNAVAILABLE && resolution->usable) {
        log_warn("using the cached %s, which may be out of date: %s", repo->id, err->message);
        return STATUS_OK;
    }
    if (status == STATUS_UNAVAILABLE)
        return error_prefix(err, "%s is not in the cache, and the hub is unreachable", repo->id);
    TRY(status);
    resolution->attempts = ATTEMPTS;
    TRY(walk_snapshot(resolution, visit_remote, err));
    /* Last, so that the old snapshot serves until the new one is whole. */
    return hub_repo_write_ref(repo, err);
}

static enum status resolve_id(struct resolution *resolution, struct error *err)
{
    const struct hub_request *request = resolution->request;
    TRY(hub_settings_read(&resolution->settings, err));
    TRY(hub_repo_open(&resolution->repo, resolution->settings.cache.text, request->model, err));
    bool known = resolution->repo.commit[0] != '\0';
    resolution->usable = known && walk_snapshot(resolution, visit_cached, err) == STATUS_OK;

    if (resolution->settings.offline && !resolution->usable)
        return error_set(err, STATUS_NOT_FOUND,
                         "%s is %s the cache %s, and HF_HUB_OFFLINE forbids downloading it",
                         request->model, known ? "only partly in" : "not in",
                         resolution->settings.cache.text);
    if (resolution->settings.offline)
        return STATUS_OK;
    if (request->refresh || !resolution->usable)
        return download_snapshot(resolution, err);
    return resolution->doubtful ? complete_snapshot(resolution, err) : STATUS_OK;
}

static enum status refuse_paths(const char *model, struct error *err)
{
    const char *extension = strrchr(model, '.');
    if (extension != NULL && strcasecmp(extension, ".gguf") == 0)
        return error_set(err, STATUS_UNSUPPORTED,
                         "%s: shoal does not read GGUF files yet; give a Hugging Face id, or a "
                         "folder of safetensors",
                         model);
    if (file_is_regular(model))
        return error_set(err, STATUS_INVALID, "%s is a file; give the folder that holds the model",
                         model);
    if (model[0] == '/' || model[0] == '.' || model[0] == '~')
        return error_set(err, STATUS_NOT_FOUND, "there is no folder %s that this user can open",
                         model);
    return STATUS_OK;
}

enum status hub_resolve(const struct hub_request *request, struct path *folder, struct error *err)
{
    if (file_is_folder(request->model))
        return path_format(folder, err, "%s", request->model);
    TRY(refuse_paths(request->model, err));
    struct resolution resolution = {.request = request};
    enum status status = resolve_id(&resolution, err);
    hub_http_destroy(resolution.http);
    if (status == STATUS_OK)
        *folder = resolution.repo.snapshot;
    return status;
}
