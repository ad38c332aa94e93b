/* gptq_awq.c: GPTQ and AWQ, which store qweight, qzeros and scales as [inputs, outputs].
 *
 * Both pack zeros along the outputs. GPTQ packs codes along the inputs, and AWQ along the outputs.
 */
#include "base/macros.h"
#include "kernels/half.h"
#include "model/load/family.h"
#include "model/load/quantised/module.h"

enum {
    WORD_BITS = 32,
    AWQ_WORD_CODES = 8,
    PROBED_WORDS = 32,
};

static uint32_t codes_per_word(const struct coded_matrix *matrix)
{
    return WORD_BITS / coded_bits(matrix);
}

/* AWQ's words hold the outputs 0, 2, 4, 6, 1, 3, 5 and 7. */
static uint32_t awq_shift(uint64_t row)
{
    return (uint32_t)(row % 2 * 16 + row % AWQ_WORD_CODES / 2 * 4);
}

/* Version 1 stores each zero less one. GPTQModel subtracts from the whole word, so that a zero of 0
 * borrows from the next, and only adding to the whole word undoes that. AutoGPTQ overwrites the
 * rest of such a word, but this gives back all that it kept. */
static uint32_t true_zeros(const struct coded_matrix *matrix, uint32_t word)
{
    if (!matrix->transposed.zeros_less_one)
        return word;
    return word + (coded_bits(matrix) == 4 ? 0x11111111U : 0x01010101U);
}

/* Copies into the rows' room the words that hold them, of a part packed along the outputs. */
static enum status copy_words(const struct coded_matrix *matrix, const struct coded_rows *rows,
                              enum band_use use, uint32_t *word_count, struct error *err)
{
    const uint32_t per_word = codes_per_word(matrix);
    const uint64_t first = rows->first / per_word;
    *word_count = (uint32_t)(DIV_UP(rows->first + rows->count, per_word) - first);
    return band_reader_copy(matrix->transposed.bands[use],
                            use == BAND_CODES ? matrix->codes : matrix->zeros, first, *word_count,
                            rows->room, err);
}

static enum status fetch_zeros(const struct coded_matrix *matrix, const struct coded_rows *rows,
                               bool is_awq, struct error *err)
{
    const uint32_t bits = coded_bits(matrix), per_word = codes_per_word(matrix);
    uint32_t word_count = 0;
    TRY(copy_words(matrix, rows, BAND_ZEROS, &word_count, err));
    uint8_t *out = rows->zeros;
    bool are_middle = true;
    for (uint64_t row = rows->first; row < rows->first + rows->count; row++) {
        const uint32_t *word = (uint32_t *)rows->room + (row / per_word - rows->first / per_word);
        const uint32_t shift = is_awq ? awq_shift(row) : (uint32_t)(row % per_word) * bits;
        for (uint32_t group = 0; group < rows->group_count; group++, word += word_count, out++) {
            *out = (uint8_t)(true_zeros(matrix, *word) >> shift & ((1U << bits) - 1));
            are_middle &= *out == 1U << (bits - 1);
        }
    }
    if (matrix->has_zeros || are_middle)
        return STATUS_OK;
    return error_set(
        err, STATUS_INVALID,
        "%s is asymmetric, which the quantisation's settings deny; set \"sym\" to false",
        matrix->zeros->name);
}

static enum status fetch_scales(const struct coded_matrix *matrix, const struct coded_rows *rows,
                                struct error *err)
{
    TRY(band_reader_copy(matrix->transposed.bands[BAND_SCALES], matrix->scales, rows->first,
                         rows->count, rows->room, err));
    const float *floats = rows->room;
    const uint16_t *halves = rows->room;
    const enum layout type = matrix->scale_type;
    for (size_t group = 0, at = 0; group < rows->group_count; group++)
        for (size_t row = 0; row < rows->count; row++, at++)
            rows->scales[row * rows->group_count + group] = type == LAYOUT_F32 ? floats[at]
                                                            : type == LAYOUT_F16
                                                                ? f16_to_float(halves[at])
                                                                : bf16_to_float(halves[at]);
    return STATUS_OK;
}

static enum status check_spare_bias(const struct stored_tensor *bias, const struct coded_rows *rows,
                                    struct error *err)
{
    float values[TILE_ROWS];
    TRY(bias->read(bias, rows->first, rows->count, values, err));
    for (uint32_t row = 0; row < rows->count; row++)
        if (values[row] != 0)
            return error_set(err, STATUS_INVALID,
                             "the checkpoint has the tensor %s, which is not all zeros, and which "
                             "config.json does not account for",
                             bias->name);
    return STATUS_OK;
}

static enum status fetch_gptq(const struct coded_matrix *matrix, const struct coded_rows *rows,
                              struct error *err)
{
    if (matrix->transposed.spare_bias != NULL)
        TRY(check_spare_bias(matrix->transposed.spare_bias, rows, err));
    TRY(band_reader_copy(matrix->transposed.bands[BAND_CODES], matrix->codes, rows->first,
                         rows->count, rows->room, err));
    const uint32_t bits = coded_bits(matrix), per_word = codes_per_word(matrix);
    const size_t row_words = matrix->codes->shape[0], row_count = rows->count;
    for (size_t row = 0; row < row_count; row++) {
        const uint32_t *words = (uint32_t *)rows->room + row;
        uint8_t *out = rows->codes + row * rows->code_stride;
        for (size_t i = 0; i < row_words; i++)
            coded_unpack_word(words[i * row_count], bits, out + i * per_word);
    }
    TRY(fetch_zeros(matrix, rows, false, err));
    return fetch_scales(matrix, rows, err);
}

/* One block of columns of the rows that share a word. Its loops have fixed lengths, for SIMD. */
static void spread_awq_block(const uint32_t words[BLOCK_COLUMNS], const struct coded_rows *rows,
                             uint64_t word_row, uint32_t column)
{
    const uint64_t end = MIN_OF(word_row + AWQ_WORD_CODES, rows->first + rows->count);
    for (uint64_t row = MAX_OF(word_row, rows->first); row < end; row++) {
        const uint32_t shift = awq_shift(row);
        uint8_t codes[BLOCK_COLUMNS];
        for (size_t k = 0; k < BLOCK_COLUMNS; k++)
            codes[k] = words[k] >> shift & 15U;
        memcpy(rows->codes + (row - rows->first) * rows->code_stride + column, codes, sizeof codes);
    }
}

static enum status fetch_awq(const struct coded_matrix *matrix, const struct coded_rows *rows,
                             struct error *err)
{
    uint32_t word_count = 0;
    TRY(copy_words(matrix, rows, BAND_CODES, &word_count, err));
    const uint32_t *slice = rows->room;
    for (uint32_t word = 0; word < word_count; word++) {
        for (uint32_t column = 0; column < matrix->columns; column += BLOCK_COLUMNS) {
            uint32_t words[BLOCK_COLUMNS] = {0};
            for (size_t k = 0; k < MIN_OF(matrix->columns - column, BLOCK_COLUMNS); k++)
                words[k] = slice[(column + k) * word_count + word];
            spread_awq_block(words, rows, (rows->first / AWQ_WORD_CODES + word) * AWQ_WORD_CODES,
                             column);
        }
    }
    TRY(fetch_zeros(matrix, rows, true, err));
    return fetch_scales(matrix, rows, err);
}

static enum status take_parts(const struct module *module, struct coded_matrix *out)
{
    out->outputs_first = out->has_zeros = true;
    out->transposed.bands = module->bands;
    TRY(module_need(module, ".qweight", &out->codes));
    TRY(module_need(module, ".qzeros", &out->zeros));
    return module_need(module, ".scales", &out->scales);
}

static enum status check_groups(const struct module *module, struct coded_matrix *out)
{
    TRY(module_set_block(module, out->rows, out->scales->shape[0], out));
    const uint32_t groups = coded_group_count(out);
    TRY(part_check(out->scales, NULL, groups, out->rows, module->err));
    return part_check(out->zeros, "I32", groups, DIV_UP(out->rows, codes_per_word(out)),
                      module->err);
}

enum status awq_describe(struct module *module, struct coded_matrix *out)
{
    *out = (struct coded_matrix){.fetch = fetch_awq, .type = "AWQ", .kind = LAYOUT_INT4};
    TRY(take_parts(module, out));
    TRY(module_set_sizes(module, out->scales->shape[1], out->codes->shape[0], out));
    TRY(part_check(out->codes, "I32", out->columns, DIV_UP(out->rows, AWQ_WORD_CODES),
                   module->err));
    return check_groups(module, out);
}

/* Old AutoGPTQ saves a bias of zeros for each matrix that has none. */
static enum status take_spare_bias(const struct module *module, struct coded_matrix *out)
{
    const struct model_config *config = module->config;
    const struct family *family = NULL;
    TRY(family_find(config->family, &family, module->err));
    for (enum layer_linear which = 0; which < LAYER_LINEAR_COUNT; which++) {
        const char *name = family->names->linears[which];
        const bool is_biased = which <= LINEAR_VALUE           ? config->qkv_bias
                               : which == LINEAR_ATTENTION_OUT ? config->attention_out_bias
                                                               : config->mlp_bias;
        if (is_biased && name != NULL && name_ends_with(module->stem, name))
            return STATUS_OK;
    }
    const struct stored_tensor *bias = out->transposed.spare_bias = module_take(module, ".bias");
    return bias != NULL ? part_check(bias, NULL, out->rows, 0, module->err) : STATUS_OK;
}

/* Settings are often written by hand, with "sym" left at its default. */
static enum status probe_symmetry(struct module *module, const struct coded_matrix *matrix)
{
    uint32_t words[PROBED_WORDS];
    const size_t count = MIN_OF(matrix->rows / codes_per_word(matrix), COUNT_OF(words));
    const uint32_t middles = coded_bits(matrix) == 4 ? 0x88888888U : 0x80808080U;
    TRY(part_read_bytes(matrix->zeros, 0, count * sizeof *words, words, module->err));
    /* The middle codes, as the convention that the settings do not name would store them. */
    const uint32_t ones = middles >> (coded_bits(matrix) - 1);
    const uint32_t other = matrix->transposed.zeros_less_one ? middles : middles - ones;
    bool mislabelled = module->settings.symmetric && count != 0;
    for (size_t i = 0; i < count; i++) {
        module->settings.symmetric &= true_zeros(matrix, words[i]) == middles;
        mislabelled &= words[i] == other;
    }
    if (mislabelled)
        return error_set(module->err, STATUS_INVALID,
                         "the zero points %.200s are stored in the other GPTQ version than its "
                         "settings name; set \"checkpoint_format\" to \"%s\"",
                         matrix->zeros->name,
                         matrix->transposed.zeros_less_one ? "gptq_v2" : "gptq");
    return STATUS_OK;
}

static enum status check_gptq_shapes(const struct module *module, struct coded_matrix *out)
{
    /* The sizes are checked twice, since the columns may follow from the bits, and those from the
     * rows. */
    TRY(module_set_sizes(module, out->scales->shape[1], out->codes->shape[0], out));
    TRY(module_set_bits(module, out->zeros, out->rows, out->zeros->shape[1], out));
    const uint64_t columns = out->group_ids != NULL ? out->group_ids->shape[0]
                                                    : out->codes->shape[0] * codes_per_word(out);
    TRY(module_set_sizes(module, out->rows, columns, out));
    if (out->group_ids != NULL)
        TRY(part_check(out->group_ids, "I32", columns, 0, module->err));
    TRY(part_check(out->codes, "I32", DIV_UP(columns, codes_per_word(out)), out->rows,
                   module->err));
    return check_groups(module, out);
}

enum status gptq_describe(struct module *module, struct coded_matrix *out)
{
    *out = (struct coded_matrix){.fetch = fetch_gptq,
                                 .type = "GPTQ",
                                 .group_ids = module_take(module, ".g_idx"),
                                 .transposed.zeros_less_one = module->settings.zeros_less_one};
    TRY(take_parts(module, out));
    TRY(check_gptq_shapes(module, out));
    if (module->is_first)
        TRY(probe_symmetry(module, out));
    out->has_zeros = !module->settings.symmetric;
    if (out->group_ids != NULL && (module->is_first || module->settings.act_order))
        TRY(coded_find_grouping(out, module->err));
    module->settings.act_order |= out->grouping != GROUPS_IN_ORDER;
    return take_spare_bias(module, out);
}
