/* option_value.h: one option's value, to and from text. Private to the option parser. */
#pragma once

#include "cli/options.h"

enum {
    OPTION_TEXT_BYTES = 256
};

bool option_is_positional(const struct option_spec *spec);

/* The message, such as "must be ...", reads on from the option's name. */
enum status option_store(const struct option_spec *spec, const char *value, struct error *err);

void options_print_help(const struct invocation *call, const struct option_spec *specs,
                        size_t count);
