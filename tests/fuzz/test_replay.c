/* test_replay.c: the inputs under found/TARGET, which once broke a reader or stand just short of
 * one that did. They must be refused, but for those whose names begin with "accepted-". */
#include <glob.h>

#include "base/file.h"
#include "base/macros.h"
#include "support/suite.h"
#include "support/temp_folder.h"
#include "targets.h"

static const struct {
    const char *name;
    enum status (*run)(const char *folder, const uint8_t *data, size_t size, struct error *err);
} targets[] = {
    {"safetensors", fuzz_safetensors},
    {"gguf", fuzz_gguf},
    {"tokenizer", fuzz_tokenizer},
    {"gguf_tokenizer", fuzz_gguf_tokenizer},
};

START_TEST(found_inputs_do_no_harm)
{
    struct path pattern;
    struct error err;
    assert_ok(path_format(&pattern, &err, SOURCE_DIR "/tests/fuzz/found/%s/*", targets[_i].name),
              err);
    ck_assert_int_ne(targets[_i].run(".", (const uint8_t *)"", 0, &err), STATUS_OK);
    glob_t found = {0};
    (void)glob(pattern.text, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        struct bytes input;
        assert_ok(file_read(found.gl_pathv[i], MIB, &input, &err), err);
        const bool accepted =
            targets[_i].run(".", (const uint8_t *)input.data, input.size, &err) == STATUS_OK;
        ck_assert_msg(accepted == (strstr(found.gl_pathv[i], "/accepted-") != NULL), "%s: %s",
                      found.gl_pathv[i], accepted ? "accepted" : err.message);
        bytes_free(&input);
    }
    globfree(&found);
}
END_TEST

SUITE(replay)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_loop_test(tests, found_inputs_do_no_harm, 0, COUNT_OF(targets));
}
