/* hub_export.c: copies a model into a folder of real files, and never overwrites other content. */
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/gguf_path.h"
#include "base/macros.h"
#include "base/progress.h"
#include "net/hub.h"
#include "net/hub_walk.h"

enum {
    CHUNK_BYTES = 64 * 1024
};

struct copy {
    const char *folder, *target;
    struct path from, to; /* The file in hand. */
    int from_fd;
    uint64_t size;
    struct progress progress;
};

static enum status select_file(struct copy *copy, const char *name, struct error *err)
{
    TRY(path_join(&copy->from, copy->folder, name, err));
    return path_join(&copy->to, copy->target, name, err);
}

static enum status in_the_way(const struct copy *copy, struct error *err)
{
    return error_set(err, STATUS_EXISTS,
                     "%s exists, and is not this model's; remove it, or choose another folder",
                     copy->to.text);
}

/* Writes the source to fd, or compares it with what fd holds. */
static enum status stream(struct copy *copy, int fd, bool compare, struct error *err)
{
    char chunk[CHUNK_BYTES];
    char existing[CHUNK_BYTES];
    for (uint64_t done = 0; done < copy->size;) {
        size_t size = MIN_OF(copy->size - done, CHUNK_BYTES);
        TRY(file_read_at(copy->from_fd, copy->from.text, done, chunk, size, err));
        TRY(compare ? file_read_at(fd, copy->to.text, done, existing, size, err)
                    : file_write_fd(fd, copy->to.text, chunk, size, err));
        if (compare && memcmp(chunk, existing, size) != 0)
            return in_the_way(copy, err);
        done += size;
        progress_update(&copy->progress, done);
    }
    return STATUS_OK;
}

static enum status compare_file(struct copy *copy, struct error *err)
{
    int fd = -1;
    uint64_t size = 0;
    TRY(file_open_regular(copy->to.text, &fd, &size, err));
    enum status status = size == copy->size ? stream(copy, fd, true, err) : in_the_way(copy, err);
    close(fd);
    return status;
}

static enum status copy_file(struct copy *copy, struct error *err)
{
    struct file_draft draft;
    TRY(file_draft_open(&draft, copy->to.text, err));
    enum status status = stream(copy, draft.fd, false, err);
    if (status == STATUS_OK)
        return file_draft_commit(&draft, err);
    file_draft_discard(&draft);
    return status;
}

static enum status with_source(struct copy *copy, const char *verb, const char *name,
                               enum status (*action)(struct copy *, struct error *),
                               struct error *err)
{
    TRY(file_open_regular(copy->from.text, &copy->from_fd, &copy->size, err));
    char label[sizeof copy->progress.label];
    snprintf(label, sizeof label, "%s %s", verb, name);
    progress_start(&copy->progress, label, copy->size, NULL);
    enum status status = action(copy, err);
    progress_finish(&copy->progress);
    close(copy->from_fd);
    return status;
}

static enum status visit_to_compare(void *context, const char *name, bool *present,
                                    struct error *err)
{
    struct copy *copy = context;
    TRY(select_file(copy, name, err));
    *present = file_is_regular(copy->from.text);
    if (!*present || access(copy->to.text, F_OK) != 0)
        return STATUS_OK;
    return with_source(copy, "comparing", name, compare_file, err);
}

static enum status visit_to_copy(void *context, const char *name, bool *present, struct error *err)
{
    struct copy *copy = context;
    TRY(select_file(copy, name, err));
    *present = file_is_regular(copy->from.text);
    struct stat info;
    if (!*present || (lstat(copy->to.text, &info) == 0 && S_ISREG(info.st_mode)))
        return STATUS_OK;
    return with_source(copy, "copying", name, copy_file, err);
}

static enum status export_folder(const char *folder, const char *target, struct error *err)
{
    struct copy copy = {.folder = folder, .target = target};
    /* Another model's leftovers would be read as this one's. */
    for (const char *const *name = hub_fixed_names; *name != NULL; name++) {
        TRY(select_file(&copy, *name, err));
        if (file_is_regular(copy.to.text) && !file_is_regular(copy.from.text))
            return in_the_way(&copy, err);
    }
    struct hub_walk walk = {folder, folder, HUB_FILES_ALL, visit_to_compare, .context = &copy};
    TRY(hub_walk(&walk, err));
    walk.visit = visit_to_copy;
    return hub_walk(&walk, err);
}

static enum status visit_parts(struct copy *copy, const char *first,
                               enum status (*visit)(void *, const char *, bool *, struct error *),
                               struct error *err)
{
    struct gguf_name name;
    (void)gguf_name_parse(first, &name);
    for (uint32_t part = 1; part <= name.part_count; part++) {
        struct path part_name;
        bool present = false;
        TRY(gguf_part_path(first, part, &part_name, err));
        TRY(visit(copy, part_name.text, &present, err));
        if (!present)
            return error_set(err, STATUS_NOT_FOUND, "the part %s is missing", copy->from.text);
    }
    return STATUS_OK;
}

/* GGUF models may share a folder, so the copy is named by its file. */
static enum status export_gguf(const char *path, const char *target, struct path *result,
                               struct error *err)
{
    struct path first;
    struct path folder;
    TRY(gguf_first_part(path, &first, err));
    const char *name = basename(first.text);
    TRY(path_format(&folder, err, "%.*s", (int)(name - first.text), first.text));
    struct copy copy = {.folder = folder.text, .target = target};
    TRY(visit_parts(&copy, name, visit_to_compare, err));
    TRY(visit_parts(&copy, name, visit_to_copy, err));
    return path_join(result, target, name, err);
}

enum status hub_export(const char *path, const char *target, struct path *copy, struct error *err)
{
    if (gguf_path_is_model(path))
        return export_gguf(path, target, copy, err);
    TRY(export_folder(path, target, err));
    return path_format(copy, err, "%s", target);
}
