/* ggml_tensor.c: see ggml_tensor.h. */
#include "model/load/gguf/ggml_tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "base/macros.h"
#include "model/load/gguf/ggml_type.h"

enum {
    CHUNK_BYTES = 64 * 1024
};

static enum status read_blocks(const struct stored_tensor *tensor, const struct ggml_type *type,
                               uint64_t first, size_t count, uint8_t *out, struct error *err)
{
    return file_read_at(tensor->file->fd, tensor->file->path,
                        tensor->offset_bytes + first * type->block_bytes, out,
                        count * type->block_bytes, err);
}

static enum status read_values(const struct stored_tensor *tensor, uint64_t first, size_t count,
                               float *out, struct error *err)
{
    const struct ggml_type *type = ggml_type_of_layout(tensor->layout);
    const size_t width = type->block_values;
    uint8_t blocks[CHUNK_BYTES];
    for (size_t done = 0; done < count;) {
        const size_t skipped = (first + done) % width;
        const size_t whole =
            skipped != 0 ? 0 : MIN_OF((count - done) / width, sizeof blocks / type->block_bytes);
        TRY(read_blocks(tensor, type, (first + done) / width, MAX_OF(whole, 1), blocks, err));
        if (whole != 0) {
            ggml_block_values(type, blocks, whole, out + done);
            done += whole * width;
            continue;
        }
        float values[MAX_GROUP_COLUMNS];
        const size_t wanted = MIN_OF(count - done, width - skipped);
        ggml_block_values(type, blocks, 1, values);
        memcpy(out + done, values + skipped, wanted * sizeof *out);
        done += wanted;
    }
    return STATUS_OK;
}

static enum status pack_rows(const struct stored_tensor *tensor, uint64_t first, uint32_t count,
                             void *tiles, uint32_t at, struct error *err)
{
    const struct ggml_type *type = ggml_type_of_layout(tensor->layout);
    const uint32_t columns = (uint32_t)tensor->shape[tensor->rank - 1];
    const uint32_t row_blocks = columns / type->block_values;
    const size_t tile_bytes = layout_tile_bytes(type->layout, columns);
    const size_t total = (size_t)count * row_blocks;
    uint8_t blocks[CHUNK_BYTES];
    uint32_t row = at;
    uint32_t index = 0;
    for (size_t done = 0; done < total;) {
        const size_t chunk = MIN_OF(total - done, sizeof blocks / type->block_bytes);
        TRY(read_blocks(tensor, type, first * row_blocks + done, chunk, blocks, err));
        for (size_t i = 0; i < chunk; i++) {
            struct weight_group group;
            ggml_block_decode(type, blocks + i * type->block_bytes, &group);
            if (!weight_group_store(type->layout, &group,
                                    (uint8_t *)tiles + row / TILE_ROWS * tile_bytes, columns,
                                    row % TILE_ROWS, index))
                return error_set(err, STATUS_CORRUPT,
                                 "%s is damaged: the tensor %s holds a NaN or an infinity",
                                 tensor->file->path, tensor->name);
            if (++index == row_blocks) {
                index = 0;
                row++;
            }
        }
        done += chunk;
    }
    return STATUS_OK;
}

enum status ggml_tensor_attach(struct stored_tensor *tensor, uint32_t type_number,
                               uint64_t value_count, struct error *err)
{
    const struct ggml_type *type = ggml_type_numbered(type_number);
    if (type == NULL || type->block_bytes == 0) {
        char number[32];
        snprintf(number, sizeof number, "number %u", type_number);
        return error_set(err, STATUS_UNSUPPORTED,
                         "the tensor %s has the type %s, which is not supported; choose a file "
                         "made of " GGML_SUPPORTED_TYPES ", such as Q4_K_M",
                         tensor->name, type != NULL ? type->name : number);
    }
    const uint64_t columns = tensor->rank != 0 ? tensor->shape[tensor->rank - 1] : 1;
    if (columns % type->block_values != 0)
        return error_set(err, STATUS_CORRUPT,
                         "the tensor %s has rows of %" PRIu64 " values, but %s has blocks of %u",
                         tensor->name, columns, type->name, type->block_values);
    tensor->type = type->name;
    tensor->layout = type->layout;
    tensor->size_bytes = ggml_bytes(type, value_count);
    tensor->read = read_values;
    tensor->pack_rows = layout_is_float(type->layout) ? NULL : pack_rows;
    return STATUS_OK;
}
