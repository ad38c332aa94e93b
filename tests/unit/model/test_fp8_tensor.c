/* test_fp8_tensor.c: slices of published FP8 checkpoints against PyTorch's values for them. */
#include <stdio.h>
#include <stdlib.h>

#include "base/macros.h"
#include "folders.h"
#include "model/load/fp8_tensor.h"
#include "model/load/pack_band.h"

static const char *const files[] = {"exaone_fine_grained.bin", "qwen3_1_7b_fine_grained.bin"};
static struct error err;

/* Then come the bytes, the scales, and the values as BF16 and as F32. */
struct vector_header {
    uint32_t magic, version, scheme, scale_type, rows, columns;
    uint32_t weight_bytes, scale_bytes, bf16_bytes, f32_bytes;
};

static struct checkpoint *as_checkpoint(const struct vector_header *header)
{
    static const char *const types[] = {"F32", "BF16", "F16"};
    char text[512];
    const uint32_t end = header->weight_bytes + header->scale_bytes;
    const uint64_t length = (uint64_t)snprintf(
        text, sizeof text,
        "{\"w\": {\"dtype\": \"F8_E4M3\", \"shape\": [%u, %u], \"data_offsets\": [0, %u]},"
        "\"w_scale_inv\": {\"dtype\": \"%s\", \"shape\": [%u, %u], \"data_offsets\": [%u, %u]}}",
        header->rows, header->columns, header->weight_bytes, types[header->scale_type],
        header->rows / 128, header->columns / 128, header->weight_bytes, end);
    struct bytes file = {0};
    ck_assert(bytes_append(&file, &length, sizeof length) && bytes_append(&file, text, length) &&
              bytes_append(&file, header + 1, end));
    assert_ok(file_write_atomic("model/model.safetensors", file.data, file.size, &err), err);
    bytes_free(&file);
    struct checkpoint *checkpoint = NULL;
    assert_ok(checkpoint_open("model", &checkpoint, &err), err);
    assert_ok(fp8_attach_scales(checkpoint, (struct fp8_block){128, 128}, &err), err);
    return checkpoint;
}

START_TEST(published_weights_keep_every_value)
{
    struct path path = shared_data("quant/fp8");
    struct bytes file;
    assert_ok(path_join(&path, path.text, files[_i], &err), err);
    assert_ok(file_read(path.text, MIB, &file, &err), err);
    const struct vector_header *header = (const struct vector_header *)file.data;
    const char *expected = file.data + file.size - header->f32_bytes;
    struct checkpoint *checkpoint = as_checkpoint(header);
    const struct stored_tensor *tensor = checkpoint_find(checkpoint, "w");

    /* From within one block to within another, as latent attention's transposed keys are read. */
    float *values = malloc(header->f32_bytes);
    const size_t first = 100, count = header->f32_bytes / sizeof *values - 2 * first;
    assert_ok(tensor->read(tensor, first, count, values, &err), err);
    ck_assert_mem_eq(values, expected + first * sizeof *values, count * sizeof *values);

    /* A tile that straddles two rows of blocks. */
    const struct pack_entry entry = {tensor, .first_row = 111, .rows = TILE_ROWS,
                                     .columns = header->columns, .layout = LAYOUT_FP8};
    uint8_t *tile = aligned_alloc(MATRIX_ALIGNMENT, layout_tile_bytes(LAYOUT_FP8, entry.columns));
    const struct packed_matrix matrix = {LAYOUT_FP8, TILE_ROWS, entry.columns, tile, 0, NULL};
    const size_t row_bytes = entry.columns * sizeof *values;
    assert_ok(pack_band(&entry, 0, values, tile, &err), err);
    for (uint32_t row = 0; row < TILE_ROWS; row++) {
        layout_unpack_row(&matrix, row, values);
        ck_assert_mem_eq(values, expected + (entry.first_row + row) * row_bytes, row_bytes);
    }
    free(tile);
    free(values);
    checkpoint_close(checkpoint);
    bytes_free(&file);
}
END_TEST

SUITE(fp8_tensor)
{
    use_scratch_folder(tests);
    if (file_is_folder(shared_data("quant/fp8").text))
        tcase_add_loop_test(tests, published_weights_keep_every_value, 0, COUNT_OF(files));
    else
        printf("SKIPPED published FP8 weights: %s is absent\n", shared_data("quant/fp8").text);
}
