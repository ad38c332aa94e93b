/* tokenizers.c: the targets that load a tokenizer, and then encode and decode with it. */
#include <string.h>
#include <unistd.h>

#include "base/utf8.h"
#include "input.h"
#include "targets.h"
#include "text/text_stream.h"

#define MIXED_TEXT \
    " It's 1234 \xc3\xa9t\xc3\xa9s,\r\n\n\t<s>\xe6\x97\xa5 \xf0\x9f\x90\x9f</s><|endoftext|>  "

enum {
    MAX_TOKENS = 4096,
    PROBED_IDS = 24,
};

/* Decoding gives valid UTF-8, and the same as a stream of the ids does. */
static void check_decoding(const struct tokenizer *tokenizer, const uint32_t *ids, size_t count,
                           bool skip_special)
{
    const struct text_stream_options options = {.skip_special = skip_special};
    struct text_stream *stream = NULL;
    struct bytes whole = {0}, streamed = {0};
    struct error err;
    bool done = tokenizer_decode(tokenizer, ids, count, skip_special, &whole, &err) == STATUS_OK &&
                text_stream_create(tokenizer, &options, &stream, &err) == STATUS_OK;
    for (size_t i = 0; done && i < count; i++)
        done = text_stream_push(stream, ids[i], &streamed, &err) == STATUS_OK;
    done = done && text_stream_flush(stream, &streamed, &err) == STATUS_OK;
    size_t bad = 0;
    assert(done && utf8_validate(whole.data, whole.size, &bad));
    assert(whole.size == streamed.size &&
           (whole.size == 0 || memcmp(whole.data, streamed.data, whole.size) == 0));
    text_stream_destroy(stream);
    bytes_free(&whole);
    bytes_free(&streamed);
}

static void check_encoding(const struct tokenizer *tokenizer, struct input text, bool special)
{
    const struct encode_options options = {special, special, special, MAX_TOKENS};
    struct token_ids ids = {0};
    struct error err;
    if (tokenizer_encode(tokenizer, text.data, text.size, &options, &ids, &err) != STATUS_OK)
        assert(ids.count == 0);
    assert(ids.count <= MAX_TOKENS);
    for (size_t i = 0; i < ids.count; i++)
        assert(ids.data[i] < tokenizer_vocab_size(tokenizer));
    check_decoding(tokenizer, ids.data, ids.count, special);
    token_ids_free(&ids);
}

static enum status try_tokenizer(const char *path, struct input text, struct error *err)
{
    struct tokenizer *tokenizer = NULL;
    TRY(tokenizer_load(path, &tokenizer, err));
    const uint32_t size = tokenizer_vocab_size(tokenizer), eos = tokenizer_eos_id(tokenizer);
    assert(eos == TOKEN_NONE || eos < size);
    check_encoding(tokenizer, text, false);
    check_encoding(tokenizer, text, true);
    uint32_t ids[PROBED_IDS]; /* From both ends, and one beyond the last. */
    for (uint32_t i = 0; i < PROBED_IDS; i++)
        ids[i] = i % 2 == 0 ? i / 2 : size - i / 2;
    check_decoding(tokenizer, ids, PROBED_IDS, false);
    tokenizer_destroy(tokenizer);
    return STATUS_OK;
}

enum status fuzz_tokenizer(const char *folder, const uint8_t *data, size_t size, struct error *err)
{
    struct input input = {(const char *)data, size};
    input_write(folder, "tokenizer.json", input_take_part(&input));
    const struct input config = input_take_part(&input);
    const struct path path = input_write(folder, "tokenizer_config.json", config);
    if (config.size == 0)
        unlink(path.text);
    return try_tokenizer(folder, input, err);
}

enum status fuzz_gguf_tokenizer(const char *folder, const uint8_t *data, size_t size,
                                struct error *err)
{
    const struct input input = {(const char *)data, size};
    const struct path path = input_write_gguf(folder, input);
    return try_tokenizer(path.text, (struct input){MIXED_TEXT, sizeof MIXED_TEXT - 1}, err);
}
