/* writeback.c: see writeback.h. */
#include "base/writeback.h"

#include <errno.h>
#include <fcntl.h>

enum {
    MAX_UNSAVED_BYTES = 32 << 20
};

/* Pages that wait for the disk cannot be reclaimed, and could fill a cgroup. A failure that this
 * wait sees, the closing fsync would not. */
enum status writeback_keep_pace(int fd, const char *name, uint64_t start, uint64_t new_bytes,
                                struct error *err)
{
    sync_file_range(fd, (off_t)start, (off_t)new_bytes, SYNC_FILE_RANGE_WRITE);
    const off_t due_bytes = (off_t)(start + new_bytes) - MAX_UNSAVED_BYTES;
    if (due_bytes > 0 && sync_file_range(fd, 0, due_bytes, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 &&
        errno != ENOSYS && errno != EINVAL && errno != EPERM && errno != EOPNOTSUPP)
        return error_errno(err, errno, "cannot write %s", name);
    return STATUS_OK;
}
