/* gguf_values.c: looks up and converts the metadata of an open GGUF header. */
#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/gguf.h"
#include "base/macros.h"
#include "base/utf8.h"

size_t gguf_type_bytes(enum gguf_type type)
{
    static const uint8_t sizes[GGUF_TYPE_COUNT] = {
        [GGUF_U8] = 1,  [GGUF_I8] = 1,  [GGUF_BOOL] = 1, [GGUF_U16] = 2,
        [GGUF_I16] = 2, [GGUF_U32] = 4, [GGUF_I32] = 4,  [GGUF_F32] = 4,
        [GGUF_U64] = 8, [GGUF_I64] = 8, [GGUF_F64] = 8,
    };
    return sizes[type];
}

static int compare_key(const void *key, const void *value)
{
    return strcmp(key, ((const struct gguf_value *)value)->key);
}

const struct gguf_value *gguf_find(const struct gguf *file, const char *key)
{
    return bsearch(key, file->values, file->value_count, sizeof *file->values, compare_key);
}

static int compare_name(const void *name, const void *tensor)
{
    return strcmp(name, ((const struct gguf_tensor *)tensor)->name);
}

const struct gguf_tensor *gguf_find_tensor(const struct gguf *file, const char *name)
{
    return bsearch(name, file->tensors, file->tensor_count, sizeof *file->tensors, compare_name);
}

bool gguf_is_kind(const struct gguf_value *value, enum gguf_kind kind)
{
    switch (value->type) {
    case GGUF_STRING:
        return kind == GGUF_STRINGS;
    case GGUF_BOOL:
        return kind == GGUF_BOOLS;
    case GGUF_F32:
    case GGUF_F64:
        return kind == GGUF_NUMBERS;
    default:
        return kind == GGUF_INTEGERS || kind == GGUF_NUMBERS;
    }
}

static uint64_t bits_at(const struct gguf_value *value, size_t index)
{
    size_t size = gguf_type_bytes(value->type);
    assert(size > 0 && index < value->count);
    uint64_t bits = 0;
    memcpy(&bits, value->data + index * size, size);
    return bits;
}

int64_t gguf_integer_at(const struct gguf_value *value, size_t index)
{
    assert(value->type != GGUF_F32 && value->type != GGUF_F64);
    uint64_t bits = bits_at(value, index);
    switch (value->type) {
    case GGUF_I8:
        return (int64_t)(bits ^ 0x80) - 0x80;
    case GGUF_I16:
        return (int16_t)bits;
    case GGUF_I32:
        return (int32_t)bits;
    case GGUF_I64:
        return (int64_t)bits;
    default:
        return (int64_t)MIN_OF(bits, (uint64_t)INT64_MAX);
    }
}

double gguf_number_at(const struct gguf_value *value, size_t index)
{
    union {
        uint64_t bits;
        float f32;
        double f64;
    } number = {.bits = bits_at(value, index)};
    if (value->type == GGUF_F32)
        return number.f32;
    return value->type == GGUF_F64 ? number.f64 : (double)gguf_integer_at(value, index);
}

struct gguf_string gguf_next_string(const uint8_t **cursor)
{
    uint64_t size;
    memcpy(&size, *cursor, sizeof size);
    struct gguf_string string = {(const char *)*cursor + sizeof size, size};
    *cursor += sizeof size + size;
    return string;
}

static enum status must_be(const struct gguf *file, const char *key, const char *what,
                           struct error *err)
{
    return error_set(err, STATUS_CORRUPT, "%s: %s must be %s", file->path, key, what);
}

static bool is_single(const struct gguf_value *value, enum gguf_kind kind)
{
    return !value->is_array && gguf_is_kind(value, kind);
}

enum status gguf_get_integer(const struct gguf *file, const char *key, int64_t min, int64_t max,
                             int64_t *out, struct error *err)
{
    const struct gguf_value *value = gguf_find(file, key);
    if (value == NULL)
        return STATUS_OK;
    if (!is_single(value, GGUF_INTEGERS))
        return must_be(file, key, "one integer", err);
    int64_t integer = gguf_integer_at(value, 0);
    if (integer < min || integer > max)
        return error_set(err, STATUS_CORRUPT,
                         "%s: %s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64,
                         file->path, key, integer, min, max);
    *out = integer;
    return STATUS_OK;
}

enum status gguf_get_number(const struct gguf *file, const char *key, double *out,
                            struct error *err)
{
    const struct gguf_value *value = gguf_find(file, key);
    if (value == NULL)
        return STATUS_OK;
    if (!is_single(value, GGUF_NUMBERS) || !isfinite(gguf_number_at(value, 0)))
        return must_be(file, key, "one finite number", err);
    *out = gguf_number_at(value, 0);
    return STATUS_OK;
}

enum status gguf_get_bool(const struct gguf *file, const char *key, bool *out, struct error *err)
{
    const struct gguf_value *value = gguf_find(file, key);
    if (value == NULL)
        return STATUS_OK;
    if (!is_single(value, GGUF_BOOLS))
        return must_be(file, key, "true or false", err);
    *out = gguf_integer_at(value, 0) != 0;
    return STATUS_OK;
}

enum status gguf_get_string(const struct gguf *file, const char *key, const char **out,
                            struct error *err)
{
    const struct gguf_value *value = gguf_find(file, key);
    if (value == NULL)
        return STATUS_OK;
    if (value->text == NULL)
        return must_be(file, key, "one string", err);
    size_t size = value->size - sizeof(uint64_t);
    if (strlen(value->text) != size || !utf8_validate(value->text, size, NULL))
        return must_be(file, key, "UTF-8 text without NUL", err);
    *out = value->text;
    return STATUS_OK;
}

enum status gguf_get_array(const struct gguf *file, const char *key, enum gguf_kind kind,
                           const struct gguf_value **out, struct error *err)
{
    static const char *const descriptions[] = {
        [GGUF_INTEGERS] = "an array of integers",
        [GGUF_NUMBERS] = "an array of numbers",
        [GGUF_BOOLS] = "an array of booleans",
        [GGUF_STRINGS] = "an array of strings",
    };
    const struct gguf_value *value = gguf_find(file, key);
    if (value == NULL)
        return STATUS_OK;
    if (!value->is_array || !gguf_is_kind(value, kind))
        return must_be(file, key, descriptions[kind], err);
    *out = value;
    return STATUS_OK;
}

enum status gguf_require(const struct gguf *file, const char *key, struct error *err)
{
    if (gguf_find(file, key) == NULL)
        return error_set(err, STATUS_CORRUPT, "%s lacks the key %s", file->path, key);
    return STATUS_OK;
}
