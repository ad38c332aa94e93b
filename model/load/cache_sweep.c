/* cache_sweep.c: removes what the cache can spare. Failing to is never an error. */
#include "model/load/cache_sweep.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "base/bytes.h"
#include "base/file.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/sha256.h"
#include "base/size.h"

enum {
    DEFAULT_DISK_SHARE = 4,
    DIGEST_LIFETIME_S = 90 * 24 * 3600,
};

struct idle_pack {
    char name[NAME_MAX + 1];
    struct timespec used;
    uint64_t bytes;
};

static DIR *open_folder(const char *cache_dir, const char *name)
{
    struct path path;
    struct error err;
    return path_join(&path, cache_dir, name, &err) == STATUS_OK ? opendir(path.text) : NULL;
}

/* The next file whose name starts with a digest, as all of ours do; NULL at the end. */
static const char *next_file(DIR *folder, struct stat *info)
{
    for (struct dirent *entry = readdir(folder); entry != NULL; entry = readdir(folder))
        if (strspn(entry->d_name, "0123456789abcdef") == SHA256_HEX_BYTES - 1 &&
            fstatat(dirfd(folder), entry->d_name, info, AT_SYMLINK_NOFOLLOW) == 0 &&
            S_ISREG(info->st_mode))
            return entry->d_name;
    return NULL;
}

static void sweep_digests(DIR *folder)
{
    struct stat info;
    for (const char *name = NULL; (name = next_file(folder, &info)) != NULL;)
        if (time(NULL) - info.st_mtime > DIGEST_LIFETIME_S)
            unlinkat(dirfd(folder), name, 0);
}

/* Removing a mapped pack would free nothing, and its next user would build a second copy. */
static bool is_idle(DIR *folder, const char *name)
{
    int fd = openat(dirfd(folder), name, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool idle = flock(fd, LOCK_EX | LOCK_NB) == 0;
    close(fd);
    return idle;
}

/* Removes drafts, appends a struct idle_pack for each such, and returns the size of all packs. */
static uint64_t survey(DIR *folder, struct bytes *idle)
{
    uint64_t total_bytes = 0;
    struct stat info;
    for (const char *name = NULL; (name = next_file(folder, &info)) != NULL;) {
        if (fnmatch("*" CACHE_PACK_ENDING ".*.tmp", name, 0) == 0)
            unlinkat(dirfd(folder), name, 0);
        if (fnmatch("*" CACHE_PACK_ENDING, name, 0) != 0)
            continue;
        struct idle_pack pack = {.used = info.st_mtim, .bytes = (uint64_t)info.st_size};
        memcpy(pack.name, name, strlen(name));
        total_bytes += pack.bytes;
        if (is_idle(folder, name))
            bytes_append(idle, &pack, sizeof pack);
    }
    return total_bytes;
}

static int compare_use(const void *left, const void *right)
{
    struct timespec a = ((const struct idle_pack *)left)->used;
    struct timespec b = ((const struct idle_pack *)right)->used;
    if (a.tv_sec != b.tv_sec)
        return a.tv_sec < b.tv_sec ? -1 : 1;
    return (a.tv_nsec > b.tv_nsec) - (a.tv_nsec < b.tv_nsec);
}

static uint64_t shortfall(uint64_t needed, uint64_t available)
{
    return needed > available ? needed - available : 0;
}

static void evict(DIR *folder, struct idle_pack *packs, size_t count, uint64_t over_limit_bytes,
                  uint64_t over_disk_bytes)
{
    uint64_t idle_bytes = 0;
    for (size_t i = 0; i < count; i++)
        idle_bytes += packs[i].bytes;
    if (count == 0 || over_disk_bytes > idle_bytes)
        return; /* The build will fail whatever is removed, so lose nothing for it. */
    qsort(packs, count, sizeof *packs, compare_use);
    uint64_t excess_bytes = MAX_OF(over_limit_bytes, over_disk_bytes);
    for (size_t i = 0; i < count && excess_bytes > 0; i++) {
        if (unlinkat(dirfd(folder), packs[i].name, 0) != 0)
            continue;
        log_info("removed the least recently used pack, %s (%s)", packs[i].name,
                 size_format(packs[i].bytes).text);
        excess_bytes = shortfall(excess_bytes, packs[i].bytes);
    }
}

static void sweep_packs(DIR *folder, uint64_t needed_bytes, uint64_t limit_bytes)
{
    struct bytes idle = {0};
    uint64_t total_bytes = survey(folder, &idle);
    uint64_t disk_bytes = UINT64_MAX;
    uint64_t free_bytes = UINT64_MAX;
    struct statvfs disk;
    if (fstatvfs(dirfd(folder), &disk) == 0 && disk.f_blocks > 0) {
        disk_bytes = (uint64_t)disk.f_blocks * disk.f_frsize;
        free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    }
    if (limit_bytes == 0)
        limit_bytes = disk_bytes / DEFAULT_DISK_SHARE;
    evict(folder, (struct idle_pack *)idle.data, idle.size / sizeof(struct idle_pack),
          shortfall(total_bytes + needed_bytes, limit_bytes), shortfall(needed_bytes, free_bytes));
    bytes_free(&idle);
}

void cache_sweep(const char *cache_dir, uint64_t needed_bytes, uint64_t limit_bytes)
{
    DIR *folder = open_folder(cache_dir, CACHE_DIGESTS_FOLDER);
    if (folder != NULL) {
        sweep_digests(folder);
        closedir(folder);
    }
    folder = open_folder(cache_dir, CACHE_PACKS_FOLDER);
    if (folder != NULL) {
        sweep_packs(folder, needed_bytes, limit_bytes);
        closedir(folder);
    }
}
