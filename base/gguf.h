/* gguf.h: reads the header of one GGUF file, version 2 or 3: its metadata and its list of tensors.
 * It knows nothing of models or of tensor types; gguf_path.h finds the files of a model.
 *
 * The header is copied, never mapped, so a file that changes later harms nothing. An open header is
 * immutable and any thread may use it. Every pointer given out lasts until gguf_close(). */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* With these, reading any file takes under 160 MiB of memory. */
enum {
    GGUF_MAX_HEADER_BYTES = 64 << 20,
    GGUF_MAX_KEYS = 1 << 16,
    GGUF_MAX_TENSORS = 1 << 16,
    GGUF_MAX_NAME_BYTES = 255, /* Of a key or a tensor. */
    GGUF_MAX_DIMS = 4,
    GGUF_MAX_ALIGNMENT = 1 << 24,
    GGUF_DEFAULT_ALIGNMENT = 32,
};

#define GGUF_MAGIC "GGUF"
#define GGUF_MAX_ELEMENTS ((uint64_t)1 << 48) /* Of one tensor. */

/* The numbers are the file's. */
enum gguf_type {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_TYPE_COUNT,
};

/* What a reader asks for, whatever the width. An integer also serves as a number. */
enum gguf_kind {
    GGUF_INTEGERS,
    GGUF_NUMBERS,
    GGUF_BOOLS,
    GGUF_STRINGS,
};

/* A value that is no array has one element. */
struct gguf_value {
    const char *key;     /* Printable UTF-8. */
    enum gguf_type type; /* Of the elements: never GGUF_ARRAY. */
    bool is_array;
    size_t count;
    const uint8_t *data; /* The elements as the file has them, unaligned. */
    size_t size;         /* Of data. */
    const char *text;    /* A single string, with a NUL after it; otherwise NULL. */
};

struct gguf_tensor {
    const char *name; /* Printable UTF-8. */
    uint32_t type;    /* ggml's number, unchecked. */
    uint32_t dim_count;
    uint64_t dims[GGUF_MAX_DIMS]; /* Innermost first, none 0, and 1 from dim_count on. */
    uint64_t elements;
    uint64_t offset; /* From the start of the file. */
    /* From there to the next tensor or the end of the file. Whoever knows the type must check that
     * the tensor fits: if it does not, the file is truncated or its tensors overlap. */
    uint64_t room_bytes;
};

struct gguf {
    const char *path;
    uint32_t version;
    uint32_t alignment;
    uint64_t file_bytes;
    uint64_t data_offset;  /* May lie beyond a file that has no tensors. */
    const uint8_t *header; /* The file up to the end of the list of tensors. */
    size_t header_bytes;
    const struct gguf_value *values; /* Sorted by key. */
    size_t value_count;
    const struct gguf_tensor *tensors; /* Sorted by name. */
    size_t tensor_count;
};

/* A file that ends exactly with its header, as the hub's copies of headers do, is accepted, and its
 * tensors have no room. Errors name the file: STATUS_CORRUPT if it is truncated or inconsistent,
 * STATUS_EXHAUSTED beyond a limit, STATUS_UNSUPPORTED for another version or byte order,
 * STATUS_INVALID if not GGUF. */
enum status gguf_open(const char *path, struct gguf **out, struct error *err);

/* Likewise from a descriptor, which is borrowed for the call. path is for messages. */
enum status gguf_read(int fd, const char *path, uint64_t file_bytes, struct gguf **out,
                      struct error *err);
void gguf_close(struct gguf *file); /* NULL is fine. */

/* NULL if absent. */
const struct gguf_value *gguf_find(const struct gguf *file, const char *key);
const struct gguf_tensor *gguf_find_tensor(const struct gguf *file, const char *name);

/* An absent key is no failure and leaves *out as it was, so set a default first. A value of another
 * kind, or an integer outside min to max, is STATUS_CORRUPT. */
enum status gguf_get_integer(const struct gguf *file, const char *key, int64_t min, int64_t max,
                             int64_t *out, struct error *err);
enum status gguf_get_number(const struct gguf *file, const char *key, double *out,
                            struct error *err); /* Finite. */
enum status gguf_get_bool(const struct gguf *file, const char *key, bool *out, struct error *err);
enum status gguf_get_string(const struct gguf *file, const char *key, const char **out,
                            struct error *err); /* UTF-8 without NUL. */
enum status gguf_get_array(const struct gguf *file, const char *key, enum gguf_kind kind,
                           const struct gguf_value **out, struct error *err);

/* STATUS_CORRUPT if the key is absent. */
enum status gguf_require(const struct gguf *file, const char *key, struct error *err);

/* Elements of a value of the right kind. Bools read as integers, and U64 stops at INT64_MAX. */
bool gguf_is_kind(const struct gguf_value *value, enum gguf_kind kind);
int64_t gguf_integer_at(const struct gguf_value *value, size_t index);
double gguf_number_at(const struct gguf_value *value, size_t index);

/* Any bytes, with no NUL after them. */
struct gguf_string {
    const char *data;
    size_t size;
};

/* Steps through strings: *cursor starts as value->data, and serves value->count calls. */
struct gguf_string gguf_next_string(const uint8_t **cursor);

size_t gguf_type_bytes(enum gguf_type type); /* 0 for strings and arrays. */
