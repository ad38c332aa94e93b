/* ggml_type.c: one table says where each type keeps its bits, and serves both directions. */
#include "model/load/gguf/ggml_type.h"

#include <string.h>

#include "base/macros.h"
#include "kernels/half.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "blocks are read without swapping bytes");

#define EACH_BYTE UINT64_C(0x0101010101010101)

enum {
    NONE = UINT8_MAX,
    SUB_COUNT = MAX_GROUP_COLUMNS / MIN_GROUP_COLUMNS,
};

/* The supported types come first. */
static const struct ggml_type types[] = {
    {"F32", 0, 1, 4, LAYOUT_F32},
    {"F16", 1, 1, 2, LAYOUT_F16},
    {"BF16", 30, 1, 2, LAYOUT_BF16},
    {"Q8_0", 8, 32, 34, LAYOUT_Q8},
    {"Q4_0", 2, 32, 18, LAYOUT_Q4},
    {"Q4_1", 3, 32, 20, LAYOUT_Q4_1},
    {"Q5_0", 6, 32, 22, LAYOUT_Q5_0},
    {"Q5_1", 7, 32, 24, LAYOUT_Q5_1},
    {"Q2_K", 10, 256, 84, LAYOUT_Q2_K},
    {"Q3_K", 11, 256, 110, LAYOUT_Q3_K},
    {"Q4_K", 12, 256, 144, LAYOUT_Q4_K},
    {"Q5_K", 13, 256, 176, LAYOUT_Q5_K},
    {"Q6_K", 14, 256, 210, LAYOUT_Q6_K},
    {"IQ4_NL", 20, 32, 18, LAYOUT_IQ4_NL},
    {"IQ4_XS", 23, 256, 136, LAYOUT_IQ4_XS},
    {"Q4_2", .number = 4},
    {"Q4_3", .number = 5},
    {"Q8_1", .number = 9},
    {"Q8_K", .number = 15},
    {"IQ2_XXS", .number = 16},
    {"IQ2_XS", .number = 17},
    {"IQ3_XXS", .number = 18},
    {"IQ1_S", .number = 19},
    {"IQ3_S", .number = 21},
    {"IQ2_S", .number = 22},
    {"I8", .number = 24},
    {"I16", .number = 25},
    {"I32", .number = 26},
    {"I64", .number = 27},
    {"F64", .number = 28},
    {"IQ1_M", .number = 29},
    {"Q4_0_4_4", .number = 31},
    {"Q4_0_4_8", .number = 32},
    {"Q4_0_8_8", .number = 33},
    {"TQ1_0", .number = 34},
    {"TQ2_0", .number = 35},
    {"IQ4_NL_4_4", .number = 36},
    {"IQ4_NL_4_8", .number = 37},
    {"IQ4_NL_8_8", .number = 38},
    {"MXFP4", .number = 39},
    {"NVFP4", .number = 40},
    {"Q1_0", .number = 41},
    {"Q2_0", .number = 42},
    {"F8_E4M3", .number = 43},
};

/* Some bits of each of a list of numbers, from the block's byte `at` on. The first `run` numbers
 * take the lowest bits of `run` bytes, the next ones the bits above, and so on until those bytes
 * are full. A field of 0 bits is absent. */
struct field {
    uint8_t at, bits, run;
};

enum sub_form {
    SUBS_NONE,
    SUBS_SIGNED,    /* The fields hold each sub-scale, plus 32 unless it has a whole byte. */
    SUBS_WITH_MINS, /* They hold the sub-scales, then the sub-mins. */
    SUBS_SIX_BITS,  /* As the last, but scattered over 12 bytes. */
};

static const struct block_form {
    uint8_t scale_at, min_at;
    struct field codes[2]; /* The low bits, then the rest. */
    enum sub_form sub_form;
    uint8_t sub_count;
    struct field subs[2];
} forms[LAYOUT_COUNT] = {
    [LAYOUT_Q8] = {0, NONE, .codes = {{2, 8, 32}}},
    [LAYOUT_Q4] = {0, NONE, .codes = {{2, 4, 16}}},
    [LAYOUT_Q4_1] = {0, 2, .codes = {{4, 4, 16}}},
    [LAYOUT_Q5_0] = {0, NONE, .codes = {{6, 4, 16}, {2, 1, 1}}},
    [LAYOUT_Q5_1] = {0, 2, .codes = {{8, 4, 16}, {4, 1, 1}}},
    [LAYOUT_IQ4_NL] = {0, NONE, .codes = {{2, 4, 16}}},
    [LAYOUT_Q2_K] = {80, 82, {{16, 2, 32}}, SUBS_WITH_MINS, 16, {{0, 4, 16}}},
    [LAYOUT_Q3_K] =
        {108, NONE, {{32, 2, 32}, {0, 1, 32}}, SUBS_SIGNED, 16, {{96, 4, 8}, {104, 2, 4}}},
    [LAYOUT_Q4_K] = {0, 2, {{16, 4, 32}}, SUBS_SIX_BITS, 8, {{.at = 4}}},
    [LAYOUT_Q5_K] = {0, 2, {{48, 4, 32}, {16, 1, 32}}, SUBS_SIX_BITS, 8, {{.at = 4}}},
    [LAYOUT_Q6_K] = {208, NONE, {{0, 4, 64}, {128, 2, 32}}, SUBS_SIGNED, 16, {{192, 8, 16}}},
    [LAYOUT_IQ4_XS] = {0, NONE, {{8, 4, 16}}, SUBS_SIGNED, 8, {{4, 4, 1}, {2, 2, 1}}},
};

const struct ggml_type *ggml_type_numbered(uint32_t number)
{
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].number == number)
            return &types[i];
    return NULL;
}

const struct ggml_type *ggml_type_of_layout(enum layout layout)
{
    for (size_t i = 0; types[i].block_bytes != 0; i++)
        if (types[i].layout == layout)
            return &types[i];
    return NULL;
}

/* Adds to each of `count` bytes some bits of another, moved from the bit `from` to the bit `to`. */
static void move_bits(const uint8_t *in, uint32_t from, uint8_t *out, uint32_t to, uint32_t bits,
                      uint32_t count)
{
    const uint32_t mask = (1U << bits) - 1;
    uint32_t i = 0;
    for (; i + sizeof(uint64_t) <= count; i += sizeof(uint64_t)) {
        uint64_t source;
        uint64_t target;
        memcpy(&source, in + i, sizeof source);
        memcpy(&target, out + i, sizeof target);
        target |= (source >> from & mask * EACH_BYTE) << to;
        memcpy(out + i, &target, sizeof target);
    }
    for (; i < count; i++)
        out[i] |= (uint8_t)((in[i] >> from & mask) << to);
}

static void read_fields(const struct field fields[2], const uint8_t *block, uint32_t count,
                        uint8_t *numbers)
{
    memset(numbers, 0, count);
    for (uint32_t i = 0, place = 0; i < 2 && fields[i].bits != 0; place += fields[i++].bits) {
        const struct field field = fields[i];
        for (uint32_t first = 0, bit = 0; first < count; first += field.run, bit += field.bits)
            move_bits(block + field.at + (size_t)(bit / 8) * field.run, bit % 8, numbers + first,
                      place, field.bits, field.run);
    }
}

/* The block began as zeros. */
static void write_fields(const struct field fields[2], const uint8_t *numbers, uint32_t count,
                         uint8_t *block)
{
    for (uint32_t i = 0, place = 0; i < 2 && fields[i].bits != 0; place += fields[i++].bits) {
        const struct field field = fields[i];
        for (uint32_t first = 0, bit = 0; first < count; first += field.run, bit += field.bits)
            move_bits(numbers + first, place, block + field.at + (size_t)(bit / 8) * field.run,
                      bit % 8, field.bits, field.run);
    }
}

/* Of the 16 numbers, in runs of four: where some of their bits lie in the 12 bytes. */
static const struct {
    uint8_t first, place, bits, at, bit;
} six_bit_pieces[] = {
    {0, 0, 6, 0, 0}, {8, 0, 6, 4, 0},  {4, 0, 4, 8, 0},
    {4, 4, 2, 0, 6}, {12, 0, 4, 8, 4}, {12, 4, 2, 4, 6},
};

static uint8_t sub_bias(const struct block_form *form)
{
    return form->sub_form == SUBS_SIGNED && form->subs[0].bits < 8 ? 32 : 0;
}

static uint32_t sub_number_count(const struct block_form *form)
{
    return form->sub_count * (form->sub_form == SUBS_SIGNED ? 1U : 2U);
}

static void decode_subs(const struct block_form *form, const uint8_t *block,
                        struct weight_group *out)
{
    uint8_t numbers[2 * SUB_COUNT] = {0};
    read_fields(form->subs, block, sub_number_count(form), numbers);
    for (size_t i = 0; form->sub_form == SUBS_SIX_BITS && i < COUNT_OF(six_bit_pieces); i++)
        move_bits(block + form->subs[0].at + six_bit_pieces[i].at, six_bit_pieces[i].bit,
                  numbers + six_bit_pieces[i].first, six_bit_pieces[i].place,
                  six_bit_pieces[i].bits, 4);
    for (uint32_t i = 0; i < form->sub_count; i++) {
        out->sub_scales[i] = (int8_t)(numbers[i] - sub_bias(form));
        out->sub_mins[i] = numbers[form->sub_count + i];
    }
}

static void encode_subs(const struct block_form *form, const struct weight_group *group,
                        uint8_t *block)
{
    uint8_t numbers[2 * SUB_COUNT] = {0};
    for (uint32_t i = 0; i < form->sub_count; i++) {
        numbers[i] = (uint8_t)(group->sub_scales[i] + sub_bias(form));
        if (form->sub_form != SUBS_SIGNED)
            numbers[form->sub_count + i] = group->sub_mins[i];
    }
    write_fields(form->subs, numbers, sub_number_count(form), block);
    for (size_t i = 0; form->sub_form == SUBS_SIX_BITS && i < COUNT_OF(six_bit_pieces); i++)
        move_bits(numbers + six_bit_pieces[i].first, six_bit_pieces[i].place,
                  block + form->subs[0].at + six_bit_pieces[i].at, six_bit_pieces[i].bit,
                  six_bit_pieces[i].bits, 4);
}

static uint16_t half_at(const uint8_t *bytes)
{
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

static void put_half(float value, uint8_t *bytes)
{
    const uint16_t half = f16_from_float(value);
    memcpy(bytes, &half, sizeof half);
}

/* Q8_0 alone has signed codes. */
static void flip_signs(uint8_t *codes)
{
    for (uint32_t i = 0; i < BLOCK_COLUMNS; i++)
        codes[i] ^= 0x80;
}

void ggml_block_decode(const struct ggml_type *type, const uint8_t *block, struct weight_group *out)
{
    const struct block_form *form = &forms[type->layout];
    out->scale = f16_to_float(half_at(block + form->scale_at));
    out->min_scale = form->min_at != NONE ? f16_to_float(half_at(block + form->min_at)) : 0;
    out->zero = 0;
    read_fields(form->codes, block, type->block_values, out->codes);
    if (type->layout == LAYOUT_Q8)
        flip_signs(out->codes);
    if (form->sub_form != SUBS_NONE)
        decode_subs(form, block, out);
}

void ggml_block_encode(const struct ggml_type *type, const struct weight_group *group,
                       uint8_t *block)
{
    const struct block_form *form = &forms[type->layout];
    memset(block, 0, type->block_bytes);
    put_half(group->scale, block + form->scale_at);
    if (form->min_at != NONE)
        put_half(group->min_scale, block + form->min_at);
    write_fields(form->codes, group->codes, type->block_values, block);
    if (type->layout == LAYOUT_Q8)
        flip_signs(block + form->codes[0].at);
    if (form->sub_form != SUBS_NONE)
        encode_subs(form, group, block);
}

void ggml_block_values(const struct ggml_type *type, const uint8_t *blocks, size_t count,
                       float *out)
{
    if (type->layout == LAYOUT_F32) {
        memcpy(out, blocks, count * sizeof *out);
    } else if (type->layout == LAYOUT_F16) {
        for (size_t i = 0; i < count; i++)
            out[i] = f16_to_float(half_at(blocks + 2 * i));
    } else if (type->layout == LAYOUT_BF16) {
        for (size_t i = 0; i < count; i++)
            out[i] = bf16_to_float(half_at(blocks + 2 * i));
    } else {
        for (size_t i = 0; i < count; i++) {
            struct weight_group group;
            ggml_block_decode(type, blocks + i * type->block_bytes, &group);
            weight_group_values(type->layout, &group, type->block_values,
                                out + i * type->block_values);
        }
    }
}
