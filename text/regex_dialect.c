/* regex_dialect.c: copies what both engines read alike, and spells out the rest. */
#include "text/regex_dialect.h"

#include <ctype.h>
#include <stdio.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define WORD_MEMBERS "\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}"
/* Outside brackets, Oniguruma's \w also takes Latin-1's superscripts and fractions. */
#define LATIN1_NUMBERS "\\xB2\\xB3\\xB9\\xBC-\\xBE"

struct translator {
    struct span rest;
    unsigned class_depth;
    struct bytes *out;
    struct error *err;
};

static bool next_is(const struct translator *translator, const char *text)
{
    return span_starts_with(translator->rest, span_of_string(text));
}

static void skip(struct translator *translator, size_t size)
{
    translator->rest = span_slice(translator->rest, size, translator->rest.size);
}

static enum status replace(struct translator *translator, size_t size, const char *replacement)
{
    skip(translator, size);
    return span_append(translator->out, span_of_string(replacement), translator->err);
}

static enum status copy(struct translator *translator, size_t size)
{
    struct span copied = span_slice(translator->rest, 0, MIN_OF(size, translator->rest.size));
    skip(translator, copied.size);
    return span_append(translator->out, copied, translator->err);
}

static enum status refuse(const struct translator *translator, size_t size)
{
    return error_set(translator->err, STATUS_UNSUPPORTED, "the construct %.*s is not supported",
                     (int)MIN_OF(size, translator->rest.size), translator->rest.data);
}

/* The size of the text up to and including the next '}', or 0. */
static size_t size_through_brace(const struct translator *translator)
{
    const char *brace = memchr(translator->rest.data, '}', translator->rest.size);
    return brace == NULL ? 0 : (size_t)(brace - translator->rest.data) + 1;
}

static bool compiles(const char *expression)
{
    int code = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *compiled = pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, PCRE2_UTF,
                                         &code, &offset, NULL);
    bool ok = compiled != NULL;
    pcre2_code_free(compiled);
    return ok;
}

/* A bare script name means Script in Oniguruma, but Script_Extensions in PCRE2. */
static enum status translate_property(struct translator *translator)
{
    const char *text = translator->rest.data;
    size_t size = size_through_brace(translator);
    if (size < sizeof "\\p{}" || text[2] != '{')
        return refuse(translator, 3);
    size_t name = text[3] == '^' ? 4 : 3;
    char script[64];
    snprintf(script, sizeof script, "%.*ssc:%.*s", (int)name, text, (int)(size - name),
             text + name);
    return compiles(script) ? replace(translator, size, script) : copy(translator, size);
}

static enum status translate_escape(struct translator *translator)
{
    const char *text = translator->rest.data;
    bool in_class = translator->class_depth > 0;
    char letter = translator->rest.size > 1 ? text[1] : '\0';
    switch (letter) {
    case 's': /* PCRE2's own also takes U+180E. */
        return replace(translator, 2, "\\p{White_Space}");
    case 'S':
        return replace(translator, 2, "\\P{White_Space}");
    case 'w':
        return replace(translator, 2,
                       in_class ? WORD_MEMBERS : "[" WORD_MEMBERS LATIN1_NUMBERS "]");
    case 'W':
        return in_class ? refuse(translator, 2)
                        : replace(translator, 2, "[^" WORD_MEMBERS LATIN1_NUMBERS "]");
    case 'v':
        return replace(translator, 2, "\\x0B");
    case 'p':
    case 'P':
        return translate_property(translator);
    case 'u':
        TRY(replace(translator, 2, "\\x{"));
        TRY(copy(translator, 4));
        return replace(translator, 0, "}");
    default:
        if (isalpha((unsigned char)letter) && strchr("AzZdDtnrfaex", letter) == NULL)
            return refuse(translator, 2);
        return copy(translator, 2);
    }
}

/* A class inside a class is a union in Oniguruma, so its brackets can go. */
static enum status translate_in_class(struct translator *translator)
{
    if (next_is(translator, "&&") || next_is(translator, "[^") || next_is(translator, "[:"))
        return refuse(translator, 2);
    if (next_is(translator, "[")) {
        translator->class_depth++;
        return replace(translator, 1, "");
    }
    if (next_is(translator, "]") && --translator->class_depth > 0)
        return replace(translator, 1, "");
    return copy(translator, 1);
}

static enum status open_class(struct translator *translator)
{
    translator->class_depth = 1;
    TRY(copy(translator, next_is(translator, "[^") ? 2 : 1));
    return next_is(translator, "]") ? copy(translator, 1) : STATUS_OK;
}

/* Of the inline options, only (?i:...) and a leading (?i) mean the same to both. */
static enum status open_group(struct translator *translator)
{
    static const char *const shared[] = {"(?:", "(?=", "(?!", "(?<", "(?>", "(?i:", "(?-i:"};
    bool known = !next_is(translator, "(?") && !next_is(translator, "(*");
    for (size_t i = 0; i < COUNT_OF(shared); i++)
        known = known || next_is(translator, shared[i]);
    if (known || (translator->out->size == 0 && next_is(translator, "(?i)")))
        return copy(translator, 1);
    return refuse(translator, 3);
}

/* Oniguruma reads {,n} as {0,n}, and {n,m}+ and {n}? as repeats of a repeat. */
static enum status translate_interval(struct translator *translator)
{
    const char *text = translator->rest.data;
    size_t size = size_through_brace(translator);
    bool is_interval = size > 2 && !next_is(translator, "{,}");
    for (size_t i = 1; is_interval && i + 1 < size; i++)
        is_interval = isdigit((unsigned char)text[i]) || text[i] == ',';
    if (!is_interval)
        return copy(translator, 1);
    char after = size < translator->rest.size ? text[size] : '\0';
    if (after == '+' || (after == '?' && memchr(text, ',', size) == NULL))
        return refuse(translator, size + 1);
    return replace(translator, 1, text[1] == ',' ? "{0" : "{");
}

static enum status translate_next(struct translator *translator)
{
    char next = translator->rest.data[0];
    if (next == '\\')
        return translate_escape(translator);
    if (translator->class_depth > 0)
        return translate_in_class(translator);
    if (next == '[')
        return open_class(translator);
    if (next == '(')
        return open_group(translator);
    return next == '{' ? translate_interval(translator) : copy(translator, 1);
}

enum status regex_dialect_translate(struct span source, struct bytes *out, struct error *err)
{
    struct translator translator = {.rest = source, .out = out, .err = err};
    while (translator.rest.size > 0)
        TRY(translate_next(&translator));
    return STATUS_OK;
}
