/* json_cursor.c: a scanner with no recursion, so depth costs nothing. */
#include "text/json_cursor.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"

enum {
    HIGH_SURROGATES = 0xD800,
    LOW_SURROGATES = 0xDC00,
    SURROGATES_END = 0xE000
};

static bool at_end(const struct json_cursor *cursor)
{
    return cursor->offset >= cursor->text.size;
}

/* NUL at the end. */
static char peek(const struct json_cursor *cursor)
{
    return at_end(cursor) ? '\0' : cursor->text.data[cursor->offset];
}

static enum status expected(const struct json_cursor *cursor, const char *what)
{
    if (at_end(cursor))
        return error_set(cursor->err, STATUS_INVALID,
                         "not valid JSON: the file ends too soon; fetch it again");
    size_t line = 1;
    for (size_t i = 0; i < cursor->offset; i++)
        line += cursor->text.data[i] == '\n';
    return error_set(cursor->err, STATUS_INVALID, "line %zu: expected %s", line, what);
}

static void skip_space(struct json_cursor *cursor)
{
    for (char c = peek(cursor); c == ' ' || c == '\n' || c == '\r' || c == '\t'; c = peek(cursor))
        cursor->offset++;
}

bool json_cursor_take(struct json_cursor *cursor, char character)
{
    skip_space(cursor);
    if (peek(cursor) != character)
        return false;
    cursor->offset++;
    return true;
}

enum status json_cursor_expect(struct json_cursor *cursor, char character)
{
    if (json_cursor_take(cursor, character))
        return STATUS_OK;
    return expected(cursor, (const char[]){'\'', character, '\'', '\0'});
}

/* Consumes \uXXXX, if it comes next. */
static bool take_code_unit(struct json_cursor *cursor, uint32_t *unit)
{
    struct span rest = span_slice(cursor->text, cursor->offset, cursor->text.size);
    char digits[5] = {0};
    if (rest.size < 6 || !span_starts_with(rest, span_of_string("\\u")))
        return false;
    memcpy(digits, rest.data + 2, 4);
    if (strspn(digits, "0123456789abcdefABCDEF") != 4)
        return false;
    *unit = (uint32_t)strtoul(digits, NULL, 16);
    cursor->offset += 6;
    return true;
}

static enum status read_escape(struct json_cursor *cursor, uint32_t *code_point)
{
    if (take_code_unit(cursor, code_point)) {
        if (*code_point < HIGH_SURROGATES || *code_point >= SURROGATES_END)
            return STATUS_OK;
        uint32_t low = 0;
        if (*code_point >= LOW_SURROGATES || !take_code_unit(cursor, &low) ||
            low < LOW_SURROGATES || low >= SURROGATES_END)
            return expected(cursor, "a whole surrogate pair");
        *code_point = 0x10000 + ((*code_point - HIGH_SURROGATES) << 10) + (low - LOW_SURROGATES);
        return STATUS_OK;
    }
    static const char letters[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    cursor->offset++;
    const char *letter = memchr(letters, peek(cursor), sizeof letters - 1);
    if (letter == NULL)
        return expected(cursor, "a valid escape");
    cursor->offset++;
    *code_point = (uint8_t)meanings[letter - letters];
    return STATUS_OK;
}

enum status json_cursor_string(struct json_cursor *cursor, struct bytes *out)
{
    if (!json_cursor_take(cursor, '"'))
        return expected(cursor, "a string");
    for (;;) {
        size_t start = cursor->offset;
        while ((uint8_t)peek(cursor) >= ' ' && peek(cursor) != '"' && peek(cursor) != '\\')
            cursor->offset++;
        TRY(span_append(out, span_slice(cursor->text, start, cursor->offset), cursor->err));
        if (peek(cursor) != '\\')
            break;
        uint32_t code_point = 0;
        char encoded[UTF8_MAX_BYTES];
        TRY(read_escape(cursor, &code_point));
        TRY(span_append(out, (struct span){encoded, utf8_encode(code_point, encoded)},
                        cursor->err));
    }
    if (peek(cursor) != '"')
        return expected(cursor, "the end of the string");
    cursor->offset++;
    return STATUS_OK;
}

enum status json_cursor_uint32(struct json_cursor *cursor, uint32_t *out)
{
    skip_space(cursor);
    size_t start = cursor->offset;
    uint64_t value = 0;
    for (; isdigit((uint8_t)peek(cursor)) && value <= UINT32_MAX; cursor->offset++)
        value = 10 * value + (uint64_t)(peek(cursor) - '0');
    if (cursor->offset == start || value > UINT32_MAX)
        return expected(cursor, "an integer from 0 to 4294967295");
    *out = (uint32_t)value;
    return STATUS_OK;
}

enum status json_cursor_skip(struct json_cursor *cursor)
{
    const char *text = cursor->text.data;
    size_t size = cursor->text.size;
    size_t depth = 0;
    for (size_t at = cursor->offset; at < size; at++) {
        char c = text[at];
        if (c == ' ')
            continue; /* Half of an indented file. */
        bool closes = c == '}' || c == ']';
        if (depth == 0 && (closes || c == ',')) {
            cursor->offset = at;
            return STATUS_OK;
        }
        depth = depth + (c == '{' || c == '[') - closes;
        if (c == '"')
            for (at++; at < size && text[at] != '"'; at++)
                at += text[at] == '\\';
    }
    cursor->offset = size;
    return expected(cursor, "the end of the value");
}

static enum status find_member(struct json_cursor *cursor, struct span name, struct bytes *key,
                               bool *found)
{
    TRY(json_cursor_expect(cursor, '{'));
    if (json_cursor_take(cursor, '}'))
        return STATUS_OK;
    do {
        key->size = 0;
        TRY(json_cursor_string(cursor, key));
        TRY(json_cursor_expect(cursor, ':'));
        *found = span_equal(span_of_bytes(key), name);
        if (*found)
            return STATUS_OK;
        TRY(json_cursor_skip(cursor));
    } while (json_cursor_take(cursor, ','));
    return json_cursor_expect(cursor, '}');
}

enum status json_cursor_find(struct json_cursor *cursor, const char *name, bool *found)
{
    *found = false;
    struct bytes key = {0};
    enum status status = find_member(cursor, span_of_string(name), &key, found);
    bytes_free(&key);
    return status;
}
