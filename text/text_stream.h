/* text_stream.h: turns generated ids into text as they arrive, and ends it at a stop string.
 *
 * Every chunk is valid UTF-8, and the chunks join to the text of all the ids, cut before the first
 * stop string to be completed. Text that may yet become a character or a stop string is held back.
 * The state follows from the options and the ids alone: push the same ids again to rebuild it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/bytes.h"
#include "base/error.h"
#include "text/tokenizer.h"

enum {
    TEXT_STREAM_MAX_STOPS = 64,
    TEXT_STREAM_MAX_STOP_BYTES = 1024
};

struct stop_string {
    const char *data;
    size_t size;
};

/* Nothing here is needed after text_stream_create() returns. */
struct text_stream_options {
    const struct stop_string *stops;
    size_t stop_count;
    /* The ids that the stream continues, if any. They give no text, but after a prompt that has
     * text, the first token keeps the space that SentencePiece drops at the start of a text. */
    const uint32_t *prompt_ids;
    size_t prompt_count;
    bool skip_special; /* Special tokens give no text, and so match no stop string. */
};

struct text_stream; /* Opaque; one thread at a time. */

/* The tokenizer must outlive the stream. Fails with STATUS_INVALID for too many stop strings, or
 * one that is empty, too long or not UTF-8. The caller releases *out with text_stream_destroy(). */
enum status text_stream_create(const struct tokenizer *tokenizer,
                               const struct text_stream_options *options, struct text_stream **out,
                               struct error *err);
void text_stream_destroy(struct text_stream *stream); /* NULL is fine. */

/* Appends to *text what may be released now, which may be nothing. An id outside the vocabulary
 * gives no text, nor does any id once the stream has stopped. Fails only when memory runs out. */
enum status text_stream_push(struct text_stream *stream, uint32_t id, struct bytes *text,
                             struct error *err);

/* After the last id: appends what was held back, with U+FFFD for an unfinished character. */
enum status text_stream_flush(struct text_stream *stream, struct bytes *text, struct error *err);

/* Whether a stop string has been completed. */
bool text_stream_stopped(const struct text_stream *stream);
