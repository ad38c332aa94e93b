/* input.h: cuts a fuzzer's input into parts, and writes them as files. Any failure aborts. */
#pragma once

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

#include "base/file.h"

struct input {
    const char *data;
    size_t size;
};

/* Takes off what comes before the next NUL, or all that is left. */
struct input input_take_part(struct input *input);

struct path input_write(const char *folder, const char *name, struct input content);

/* Writes model.gguf, from an input as fuzz_gguf() takes it. */
struct path input_write_gguf(const char *folder, struct input input);
