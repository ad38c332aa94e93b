/* hub_cache.c: names, refs, links and marks, laid out as huggingface_hub lays them out. */
#include "net/hub_cache.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/sha256.h"

enum {
    MAX_ID_PART = 96
};

bool hub_is_hex(const char *text, size_t digits)
{
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

static bool is_id_part(const char *part, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        bool inner = i > 0 && i + 1 < length && part[i] != part[i - 1];
        if (!isalnum((unsigned char)part[i]) && part[i] != '_' &&
            !(inner && (part[i] == '-' || part[i] == '.')))
            return false;
    }
    return length > 0 && length <= MAX_ID_PART;
}

struct hub_name hub_name_split(const char *model)
{
    const char *colon = strchrnul(model, ':');
    const char *at = strchr(model, '@');
    struct hub_name name = {.tag = colon, .revision = at != NULL ? at + 1 : "main"};
    name.id_bytes = (int)strcspn(model, ":@");
    name.tag_bytes = (int)(at != NULL && at > colon ? (size_t)(at - colon) : strlen(colon));
    name.revision_bytes =
        (int)(at != NULL && at < colon ? (size_t)(colon - name.revision) : strlen(name.revision));
    return name;
}

static enum status parse_model(struct hub_repo *repo, const char *model, struct error *err)
{
    const struct hub_name name = hub_name_split(model);
    size_t id_length = (size_t)name.id_bytes;
    size_t first_length = strcspn(model, "/:@");
    if (!is_id_part(model, first_length) ||
        (first_length < id_length &&
         !is_id_part(model + first_length + 1, id_length - first_length - 1)))
        return error_set(err, STATUS_INVALID,
                         "'%.300s' is neither a folder nor a Hugging Face id such as OWNER/NAME",
                         model);
    snprintf(repo->id, sizeof repo->id, "%.*s", name.id_bytes, model);
    snprintf(repo->revision, sizeof repo->revision, "%.*s", name.revision_bytes, name.revision);
    if (name.revision_bytes >= HUB_REVISION_BYTES || !path_stays_inside(repo->revision))
        return error_set(err, STATUS_INVALID, "'%s' is not a branch, a tag or a commit",
                         repo->revision);
    repo->tag[0] = '\0';
    if (name.tag_bytes == 0)
        return STATUS_OK;
    snprintf(repo->tag, sizeof repo->tag, "%.*s", name.tag_bytes - 1, name.tag + 1);
    if (name.tag_bytes > HUB_TAG_BYTES || !path_stays_inside(repo->tag))
        return error_set(err, STATUS_INVALID, "'%s' is not a GGUF model's tag, such as Q4_K_M",
                         repo->tag);
    return STATUS_OK;
}

static enum status ref_path(const struct hub_repo *repo, struct path *out, struct error *err)
{
    return path_format(out, err, "%s/refs/%s", repo->folder.text, repo->revision);
}

/* A digest, since both names may be long and have slashes. */
static enum status tag_ref_path(const struct hub_repo *repo, struct path *out, struct error *err)
{
    char tag[HUB_TAG_BYTES];
    const size_t tag_bytes = strlen(repo->tag);
    for (size_t i = 0; i <= tag_bytes; i++)
        tag[i] = (char)tolower((unsigned char)repo->tag[i]);
    struct sha256 hash;
    uint8_t digest[SHA256_BYTES];
    char hex[SHA256_HEX_BYTES];
    sha256_init(&hash);
    sha256_field(&hash, repo->revision, strlen(repo->revision));
    sha256_field(&hash, tag, tag_bytes);
    sha256_final(&hash, digest);
    hex_encode(digest, sizeof digest, hex);
    return path_format(out, err, "%s/.shoal/refs/%s", repo->folder.text, hex);
}

/* A ref that is missing or damaged reads as empty. */
static void read_ref(const struct path *path, char commit[HUB_COMMIT_DIGITS + 1])
{
    commit[0] = '\0';
    struct error ignored;
    struct bytes content;
    if (file_read(path->text, KIB, &content, &ignored) != STATUS_OK)
        return;
    content.data[strcspn(content.data, " \r\n")] = '\0';
    if (hub_is_hex(content.data, HUB_COMMIT_DIGITS))
        memcpy(commit, content.data, HUB_COMMIT_DIGITS + 1);
    bytes_free(&content);
}

enum status hub_repo_open(struct hub_repo *repo, const char *cache, const char *model,
                          struct error *err)
{
    repo->commit[0] = '\0';
    TRY(parse_model(repo, model, err));
    int owner_length = (int)strcspn(repo->id, "/");
    const char *rest = repo->id + owner_length;
    struct path name;
    TRY(path_format(&name, err, "models--%.*s%s%s", owner_length, repo->id,
                    *rest == '/' ? "--" : "", *rest == '/' ? rest + 1 : ""));
    TRY(path_join(&repo->folder, cache, name.text, err));
    TRY(path_format(&repo->locks, err, "%s/.locks/%s", cache, name.text));

    if (hub_is_hex(repo->revision, HUB_COMMIT_DIGITS))
        return hub_repo_pin(repo, repo->revision, err);
    char commit[HUB_COMMIT_DIGITS + 1];
    struct path ref;
    TRY(ref_path(repo, &ref, err));
    read_ref(&ref, commit);
    return commit[0] == '\0' ? STATUS_OK : hub_repo_pin(repo, commit, err);
}

enum status hub_repo_pin(struct hub_repo *repo, const char *commit, struct error *err)
{
    memcpy(repo->commit, commit, sizeof repo->commit);
    return path_format(&repo->snapshot, err, "%s/snapshots/%s", repo->folder.text, commit);
}

bool hub_repo_read_tag_ref(const struct hub_repo *repo, char commit[HUB_COMMIT_DIGITS + 1])
{
    struct error ignored;
    struct path path;
    if (tag_ref_path(repo, &path, &ignored) != STATUS_OK)
        return false;
    read_ref(&path, commit);
    return commit[0] != '\0';
}

void hub_repo_remove_tag_ref(const struct hub_repo *repo)
{
    struct error ignored;
    struct path path;
    if (tag_ref_path(repo, &path, &ignored) == STATUS_OK)
        unlink(path.text);
}

static enum status write_ref(const struct hub_repo *repo, const struct path *path,
                             struct error *err)
{
    char known[HUB_COMMIT_DIGITS + 1];
    read_ref(path, known);
    if (strcmp(repo->revision, repo->commit) == 0 || strcmp(known, repo->commit) == 0)
        return STATUS_OK;
    return file_write_atomic(path->text, repo->commit, HUB_COMMIT_DIGITS, err);
}

enum status hub_repo_write_ref(const struct hub_repo *repo, struct error *err)
{
    struct path path;
    TRY(ref_path(repo, &path, err));
    return write_ref(repo, &path, err);
}

enum status hub_repo_write_tag_ref(const struct hub_repo *repo, struct error *err)
{
    struct path path;
    TRY(tag_ref_path(repo, &path, err));
    return write_ref(repo, &path, err);
}

enum status hub_repo_own_path(const struct hub_repo *repo, const char *name, struct path *out,
                              struct error *err)
{
    return path_format(out, err, "%s/.shoal/%s/%s", repo->folder.text, repo->commit, name);
}

bool hub_repo_has(const struct hub_repo *repo, const char *name)
{
    struct error ignored;
    struct path path;
    return path_join(&path, repo->snapshot.text, name, &ignored) == STATUS_OK &&
           file_is_regular(path.text);
}

static enum status mark_path(const struct hub_repo *repo, const char *name, struct path *mark,
                             struct error *err)
{
    return path_format(mark, err, "%s/.no_exist/%s/%s", repo->folder.text, repo->commit, name);
}

bool hub_repo_lacks(const struct hub_repo *repo, const char *name)
{
    struct error ignored;
    struct path mark;
    return mark_path(repo, name, &mark, &ignored) == STATUS_OK && file_is_regular(mark.text);
}

enum status hub_repo_mark_lacking(const struct hub_repo *repo, const char *name, struct error *err)
{
    struct path mark;
    TRY(mark_path(repo, name, &mark, err));
    return file_is_regular(mark.text) ? STATUS_OK : file_write_atomic(mark.text, "", 0, err);
}

enum status hub_repo_link(const struct hub_repo *repo, const char *name, const char *digest,
                          struct error *err)
{
    struct path link;
    struct path relative;
    struct path blob;
    struct path mark;
    TRY(path_join(&link, repo->snapshot.text, name, err));
    TRY(path_format(&blob, err, "%s/blobs/%s", repo->folder.text, digest));
    TRY(mark_path(repo, name, &mark, err));
    TRY(path_format(&relative, err, "../../blobs/%s", digest));
    for (const char *slash = strchr(name, '/'); slash != NULL; slash = strchr(slash + 1, '/'))
        TRY(path_format(&relative, err, "../%s", relative.text));
    TRY(file_make_parent(link.text, err));

    unlink(mark.text);
    unlink(link.text);
    if (symlink(relative.text, link.text) == 0)
        return STATUS_OK;
    /* On a file system without links the snapshot holds the file itself. */
    bool linkless = errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS;
    if (linkless && rename(blob.text, link.text) == 0)
        return STATUS_OK;
    return error_errno(err, errno, "cannot make the link %s", link.text);
}
