/* regex_dialect.h: rewrites an Oniguruma expression, as tokenizer.json holds, for PCRE2. */
#pragma once

#include "base/error.h"
#include "text/span.h"

/* Appends the equivalent for PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE. A construct that the two read
 * differently, and that is not rewritten, fails with STATUS_UNSUPPORTED naming it. */
enum status regex_dialect_translate(struct span source, struct bytes *out, struct error *err);
