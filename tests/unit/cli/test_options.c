/* test_options.c: the option parser, its help, and text arguments. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/macros.h"
#include "cli/options.h"
#include "cli/streams.h"
#include "support/suite.h"
#include "support/temp_folder.h"

static struct error err;
static struct invocation call;
static struct {
    const char *prompt, *extra, *name;
    bool has_extra, json, has_seed;
    uint32_t batch;
    uint64_t seed, memory;
    double top_p;
    struct option_list stops;
    int colour;
} got = {.batch = 8};

static enum status parse_list(char **arguments)
{
    static const char *const colours[] = {"red", "green", NULL};
    const struct option_spec specs[] = {
        {"PROMPT", .help = "the text", .text = &got.prompt},
        {"EXTRA", .help = "more", .text = &got.extra, .given = &got.has_extra},
        {"json", .help = "print JSON", .flag = &got.json},
        {"max-batch", "N", "requests", .integer = &got.batch, .min = 1, .max = 64},
        {"seed", "N", "the seed", .uint64 = &got.seed, .given = &got.has_seed},
        {"top-p", "P", "the mass", .real = &got.top_p, .max = 1},
        {"kv-memory", "SIZE", "the budget", .size = &got.memory, .min = MIB},
        {"name", "TEXT", "a name", .text = &got.name, .letter = 'n'},
        {"stop", "TEXT", "stop strings", .list = &got.stops},
        {"colour", .help = "a colour", .choice = &got.colour, .choices = colours},
    };
    call = (struct invocation){"demo", "Shows options", .arguments = arguments};
    while (arguments[call.count] != NULL)
        call.count++;
    return options_parse(&call, specs, COUNT_OF(specs), &err);
}

#define PARSE(...) parse_list((char *[]){__VA_ARGS__, NULL})

START_TEST(a_letter_stands_for_its_option)
{
    assert_ok(PARSE("-n", "-h", "hi"), err);
    ck_assert_str_eq(got.name, "-h");
    assert_ok(PARSE("-n=x", "hi"), err);
    ck_assert_str_eq(got.name, "x");
    assert_fails(PARSE("-nx", "hi"), STATUS_INVALID, err, "unknown option -nx");
    assert_fails(PARSE("hi", "-n"), STATUS_INVALID, err, "--name needs a value");
}
END_TEST

START_TEST(reads_every_type_in_both_spellings)
{
    assert_ok(PARSE("--json", "hi", "--max-batch=64", "--seed", "18446744073709551615", "--top-p",
                    ".5", "--kv-memory=4GiB", "--name=a=b", "--stop", "--help",
                    "--stop=", "--colour", "GREEN"),
              err);
    ck_assert(got.json && got.has_seed && !got.has_extra);
    ck_assert(got.batch == 64 && got.seed == UINT64_MAX && got.top_p == 0.5);
    ck_assert(got.memory == 4 * GIB && got.colour == 1 && got.stops.count == 2);
    ck_assert_str_eq(got.prompt, "hi");
    ck_assert_str_eq(got.name, "a=b");
    ck_assert_str_eq(got.stops.items[0], "--help");
}
END_TEST

START_TEST(dashes_can_be_text)
{
    assert_ok(PARSE("-5 degrees", "--", "--help"), err);
    ck_assert_str_eq(got.prompt, "-5 degrees");
    ck_assert_str_eq(got.extra, "--help");
    assert_ok(PARSE("-"), err);
    ck_assert_str_eq(got.prompt, "-");
    ck_assert(got.batch == 8 && !got.has_seed);
}
END_TEST

START_TEST(arguments_win_over_the_environment)
{
    setenv("SHOAL_KV_MEMORY", "512M", 1);
    setenv("SHOAL_MAX_BATCH", "overridden, so never read", 1);
    setenv("SHOAL_STOP", "from the environment", 1);
    setenv("SHOAL_JSON", "Yes", 1);
    setenv("SHOAL_SEED", "", 1);
    assert_ok(PARSE("hi", "--max-batch", "2", "--stop", "x"), err);
    ck_assert(got.memory == 512 * MIB && got.batch == 2 && got.stops.count == 1);
    ck_assert(got.json && !got.has_seed);
    assert_ok(PARSE("hi", "--max-batch", "2", "--json=false"), err);
    ck_assert(!got.json);
    assert_fails(PARSE("hi"), STATUS_INVALID, err, "SHOAL_MAX_BATCH must be an integer");
}
END_TEST

static const struct {
    char *argument;
    const char *message;
} mistakes[] = {
    {"--max-batch=0", "--max-batch must be an integer from 1 to 64, not '0'"},
    {"--max-batch=65", "from 1 to 64"},
    {"--max-batch=4x", "not '4x'"},
    {"--max-batch=", "not ''"},
    {"--max-batch", "--max-batch needs a value"},
    {"--seed=-1", "not '-1'"},
    {"--seed=18446744073709551616", "to 18446744073709551615"},
    {"--top-p=nan", "a number from 0 to 1"},
    {"--top-p=1.01", "a number from 0 to 1"},
    {"--top-p=0,5", "not '0,5'"},
    {"--kv-memory=4", "at least 1.0 MiB"},
    {"--kv-memory=lots", "a size such as"},
    {"--colour=blue", "one of red, green"},
    {"--json=perhaps", "true or false"},
    {"--max_bacth=1", "unknown option --max_bacth; did you mean --max-batch?"},
    {"--kv", "did you mean --kv-memory?"},
    {"-json", "did you mean --json?"},
    {"--unheard-of", "put -- before"},
    {"third", "unexpected argument 'third'"},
};

START_TEST(mistakes_are_usage_errors_that_name_the_cause)
{
    assert_fails(PARSE("a", "b", mistakes[_i].argument), STATUS_INVALID, err, mistakes[_i].message);
    ck_assert(call.bad_usage);
}
END_TEST

START_TEST(a_repeated_option_has_a_limit)
{
    static char *arguments[OPTION_LIST_MAX + 2];
    for (size_t i = 0; i <= OPTION_LIST_MAX; i++)
        arguments[i] = "--stop=x";
    assert_fails(parse_list(arguments), STATUS_INVALID, err, "at most 1024 times");
}
END_TEST

START_TEST(help_wins_over_mistakes_and_shows_true_defaults)
{
    ck_assert_ptr_nonnull(freopen("help", "w", stdout));
    ck_assert_int_eq(PARSE("--max-batch", "3", "--wrong", "-h"), STATUS_CANCELLED);
    ck_assert(call.helped && !call.bad_usage);
    assert_ok(flush_output(&err), err);
    struct bytes help;
    assert_ok(file_read("help", MIB, &help, &err), err);
    ck_assert_ptr_nonnull(strstr(help.data, "Usage: shoal demo PROMPT [EXTRA] [OPTIONS]\n"));
    ck_assert_ptr_nonnull(strstr(help.data, "  --max-batch N           requests (default 8)\n"));
    ck_assert_ptr_nonnull(strstr(help.data, "  --colour red|green      a colour (default red)\n"));
    bytes_free(&help);
}
END_TEST

START_TEST(dash_reads_standard_input_within_a_limit)
{
    put_file("input", "\xef\xbb\xbfhi\n");
    ck_assert_ptr_nonnull(freopen("input", "r", stdin));
    struct bytes text;
    assert_ok(read_text_argument("-", 6, &text, &err), err);
    ck_assert_str_eq(text.data, "hi\n");
    bytes_free(&text);
    ck_assert_int_eq(lseek(STDIN_FILENO, 0, SEEK_SET), 0);
    assert_fails(read_text_argument("-", 5, &text, &err), STATUS_EXHAUSTED, err, "standard input");
    assert_fails(read_text_argument("long", 3, &text, &err), STATUS_EXHAUSTED, err, "3 bytes");
}
END_TEST

SUITE(options)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_test(tests, a_letter_stands_for_its_option);
    tcase_add_test(tests, reads_every_type_in_both_spellings);
    tcase_add_test(tests, dashes_can_be_text);
    tcase_add_test(tests, arguments_win_over_the_environment);
    tcase_add_loop_test(tests, mistakes_are_usage_errors_that_name_the_cause, 0,
                        COUNT_OF(mistakes));
    tcase_add_test(tests, a_repeated_option_has_a_limit);
    tcase_add_test(tests, help_wins_over_mistakes_and_shows_true_defaults);
    tcase_add_test(tests, dash_reads_standard_input_within_a_limit);
}
