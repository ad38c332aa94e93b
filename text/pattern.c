/* pattern.c: searches with memmem, or with PCRE2 and its JIT where the host allows one. */
#include "text/pattern.h"

#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/utf8.h"
#include "text/regex_dialect.h"

/* One match may backtrack over all the text a few times, but not without end. */
enum {
    BASE_MATCH_STEPS = 1000000,
    MATCH_STEPS_PER_BYTE = 32
};
#define MAX_STACK_BYTES (256 * MIB)

struct pattern {
    struct bytes source;
    pcre2_code *regex; /* NULL for a literal. */
};

static enum status compile(struct pattern *pattern, struct span expression, struct error *err)
{
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (context == NULL)
        return error_no_memory(err);
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    int code = 0;
    PCRE2_SIZE offset = 0;
    pattern->regex =
        pcre2_compile((PCRE2_SPTR)expression.data, expression.size,
                      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &code, &offset, context);
    pcre2_compile_context_free(context);
    if (pattern->regex == NULL) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(code, reason, sizeof reason);
        return error_set(err, STATUS_INVALID, "%s", (const char *)reason);
    }
    pcre2_jit_compile(pattern->regex, PCRE2_JIT_COMPLETE); /* On failure PCRE2 interprets. */
    return STATUS_OK;
}

static enum status set_regex(struct pattern *pattern, struct span source, struct error *err)
{
    struct bytes expression = {0};
    enum status status = regex_dialect_translate(source, &expression, err);
    if (status == STATUS_OK)
        status = compile(pattern, span_of_bytes(&expression), err);
    bytes_free(&expression);
    if (status != STATUS_OK)
        error_prefix(err, "regular expression \"%.*s\"", SPAN_QUOTED(source));
    return status;
}

enum status pattern_create(struct span source, bool is_regex, struct pattern **out,
                           struct error *err)
{
    if (source.size == 0 || source.size > PATTERN_MAX_BYTES)
        return error_set(err, STATUS_INVALID, "a pattern has %zu bytes; it must have 1 to %d",
                         source.size, PATTERN_MAX_BYTES);
    struct pattern *pattern = calloc(1, sizeof *pattern);
    if (pattern == NULL)
        return error_no_memory(err);
    enum status status = span_append(&pattern->source, source, err);
    if (status == STATUS_OK && is_regex)
        status = set_regex(pattern, source, err);
    if (status != STATUS_OK) {
        pattern_destroy(pattern);
        return status;
    }
    *out = pattern;
    return STATUS_OK;
}

void pattern_destroy(struct pattern *pattern)
{
    if (pattern == NULL)
        return;
    bytes_free(&pattern->source);
    pcre2_code_free(pattern->regex);
    free(pattern);
}

const char *pattern_expression(const struct pattern *pattern)
{
    return pattern->regex != NULL ? pattern->source.data : NULL;
}

static void find_literal(struct span literal, struct pattern_search *search)
{
    struct span rest = span_slice(search->text, search->end, search->text.size);
    const char *match = memmem(rest.data, rest.size, literal.data, literal.size);
    search->found = match != NULL;
    if (match != NULL) {
        search->start = (size_t)(match - search->text.data);
        search->end = search->start + literal.size;
    }
}

static bool prepare_scratch(struct pattern_scratch *scratch, size_t text_size)
{
    if (scratch->match == NULL)
        scratch->match = pcre2_match_data_create(1, NULL);
    if (scratch->context == NULL)
        scratch->context = pcre2_match_context_create(NULL);
    if (scratch->match == NULL || scratch->context == NULL)
        return false;
    size_t steps = BASE_MATCH_STEPS + MATCH_STEPS_PER_BYTE * text_size;
    pcre2_set_match_limit(scratch->context, (uint32_t)MIN_OF(steps, UINT32_MAX));
    pcre2_set_heap_limit(scratch->context, MAX_STACK_BYTES / KIB);
    return true;
}

static int run_regex(const pcre2_code *regex, const struct pattern_search *search, size_t offset)
{
    /* PCRE2's own check of the UTF-8 would read all the remaining text at every match. */
    struct pattern_scratch *scratch = search->scratch;
    int code = pcre2_match(regex, (PCRE2_SPTR)search->text.data, search->text.size, offset,
                           PCRE2_NO_UTF_CHECK, scratch->match, scratch->context);
    if (code != PCRE2_ERROR_JIT_STACKLIMIT || scratch->stack != NULL)
        return code;

    /* Only a long repeat of a group outgrows the JIT's default stack. */
    scratch->stack = pcre2_jit_stack_create(MIB, MAX_STACK_BYTES, NULL);
    if (scratch->stack == NULL)
        return PCRE2_ERROR_NOMEMORY;
    pcre2_jit_stack_assign(scratch->context, NULL, scratch->stack);
    return run_regex(regex, search, offset);
}

static enum status find_regex(const pcre2_code *regex, struct pattern_search *search, size_t offset,
                              struct error *err)
{
    if (!prepare_scratch(search->scratch, search->text.size))
        return error_no_memory(err);
    int code = run_regex(regex, search, offset);
    search->found = code >= 0;
    if (search->found) {
        const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(search->scratch->match);
        search->start = bounds[0];
        search->end = bounds[1];
    } else if (code != PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(code, reason, sizeof reason);
        return error_set(err, STATUS_EXHAUSTED,
                         "the tokenizer's regular expression gave up on this text (%s); shorten "
                         "its longest run of similar characters",
                         (const char *)reason);
    }
    return STATUS_OK;
}

enum status pattern_next(const struct pattern *pattern, struct pattern_search *search,
                         struct error *err)
{
    if (pattern->regex == NULL) {
        find_literal(span_of_bytes(&pattern->source), search);
        return STATUS_OK;
    }
    bool follows_match = search->found;
    size_t offset = search->end;
    if (follows_match && offset == search->text.size) {
        search->found = false;
        return STATUS_OK;
    }
    TRY(find_regex(pattern->regex, search, offset, err));
    if (follows_match && search->found && search->end == offset)
        return find_regex(pattern->regex, search,
                          offset + utf8_char_size(search->text.data[offset]), err);
    return STATUS_OK;
}

void pattern_scratch_free(struct pattern_scratch *scratch)
{
    pcre2_match_data_free(scratch->match);
    pcre2_match_context_free(scratch->context);
    pcre2_jit_stack_free(scratch->stack);
    *scratch = (struct pattern_scratch){0};
}
