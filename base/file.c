/* file.c: whole files, paths, folders and lock files. */
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/random.h"

enum {
    READ_CHUNK_BYTES = 64 * 1024,
    LOCK_POLL_MS = 20,
    PASSWD_BYTES = 16 * 1024,
};

enum status path_format(struct path *out, struct error *err, const char *format, ...)
{
    char text[PATH_MAX];
    va_list args;
    va_start(args, format);
    int length = vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (length < 0 || length >= PATH_MAX)
        return error_set(err, STATUS_INVALID, "the path %.80s... is longer than %d bytes", text,
                         PATH_MAX - 1);
    memcpy(out->text, text, (size_t)length + 1);
    return STATUS_OK;
}

enum status path_join(struct path *out, const char *folder, const char *name, struct error *err)
{
    size_t length = strlen(folder);
    bool separated = length == 0 || folder[length - 1] == '/';
    return path_format(out, err, "%s%s%s", folder, separated ? "" : "/", name);
}

bool path_stays_inside(const char *name)
{
    for (const unsigned char *c = (const unsigned char *)name; *c != '\0'; c++)
        if (*c < 0x20 || *c == 0x7f || *c == '\\')
            return false;
    for (const char *part = name;;) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length)
            return false;
        if (part[length] == '\0')
            return true;
        part += length + 1;
    }
}

bool file_is_regular(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

bool file_is_folder(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

/* A snapshot copied or mounted out of the Hugging Face cache is all such links. */
static enum status explain_unopened(const char *path, int cause, struct error *err)
{
    char target[PATH_MAX];
    ssize_t length = cause == ENOENT ? readlink(path, target, sizeof target) : -1;
    if (length < 0)
        return error_errno(err, cause, "cannot open %s", path);
    return error_set(err, STATUS_PRECONDITION,
                     "%s is a link to %.*s, which does not exist; copy the files that links lead "
                     "to, as cp -L does",
                     path, (int)length, target);
}

enum status file_open_regular(const char *path, int *fd, uint64_t *size_bytes, struct error *err)
{
    int opened = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (opened < 0)
        return explain_unopened(path, errno, err);
    struct stat info;
    if (fstat(opened, &info) != 0 || !S_ISREG(info.st_mode)) {
        close(opened);
        return error_set(err, STATUS_INVALID, "%s is not a regular file", path);
    }
    *fd = opened;
    *size_bytes = (uint64_t)info.st_size;
    return STATUS_OK;
}

static enum status too_large(const char *name, size_t max_bytes, struct error *err)
{
    return error_set(err, STATUS_EXHAUSTED, "%s is larger than the limit of %zu bytes", name,
                     max_bytes);
}

static enum status read_to_end(int fd, const char *name, size_t max_bytes, struct bytes *content,
                               struct error *err)
{
    char chunk[READ_CHUNK_BYTES];
    for (;;) {
        ssize_t count = read(fd, chunk, sizeof chunk);
        if (count < 0 && errno == EINTR)
            continue;
        if (count < 0)
            return error_errno(err, errno, "cannot read %s", name);
        if ((size_t)count > max_bytes - content->size)
            return too_large(name, max_bytes, err);
        if (!bytes_append(content, chunk, (size_t)count))
            return error_no_memory(err);
        if (count == 0)
            return STATUS_OK;
    }
}

enum status file_read_fd(int fd, const char *name, size_t max_bytes, struct bytes *out,
                         struct error *err)
{
    *out = (struct bytes){0};
    enum status status = read_to_end(fd, name, max_bytes, out, err);
    if (status != STATUS_OK)
        bytes_free(out);
    return status;
}

enum status file_read(const char *path, size_t max_bytes, struct bytes *out, struct error *err)
{
    *out = (struct bytes){0};
    int fd = -1;
    uint64_t size_bytes = 0;
    TRY(file_open_regular(path, &fd, &size_bytes, err));
    enum status status = size_bytes > max_bytes ? too_large(path, max_bytes, err)
                                                : file_read_fd(fd, path, max_bytes, out, err);
    close(fd);
    return status;
}

enum status file_write_fd(int fd, const char *name, const void *data, size_t size,
                          struct error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = write(fd, (const char *)data + done, size - done);
        if (count < 0 && errno != EINTR)
            return error_errno(err, errno, "cannot write %s", name);
        done += (size_t)MAX_OF(count, 0);
    }
    return STATUS_OK;
}

enum status file_read_at(int fd, const char *name, uint64_t offset, void *data, size_t size,
                         struct error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(fd, (char *)data + done, size - done, (off_t)(offset + done));
        if (count < 0 && errno != EINTR)
            return error_errno(err, errno, "cannot read %s", name);
        if (count == 0)
            return error_set(err, STATUS_CORRUPT, "%s is truncated: it ends before byte %" PRIu64,
                             name, offset + size);
        done += (size_t)MAX_OF(count, 0);
    }
    return STATUS_OK;
}

enum status file_make_parent(const char *path, struct error *err)
{
    struct path prefix;
    TRY(path_format(&prefix, err, "%s", path));
    for (char *slash = strchr(prefix.text, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (slash != prefix.text && mkdir(prefix.text, 0777) != 0) {
            int cause = errno == EEXIST ? ENOTDIR : errno;
            if (!file_is_folder(prefix.text))
                return error_errno(err, cause, "cannot make the folder %s", prefix.text);
        }
        *slash = '/';
    }
    return STATUS_OK;
}

enum status file_make_folders(const char *path, struct error *err)
{
    struct path inside;
    TRY(path_join(&inside, path, "", err));
    return file_make_parent(inside.text, err);
}

enum status file_draft_open(struct file_draft *draft, const char *target, struct error *err)
{
    draft->fd = -1;
    TRY(path_format(&draft->target, err, "%s", target));
    TRY(file_make_parent(target, err));
    /* Not mkstemp(), whose mode ignores the umask and would shut others out of a shared cache. */
    uint64_t tag = random_mix(clock_now_ns()) ^ (uint64_t)gettid();
    TRY(path_format(&draft->temporary, err, "%s.%016" PRIx64 ".tmp", target, tag));
    draft->fd = open(draft->temporary.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return draft->fd < 0 ? error_errno(err, errno, "cannot write %s", target) : STATUS_OK;
}

enum status file_draft_commit(struct file_draft *draft, struct error *err)
{
    if (fsync(draft->fd) != 0 || rename(draft->temporary.text, draft->target.text) != 0) {
        int cause = errno;
        file_draft_discard(draft);
        return error_errno(err, cause, "cannot write %s", draft->target.text);
    }
    close(draft->fd);
    draft->fd = -1;
    return STATUS_OK;
}

void file_draft_discard(struct file_draft *draft)
{
    if (draft->fd < 0)
        return;
    close(draft->fd);
    unlink(draft->temporary.text);
    draft->fd = -1;
}

enum status file_write_atomic(const char *path, const void *data, size_t size, struct error *err)
{
    struct file_draft draft;
    TRY(file_draft_open(&draft, path, err));
    enum status status = file_write_fd(draft.fd, path, data, size, err);
    if (status == STATUS_OK)
        return file_draft_commit(&draft, err);
    file_draft_discard(&draft);
    return status;
}

static enum status await_lock(int fd, const char *path, uint64_t timeout_ms, struct error *err)
{
    uint64_t start_ms = clock_now_ms();
    while (flock(fd, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK && errno != EINTR)
            return error_errno(err, errno, "cannot lock %s", path);
        if (clock_now_ms() - start_ms >= timeout_ms)
            return error_set(err, STATUS_DEADLINE, "another process holds the lock %s", path);
        nanosleep(&(struct timespec){.tv_nsec = LOCK_POLL_MS * 1000000L}, NULL);
    }
    return STATUS_OK;
}

/* Some programs delete a lock file as they release it; a lock on that file excludes nobody. */
static bool still_named(int fd, const char *path)
{
    struct stat held;
    struct stat named;
    return fstat(fd, &held) == 0 && stat(path, &named) == 0 && held.st_ino == named.st_ino;
}

enum status file_lock(const char *path, uint64_t timeout_ms, int *lock, struct error *err)
{
    TRY(file_make_parent(path, err));
    for (;;) {
        int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (fd < 0)
            return error_errno(err, errno, "cannot open the lock %s", path);
        enum status status = await_lock(fd, path, timeout_ms, err);
        if (status == STATUS_OK && still_named(fd, path)) {
            *lock = fd;
            return STATUS_OK;
        }
        close(fd);
        TRY(status);
    }
}

void file_unlock(int lock)
{
    if (lock >= 0)
        close(lock);
}

enum status file_user_cache(const char *name, struct path *out, struct error *err)
{
    const char *cache = getenv("XDG_CACHE_HOME");
    if (cache != NULL && cache[0] != '\0')
        return path_join(out, cache, name, err);
    const char *home = getenv("HOME");
    char scratch[PASSWD_BYTES];
    if (home == NULL || home[0] == '\0') {
        struct passwd entry;
        struct passwd *found = NULL;
        if (getpwuid_r(getuid(), &entry, scratch, sizeof scratch, &found) != 0 || found == NULL)
            return error_set(err, STATUS_PRECONDITION,
                             "this user has no home folder for a cache; set XDG_CACHE_HOME");
        home = entry.pw_dir;
    }
    TRY(path_join(out, home, ".cache", err));
    return path_join(out, out->text, name, err);
}
