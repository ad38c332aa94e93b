/* test_gguf.c: GGUF headers, sound and damaged, and the names of a model's files. */
#include <stdio.h>
#include <unistd.h>

#include "base/gguf_path.h"
#include "base/macros.h"
#include "support/gguf_builder.h"
#include "support/suite.h"
#include "support/temp_folder.h"

static struct error err;
static struct gguf_builder builder;
static struct gguf *file;

static void save_sample(void)
{
    add_gguf_string(&builder, "name", "tiny");
    add_gguf_integer(&builder, "general.alignment", GGUF_U32, 512);
    add_gguf_integer(&builder, "negative", GGUF_I8, 0xFE);
    add_gguf_integer(&builder, "huge", GGUF_U64, UINT64_MAX);
    add_gguf_integer(&builder, "half", GGUF_F32, 0x3F000000);
    add_gguf_integer(&builder, "nan", GGUF_F32, 0x7FC00000);
    add_gguf_integer(&builder, "flag", GGUF_BOOL, 1);
    put_gguf_array(&builder, "words", GGUF_STRING, 2);
    put_gguf_string(&builder, "");
    put_gguf_string(&builder, "two");
    add_gguf_matrix(&builder, "b", 4, 2, 0);
    add_gguf_matrix(&builder, "a", 3, 1, 512);
    save_gguf(&builder, "m.gguf", 1024 + 12);
}

static void assert_refused(uint64_t file_bytes, enum status status, const char *text)
{
    save_gguf(&builder, "m.gguf", file_bytes);
    assert_fails(gguf_open("m.gguf", &file, &err), status, err, text);
}

START_TEST(values_convert_and_outlive_the_file)
{
    save_sample();
    assert_ok(gguf_open("m.gguf", &file, &err), err);
    ck_assert_int_eq(truncate("m.gguf", 0), 0);
    int64_t integer = 7;
    double number = 0;
    bool flag = false;
    const char *text = NULL;
    const struct gguf_value *words = NULL;
    assert_ok(gguf_get_integer(file, "absent", 0, 1, &integer, &err), err);
    ck_assert_int_eq(integer, 7);
    assert_ok(gguf_get_integer(file, "negative", -5, 5, &integer, &err), err);
    ck_assert_int_eq(integer, -2);
    assert_ok(gguf_get_number(file, "half", &number, &err), err);
    ck_assert(number == 0.5);
    assert_ok(gguf_get_number(file, "negative", &number, &err), err);
    ck_assert(number == -2);
    assert_ok(gguf_get_bool(file, "flag", &flag, &err), err);
    ck_assert(flag);
    assert_ok(gguf_get_string(file, "name", &text, &err), err);
    ck_assert_str_eq(text, "tiny");
    assert_ok(gguf_get_array(file, "words", GGUF_STRINGS, &words, &err), err);
    const uint8_t *cursor = words->data;
    ck_assert_uint_eq(gguf_next_string(&cursor).size, 0);
    ck_assert_mem_eq(gguf_next_string(&cursor).data, "two", 3);
    ck_assert_ptr_eq(cursor, words->data + words->size);

    assert_fails(gguf_get_integer(file, "huge", -1, 9, &integer, &err), STATUS_CORRUPT, err,
                 "from -1 to 9");
    assert_fails(gguf_get_integer(file, "half", 0, 9, &integer, &err), STATUS_CORRUPT, err,
                 "m.gguf: half must be one integer");
    assert_fails(gguf_get_number(file, "nan", &number, &err), STATUS_CORRUPT, err, "finite");
    assert_fails(gguf_get_string(file, "words", &text, &err), STATUS_CORRUPT, err, "one string");
    assert_fails(gguf_get_array(file, "words", GGUF_NUMBERS, &words, &err), STATUS_CORRUPT, err,
                 "array of numbers");
    assert_fails(gguf_require(file, "absent", &err), STATUS_CORRUPT, err, "lacks the key absent");
    gguf_close(file);
}
END_TEST

START_TEST(tensors_have_a_place_in_the_file_and_the_room_up_to_the_next)
{
    save_sample();
    assert_ok(gguf_open("m.gguf", &file, &err), err);
    const struct gguf_tensor *a = gguf_find_tensor(file, "a");
    const struct gguf_tensor *b = gguf_find_tensor(file, "b");
    ck_assert(b->offset == 512 && b->room_bytes == 512 && b->elements == 8);
    ck_assert(b->dims[0] == 4 && b->dims[1] == 2 && b->dims[2] == 1);
    ck_assert(a->offset == 1024 && a->room_bytes == 12);
    ck_assert_ptr_null(gguf_find_tensor(file, "c"));
    gguf_close(file);
}
END_TEST

START_TEST(every_cut_before_the_last_tensor_is_refused_but_that_after_the_header)
{
    save_sample();
    assert_ok(gguf_open("m.gguf", &file, &err), err);
    const off_t header_bytes = (off_t)file->header_bytes;
    gguf_close(file);
    for (off_t size = 1024; size >= 0; size--) {
        ck_assert_int_eq(truncate("m.gguf", size), 0);
        if (size != header_bytes) {
            assert_fails(gguf_open("m.gguf", &file, &err), STATUS_CORRUPT, err,
                         "download it again");
            continue;
        }
        assert_ok(gguf_open("m.gguf", &file, &err), err);
        ck_assert_uint_eq(gguf_find_tensor(file, "b")->room_bytes, 0);
        gguf_close(file);
    }
}
END_TEST

START_TEST(other_formats_are_refused_by_name)
{
    const char *cases[][2] = {
        {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
        {"tjgg....", "GGML format"},
        {"<html>..", "not a GGUF file"},
        {"GGUF\1\0\0\0", "version 1"},
        {"GGUF\4\0\0\0", "version 4"},
        {"GGUF\0\0\0\3", "big-endian"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        size_t size = MAX_OF(strlen(cases[i][0]), 8);
        assert_ok(file_write_atomic("m.gguf", cases[i][0], size, &err), err);
        ck_assert_int_ne(gguf_open("m.gguf", &file, &err), STATUS_OK);
        ck_assert_msg(strstr(err.message, cases[i][1]), "%s", err.message);
    }
}
END_TEST

START_TEST(oversized_headers_are_refused)
{
    builder.key_count = UINT64_MAX;
    assert_refused(0, STATUS_EXHAUSTED, "keys; the limit is 65536");
    builder.tensor_count = GGUF_MAX_TENSORS + 1;
    assert_refused(0, STATUS_EXHAUSTED, "65537 tensors");
    put_gguf_array(&builder, "a", GGUF_U64, (uint64_t)1 << 61);
    assert_refused(0, STATUS_CORRUPT, "truncated or damaged");
    put_gguf_array(&builder, "a", GGUF_U8, GIB);
    assert_refused(2 * GIB, STATUS_EXHAUSTED, "limit of 64 MiB");
}
END_TEST

START_TEST(inconsistent_headers_are_refused)
{
    add_gguf_string(&builder, "a", "1");
    add_gguf_string(&builder, "a", "2");
    assert_refused(0, STATUS_CORRUPT, "the key a twice");
    add_gguf_string(&builder, "\033[2J", "");
    assert_refused(0, STATUS_CORRUPT, "not printable");
    put_gguf_key(&builder, "a", GGUF_TYPE_COUNT);
    assert_refused(0, STATUS_CORRUPT, "unknown type 13");
    put_gguf_array(&builder, "a", GGUF_ARRAY, 1);
    assert_refused(0, STATUS_UNSUPPORTED, "array of arrays");
    add_gguf_integer(&builder, "general.alignment", GGUF_U32, 48);
    assert_refused(0, STATUS_CORRUPT, "power of two");
    add_gguf_matrix(&builder, "t", 1, 1, 0);
    add_gguf_matrix(&builder, "t", 1, 1, 32);
    assert_refused(999, STATUS_CORRUPT, "the tensor t twice");
    add_gguf_matrix(&builder, "t", 1, 1, 0);
    add_gguf_matrix(&builder, "u", 1, 1, 0);
    assert_refused(999, STATUS_CORRUPT, "t and u overlap");
    add_gguf_matrix(&builder, "t", 1, 1, 4);
    assert_refused(999, STATUS_CORRUPT, "not aligned");
    add_gguf_matrix(&builder, "t", 1, 1, UINT64_MAX - 31);
    assert_refused(999, STATUS_CORRUPT, "ends before tensor t");
    add_gguf_matrix(&builder, "t", (uint64_t)1 << 32, (uint64_t)1 << 32, 0);
    assert_refused(999, STATUS_CORRUPT, "impossible dimension");
}
END_TEST

START_TEST(names_tell_parts_and_models)
{
    struct gguf_name name;
    struct path path;
    ck_assert(gguf_name_parse("d/m-00002-of-00013.GGUF", &name));
    ck_assert(name.stem_bytes == 3 && name.part == 2 && name.part_count == 13);
    ck_assert(gguf_name_parse("m-00004-of-00003.gguf", &name) && name.part_count == 1);
    ck_assert(!gguf_name_parse("gguf", &name));
    assert_ok(gguf_part_path("d/m-00002-of-00013.GGUF", 11, &path, &err), err);
    ck_assert_str_eq(path.text, "d/m-00011-of-00013.GGUF");
    ck_assert(gguf_name_is_model("mmproj/m-Q4_K_M-imatrix.gguf"));
    ck_assert(gguf_name_is_model("m-MTP-Q4_K_M.gguf"));
    const char *others[] = {"mmproj-F16.gguf", "imatrix_x.gguf",  "Qwen3-imatrix.gguf",
                            "._m.gguf",        "mtp-m-Q8_0.gguf", "d/DFlash-m.gguf",
                            "eagle3-m.gguf",   "dspark-m.gguf"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        ck_assert_msg(!gguf_name_is_model(others[i]), "%s", others[i]);
}
END_TEST

START_TEST(a_folder_stands_for_its_only_model)
{
    struct path first;
    put_file("blob", "GGUF");
    put_file("d/config.json", "{}  ");
    put_file("d/mmproj.gguf", "");
    ck_assert(gguf_path_is_model("blob") && gguf_path_is_model("absent.gguf"));
    ck_assert(!gguf_path_is_model("d") && !gguf_path_is_model("d/config.json"));
    put_file("d/m-00001-of-00002.gguf", "");
    put_file("d/m-00002-of-00002.gguf", "");
    ck_assert(gguf_path_is_model("d"));
    assert_ok(gguf_first_part("d", &first, &err), err);
    ck_assert_str_eq(first.text, "d/m-00001-of-00002.gguf");
    put_file("d/other.gguf", "");
    assert_fails(gguf_first_part("d", &first, &err), STATUS_INVALID, err, "several GGUF models");
    put_file("d/model.safetensors", "");
    ck_assert(!gguf_path_is_model("d"));
    ck_assert_int_eq(rename("d/model.safetensors", "d/tokenizer.json"), 0);
    ck_assert(!gguf_path_is_model("d"));
}
END_TEST

START_TEST(version_2_reads_as_version_3_does)
{
    save_sample();
    FILE *stream = fopen("m.gguf", "r+b");
    ck_assert(stream != NULL && fseek(stream, 4, SEEK_SET) == 0 && fputc(2, stream) == 2);
    ck_assert_int_eq(fclose(stream), 0);
    assert_ok(gguf_open("m.gguf", &file, &err), err);
    const char *text = NULL;
    assert_ok(gguf_get_string(file, "name", &text, &err), err);
    ck_assert_str_eq(text, "tiny");
    ck_assert_uint_eq(file->version, 2);
    ck_assert_uint_eq(file->tensor_count, 2);
    gguf_close(file);
}
END_TEST

SUITE(gguf)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_test(tests, values_convert_and_outlive_the_file);
    tcase_add_test(tests, tensors_have_a_place_in_the_file_and_the_room_up_to_the_next);
    tcase_add_test(tests, every_cut_before_the_last_tensor_is_refused_but_that_after_the_header);
    tcase_add_test(tests, version_2_reads_as_version_3_does);
    tcase_add_test(tests, other_formats_are_refused_by_name);
    tcase_add_test(tests, oversized_headers_are_refused);
    tcase_add_test(tests, inconsistent_headers_are_refused);
    tcase_add_test(tests, names_tell_parts_and_models);
    tcase_add_test(tests, a_folder_stands_for_its_only_model);
}
