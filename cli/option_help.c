/* option_help.c: writes a command's --help from its table of options. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "cli/option_value.h"

enum {
    HELP_COLUMN = 26,
    LINE_COLUMNS = 80,
};

void option_format_default(const struct option_spec *spec, char text[OPTION_TEXT_BYTES])
{
    text[0] = '\0';
    if (spec->given != NULL)
        return;
    if (spec->integer != NULL && *spec->integer != 0)
        snprintf(text, OPTION_TEXT_BYTES, "(default %" PRIu32 ")", *spec->integer);
    else if (spec->signed_integer != NULL)
        snprintf(text, OPTION_TEXT_BYTES, "(default %" PRId32 ")", *spec->signed_integer);
    else if (spec->uint64 != NULL && *spec->uint64 != 0)
        snprintf(text, OPTION_TEXT_BYTES, "(default %" PRIu64 ")", *spec->uint64);
    else if (spec->real != NULL && *spec->real != 0)
        snprintf(text, OPTION_TEXT_BYTES, "(default %g)", *spec->real);
    else if (spec->size != NULL && *spec->size != 0)
        snprintf(text, OPTION_TEXT_BYTES, "(default %s)", size_format(*spec->size).text);
    else if (spec->text != NULL && *spec->text != NULL)
        snprintf(text, OPTION_TEXT_BYTES, "(default %s)", *spec->text);
    else if (spec->choices != NULL && *spec->choice >= 0)
        snprintf(text, OPTION_TEXT_BYTES, "(default %s)", spec->choices[*spec->choice]);
}

/* Prints a word in the help's column, on a new line if need be; returns the column after it. */
static int print_word(int column, const char *word, int length)
{
    if (column > HELP_COLUMN && column + 1 + length > LINE_COLUMNS) {
        putchar('\n');
        column = 0;
    }
    int gap = column < HELP_COLUMN ? HELP_COLUMN - column : 1;
    return column + printf("%*s%.*s", gap, "", length, word);
}

static int print_choices(int column, const char *const *choices)
{
    int indent = column;
    for (size_t i = 0; choices[i] != NULL; i++) {
        if (column + 1 + (int)strlen(choices[i]) > LINE_COLUMNS)
            column = printf("\n%*s", indent, "") - 1;
        column += printf("%c%s", i == 0 ? ' ' : '|', choices[i]);
    }
    return column;
}

static void print_entry(const struct option_spec *spec)
{
    int column = spec->letter != 0 ? printf("  -%c, ", spec->letter) : printf("  ");
    column += printf("%s%s", option_is_positional(spec) ? "" : "--", spec->name);
    if (spec->value_name != NULL)
        column += printf(" %s", spec->value_name);
    else if (spec->choices != NULL)
        column = print_choices(column, spec->choices);
    if (column + 2 > HELP_COLUMN) {
        putchar('\n');
        column = 0;
    }
    for (const char *word = spec->help; *word != '\0'; word += strspn(word, " ")) {
        int length = (int)strcspn(word, " ");
        column = print_word(column, word, length);
        word += length;
    }
    char note[OPTION_TEXT_BYTES];
    option_format_default(spec, note);
    if (note[0] != '\0')
        print_word(column, note, (int)strlen(note));
    putchar('\n');
}

static void print_section(const char *title, bool positional, const struct option_spec *specs,
                          size_t count)
{
    bool titled = false;
    for (size_t i = 0; i < count; i++) {
        if (option_is_positional(&specs[i]) != positional)
            continue;
        if (!titled)
            printf("\n%s:\n", title);
        titled = true;
        print_entry(&specs[i]);
    }
}

void options_print_help(const struct invocation *call, const struct option_spec *specs,
                        size_t count)
{
    printf("Usage: shoal %s", call->command);
    for (size_t i = 0; i < count; i++)
        if (option_is_positional(&specs[i]))
            printf(specs[i].given != NULL ? " [%s]" : " %s", specs[i].name);
    printf(" [OPTIONS]\n\n%s.\n", call->summary);
    print_section("Arguments", true, specs, count);
    print_section("Options", false, specs, count);
    puts("\nEach option is also an environment variable: --log-level is SHOAL_LOG_LEVEL.");
#if SHOAL_CLUSTER
    puts("'shoal help configuration' describes the file.");
#endif
}
