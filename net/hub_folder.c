/* hub_folder.c: resolves an id to a snapshot of config, tokenizer and safetensors files. */
#include "base/gguf_path.h"
#include "base/log.h"
#include "net/hub_blob.h"
#include "net/hub_listing.h"
#include "net/hub_resolution.h"
#include "net/hub_walk.h"

struct snapshot {
    struct hub_resolution *resolution;
    struct hub_repo *repo;
    enum hub_files files;
    uint32_t attempts;
    bool usable;   /* The cached one has every file that serving cannot do without. */
    bool doubtful; /* It lacks an optional file, and nobody has asked whether the hub has it. */
};

static enum status visit_cached(void *context, const char *name, bool *present, struct error *err)
{
    (void)err;
    struct snapshot *snapshot = context;
    *present = hub_repo_has(snapshot->repo, name);
    if (!*present && !hub_repo_lacks(snapshot->repo, name))
        snapshot->doubtful = true;
    return STATUS_OK;
}

static enum status visit_remote(void *context, const char *name, bool *present, struct error *err)
{
    struct snapshot *snapshot = context;
    const struct hub_repo *repo = snapshot->repo;
    *present = hub_repo_has(repo, name);
    if (*present && !snapshot->resolution->request->refresh)
        return STATUS_OK;
    struct hub_query query = {.id = repo->id, .revision = repo->commit, .name = name};
    struct hub_file file;
    TRY(hub_remote_describe(snapshot->resolution->http, &query, snapshot->attempts, &file, err));
    if (!file.exists)
        return *present ? STATUS_OK : hub_repo_mark_lacking(repo, name, err);
    *present = true;
    return hub_blob_fetch(snapshot->resolution->http, repo, &file, err);
}

static enum status find_only_listed(void *context, struct path *name, bool *found,
                                    struct error *err)
{
    struct snapshot *snapshot = context;
    struct hub_repo *repo = snapshot->repo;
    struct hub_listing listing = {0};
    enum status status = hub_listing_fetch(snapshot->resolution->http, repo, repo->commit,
                                           snapshot->attempts, &listing, err);
    /* A mirror need not list files. */
    if (status != STATUS_OK && status != STATUS_UNAVAILABLE && status != STATUS_CANCELLED)
        status = hub_listing_read(repo, &listing, err);
    const char *only = status == STATUS_OK ? hub_listing_only_safetensors(&listing) : NULL;
    *found = only != NULL;
    if (*found)
        status = path_format(name, err, "%s", only);
    hub_listing_free(&listing);
    return status;
}

static enum status walk_cached(struct snapshot *snapshot, struct error *err)
{
    struct hub_walk walk = {snapshot->resolution->request->model, snapshot->repo->snapshot.text,
                            snapshot->files, visit_cached, .context = snapshot};
    return hub_walk(&walk, err);
}

static enum status walk_remote(struct snapshot *snapshot, struct error *err)
{
    struct hub_walk walk = {snapshot->resolution->request->model,
                            snapshot->repo->snapshot.text,
                            snapshot->files,
                            visit_remote,
                            snapshot,
                            find_only_listed};
    return hub_walk(&walk, err);
}

/* Every later request names this commit, so a push in mid-download cannot mix two versions. */
static enum status pin_revision(struct snapshot *snapshot, const char *revision, struct error *err)
{
    struct hub_repo *repo = snapshot->repo;
    TRY(hub_resolution_connect(snapshot->resolution, err));
    struct hub_query query = {repo->id, revision, .name = hub_first_name(snapshot->files)};
    struct hub_file file;
    TRY(hub_remote_describe(snapshot->resolution->http, &query, snapshot->attempts, &file, err));
    if (!file.exists)
        return error_set(err, STATUS_NOT_FOUND,
                         "%s is not a folder here, and %s has no %s for it at '%s'; check the "
                         "spelling, and that the model is in the safetensors or GGUF format",
                         repo->id, hub_http_origin(snapshot->resolution->http), query.name,
                         revision);
    TRY(hub_remote_check_commit(snapshot->resolution->http, revision, file.commit, err));
    return hub_repo_pin(repo, file.commit, err);
}

/* Asks for the optional files that another program's download left out. */
static enum status complete_snapshot(struct snapshot *snapshot, struct error *err)
{
    snapshot->attempts = 1;
    enum status status = pin_revision(snapshot, snapshot->repo->commit, err);
    if (status == STATUS_OK)
        status = walk_remote(snapshot, err);
    if (status == STATUS_OK || status == STATUS_CANCELLED)
        return status;
    log_warn("using the cached %s as it is: %s", snapshot->repo->id, err->message);
    return STATUS_OK;
}

static enum status download_snapshot(struct snapshot *snapshot, struct error *err)
{
    struct hub_repo *repo = snapshot->repo;
    snapshot->attempts = snapshot->usable ? HUB_ATTEMPTS_WITH_FALLBACK : HUB_ATTEMPTS;
    enum status status = pin_revision(snapshot, repo->revision, err);
    if (status == STATUS_UNAVAILABLE)
        return hub_resolution_fall_back(snapshot->resolution, snapshot->usable, err);
    TRY(status);
    snapshot->attempts = HUB_ATTEMPTS;
    TRY(walk_remote(snapshot, err));
    /* Last, so that the old snapshot serves until the new one is whole. */
    return hub_repo_write_ref(repo, err);
}

static enum status find_snapshot(struct snapshot *snapshot, struct error *err)
{
    const struct hub_resolution *resolution = snapshot->resolution;
    const bool known = snapshot->repo->commit[0] != '\0';
    /* Beside a GGUF file of the same repository, a lone config.json would be passed over. */
    if (known && snapshot->files == HUB_FILES_CONFIG &&
        gguf_path_is_model(snapshot->repo->snapshot.text))
        snapshot->files = HUB_FILES_TEXT;
    snapshot->usable = known && walk_cached(snapshot, err) == STATUS_OK;
    if (resolution->settings.offline)
        return snapshot->usable ? STATUS_OK : hub_resolution_refuse_offline(resolution, err);
    if (resolution->request->refresh || !snapshot->usable)
        return download_snapshot(snapshot, err);
    return snapshot->doubtful ? complete_snapshot(snapshot, err) : STATUS_OK;
}

enum status hub_resolve_folder(struct hub_resolution *resolution, struct error *err)
{
    struct snapshot snapshot = {resolution, &resolution->repo, .files = resolution->request->files};
    TRY(find_snapshot(&snapshot, err));
    resolution->result = resolution->repo.snapshot;
    return STATUS_OK;
}
