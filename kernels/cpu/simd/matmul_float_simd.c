/* matmul_float_simd.c: products with panels of floats: float weights, and attention's K and V. */
#include "base/macros.h"
#include "kernels/cpu/simd/matmul_kernels.h"

enum {
    GROUP_ROWS = 6,
    /* With more tokens than this, converting a block once beats converting it for each group. */
    CONVERT_IN_REGISTERS_TOKENS = 12,
};

enum fetch {
    FETCH_NOTHING,
    FETCH_AHEAD,
    FETCH_UPCOMING
};

/* Columns [column, column + LANES) of one line of a panel; see layout.h. */
INLINE vfloat load_panel(enum layout layout, const void *panel, size_t line, size_t column)
{
    if (layout == LAYOUT_F32)
        return vector_load((const float *)panel + line * PANEL_COLUMNS + column);
    if (layout == LAYOUT_F16)
        return vector_load_f16((const uint16_t *)panel + line * PANEL_COLUMNS + column);
    vbits pairs = (vbits)vector_load((const float *)panel + line / 2 * PANEL_COLUMNS + column);
    return (vfloat)(line % 2 == 0 ? pairs << 16 : pairs & 0xffff0000U);
}

INLINE size_t line_bytes(enum layout layout)
{
    return form_block_bytes(layout_kind_forms[layout]) / BLOCK_COLUMNS;
}

INLINE void add_line(enum layout layout, const void *panel, size_t line, size_t width,
                     const float *in, size_t in_stride, size_t rows, vfloat sums[][BLOCK_VECTORS])
{
    /* Whichever operand has fewer vectors is the one held in registers. */
    vfloat held[MAX_OF((int)GROUP_ROWS, (int)BLOCK_VECTORS)];
    if (rows < width) {
        UNROLL
        for (size_t r = 0; r < rows; r++)
            held[r] = vector_of(in[r * in_stride + line]);
        UNROLL
        for (size_t v = 0; v < width; v++) {
            vfloat weights = load_panel(layout, panel, line, v * LANES);
            UNROLL
            for (size_t r = 0; r < rows; r++)
                vector_accumulate(&sums[r][v], weights, held[r]);
        }
        return;
    }
    UNROLL
    for (size_t v = 0; v < width; v++)
        held[v] = load_panel(layout, panel, line, v * LANES);
    UNROLL
    for (size_t r = 0; r < rows; r++) {
        vfloat input = vector_of(in[r * in_stride + line]);
        UNROLL
        for (size_t v = 0; v < width; v++)
            vector_accumulate(&sums[r][v], held[v], input);
    }
}

/* Called once for each cache line of the panel. */
INLINE void fetch_line(const struct panel_args *args, enum fetch fetch, size_t line)
{
    if (fetch == FETCH_AHEAD)
        prefetch_weights((const char *)args->panel + line * CACHE_LINE_BYTES, CACHE_LINE_BYTES);
    if (fetch == FETCH_UPCOMING)
        __builtin_prefetch(args->upcoming[line % FETCH_STREAMS] +
                           line / FETCH_STREAMS * PANEL_COLUMNS);
}

/* `rows` rows by `width` vectors of the product, with the sums in registers. */
INLINE void multiply_patch(enum layout layout, const struct panel_args *args, size_t first_row,
                           size_t rows, size_t column, size_t width, enum fetch fetch)
{
    float *out = args->out + first_row * args->out_stride + column;
    vfloat sums[GROUP_ROWS][BLOCK_VECTORS];
    UNROLL
    for (size_t r = 0; r < rows; r++) {
        UNROLL
        for (size_t v = 0; v < width; v++)
            sums[r][v] = args->from_zero ? vector_of(0.0F)
                                         : vector_load(out + r * args->out_stride + v * LANES);
    }

    const float *in = args->in + first_row * args->in_stride;
    const size_t column_bytes = layout == LAYOUT_F16 ? sizeof(uint16_t) : sizeof(float);
    const char *panel = (const char *)args->panel + column * column_bytes;
    const size_t pair_bytes = 2 * line_bytes(layout);
    const size_t fetch_lines = pair_bytes * width / BLOCK_VECTORS / CACHE_LINE_BYTES;
    size_t line = column / (width * LANES) * (args->depth / 2) * fetch_lines;
    for (const char *end = panel + args->depth / 2 * pair_bytes; panel < end; panel += pair_bytes) {
        UNROLL
        for (size_t i = 0; i < fetch_lines; i++)
            fetch_line(args, fetch, line++);
        add_line(layout, panel, 0, width, in, args->in_stride, rows, sums);
        /* Hiding the pointers keeps the two lines from competing for registers. */
        __asm__ volatile("" : "+r"(panel), "+r"(in));
        add_line(layout, panel, 1, width, in, args->in_stride, rows, sums);
        in += 2;
    }
    if (args->depth % 2 != 0)
        add_line(layout, panel, 0, width, in, args->in_stride, rows, sums);

    UNROLL
    for (size_t r = 0; r < rows; r++) {
        UNROLL
        for (size_t v = 0; v < width; v++)
            vector_store(out + r * args->out_stride + v * LANES, sums[r][v]);
    }
}

/* Widening BF16 takes registers of its own. */
INLINE size_t sum_registers(enum layout layout)
{
    return layout == LAYOUT_BF16 ? SUM_REGISTERS - 2 : SUM_REGISTERS;
}

INLINE void multiply_group(enum layout layout, const struct panel_args *args, size_t first_row,
                           size_t rows, enum fetch fetch)
{
    const size_t width =
        rows * BLOCK_VECTORS <= sum_registers(layout) ? BLOCK_VECTORS : BLOCK_VECTORS / 2;
    for (size_t column = 0; column < PANEL_COLUMNS; column += width * LANES)
        multiply_patch(layout, args, first_row, rows, column, width, fetch);
}

/* The last group of rows is the one that fetches what is upcoming. */
INLINE void multiply_panel(enum layout layout, const struct panel_args args, enum fetch fetch)
{
    const size_t group_rows = MIN_OF(GROUP_ROWS, 2 * sum_registers(layout) / BLOCK_VECTORS);
    size_t row = 0;
    for (; row + group_rows < args.rows; row += group_rows)
        multiply_group(layout, &args, row, group_rows, FETCH_NOTHING);
    UNROLL
    for (size_t rest = 1; rest <= group_rows; rest++)
        if (args.rows - row == rest)
            multiply_group(layout, &args, row, rest, fetch);
}

void KERNEL(panel_f16)(const struct panel_args *args)
{
    multiply_panel(LAYOUT_F16, *args, FETCH_UPCOMING);
}

INLINE void multiply_block(enum layout layout, const void *block, const float *inputs,
                           uint32_t tokens, float *sums, enum fetch fetch)
{
    multiply_panel(layout,
                   (struct panel_args){
                       .panel = block,
                       .depth = BLOCK_COLUMNS,
                       .in = inputs,
                       .in_stride = BLOCK_COLUMNS,
                       .rows = tokens,
                       .out = sums,
                       .out_stride = TILE_ROWS,
                   },
                   fetch);
}

__attribute__((noinline)) void KERNEL(multiply_converted)(const float *block, const float *inputs,
                                                          uint32_t tokens, float *sums)
{
    multiply_block(LAYOUT_F32, block, inputs, tokens, sums, FETCH_NOTHING);
}

INLINE void convert_block(enum layout layout, const char *block, float *out)
{
    const size_t pair_bytes = 2 * line_bytes(layout);
    for (size_t pair = 0; pair < BLOCK_COLUMNS / 2; pair++, block += pair_bytes) {
        prefetch_weights(block, pair_bytes);
        UNROLL
        for (size_t i = 0; i < 2 * (size_t)PANEL_COLUMNS; i += LANES, out += LANES)
            vector_store(out, load_panel(layout, block, i / PANEL_COLUMNS, i % PANEL_COLUMNS));
    }
}

INLINE void multiply_tile(enum layout kind, enum layout layout, const char *block,
                          uint32_t block_count, const float *inputs, uint32_t tokens, float *sums)
{
    (void)layout;
    memset(sums, 0, sizeof(float) * tokens * TILE_ROWS);
    for (uint32_t b = 0; b < block_count; b++) {
        if (tokens <= CONVERT_IN_REGISTERS_TOKENS) {
            multiply_block(kind, block, inputs, tokens, sums, FETCH_AHEAD);
        } else {
            _Alignas(CACHE_LINE_BYTES) float converted[BLOCK_COLUMNS * TILE_ROWS];
            convert_block(kind, block, converted);
            KERNEL(multiply_converted)(converted, inputs, tokens, sums);
        }
        block += line_bytes(kind) * BLOCK_COLUMNS;
        inputs += (size_t)tokens * BLOCK_COLUMNS;
    }
}

DEFINE_MULTIPLY(LAYOUT_F32, f32)
DEFINE_MULTIPLY(LAYOUT_F16, f16)
DEFINE_MULTIPLY(LAYOUT_BF16, bf16)
