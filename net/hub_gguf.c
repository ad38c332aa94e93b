/* hub_gguf.c: resolves an id to one GGUF model: its files, or only their headers. */
#include <string.h>
#include <unistd.h>

#include "base/gguf_path.h"
#include "base/log.h"
#include "model/load/text_digest.h"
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

/* Whether the pinned commit has the model's weights in the cache. */
static bool has_weights(struct hub_resolution *resolution)
{
    struct error ignored;
    struct hub_listing listing = {0};
    const char *first = NULL;
    const bool whole = resolution->repo.commit[0] != '\0' &&
                       hub_listing_read(&resolution->repo, &listing, &ignored) == STATUS_OK &&
                       hub_tag_choose(&resolution->repo, &listing, &first, &ignored) == STATUS_OK &&
                       find_whole(resolution, first);
    hub_listing_free(&listing);
    return whole;
}

/* The tag's own ref counts, unless only the shared one, pinned so far, leads to weights. */
static enum status follow_tag_ref(struct hub_resolution *resolution, struct error *err)
{
    struct hub_repo *repo = &resolution->repo;
    char own[sizeof repo->commit];
    char shared[sizeof repo->commit];
    if (!hub_repo_read_tag_ref(repo, own) || strcmp(own, repo->commit) == 0)
        return STATUS_OK;
    memcpy(shared, repo->commit, sizeof shared);
    const bool shared_has_weights = has_weights(resolution);
    TRY(hub_repo_pin(repo, own, err));
    return shared_has_weights && !has_weights(resolution) ? hub_repo_pin(repo, shared, err)
                                                          : STATUS_OK;
}

/* No checksum vouches for a header, so one that the caller would refuse is not kept. */
static void drop_wrong_headers(const struct hub_resolution *resolution, const char *first)
{
    const char *digest = resolution->request->text_digest;
    struct error ignored;
    struct path path;
    if (digest == NULL || wants_weights(resolution) ||
        hub_header_path(&resolution->repo, first, &path, &ignored) != STATUS_OK ||
        text_digest_check(path.text, digest, &ignored) == STATUS_OK)
        return;
    struct gguf_name name;
    (void)gguf_name_parse(first, &name);
    for (uint32_t part = 1; part <= name.part_count; part++) {
        struct path part_path;
        if (gguf_part_path(path.text, part, &part_path, &ignored) == STATUS_OK)
            unlink(part_path.text);
    }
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
    return STATUS_OK;
}

/* Headers alone never take a tag away from its weights, nor move the ref that others read. */
static enum status move_refs(const struct hub_resolution *resolution, bool had_weights,
                             struct error *err)
{
    if (wants_weights(resolution))
        TRY(hub_repo_write_ref(&resolution->repo, err));
    else if (had_weights)
        return STATUS_OK;
    return hub_repo_write_tag_ref(&resolution->repo, err);
}

static enum status ask_hub(struct hub_resolution *resolution, struct hub_listing *listing,
                           bool cached, bool had_weights, bool *is_gguf, struct error *err)
{
    struct hub_repo *repo = &resolution->repo;
    /* Then only the list is missing, and the model stays at its commit. */
    const bool confirms = cached && !resolution->request->refresh;
    const uint32_t attempts = confirms ? 1 : cached ? HUB_ATTEMPTS_WITH_FALLBACK : HUB_ATTEMPTS;
    TRY(hub_resolution_connect(resolution, err));
    const enum status status = hub_listing_fetch(
        resolution->http, repo, confirms ? repo->commit : repo->revision, attempts, listing, err);
    const bool failed = status != STATUS_OK && status != STATUS_CANCELLED;
    if (status == STATUS_UNAVAILABLE || (failed && confirms))
        return hub_resolution_fall_back(resolution, cached, err);
    if (status != STATUS_CANCELLED && repo->tag[0] == '\0' && !hub_listing_is_gguf_only(listing)) {
        *is_gguf = false; /* A mirror need not list files to serve safetensors. */
        if (!failed)
            hub_repo_remove_tag_ref(repo);
        return STATUS_OK;
    }
    TRY(status);
    TRY(fetch_model(resolution, listing, err));
    /* Last, so that the old snapshot serves until the new one is whole. */
    return confirms ? STATUS_OK : move_refs(resolution, had_weights, err);
}

static enum status resolve(struct hub_resolution *resolution, struct hub_listing *listing,
                           bool *is_gguf, struct error *err)
{
    const struct hub_repo *repo = &resolution->repo;
    const bool tagged = repo->tag[0] != '\0';
    const bool offline = resolution->settings.offline;
    TRY(follow_tag_ref(resolution, err));
    if (repo->commit[0] != '\0')
        TRY(hub_listing_read(repo, listing, err));
    *is_gguf = tagged || (offline ? hub_listing_is_gguf_only(listing)
                                  : !hub_listing_has_safetensors(listing));
    if (!*is_gguf)
        return STATUS_OK;

    const char *first = NULL;
    const enum status chosen = hub_tag_choose(repo, listing, &first, err);
    if (chosen == STATUS_OK && !offline)
        drop_wrong_headers(resolution, first);
    const bool had_weights = chosen == STATUS_OK && find_whole(resolution, first);
    const bool cached = chosen == STATUS_OK && find_cached(resolution, first);
    if (offline && chosen != STATUS_OK && (listing->is_whole || chosen == STATUS_INVALID))
        return chosen;
    if (offline)
        return cached ? STATUS_OK : hub_resolution_refuse_offline(resolution, err);
    /* Only the whole list makes every host of a cluster choose alike. */
    if (cached && !resolution->request->refresh && listing->is_whole)
        return STATUS_OK;
    return ask_hub(resolution, listing, cached, had_weights, is_gguf, err);
}

enum status hub_resolve_gguf(struct hub_resolution *resolution, bool *is_gguf, struct error *err)
{
    struct hub_listing listing = {0};
    *is_gguf = true;
    enum status status = resolve(resolution, &listing, is_gguf, err);
    hub_listing_free(&listing);
    return status;
}
