/* text_stream.c: a token's bytes wait until they are whole characters, then until they cannot be
 * the start of a stop string. Each stop string is matched by Knuth-Morris-Pratt, so a byte is read
 * once, and where the text stops does not depend on how tokens cut it. */
#include "text/text_stream.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "text/tokenizer_parts.h"

struct stop_matcher {
    struct bytes stop;
    uint16_t
        *borders;   /* [n]: the longest proper prefix of the first n bytes that also ends them. */
    size_t matched; /* The text so far ends with this many bytes of the stop. */
};

struct text_stream {
    const struct tokenizer *tokenizer;
    bool skip_special;
    bool stopped;
    uint32_t spaces_to_drop;
    struct bytes unfinished; /* Part of a character. */
    struct bytes held;       /* Valid text that a stop string starts with. */
    size_t stop_count;
    struct stop_matcher matchers[];
};

/* How much of the stop is matched once byte follows matched bytes of it. */
static size_t advance(const struct stop_matcher *matcher, size_t matched, char byte)
{
    while (matched > 0 && matcher->stop.data[matched] != byte)
        matched = matcher->borders[matched];
    return matched + (matcher->stop.data[matched] == byte);
}

static enum status init_matcher(struct stop_matcher *matcher, struct stop_string stop,
                                struct error *err)
{
    if (stop.size == 0)
        return error_set(err, STATUS_INVALID, "a stop string is empty; remove it");
    if (stop.size > TEXT_STREAM_MAX_STOP_BYTES)
        return error_set(err, STATUS_INVALID, "a stop string has %zu bytes; shorten it to %d",
                         stop.size, TEXT_STREAM_MAX_STOP_BYTES);
    size_t bad = 0;
    if (!utf8_validate(stop.data, stop.size, &bad))
        return error_set(err, STATUS_INVALID,
                         "a stop string is not valid UTF-8 at offset %zu; convert it", bad);

    matcher->borders = calloc(stop.size + 1, sizeof *matcher->borders);
    if (matcher->borders == NULL || !bytes_append(&matcher->stop, stop.data, stop.size))
        return error_no_memory(err);
    for (size_t n = 1; n < stop.size; n++)
        matcher->borders[n + 1] = (uint16_t)advance(matcher, matcher->borders[n], stop.data[n]);
    return STATUS_OK;
}

static struct span visible_bytes(const struct text_stream *stream, uint32_t id)
{
    struct span bytes = span_of_string("");
    if (!stream->skip_special || !tokenizer_is_special(stream->tokenizer, id))
        bytes.data = tokenizer_token_bytes(stream->tokenizer, id, &bytes.size);
    return bytes;
}

static struct span drop_leading_spaces(struct text_stream *stream, struct span bytes)
{
    for (; stream->spaces_to_drop > 0 && bytes.size > 0; stream->spaces_to_drop--) {
        if (bytes.data[0] != ' ') {
            stream->spaces_to_drop = 0;
            break;
        }
        bytes = span_slice(bytes, 1, bytes.size);
    }
    return bytes;
}

enum status text_stream_create(const struct tokenizer *tokenizer,
                               const struct text_stream_options *options, struct text_stream **out,
                               struct error *err)
{
    if (options->stop_count > TEXT_STREAM_MAX_STOPS)
        return error_set(err, STATUS_INVALID, "there are %zu stop strings; give at most %d",
                         options->stop_count, TEXT_STREAM_MAX_STOPS);
    struct text_stream *stream =
        calloc(1, sizeof *stream + options->stop_count * sizeof stream->matchers[0]);
    if (stream == NULL)
        return error_no_memory(err);
    stream->tokenizer = tokenizer;
    stream->skip_special = options->skip_special;
    stream->spaces_to_drop = tokenizer->decoder.leading_spaces;
    stream->stop_count = options->stop_count;
    for (size_t i = 0; i < options->stop_count; i++) {
        enum status status = init_matcher(&stream->matchers[i], options->stops[i], err);
        if (status != STATUS_OK) {
            text_stream_destroy(stream);
            return status;
        }
    }
    for (size_t i = 0; i < options->prompt_count && stream->spaces_to_drop > 0; i++)
        drop_leading_spaces(stream, visible_bytes(stream, options->prompt_ids[i]));
    *out = stream;
    return STATUS_OK;
}

void text_stream_destroy(struct text_stream *stream)
{
    if (stream == NULL)
        return;
    for (size_t i = 0; i < stream->stop_count; i++) {
        bytes_free(&stream->matchers[i].stop);
        free(stream->matchers[i].borders);
    }
    bytes_free(&stream->unfinished);
    bytes_free(&stream->held);
    free(stream);
}

static void keep_last(struct bytes *bytes, size_t size)
{
    if (size > 0)
        memmove(bytes->data, bytes->data + bytes->size - size, size);
    bytes->size = size;
}

/* Feeds one byte to every matcher. Returns the size of the longest stop it completes, or 0. */
static size_t match_byte(struct text_stream *stream, char byte)
{
    size_t completed = 0;
    for (size_t i = 0; i < stream->stop_count; i++) {
        struct stop_matcher *matcher = &stream->matchers[i];
        matcher->matched = advance(matcher, matcher->matched, byte);
        if (matcher->matched == matcher->stop.size)
            completed = MAX_OF(completed, matcher->matched);
    }
    return completed;
}

/* Matches the held text from offset on. Returns how much of all the held text may be released. */
static size_t match_stops(struct text_stream *stream, size_t offset, bool is_last)
{
    for (; offset < stream->held.size; offset++) {
        size_t completed = match_byte(stream, stream->held.data[offset]);
        if (completed > 0) {
            stream->stopped = true;
            return offset + 1 - completed;
        }
    }
    size_t undecided = 0;
    for (size_t i = 0; i < stream->stop_count; i++) {
        if (is_last)
            stream->matchers[i].matched = 0;
        undecided = MAX_OF(undecided, stream->matchers[i].matched);
    }
    return stream->held.size - undecided;
}

static enum status feed(struct text_stream *stream, struct span bytes, bool is_last,
                        struct bytes *text, struct error *err)
{
    if (stream->stopped)
        return STATUS_OK;
    struct bytes *unfinished = &stream->unfinished;
    TRY(span_append(unfinished, bytes, err));
    size_t tail = is_last ? 0 : utf8_incomplete_tail(unfinished->data, unfinished->size);
    size_t matched_size = stream->held.size;
    if (!utf8_append_repaired(&stream->held, unfinished->data, unfinished->size - tail))
        return error_no_memory(err);
    keep_last(unfinished, tail);

    size_t released = match_stops(stream, matched_size, is_last);
    TRY(span_append(text, (struct span){stream->held.data, released}, err));
    keep_last(&stream->held, stream->held.size - released);
    return STATUS_OK;
}

enum status text_stream_push(struct text_stream *stream, uint32_t id, struct bytes *text,
                             struct error *err)
{
    return feed(stream, drop_leading_spaces(stream, visible_bytes(stream, id)), false, text, err);
}

enum status text_stream_flush(struct text_stream *stream, struct bytes *text, struct error *err)
{
    return feed(stream, span_of_string(""), true, text, err);
}

bool text_stream_stopped(const struct text_stream *stream)
{
    return stream->stopped;
}

/* A stream with no stop strings, so that streamed and whole text cannot differ. */
enum status tokenizer_decode(const struct tokenizer *tokenizer, const uint32_t *ids, size_t count,
                             bool skip_special, struct bytes *text, struct error *err)
{
    struct text_stream_options options = {.skip_special = skip_special};
    struct text_stream *stream = NULL;
    enum status status = text_stream_create(tokenizer, &options, &stream, err);
    for (size_t i = 0; status == STATUS_OK && i < count; i++)
        status = text_stream_push(stream, ids[i], text, err);
    if (status == STATUS_OK)
        status = text_stream_flush(stream, text, err);
    text_stream_destroy(stream);
    return status;
}
