/* gguf_builder.c: writes small GGUF files. */
#include "support/gguf_builder.h"

#include <unistd.h>

#include "base/file.h"
#include "support/suite.h"

void put_gguf_integer(struct gguf_builder *builder, uint64_t value, size_t size)
{
    ck_assert(bytes_append(&builder->body, &value, size));
}

void put_gguf_string(struct gguf_builder *builder, const char *text)
{
    put_gguf_integer(builder, strlen(text), 8);
    ck_assert(bytes_append(&builder->body, text, strlen(text)));
}

void put_gguf_key(struct gguf_builder *builder, const char *key, enum gguf_type type)
{
    builder->key_count++;
    put_gguf_string(builder, key);
    put_gguf_integer(builder, type, 4);
}

void put_gguf_array(struct gguf_builder *builder, const char *key, enum gguf_type type,
                    uint64_t count)
{
    put_gguf_key(builder, key, GGUF_ARRAY);
    put_gguf_integer(builder, type, 4);
    put_gguf_integer(builder, count, 8);
}

void add_gguf_integer(struct gguf_builder *builder, const char *key, enum gguf_type type,
                      uint64_t bits)
{
    put_gguf_key(builder, key, type);
    put_gguf_integer(builder, bits, gguf_type_bytes(type));
}

void add_gguf_string(struct gguf_builder *builder, const char *key, const char *text)
{
    put_gguf_key(builder, key, GGUF_STRING);
    put_gguf_string(builder, text);
}

void add_gguf_matrix(struct gguf_builder *builder, const char *name, uint64_t columns,
                     uint64_t rows, uint64_t offset)
{
    builder->tensor_count++;
    put_gguf_string(builder, name);
    put_gguf_integer(builder, 2, 4);
    put_gguf_integer(builder, columns, 8);
    put_gguf_integer(builder, rows, 8);
    put_gguf_integer(builder, 0, 4);
    put_gguf_integer(builder, offset, 8);
}

void save_gguf(struct gguf_builder *builder, const char *path, uint64_t file_bytes)
{
    struct gguf_builder whole = {0};
    ck_assert(bytes_append(&whole.body, GGUF_MAGIC, 4));
    put_gguf_integer(&whole, 3, 4);
    put_gguf_integer(&whole, builder->tensor_count, 8);
    put_gguf_integer(&whole, builder->key_count, 8);
    if (builder->body.size > 0)
        ck_assert(bytes_append(&whole.body, builder->body.data, builder->body.size));
    struct error err;
    assert_ok(file_write_atomic(path, whole.body.data, whole.body.size, &err), err);
    if (file_bytes > whole.body.size)
        ck_assert_int_eq(truncate(path, (off_t)file_bytes), 0);
    bytes_free(&whole.body);
    bytes_free(&builder->body);
    *builder = (struct gguf_builder){0};
}
