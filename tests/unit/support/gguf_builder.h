/* gguf_builder.h: writes small GGUF files, sound or not, a field at a time. */
#pragma once

#include "base/bytes.h"
#include "base/gguf.h"

/* Starts as {0}. Add every key before the first tensor. */
struct gguf_builder {
    struct bytes body;
    uint64_t key_count;
    uint64_t tensor_count;
};

void put_gguf_integer(struct gguf_builder *builder, uint64_t value, size_t size);
void put_gguf_string(struct gguf_builder *builder, const char *text);

/* These leave the value, or the elements, to the calls above. */
void put_gguf_key(struct gguf_builder *builder, const char *key, enum gguf_type type);
void put_gguf_array(struct gguf_builder *builder, const char *key, enum gguf_type type,
                    uint64_t count);

void add_gguf_integer(struct gguf_builder *builder, const char *key, enum gguf_type type,
                      uint64_t bits);
void add_gguf_string(struct gguf_builder *builder, const char *key, const char *text);
void add_gguf_matrix(struct gguf_builder *builder, const char *name, uint64_t columns,
                     uint64_t rows, uint64_t offset); /* Of floats. */

/* Writes version 3, with zeros up to file_bytes if that is longer, and empties the builder. */
void save_gguf(struct gguf_builder *builder, const char *path, uint64_t file_bytes);
