/* test_file.c: paths, whole files, drafts and locks. */
#include <glob.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/macros.h"
#include "support/suite.h"
#include "support/temp_folder.h"

static struct error err;

static void assert_holds(const char *path, const char *text)
{
    struct bytes content;
    assert_ok(file_read(path, strlen(text), &content, &err), err);
    ck_assert_str_eq(content.data, text);
    bytes_free(&content);
}

START_TEST(join_adds_one_slash_and_refuses_a_long_path)
{
    struct path path;
    assert_ok(path_join(&path, "a/", "b", &err), err);
    assert_ok(path_join(&path, path.text, "c", &err), err);
    ck_assert_str_eq(path.text, "a/b/c");
    assert_fails(path_format(&path, &err, "%*s", PATH_MAX, "x"), STATUS_INVALID, err, "longer");
}
END_TEST

START_TEST(names_that_could_leave_a_folder_are_told_apart)
{
    const char *inside[] = {"a", "a/b.c", "..a", "a../...", ".hidden"};
    const char *outside[] = {"", "/a", "..", "a/../b", "a/..", "./a", "a//b", "a/", "a\\b", "a\n"};
    for (size_t i = 0; i < COUNT_OF(inside); i++)
        ck_assert_msg(path_stays_inside(inside[i]), "%s", inside[i]);
    for (size_t i = 0; i < COUNT_OF(outside); i++)
        ck_assert_msg(!path_stays_inside(outside[i]), "%s", outside[i]);
}
END_TEST

START_TEST(read_takes_regular_files_within_the_limit)
{
    put_file("four", "1234");
    put_file("empty", "");
    ck_assert_int_eq(mkfifo("fifo", 0600), 0);
    assert_holds("four", "1234");
    assert_holds("empty", "");
    struct bytes content;
    assert_fails(file_read("four", 3, &content, &err), STATUS_EXHAUSTED, err, "limit of 3 bytes");
    assert_fails(file_read("none", 9, &content, &err), STATUS_NOT_FOUND, err, "none");
    assert_fails(file_read("fifo", 9, &content, &err), STATUS_INVALID, err, "not a regular file");
    assert_fails(file_read(".", 9, &content, &err), STATUS_INVALID, err, "not a regular file");
}
END_TEST

START_TEST(failed_write_keeps_the_old_content_and_leaves_no_litter)
{
    assert_ok(file_write_atomic("a/b/file", "old", 3, &err), err);
    static char large[128 * 1024];
    struct rlimit limit = {sizeof large / 2, sizeof large / 2};
    signal(SIGXFSZ, SIG_IGN);
    ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &limit), 0);
    assert_fails(file_write_atomic("a/b/file", large, sizeof large, &err), STATUS_EXHAUSTED, err,
                 "cannot write a/b/file");
    assert_holds("a/b/file", "old");
    glob_t found;
    ck_assert_int_eq(glob("a/b/*", 0, NULL, &found), 0);
    ck_assert_uint_eq(found.gl_pathc, 1);
    globfree(&found);
}
END_TEST

START_TEST(make_folders_repeats_and_names_a_file_in_the_way)
{
    assert_ok(file_make_folders("a/b", &err), err);
    assert_ok(file_make_folders("a/b/", &err), err);
    ck_assert(file_is_folder("a/b"));
    put_file("a/c", "");
    assert_fails(file_make_folders("a/c/d", &err), STATUS_NOT_FOUND, err, "a/c: Not a directory");
}
END_TEST

START_TEST(lock_excludes_until_released)
{
    int first = -1;
    int second = -1;
    assert_ok(file_lock("locks/x", 0, &first, &err), err);
    assert_fails(file_lock("locks/x", 30, &second, &err), STATUS_DEADLINE, err, "locks/x");
    file_unlock(first);
    assert_ok(file_lock("locks/x", 0, &second, &err), err);
    file_unlock(second);
}
END_TEST

START_TEST(user_cache_prefers_xdg_to_home)
{
    struct path path;
    setenv("HOME", "/home/u", 1);
    setenv("XDG_CACHE_HOME", "", 1);
    assert_ok(file_user_cache("x", &path, &err), err);
    ck_assert_str_eq(path.text, "/home/u/.cache/x");
    setenv("XDG_CACHE_HOME", "/c", 1);
    assert_ok(file_user_cache("x", &path, &err), err);
    ck_assert_str_eq(path.text, "/c/x");
}
END_TEST

SUITE(file)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_test(tests, join_adds_one_slash_and_refuses_a_long_path);
    tcase_add_test(tests, names_that_could_leave_a_folder_are_told_apart);
    tcase_add_test(tests, read_takes_regular_files_within_the_limit);
    tcase_add_test(tests, failed_write_keeps_the_old_content_and_leaves_no_litter);
    tcase_add_test(tests, make_folders_repeats_and_names_a_file_in_the_way);
    tcase_add_test(tests, lock_excludes_until_released);
    tcase_add_test(tests, user_cache_prefers_xdg_to_home);
}
