/* file_digest.c: keeps one record for each large file: its stamp, then its digest. */
#include "model/load/file_digest.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "base/file.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/progress.h"
#include "model/load/cache_sweep.h"
#include "model/load/cancel.h"

#define SMALL_FILE_BYTES MIB /* Hashed in about the time that a record takes to write. */

enum {
    RECORD_VERSION = 1,
    RECORD_BYTES = 256,
    HEX_DIGITS = SHA256_HEX_BYTES - 1,
    READ_BYTES = 64 * 1024,
    CLOCK_TICK_MS = 20,
    COARSE_CLOCK_TICK_MS = 2000,
};

static bool is_digest(const char *text)
{
    return strspn(text, "0123456789abcdef") == HEX_DIGITS && text[HEX_DIGITS] == '\0';
}

static void finish_hex(struct sha256 *hash, char hex[SHA256_HEX_BYTES])
{
    uint8_t digest[SHA256_BYTES];
    sha256_final(hash, digest);
    hex_encode(digest, sizeof digest, hex);
}

static enum status hash_contents(int fd, const char *path, uint64_t size, const atomic_bool *cancel,
                                 char hex[SHA256_HEX_BYTES], struct error *err)
{
    char label[PATH_MAX];
    snprintf(label, sizeof label, "hashing %s", basename(path));
    struct progress progress;
    progress_start(&progress, label, size, NULL);
    struct sha256 hash;
    sha256_init(&hash);
    enum status status = STATUS_OK;
    for (uint64_t at = 0; at < size && status == STATUS_OK; at += READ_BYTES) {
        uint8_t chunk[READ_BYTES];
        size_t count = MIN_OF(size - at, sizeof chunk);
        status = file_read_at(fd, path, at, chunk, count, err);
        if (status == STATUS_OK) {
            sha256_update(&hash, chunk, count);
            progress_update(&progress, at + count);
            status = cancel_check(cancel, err);
        }
    }
    progress_finish(&progress);
    finish_hex(&hash, hex);
    return status;
}

/* A write within the same tick of the file system's clock would leave the stamp as it is. */
static bool has_settled(const struct stat *info)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t age_ms = ((int64_t)now.tv_sec - info->st_ctim.tv_sec) * 1000 +
                     (now.tv_nsec - info->st_ctim.tv_nsec) / 1000000;
    return llabs(age_ms) > (info->st_ctim.tv_nsec == 0 ? COARSE_CLOCK_TICK_MS : CLOCK_TICK_MS);
}

/* False if it is absent, damaged or of another stamp. */
static bool read_record(const char *path, const char *stamp, char hex[SHA256_HEX_BYTES])
{
    struct bytes record;
    struct error err;
    if (file_read(path, RECORD_BYTES, &record, &err) != STATUS_OK)
        return false;
    size_t length = strlen(stamp);
    bool current = strncmp(record.data, stamp, length) == 0 && is_digest(record.data + length);
    if (current) {
        memcpy(hex, record.data + length, SHA256_HEX_BYTES);
        utimensat(AT_FDCWD, path, NULL, 0); /* Tells the sweep that it is in use. */
    }
    bytes_free(&record);
    return current;
}

static void write_record(const char *path, const char *stamp, const char *hex)
{
    char record[2 * RECORD_BYTES];
    struct error err;
    snprintf(record, sizeof record, "%s%s", stamp, hex);
    if (file_write_atomic(path, record, strlen(record), &err) != STATUS_OK)
        log_warn("%s; the model will be hashed again at its next start", err.message);
}

static enum status find_record(const char *cache_dir, const char *real_path, struct path *out,
                               struct error *err)
{
    struct sha256 hash;
    char hex[SHA256_HEX_BYTES];
    sha256_init(&hash);
    sha256_update(&hash, real_path, strlen(real_path));
    finish_hex(&hash, hex);
    return path_format(out, err, "%s/" CACHE_DIGESTS_FOLDER "/%s", cache_dir, hex);
}

enum status file_digest(int fd, const char *path, const struct model_options *options,
                        char hex[SHA256_HEX_BYTES], struct error *err)
{
    struct stat info;
    struct path real;
    if (fstat(fd, &info) != 0 || realpath(path, real.text) == NULL)
        return error_errno(err, errno, "cannot read %s", path);
    uint64_t size = (uint64_t)info.st_size;
    if (size <= SMALL_FILE_BYTES)
        return hash_contents(fd, path, size, options->cancel, hex, err);

    struct path record;
    char stamp[RECORD_BYTES];
    TRY(find_record(options->cache_dir, real.text, &record, err));
    snprintf(stamp, sizeof stamp, "%d %ju %ju %jd.%09ld %jd.%09ld ", RECORD_VERSION,
             (uintmax_t)size, (uintmax_t)info.st_ino, (intmax_t)info.st_mtim.tv_sec,
             info.st_mtim.tv_nsec, (intmax_t)info.st_ctim.tv_sec, info.st_ctim.tv_nsec);
    if (read_record(record.text, stamp, hex))
        return STATUS_OK;
    bool settled = has_settled(&info);
    /* Even a hub blob, which is named by its digest: had it been damaged or saved over, its pack
     * would pass for the sound file's, and outlive the repair. */
    TRY(hash_contents(fd, path, size, options->cancel, hex, err));
    if (settled)
        write_record(record.text, stamp, hex);
    return STATUS_OK;
}
