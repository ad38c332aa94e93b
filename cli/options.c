/* options.c: matches arguments, environment variables and the file with a table of options. */
#include "cli/options.h"

#include <assert.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/macros.h"
#include "cli/config.h"
#include "cli/option_value.h"

enum {
    NAME_BYTES = 64
};

struct parser {
    struct invocation *call;
    struct option_spec specs[OPTIONS_MAX + OPTIONS_COMMON];
    bool supplied[OPTIONS_MAX + OPTIONS_COMMON];
    size_t count;
    const char *config_path;
    int log_level, log_format;
};

/* Levenshtein's distance, between folded names. Both are shorter than NAME_BYTES. */
static size_t edit_distance(const char *a, const char *b)
{
    size_t row[NAME_BYTES];
    size_t length = strlen(b);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *a != '\0'; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            bool differ = option_fold(*a) != option_fold(b[j - 1]);
            size_t best = MIN_OF(diagonal + differ, MIN_OF(row[j], row[j - 1]) + 1);
            diagonal = row[j];
            row[j] = best;
        }
    }
    return row[length];
}

void suggestion_offer(struct suggestion *suggestion, const char *name)
{
    size_t length = strlen(suggestion->typed);
    if (length < 2 || length >= NAME_BYTES || strlen(name) >= NAME_BYTES)
        return;
    size_t distance = edit_distance(suggestion->typed, name);
    bool near = distance <= MAX_OF(length / 3, MIN_OF(2, length / 2)) ||
                strncmp(name, suggestion->typed, length) == 0;
    if (near && (suggestion->nearest == NULL || distance < suggestion->distance)) {
        suggestion->nearest = name;
        suggestion->distance = distance;
    }
}

/* "-" is standard input, and "-5" or "- a list item" can only be text. */
static bool looks_like_option(const char *argument)
{
    return argument[0] == '-' && (argument[1] == '-' || isalpha((unsigned char)argument[1]));
}

static const struct option_spec *find_option(const struct parser *parser, const char *argument)
{
    if (!looks_like_option(argument))
        return NULL;
    size_t length = strcspn(argument + 2, "=");
    for (const struct option_spec *spec = parser->specs; spec < parser->specs + parser->count;
         spec++)
        if (argument[1] != '-' ? argument[1] == spec->letter && length == 0
                               : !option_is_positional(spec) && strlen(spec->name) == length &&
                                     strncmp(spec->name, argument + 2, length) == 0)
            return spec;
    return NULL;
}

/* --no-NAME is --NAME=false. */
static const struct option_spec *find_negated_flag(const struct parser *parser,
                                                   const char *argument)
{
    for (const struct option_spec *spec = parser->specs; spec < parser->specs + parser->count;
         spec++)
        if (spec->flag != NULL && strncmp(argument, "--no-", 5) == 0 &&
            strcmp(argument + 5, spec->name) == 0)
            return spec;
    return NULL;
}

static bool takes_next_argument(const struct option_spec *spec, const char *argument)
{
    return spec != NULL && spec->flag == NULL && strchr(argument, '=') == NULL;
}

static bool asks_for_help(const struct parser *parser)
{
    char **arguments = parser->call->arguments;
    for (int i = 0; i < parser->call->count && strcmp(arguments[i], "--") != 0; i++) {
        if (strcmp(arguments[i], "--help") == 0 || strcmp(arguments[i], "-h") == 0)
            return true;
        i += takes_next_argument(find_option(parser, arguments[i]), arguments[i]);
    }
    return false;
}

static enum status refuse_unknown(const struct parser *parser, const char *argument,
                                  struct error *err)
{
    const char *name = argument + strspn(argument, "-");
    char typed[NAME_BYTES];
    snprintf(typed, sizeof typed, "%.*s", (int)strcspn(name, "="), name);
    struct suggestion suggestion = {.typed = typed};
    for (size_t i = 0; i < parser->count; i++)
        if (!option_is_positional(&parser->specs[i]))
            suggestion_offer(&suggestion, parser->specs[i].name);
    int shown = (int)MIN_OF(strcspn(argument, "="), NAME_BYTES);
    if (suggestion.nearest != NULL)
        return usage_error(parser->call, err, "unknown option %.*s; did you mean --%s?", shown,
                           argument, suggestion.nearest);
    return usage_error(parser->call, err,
                       "unknown option %.*s; put -- before an argument that starts with a dash",
                       shown, argument);
}

/* The value came from prefix and name, such as "--" and "threads". */
static enum status store(struct parser *parser, const struct option_spec *spec, const char *prefix,
                         const char *name, const char *value, struct error *err)
{
    parser->supplied[spec - parser->specs] = true;
    struct error cause;
    if (option_store(spec, value, &cause) != STATUS_OK)
        return usage_error(parser->call, err, "%s%s %.900s", prefix, name, cause.message);
    return STATUS_OK;
}

static enum status read_positional(struct parser *parser, const char *argument, struct error *err)
{
    for (size_t i = 0; i < parser->count; i++) {
        const struct option_spec *spec = &parser->specs[i];
        if (option_is_positional(spec) && (!parser->supplied[i] || spec->list != NULL))
            return store(parser, spec, "", spec->name, argument, err);
    }
    return usage_error(parser->call, err, "unexpected argument '%.60s'; quote text that has spaces",
                       argument);
}

static enum status read_option(struct parser *parser, int *at, struct error *err)
{
    const char *argument = parser->call->arguments[*at];
    const struct option_spec *spec = find_option(parser, argument);
    if (spec == NULL && (spec = find_negated_flag(parser, argument)) != NULL)
        return store(parser, spec, "--", spec->name, "false", err);
    if (spec == NULL)
        return refuse_unknown(parser, argument, err);
    const char *equals = strchr(argument, '=');
    const char *value = equals != NULL ? equals + 1 : "true";
    if (takes_next_argument(spec, argument)) {
        if (++*at == parser->call->count)
            return usage_error(parser->call, err, "--%s needs a value", spec->name);
        value = parser->call->arguments[*at];
    }
    return store(parser, spec, "--", spec->name, value, err);
}

static enum status read_arguments(struct parser *parser, struct error *err)
{
    bool options_ended = false;
    for (int at = 0; at < parser->call->count; at++) {
        const char *argument = parser->call->arguments[at];
        if (options_ended || !looks_like_option(argument))
            TRY(read_positional(parser, argument, err));
        else if (strcmp(argument, "--") == 0)
            options_ended = true;
        else
            TRY(read_option(parser, &at, err));
    }
    return STATUS_OK;
}

/* `scope` is a command's name for that command's own variable, or empty. */
static enum status read_variable(struct parser *parser, size_t index, const char *scope,
                                 struct error *err)
{
    const struct option_spec *spec = &parser->specs[index];
    if (parser->supplied[index] || option_setting_name(spec) == NULL)
        return STATUS_OK;
    char variable[2 * NAME_BYTES];
    snprintf(variable, sizeof variable, "SHOAL_%s%s%s", scope, scope[0] == '\0' ? "" : "_",
             option_setting_name(spec));
    for (char *c = variable; *c != '\0'; c++)
        *c = (char)(*c == '-' || *c == ' ' ? '_' : toupper((unsigned char)*c));
    const char *value = getenv(variable);
    if (value == NULL || value[0] == '\0')
        return STATUS_OK;
    return store(parser, spec, "", variable, value, err);
}

static enum status read_environment(struct parser *parser, struct error *err)
{
    for (size_t i = 0; i < parser->count; i++) {
        TRY(read_variable(parser, i, parser->call->command, err));
        TRY(read_variable(parser, i, "", err));
    }
    return STATUS_OK;
}

#if SHOAL_CLUSTER
static enum status read_file(struct parser *parser, struct error *err)
{
    struct invocation *call = parser->call;
    if (parser->config_path == NULL || parser->config_path[0] == '\0')
        return STATUS_OK;
    enum status status = config_open(parser->config_path, call, &call->config, err);
    for (size_t i = 0; i < parser->count && status == STATUS_OK; i++)
        if (!parser->supplied[i] && option_setting_name(&parser->specs[i]) != NULL)
            status = config_apply(call->config, &parser->specs[i], &parser->supplied[i], err);
    call->bad_usage = status != STATUS_OK;
    return status;
}
#endif

static enum status read_all(struct parser *parser, struct error *err)
{
    TRY(read_arguments(parser, err));
    TRY(read_environment(parser, err));
#if SHOAL_CLUSTER
    TRY(read_file(parser, err));
#endif
    for (size_t i = 0; i < parser->count; i++) {
        const struct option_spec *spec = &parser->specs[i];
        if (!parser->supplied[i] && option_is_positional(spec) && spec->given == NULL)
            return usage_error(parser->call, err, "missing %s: %s", spec->name, spec->help);
    }
    return STATUS_OK;
}

static void add_common_options(struct parser *parser)
{
    const struct option_spec common[OPTIONS_COMMON] = {
#if SHOAL_CLUSTER
        {"config", "FILE", "read settings from this YAML file", .text = &parser->config_path},
#endif
        {"log-level", .help = "the least serious events to log", .choice = &parser->log_level,
         .choices = log_level_names},
        {"log-format", .help = "json writes each event as one object",
         .choice = &parser->log_format, .choices = log_format_names},
    };
    for (size_t i = 0; i < OPTIONS_COMMON; i++)
        parser->specs[parser->count++] = common[i];
}

enum status options_parse(struct invocation *call, const struct option_spec *specs, size_t count,
                          struct error *err)
{
    assert(count <= OPTIONS_MAX);
    struct parser parser = {.call = call, .count = count, .log_level = LOG_LEVEL_INFO};
    for (size_t i = 0; i < count; i++)
        parser.specs[i] = specs[i];
    add_common_options(&parser);

    if (call->visit != NULL) {
        call->visit(call->visit_context, parser.specs, parser.count);
        return error_set(err, STATUS_CANCELLED, "only the options were asked for");
    }
    if (asks_for_help(&parser)) {
        options_print_help(call, parser.specs, parser.count);
        call->helped = true;
        return error_set(err, STATUS_CANCELLED, "the help was asked for");
    }
    enum status status = read_all(&parser, err);
    log_set_level((enum log_level)parser.log_level);
    log_set_format((enum log_format)parser.log_format);
#if SHOAL_CLUSTER
    if (status == STATUS_OK && call->config != NULL && config_unused_keys(call->config)[0] != '\0')
        log_debug("%s: `%s` has no use for %s", parser.config_path, call->command,
                  config_unused_keys(call->config));
#endif
    return status;
}

void options_describe(const struct command *command, option_visitor *visit, void *context)
{
    struct invocation call = {command->name, .visit = visit, .visit_context = context};
    struct error err;
    enum status status = command->run(&call, &err);
    assert(status == STATUS_CANCELLED);
}
