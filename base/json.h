/* json.h: reads JSON as Python and text editors write it, into Jansson's values. Any thread. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum {
    JSON_MAX_TREE_BYTES = 256 << 20 /* Enough for a safetensors header of 190,000 tensors. */
};

/* Parses a document whose top is an object; release *out with json_decref(). It may be UTF-8, with
 * or without a BOM, or UTF-16. Python's NaN, Infinity and -Infinity become strings of those names,
 * and an integer beyond 64 bits a real. Strings may hold NUL. Bad JSON is STATUS_INVALID, with
 * name and line in the message. One whose values would exceed the limit is STATUS_EXHAUSTED. */
enum status json_parse(const char *name, const char *text, size_t size, json_t **out,
                       struct error *err);

/* Likewise. STATUS_NOT_FOUND if the file is absent, STATUS_EXHAUSTED above max_bytes. */
enum status json_read_file(const char *path, size_t max_bytes, json_t **out, struct error *err);

/* The member, borrowed; NULL if it is absent or null, or if object is NULL or not an object. */
json_t *json_member(const json_t *object, const char *key);

/* Each getter writes the fallback where json_member() gives NULL. A value of another type, or out
 * of range, is STATUS_INVALID with a message that names the key: add the file by error_prefix(). */
enum status json_get_bool(const json_t *object, const char *key, bool fallback, bool *out,
                          struct error *err);
/* Accepts a real with no fraction, such as 4096.0. The fallback need not be in range. */
enum status json_get_int(const json_t *object, const char *key, int64_t fallback, int64_t min,
                         int64_t max, int64_t *out, struct error *err);
/* Accepts an integer. The result is finite. */
enum status json_get_real(const json_t *object, const char *key, double fallback, double *out,
                          struct error *err);
/* *out is borrowed from object. Refuses a string that holds NUL. */
enum status json_get_text(const json_t *object, const char *key, const char *fallback,
                          const char **out, struct error *err);
