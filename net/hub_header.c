/* hub_header.c: nothing says how long a header is, so the download is parsed each time it has grown
 * by a quarter, and is broken off once that succeeds. */
#include "net/hub_header.h"

#include <errno.h>
#include <unistd.h>

#include "base/gguf.h"
#include "base/macros.h"

#define FIRST_PARSE_BYTES (320 * KIB)

struct download {
    const struct hub_file *file;
    struct file_draft draft;
    uint64_t size;
    uint64_t next_parse_bytes;
    size_t header_bytes; /* 0 until it has all arrived. */
};

enum status hub_header_path(const struct hub_repo *repo, const char *name, struct path *out,
                            struct error *err)
{
    TRY(path_join(out, "headers", name, err));
    return hub_repo_own_path(repo, out->text, out, err);
}

static enum status parse(struct download *download, uint64_t file_bytes, struct error *err)
{
    struct gguf *header = NULL;
    TRY(gguf_read(download->draft.fd, download->file->name, file_bytes, &header, err));
    download->header_bytes = header->header_bytes;
    gguf_close(header);
    return STATUS_OK;
}

static enum status receive(void *context, const struct hub_reply *reply, const char *data,
                           size_t size, struct error *err)
{
    (void)reply;
    struct download *download = context;
    TRY(file_write_fd(download->draft.fd, download->draft.target.text, data, size, err));
    download->size += size;
    if (download->size < download->next_parse_bytes)
        return STATUS_OK;
    download->next_parse_bytes = download->size + download->size / 4;
    enum status status = parse(download, download->file->size, err);
    if (status == STATUS_CORRUPT && download->size < GGUF_MAX_HEADER_BYTES)
        return STATUS_OK; /* Perhaps only short, so far. */
    return status == STATUS_OK ? error_set(err, STATUS_ABORTED, "the header is whole") : status;
}

static void restart(void *context)
{
    struct download *download = context;
    (void)lseek(download->draft.fd, 0, SEEK_SET);
    download->size = 0;
}

static enum status fill(struct hub_http *http, const struct hub_repo *repo,
                        struct download *download, uint32_t attempts, struct error *err)
{
    const struct hub_file *file = download->file;
    const struct hub_query query = {repo->id, repo->commit, file->name, .sink = receive,
                                    .context = download};
    enum status status = hub_remote_get(http, &query, attempts, restart, err);
    if (download->header_bytes == 0) {
        TRY(status);
        TRY(parse(download, download->size, err));
    }
    if (ftruncate(download->draft.fd, (off_t)download->header_bytes) != 0)
        return error_errno(err, errno, "cannot write %s", download->draft.target.text);
    return file_draft_commit(&download->draft, err);
}

enum status hub_header_fetch(struct hub_http *http, const struct hub_repo *repo,
                             const struct hub_file *file, uint32_t attempts, struct error *err)
{
    struct download download = {.file = file, .next_parse_bytes = FIRST_PARSE_BYTES};
    struct path path;
    TRY(hub_header_path(repo, file->name, &path, err));
    TRY(file_draft_open(&download.draft, path.text, err));
    enum status status = fill(http, repo, &download, attempts, err);
    file_draft_discard(&download.draft);
    return status;
}
