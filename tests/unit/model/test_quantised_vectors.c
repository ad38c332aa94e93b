/* test_quantised_vectors.c: slices of published checkpoints against their own tools' values. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/macros.h"
#include "folders.h"
#include "model/load/quantised/quantised.h"
#include "packed_values.h"

static const char *const scale_types[] = {"F32", "BF16", "F16"};
static struct error err;

/* A vector's file is some fields, the length of each section, and the sections. The last holds the
 * expected values. Its other sections become the tensors of a checkpoint. */
struct vector {
    const uint32_t *fields;
    const uint32_t *next_length;
    const char *next_section;
    json_t *header;
    struct bytes data;
};

static void find_sections(struct vector *vector, size_t field_count, size_t words_to_sections)
{
    vector->next_length = vector->fields + field_count;
    vector->next_section = (const char *)(vector->next_length + words_to_sections);
}

/* With no columns it is a vector, and with no rows either a scalar. */
static void add_tensor(struct vector *vector, const char *name, const char *type, uint32_t rows,
                       uint32_t columns, const void *data, size_t size)
{
    json_t *shape = json_pack(columns != 0 ? "[ii]" : rows != 0 ? "[i]" : "[]", rows, columns);
    json_object_set_new(vector->header, name,
                        json_pack("{sssos[ii]}", "dtype", type, "shape", shape, "data_offsets",
                                  (int)vector->data.size, (int)(vector->data.size + size)));
    ck_assert(bytes_append(&vector->data, data, size));
}

static void add_section(struct vector *vector, const char *name, const char *type, uint32_t rows,
                        uint32_t columns)
{
    const uint32_t size = *vector->next_length++;
    if (size != 0)
        add_tensor(vector, name, type, rows, columns, vector->next_section, size);
    vector->next_section += size;
}

static json_t *frame_gptq(struct vector *vector)
{
    const uint32_t *field = vector->fields;
    const uint32_t bits = field[0], inputs = field[2], outputs = field[3];
    find_sections(vector, 6, 6);
    add_section(vector, "m.qweight", "I32", inputs * bits / 32, outputs);
    add_section(vector, "m.scales", scale_types[field[4]], inputs / field[1], outputs);
    add_section(vector, "m.qzeros", "I32", inputs / field[1], outputs * bits / 32);
    add_section(vector, "m.g_idx", "I32", inputs, 0);
    return json_pack("{sisisb}", "bits", bits, "group_size", field[1], "sym", true);
}

static json_t *frame_awq(struct vector *vector)
{
    const uint32_t *field = vector->fields;
    const uint32_t inputs = field[2], outputs = field[3];
    find_sections(vector, 5, 5);
    add_section(vector, "m.qweight", "I32", inputs, outputs / 8);
    add_section(vector, "m.scales", scale_types[field[4]], inputs / field[1], outputs);
    add_section(vector, "m.qzeros", "I32", inputs / field[1], outputs / 8);
    return json_pack("{sisi}", "w_bit", field[0], "q_group_size", field[1]);
}

static json_t *frame_fp8(struct vector *vector)
{
    const uint32_t *field = vector->fields;
    const uint32_t rows = field[2], columns = field[3];
    find_sections(vector, 4, 4);
    add_section(vector, "m.weight", "F8_E4M3", rows, columns);
    if (field[0] == 0)
        add_section(vector, "m.weight_scale_inv", scale_types[field[1]], rows / 128, columns / 128);
    else
        add_section(vector, "m.weight_scale", scale_types[field[1]], field[0] == 2 ? rows : 0,
                    field[0] == 2);
    return json_pack("{ss}", "quant_method", field[0] == 0 ? "fp8" : "compressed-tensors");
}

static void frame_4bit(struct vector *vector)
{
    const uint32_t count = vector->fields[1], block = vector->fields[2], columns = 128;
    float offset = 0, first_level = 0;
    find_sections(vector, 3, 8);
    memcpy(&offset, vector->next_length + 7, sizeof offset);
    add_section(vector, "m.weight", "U8", count / 2, 1);
    add_section(vector, "m.weight.absmax", vector->fields[0] == 2 ? "U8" : "F32", count / block, 0);
    memcpy(&first_level, vector->next_section, sizeof first_level);
    add_section(vector, "m.weight.quant_map", "F32", 16, 0);
    add_section(vector, "m.weight.nested_absmax", "F32", 1, 0);
    add_section(vector, "m.weight.nested_quant_map", "F32", 256, 0);
    char name[64], state[256];
    const char *type = first_level == 0 ? "fp4" : "nf4";
    snprintf(name, sizeof name, "m.weight.quant_state.bitsandbytes__%s", type);
    const int size = snprintf(state, sizeof state,
                              "{\"quant_type\": \"%s\", \"blocksize\": %u, \"shape\": [%u, %u], "
                              "\"nested_blocksize\": 256, \"nested_offset\": %.17g}",
                              type, block, count / columns, columns, offset);
    add_tensor(vector, name, "U8", size, 0, state, size);
}

static json_t *frame_bitsandbytes(struct vector *vector)
{
    if (vector->fields[0] == 1) {
        find_sections(vector, 3, 4);
        add_section(vector, "m.weight", "I8", vector->fields[1], vector->fields[2]);
        add_section(vector, "m.SCB", "F32", vector->fields[1], 0);
    } else {
        frame_4bit(vector);
    }
    return json_pack("{ss}", "quant_method", "bitsandbytes");
}

static const struct format {
    const char *pattern;
    size_t file_count;
    json_t *(*frame)(struct vector *vector); /* Gives the quantisation's settings. */
    bool expects_transposed;
} formats[] = {
    {"quant/gptq/*.bin", 4, frame_gptq, true},
    {"quant/awq/*.bin", 2, frame_awq, true},
    {"quant/bnb/*.bin", 7, frame_bitsandbytes, false},
    {"quant/fp8/*.bin", 4, frame_fp8, false},
};

static struct checkpoint *as_checkpoint(const struct format *format, const struct bytes *source)
{
    struct vector vector = {(const uint32_t *)source->data + 2, .header = json_object()};
    json_t *settings = format->frame(&vector);
    char *text = json_dumps(vector.header, 0);
    const uint64_t length = strlen(text);
    struct bytes file = {0};
    ck_assert(bytes_append(&file, &length, sizeof length) && bytes_append(&file, text, length) &&
              bytes_append(&file, vector.data.data, vector.data.size));
    assert_ok(file_write_atomic("model/model.safetensors", file.data, file.size, &err), err);
    struct model_config config = {.family = "llama"};
    struct checkpoint *checkpoint = NULL;
    assert_ok(quant_settings_read(settings, &config.quantisation, &err), err);
    assert_ok(checkpoint_open("model", &checkpoint, &err), err);
    assert_ok(quantised_join(checkpoint, &config, &err), err);
    bytes_free(&file);
    bytes_free(&vector.data);
    free(text);
    json_decref(vector.header);
    json_decref(settings);
    return checkpoint;
}

static void check_vector(const struct format *format, const char *path)
{
    struct bytes file;
    assert_ok(file_read(path, MIB, &file, &err), err);
    struct checkpoint *checkpoint = as_checkpoint(format, &file);
    const struct stored_tensor *tensor = checkpoint_find(checkpoint, "m.weight");
    ck_assert_uint_eq(checkpoint->tensor_count, 1);
    size_t count = 0, wrong = 0;
    float *values = read_whole_tensor(tensor, &count);
    const size_t rows = tensor->shape[0], columns = tensor->shape[1];
    for (size_t i = 0; i < count; i++) {
        const size_t index = format->expects_transposed ? i % columns * rows + i / columns : i;
        float expected = 0;
        memcpy(&expected, file.data + file.size - (count - index) * sizeof expected,
               sizeof expected);
        wrong += values[i] != expected;
    }
    ck_assert_msg(wrong == 0, "%zu values of %s differ", wrong, path);
    const size_t packed_bytes = check_packed_values(tensor, values);
    const size_t stored_bytes = (size_t)checkpoint->files[0].opened.st_size;
    ck_assert_double_le((double)packed_bytes, 1.1 * (double)stored_bytes);
    free(values);
    checkpoint_close(checkpoint);
    bytes_free(&file);
}

START_TEST(published_weights_keep_every_value)
{
    glob_t found;
    ck_assert_int_eq(glob(shared_data(formats[_i].pattern).text, 0, NULL, &found), 0);
    ck_assert_uint_ge(found.gl_pathc, formats[_i].file_count);
    for (size_t i = 0; i < found.gl_pathc; i++)
        check_vector(&formats[_i], found.gl_pathv[i]);
    globfree(&found);
}
END_TEST

SUITE(quantised_vectors)
{
    use_scratch_folder(tests);
    if (file_is_folder(shared_data("quant").text))
        tcase_add_loop_test(tests, published_weights_keep_every_value, 0, COUNT_OF(formats));
    else
        printf("SKIPPED published quantised weights: %s is absent\n", shared_data("quant").text);
}
