/* json_stages.c: reads the stages around tokenizer.json's model. Each is an object with a "type",
 * or a Sequence of them, and each type becomes a few steps of a pipeline. */
#include <strings.h>

#include "base/utf8.h"
#include "text/json_readers.h"
#include "text/split_rules.h"

#define WORD_MEMBERS "\\w\\x{200C}\\x{200D}"

enum {
    MAX_SEQUENCE_DEPTH = 8
};

struct reader {
    struct tokenizer *tokenizer;
    struct pipeline *pipeline; /* The current stage's. */
    bool has_template;
    bool tokens_fused; /* Later decoders would see the whole text, not each token. */
    struct error *err;
};

typedef enum status type_reader(struct reader *reader, const char *type, const json_t *object);

static bool is(const char *a, const char *b)
{
    return strcmp(a, b) == 0;
}

static enum status unsupported(const struct reader *reader, const char *type)
{
    return error_set(reader->err, STATUS_UNSUPPORTED, "type \"%.100s\" is not supported", type);
}

static enum status add_step(struct reader *reader, struct step_spec spec)
{
    return pipeline_add(reader->pipeline, spec, reader->err);
}

static enum status add_regex_split(struct reader *reader, const char *expression,
                                   enum split_behavior behavior, bool invert)
{
    return add_step(reader, (struct step_spec){.kind = STEP_SPLIT,
                                               .pattern = span_of_string(expression),
                                               .is_regex = true,
                                               .behavior = behavior,
                                               .invert = invert});
}

static enum status read_string(const struct reader *reader, const json_t *object, const char *key,
                               struct span *out)
{
    *out = span_of_json(json_member(object, key));
    if (!json_is_string(json_member(object, key)))
        return error_set(reader->err, STATUS_INVALID, "\"%s\" must be a string", key);
    return STATUS_OK;
}

static enum status read_character(const struct reader *reader, const json_t *object,
                                  const char *key, struct span *out)
{
    *out = span_of_json(json_member(object, key));
    if (out->size == 0 || out->size != utf8_char_size(out->data[0]))
        return error_set(reader->err, STATUS_INVALID, "\"%s\" must be one character", key);
    return STATUS_OK;
}

/* *out is an index into names, and 0 where the member is absent. */
static enum status read_choice(const struct reader *reader, const json_t *object, const char *key,
                               const char *const *names, size_t name_count, size_t *out)
{
    const char *name = NULL;
    TRY(json_get_text(object, key, names[0], &name, reader->err));
    for (*out = 0; *out < name_count; ++*out)
        if (strcasecmp(name, names[*out]) == 0)
            return STATUS_OK;
    return error_set(reader->err, STATUS_UNSUPPORTED, "%s \"%.100s\" is not supported", key, name);
}

static enum status read_behavior(const struct reader *reader, const json_t *object,
                                 enum split_behavior *out)
{
    static const char *const names[] = {[SPLIT_ISOLATED] = "Isolated",
                                        [SPLIT_REMOVED] = "Removed",
                                        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
                                        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
                                        [SPLIT_CONTIGUOUS] = "Contiguous"};
    size_t index = 0;
    TRY(read_choice(reader, object, "behavior", names, COUNT_OF(names), &index));
    *out = (enum split_behavior)index;
    return STATUS_OK;
}

static enum status read_pattern(const struct reader *reader, const json_t *object,
                                struct step_spec *spec)
{
    const json_t *pattern = json_member(object, "pattern");
    spec->is_regex = json_member(pattern, "Regex") != NULL;
    if (read_string(reader, pattern, spec->is_regex ? "Regex" : "String", &spec->pattern) !=
        STATUS_OK)
        return error_prefix(reader->err, "pattern");
    return STATUS_OK;
}

static enum status read_replace(struct reader *reader, const json_t *object)
{
    struct step_spec spec = {.kind = STEP_REPLACE};
    TRY(read_pattern(reader, object, &spec));
    TRY(read_string(reader, object, "content", &spec.content));
    return add_step(reader, spec);
}

static enum status read_strip(struct reader *reader, const json_t *object)
{
    bool left = false;
    bool right = false;
    TRY(json_get_bool(object, "strip_left", true, &left, reader->err));
    TRY(json_get_bool(object, "strip_right", true, &right, reader->err));
    if (left)
        TRY(add_step(reader, (struct step_spec){.kind = STEP_STRIP_LEFT}));
    return right ? add_step(reader, (struct step_spec){.kind = STEP_STRIP_RIGHT}) : STATUS_OK;
}

static enum status read_normalizer(struct reader *reader, const char *type, const json_t *object)
{
    static const char *const forms[] = {[UNICODE_NFC] = "NFC",
                                        [UNICODE_NFD] = "NFD",
                                        [UNICODE_NFKC] = "NFKC",
                                        [UNICODE_NFKD] = "NFKD"};
    for (size_t form = 0; form < COUNT_OF(forms); form++)
        if (is(type, forms[form]))
            return add_step(reader, (struct step_spec){.kind = STEP_NORMAL_FORM,
                                                       .form = (enum unicode_form)form});
    if (is(type, "Lowercase"))
        return add_step(reader, (struct step_spec){.kind = STEP_LOWERCASE});
    if (is(type, "ByteLevel"))
        return add_step(reader, (struct step_spec){.kind = STEP_SPELL_BYTES});
    if (is(type, "StripAccents"))
        return add_step(reader, (struct step_spec){.kind = STEP_REPLACE,
                                                   .pattern = span_of_string("\\p{M}"),
                                                   .is_regex = true});
    if (is(type, "Strip"))
        return read_strip(reader, object);
    if (is(type, "Replace"))
        return read_replace(reader, object);
    if (is(type, "Prepend")) {
        struct step_spec spec = {.kind = STEP_PREPEND};
        TRY(read_string(reader, object, "prepend", &spec.content));
        return add_step(reader, spec);
    }
    return unsupported(reader, type);
}

static enum status read_byte_level(struct reader *reader, const json_t *object)
{
    bool add_prefix_space = false;
    bool use_regex = false;
    TRY(json_get_bool(object, "add_prefix_space", true, &add_prefix_space, reader->err));
    TRY(json_get_bool(object, "use_regex", true, &use_regex, reader->err));
    if (add_prefix_space)
        TRY(add_step(reader, (struct step_spec){.kind = STEP_ENSURE_PREFIX,
                                                .content = span_of_string(" ")}));
    if (use_regex)
        TRY(add_regex_split(reader, GPT2_WORDS, SPLIT_ISOLATED, false));
    return add_step(reader, (struct step_spec){.kind = STEP_SPELL_BYTES});
}

/* What a Metaspace pre-tokeniser and decoder have in common. */
struct metaspace {
    struct span mark;
    bool prepends;
    bool first_only;
};

static enum status read_metaspace(const struct reader *reader, const json_t *object,
                                  struct metaspace *out)
{
    static const char *const schemes[] = {"always", "first", "never"};
    size_t scheme = 0;
    TRY(read_character(reader, object, "replacement", &out->mark));
    TRY(read_choice(reader, object, "prepend_scheme", schemes, COUNT_OF(schemes), &scheme));
    TRY(json_get_bool(object, "add_prefix_space", true, &out->prepends, reader->err));
    out->prepends = out->prepends && !is(schemes[scheme], "never");
    out->first_only = is(schemes[scheme], "first");
    return STATUS_OK;
}

static enum status read_metaspace_split(struct reader *reader, const json_t *object)
{
    struct metaspace metaspace;
    bool split = false;
    TRY(read_metaspace(reader, object, &metaspace));
    TRY(json_get_bool(object, "split", true, &split, reader->err));
    TRY(add_step(reader, (struct step_spec){.kind = STEP_REPLACE,
                                            .pattern = span_of_string(" "),
                                            .content = metaspace.mark}));
    enum step_kind prefix = metaspace.first_only ? STEP_ENSURE_FIRST_PREFIX : STEP_ENSURE_PREFIX;
    if (metaspace.prepends)
        TRY(add_step(reader, (struct step_spec){.kind = prefix, .content = metaspace.mark}));
    if (split)
        TRY(add_step(reader, (struct step_spec){.kind = STEP_SPLIT,
                                                .pattern = metaspace.mark,
                                                .behavior = SPLIT_MERGED_WITH_NEXT}));
    return STATUS_OK;
}

static enum status read_pre_tokenizer(struct reader *reader, const char *type, const json_t *object)
{
    struct step_spec spec = {.kind = STEP_SPLIT, .behavior = SPLIT_REMOVED};
    if (is(type, "ByteLevel"))
        return read_byte_level(reader, object);
    if (is(type, "Metaspace"))
        return read_metaspace_split(reader, object);
    if (is(type, "Split")) {
        TRY(read_pattern(reader, object, &spec));
        TRY(read_behavior(reader, object, &spec.behavior));
        TRY(json_get_bool(object, "invert", false, &spec.invert, reader->err));
        return add_step(reader, spec);
    }
    if (is(type, "CharDelimiterSplit")) {
        TRY(read_character(reader, object, "delimiter", &spec.pattern));
        return add_step(reader, spec);
    }
    if (is(type, "Digits")) {
        bool singly = false;
        TRY(json_get_bool(object, "individual_digits", false, &singly, reader->err));
        return add_regex_split(reader, "\\p{N}", singly ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS, false);
    }
    if (is(type, "Punctuation")) {
        TRY(read_behavior(reader, object, &spec.behavior));
        return add_regex_split(reader, "[\\p{P}$+<=>^`|~]", spec.behavior, false);
    }
    if (is(type, "Whitespace"))
        return add_regex_split(reader, "[" WORD_MEMBERS "]+|[^" WORD_MEMBERS "\\s]+", SPLIT_REMOVED,
                               true);
    if (is(type, "WhitespaceSplit"))
        return add_regex_split(reader, "\\s+", SPLIT_REMOVED, false);
    return unsupported(reader, type);
}

static enum status read_template_ids(const struct reader *reader, const json_t *object,
                                     const json_t *item, struct token_ids *out)
{
    const char *name = NULL;
    TRY(json_get_text(json_member(item, "SpecialToken"), "id", "", &name, reader->err));
    const json_t *ids =
        json_member(json_member(json_member(object, "special_tokens"), name), "ids");
    if (!json_is_array(ids))
        return error_set(reader->err, STATUS_INVALID,
                         "\"special_tokens\" has no ids for \"%.100s\"", name);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *value = json_array_get(ids, i);
        uint32_t id = (uint32_t)json_integer_value(value);
        if (!json_is_integer(value) || json_integer_value(value) != id)
            return error_set(reader->err, STATUS_INVALID, "\"%.100s\" has a bad id", name);
        if (!token_ids_append(out, &id, 1))
            return error_no_memory(reader->err);
    }
    return STATUS_OK;
}

static enum status read_post_processor(struct reader *reader, const char *type,
                                       const json_t *object)
{
    if (is(type, "ByteLevel")) /* It changes offsets, not ids. */
        return STATUS_OK;
    if (!is(type, "TemplateProcessing"))
        return unsupported(reader, type);
    if (reader->has_template)
        return error_set(reader->err, STATUS_UNSUPPORTED,
                         "a second TemplateProcessing is not supported");
    reader->has_template = true;

    struct tokenizer *tokenizer = reader->tokenizer;
    const json_t *items = json_member(object, "single");
    size_t text_count = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (json_member(item, "Sequence") != NULL)
            text_count++;
        else
            TRY(read_template_ids(reader, object, item,
                                  text_count == 0 ? &tokenizer->prefix : &tokenizer->suffix));
    }
    if (text_count != 1)
        return error_set(reader->err, STATUS_INVALID, "\"single\" must hold the text once");
    return STATUS_OK;
}

static enum status read_decoder_strip(struct reader *reader, const json_t *object)
{
    struct span content;
    int64_t start = 0;
    int64_t stop = 0;
    TRY(read_character(reader, object, "content", &content));
    TRY(json_get_int(object, "start", 0, 0, UINT16_MAX, &start, reader->err));
    TRY(json_get_int(object, "stop", 0, 0, UINT16_MAX, &stop, reader->err));
    if (!reader->tokens_fused || content.data[0] != ' ' || stop > 0)
        return error_set(reader->err, STATUS_UNSUPPORTED,
                         "Strip is supported only after Fuse, for spaces at the start");
    reader->tokenizer->decoder.leading_spaces += (uint32_t)start;
    return STATUS_OK;
}

static enum status read_decoder(struct reader *reader, const char *type, const json_t *object)
{
    struct decoder *decoder = &reader->tokenizer->decoder;
    if (is(type, "Strip"))
        return read_decoder_strip(reader, object);
    if (is(type, "Fuse")) {
        reader->tokens_fused = true;
        return STATUS_OK;
    }
    if (reader->tokens_fused)
        return error_set(reader->err, STATUS_UNSUPPORTED,
                         "type \"%.100s\" is not supported after Fuse or ByteLevel", type);
    if (is(type, "ByteLevel")) {
        decoder->byte_level = reader->tokens_fused = true;
        return STATUS_OK;
    }
    if (is(type, "ByteFallback")) {
        decoder->byte_fallback = true;
        return STATUS_OK;
    }
    if (is(type, "Replace"))
        return read_replace(reader, object);
    if (!is(type, "Metaspace"))
        return unsupported(reader, type);

    struct metaspace metaspace;
    TRY(read_metaspace(reader, object, &metaspace));
    decoder->leading_spaces += metaspace.prepends;
    return add_step(reader, (struct step_spec){.kind = STEP_REPLACE,
                                               .pattern = metaspace.mark,
                                               .content = span_of_string(" ")});
}

struct stage {
    const char *key;
    const char *sequence_key;
    type_reader *read;
    struct pipeline *pipeline;
};

static enum status read_stage(struct reader *reader, const struct stage *stage,
                              const json_t *object, unsigned depth)
{
    const char *type = NULL;
    TRY(json_get_text(object, "type", NULL, &type, reader->err));
    if (type == NULL)
        return error_set(reader->err, STATUS_INVALID, "\"type\" is missing");
    if (!is(type, "Sequence"))
        return stage->read(reader, type, object);

    const json_t *items = json_member(object, stage->sequence_key);
    if (!json_is_array(items))
        return error_set(reader->err, STATUS_INVALID, "\"%s\" must be a list", stage->sequence_key);
    if (depth == MAX_SEQUENCE_DEPTH)
        return error_set(reader->err, STATUS_UNSUPPORTED,
                         "a Sequence nested over %d deep is not supported", MAX_SEQUENCE_DEPTH);
    for (size_t i = 0; i < json_array_size(items); i++)
        TRY(read_stage(reader, stage, json_array_get(items, i), depth + 1));
    return STATUS_OK;
}

enum status json_read_stages(struct tokenizer *tokenizer, const json_t *root, struct error *err)
{
    const struct stage stages[] = {
        {"normalizer", "normalizers", read_normalizer, &tokenizer->normalizer},
        {"pre_tokenizer", "pretokenizers", read_pre_tokenizer, &tokenizer->pre_tokenizer},
        {"post_processor", "processors", read_post_processor, NULL},
        {"decoder", "decoders", read_decoder, &tokenizer->decoder.rewrite},
    };
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        struct reader reader = {.tokenizer = tokenizer, .pipeline = stages[i].pipeline, .err = err};
        const json_t *object = json_member(root, stages[i].key);
        if (object != NULL && read_stage(&reader, &stages[i], object, 0) != STATUS_OK)
            return error_prefix(err, "%s", stages[i].key);
    }
    if (json_member(root, "decoder") != NULL)
        return STATUS_OK;

    /* With no decoder, tokens are joined by spaces. */
    tokenizer->decoder.leading_spaces = 1;
    return pipeline_add(&tokenizer->decoder.rewrite,
                        (struct step_spec){.kind = STEP_PREPEND, .content = span_of_string(" ")},
                        err);
}
