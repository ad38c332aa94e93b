/* test_text_stream.c: what a stream releases, holds back and stops at. */
#include "base/random.h"
#include "base/utf8.h"
#include "samples.h"
#include "support/temp_folder.h"
#include "text/span.h"
#include "text/text_stream.h"

#define FFFD UTF8_REPLACEMENT

/* The tokens of SENTENCEPIECE. FISH_0 to FISH_3 are the bytes of U+1F41F. */
enum {
    XE,
    ND,
    DOT_Y,
    S,
    SPACE_HI,
    FISH_0,
    FISH_1,
    FISH_2,
    FISH_3,
    CONTROL,
    PADDING,
    END
};

#define SENTENCEPIECE                                                                           \
    "{'model':{'vocab':{'xE':0,'ND':1,'.y':2,'s':3,'▁hi':4,'<0xF0>':5,'<0x9F>':6,'<0x90>':7," \
    "'<0x9f>':8},'merges':[]},'added_tokens':[{'id':9,'content':'<s>','special':true}],"        \
    "'decoder':{'type':'Sequence','decoders':[{'type':'Metaspace','replacement':'▁'},"        \
    "{'type':'ByteFallback'}]}}"

static const struct {
    const char *stops[2];
    uint32_t ids[6];
    const char *chunks; /* Each push's, then the flush's, with | between. */
    bool stopped;
} streams[] = {
    {{NULL}, {FISH_0, FISH_1, FISH_2, FISH_3, END}, "|||🐟|", false},
    {{NULL}, {S, FISH_0, FISH_1, END}, "s|||" FFFD, false},
    {{NULL}, {FISH_0, S, FISH_1, END}, "|" FFFD "s|" FFFD "|", false},
    {{NULL}, {CONTROL, PADDING, SPACE_HI, SPACE_HI, END}, "||hi| hi|", false},
    {{"END."}, {XE, ND, DOT_Y, S, END}, "x||||", true},
    {{"END."}, {XE, ND, S, END}, "x||ENDs|", false},
    {{"END."}, {XE, ND, END}, "x||END", false},
    {{"END."}, {XE, CONTROL, ND, DOT_Y, END}, "x||||", true},
    {{"ssx"}, {S, S, S, XE, END}, "||s||", true},
    {{"END.y", "D"}, {XE, ND, DOT_Y, END}, "x|EN||", true},
    {{"D", "END"}, {XE, ND, END}, "x||", true},
    {{"s🐟"}, {S, FISH_0, FISH_1, FISH_2, FISH_3, END}, "|||||", true},
    {{"<s>"}, {CONTROL, S, END}, "|s|", false},
};

static void push_or_flush(struct text_stream *stream, uint32_t id, struct bytes *text)
{
    struct error err;
    size_t start = text->size;
    assert_ok(id == END ? text_stream_flush(stream, text, &err)
                        : text_stream_push(stream, id, text, &err),
              err);
    ck_assert(utf8_validate(text->data + start, text->size - start, NULL));
}

/* ids ends with END. */
static struct bytes run_stream(const struct tokenizer *tokenizer,
                               const struct text_stream_options *options, const uint32_t *ids,
                               const char *separator, bool *stopped)
{
    struct text_stream *stream = NULL;
    struct bytes text = {0};
    struct error err;
    assert_ok(text_stream_create(tokenizer, options, &stream, &err), err);
    for (; *ids != END; ids++) {
        push_or_flush(stream, *ids, &text);
        ck_assert(bytes_append(&text, separator, strlen(separator)));
    }
    push_or_flush(stream, END, &text);
    *stopped = text_stream_stopped(stream);
    text_stream_destroy(stream);
    return text;
}

START_TEST(text_is_released_as_soon_as_it_is_certain)
{
    struct tokenizer *tokenizer = load_json(SENTENCEPIECE);
    struct stop_string stops[2];
    struct text_stream_options options = {.stops = stops, .skip_special = true};
    for (size_t i = 0; i < COUNT_OF(stops) && streams[_i].stops[i] != NULL; i++)
        stops[options.stop_count++] =
            (struct stop_string){streams[_i].stops[i], strlen(streams[_i].stops[i])};
    bool stopped = false;
    struct bytes text = run_stream(tokenizer, &options, streams[_i].ids, "|", &stopped);
    ck_assert_str_eq(text.data, streams[_i].chunks);
    ck_assert(stopped == streams[_i].stopped);
    bytes_free(&text);
    tokenizer_destroy(tokenizer);
}
END_TEST

static const struct {
    uint32_t prompt;
    bool skip_special;
    const char *text;
} continuations[] = {{S, true, " hi"}, {CONTROL, true, "hi"}, {CONTROL, false, " hi<s>"}};

START_TEST(continuation_keeps_its_space_after_a_prompt_with_text)
{
    struct tokenizer *tokenizer = load_json(SENTENCEPIECE);
    struct text_stream_options options = {.prompt_ids = &continuations[_i].prompt,
                                          .prompt_count = 1,
                                          .skip_special = continuations[_i].skip_special};
    bool stopped = false;
    struct bytes text =
        run_stream(tokenizer, &options, (uint32_t[]){SPACE_HI, CONTROL, END}, "", &stopped);
    ck_assert_str_eq(text.data, continuations[_i].text);
    bytes_free(&text);
    tokenizer_destroy(tokenizer);
}
END_TEST

/* All the bytes, repaired at once, and cut at the first stop to end. */
static struct bytes expected_text(const struct tokenizer *tokenizer, const uint32_t *ids,
                                  const struct text_stream_options *options, bool *stopped)
{
    struct bytes raw = {0};
    struct bytes text = {0};
    for (size_t size = 0; *ids != END; ids++) {
        const char *bytes = tokenizer_token_bytes(tokenizer, *ids, &size);
        ck_assert(bytes_append(&raw, bytes, size));
    }
    ck_assert(utf8_append_repaired(&text, raw.data, raw.size));
    bytes_free(&raw);

    size_t longest = 0;
    for (size_t end = 1; end <= text.size && longest == 0; end++) {
        for (size_t i = 0; i < options->stop_count; i++) {
            struct stop_string stop = options->stops[i];
            if (stop.size <= end && memcmp(text.data + end - stop.size, stop.data, stop.size) == 0)
                longest = MAX_OF(longest, stop.size);
        }
        if (longest > 0)
            text.size = end - longest;
    }
    *stopped = longest > 0;
    return text;
}

START_TEST(random_streams_equal_a_search_of_the_whole_text)
{
    static const char *const pool[] = {"END", "ss", "sxE", "D.", "🐟", "NDND.", "\uFFFDs", "ExExE"};
    struct tokenizer *tokenizer = load_json(SENTENCEPIECE);
    uint64_t state = 1;
    for (int round = 0; round < 2000; round++) {
        struct stop_string stops[3];
        struct text_stream_options options = {.stops = stops,
                                              .stop_count = random_below(&state, 4),
                                              .prompt_ids = (uint32_t[]){S},
                                              .prompt_count = 1};
        for (size_t i = 0; i < options.stop_count; i++) {
            const char *stop = pool[random_below(&state, COUNT_OF(pool))];
            stops[i] = (struct stop_string){stop, strlen(stop)};
        }
        uint32_t ids[24];
        for (size_t i = 0; i < COUNT_OF(ids); i++)
            ids[i] = i + 1 < COUNT_OF(ids) ? random_below(&state, END) : END;

        bool stopped = false;
        bool should_stop = false;
        struct bytes text = run_stream(tokenizer, &options, ids, "", &stopped);
        struct bytes expected = expected_text(tokenizer, ids, &options, &should_stop);
        ck_assert_msg(span_equal(span_of_bytes(&text), span_of_bytes(&expected)) &&
                          stopped == should_stop,
                      "round %d", round);
        bytes_free(&text);
        bytes_free(&expected);
    }
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(bad_stop_strings_are_refused)
{
    static const char long_stop[TEXT_STREAM_MAX_STOP_BYTES + 1];
    static const struct {
        struct stop_string stop;
        size_t count;
        const char *message;
    } refusals[] = {{{"", 0}, 1, "is empty"},
                    {{"a\xF0\x9F", 3}, 1, "not valid UTF-8 at offset 1"},
                    {{long_stop, sizeof long_stop}, 1, "shorten it to 1024"},
                    {{"a", 1}, TEXT_STREAM_MAX_STOPS + 1, "at most 64"}};
    struct tokenizer *tokenizer = load_json(SENTENCEPIECE);
    for (size_t i = 0; i < COUNT_OF(refusals); i++) {
        struct stop_string stops[TEXT_STREAM_MAX_STOPS + 1] = {refusals[i].stop};
        struct text_stream_options options = {.stops = stops, .stop_count = refusals[i].count};
        struct text_stream *stream = NULL;
        struct error err;
        assert_fails(text_stream_create(tokenizer, &options, &stream, &err), STATUS_INVALID, err,
                     refusals[i].message);
    }
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(added_token_that_looks_byte_level_decodes_to_itself)
{
    struct tokenizer *tokenizer = load_json(
        "{'added_tokens':[{'id':5,'content':'café'}],'decoder':{'type':'ByteLevel'}," SMALL_MODEL
        "}");
    struct bytes text = {0};
    struct error err;
    assert_ok(tokenizer_decode(tokenizer, (uint32_t[]){5, UINT32_MAX, 2}, 3, true, &text, &err),
              err);
    ck_assert_str_eq(text.data, "caféab");
    bytes_free(&text);
    tokenizer_destroy(tokenizer);
}
END_TEST

SUITE(text_stream)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_loop_test(tests, text_is_released_as_soon_as_it_is_certain, 0, COUNT_OF(streams));
    tcase_add_loop_test(tests, continuation_keeps_its_space_after_a_prompt_with_text, 0,
                        COUNT_OF(continuations));
    tcase_add_test(tests, random_streams_equal_a_search_of_the_whole_text);
    tcase_add_test(tests, bad_stop_strings_are_refused);
    tcase_add_test(tests, added_token_that_looks_byte_level_decodes_to_itself);
}
