/* unicode.h: character classes, case and normal forms. All text here is valid UTF-8. */
#pragma once

#include "base/error.h"
#include "text/span.h"

enum unicode_form {
    UNICODE_NFC,
    UNICODE_NFD,
    UNICODE_NFKC,
    UNICODE_NFKD
};

/* How many bytes of White_Space characters the text starts or ends with. */
size_t unicode_leading_space(struct span text);
size_t unicode_trailing_space(struct span text);

/* Whether the first or last character is a word character, as \w means in UTS #18. */
bool unicode_starts_with_word(struct span text);
bool unicode_ends_with_word(struct span text);

/* These append the changed text, in near linear time, and fail only when memory runs out. */
enum status unicode_lowercase(struct span text, struct bytes *out, struct error *err);
enum status unicode_normalize(struct span text, enum unicode_form form, struct bytes *out,
                              struct error *err);
