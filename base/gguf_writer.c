/* gguf_writer.c: serialises keys and tensor descriptions. Like GGUF, our hosts are little-endian.
 */
#include "base/gguf_writer.h"

#include <assert.h>
#include <string.h>

#include "base/macros.h"

enum {
    WRITTEN_VERSION = 3
};

static void append(struct gguf_writer *writer, struct bytes *part, const void *data, size_t size)
{
    if (size > 0 && !bytes_append(part, data, size))
        writer->out_of_memory = true;
}

static void append_u32(struct gguf_writer *writer, struct bytes *part, uint32_t value)
{
    append(writer, part, &value, sizeof value);
}

static void append_u64(struct gguf_writer *writer, struct bytes *part, uint64_t value)
{
    append(writer, part, &value, sizeof value);
}

static bool was_put(const struct gguf_writer *writer, const char *key)
{
    for (size_t at = 0; at < writer->keys.size; at += strlen(writer->keys.data + at) + 1)
        if (strcmp(writer->keys.data + at, key) == 0)
            return true;
    return false;
}

/* Everything of a value but its elements. */
static void open_value(struct gguf_writer *writer, const struct gguf_value *value)
{
    writer->value_count++;
    gguf_append_string(writer, value->key, strlen(value->key));
    if (value->is_array)
        append_u32(writer, &writer->values, GGUF_ARRAY);
    append_u32(writer, &writer->values, value->type);
    if (value->is_array)
        append_u64(writer, &writer->values, value->count);
}

static void put(struct gguf_writer *writer, struct gguf_value value, const void *elements)
{
    assert(!was_put(writer, value.key));
    append(writer, &writer->keys, value.key, strlen(value.key) + 1);
    open_value(writer, &value);
    append(writer, &writer->values, elements, value.count * gguf_type_bytes(value.type));
}

void gguf_put_u32(struct gguf_writer *writer, const char *key, uint32_t value)
{
    put(writer, (struct gguf_value){.key = key, .type = GGUF_U32, .count = 1}, &value);
}

void gguf_put_i32(struct gguf_writer *writer, const char *key, int32_t value)
{
    put(writer, (struct gguf_value){.key = key, .type = GGUF_I32, .count = 1}, &value);
}

void gguf_put_f32(struct gguf_writer *writer, const char *key, double value)
{
    const float narrow = (float)value;
    put(writer, (struct gguf_value){.key = key, .type = GGUF_F32, .count = 1}, &narrow);
}

void gguf_put_bool(struct gguf_writer *writer, const char *key, bool value)
{
    put(writer, (struct gguf_value){.key = key, .type = GGUF_BOOL, .count = 1}, &value);
}

void gguf_put_text(struct gguf_writer *writer, const char *key, const char *text)
{
    put(writer, (struct gguf_value){.key = key, .type = GGUF_STRING}, NULL);
    gguf_append_string(writer, text, strlen(text));
}

void gguf_put_array(struct gguf_writer *writer, const char *key, enum gguf_type type,
                    const void *elements, size_t count)
{
    put(writer, (struct gguf_value){.key = key, .type = type, .is_array = true, .count = count},
        elements);
}

void gguf_put_strings(struct gguf_writer *writer, const char *key, size_t count)
{
    gguf_put_array(writer, key, GGUF_STRING, NULL, count);
}

void gguf_append_string(struct gguf_writer *writer, const char *data, size_t size)
{
    append_u64(writer, &writer->values, size);
    append(writer, &writer->values, data, size);
}

void gguf_copy_value(struct gguf_writer *writer, const struct gguf_value *value)
{
    if (was_put(writer, value->key))
        return;
    open_value(writer, value);
    append(writer, &writer->values, value->data, value->size);
}

uint64_t gguf_put_tensor(struct gguf_writer *writer, const struct gguf_tensor *tensor,
                         uint64_t size_bytes)
{
    const uint64_t offset = writer->data_bytes;
    struct bytes *part = &writer->tensors;
    append_u64(writer, part, strlen(tensor->name));
    append(writer, part, tensor->name, strlen(tensor->name));
    append_u32(writer, part, tensor->dim_count);
    append(writer, part, tensor->dims, tensor->dim_count * sizeof *tensor->dims);
    append_u32(writer, part, tensor->type);
    append_u64(writer, part, offset);
    writer->tensor_count++;
    writer->data_bytes += ROUND_UP(size_bytes, GGUF_DEFAULT_ALIGNMENT);
    return offset;
}

enum status gguf_writer_finish(const struct gguf_writer *writer, struct bytes *out,
                               struct error *err)
{
    static const char padding[GGUF_DEFAULT_ALIGNMENT] = {0};
    struct gguf_writer header = {.out_of_memory = writer->out_of_memory};
    append(&header, out, GGUF_MAGIC, strlen(GGUF_MAGIC));
    append_u32(&header, out, WRITTEN_VERSION);
    append_u64(&header, out, writer->tensor_count);
    append_u64(&header, out, writer->value_count);
    append(&header, out, writer->values.data, writer->values.size);
    append(&header, out, writer->tensors.data, writer->tensors.size);
    append(&header, out, padding, ROUND_UP(out->size, sizeof padding) - out->size);
    if (header.out_of_memory)
        return error_no_memory(err);
    if (out->size > GGUF_MAX_HEADER_BYTES || writer->value_count > GGUF_MAX_KEYS ||
        writer->tensor_count > GGUF_MAX_TENSORS)
        return error_set(err, STATUS_EXHAUSTED,
                         "the GGUF header would exceed its limits of %d bytes, %d keys and %d "
                         "tensors",
                         GGUF_MAX_HEADER_BYTES, GGUF_MAX_KEYS, GGUF_MAX_TENSORS);
    return STATUS_OK;
}

void gguf_writer_free(struct gguf_writer *writer)
{
    bytes_free(&writer->values);
    bytes_free(&writer->tensors);
    bytes_free(&writer->keys);
}
