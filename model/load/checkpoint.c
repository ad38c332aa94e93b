/* checkpoint.c: finds a folder's weight files, and joins their tensors into one list. */
#include "model/load/checkpoint.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/gguf_path.h"
#include "model/load/gguf/parts.h"
#include "model/load/quantised/quantised.h"
#include "model/load/safetensors.h"
#include "model/load/weights_name.h"

enum status checkpoint_add_file(struct checkpoint *checkpoint, const char *path,
                                const struct checkpoint_file **out, struct error *err)
{
    struct checkpoint_file *file = &checkpoint->files[checkpoint->file_count];
    uint64_t size_bytes = 0;
    TRY(file_open_regular(path, &file->fd, &size_bytes, err));
    checkpoint->file_count++;
    file->path = strdup(path);
    if (file->path == NULL)
        return error_no_memory(err);
    if (fstat(file->fd, &file->opened) != 0)
        return error_errno(err, errno, "cannot read %s", path);
    *out = file;
    return STATUS_OK;
}

static enum status add_file(struct checkpoint *checkpoint, const char *path, struct error *err)
{
    const struct checkpoint_file *file = NULL;
    TRY(checkpoint_add_file(checkpoint, path, &file, err));
    return safetensors_add_tensors(checkpoint, file, err);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct stored_tensor *)a)->name, ((const struct stored_tensor *)b)->name);
}

static enum status sort_tensors(struct checkpoint *checkpoint, struct error *err)
{
    struct stored_tensor *tensors = checkpoint->tensors;
    assert(tensors != NULL); /* Every file adds at least one. */
    qsort(tensors, checkpoint->tensor_count, sizeof *tensors, compare_names);
    for (size_t i = 1; i < checkpoint->tensor_count; i++)
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return error_set(err, STATUS_CORRUPT, "the tensor %.200s is in both %s and %s",
                             tensors[i].name, tensors[i - 1].file->path, tensors[i].file->path);
    return STATUS_OK;
}

static enum status add_shards(struct checkpoint *checkpoint, const char *folder,
                              const struct shard_index *index, struct error *err)
{
    for (uint32_t i = 0; i < index->shard_count; i++) {
        struct path path;
        TRY(path_join(&path, folder, index->shards[i], err));
        TRY(add_file(checkpoint, path.text, err));
    }
    TRY(sort_tensors(checkpoint, err));
    const char *tensor_name = NULL;
    json_t *file_name = NULL;
    json_object_foreach (index->weight_map, tensor_name, file_name) {
        if (checkpoint_find(checkpoint, tensor_name) == NULL)
            return error_set(err, STATUS_CORRUPT,
                             "%s/" SHARD_INDEX_NAME " puts the tensor %.200s in %s, which lacks it",
                             folder, tensor_name, json_string_value(file_name));
    }
    return STATUS_OK;
}

static bool has_entry(const char *folder, const char *name)
{
    struct error ignored;
    struct path path;
    struct stat info;
    return path_join(&path, folder, name, &ignored) == STATUS_OK && lstat(path.text, &info) == 0;
}

static enum status add_only_file(struct checkpoint *checkpoint, const char *folder,
                                 const char *name, struct error *err)
{
    struct path path;
    TRY(path_join(&path, folder, name, err));
    TRY(add_file(checkpoint, path.text, err));
    return sort_tensors(checkpoint, err);
}

static enum status add_otherwise_named(struct checkpoint *checkpoint, const char *folder,
                                       struct error *err)
{
    struct path name;
    if ((weights_name_from_settings(folder, &name) && has_entry(folder, name.text)) ||
        weights_name_from_folder(folder, &name))
        return add_only_file(checkpoint, folder, name.text, err);
    return error_set(err, STATUS_NOT_FOUND,
                     "%s has neither " SINGLE_WEIGHTS_NAME " nor " SHARD_INDEX_NAME
                     ", nor just one other .safetensors file; weights in any other format must be "
                     "converted to safetensors or GGUF",
                     folder);
}

static enum status add_folder(struct checkpoint *checkpoint, const char *folder, struct error *err)
{
    if (gguf_path_is_model(folder)) {
        TRY(gguf_add_parts(checkpoint, folder, err));
        return sort_tensors(checkpoint, err);
    }
    if (has_entry(folder, SINGLE_WEIGHTS_NAME))
        return add_only_file(checkpoint, folder, SINGLE_WEIGHTS_NAME, err);
    struct shard_index index;
    enum status status = shard_index_read(folder, &index, err);
    if (status == STATUS_NOT_FOUND)
        return add_otherwise_named(checkpoint, folder, err);
    TRY(status);
    status = add_shards(checkpoint, folder, &index, err);
    shard_index_free(&index);
    return status;
}

static enum status open_files(const char *folder, bool may_lack_values, struct checkpoint **out,
                              struct error *err)
{
    struct checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (checkpoint == NULL)
        return error_no_memory(err);
    checkpoint->may_lack_values = may_lack_values;
    enum status status = add_folder(checkpoint, folder, err);
    if (status != STATUS_OK) {
        checkpoint_close(checkpoint);
        return status;
    }
    *out = checkpoint;
    return STATUS_OK;
}

enum status checkpoint_open(const char *folder, struct checkpoint **out, struct error *err)
{
    return open_files(folder, false, out, err);
}

enum status checkpoint_open_headers(const char *folder, struct checkpoint **out, struct error *err)
{
    return open_files(folder, true, out, err);
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    if (checkpoint == NULL)
        return;
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        close(checkpoint->files[i].fd);
        free(checkpoint->files[i].path);
    }
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        free(checkpoint->tensors[i].name);
        free(checkpoint->tensors[i].details);
    }
    free(checkpoint->tensors);
    quantised_parts_free(checkpoint->parts);
    free(checkpoint);
}

static int compare_to_name(const void *name, const void *tensor)
{
    return strcmp(name, ((const struct stored_tensor *)tensor)->name);
}

const struct stored_tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name)
{
    return bsearch(name, checkpoint->tensors, checkpoint->tensor_count, sizeof *checkpoint->tensors,
                   compare_to_name);
}

enum status checkpoint_check_unchanged(const struct checkpoint *checkpoint, struct error *err)
{
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        const struct checkpoint_file *file = &checkpoint->files[i];
        struct stat now;
        if (fstat(file->fd, &now) != 0 || now.st_size != file->opened.st_size ||
            now.st_mtim.tv_sec != file->opened.st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != file->opened.st_mtim.tv_nsec)
            return error_set(err, STATUS_ABORTED,
                             "%s changed while it was being read; try again once it is complete",
                             file->path);
    }
    return STATUS_OK;
}
