/* parts.c: see parts.h. */
#include "model/load/gguf/parts.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/gguf_path.h"
#include "base/macros.h"
#include "model/load/gguf/ggml_tensor.h"

enum status gguf_check_place(const struct gguf *file, struct error *err)
{
    struct gguf_name name;
    int64_t index = 0;
    int64_t count = 0;
    gguf_name_parse(file->path, &name);
    TRY(gguf_get_integer(file, "split.no", 0, UINT16_MAX, &index, err));
    TRY(gguf_get_integer(file, "split.count", 0, UINT16_MAX, &count, err));
    count = MAX_OF(count, 1); /* Parts that were merged again have 0. */
    if (index + 1 != name.part || count != name.part_count)
        return error_set(err, STATUS_INVALID,
                         "%s is part %" PRId64 " of %" PRId64 " of its model, but is named as part "
                         "%u of %u; give each part the name that it was published with, such as "
                         "NAME-%05" PRId64 "-of-%05" PRId64 ".gguf",
                         file->path, index + 1, count, name.part, name.part_count, index + 1,
                         count);
    return STATUS_OK;
}

static enum status describe(const struct gguf *header, const struct gguf_tensor *listed,
                            bool may_lack_values, struct stored_tensor *tensor, struct error *err)
{
    tensor->rank = listed->dim_count;
    for (uint32_t i = 0; i < tensor->rank; i++)
        tensor->shape[i] = listed->dims[tensor->rank - 1 - i];
    tensor->offset_bytes = listed->offset;
    if (ggml_tensor_attach(tensor, listed->type, listed->elements, err) != STATUS_OK)
        return error_prefix(err, "%s", header->path);
    if (tensor->size_bytes <= listed->room_bytes ||
        (may_lack_values && header->file_bytes == header->header_bytes))
        return STATUS_OK;
    if (listed->offset + listed->room_bytes >= header->file_bytes)
        return error_set(err, STATUS_CORRUPT,
                         "%s is truncated: it has %" PRIu64
                         " bytes, but its tensor %s ends at %" PRIu64 "; download or copy it again",
                         header->path, header->file_bytes, tensor->name,
                         tensor->offset_bytes + tensor->size_bytes);
    return error_set(err, STATUS_CORRUPT, "%s is damaged: the tensor %s overlaps another",
                     header->path, tensor->name);
}

static enum status add_tensors(struct checkpoint *checkpoint, const struct checkpoint_file *file,
                               const struct gguf *header, struct error *err)
{
    const size_t total = checkpoint->tensor_count + header->tensor_count;
    if (total > GGUF_MAX_TENSORS)
        return error_set(err, STATUS_EXHAUSTED, "with %s, the model has more than %d tensors",
                         file->path, GGUF_MAX_TENSORS);
    struct stored_tensor *tensors =
        realloc(checkpoint->tensors, MAX_OF(total, 1) * sizeof *tensors);
    if (tensors == NULL)
        return error_no_memory(err);
    checkpoint->tensors = tensors;
    for (size_t i = 0; i < header->tensor_count; i++) {
        struct stored_tensor *tensor = &tensors[checkpoint->tensor_count++];
        *tensor = (struct stored_tensor){.name = strdup(header->tensors[i].name), .file = file};
        if (tensor->name == NULL)
            return error_no_memory(err);
        TRY(describe(header, &header->tensors[i], checkpoint->may_lack_values, tensor, err));
    }
    return STATUS_OK;
}

/* Each part says how many tensors there are in all. *stated is -1 until one has. */
static enum status check_stated(const struct gguf *header, int64_t *stated, struct error *err)
{
    int64_t own = *stated;
    TRY(gguf_get_integer(header, "split.tensors.count", 0, INT32_MAX, &own, err));
    if (*stated >= 0 && own != *stated)
        return error_set(err, STATUS_CORRUPT,
                         "%s is a part of a model of %" PRId64 " tensors, but the parts before it "
                         "are of one of %" PRId64 "; download all parts again",
                         header->path, own, *stated);
    *stated = own;
    return STATUS_OK;
}

static enum status add_part(struct checkpoint *checkpoint, const char *path, int64_t *stated,
                            struct error *err)
{
    const struct checkpoint_file *file = NULL;
    struct gguf *header = NULL;
    TRY(checkpoint_add_file(checkpoint, path, &file, err));
    TRY(gguf_read(file->fd, path, (uint64_t)file->opened.st_size, &header, err));
    enum status status = gguf_check_place(header, err);
    if (status == STATUS_OK)
        status = check_stated(header, stated, err);
    if (status == STATUS_OK)
        status = add_tensors(checkpoint, file, header, err);
    gguf_close(header);
    return status;
}

enum status gguf_add_parts(struct checkpoint *checkpoint, const char *path, struct error *err)
{
    struct path first;
    struct gguf_name name;
    TRY(gguf_first_part(path, &first, err));
    gguf_name_parse(first.text, &name);
    if (name.part_count > COUNT_OF(checkpoint->files))
        return error_set(err, STATUS_EXHAUSTED,
                         "%s is one of %u parts, and the limit is %zu; merge them with "
                         "llama-gguf-split",
                         first.text, name.part_count, COUNT_OF(checkpoint->files));
    int64_t stated = -1;
    for (uint32_t part = 1; part <= name.part_count; part++) {
        struct path own;
        TRY(gguf_part_path(first.text, part, &own, err));
        const enum status status = add_part(checkpoint, own.text, &stated, err);
        if (status == STATUS_NOT_FOUND && name.part_count > 1)
            return error_set(err, STATUS_NOT_FOUND,
                             "%s is missing; a split model needs all its %u parts in one folder",
                             own.text, name.part_count);
        TRY(status);
    }
    if (name.part_count > 1 && stated >= 0 && (uint64_t)stated != checkpoint->tensor_count)
        return error_set(err, STATUS_CORRUPT,
                         "%s and its other parts hold %zu tensors, not the %" PRId64
                         " that they state, so they are not of one model; download them again",
                         first.text, checkpoint->tensor_count, stated);
    if (checkpoint->tensor_count == 0)
        return error_set(err, STATUS_INVALID, "%s holds no weights: it is only a vocabulary",
                         first.text);
    return STATUS_OK;
}
