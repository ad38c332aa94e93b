/* hub_gguf.c: resolves an id to one GGUF model: its files, or only their headers. */
#include "base/gguf_path.h"
#include "base/log.h"
#include "net/hub_blob.h"
#include "net/hub_header.h"
#include "net/hub_resolution.h"
#include "net/hub_tag.h"

static bool has_all_parts(const char *first)
{
    struct gguf_name name;
    (void)gguf_name_parse(first, &name);
    for (uint32_t part = 1; part <= name.part_count; part++) {
        struct path path;
        struct error ignored;
        if (gguf_part_path(first, part, &path, &ignored) != STATUS_OK ||
            !file_is_regular(path.text))
            return false;
    }
    return true;
}

static bool wants_weights(const struct hub_resolution *resolution)
{
    return resolution->request->files == HUB_FILES_ALL;
}

static bool find_whole(struct hub_resolution *resolution, const char *first)
{
    struct error ignored;
    return path_join(&resolution->result, resolution->repo.snapshot.text, first, &ignored) ==
               STATUS_OK &&
           has_all_parts(resolution->result.text);
}

/* Sets the result, if the cache has enough for the request. */
static bool find_cached(struct hub_resolution *resolution, const char *first)
{
    struct error ignored;
    if (find_whole(resolution, first))
        return true;
    return !wants_weights(resolution) &&
           hub_header_path(&resolution->repo, first, &resolution->result, &ignored) == STATUS_OK &&
           has_all_parts(resolution->result.text);
}

static enum status fetch_part(struct hub_resolution *resolution, const char *name,
                              struct error *err)
{
    const struct hub_repo *repo = &resolution->repo;
    struct path kept;
    TRY(wants_weights(resolution) ? path_join(&kept, repo->snapshot.text, name, err)
                                  : hub_header_path(repo, name, &kept, err));
    if (file_is_regular(kept.text) && !resolution->request->refresh)
        return STATUS_OK;
    const struct hub_query query = {.id = repo->id, .revision = repo->commit, .name = name};
    struct hub_file file;
    TRY(hub_remote_describe(resolution->http, &query, HUB_ATTEMPTS, &file, err));
    if (!file.exists)
        return error_set(err, STATUS_NOT_FOUND, "%s lists %s of %s, but does not serve it",
                         hub_http_origin(resolution->http), name, repo->id);
    if (wants_weights(resolution))
        return hub_blob_fetch(resolution->http, repo, &file, err);
    return hub_header_fetch(resolution->http, repo, &file, HUB_ATTEMPTS, err);
}

static enum status fetch_model(struct hub_resolution *resolution, const struct hub_listing *listing,
                               struct error *err)
{
    const struct hub_repo *repo = &resolution->repo;
    const char *first = NULL;
    TRY(hub_tag_choose(repo, listing, &first, err));
    if (repo->tag[0] == '\0')
        log_info("%s holds GGUF models; using %s", repo->id, first);
    struct gguf_name name;
    (void)gguf_name_parse(first, &name);
    const bool fetches = wants_weights(resolution) || !find_whole(resolution, first);
    for (uint32_t part = 1; fetches && part <= name.part_count; part++) {
        struct path part_name;
        TRY(gguf_part_path(first, part, &part_name, err));
        TRY(fetch_part(resolution, part_name.text, err));
    }
    if (!find_cached(resolution, first))
        return error_set(err, STATUS_ABORTED, "%s was removed from the cache meanwhile; try again",
                         first);
    /* Last, so that the old snapshot serves until the new one is whole. */
    return hub_repo_write_ref(repo, err);
}

static enum status ask_hub(struct hub_resolution *resolution, struct hub_listing *listing,
                           bool cached, bool *is_gguf, struct error *err)
{
    TRY(hub_resolution_connect(resolution, err));
    enum status status =
        hub_listing_fetch(resolution->http, &resolution->repo,
                          cached ? HUB_ATTEMPTS_WITH_FALLBACK : HUB_ATTEMPTS, listing, err);
    if (status == STATUS_UNAVAILABLE)
        return hub_resolution_fall_back(resolution, cached, err);
    if (status != STATUS_CANCELLED && resolution->repo.tag[0] == '\0' &&
        !hub_listing_is_gguf_only(listing)) {
        *is_gguf = false; /* A mirror need not list files to serve safetensors. */
        return STATUS_OK;
    }
    TRY(status);
    return fetch_model(resolution, listing, err);
}

static enum status resolve(struct hub_resolution *resolution, struct hub_listing *listing,
                           bool *is_gguf, struct error *err)
{
    const struct hub_repo *repo = &resolution->repo;
    const bool tagged = repo->tag[0] != '\0';
    const bool offline = resolution->settings.offline;
    if (repo->commit[0] != '\0')
        TRY(hub_listing_read(repo, listing, err));
    *is_gguf = tagged || (offline ? hub_listing_is_gguf_only(listing)
                                  : !hub_listing_has_safetensors(listing));
    if (!*is_gguf)
        return STATUS_OK;

    const char *first = NULL;
    const enum status chosen = hub_tag_choose(repo, listing, &first, err);
    const bool cached = chosen == STATUS_OK && find_cached(resolution, first);
    if (offline && chosen != STATUS_OK && (listing->is_whole || chosen == STATUS_INVALID))
        return chosen;
    if (offline)
        return cached ? STATUS_OK : hub_resolution_refuse_offline(resolution, err);
    /* With no tag, only the whole list makes every host of a cluster choose alike. */
    if (cached && !resolution->request->refresh && (tagged || listing->is_whole))
        return STATUS_OK;
    return ask_hub(resolution, listing, cached, is_gguf, err);
}

enum status hub_resolve_gguf(struct hub_resolution *resolution, bool *is_gguf, struct error *err)
{
    struct hub_listing listing = {0};
    *is_gguf = true;
    enum status status = resolve(resolution, &listing, is_gguf, err);
    hub_listing_free(&listing);
    return status;
}
