/* byte_level.h: GPT-2's alphabet, which spells each byte as one printable character. */
#pragma once

#include "base/error.h"
#include "text/span.h"

/* Appends the spelling of any bytes. Both calls fail only when memory runs out. */
enum status byte_level_spell(struct span bytes, struct bytes *out, struct error *err);

/* Appends the bytes that valid UTF-8 spells or, if it has characters outside the alphabet, the
 * text itself. */
enum status byte_level_read(struct span spelling, struct bytes *out, struct error *err);
