/* quantize_output.c: see quantize_output.h. */
#include "cli/quantize_output.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/size.h"

static const int ending_signals[] = {SIGINT, SIGTERM, SIGHUP};

static struct path doomed_draft; /* A signal handler takes no argument. */

static void remove_draft_and_end(int number)
{
    unlink(doomed_draft.text);
    signal(number, SIG_DFL);
    raise(number);
}

/* A signal that is ignored, as under nohup, stays so. */
static void handle_ending_signals(void (*handler)(int))
{
    for (size_t i = 0; i < COUNT_OF(ending_signals); i++) {
        struct sigaction present;
        if (sigaction(ending_signals[i], NULL, &present) == 0 && present.sa_handler != SIG_IGN)
            signal(ending_signals[i], handler);
    }
}

static enum status find_folder(const char *path, struct path *folder, struct error *err)
{
    struct path copy;
    TRY(path_format(&copy, err, "%s", path));
    return path_format(folder, err, "%s", dirname(copy.text));
}

enum status output_check_target(struct output_target target, struct error *err)
{
    struct path folder;
    struct stat found;
    TRY(find_folder(target.path, &folder, err));
    if (!file_is_folder(folder.text))
        return error_set(err, STATUS_NOT_FOUND, "cannot write %s: there is no folder %s",
                         target.path, folder.text);
    if (access(folder.text, W_OK) != 0)
        return error_errno(err, errno, "cannot write %s", target.path);
    if (stat(target.path, &found) == 0 && !S_ISREG(found.st_mode))
        return error_set(err, STATUS_INVALID, "cannot write %s: it exists, and is not a file",
                         target.path);
    if (!target.replaces && lstat(target.path, &found) == 0)
        return error_set(err, STATUS_EXISTS, "%s exists; --force replaces it", target.path);
    return STATUS_OK;
}

enum status output_check_apart(struct output_target target, const struct checkpoint *input,
                               struct error *err)
{
    struct stat found;
    const bool exists = stat(target.path, &found) == 0;
    for (uint32_t i = 0; exists && i < input->file_count; i++)
        if (found.st_dev == input->files[i].opened.st_dev &&
            found.st_ino == input->files[i].opened.st_ino)
            return error_set(err, STATUS_INVALID, "%s is the model itself; write to another file",
                             target.path);
    return STATUS_OK;
}

enum status output_check_room(struct output_target target, uint64_t size_bytes, struct error *err)
{
    struct path folder;
    struct statvfs disk;
    TRY(find_folder(target.path, &folder, err));
    if (statvfs(folder.text, &disk) != 0 || disk.f_blocks == 0) /* Not every file system says. */
        return STATUS_OK;
    const uint64_t free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (free_bytes < size_bytes)
        return error_set(err, STATUS_EXHAUSTED, "%s needs %s, but its disk has only %s free",
                         target.path, size_format(size_bytes).text, size_format(free_bytes).text);
    return STATUS_OK;
}

enum status output_open(struct output_target target, uint64_t size_bytes, struct file_draft *draft,
                        struct error *err)
{
    sigset_t ending, before;
    sigemptyset(&ending);
    for (size_t i = 0; i < COUNT_OF(ending_signals); i++)
        sigaddset(&ending, ending_signals[i]);
    pthread_sigmask(SIG_BLOCK, &ending, &before);
    enum status status = file_draft_open(draft, target.path, err);
    if (status == STATUS_OK) {
        doomed_draft = draft->temporary;
        handle_ending_signals(remove_draft_and_end);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    TRY(status);

    /* Taking the room now shows a quota at once. Not every file system can. */
    const bool full = fallocate(draft->fd, 0, 0, (off_t)size_bytes) != 0 &&
                      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG);
    if (!full && ftruncate(draft->fd, (off_t)size_bytes) == 0)
        return STATUS_OK;
    status =
        error_errno(err, errno, "cannot write %s of %s", target.path, size_format(size_bytes).text);
    return output_close(target, draft, status, err);
}

enum status output_close(struct output_target target, struct file_draft *draft, enum status written,
                         struct error *err)
{
    /* The name may have been taken meanwhile. */
    enum status status = written == STATUS_OK ? output_check_target(target, err) : written;
    if (status == STATUS_OK)
        status = file_draft_commit(draft, err);
    file_draft_discard(draft);
    handle_ending_signals(SIG_DFL);
    return status;
}
