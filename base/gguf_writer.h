/* gguf_writer.h: builds the header of a GGUF file, version 3, in memory. One thread at a time.
 *
 * The calls that add to it cannot fail: gguf_writer_finish() reports for all of them. */
#pragma once

#include "base/bytes.h"
#include "base/gguf.h"

/* Starts as {0}. Keys and tensors keep the order in which they are added. */
struct gguf_writer {
    uint64_t data_bytes; /* Of the tensors so far, each padded to the default alignment. */
    /* The rest is private. */
    struct bytes values, tensors, keys;
    uint64_t value_count, tensor_count;
    bool out_of_memory;
};

/* Each key may be put once. */
void gguf_put_u32(struct gguf_writer *writer, const char *key, uint32_t value);
void gguf_put_i32(struct gguf_writer *writer, const char *key, int32_t value);
void gguf_put_f32(struct gguf_writer *writer, const char *key, double value);
void gguf_put_bool(struct gguf_writer *writer, const char *key, bool value);
void gguf_put_text(struct gguf_writer *writer, const char *key, const char *text);

/* An array of numbers or bools, as C holds that type. */
void gguf_put_array(struct gguf_writer *writer, const char *key, enum gguf_type type,
                    const void *elements, size_t count);

/* An array of strings: follow it with count calls of gguf_append_string(). */
void gguf_put_strings(struct gguf_writer *writer, const char *key, size_t count);
void gguf_append_string(struct gguf_writer *writer, const char *data, size_t size);

/* Takes a value over from another file, unless its key has been put. Put no key after this. */
void gguf_copy_value(struct gguf_writer *writer, const struct gguf_value *value);

/* Reads the tensor's name, type and dimensions. Gives its offset from the end of the header. */
uint64_t gguf_put_tensor(struct gguf_writer *writer, const struct gguf_tensor *tensor,
                         uint64_t size_bytes);

/* Appends the header, padded up to the tensors' data, to *out, which starts empty and is the
 * caller's to free. STATUS_EXHAUSTED if memory ran out, or gguf_open() would refuse its size. */
enum status gguf_writer_finish(const struct gguf_writer *writer, struct bytes *out,
                               struct error *err);
void gguf_writer_free(struct gguf_writer *writer);
