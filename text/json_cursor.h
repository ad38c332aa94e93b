/* json_cursor.h: reads through JSON without building a tree, for members too large for one.
 * Every failure is STATUS_INVALID with a line number, or a lack of memory. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "text/span.h"

struct json_cursor {
    struct span text; /* The whole document, in valid UTF-8. */
    size_t offset;
    struct error *err;
};

/* Skips white space, and consumes the character if it comes next. */
bool json_cursor_take(struct json_cursor *cursor, char character);
enum status json_cursor_expect(struct json_cursor *cursor, char character);

enum status json_cursor_string(struct json_cursor *cursor, struct bytes *out); /* Appends. */
enum status json_cursor_uint32(struct json_cursor *cursor, uint32_t *out);

/* Passes over one value. It checks only that strings end and brackets balance. */
enum status json_cursor_skip(struct json_cursor *cursor);

/* At an object: moves to the value of its first member of that name, if *found. */
enum status json_cursor_find(struct json_cursor *cursor, const char *name, bool *found);
