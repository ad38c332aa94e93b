/* hub_blob.c: locks, resumes, checksums and publishes a download. */
#include "net/hub_blob.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/progress.h"
#include "base/size.h"

#define MAX_UNSIZED_BYTES ((uint64_t)64 * GIB)

enum {
    MAX_FAILURES = 9, /* In a row, with no new byte: about 45 s of back-off. */
    CHECKSUM_ATTEMPTS = 2,
    LOCK_POLL_MS = 200,
    LOCK_IDLE_LIMIT_MS = 3600 * 1000,
    HASH_CHUNK_BYTES = 64 * 1024,
};

struct download {
    struct hub_http *http;
    const struct hub_repo *repo;
    const struct hub_file *file;
    struct path link, blob, partial, lock;
    int fd;             /* Of partial, in append mode. */
    uint64_t size;      /* Of partial. */
    bool reply_checked; /* Whether this attempt's first bytes have been placed. */
    bool write_failed;
    struct progress progress;
};

static void start_progress(struct download *download, const char *verb, uint64_t total)
{
    char label[sizeof download->progress.label];
    snprintf(label, sizeof label, "%s %s", verb, download->file->name);
    progress_start(&download->progress, label, total == HUB_UNKNOWN ? 0 : total, NULL);
}

static enum status hash_content(struct download *download, int fd, uint64_t size, EVP_MD_CTX *hash,
                                struct error *err)
{
    bool git = strlen(download->file->digest) == HUB_COMMIT_DIGITS;
    char chunk[HASH_CHUNK_BYTES];
    if (hash == NULL || !EVP_DigestInit(hash, git ? EVP_sha1() : EVP_sha256()))
        return error_set(err, STATUS_INTERNAL, "OpenSSL cannot compute the hub's checksums");
    if (git)
        EVP_DigestUpdate(hash, chunk, (size_t)sprintf(chunk, "blob %" PRIu64, size) + 1);
    for (uint64_t done = 0;;) {
        TRY(hub_http_check_cancel(download->http, err));
        progress_update(&download->progress, done);
        ssize_t count = read(fd, chunk, sizeof chunk);
        if (count == 0)
            return STATUS_OK;
        if (count < 0)
            return error_errno(err, errno, "cannot read the cached %s", download->file->name);
        EVP_DigestUpdate(hash, chunk, (size_t)count);
        done += (uint64_t)count;
    }
}

/* A file that is absent does not match. */
static enum status check_digest(struct download *download, const char *path, bool *matches,
                                struct error *err)
{
    *matches = false;
    if (!file_is_regular(path))
        return STATUS_OK;
    int fd = -1;
    uint64_t size = 0;
    TRY(file_open_regular(path, &fd, &size, err));
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    start_progress(download, "checking", size);
    enum status status = hash_content(download, fd, size, hash, err);
    progress_finish(&download->progress);
    uint8_t digest[EVP_MAX_MD_SIZE];
    unsigned digest_size = 0;
    if (status == STATUS_OK && EVP_DigestFinal(hash, digest, &digest_size)) {
        char hex[SHA256_HEX_BYTES];
        hex_encode(digest, digest_size, hex);
        *matches = strcmp(hex, download->file->digest) == 0;
    }
    EVP_MD_CTX_free(hash);
    close(fd);
    return status;
}

static enum status start_over(struct download *download, struct error *err)
{
    download->size = 0;
    if (ftruncate(download->fd, 0) == 0)
        return STATUS_OK;
    download->write_failed = true;
    return error_errno(err, errno, "cannot empty %s", download->partial.text);
}

static enum status receive(void *context, const struct hub_reply *reply, const char *data,
                           size_t size, struct error *err)
{
    struct download *download = context;
    const struct hub_file *file = download->file;
    if (!download->reply_checked) {
        download->reply_checked = true;
        bool misplaced = reply->code == 206 && reply->range_start != download->size;
        if (reply->code == 200 || misplaced) /* A server may ignore the range. */
            TRY(start_over(download, err));
        if (misplaced)
            return error_set(err, STATUS_UNAVAILABLE, "the wrong part of %s arrived", file->name);
    }
    uint64_t limit = file->size == HUB_UNKNOWN ? MAX_UNSIZED_BYTES : file->size;
    if (download->size + size > limit) {
        TRY(start_over(download, err));
        return error_set(err, STATUS_CORRUPT, "%s is longer than the %s that the hub announced",
                         file->name, size_format(limit).text);
    }
    enum status status = file_write_fd(download->fd, download->partial.text, data, size, err);
    download->write_failed = status != STATUS_OK;
    download->size += size;
    progress_update(&download->progress, download->size);
    return status;
}

/* STATUS_UNAVAILABLE if another attempt may finish the file. */
static enum status request_rest(struct download *download, struct hub_reply *reply,
                                struct error *err)
{
    const struct hub_file *file = download->file;
    struct hub_query query = {download->repo->id, download->repo->commit, file->name,
                              .sink = receive,    .context = download,    .offset = download->size};
    download->reply_checked = false;
    TRY(hub_http_send(download->http, &query, reply, err));
    if (reply->code == 416)
        TRY(start_over(download, err));
    if (reply->code >= 300)
        return hub_remote_download_refusal(download->http, &query, reply, err);
    if (file->size != HUB_UNKNOWN && download->size < file->size)
        return error_set(err, STATUS_UNAVAILABLE, "%s ended after %s of %s", file->name,
                         size_format(download->size).text, size_format(file->size).text);
    return STATUS_OK;
}

static enum status request_until_whole(struct download *download, struct error *err)
{
    uint64_t furthest = download->size;
    for (uint32_t failures = 0; download->size != download->file->size;) {
        struct hub_reply reply;
        start_progress(download, "downloading", download->file->size);
        enum status status = request_rest(download, &reply, err);
        progress_finish(&download->progress);
        if (status != STATUS_UNAVAILABLE || download->write_failed)
            return status;
        failures = download->size > furthest ? 1 : failures + 1;
        furthest = MAX_OF(furthest, download->size);
        if (failures == MAX_FAILURES)
            return error_prefix(err, "gave up on %s, which the next run resumes",
                                download->file->name);
        TRY(hub_http_back_off(download->http, &reply, failures, err));
    }
    return STATUS_OK;
}

static enum status check_room(const struct download *download, struct error *err)
{
    struct statvfs disk;
    if (download->file->size == HUB_UNKNOWN || fstatvfs(download->fd, &disk) != 0 ||
        disk.f_blocks == 0)
        return STATUS_OK;
    uint64_t needed = download->file->size - download->size;
    uint64_t room = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (needed <= room)
        return STATUS_OK;
    return error_set(err, STATUS_EXHAUSTED, "%s needs %s, but the disk of %s has %s free",
                     download->file->name, size_format(needed).text, download->repo->folder.text,
                     size_format(room).text);
}

static enum status fill_partial(struct download *download, struct error *err)
{
    const struct hub_file *file = download->file;
    download->size = (uint64_t)lseek(download->fd, 0, SEEK_END);
    if (download->size > file->size)
        TRY(start_over(download, err));
    TRY(check_room(download, err));
    if (file->size >= MIB && file->size != HUB_UNKNOWN)
        log_info("%s %s of %s (%s)", download->size > 0 ? "resuming" : "downloading", file->name,
                 download->repo->id, size_format(file->size).text);
    for (int attempt = 1;; attempt++) {
        TRY(request_until_whole(download, err));
        bool matches = false;
        TRY(check_digest(download, download->partial.text, &matches, err));
        if (matches)
            return STATUS_OK;
        TRY(start_over(download, err));
        if (attempt == CHECKSUM_ATTEMPTS)
            return error_set(err, STATUS_CORRUPT,
                             "%s failed its checksum %d times; %s or a proxy is damaging it",
                             file->name, CHECKSUM_ATTEMPTS, hub_http_origin(download->http));
        log_warn("%s failed its checksum; downloading it again", file->name);
    }
}

static enum status download_blob(struct download *download, struct error *err)
{
    const char *partial = download->partial.text;
    TRY(file_make_parent(partial, err));
    download->fd = open(partial, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (download->fd < 0)
        return error_errno(err, errno, "cannot write %s", partial);
    enum status status = fill_partial(download, err);
    if (status == STATUS_OK &&
        (fsync(download->fd) != 0 || rename(partial, download->blob.text) != 0))
        status = error_errno(err, errno, "cannot write %s", download->blob.text);
    if (status != STATUS_OK && download->size == 0)
        unlink(partial);
    close(download->fd);
    return status;
}

/* Waits while the holder's download grows, and shows its progress. */
static enum status await_lock(struct download *download, int *lock, struct error *err)
{
    uint64_t grown_ms = clock_now_ms();
    off_t seen = 0;
    for (;;) {
        TRY(hub_http_check_cancel(download->http, err));
        enum status status = file_lock(download->lock.text, LOCK_POLL_MS, lock, err);
        if (status != STATUS_DEADLINE || clock_now_ms() - grown_ms > LOCK_IDLE_LIMIT_MS)
            return status;
        struct stat partial;
        if (stat(download->partial.text, &partial) == 0 && partial.st_size != seen) {
            seen = partial.st_size;
            grown_ms = clock_now_ms();
        }
        progress_update(&download->progress, (uint64_t)seen);
    }
}

static enum status take_lock(struct download *download, int *lock, struct error *err)
{
    enum status status = file_lock(download->lock.text, LOCK_POLL_MS, lock, err);
    if (status != STATUS_DEADLINE)
        return status;
    log_info("waiting for another process, which is downloading %s", download->file->name);
    start_progress(download, "waiting for", download->file->size);
    status = await_lock(download, lock, err);
    progress_finish(&download->progress);
    return status;
}

static enum status fetch_locked(struct download *download, bool damaged, struct error *err)
{
    /* Whoever held the lock before has checked the file that it linked. */
    if (!damaged && file_is_regular(download->link.text))
        return STATUS_OK;
    bool matches = false;
    TRY(check_digest(download, download->blob.text, &matches, err));
    if (!matches)
        TRY(download_blob(download, err));
    return hub_repo_link(download->repo, download->file->name, download->file->digest, err);
}

enum status hub_blob_fetch(struct hub_http *http, const struct hub_repo *repo,
                           const struct hub_file *file, struct error *err)
{
    struct download download = {.http = http, .repo = repo, .file = file};
    TRY(path_join(&download.link, repo->snapshot.text, file->name, err));
    TRY(path_format(&download.blob, err, "%s/blobs/%s", repo->folder.text, file->digest));
    TRY(path_format(&download.partial, err, "%s.incomplete", download.blob.text));
    TRY(path_format(&download.lock, err, "%s/%s.lock", repo->locks.text, file->digest));

    bool cached = file_is_regular(download.link.text);
    if (cached) {
        bool matches = false;
        TRY(check_digest(&download, download.link.text, &matches, err));
        if (matches)
            return STATUS_OK;
        log_warn("the cached %s is damaged; downloading it again", file->name);
    }
    int lock = -1;
    TRY(take_lock(&download, &lock, err));
    enum status status = fetch_locked(&download, cached, err);
    file_unlock(lock);
    if (status == STATUS_EXHAUSTED)
        error_prefix(err, "out of disk space (free some, or move the cache with HF_HOME)");
    return status;
}
