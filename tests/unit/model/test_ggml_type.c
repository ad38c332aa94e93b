/* test_ggml_type.c: GGUF's blocks against slices of real checkpoints, and back into blocks. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/random.h"
#include "folders.h"
#include "model/load/gguf/ggml_tensor.h"
#include "model/load/gguf/ggml_type.h"

enum {
    COLUMNS = 512
};

static const char *const vectors[] = {
    "smollm2_q8_0", "smollm2_q4_0",   "smollm2_q4_1",   "tinyllama_q5_0",
    "smollm2_q5_1", "tinyllama_q2_k", "smollm2_q3_k",   "smollm2_q4_k",
    "smollm2_q5_k", "smollm2_q6_k",   "smollm2_iq4_nl", "smollm2_iq4_xs",
};

/* Then come the blocks, and their values as BF16 and as F32. */
struct vector_header {
    char magic[4];
    uint32_t version, type, value_count, block_bytes, bf16_bytes, f32_bytes;
};

static struct error err;

static void check_reading(const struct stored_tensor *tensor, const char *expected, size_t count)
{
    const size_t spans[][2] = {{0, count}, {5, 3}, {31, 700}, {256, 257}, {count - 1, 1}};
    float *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < COUNT_OF(spans); i++) {
        assert_ok(tensor->read(tensor, spans[i][0], spans[i][1], values, &err), err);
        ck_assert(
            !memcmp(values, expected + spans[i][0] * sizeof *values, spans[i][1] * sizeof *values));
    }
    free(values);
}

static void check_packing(const struct stored_tensor *tensor, const char *expected)
{
    const uint32_t rows = (uint32_t)tensor->shape[0];
    const size_t bytes = layout_matrix_bytes(tensor->layout, rows, COLUMNS);
    void *tiles = memset(aligned_alloc(MATRIX_ALIGNMENT, bytes), 0, bytes);
    assert_ok(tensor->pack_rows(tensor, 3, rows - 3, tiles, 3, &err), err);
    assert_ok(tensor->pack_rows(tensor, 0, 3, tiles, 0, &err), err);
    const struct packed_matrix matrix = {tensor->layout, rows, COLUMNS, .data = tiles};
    for (uint32_t row = 0; row < rows; row++) {
        float values[COLUMNS];
        layout_unpack_row(&matrix, row, values);
        ck_assert(!memcmp((const char *)values, expected + row * sizeof values, sizeof values));
    }
    ck_assert_uint_le(bytes, tensor->size_bytes * 11 / 10);
    free(tiles);
}

START_TEST(real_blocks_decode_bit_for_bit_directly_and_through_tiles)
{
    char name[64];
    snprintf(name, sizeof name, "quant/gguf/%s.bin", vectors[_i]);
    struct path path = shared_data(name);
    if (!file_is_regular(path.text)) {
        printf("skipped: there is no %s\n", path.text);
        return;
    }
    struct bytes content;
    struct vector_header header;
    struct checkpoint_file file = {.path = path.text};
    uint64_t size = 0;
    assert_ok(file_read(path.text, GIB, &content, &err), err);
    assert_ok(file_open_regular(path.text, &file.fd, &size, &err), err);
    memcpy(&header, content.data, sizeof header);
    struct stored_tensor tensor = {
        .name = name,
        .rank = 2,
        .shape = {header.value_count / COLUMNS, COLUMNS},
        .file = &file,
        .offset_bytes = sizeof header,
    };
    assert_ok(ggml_tensor_attach(&tensor, header.type, header.value_count, &err), err);
    ck_assert_ptr_nonnull(strcasestr(name, tensor.type));
    ck_assert_uint_eq(tensor.size_bytes, header.block_bytes);
    const char *expected = content.data + size - header.f32_bytes;
    check_reading(&tensor, expected, header.value_count);
    check_packing(&tensor, expected);
    close(file.fd);
    bytes_free(&content);
}
END_TEST

START_TEST(any_block_is_encoded_as_it_was)
{
    const struct ggml_type *type = ggml_type_of_layout((enum layout)_i);
    uint64_t seed = (uint64_t)_i;
    uint32_t compared = 0;
    if (type == NULL || layout_is_float(type->layout))
        return;
    ck_assert_uint_eq(type->block_values, layout_group_columns(type->layout));
    while (compared < 200) {
        uint8_t block[GGML_MAX_BLOCK_BYTES];
        uint8_t again[GGML_MAX_BLOCK_BYTES];
        struct weight_group group;
        for (uint32_t i = 0; i < type->block_bytes; i++)
            block[i] = (uint8_t)random_next(&seed);
        ggml_block_decode(type, block, &group);
        if (!isfinite(group.scale) || !isfinite(group.min_scale))
            continue;
        ggml_block_encode(type, &group, again);
        ck_assert_mem_eq(again, block, type->block_bytes);
        compared++;
    }
}
END_TEST

START_TEST(other_types_and_partial_blocks_are_refused_by_name)
{
    char name[] = "blk.0.ffn_up.weight";
    struct stored_tensor tensor = {.name = name, .rank = 2, .shape = {4, 96}};
    assert_fails(ggml_tensor_attach(&tensor, 18, 384, &err), STATUS_UNSUPPORTED, err,
                 "blk.0.ffn_up.weight has the type IQ3_XXS");
    assert_fails(ggml_tensor_attach(&tensor, 140, 384, &err), STATUS_UNSUPPORTED, err,
                 "the type number 140");
    assert_fails(ggml_tensor_attach(&tensor, 12, 384, &err), STATUS_CORRUPT, err,
                 "rows of 96 values, but Q4_K has blocks of 256");
}
END_TEST

SUITE(ggml_type)
{
    tcase_add_loop_test(tests, real_blocks_decode_bit_for_bit_directly_and_through_tiles, 0,
                        COUNT_OF(vectors));
    tcase_add_loop_test(tests, any_block_is_encoded_as_it_was, 0, LAYOUT_COUNT);
    tcase_add_test(tests, other_types_and_partial_blocks_are_refused_by_name);
}
