/* byte_level.c: printable Latin-1 spells itself; the other bytes, in order, start at U+0100. */
#include "text/byte_level.h"

#include "base/utf8.h"

enum {
    DELETE = 0x7F,
    NO_BREAK_SPACE = 0xA0,
    SOFT_HYPHEN = 0xAD,
    LETTER_OF_NUL = 0x100,
    LETTER_OF_DELETE = LETTER_OF_NUL + ' ' + 1,
    LETTER_OF_SOFT_HYPHEN = LETTER_OF_DELETE + NO_BREAK_SPACE - DELETE + 1
};

static uint32_t letter_of_byte(uint8_t byte)
{
    if (byte <= ' ')
        return LETTER_OF_NUL + byte;
    if (byte >= DELETE && byte <= NO_BREAK_SPACE)
        return LETTER_OF_DELETE + byte - DELETE;
    return byte == SOFT_HYPHEN ? LETTER_OF_SOFT_HYPHEN : byte;
}

static bool byte_of_letter(uint32_t letter, uint8_t *byte)
{
    if (letter >= LETTER_OF_SOFT_HYPHEN)
        *byte = SOFT_HYPHEN;
    else if (letter >= LETTER_OF_DELETE)
        *byte = (uint8_t)(letter - LETTER_OF_DELETE + DELETE);
    else
        *byte = (uint8_t)letter;
    return letter_of_byte(*byte) == letter;
}

enum status byte_level_spell(struct span bytes, struct bytes *out, struct error *err)
{
    if (!bytes_reserve(out, 2 * bytes.size + UTF8_MAX_BYTES))
        return error_no_memory(err);
    for (size_t i = 0; i < bytes.size; i++)
        out->size += utf8_encode(letter_of_byte((uint8_t)bytes.data[i]), out->data + out->size);
    out->data[out->size] = '\0';
    return STATUS_OK;
}

enum status byte_level_read(struct span spelling, struct bytes *out, struct error *err)
{
    if (!bytes_reserve(out, spelling.size))
        return error_no_memory(err);
    size_t size = out->size;
    for (size_t offset = 0; offset < spelling.size;) {
        uint32_t letter = 0;
        uint8_t byte = 0;
        offset += utf8_decode(spelling.data + offset, &letter);
        if (!byte_of_letter(letter, &byte))
            return span_append(out, spelling, err);
        out->data[size++] = (char)byte;
    }
    out->size = size;
    out->data[size] = '\0';
    return STATUS_OK;
}
