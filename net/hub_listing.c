/* hub_listing.c: gets the names from the hub's API, from our record of it, or from a snapshot. */
#include "net/hub_listing.h"

#include <dirent.h>
#include <string.h>
#include <unistd.h>

#include "base/gguf_path.h"
#include "base/json.h"
#include "base/macros.h"
#include "model/load/weights_name.h"

#define MAX_LISTING_BYTES (16 * MIB)
#define RECORD_NAME "files"

enum {
    MAX_FOLDER_DEPTH = 4
};

const char *hub_listing_next(const struct hub_listing *listing, const char *previous)
{
    const struct bytes *names = &listing->names;
    size_t offset = previous == NULL ? 0 : (size_t)(previous - names->data) + strlen(previous) + 1;
    return offset < names->size ? names->data + offset : NULL;
}

static bool has_any(const struct hub_listing *listing, bool (*test)(const char *))
{
    for (const char *name = NULL; (name = hub_listing_next(listing, name)) != NULL;)
        if (test(name))
            return true;
    return false;
}

bool hub_listing_has_safetensors(const struct hub_listing *listing)
{
    return has_any(listing, weights_name_is_valid);
}

bool hub_listing_is_gguf_only(const struct hub_listing *listing)
{
    return has_any(listing, gguf_name_is_model) && !has_any(listing, weights_name_is_valid);
}

const char *hub_listing_only_safetensors(const struct hub_listing *listing)
{
    const char *only = NULL;
    for (const char *name = NULL; (name = hub_listing_next(listing, name)) != NULL;) {
        if (!weights_name_is_valid(name))
            continue;
        if (only != NULL)
            return NULL;
        only = name;
    }
    return only;
}

static enum status add_name(struct hub_listing *listing, const char *name, struct error *err)
{
    struct gguf_name parts;
    if (!path_stays_inside(name) || !(gguf_name_parse(name, &parts) || weights_name_is_valid(name)))
        return STATUS_OK;
    return bytes_append(&listing->names, name, strlen(name) + 1) ? STATUS_OK : error_no_memory(err);
}

/* inside is empty, or a folder of the snapshot with a final slash. */
static enum status add_folder(const struct hub_repo *repo, const char *inside, unsigned depth,
                              struct hub_listing *listing, struct error *err)
{
    struct path path;
    TRY(path_join(&path, repo->snapshot.text, inside, err));
    DIR *folder = opendir(path.text);
    if (folder == NULL)
        return STATUS_OK;
    enum status status = STATUS_OK;
    for (struct dirent *entry; status == STATUS_OK && (entry = readdir(folder)) != NULL;) {
        if (entry->d_name[0] == '.' ||
            (status = path_join(&path, inside, entry->d_name, err)) != STATUS_OK)
            continue;
        if (hub_repo_has(repo, path.text))
            status = add_name(listing, path.text, err);
        else if (depth < MAX_FOLDER_DEPTH)
            status = add_folder(repo, path.text, depth + 1, listing, err);
    }
    closedir(folder);
    return status;
}

bool hub_listing_is_cached(const struct hub_repo *repo)
{
    struct error ignored;
    struct path path;
    return repo->commit[0] != '\0' &&
           hub_repo_own_path(repo, RECORD_NAME, &path, &ignored) == STATUS_OK &&
           file_is_regular(path.text);
}

void hub_listing_forget(const struct hub_repo *repo)
{
    struct error ignored;
    struct path path;
    if (hub_repo_own_path(repo, RECORD_NAME, &path, &ignored) == STATUS_OK)
        unlink(path.text);
}

enum status hub_listing_read(const struct hub_repo *repo, struct hub_listing *listing,
                             struct error *err)
{
    struct path path;
    struct hub_listing record = {0};
    TRY(hub_repo_own_path(repo, RECORD_NAME, &path, err));
    if (file_read(path.text, MAX_LISTING_BYTES, &record.names, err) != STATUS_OK)
        return add_folder(repo, "", 0, listing, err);
    listing->is_whole = true;
    enum status status = STATUS_OK;
    for (const char *name = NULL;
         status == STATUS_OK && (name = hub_listing_next(&record, name)) != NULL;)
        status = add_name(listing, name, err);
    hub_listing_free(&record);
    return status;
}

static enum status receive(void *body, const struct hub_reply *reply, const char *data, size_t size,
                           struct error *err)
{
    (void)reply;
    if (((struct bytes *)body)->size + size > MAX_LISTING_BYTES)
        return error_set(err, STATUS_EXHAUSTED, "the hub's list of files is longer than %zu MiB",
                         MAX_LISTING_BYTES / MIB);
    return bytes_append(body, data, size) ? STATUS_OK : error_no_memory(err);
}

static void restart(void *body)
{
    bytes_free(body);
}

/* An unchanged record is left alone, since the cache may be read-only. */
static enum status keep(const struct hub_repo *repo, const struct bytes *names, struct error *err)
{
    struct path path;
    struct bytes old;
    TRY(hub_repo_own_path(repo, RECORD_NAME, &path, err));
    if (file_read(path.text, MAX_LISTING_BYTES, &old, err) == STATUS_OK) {
        const bool same = old.size == names->size &&
                          (old.size == 0 || memcmp(old.data, names->data, old.size) == 0);
        bytes_free(&old);
        if (same)
            return STATUS_OK;
    }
    /* huggingface_hub calls a repository with no such folder corrupt. */
    TRY(file_make_parent(repo->snapshot.text, err));
    return file_write_atomic(path.text, names->data, names->size, err);
}

static enum status take_answer(const struct hub_http *http, const char *revision,
                               const json_t *answer, struct hub_repo *repo,
                               struct hub_listing *listing, struct error *err)
{
    const char *commit = json_string_value(json_member(answer, "sha"));
    const json_t *files = json_member(answer, "siblings");
    if (commit == NULL || !hub_is_hex(commit, HUB_COMMIT_DIGITS) || !json_is_array(files))
        return error_set(err, STATUS_PRECONDITION,
                         "%s gave no valid list of the files of %s; check that HF_ENDPOINT and any "
                         "proxy lead to a Hugging Face hub",
                         hub_http_origin(http), repo->id);
    TRY(hub_remote_check_commit(http, revision, commit, err));
    TRY(hub_repo_pin(repo, commit, err));
    listing->names.size = 0;
    listing->is_whole = true;
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *name = json_string_value(json_member(json_array_get(files, i), "rfilename"));
        if (name != NULL)
            TRY(add_name(listing, name, err));
    }
    return keep(repo, &listing->names, err);
}

enum status hub_listing_fetch(struct hub_http *http, struct hub_repo *repo, const char *revision,
                              uint32_t attempts, struct hub_listing *listing, struct error *err)
{
    struct bytes body = {0};
    const struct hub_query query = {repo->id,        revision,         "the list of files",
                                    .sink = receive, .context = &body, .lists_files = true};
    json_t *answer = NULL;
    enum status status = hub_remote_get(http, &query, attempts, restart, err);
    if (status == STATUS_OK)
        status = json_parse("the hub's list of files", body.size > 0 ? body.data : "", body.size,
                            &answer, err);
    if (status == STATUS_OK)
        status = take_answer(http, revision, answer, repo, listing, err);
    json_decref(answer);
    bytes_free(&body);
    return status;
}

void hub_listing_free(struct hub_listing *listing)
{
    bytes_free(&listing->names);
}
