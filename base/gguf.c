/* gguf.c: parses and checks a GGUF header.
 *
 * Nothing in a file says how long its header is. So a first walk reads on for as long as the header
 * goes, checking every length, and a second, over bytes that no longer move, records pointers. */
#include "base/gguf.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/utf8.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "values are copied as they are stored");

enum {
    READ_AHEAD_BYTES = 256 * 1024,
};

#define LFS_POINTER_START "version https://git-lfs"

struct parser {
    struct gguf file; /* What callers see. The rest owns its memory. */
    struct gguf_value *values;
    struct gguf_tensor *tensors;
    char *path;
    char *texts; /* Keys, names and single strings, each with a NUL. NULL in the first walk. */
    size_t texts_bytes;
    uint8_t *loaded; /* The start of the file. */
    size_t loaded_bytes;
    size_t position;
    int fd;
    struct error *err;
};

/* Moves past count items, which are then loaded. */
static enum status advance(struct parser *p, uint64_t count, size_t item_bytes)
{
    if (count > (p->file.file_bytes - p->position) / item_bytes)
        return error_set(p->err, STATUS_CORRUPT,
                         "%s is truncated or damaged: at byte %zu its header needs more than the "
                         "file's %" PRIu64 " bytes; download it again",
                         p->path, p->position, p->file.file_bytes);
    if (count > (GGUF_MAX_HEADER_BYTES - p->position) / item_bytes)
        return error_set(p->err, STATUS_EXHAUSTED,
                         "the header of %s is larger than the limit of %d MiB", p->path,
                         GGUF_MAX_HEADER_BYTES >> 20);
    p->position += count * item_bytes;
    if (p->position <= p->loaded_bytes)
        return STATUS_OK;
    size_t limit = MIN_OF(p->file.file_bytes, GGUF_MAX_HEADER_BYTES);
    size_t wanted = MIN_OF(p->position + p->position / 4 + READ_AHEAD_BYTES, limit);
    uint8_t *grown = realloc(p->loaded, wanted);
    if (grown == NULL)
        return error_no_memory(p->err);
    p->loaded = grown;
    size_t had = p->loaded_bytes;
    p->loaded_bytes = wanted;
    return file_read_at(p->fd, p->path, had, grown + had, wanted - had, p->err);
}

static enum status take(struct parser *p, void *out, size_t size)
{
    TRY(advance(p, size, 1));
    memcpy(out, p->loaded + p->position - size, size);
    return STATUS_OK;
}

/* The result lasts until the next advance. */
static enum status take_string(struct parser *p, struct gguf_string *out)
{
    uint64_t size = 0;
    TRY(take(p, &size, sizeof size));
    TRY(advance(p, size, 1));
    *out = (struct gguf_string){(const char *)p->loaded + p->position - size, size};
    return STATUS_OK;
}

static const char *keep_text(struct parser *p, struct gguf_string string)
{
    size_t start = p->texts_bytes;
    p->texts_bytes += string.size + 1;
    if (p->texts == NULL)
        return NULL;
    p->texts[start + string.size] = '\0';
    return memcpy(p->texts + start, string.data, string.size);
}

static bool is_name(struct gguf_string name)
{
    if (name.size == 0 || name.size > GGUF_MAX_NAME_BYTES)
        return false;
    for (size_t i = 0; i < name.size; i++)
        if ((uint8_t)name.data[i] < 0x20 || name.data[i] == 0x7f)
            return false;
    return utf8_validate(name.data, name.size, NULL);
}

/* shown is for messages, in either walk. */
static enum status take_name(struct parser *p, const char **kept,
                             char shown[GGUF_MAX_NAME_BYTES + 1])
{
    size_t start = p->position;
    struct gguf_string name;
    TRY(take_string(p, &name));
    if (!is_name(name))
        return error_set(p->err, STATUS_CORRUPT,
                         "%s is damaged: the name at byte %zu is not printable text of 1 to %d "
                         "bytes",
                         p->path, start, GGUF_MAX_NAME_BYTES);
    memcpy(shown, name.data, name.size);
    shown[name.size] = '\0';
    *kept = keep_text(p, name);
    return STATUS_OK;
}

static enum status take_elements(struct parser *p, struct gguf_value *value)
{
    if (value->type != GGUF_STRING)
        return advance(p, value->count, gguf_type_bytes(value->type));
    struct gguf_string string;
    for (size_t i = 0; i < value->count; i++) {
        TRY(take_string(p, &string));
        if (!value->is_array)
            value->text = keep_text(p, string);
    }
    return STATUS_OK;
}

static enum status take_value(struct parser *p, struct gguf_value *value)
{
    char key[GGUF_MAX_NAME_BYTES + 1];
    uint32_t type = 0;
    uint64_t count = 1;
    TRY(take_name(p, &value->key, key));
    TRY(take(p, &type, sizeof type));
    value->is_array = type == GGUF_ARRAY;
    if (value->is_array) {
        TRY(take(p, &type, sizeof type));
        TRY(take(p, &count, sizeof count));
    }
    if (type == GGUF_ARRAY)
        return error_set(p->err, STATUS_UNSUPPORTED,
                         "%s: %s is an array of arrays, which is not supported", p->path, key);
    if (type >= GGUF_TYPE_COUNT)
        return error_set(p->err, STATUS_CORRUPT, "%s is damaged: %s has the unknown type %" PRIu32,
                         p->path, key, type);
    value->type = type;
    value->count = count;
    size_t start = p->position;
    TRY(take_elements(p, value));
    value->data = p->loaded + start;
    value->size = p->position - start;
    return STATUS_OK;
}

static enum status take_tensor(struct parser *p, struct gguf_tensor *tensor)
{
    char name[GGUF_MAX_NAME_BYTES + 1];
    TRY(take_name(p, &tensor->name, name));
    TRY(take(p, &tensor->dim_count, sizeof tensor->dim_count));
    if (tensor->dim_count > GGUF_MAX_DIMS)
        return error_set(p->err, STATUS_CORRUPT,
                         "%s is damaged: tensor %s has %" PRIu32 " dimensions, of at most %d",
                         p->path, name, tensor->dim_count, GGUF_MAX_DIMS);
    tensor->elements = 1;
    for (uint32_t d = 0; d < GGUF_MAX_DIMS; d++) {
        uint64_t dim = 1;
        if (d < tensor->dim_count)
            TRY(take(p, &dim, sizeof dim));
        if (dim == 0 || dim > GGUF_MAX_ELEMENTS / tensor->elements)
            return error_set(p->err, STATUS_CORRUPT,
                             "%s is damaged: tensor %s has the impossible dimension %" PRIu64,
                             p->path, name, dim);
        tensor->dims[d] = dim;
        tensor->elements *= dim;
    }
    TRY(take(p, &tensor->type, sizeof tensor->type));
    return take(p, &tensor->offset, sizeof tensor->offset);
}

static enum status walk(struct parser *p, size_t start)
{
    p->position = start;
    p->texts_bytes = 0;
    for (size_t i = 0; i < p->file.value_count; i++)
        TRY(take_value(p, &p->values[i]));
    for (size_t i = 0; i < p->file.tensor_count; i++)
        TRY(take_tensor(p, &p->tensors[i]));
    return STATUS_OK;
}

static bool starts_with(const struct parser *p, const char *text)
{
    return p->loaded_bytes >= strlen(text) && memcmp(p->loaded, text, strlen(text)) == 0;
}

static enum status take_magic(struct parser *p)
{
    if (p->file.file_bytes == 0)
        return error_set(p->err, STATUS_CORRUPT, "%s is empty; download it again", p->path);
    TRY(advance(p, strlen(GGUF_MAGIC), 1));
    if (starts_with(p, GGUF_MAGIC))
        return STATUS_OK;
    if (starts_with(p, LFS_POINTER_START))
        return error_set(p->err, STATUS_INVALID,
                         "%s is a Git LFS pointer, not the model; run `git lfs pull`", p->path);
    if (starts_with(p, "lmgg") || starts_with(p, "fmgg") || starts_with(p, "tjgg"))
        return error_set(p->err, STATUS_UNSUPPORTED,
                         "%s is in the GGML format that came before GGUF; use a newer conversion",
                         p->path);
    return error_set(p->err, STATUS_INVALID, "%s is not a GGUF file: it does not start with GGUF",
                     p->path);
}

static enum status take_version(struct parser *p)
{
    uint32_t version = 0;
    TRY(take(p, &version, sizeof version));
    if (version != 0 && (version & 0xFFFF) == 0)
        return error_set(p->err, STATUS_UNSUPPORTED,
                         "%s is a big-endian GGUF file; use a little-endian one", p->path);
    if (version != 2 && version != 3)
        return error_set(p->err, STATUS_UNSUPPORTED,
                         "%s is GGUF version %" PRIu32 "; use a file of version 2 or 3", p->path,
                         version);
    p->file.version = version;
    return STATUS_OK;
}

static enum status take_count(struct parser *p, const char *what, size_t limit, size_t *out)
{
    uint64_t count = 0;
    TRY(take(p, &count, sizeof count));
    if (count > limit)
        return error_set(p->err, STATUS_EXHAUSTED, "%s claims %" PRIu64 " %s; the limit is %zu",
                         p->path, count, what, limit);
    *out = count;
    return STATUS_OK;
}

static int by_key(const void *a, const void *b)
{
    return strcmp(((const struct gguf_value *)a)->key, ((const struct gguf_value *)b)->key);
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct gguf_tensor *)a)->name, ((const struct gguf_tensor *)b)->name);
}

static int by_offset(const void *a, const void *b)
{
    uint64_t left = ((const struct gguf_tensor *)a)->offset;
    uint64_t right = ((const struct gguf_tensor *)b)->offset;
    return left == right ? by_name(a, b) : (left > right) - (left < right);
}

static enum status sort_names(struct parser *p)
{
    qsort(p->values, p->file.value_count, sizeof *p->values, by_key);
    for (size_t i = 1; i < p->file.value_count; i++)
        if (by_key(&p->values[i - 1], &p->values[i]) == 0)
            return error_set(p->err, STATUS_CORRUPT, "%s has the key %s twice", p->path,
                             p->values[i].key);
    qsort(p->tensors, p->file.tensor_count, sizeof *p->tensors, by_name);
    for (size_t i = 1; i < p->file.tensor_count; i++)
        if (by_name(&p->tensors[i - 1], &p->tensors[i]) == 0)
            return error_set(p->err, STATUS_CORRUPT, "%s has the tensor %s twice", p->path,
                             p->tensors[i].name);
    return STATUS_OK;
}

static enum status find_data(struct parser *p)
{
    int64_t alignment = GGUF_DEFAULT_ALIGNMENT;
    TRY(gguf_get_integer(&p->file, "general.alignment", 1, GGUF_MAX_ALIGNMENT, &alignment, p->err));
    if ((alignment & (alignment - 1)) != 0)
        return error_set(p->err, STATUS_CORRUPT,
                         "%s: general.alignment is %" PRId64 ", but must be a power of two",
                         p->path, alignment);
    p->file.alignment = (uint32_t)alignment;
    p->file.data_offset = ROUND_UP(p->file.header_bytes, (uint64_t)alignment);
    return STATUS_OK;
}

static enum status place_tensors(struct parser *p)
{
    const struct gguf *file = &p->file;
    if (file->file_bytes == file->header_bytes) {
        for (size_t i = 0; i < file->tensor_count; i++)
            p->tensors[i].offset = file->file_bytes;
        return STATUS_OK;
    }
    uint64_t data_bytes = file->file_bytes - MIN_OF(file->data_offset, file->file_bytes);
    qsort(p->tensors, file->tensor_count, sizeof *p->tensors, by_offset);
    for (size_t i = 0; i < file->tensor_count; i++) {
        struct gguf_tensor *tensor = &p->tensors[i];
        bool is_last = i + 1 == file->tensor_count;
        if (tensor->offset % file->alignment != 0)
            return error_set(p->err, STATUS_CORRUPT,
                             "%s is damaged: tensor %s is not aligned to %" PRIu32 " bytes",
                             p->path, tensor->name, file->alignment);
        if (tensor->offset >= data_bytes)
            return error_set(p->err, STATUS_CORRUPT,
                             "%s is truncated: it ends before tensor %s; download it again",
                             p->path, tensor->name);
        if (!is_last && tensor[1].offset == tensor->offset)
            return error_set(p->err, STATUS_CORRUPT, "%s is damaged: tensors %s and %s overlap",
                             p->path, tensor->name, tensor[1].name);
        tensor->room_bytes = (is_last ? data_bytes : tensor[1].offset) - tensor->offset;
        tensor->offset += file->data_offset;
    }
    qsort(p->tensors, file->tensor_count, sizeof *p->tensors, by_name);
    return STATUS_OK;
}

static enum status parse(struct parser *p)
{
    TRY(take_magic(p));
    TRY(take_version(p));
    TRY(take_count(p, "tensors", GGUF_MAX_TENSORS, &p->file.tensor_count));
    TRY(take_count(p, "keys", GGUF_MAX_KEYS, &p->file.value_count));
    p->file.values = p->values = calloc(p->file.value_count + 1, sizeof *p->values);
    p->file.tensors = p->tensors = calloc(p->file.tensor_count + 1, sizeof *p->tensors);
    if (p->values == NULL || p->tensors == NULL)
        return error_no_memory(p->err);
    size_t start = p->position;
    TRY(walk(p, start));
    p->texts = malloc(p->texts_bytes + 1);
    if (p->texts == NULL)
        return error_no_memory(p->err);
    TRY(walk(p, start));
    p->file.header = p->loaded;
    p->file.header_bytes = p->position;
    TRY(sort_names(p));
    TRY(find_data(p));
    return place_tensors(p);
}

enum status gguf_read(int fd, const char *path, uint64_t file_bytes, struct gguf **out,
                      struct error *err)
{
    struct parser *p = malloc(sizeof *p);
    if (p == NULL)
        return error_no_memory(err);
    *p = (struct parser){.file.file_bytes = file_bytes, .fd = fd, .err = err};
    p->file.path = p->path = strdup(path);
    enum status status = p->path == NULL ? error_no_memory(err) : parse(p);
    if (status == STATUS_OK)
        *out = &p->file;
    else
        gguf_close(&p->file);
    return status;
}

enum status gguf_open(const char *path, struct gguf **out, struct error *err)
{
    int fd = -1;
    uint64_t file_bytes = 0;
    TRY(file_open_regular(path, &fd, &file_bytes, err));
    enum status status = gguf_read(fd, path, file_bytes, out, err);
    close(fd);
    return status;
}

void gguf_close(struct gguf *file)
{
    if (file == NULL)
        return;
    struct parser *p = CONTAINER_OF(file, struct parser, file);
    free(p->values);
    free(p->tensors);
    free(p->path);
    free(p->texts);
    free(p->loaded);
    free(p);
}
