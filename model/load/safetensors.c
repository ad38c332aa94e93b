/* safetensors.c: 8 bytes of header length, a JSON header, then the tensors' bytes. */
#include "model/load/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/macros.h"
#include "kernels/half.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read without swapping bytes");

#define LFS_POINTER_START "version "

enum {
    LENGTH_BYTES = 8,
    MAX_HEADER_BYTES = 100000000, /* The format's own limit. */
    HALF_CHUNK_VALUES = 32 * 1024,
};

static enum status read_floats(const struct stored_tensor *tensor, uint64_t first, size_t count,
                               float *out, struct error *err)
{
    return file_read_at(tensor->file->fd, tensor->file->path,
                        tensor->offset_bytes + first * sizeof *out, out, count * sizeof *out, err);
}

static enum status read_halves(const struct stored_tensor *tensor, uint64_t first, size_t count,
                               float *out, struct error *err)
{
    uint16_t halves[HALF_CHUNK_VALUES];
    for (size_t done = 0; done < count; done += HALF_CHUNK_VALUES) {
        size_t chunk = MIN_OF(count - done, HALF_CHUNK_VALUES);
        TRY(file_read_at(tensor->file->fd, tensor->file->path,
                         tensor->offset_bytes + (first + done) * sizeof *halves, halves,
                         chunk * sizeof *halves, err));
        if (tensor->layout == LAYOUT_BF16)
            for (size_t i = 0; i < chunk; i++)
                out[done + i] = bf16_to_float(halves[i]);
        else
            for (size_t i = 0; i < chunk; i++)
                out[done + i] = f16_to_float(halves[i]);
    }
    return STATUS_OK;
}

/* Types that no weight may have are still sized, since masks and other spare buffers have them. */
static const struct stored_type {
    const char *name;
    uint32_t value_bytes;
    enum layout layout; /* LAYOUT_COUNT if it cannot be read. */
} types[] = {
    {"F32", 4, LAYOUT_F32},       {"F16", 2, LAYOUT_F16},       {"BF16", 2, LAYOUT_BF16},
    {"F64", 8, LAYOUT_COUNT},     {"I64", 8, LAYOUT_COUNT},     {"U64", 8, LAYOUT_COUNT},
    {"I32", 4, LAYOUT_COUNT},     {"U32", 4, LAYOUT_COUNT},     {"I16", 2, LAYOUT_COUNT},
    {"U16", 2, LAYOUT_COUNT},     {"I8", 1, LAYOUT_COUNT},      {"U8", 1, LAYOUT_COUNT},
    {"F8_E4M3", 1, LAYOUT_COUNT}, {"F8_E5M2", 1, LAYOUT_COUNT}, {"BOOL", 1, LAYOUT_COUNT},
};

static enum status parse_type(const json_t *entry, struct stored_tensor *tensor, struct error *err)
{
    const char *name = json_string_value(json_member(entry, "dtype"));
    if (name == NULL)
        return error_set(err, STATUS_CORRUPT, "it has no \"dtype\"");
    for (const struct stored_type *type = types; type < types + COUNT_OF(types); type++) {
        if (strcmp(name, type->name) != 0)
            continue;
        tensor->type = type->name;
        tensor->layout = type->layout;
        tensor->size_bytes = type->value_bytes;
        if (type->layout != LAYOUT_COUNT)
            tensor->read = type->layout == LAYOUT_F32 ? read_floats : read_halves;
        return STATUS_OK;
    }
    return error_set(err, STATUS_UNSUPPORTED,
                     "the type %.40s is not supported; F32, F16 and BF16 are", name);
}

static bool get_count(const json_t *array, size_t index, uint64_t *out)
{
    const json_t *value = json_array_get(array, index);
    *out = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static enum status parse_tensor(const json_t *entry, uint64_t data_start,
                                struct stored_tensor *tensor, struct error *err)
{
    TRY(parse_type(entry, tensor, err));
    const json_t *shape = json_member(entry, "shape");
    if (!json_is_array(shape) || json_array_size(shape) > TENSOR_MAX_RANK)
        return error_set(err, STATUS_CORRUPT, "its \"shape\" must list at most %d sizes",
                         TENSOR_MAX_RANK);
    tensor->rank = (uint32_t)json_array_size(shape);
    for (uint32_t i = 0; i < tensor->rank; i++)
        if (!get_count(shape, i, &tensor->shape[i]) ||
            __builtin_mul_overflow(tensor->size_bytes, tensor->shape[i], &tensor->size_bytes))
            return error_set(err, STATUS_CORRUPT, "its \"shape\" is impossible");

    const json_t *offsets = json_member(entry, "data_offsets");
    uint64_t begin = 0;
    uint64_t end = 0;
    if (json_array_size(offsets) != 2 || !get_count(offsets, 0, &begin) ||
        !get_count(offsets, 1, &end) || end < begin)
        return error_set(err, STATUS_CORRUPT, "its \"data_offsets\" are not a start and an end");
    if (end - begin != tensor->size_bytes)
        return error_set(err, STATUS_CORRUPT,
                         "its shape needs %" PRIu64 " bytes, but its offsets span %" PRIu64,
                         tensor->size_bytes, end - begin);
    tensor->offset_bytes = data_start + begin;
    return STATUS_OK;
}

static int compare_places(const void *left, const void *right)
{
    const struct stored_tensor *a = left;
    const struct stored_tensor *b = right;
    if (a->offset_bytes != b->offset_bytes)
        return a->offset_bytes < b->offset_bytes ? -1 : 1;
    return (a->size_bytes > b->size_bytes) - (a->size_bytes < b->size_bytes);
}

static enum status check_coverage(const struct checkpoint_file *file, uint64_t data_start,
                                  struct stored_tensor *tensors, size_t count, struct error *err)
{
    qsort(tensors, count, sizeof *tensors, compare_places);
    uint64_t end = data_start;
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].offset_bytes != end)
            return error_set(err, STATUS_CORRUPT, "%s is damaged: the tensor %.200s %s", file->path,
                             tensors[i].name,
                             tensors[i].offset_bytes < end ? "overlaps another" : "follows a gap");
        end += tensors[i].size_bytes;
    }
    uint64_t file_bytes = (uint64_t)file->opened.st_size;
    if (end != file_bytes)
        return error_set(err, STATUS_CORRUPT,
                         "%s is %s: it has %" PRIu64 " bytes, but its header describes %" PRIu64
                         "; download or copy it again",
                         file->path, end > file_bytes ? "truncated" : "too long", file_bytes, end);
    return STATUS_OK;
}

static enum status add_entries(struct checkpoint *checkpoint, const struct checkpoint_file *file,
                               json_t *header, uint64_t data_start, struct error *err)
{
    json_object_del(header, "__metadata__");
    size_t first = checkpoint->tensor_count;
    size_t count = json_object_size(header);
    if (count == 0)
        return error_set(err, STATUS_CORRUPT, "%s holds no tensors", file->path);
    struct stored_tensor *tensors = realloc(checkpoint->tensors, (first + count) * sizeof *tensors);
    if (tensors == NULL)
        return error_no_memory(err);
    checkpoint->tensors = tensors;
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (header, name, entry) {
        struct stored_tensor *tensor = &tensors[checkpoint->tensor_count++];
        *tensor = (struct stored_tensor){.name = strdup(name), .file = file};
        if (tensor->name == NULL)
            return error_no_memory(err);
        if (parse_tensor(entry, data_start, tensor, err) != STATUS_OK)
            return error_prefix(err, "%s, tensor %.200s", file->path, name);
    }
    return check_coverage(file, data_start, tensors + first, count, err);
}

static enum status read_header_length(const struct checkpoint_file *file, uint64_t *length,
                                      struct error *err)
{
    TRY(file_read_at(file->fd, file->path, 0, length, LENGTH_BYTES, err));
    if (memcmp(length, LFS_POINTER_START, LENGTH_BYTES) == 0)
        return error_set(err, STATUS_CORRUPT,
                         "%s is a Git LFS pointer, not the weights; run \"git lfs pull\" there",
                         file->path);
    if (*length > MAX_HEADER_BYTES)
        return error_set(err, STATUS_CORRUPT,
                         "%s is not a safetensors file: it claims a header of %" PRIu64
                         " bytes, and the limit is %d",
                         file->path, *length, MAX_HEADER_BYTES);
    if (LENGTH_BYTES + *length > (uint64_t)file->opened.st_size)
        return error_set(err, STATUS_CORRUPT,
                         "%s is truncated: it ends inside its header; download or copy it again",
                         file->path);
    return STATUS_OK;
}

enum status safetensors_add_tensors(struct checkpoint *checkpoint,
                                    const struct checkpoint_file *file, struct error *err)
{
    uint64_t length = 0;
    TRY(read_header_length(file, &length, err));
    char *text = malloc(length + 1);
    if (text == NULL)
        return error_no_memory(err);
    json_t *header = NULL;
    enum status status = file_read_at(file->fd, file->path, LENGTH_BYTES, text, length, err);
    if (status == STATUS_OK)
        status = json_parse(file->path, text, length, &header, err);
    free(text);
    if (status == STATUS_INVALID) {
        err->status = STATUS_CORRUPT;
        return error_prefix(err, "damaged safetensors header");
    }
    TRY(status);
    status = add_entries(checkpoint, file, header, LENGTH_BYTES + length, err);
    json_decref(header);
    return status;
}
