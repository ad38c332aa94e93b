/* json.c: rewrites what Jansson would refuse, and checks the types of members. */
#include "base/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/bytes.h"
#include "base/file.h"
#include "base/macros.h"
#include "base/unicode_file.h"

/* About what Jansson allocates. A text of "{}," would otherwise take 80 times its size. */
enum {
    OBJECT_BYTES = 240,
    ARRAY_BYTES = 128,
    MEMBER_BYTES = 48,
    VALUE_BYTES = 40,
    TEXT_COPIES = 3, /* Of a string, while it is being read. */
};

static bool is_word_byte(char c)
{
    return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '-' ||
           c == '+' || c == '.';
}

/* The length of the string, number, word or single other byte at text. */
static size_t token_length(const char *text, size_t size)
{
    size_t length = 1;
    if (text[0] == '"') {
        while (length < size && text[length] != '"')
            length += text[length] == '\\' ? 2 : 1;
        return MIN_OF(length + 1, size);
    }
    while (is_word_byte(text[0]) && length < size && is_word_byte(text[length]))
        length++;
    return length;
}

static bool is_non_finite(const char *token, size_t length)
{
    static const char *const names[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (length == strlen(names[i]) && memcmp(token, names[i], length) == 0)
            return true;
    return false;
}

static bool is_huge_integer(const char *token, size_t length)
{
    bool negative = token[0] == '-';
    const char *limit = negative ? "-9223372036854775808" : "9223372036854775807";
    for (size_t i = negative ? 1 : 0; i < length; i++)
        if (token[i] < '0' || token[i] > '9')
            return false;
    return length > strlen(limit) || (length == strlen(limit) && memcmp(token, limit, length) > 0);
}

static bool rewrite_python_numbers(const char *text, size_t size, struct bytes *out)
{
    for (size_t at = 0; at < size;) {
        size_t length = token_length(text + at, size - at);
        const char *before = is_non_finite(text + at, length) ? "\"" : "";
        const char *after = is_huge_integer(text + at, length) ? ".0" : before;
        if (!bytes_append(out, before, strlen(before)) || !bytes_append(out, text + at, length) ||
            !bytes_append(out, after, strlen(after)))
            return false;
        at += length;
    }
    return true;
}

static size_t token_tree_bytes(char first, size_t length)
{
    if (first == '{' || first == '[')
        return first == '{' ? OBJECT_BYTES : ARRAY_BYTES;
    if (first == '"' || is_word_byte(first))
        return VALUE_BYTES + TEXT_COPIES * length;
    return first == ':' ? MEMBER_BYTES : 0;
}

static enum status survey(const char *name, const char *text, size_t size, bool *has_python_numbers,
                          struct error *err)
{
    uint64_t tree_bytes = 0;
    for (size_t at = 0, length = 0; at < size && text[at] != '\0'; at += length) {
        length = token_length(text + at, size - at);
        tree_bytes += token_tree_bytes(text[at], length);
        if (tree_bytes > JSON_MAX_TREE_BYTES)
            return error_set(err, STATUS_EXHAUSTED,
                             "%s holds too much JSON: reading it would take over %d MiB of memory",
                             name, JSON_MAX_TREE_BYTES >> 20);
        *has_python_numbers |= is_word_byte(text[at]) && (is_non_finite(text + at, length) ||
                                                          is_huge_integer(text + at, length));
    }
    return STATUS_OK;
}

static enum status parse_utf8(const char *name, const char *text, size_t size, json_t **out,
                              struct error *err)
{
    bool has_python_numbers = false;
    TRY(survey(name, text, size, &has_python_numbers, err));
    struct bytes rewritten = {0};
    if (has_python_numbers && !rewrite_python_numbers(text, size, &rewritten)) {
        bytes_free(&rewritten);
        return error_no_memory(err);
    }
    json_error_t fault;
    json_t *value = json_loadb(has_python_numbers ? rewritten.data : text,
                               has_python_numbers ? rewritten.size : size,
                               JSON_ALLOW_NUL | JSON_DECODE_ANY, &fault);
    bytes_free(&rewritten);
    if (value == NULL)
        return error_set(err, STATUS_INVALID, "%s, line %d: not valid JSON: %s", name, fault.line,
                         fault.text);
    if (!json_is_object(value)) {
        json_decref(value);
        return error_set(err, STATUS_INVALID, "%s: expected a JSON object", name);
    }
    *out = value;
    return STATUS_OK;
}

enum status json_parse(const char *name, const char *text, size_t size, json_t **out,
                       struct error *err)
{
    if (size > 0 && (uint8_t)text[0] < 0x80) /* No byte order mark, so no need of a copy. */
        return parse_utf8(name, text, size, out, err);
    struct bytes copy = {0};
    if (!bytes_append(&copy, text, size))
        return error_no_memory(err);
    enum status status = unicode_file_decode(name, &copy, err);
    if (status == STATUS_OK)
        status = parse_utf8(name, copy.data, copy.size, out, err);
    bytes_free(&copy);
    return status;
}

enum status json_read_file(const char *path, size_t max_bytes, json_t **out, struct error *err)
{
    struct bytes content;
    TRY(unicode_file_read(path, max_bytes, &content, err));
    enum status status = parse_utf8(path, content.data, content.size, out, err);
    bytes_free(&content);
    return status;
}

json_t *json_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static enum status wrong_type(const char *key, const char *wanted, const json_t *value,
                              struct error *err)
{
    char *found = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    error_record(err, STATUS_INVALID, "\"%s\" must be %s, not %.60s", key, wanted,
                 found != NULL ? found : "this");
    free(found);
    return STATUS_INVALID;
}

enum status json_get_bool(const json_t *object, const char *key, bool fallback, bool *out,
                          struct error *err)
{
    const json_t *value = json_member(object, key);
    if (value != NULL && !json_is_boolean(value))
        return wrong_type(key, "true or false", value, err);
    *out = value == NULL ? fallback : json_is_true(value);
    return STATUS_OK;
}

enum status json_get_int(const json_t *object, const char *key, int64_t fallback, int64_t min,
                         int64_t max, int64_t *out, struct error *err)
{
    const json_t *value = json_member(object, key);
    if (value == NULL) {
        *out = fallback;
        return STATUS_OK;
    }
    double real = json_real_value(value);
    bool whole_real = json_is_real(value) && fabs(real) < 0x1p63 && real == trunc(real);
    int64_t number = whole_real ? (int64_t)real : json_integer_value(value);
    if ((!whole_real && !json_is_integer(value)) || number < min || number > max) {
        char wanted[80];
        (void)snprintf(wanted, sizeof wanted, "an integer from %" PRId64 " to %" PRId64, min, max);
        return wrong_type(key, wanted, value, err);
    }
    *out = number;
    return STATUS_OK;
}

enum status json_get_real(const json_t *object, const char *key, double fallback, double *out,
                          struct error *err)
{
    const json_t *value = json_member(object, key);
    if (value != NULL && !json_is_number(value))
        return wrong_type(key, "a finite number", value, err);
    *out = value == NULL ? fallback : json_number_value(value);
    return STATUS_OK;
}

enum status json_get_text(const json_t *object, const char *key, const char *fallback,
                          const char **out, struct error *err)
{
    const json_t *value = json_member(object, key);
    const char *text = json_string_value(value);
    if (value != NULL && (text == NULL || strlen(text) != json_string_length(value)))
        return wrong_type(key, "text", value, err);
    *out = value == NULL ? fallback : text;
    return STATUS_OK;
}
