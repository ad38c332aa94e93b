/* kv_simd.c: attention's products with BF16 and quantised KV. Levels become floats in registers,
 * and scales stay outside the innermost loop. Four-bit levels are first made bytes, which takes
 * few steps for so many at once. */
#include "base/macros.h"
#include "kernels/cpu/kv_kernels.h"
#include "kernels/cpu/simd/simd.h"

enum {
    PATCH_ROWS = 6,
    SIDE = KV_HALF_ELEMENTS,
};

enum lines {
    LINES_BF16,
    LINES_KEYS,
    LINES_VALUES
};

typedef int8_t vbytes __attribute__((vector_size(sizeof(vfloat))));
typedef int8_t square_line __attribute__((vector_size(SIDE)));

struct product {
    const struct panel_args *args;
    const char *lines; /* The first that counts. */
    const uint16_t *scales;
    uint32_t first_slot;
    size_t fetch_bytes; /* How far the streams move on with each fetch. */
};

/* In bytes. A line is one element of every slot's key, or one slot's value. */
INLINE size_t place_of(enum lines kind, size_t line, size_t column)
{
    if (kind == LINES_BF16)
        return line * KV_LINE_BYTES + column * sizeof(uint16_t);
    return kind == LINES_KEYS ? kv_level_index(false, line, column)
                              : kv_level_index(true, column, line);
}

INLINE vfloat load_line(enum lines kind, const char *line, size_t column)
{
    const void *from = line + place_of(kind, 0, column);
    return kind == LINES_BF16 ? vector_load_bf16(from) : vector_load_levels(from);
}

/* Whichever operand has fewer vectors is the one held in registers. */
INLINE void add_line(enum lines kind, const char *line, size_t width, const float *in,
                     size_t in_stride, size_t rows, vfloat sums[][BLOCK_VECTORS])
{
    const bool holds_inputs = rows < width;
    vfloat held[MAX_OF((int)PATCH_ROWS, (int)BLOCK_VECTORS)];
    UNROLL
    for (size_t h = 0; h < MIN_OF(rows, width); h++)
        held[h] = holds_inputs ? vector_of(in[h * in_stride]) : load_line(kind, line, h * LANES);
    UNROLL
    for (size_t p = 0; p < MAX_OF(rows, width); p++) {
        const vfloat passing =
            holds_inputs ? load_line(kind, line, p * LANES) : vector_of(in[p * in_stride]);
        UNROLL
        for (size_t h = 0; h < MIN_OF(rows, width); h++)
            vector_accumulate(&sums[holds_inputs ? h : p][holds_inputs ? p : h], held[h], passing);
    }
}

INLINE void fetch(const struct product *product, size_t index)
{
    __builtin_prefetch((const char *)product->args->upcoming[index % FETCH_STREAMS] +
                       index * product->fetch_bytes);
}

/* `rows` rows by `width` vectors of the product, with the sums in registers. */
INLINE void multiply_patch(enum lines kind, const struct product *product, const float *in,
                           size_t in_stride, float *out, size_t rows, size_t column, size_t width)
{
    const struct panel_args *args = product->args;
    const size_t out_stride = args->out_stride, depth = args->depth;
    const bool from_zero = args->from_zero;
    vfloat sums[PATCH_ROWS][BLOCK_VECTORS];
    UNROLL
    for (size_t r = 0; r < rows; r++) {
        UNROLL
        for (size_t v = 0; v < width; v++)
            sums[r][v] = kind == LINES_KEYS || from_zero
                             ? vector_of(0.0F)
                             : vector_load(out + r * out_stride + v * LANES);
    }
    const char *line = product->lines + place_of(kind, 0, column);
    size_t fetches = kind == LINES_BF16 ? 0 : FETCH_STREAMS;
    for (const char *end = line + place_of(kind, depth & ~1U, 0); line < end;
         line += place_of(kind, 2, 0), in += 2) {
        fetch(product, fetches++);
        add_line(kind, line, width, in, in_stride, rows, sums);
        /* Hiding the pointers keeps the two lines from competing for registers. */
        __asm__ volatile("" : "+r"(line), "+r"(in));
        if (kind == LINES_BF16)
            fetch(product, fetches++);
        add_line(kind, line + place_of(kind, 1, 0), width, in + 1, in_stride, rows, sums);
    }
    if (depth % 2 != 0)
        add_line(kind, line, width, in, in_stride, rows, sums);
    UNROLL
    for (size_t v = 0; v < width; v++) {
        UNROLL
        for (size_t r = 0; r < rows; r++) {
            float *to = out + r * out_stride + v * LANES;
            if (kind == LINES_KEYS)
                sums[r][v] =
                    vector_fma(sums[r][v], vector_load_f16(product->scales + column + v * LANES),
                               from_zero ? vector_of(0.0F) : vector_load(to));
            vector_store(to, sums[r][v]);
        }
    }
}

INLINE void multiply_rows(enum lines kind, const struct product *product, size_t first_row,
                          size_t rows)
{
    const struct panel_args *args = product->args;
    const float *in = args->in + first_row * args->in_stride;
    size_t in_stride = args->in_stride;
    _Alignas(CACHE_LINE_BYTES) float scaled[PATCH_ROWS * KV_BLOCK_TOKENS];
    if (kind == LINES_VALUES) {
        UNROLL
        for (size_t slot = 0; slot < KV_BLOCK_TOKENS; slot += LANES) {
            const vfloat scales = vector_load_f16(product->scales + slot);
            UNROLL
            for (size_t r = 0; r < rows; r++)
                vector_store(scaled + r * KV_BLOCK_TOKENS + slot,
                             vector_load(in + r * in_stride + slot) * scales);
        }
        in = scaled + product->first_slot;
        in_stride = KV_BLOCK_TOKENS;
    }
    const size_t width = rows * BLOCK_VECTORS <= SUM_REGISTERS ? BLOCK_VECTORS : BLOCK_VECTORS / 2;
    for (size_t column = 0; column < PANEL_COLUMNS; column += width * LANES)
        multiply_patch(kind, product, in, in_stride,
                       args->out + first_row * args->out_stride + column, rows, column, width);
}

INLINE void multiply(enum lines kind, const struct product product)
{
    const size_t rows = product.args->rows, rest = rows % PATCH_ROWS;
    /* A quarter of a group is a little more than a fetch for each two lines brings. */
    UNROLL
    for (size_t stream = 0; stream < FETCH_STREAMS && kind != LINES_BF16; stream++)
        fetch(&product, stream);
    if (rest == 1)
        multiply_rows(kind, &product, 0, 1);
    else if (rest == 2)
        multiply_rows(kind, &product, 0, 2);
    else if (rest == 3)
        multiply_rows(kind, &product, 0, 3);
    else if (rest == 4)
        multiply_rows(kind, &product, 0, 4);
    else if (rest == 5)
        multiply_rows(kind, &product, 0, 5);
    for (size_t row = rest; row < rows; row += PATCH_ROWS)
        multiply_rows(kind, &product, row, PATCH_ROWS);
}

static size_t fetch_bytes_of(enum kv_type type)
{
    return CACHE_LINE_BYTES / FETCH_STREAMS / (type == KV_Q4 ? 2 : 1);
}

/* A group's levels as bytes: its own, or those in `room`. */
INLINE const char *levels_of(enum kv_type type, const void *group, char *room)
{
    const char *stored = (const char *)group + KV_LINE_BYTES;
    if (type == KV_Q8)
        return stored;
    UNROLL
    for (size_t i = 0; i < KV_HALF_LEVELS; i += sizeof(vbits)) {
        vbits pairs;
        memcpy(&pairs, stored + i, sizeof pairs);
        const vbytes low = (vbytes)(pairs & 0x0f0f0f0fU) - (int8_t)KV_Q4_OFFSET;
        const vbytes high = (vbytes)(pairs >> 4 & 0x0f0f0f0fU) - (int8_t)KV_Q4_OFFSET;
        memcpy(room + i, &low, sizeof low);
        memcpy(room + KV_HALF_LEVELS + i, &high, sizeof high);
    }
    return room;
}

static void panel_bf16(const struct panel_args *args)
{
    multiply(LINES_BF16, (struct product){args, args->panel, NULL, 0, fetch_bytes_of(KV_BF16)});
}

static void score_group(enum kv_type type, const struct panel_args *args)
{
    _Alignas(CACHE_LINE_BYTES) char room[KV_GROUP_LEVELS];
    multiply(LINES_KEYS, (struct product){args, levels_of(type, args->panel, room), args->panel, 0,
                                          fetch_bytes_of(type)});
}

static void weigh_group(enum kv_type type, const struct panel_args *args, uint32_t first_slot)
{
    _Alignas(CACHE_LINE_BYTES) char room[KV_GROUP_LEVELS];
    const char *lines = levels_of(type, args->panel, room) + kv_level_index(true, 0, first_slot);
    multiply(LINES_VALUES,
             (struct product){args, lines, args->panel, first_slot, fetch_bytes_of(type)});
}

/* 16 elements of 16 slots. Each round moves one bit of a level's row to its column, and one the
 * other way. */
INLINE void turn_square(const char *keys, char *values)
{
    square_line lines[2][SIDE];
    UNROLL
    for (size_t i = 0; i < SIDE; i++)
        memcpy(&lines[0][i], keys + kv_level_index(false, i, 0), SIDE);
    UNROLL
    for (size_t round = 0; round < 4; round++) {
        const square_line *from = lines[round % 2];
        square_line *to = lines[1 - round % 2];
        UNROLL
        for (size_t i = 0; i < SIDE / 2; i++) {
            to[2 * i] = __builtin_shufflevector(from[i], from[SIDE / 2 + i], 0, 16, 1, 17, 2, 18, 3,
                                                19, 4, 20, 5, 21, 6, 22, 7, 23);
            to[2 * i + 1] = __builtin_shufflevector(from[i], from[SIDE / 2 + i], 8, 24, 9, 25, 10,
                                                    26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
    }
    UNROLL
    for (size_t i = 0; i < SIDE; i++)
        memcpy(values + kv_level_index(true, 0, i), &lines[0][i], SIDE);
}

static void turn_group(enum kv_type type, const void *keys, void *values)
{
    _Alignas(CACHE_LINE_BYTES) char room[KV_GROUP_LEVELS];
    const char *levels = levels_of(type, keys, room);
    memcpy(values, keys, KV_LINE_BYTES);
    for (size_t element = 0; element < KV_GROUP_ELEMENTS; element += SIDE)
        for (size_t slot = 0; slot < KV_BLOCK_TOKENS; slot += SIDE)
            turn_square(levels + kv_level_index(false, element, slot),
                        (char *)values + KV_LINE_BYTES + kv_level_index(true, element, slot));
}

const struct kv_kernels KERNEL(kv_kernels) = {panel_bf16, score_group, weigh_group, turn_group};
