/* tokenize.c: `shoal tokenize` prints a text's token ids. */
#include <stdio.h>

#include "base/macros.h"
#include "cli/commands.h"
#include "cli/shared_options.h"
#include "cli/streams.h"
#include "net/hub.h"
#include "text/tokenizer.h"

static enum status print_ids(const char *model, const struct bytes *text, bool special,
                             struct error *err)
{
    struct path folder;
    TRY(hub_resolve(&(struct hub_request){.model = model, .files = HUB_FILES_TEXT}, &folder, err));
    struct tokenizer *tokenizer = NULL;
    TRY(tokenizer_load(folder.text, &tokenizer, err));

    struct encode_options options = {.add_special = special, .parse_special = special};
    struct token_ids ids = {0};
    enum status status = tokenizer_encode(tokenizer, text->data, text->size, &options, &ids, err);
    for (size_t i = 0; i < ids.count; i++)
        printf(i == 0 ? "%u" : " %u", ids.data[i]);
    if (status == STATUS_OK)
        putchar('\n');
    token_ids_free(&ids);
    tokenizer_destroy(tokenizer);
    return status;
}

enum status command_tokenize(struct invocation *call, struct error *err)
{
    const char *model = NULL;
    const char *argument = NULL;
    bool no_special = false;
    const struct option_spec options[] = {
        MODEL_ARGUMENT(&model),
        {"TEXT", .help = "the text, or - to read standard input", .text = &argument},
        {"no-special", .help = "add no special tokens, and read any in the text as plain text",
         .flag = &no_special},
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));

    struct bytes text = {0};
    TRY(read_text_argument(argument, TOKENIZER_MAX_TEXT_BYTES, &text, err));
    enum status status = print_ids(model, &text, !no_special, err);
    bytes_free(&text);
    return status;
}
