/* gguf_export_check.h: finds out whether a header's tokenizer.ggml.* keys give a tokenizer back. */
#pragma once

#include "base/gguf_writer.h"
#include "text/tokenizer.h"

struct export_difference {
    char text[200]; /* Such as "its normaliser"; empty for none. */
};

/* Reads the keys as a loader would, and compares the stages, every token, and the ids of each
 * token's own text and of some awkward texts. Fails only for want of resources. */
enum status gguf_export_check(const struct tokenizer *original, const struct gguf_writer *writer,
                              struct export_difference *out, struct error *err);
