/* hub_remote.c: reads the hub's headers, and puts its refusals into words. */
#include "net/hub_remote.h"

#include <stdio.h>
#include <string.h>

/* Licences are accepted at the hub itself, whichever mirror serves the files. */
#define LICENCE_PAGE "https://huggingface.co/%s"

static enum status explain_refusal(const struct hub_http *http, const struct hub_query *query,
                                   const struct hub_reply *reply, struct error *err)
{
    const char *hub = hub_http_origin(http);
    const char *id = query->id;
    bool token = hub_http_has_token(http);
    if (strcmp(reply->error_code, "GatedRepo") == 0)
        return error_set(err, STATUS_DENIED,
                         "%s is gated: accept its licence at " LICENCE_PAGE "%s", id, id,
                         token ? ", with the account that your token belongs to"
                               : ", then set HF_TOKEN to a token of that account");
    if (strcmp(reply->error_code, "RevisionNotFound") == 0)
        return error_set(err, STATUS_NOT_FOUND, "%s has no branch, tag or commit '%s'", id,
                         query->revision);
    bool unknown = strcmp(reply->error_code, "RepoNotFound") == 0;
    if (reply->code == 401 && token && !unknown)
        return error_set(err, STATUS_UNAUTHENTICATED,
                         "%s rejected your token; check HF_TOKEN or the token file", hub);
    /* To a stranger, the hub answers 401 alike for a private model and for none. */
    if (reply->code == 401 || unknown)
        return error_set(err, STATUS_NOT_FOUND,
                         "%s is not a folder here, nor a model at %s; check the spelling, or for a "
                         "private model set HF_TOKEN to a token that may read it",
                         id, hub);
    char said[HUB_HEADER_BYTES + 2] = "";
    if (reply->error_message[0] != '\0')
        snprintf(said, sizeof said, ": %s", reply->error_message);
    if (reply->code == 403)
        return error_set(err, STATUS_DENIED,
                         "%s refused access to %s (HTTP 403%s); if the model is gated, accept its "
                         "licence at " LICENCE_PAGE " and set HF_TOKEN",
                         hub, id, said, id);
    return error_set(err, STATUS_PRECONDITION, "%s did not serve %s of %s (HTTP %ld%s)", hub,
                     query->name, id, reply->code, said);
}

enum status hub_remote_download_refusal(const struct hub_http *http, const struct hub_query *query,
                                        const struct hub_reply *reply, struct error *err)
{
    /* Each attempt starts at the hub, which signs a new address if the CDN's has expired. */
    if (reply->code == 416 || !reply->from_hub)
        return error_set(err, STATUS_UNAVAILABLE, "the server that stores %s answered HTTP %ld",
                         query->name, reply->code);
    return explain_refusal(http, query, reply, err);
}

/* Both values become file names, so nothing but hex digits may pass. */
static enum status read_identity(const struct hub_http *http, const struct hub_reply *reply,
                                 struct hub_file *file, struct error *err)
{
    const char *etag = reply->linked_etag[0] != '\0' ? reply->linked_etag : reply->etag;
    etag += strspn(etag, "W/\"");
    char digest[HUB_HEADER_BYTES];
    snprintf(digest, sizeof digest, "%.*s", (int)strcspn(etag, "\""), etag);
    const char *missing = NULL;
    if (!hub_is_hex(digest, 2 * SHA256_BYTES) && !hub_is_hex(digest, HUB_COMMIT_DIGITS))
        missing = "checksum (ETag)";
    if (!hub_is_hex(reply->commit, HUB_COMMIT_DIGITS))
        missing = "commit (X-Repo-Commit)";
    if (missing != NULL)
        return error_set(err, STATUS_PRECONDITION,
                         "%s gave no valid %s for %s; check that HF_ENDPOINT and any proxy lead to "
                         "a Hugging Face hub",
                         hub_http_origin(http), missing, file->name);
    memcpy(file->digest, digest, strlen(digest) + 1);
    memcpy(file->commit, reply->commit, sizeof file->commit);
    file->size = reply->linked_size != HUB_UNKNOWN ? reply->linked_size : reply->content_length;
    file->exists = true;
    return STATUS_OK;
}

enum status hub_remote_describe(struct hub_http *http, const struct hub_query *query,
                                uint32_t attempts, struct hub_file *file, struct error *err)
{
    *file = (struct hub_file){.name = query->name};
    struct hub_reply reply;
    enum status status = hub_http_send(http, query, &reply, err);
    for (uint32_t failures = 1; status == STATUS_UNAVAILABLE && failures < attempts; failures++) {
        TRY(hub_http_back_off(http, &reply, failures, err));
        status = hub_http_send(http, query, &reply, err);
    }
    TRY(status);
    /* Mirrors often drop the error code. */
    if (reply.code == 404 &&
        (reply.error_code[0] == '\0' || strcmp(reply.error_code, "EntryNotFound") == 0))
        return STATUS_OK;
    if (reply.code >= 400)
        return explain_refusal(http, query, &reply, err);
    return read_identity(http, &reply, file, err);
}

static enum status get_once(struct hub_http *http, const struct hub_query *query,
                            struct hub_reply *reply, struct error *err)
{
    TRY(hub_http_send(http, query, reply, err));
    return reply->code >= 300 ? hub_remote_download_refusal(http, query, reply, err) : STATUS_OK;
}

enum status hub_remote_get(struct hub_http *http, const struct hub_query *query, uint32_t attempts,
                           void (*restart)(void *context), struct error *err)
{
    struct hub_reply reply;
    enum status status = get_once(http, query, &reply, err);
    for (uint32_t failures = 1; status == STATUS_UNAVAILABLE && failures < attempts; failures++) {
        TRY(hub_http_back_off(http, &reply, failures, err));
        restart(query->context);
        status = get_once(http, query, &reply, err);
    }
    return status;
}

enum status hub_remote_check_commit(const struct hub_http *http, const char *revision,
                                    const char *commit, struct error *err)
{
    if (hub_is_hex(revision, HUB_COMMIT_DIGITS) && strcmp(revision, commit) != 0)
        return error_set(err, STATUS_PRECONDITION, "%s offered commit %s in place of %s",
                         hub_http_origin(http), commit, revision);
    return STATUS_OK;
}
