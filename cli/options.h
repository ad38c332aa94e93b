/* options.h: reads a command's arguments, and writes its help, from one table.
 *
 *     const char *model = NULL;
 *     uint32_t max_batch = 64;
 *     const struct option_spec options[] = {
 *         {"MODEL", .help = "a folder or a Hugging Face id", .text = &model},
 *         {"max-batch", "N", "requests in a step", .integer = &max_batch, .min = 1, .max = 1024},
 *     };
 *     TRY(options_parse(call, options, COUNT_OF(options), err));
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum {
    OPTIONS_MAX = 64,
    OPTION_LIST_MAX = 1024,
};

struct config;
struct invocation;
struct option_spec;

/* A command does nothing before options_parse(), and passes its failure on. */
struct command {
    const char *name; /* One word, or a group's and its own. */
    const char *summary;
    enum status (*run)(struct invocation *call, struct error *err);
};

typedef void option_visitor(void *context, const struct option_spec *specs, size_t count);

/* One run of a command. main() exits with 0 if the command succeeds or wrote its help, with 2
 * after a usage error, and otherwise with 1; it alone prints the error. */
struct invocation {
    const char *command;
    const char *summary;
    int count; /* Of the arguments after the command's name. */
    char **arguments;
    bool helped;
    bool bad_usage;
    const struct command *commands; /* All of them, ending with {0}. */
    struct config *config;          /* Holds the file's text until main() closes it. */
    option_visitor *visit;          /* Set by options_describe(). */
    void *visit_context;
};

#define usage_error(call, err, ...) \
    ((call)->bad_usage = true, error_set((err), STATUS_INVALID, __VA_ARGS__))

struct option_list {
    const char *items[OPTION_LIST_MAX];
    size_t count;
};

struct option_spec {
    /* "max-batch" is --max-batch, SHOAL_MAX_BATCH and a key of the file. A name in capitals is a
     * positional argument, which is required unless `given` is set. */
    const char *name;
    const char *value_name; /* For the help; NULL for a flag or a choice. */
    const char *help;       /* The default is added, unless it is zero or `given` is set. */

    /* Exactly one of these says the type. What it points to is the default until it is overwritten.
     * Text is borrowed from the arguments, the environment or the invocation. */
    bool *flag; /* --no-NAME clears it. */
    uint32_t *integer;
    int32_t *signed_integer; /* Needs both min and max. */
    uint64_t *uint64;
    double *real;   /* Always finite. */
    uint64_t *size; /* Bytes, written as 4096, 512M or 4GiB. */
    const char **text;
    struct option_list *list; /* May be repeated. The environment supplies at most one item. */
    int *choice;              /* An index into choices. */

    const char *const *choices; /* Ends with NULL. Letter case is ignored. */
    double min, max;            /* Inclusive, for numbers and sizes. A max of 0 sets no maximum. */
    char letter;                /* Unless 0, -LETTER is short for it on the command line. */
    bool commas;                /* For text that joins items with commas: a file may list them. */
    bool *automatic;            /* For an integer that may be "auto", which sets this and 0. */
    bool *given;                /* May be NULL. Set if the user supplied a value. */
};

/* Arguments win over the environment, and that over the file. Every command also gets --config,
 * --log-level, --log-format and --help; after the help this returns STATUS_CANCELLED. */
enum status options_parse(struct invocation *call, const struct option_spec *specs, size_t count,
                          struct error *err);

/* Shows the command's table, with its defaults, to `visit`, without running the command. */
void options_describe(const struct command *command, option_visitor *visit, void *context);

/* Finds the known name nearest to a mistyped one. Starts as {.typed = TEXT}. */
struct suggestion {
    const char *typed;
    const char *nearest; /* NULL while none is near. */
    size_t distance;
};

void suggestion_offer(struct suggestion *suggestion, const char *name);
